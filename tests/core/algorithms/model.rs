//! The definitions, written for clarity alone: a list of every charge, and waits found by search.

use tidegate::algorithm::{Algorithm, Align, Limit, Quota, Verdict};
use tidegate::time::{self, END_OF_TIME, Timestamp};

use crate::proxy::Millis;

struct Charge {
    id: usize,
    at: Millis,
    amount: u64,
    /// The end of its window.
    until: Millis,
}

pub struct Model {
    pub limit: Limit,
    charges: Vec<Charge>,
    /// What the bucket lacked at `stamp`, in tokens times the window's length.
    lacking: u128,
    /// What has happened to the bucket: a charge's id and parts, or `None` and a refill.
    history: Vec<(Option<usize>, u128)>,
    /// The counter's own latest time. It stands still there while the clock is behind.
    stamp: Millis,
    next_id: usize,
}

impl Model {
    pub fn new(limit: Limit) -> Self {
        Self { limit, charges: Vec::new(), lacking: 0, history: Vec::new(), stamp: 0, next_id: 0 }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.limit.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    fn refill(&self, span: Millis) -> u128 {
        u128::from(span) * u128::from(self.limit.limit)
    }

    fn lacking_at(&self, now: Millis) -> u128 {
        self.lacking.saturating_sub(self.refill(now.saturating_sub(self.stamp)))
    }

    fn counts(&self, charge: &Charge, now: Millis) -> bool {
        match self.limit.algorithm() {
            Algorithm::SlidingLog => now <= charge.at + self.limit.span().0,
            Algorithm::SlidingCounter => now < charge.until + self.limit.span().0,
            _ if self.is_bucket() => self.lacking_at(now) > 0,
            _ => now < charge.until,
        }
    }

    fn total(&self, filter: impl Fn(&Charge) -> bool) -> u64 {
        self.charges.iter().filter(|charge| filter(charge)).map(|charge| charge.amount).sum()
    }

    pub fn used(&self, now: Millis) -> u64 {
        let (now, span) = (now.max(self.stamp), self.limit.span().0);
        match self.limit.algorithm() {
            _ if self.is_bucket() => self.lacking_at(now).div_ceil(span.into()) as u64,
            Algorithm::SlidingCounter => {
                let start = now - now % span;
                let previous = u128::from(self.total(|charge| charge.until == start));
                let weighted = previous * u128::from(span - now % span) / u128::from(span);
                weighted as u64 + self.total(|charge| charge.until == start + span)
            }
            _ => self.total(|charge| self.counts(charge, now)),
        }
    }

    /// The first instant from `now` on at which at most `target` is in use.
    fn first_time_within(&self, target: u64, now: Millis) -> Millis {
        let mut reach = 1;
        while self.used(now + reach) > target && reach < END_OF_TIME.0 {
            reach *= 2;
        }
        let (mut early, mut late) = (now, now + reach);
        while early < late {
            let middle = early.midpoint(late);
            if self.used(middle) <= target { late = middle } else { early = middle + 1 }
        }
        early.min(END_OF_TIME.0)
    }

    pub fn capacity(&self) -> u64 {
        self.limit.burst.unwrap_or(self.limit.limit)
    }

    pub fn verdict(&self, cost: u64, now: Millis) -> Verdict {
        let Some(target) = self.capacity().checked_sub(cost) else { return Verdict::Never };
        match self.first_time_within(target, now) - now {
            0 => Verdict::Pass,
            wait if wait <= self.limit.max_delay.0 => Verdict::Delay(time::Millis(wait)),
            wait => Verdict::Wait(time::Millis(wait) - self.limit.max_delay),
        }
    }

    pub fn quota(&self, now: Millis) -> Quota {
        let remaining = self.capacity().saturating_sub(self.used(now));
        let rises = (self.capacity() - remaining).checked_sub(1);
        Quota {
            remaining,
            reset: Timestamp(rises.map_or(now, |target| self.first_time_within(target, now))),
        }
    }

    /// Moves the counter to `now`, forgetting for good what has run out.
    pub fn advance(&mut self, now: Millis) {
        let (now, span) = (now.max(self.stamp), self.limit.span().0);
        let charges = std::mem::take(&mut self.charges);
        self.charges = charges.into_iter().filter(|charge| self.counts(charge, now)).collect();
        self.history.push((None, self.refill(now - self.stamp)));
        self.lacking = self.lacking_at(now);
        self.stamp = match self.limit.algorithm() {
            Algorithm::SlidingLog => self.charges.last().map_or(0, |charge| charge.at),
            Algorithm::SlidingCounter if !self.charges.is_empty() => now - now % span,
            _ if self.lacking > 0 => now,
            _ => 0,
        };
    }

    /// Returns the charge's id.
    pub fn add(&mut self, amount: u64, now: Millis) -> usize {
        let (at, span) = (now.max(self.stamp), self.limit.span().0);
        self.advance(now);
        let until = match (self.limit.algorithm(), self.charges.first()) {
            _ if self.is_bucket() => {
                self.lacking += u128::from(amount) * u128::from(span);
                self.history.push((Some(self.next_id + 1), u128::from(amount) * u128::from(span)));
                self.stamp = at;
                at
            }
            (Algorithm::FixedWindow, Some(open)) => open.until,
            _ if self.limit.align() == Align::FirstRequest => at + span,
            _ => at - at % span + span,
        };
        self.next_id += 1;
        self.charges.push(Charge { id: self.next_id, at, amount, until });
        self.advance(at);
        self.next_id
    }

    pub fn refund(&mut self, id: usize, amount: u64, now: Millis) {
        let now = now.max(self.stamp);
        self.advance(now);
        if let Some(charge) = self.charges.iter_mut().find(|charge| charge.id == id) {
            charge.amount -= amount;
        }
        // A bucket's history is run again, as if that much had never been charged.
        self.lacking = 0;
        for (charge, parts) in &mut self.history {
            if *charge == Some(id) {
                *parts -= u128::from(amount) * u128::from(self.limit.span().0);
            }
            self.lacking = match charge {
                Some(_) => self.lacking + *parts,
                None => self.lacking.saturating_sub(*parts),
            };
        }
        self.charges.retain(|charge| charge.amount > 0);
        self.advance(now);
    }

    pub fn remembers(&self, id: usize, now: Millis) -> bool {
        self.charges.iter().any(|charge| charge.id == id && self.counts(charge, now))
    }
}
