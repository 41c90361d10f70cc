//! A record of when each request came, kept until it is older than the window.
//!
//! State: the total, the time from `base` to the newest record, the newest record, then the older
//! ones from the oldest on. A record is the time since the one before it (or since `base`) and an
//! amount. So a request touches only the two ends. It expires with its newest record.

use std::borrow::Cow;

use super::state::pair;
use super::{CounterState, Holder, Limit, MAX_USED, RefundToken, Stored, sum};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis, Timestamp};
use crate::varint;

const LARGEST_EXACT_LIMIT: u64 = 1_000;

/// Keeps the state within what a page entry can hold, whatever the costs and overrides.
const MAX_OLDER_BYTES: usize = 16_000;

/// Requests within the same stretch of this length share a record, which takes the latest time.
pub fn merge_span(limit: &Limit) -> Millis {
    if limit.limit <= LARGEST_EXACT_LIMIT {
        Millis(1)
    } else {
        Millis(limit.span().0.div_ceil(1_000))
    }
}

#[derive(Clone, Copy, Default)]
struct Record {
    gap: Millis,
    amount: u64,
}

impl Record {
    /// The gap's lowest bit says that an amount other than 1 follows.
    fn take(bytes: &mut &[u8]) -> Self {
        let gap = varint::take(bytes, 2 * END_OF_TIME.0 + 1);
        Self {
            gap: Millis(gap >> 1),
            amount: if gap & 1 == 0 { 1 } else { varint::take(bytes, MAX_USED) },
        }
    }

    fn push(self, out: &mut Vec<u8>) {
        varint::push(out, self.gap.0 << 1 | u64::from(self.amount != 1));
        if self.amount != 1 {
            varint::push(out, self.amount);
        }
    }
}

pub struct SlidingLog<'a> {
    total: u64,
    base: Timestamp,
    older: Cow<'a, [u8]>,
    /// The record that `add` pushed out of `newest`, kept apart so that `older` is not copied.
    displaced: Option<Record>,
    newest: Record,
    newest_time: Timestamp,
    span: Millis,
    merge_span: Millis,
    now: Timestamp,
}

impl SlidingLog<'_> {
    /// The time and amount of each record before the newest.
    fn older_records(&self) -> impl Iterator<Item = (Timestamp, u64)> {
        let mut bytes = &*self.older;
        let records =
            std::iter::from_fn(move || (!bytes.is_empty()).then(|| Record::take(&mut bytes)));
        records.chain(self.displaced).scan(self.base, |time, record| {
            *time = (*time + record.gap).min(self.newest_time);
            Some((*time, record.amount))
        })
    }
}

impl<'a> CounterState<'a> for SlidingLog<'a> {
    fn load(limit: &Limit, stored: Option<Stored<'a>>, _client: Digest, now: Timestamp) -> Self {
        let span = limit.span();
        let mut log = Self {
            total: 0,
            base: now,
            older: Cow::Borrowed(&[]),
            displaced: None,
            newest: Record::default(),
            newest_time: now,
            span,
            merge_span: merge_span(limit),
            now,
        };
        let Some(Stored { expires, mut state }) = stored else { return log };
        log.newest_time = expires - (span + Millis(1));
        log.now = now.max(log.newest_time);
        log.total = varint::take(&mut state, MAX_USED);
        log.base = log.newest_time - Millis(varint::take(&mut state, log.newest_time.0));
        log.newest = Record::take(&mut state);
        while !state.is_empty() {
            let mut rest = state;
            let oldest = Record::take(&mut rest);
            if log.base + oldest.gap + span >= log.now {
                break;
            }
            log.base = log.base + oldest.gap;
            log.total = log.total.saturating_sub(oldest.amount);
            state = rest;
        }
        log.older = Cow::Borrowed(state);
        log
    }

    /// The pairs are records, oldest first. Redis merges all but the few that matter to a verdict.
    fn restore(limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        let mut log = Self::load(limit, None, Digest::default(), pair(snapshot, 0).0);
        for &(time, amount) in snapshot.iter().filter(|(_, amount)| *amount > 0) {
            log.now = log.now.max(time);
            log.add(amount, Holder::default());
        }
        log
    }

    fn used(&self) -> u64 {
        self.total
    }

    fn falls_to(&self, target: u64) -> Timestamp {
        let mut left = self.total;
        let enough = self.older_records().find(|&(_, amount)| {
            left = left.saturating_sub(amount);
            left <= target
        });
        enough.map_or(self.newest_time, |(time, _)| time) + self.span + Millis(1)
    }

    fn add(&mut self, amount: u64, _holder: Holder) -> RefundToken {
        if amount == 0 {
            return self.now.into();
        }
        let gap = self.now.since(self.newest_time);
        let same_stretch = gap < self.merge_span && self.now.phase(self.merge_span) >= gap;
        if same_stretch || self.newest.amount == 0 || self.older.len() > MAX_OLDER_BYTES {
            self.newest =
                Record { gap: self.newest.gap + gap, amount: sum(self.newest.amount, amount) };
        } else {
            if let Some(record) = self.displaced.replace(self.newest) {
                record.push(self.older.to_mut());
            }
            self.newest = Record { gap, amount };
        }
        self.newest_time = self.now;
        self.total = sum(self.total, amount);
        self.now.into()
    }

    fn refund(&mut self, amount: u64, token: RefundToken) {
        let added_at = token.time();
        if added_at < self.base || added_at + self.span < self.now {
            return;
        }
        // The amount is in the first record from that time on, as merging only moves it later.
        let mut records: Vec<_> =
            self.older_records().chain([(self.newest_time, self.newest.amount)]).collect();
        let Some((_, held)) = records.iter_mut().find(|(time, _)| *time >= added_at) else {
            return;
        };
        let refunded = amount.min(*held);
        *held -= refunded;
        self.total = self.total.saturating_sub(refunded);
        records.retain(|&(_, amount)| amount > 0);

        let mut older = Vec::with_capacity(self.older.len() + 16);
        (self.displaced, self.newest, self.newest_time) = (None, Record::default(), self.base);
        for (time, amount) in records {
            if self.newest.amount > 0 {
                self.newest.push(&mut older);
            }
            self.newest = Record { gap: time.since(self.newest_time), amount };
            self.newest_time = time;
        }
        self.older = Cow::Owned(older);
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Timestamp> {
        varint::push(state, self.total);
        varint::push(state, self.newest_time.since(self.base).0);
        self.newest.push(state);
        state.extend_from_slice(&self.older);
        if let Some(record) = self.displaced {
            record.push(state);
        }
        (self.total > 0).then_some(self.newest_time + self.span + Millis(1))
    }
}
