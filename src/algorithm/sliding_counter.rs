//! Two counts on the clock, the older one weighted by how much of it the window still covers.
//!
//! State: the current count, then the previous. It expires one window after the current one ends.

use super::{Limit, MAX_USED, Mark, Stored, Tally, divide, divide_up, product, sum};
use crate::digest::Digest;
use crate::time::Millis;
use crate::varint;

pub struct SlidingCounter {
    previous: u64,
    current: u64,
    end: Millis,
    span: Millis,
    /// How much of the previous window is still covered.
    covered: Millis,
}

impl SlidingCounter {
    /// When `count`, which fades out until `gone`, weighs no more than `target`.
    fn fades_to(&self, count: u64, target: u64, gone: Millis) -> Millis {
        (gone + 1).saturating_sub(divide_up(product(target + 1, self.span), count.max(1)))
    }
}

impl Tally<'_> for SlidingCounter {
    #[inline(always)]
    fn load(limit: &Limit, stored: Option<Stored>, _client: Digest, now: Millis) -> Self {
        let span = limit.span();
        let (previous, current, end) = match stored {
            None => (0, 0, now + span - now % span),
            Some(Stored { expires, mut state }) => {
                let current = varint::take(&mut state, MAX_USED);
                let end = expires.saturating_sub(span);
                if now < end {
                    (varint::take(&mut state, MAX_USED), current, end)
                } else {
                    (current, 0, expires)
                }
            }
        };
        Self { previous, current, end, span, covered: (end - now).min(span) }
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        divide(product(self.previous, self.covered), self.span) + self.current
    }

    #[inline(always)]
    fn falls_to(&self, target: u64) -> Millis {
        match target.checked_sub(self.current) {
            Some(left_for_previous) => self.fades_to(self.previous, left_for_previous, self.end),
            None => self.fades_to(self.current, target, self.end + self.span),
        }
    }

    #[inline(always)]
    fn add(&mut self, amount: u64, _holder: u64) -> Mark {
        self.current = sum(self.current, amount);
        self.end
    }

    fn give_back(&mut self, amount: u64, window_end: Mark) {
        if window_end == self.end {
            self.current = self.current.saturating_sub(amount);
        } else if self.end.checked_sub(self.span) == Some(window_end) {
            self.previous = self.previous.saturating_sub(amount);
        }
    }

    #[inline(always)]
    fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        varint::push(state, self.current);
        varint::push(state, self.previous);
        (self.current > 0 || self.previous > 0).then_some(self.end + self.span)
    }
}
