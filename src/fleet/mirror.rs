//! From Redis's snapshots to verdicts.

use super::wire::Snapshot;
use crate::algorithm::{Algorithm, Mode};
use crate::limiter::{Counters, Line, strike};
use crate::store::Page;
use crate::time::{Millis, Now};

/// One client's counters as Redis has them.
pub struct Mirror {
    pub page: Page,
    pub redis_now: Millis,
}

impl Mirror {
    pub fn new(
        counters: &mut Counters,
        lines: &[Line],
        snapshots: &[Snapshot],
        redis_now: Millis,
    ) -> Self {
        let mut page = Page::default();
        for (line, snapshot) in lines.iter().zip(snapshots) {
            for (index, &(time, amount)) in
                snapshot.iter().enumerate().filter(|(_, pair)| pair.1 > 0)
            {
                // A fixed window may not end where this policy would end it, as after an edit of its
                // `utc_offset`. A bucket's first amount is in parts of a token.
                let limit = match (line.limit.algorithm(), index) {
                    (Algorithm::FixedWindow, _)
                    | (Algorithm::TokenBucket | Algorithm::LeakyBucket, 0) => {
                        line.limit.for_one_millisecond()
                    }
                    _ => line.limit,
                };
                counters.add(&mut page, &Line { limit, ..line.clone() }, amount, time);
            }
        }
        Self { page, redis_now }
    }

    /// Fills in the lines of the next request, with the same code that decides a proxy's own rules.
    pub fn replay(&mut self, counters: &mut Counters, lines: &mut [Line], admitted: bool) {
        let then = Now::from(self.redis_now);
        if admitted {
            counters.charge(&mut self.page, lines, then, Mode::Regardless);
            lines.iter_mut().for_each(|line| line.in_redis = true);
        } else if !counters.charge(&mut self.page.clone(), lines, then, Mode::IfThereIsRoom) {
            strike(counters, &mut self.page, lines, then);
        }
    }

    pub fn add_lease(&mut self, counters: &mut Counters, lines: &[Line], permits: u64) {
        lines
            .iter()
            .for_each(|line| _ = counters.add(&mut self.page, line, permits, self.redis_now));
    }
}
