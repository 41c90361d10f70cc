//! The token bucket, and the leaky bucket that is a case of it.
//!
//! It counts the tokens that are missing, in parts of 1/window of a token, so that exactly `limit`
//! parts come back each millisecond and no rate is rounded.
//!
//! State: the time from its stamp to its expiry, then the missing parts' low and high 64 bits. It
//! expires when it is full.

use super::{Limit, MAX_USED, Mark, Stored, Tally, divide_up, product};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis};
use crate::varint;

/// The high half of `MAX_USED` tokens in the longest window.
const MAX_HIGH_PARTS: u64 = 1 << 23;

pub struct Bucket {
    missing_parts: u128,
    parts_per_token: u64,
    parts_per_milli: u64,
    now: Millis,
}

impl Bucket {
    fn parts(&self, tokens: u64) -> u128 {
        product(tokens, self.parts_per_token)
    }
}

impl Tally<'_> for Bucket {
    #[inline(always)]
    fn load(limit: &Limit, stored: Option<Stored>, _client: Digest, now: Millis) -> Self {
        let mut bucket = Self {
            missing_parts: 0,
            parts_per_token: limit.span(),
            parts_per_milli: limit.limit.max(1),
            now,
        };
        if let Some(Stored { expires, mut state }) = stored {
            let stamp = expires - varint::take(&mut state, expires);
            let low = varint::take(&mut state, u64::MAX);
            let high = varint::take(&mut state, MAX_HIGH_PARTS);
            bucket.now = now.max(stamp);
            let refilled = product(bucket.now - stamp, bucket.parts_per_milli);
            bucket.missing_parts =
                (u128::from(high) << 64 | u128::from(low)).saturating_sub(refilled);
        }
        bucket
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        divide_up(self.missing_parts, self.parts_per_token).min(MAX_USED)
    }

    #[inline(always)]
    fn falls_to(&self, target: u64) -> Millis {
        let wait =
            divide_up(self.missing_parts.saturating_sub(self.parts(target)), self.parts_per_milli);
        self.now.saturating_add(wait).min(END_OF_TIME)
    }

    #[inline(always)]
    fn add(&mut self, amount: u64, _holder: u64) -> Mark {
        self.missing_parts =
            (self.missing_parts + self.parts(amount)).min(u128::from(MAX_HIGH_PARTS) << 64);
        self.falls_to(0)
    }

    /// Tokens that the refill has already made up for are not returned a second time.
    fn give_back(&mut self, amount: u64, full_at: Mark) {
        let still_missing = product(full_at.saturating_sub(self.now), self.parts_per_milli);
        self.missing_parts =
            self.missing_parts.saturating_sub(self.parts(amount).min(still_missing));
    }

    #[inline(always)]
    fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        let expires = self.falls_to(0);
        varint::push(state, expires.saturating_sub(self.now));
        varint::push(state, self.missing_parts as u64);
        varint::push(state, (self.missing_parts >> 64) as u64);
        (self.missing_parts > 0).then_some(expires)
    }
}
