//! The token bucket, and the leaky bucket that is a case of it.
//!
//! It counts the tokens that are missing, in parts of 1/window of a token, so that exactly `limit`
//! parts come back each millisecond and no rate is rounded.
//!
//! A refund leaves the bucket as if the charge had never been made. Without the charge, the bucket
//! might have filled up and wasted some of its refill. So a refund returns no more than the least
//! that has been missing since the charge, which the bucket keeps track of as low-water marks.
//!
//! State: the time from its stamp to its expiry, then the missing parts' low and high 64 bits. Each
//! low-water mark follows, as the time from its start to the stamp, and its parts. The state expires
//! when the bucket is full.

use super::state::pair;
use super::{CounterState, Holder, Limit, MAX_USED, RefundToken, Stored, divide_up, product};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis, Timestamp};
use crate::varint;

/// The high half of `MAX_USED` tokens in the longest window.
const MAX_HIGH_PARTS: u64 = 1 << 23;

/// Past this many, the oldest are merged, which can only make a refund smaller.
const MAX_LOW_WATER_MARKS: usize = 256;

/// The least that has been missing since the charges that were made at `since`.
#[derive(Clone, Copy)]
struct LowWater {
    since: Timestamp,
    parts: u128,
}

pub struct Bucket {
    missing_parts: u128,
    parts_per_token: u64,
    parts_per_milli: u64,
    now: Timestamp,
    is_refundable: bool,
    /// Rising in both fields.
    low_water: Vec<LowWater>,
}

impl Bucket {
    fn parts(&self, tokens: u64) -> u128 {
        product(tokens, self.parts_per_token)
    }

    #[inline(never)]
    fn load_low_water(&mut self, mut state: &[u8], stamp: Timestamp) {
        while !state.is_empty() {
            let since = stamp - Millis(varint::take(&mut state, stamp.0));
            self.low_water.push(LowWater { since, parts: take_parts(&mut state) });
        }
        self.lower_to(self.missing_parts);
    }

    /// Notes that only `parts` have been missing at some time after every mark's start.
    fn lower_to(&mut self, parts: u128) {
        let mut since = None;
        while let Some(higher) = self.low_water.pop_if(|low| low.parts >= parts) {
            since = Some(higher.since);
        }
        self.low_water.extend(since.filter(|_| parts > 0).map(|since| LowWater { since, parts }));
    }

    #[inline(never)]
    fn start_low_water(&mut self) {
        self.low_water.pop_if(|low| low.since == self.now);
        self.low_water.push(LowWater { since: self.now, parts: self.missing_parts });
        if self.low_water.len() > MAX_LOW_WATER_MARKS {
            self.low_water.remove(1);
        }
    }

    #[inline(never)]
    fn save_low_water(&self, state: &mut Vec<u8>) {
        for low in &self.low_water {
            varint::push(state, self.now.since(low.since).0);
            push_parts(state, low.parts);
        }
    }
}

fn take_parts(state: &mut &[u8]) -> u128 {
    let low = varint::take(state, u64::MAX);
    u128::from(varint::take(state, MAX_HIGH_PARTS)) << 64 | u128::from(low)
}

fn push_parts(state: &mut Vec<u8>, parts: u128) {
    varint::push(state, parts as u64);
    varint::push(state, (parts >> 64) as u64);
}

impl CounterState<'_> for Bucket {
    fn load(limit: &Limit, stored: Option<Stored>, _client: Digest, now: Timestamp) -> Self {
        let mut bucket = Self {
            missing_parts: 0,
            parts_per_token: limit.span().0,
            parts_per_milli: limit.limit.max(1),
            now,
            is_refundable: limit.is_refundable,
            low_water: Vec::new(),
        };
        if let Some(Stored { expires, mut state }) = stored {
            let stamp = expires - Millis(varint::take(&mut state, expires.0));
            bucket.now = now.max(stamp);
            let refilled = product(bucket.now.since(stamp).0, bucket.parts_per_milli);
            bucket.missing_parts = take_parts(&mut state).saturating_sub(refilled);
            if !state.is_empty() {
                bucket.load_low_water(state, stamp);
            }
        }
        bucket
    }

    /// The first pair is the missing parts of a token, and the second the missing whole tokens.
    fn restore(limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        let ((now, parts), (_, tokens)) = (pair(snapshot, 0), pair(snapshot, 1));
        let mut bucket = Self::load(limit, None, Digest::default(), now);
        bucket.missing_parts = parts.into();
        bucket.add(tokens, Holder::default());
        if bucket.is_refundable && tokens == 0 && parts > 0 {
            bucket.start_low_water();
        }
        bucket
    }

    fn used(&self) -> u64 {
        divide_up(self.missing_parts, self.parts_per_token).min(MAX_USED)
    }

    fn falls_to(&self, target: u64) -> Timestamp {
        let wait =
            divide_up(self.missing_parts.saturating_sub(self.parts(target)), self.parts_per_milli);
        (self.now + Millis(wait)).min(END_OF_TIME)
    }

    fn add(&mut self, amount: u64, _holder: Holder) -> RefundToken {
        self.missing_parts += self.parts(amount);
        // Anything less is within the cap whatever the window, and needs no wide multiplication.
        if self.missing_parts > u128::from(MAX_USED) {
            self.missing_parts = self.missing_parts.min(self.parts(MAX_USED));
        }
        if self.is_refundable && amount > 0 {
            self.start_low_water();
        }
        self.now.into()
    }

    fn refund(&mut self, amount: u64, token: RefundToken) {
        let charged_at = token.time();
        let earlier = self.low_water.partition_point(|low| low.since <= charged_at);
        let later = self.low_water.split_off(earlier);
        let low_water = self.low_water.last().map_or(0, |low| low.parts);
        // This much is still missing even if the whole refill went to this charge, so it needs no mark.
        let refilled = product(self.now.since(charged_at).0, self.parts_per_milli);
        let unpaid = self.parts(amount).saturating_sub(refilled);
        let refund = self.parts(amount).min(low_water.max(unpaid));

        self.lower_to(low_water.saturating_sub(refund));
        for LowWater { since, parts } in later.into_iter().filter(|low| low.parts > refund) {
            self.low_water.push(LowWater { since, parts: parts - refund });
        }
        self.missing_parts = self.missing_parts.saturating_sub(refund);
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Timestamp> {
        let expires = self.falls_to(0);
        varint::push(state, expires.since(self.now).0);
        push_parts(state, self.missing_parts);
        if !self.low_water.is_empty() {
            self.save_low_water(state);
        }
        (self.missing_parts > 0).then_some(expires)
    }
}
