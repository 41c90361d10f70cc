//! The slots that this worker holds, so that it can renew them for as long as their requests last.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::{Change, Limiter, Line};
use crate::algorithm::{MAX_USED, Mark, SLOT_LIFE};
use crate::store::SharedData;
use crate::time::{Clock, Millis, Now};

const RENEW_EVERY: Millis = SLOT_LIFE / 3;

pub(super) struct InFlight {
    /// A line of each counter and holder, with the amount of all the requests that share it.
    holdings: HashMap<(u64, Mark, bool), Line, FxSeededState>,
    renewed: Millis,
}

fn holding_of(line: &Line) -> (u64, Mark, bool) {
    (line.tag(), line.mark, line.in_redis)
}

impl InFlight {
    pub fn new(seed: usize) -> Self {
        Self { holdings: HashMap::with_hasher(FxSeededState::with_seed(seed)), renewed: 0 }
    }

    pub fn enter(&mut self, line: &Line) {
        if line.amount > 0 {
            let holding = self.holdings.entry(holding_of(line));
            let holding = holding.or_insert_with(|| Line { amount: 0, ..line.clone() });
            holding.amount = holding.amount.saturating_add(line.amount);
        }
    }

    pub fn leave(&mut self, line: &Line) {
        match self.holdings.get_mut(&holding_of(line)) {
            Some(holding) if holding.amount > line.amount => holding.amount -= line.amount,
            _ => _ = self.holdings.remove(&holding_of(line)),
        }
    }
}

impl<S: SharedData> Limiter<S> {
    pub(super) fn renew_slots(&mut self, now: Now) {
        let time = now.on(Clock::Proxy);
        if self.in_flight.renewed.abs_diff(time) < RENEW_EVERY {
            return;
        }
        self.in_flight.renewed = time;
        for mut line in self.in_flight.holdings.values().cloned().collect::<Vec<_>>() {
            let held = line.amount.min(MAX_USED);
            self.adjust(&mut line, Change::Renew(held), now);
        }
    }
}
