//! The least limit that would have let all of one client's requests through.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tidegate::algorithm::{Algorithm, Holder, Limit, MAX_AMOUNT, Meter, RefundToken, Stored};
use tidegate::digest::Digest;
use tidegate::time::{Millis, Timestamp};

/// One request's use of a counter.
#[derive(Clone, Copy)]
pub struct Use {
    pub time: Timestamp,
    pub cost: u64,
    /// What stays counted once the response has come.
    pub settled_cost: u64,
    pub duration: Millis,
}

/// Tries limits against a client's requests, on the filter's own meters.
#[derive(Default)]
pub struct Trial {
    client: Digest,
    expires: Option<Timestamp>,
    state: Vec<u8>,
    next_state: Vec<u8>,
    endings: BinaryHeap<Reverse<Ending>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ending {
    time: Timestamp,
    taken: u64,
    kept: u64,
    token: RefundToken,
}

impl Trial {
    /// `None` if no limit would do, because the burst is fixed and too small.
    pub fn least_limit(
        &mut self,
        shape: &Limit,
        client: Digest,
        uses: impl Iterator<Item = Use> + Clone,
    ) -> Option<u64> {
        self.client = client;
        let mut limit = *shape;
        limit.is_refundable = uses.clone().any(|usage| usage.settled_cost < usage.cost);
        let mut peak_under = |amount| {
            limit.limit = amount;
            self.peak(&limit, uses.clone())
        };
        // The limit is the rate of refill too, so what is in use depends on it.
        if matches!(shape.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket) {
            return least_that_passes(|amount| peak_under(amount).is_some());
        }
        let mut least = peak_under(MAX_AMOUNT)?;
        // A large limit merges entries, which a small one tells apart.
        if shape.algorithm() == Algorithm::SlidingLog {
            while let Some(lower) = peak_under(least - 1) {
                least = lower;
            }
        }
        Some(least)
    }

    /// The most room that any request needed, at least 1, or `None` if the limit rejects one.
    fn peak(&mut self, limit: &Limit, uses: impl Iterator<Item = Use>) -> Option<u64> {
        self.expires = None;
        self.endings.clear();
        let is_slot = limit.algorithm() == Algorithm::Concurrency;
        let mut peak = 1;
        for Use { time, cost, settled_cost, duration } in uses {
            while self.endings.peek().is_some_and(|ending| ending.0.time <= time)
                && let Some(Reverse(Ending { time, taken, kept, token })) = self.endings.pop()
            {
                self.update(limit, time, |meter| match kept.checked_sub(taken) {
                    Some(more) => _ = meter.add(more, token.holder()),
                    None => meter.refund(taken - kept, token),
                });
            }
            let (taken, kept) = (limit.amount(cost), if is_slot { 0 } else { settled_cost });
            let token = self.update(limit, time, |meter| {
                peak = peak.max(meter.used() + taken);
                (!meter.verdict(taken).rejects()).then(|| meter.add(taken, Holder::default()))
            })?;
            if kept != taken {
                self.endings.push(Reverse(Ending { time: time + duration, taken, kept, token }));
            }
        }
        Some(peak)
    }

    #[inline]
    fn update<T>(
        &mut self,
        limit: &Limit,
        time: Timestamp,
        act: impl FnOnce(&mut Meter) -> T,
    ) -> T {
        // Slots expire unless they are renewed. On a clock that stands still they need not be.
        let now = if limit.algorithm() == Algorithm::Concurrency { Timestamp::EPOCH } else { time };
        let stored = self.expires.map(|expires| Stored { expires, state: &self.state });
        let mut meter = Meter::load(limit, stored, self.client, now);
        let result = act(&mut meter);
        self.expires = meter.save(&mut self.next_state);
        drop(meter);
        std::mem::swap(&mut self.state, &mut self.next_state);
        result
    }
}

/// Doubles, then halves the gap. `None` if even the largest limit fails.
fn least_that_passes(mut passes: impl FnMut(u64) -> bool) -> Option<u64> {
    let (mut failing, mut passing) = (0, 1);
    while !passes(passing) {
        if passing == MAX_AMOUNT {
            return None;
        }
        (failing, passing) = (passing, (2 * passing).min(MAX_AMOUNT));
    }
    while passing - failing > 1 {
        let middle = failing.midpoint(passing);
        *(if passes(middle) { &mut passing } else { &mut failing }) = middle;
    }
    Some(passing)
}
