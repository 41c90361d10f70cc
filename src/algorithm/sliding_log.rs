//! A record of when each request came, kept until it is older than the window.
//!
//! State: the total, the time from `base` to the newest record, the newest record, then the older
//! ones from the oldest on. A record is the time since the one before it (or since `base`) and an
//! amount. So a request touches only the two ends. It expires with its newest record.

use std::borrow::Cow;

use super::{Limit, MAX_USED, Mark, Stored, Tally, sum};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis};
use crate::varint;

const LARGEST_EXACT_LIMIT: u64 = 1_000;

/// Keeps the state within what a page entry can hold, even when costs and overrides conspire.
const MAX_OLDER_BYTES: usize = 16_000;

/// Requests within the same stretch of this length share a record, which takes the latest time.
pub fn merge_span(limit: &Limit) -> Millis {
    if limit.limit <= LARGEST_EXACT_LIMIT { 1 } else { limit.span().div_ceil(1_000) }
}

#[derive(Clone, Copy, Default)]
struct Record {
    gap: Millis,
    amount: u64,
}

impl Record {
    /// The gap's lowest bit says that an amount other than 1 follows.
    #[inline]
    fn take(bytes: &mut &[u8]) -> Self {
        let gap = varint::take(bytes, 2 * END_OF_TIME + 1);
        Self { gap: gap >> 1, amount: if gap & 1 == 0 { 1 } else { varint::take(bytes, MAX_USED) } }
    }

    #[inline]
    fn push(self, out: &mut Vec<u8>) {
        varint::push(out, self.gap << 1 | u64::from(self.amount != 1));
        if self.amount != 1 {
            varint::push(out, self.amount);
        }
    }
}

pub struct SlidingLog<'a> {
    total: u64,
    base: Millis,
    older: Cow<'a, [u8]>,
    /// The record that `add` pushed out of `newest`, kept apart so that `older` is not copied.
    displaced: Option<Record>,
    newest: Record,
    newest_time: Millis,
    span: Millis,
    merge_span: Millis,
    now: Millis,
}

impl SlidingLog<'_> {
    /// The time and amount of each record before the newest.
    fn older_records(&self) -> impl Iterator<Item = (Millis, u64)> {
        let mut bytes = &*self.older;
        let records =
            std::iter::from_fn(move || (!bytes.is_empty()).then(|| Record::take(&mut bytes)));
        records.chain(self.displaced).scan(self.base, |time, record| {
            *time = (*time + record.gap).min(self.newest_time);
            Some((*time, record.amount))
        })
    }
}

impl<'a> Tally<'a> for SlidingLog<'a> {
    #[inline(always)]
    fn load(limit: &Limit, stored: Option<Stored<'a>>, _client: Digest, now: Millis) -> Self {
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
        log.newest_time = expires.saturating_sub(span + 1);
        log.now = now.max(log.newest_time);
        log.total = varint::take(&mut state, MAX_USED);
        log.base = log.newest_time - varint::take(&mut state, log.newest_time);
        log.newest = Record::take(&mut state);
        while !state.is_empty() {
            let mut rest = state;
            let oldest = Record::take(&mut rest);
            if log.base + oldest.gap + span >= log.now {
                break;
            }
            log.base += oldest.gap;
            log.total = log.total.saturating_sub(oldest.amount);
            state = rest;
        }
        log.older = Cow::Borrowed(state);
        log
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.total
    }

    #[inline(always)]
    fn falls_to(&self, target: u64) -> Millis {
        let mut left = self.total;
        let enough = self.older_records().find(|&(_, amount)| {
            left = left.saturating_sub(amount);
            left <= target
        });
        enough.map_or(self.newest_time, |(time, _)| time) + self.span + 1
    }

    #[inline(always)]
    fn add(&mut self, amount: u64, _holder: u64) -> Mark {
        if amount == 0 {
            return self.now;
        }
        let gap = self.now - self.newest_time;
        let same_stretch = gap < self.merge_span && self.now % self.merge_span >= gap;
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
        self.now
    }

    fn give_back(&mut self, amount: u64, added_at: Mark) {
        if added_at < self.base || added_at.saturating_add(self.span) < self.now {
            return;
        }
        // The amount is in the first record from that time on, as merging only moves it later.
        let mut records: Vec<_> =
            self.older_records().chain([(self.newest_time, self.newest.amount)]).collect();
        let Some((_, held)) = records.iter_mut().find(|(time, _)| *time >= added_at) else {
            return;
        };
        let returned = amount.min(*held);
        *held -= returned;
        self.total = self.total.saturating_sub(returned);
        records.retain(|&(_, amount)| amount > 0);

        let mut older = Vec::with_capacity(self.older.len() + 16);
        (self.displaced, self.newest, self.newest_time) = (None, Record::default(), self.base);
        for (time, amount) in records {
            if self.newest.amount > 0 {
                self.newest.push(&mut older);
            }
            self.newest = Record { gap: time - self.newest_time, amount };
            self.newest_time = time;
        }
        self.older = Cow::Owned(older);
    }

    #[inline(always)]
    fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        varint::push(state, self.total);
        varint::push(state, self.newest_time.saturating_sub(self.base));
        self.newest.push(state);
        state.extend_from_slice(&self.older);
        if let Some(record) = self.displaced {
            record.push(state);
        }
        (self.total > 0).then_some(self.newest_time + self.span + 1)
    }
}
