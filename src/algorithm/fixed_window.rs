//! One count for each window. State: the count. It expires when its window ends.

use super::state::pair;
use super::{Align, CounterState, Holder, Limit, MAX_USED, RefundToken, Stored, Window, sum};
use crate::digest::Digest;
use crate::time::{DAY, END_OF_TIME, Millis, SECOND, Timestamp, next_month};
use crate::varint;

const WEEK: Millis = Millis(7 * DAY.0);

/// From the epoch to 5 January 1970, the Monday from which whole weeks are counted.
const TO_FIRST_MONDAY: Millis = Millis(4 * DAY.0);

pub struct FixedWindow {
    used: u64,
    end: Timestamp,
}

/// The end of the window that a request at `now` would open.
#[inline(never)]
pub fn window_end(limit: &Limit, client: Digest, now: Timestamp) -> Timestamp {
    let span = limit.span();
    let offset = i64::from(limit.utc_offset) * 60 * SECOND.0 as i64;
    let local = now.shifted(offset);
    let elapsed = match (limit.window(), limit.align()) {
        (Window::Month, _) => return next_month(local).shifted(-offset),
        (_, Align::FirstRequest) => Millis::ZERO,
        (_, Align::Clock) if span.0.is_multiple_of(WEEK.0) => {
            (local + span - TO_FIRST_MONDAY).phase(span)
        }
        (_, Align::Clock) => local.phase(span),
        (_, Align::Staggered) => (now + Millis(client.high % span.0)).phase(span),
    };
    now + span - elapsed
}

impl CounterState<'_> for FixedWindow {
    fn load(limit: &Limit, stored: Option<Stored>, client: Digest, now: Timestamp) -> Self {
        match stored {
            // If the clock has stepped back, the later window stays in force.
            Some(Stored { expires, mut state }) => {
                Self { used: varint::take(&mut state, MAX_USED), end: expires }
            }
            None => Self { used: 0, end: window_end(limit, client, now).min(END_OF_TIME) },
        }
    }

    /// The pair is the window's last millisecond and its count.
    fn restore(_limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        let (last, used) = pair(snapshot, 0);
        Self { used, end: last + Millis(1) }
    }

    fn used(&self) -> u64 {
        self.used
    }

    fn falls_to(&self, _target: u64) -> Timestamp {
        self.end
    }

    fn add(&mut self, amount: u64, _holder: Holder) -> RefundToken {
        self.used = sum(self.used, amount);
        self.end.into()
    }

    fn refund(&mut self, amount: u64, window_end: RefundToken) {
        if window_end.time() == self.end {
            self.used = self.used.saturating_sub(amount);
        }
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Timestamp> {
        varint::push(state, self.used);
        (self.used > 0).then_some(self.end)
    }
}
