//! A counter under its limit: verdicts and quotas, for any algorithm.

use super::bucket::Bucket;
use super::fixed_window::FixedWindow;
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::slots::Slots;
use super::tally::AnyTally;
use super::{Algorithm, Limit, Mark, Stored, Tally};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis, SECOND};

/// Ordered from best to worst for the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Pass,
    /// Passes once it has been held for this long.
    Hold(Millis),
    /// Rejected; the same request would be admitted after this long.
    Wait(Millis),
    /// Rejected, and no wait would help.
    Never,
}

impl Verdict {
    #[inline(always)]
    pub fn rejects(self) -> bool {
        matches!(self, Self::Wait(_) | Self::Never)
    }

    /// The least whole number of seconds after which a rejected request would pass, if any would do.
    pub fn retry_after(self) -> Option<u64> {
        if let Self::Wait(wait) = self { Some(wait.div_ceil(SECOND).max(1)) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub remaining: u64,
    /// When `remaining` next rises, or now if it cannot.
    pub reset: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    CheckOnly,
    IfThereIsRoom,
    /// The request has been admitted, whatever this counter says.
    Regardless,
}

/// A request's use of one counter.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub limit: &'a Limit,
    pub stored: Option<Stored<'a>>,
    pub client: Digest,
    pub now: Millis,
    pub amount: u64,
    pub holder: u64,
    pub mode: Mode,
}

pub struct Outcome {
    pub verdict: Verdict,
    pub quota: Quota,
    /// If the amount was added: where, and what [`Meter::save`] returned.
    pub added: Option<(Mark, Option<Millis>)>,
}

impl<'a> Attempt<'a> {
    /// Checks, adds and saves to `state` in one step, compiled apart for each algorithm.
    #[inline(always)]
    pub fn run(self, state: &mut Vec<u8>) -> Outcome {
        match self.limit.algorithm() {
            Algorithm::FixedWindow => self.run_as::<FixedWindow>(state),
            Algorithm::SlidingLog => self.run_apart::<SlidingLog>(state),
            Algorithm::SlidingCounter => self.run_apart::<SlidingCounter>(state),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => self.run_apart::<Bucket>(state),
            Algorithm::Concurrency => self.run_apart::<Slots>(state),
        }
    }

    #[inline(never)]
    fn run_apart<T: Tally<'a>>(self, state: &mut Vec<u8>) -> Outcome {
        self.run_as::<T>(state)
    }

    #[inline(always)]
    fn run_as<T: Tally<'a>>(self, state: &mut Vec<u8>) -> Outcome {
        let mut meter = Meter::<T>::of(self.limit, self.stored, self.client, self.now);
        let mut verdict = meter.verdict(self.amount);
        if self.mode == Mode::Regardless && verdict.rejects() {
            let longest = self.limit.max_delay;
            verdict = if longest > 0 { Verdict::Hold(longest) } else { Verdict::Pass };
        }
        let mut added = None;
        if self.mode != Mode::CheckOnly && !verdict.rejects() {
            added = Some((meter.add(self.amount, self.holder), meter.save(state)));
        }
        Outcome { verdict, quota: meter.quota(), added }
    }
}

pub struct Meter<'a, T = AnyTally<'a>> {
    limit: &'a Limit,
    tally: T,
    now: Millis,
    /// When the counter is forgotten if nothing is added. A bucket whose rate has been lowered
    /// would take longer than that to fill.
    forgotten: Millis,
}

impl<'a> Meter<'a> {
    pub fn load(limit: &'a Limit, stored: Option<Stored<'a>>, client: Digest, now: Millis) -> Self {
        Self::of(limit, stored, client, now)
    }

    /// Keeps a holder's slots from lapsing, and restores them if they have.
    pub fn renew(&mut self, held: u64, holder: u64) {
        if let AnyTally::Slots(slots) = &mut self.tally {
            slots.renew(held, holder);
        }
    }
}

impl<'a, T: Tally<'a>> Meter<'a, T> {
    #[inline(always)]
    fn of(limit: &'a Limit, stored: Option<Stored<'a>>, client: Digest, now: Millis) -> Self {
        let stored = stored.filter(|stored| stored.expires > now);
        let forgotten = stored.map_or(Millis::MAX, |stored| stored.expires);
        Self { limit, tally: T::load(limit, stored, client, now), now, forgotten }
    }

    #[inline(always)]
    pub fn used(&self) -> u64 {
        self.tally.used()
    }

    #[inline(always)]
    pub fn verdict(&self, amount: u64) -> Verdict {
        self.verdict_with_slack(amount, 0)
    }

    /// The verdict if `slack` less were in use.
    #[inline(always)]
    pub fn verdict_with_slack(&self, amount: u64, slack: u64) -> Verdict {
        let capacity = self.limit.capacity();
        if capacity == 0 || amount > capacity {
            return Verdict::Never;
        }
        let target = capacity - amount + slack;
        if self.used() <= target {
            return Verdict::Pass;
        }
        let wait = self.tally.falls_to(target).saturating_sub(self.now).max(1);
        if wait <= self.limit.max_delay {
            Verdict::Hold(wait)
        } else {
            // Only a rejection can wait for the counter to be forgotten: a held request adds to it.
            Verdict::Wait((wait - self.limit.max_delay).min(self.forgotten - self.now))
        }
    }

    #[inline(always)]
    pub fn quota(&self) -> Quota {
        let capacity = self.limit.capacity();
        let used = self.used().min(capacity);
        let reset =
            if used == 0 { self.now } else { self.tally.falls_to(used - 1).min(self.forgotten) };
        Quota { remaining: capacity - used, reset }
    }

    /// Adds without asking whether there is room. `holder` names the worker that holds a slot.
    #[inline(always)]
    pub fn add(&mut self, amount: u64, holder: u64) -> Mark {
        self.forgotten = Millis::MAX;
        self.tally.add(amount, holder)
    }

    pub fn give_back(&mut self, amount: u64, mark: Mark) {
        self.tally.give_back(amount, mark)
    }

    /// Replaces `state` and returns its expiry, or `None` if there is nothing to remember.
    #[inline(always)]
    pub fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        state.clear();
        self.tally.save(state).map(|expires| expires.min(END_OF_TIME))
    }
}
