//! Two counts on the clock, the older one weighted by how much of it the window still covers.
//!
//! State: the current count, then the previous. It expires one window after the current one ends.

use super::state::pair;
use super::{
    CounterState, Holder, Limit, MAX_USED, RefundToken, Stored, divide, divide_up, product, sum,
};
use crate::digest::Digest;
use crate::time::{Millis, Timestamp};
use crate::varint;

pub struct SlidingCounter {
    previous: u64,
    current: u64,
    end: Timestamp,
    span: Millis,
    /// How much of the previous window is still covered.
    covered: Millis,
}

impl SlidingCounter {
    /// When `count`, which fades out until `gone`, weighs no more than `target`.
    fn fades_to(&self, count: u64, target: u64, gone: Timestamp) -> Timestamp {
        gone + Millis(1) - Millis(divide_up(product(target + 1, self.span.0), count.max(1)))
    }
}

impl CounterState<'_> for SlidingCounter {
    fn load(limit: &Limit, stored: Option<Stored>, _client: Digest, now: Timestamp) -> Self {
        let span = limit.span();
        let (previous, current, end) = match stored {
            None => (0, 0, now + span - now.phase(span)),
            Some(Stored { expires, mut state }) => {
                let current = varint::take(&mut state, MAX_USED);
                let end = expires - span;
                if now < end {
                    (varint::take(&mut state, MAX_USED), current, end)
                } else {
                    (current, 0, expires)
                }
            }
        };
        Self { previous, current, end, span, covered: end.since(now).min(span) }
    }

    /// The pairs are the previous window and the current one: its last millisecond and its count.
    fn restore(limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        let ((_, previous), (last, current)) = (pair(snapshot, 0), pair(snapshot, 1));
        Self { previous, current, end: last + Millis(1), span: limit.span(), covered: Millis(1) }
    }

    fn used(&self) -> u64 {
        divide(product(self.previous, self.covered.0), self.span.0) + self.current
    }

    fn falls_to(&self, target: u64) -> Timestamp {
        match target.checked_sub(self.current) {
            Some(left_for_previous) => self.fades_to(self.previous, left_for_previous, self.end),
            None => self.fades_to(self.current, target, self.end + self.span),
        }
    }

    fn add(&mut self, amount: u64, _holder: Holder) -> RefundToken {
        self.current = sum(self.current, amount);
        self.end.into()
    }

    fn refund(&mut self, amount: u64, window_end: RefundToken) {
        if window_end.time() == self.end {
            self.current = self.current.saturating_sub(amount);
        } else if window_end.time() + self.span == self.end {
            self.previous = self.previous.saturating_sub(amount);
        }
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Timestamp> {
        varint::push(state, self.current);
        varint::push(state, self.previous);
        (self.current > 0 || self.previous > 0).then_some(self.end + self.span)
    }
}
