//! A counter under its limit: verdicts and quotas, for any algorithm.

use super::bucket::Bucket;
use super::fixed_window::FixedWindow;
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::slots::Slots;
use super::state::AnyState;
use super::{Algorithm, CounterState, Holder, Limit, RefundToken, Stored};
use crate::digest::Digest;
use crate::time::{END_OF_TIME, Millis, Timestamp};

/// Ordered from best to worst for the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Pass,
    /// Passes once it has been delayed for this long.
    Delay(Millis),
    /// Rejected; the same request would be allowed after this long.
    Wait(Millis),
    /// Rejected, and no wait would help.
    Never,
}

impl Verdict {
    pub fn rejects(self) -> bool {
        matches!(self, Self::Wait(_) | Self::Never)
    }

    /// The least whole number of seconds after which a rejected request would pass, if any would do.
    pub fn retry_after(self) -> Option<u64> {
        if let Self::Wait(wait) = self { Some(wait.seconds().max(1)) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub remaining: u64,
    /// When `remaining` next rises, or now if it cannot.
    pub reset: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    CheckOnly,
    IfRoom,
    /// The request has been allowed, whatever this counter says.
    Force,
}

/// A request's use of one counter.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub limit: &'a Limit,
    pub stored: Option<Stored<'a>>,
    pub client: Digest,
    pub now: Timestamp,
    pub amount: u64,
    pub holder: Holder,
    pub mode: Mode,
}

pub struct AttemptResult {
    pub verdict: Verdict,
    pub quota: Quota,
    /// If the amount was added: where, and what [`Meter::save`] returned.
    pub added: Option<(RefundToken, Option<Timestamp>)>,
}

impl<'a> Attempt<'a> {
    /// Checks, adds and saves to `state` in one step, compiled apart for each algorithm.
    pub fn run(self, state: &mut Vec<u8>) -> AttemptResult {
        match self.limit.algorithm() {
            Algorithm::FixedWindow => self.run_as::<FixedWindow>(state),
            Algorithm::SlidingLog => self.run_apart::<SlidingLog>(state),
            Algorithm::SlidingCounter => self.run_apart::<SlidingCounter>(state),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => self.run_apart::<Bucket>(state),
            Algorithm::Concurrency => self.run_apart::<Slots>(state),
        }
    }

    #[inline(never)]
    fn run_apart<T: CounterState<'a>>(self, state: &mut Vec<u8>) -> AttemptResult {
        self.run_as::<T>(state)
    }

    fn run_as<T: CounterState<'a>>(self, state: &mut Vec<u8>) -> AttemptResult {
        let mut meter = Meter::<T>::of(self.limit, self.stored, self.client, self.now);
        let mut verdict = meter.verdict(self.amount);
        if self.mode == Mode::Force && verdict.rejects() {
            let longest = self.limit.max_delay;
            verdict = if longest > Millis::ZERO { Verdict::Delay(longest) } else { Verdict::Pass };
        }
        let mut added = None;
        if self.mode != Mode::CheckOnly && !verdict.rejects() {
            added = Some((meter.add(self.amount, self.holder), meter.save(state)));
        }
        AttemptResult { verdict, quota: meter.quota(), added }
    }
}

pub struct Meter<'a, T = AnyState<'a>> {
    limit: &'a Limit,
    state: T,
    now: Timestamp,
    /// When the counter is forgotten if nothing is added. A bucket whose rate has been lowered
    /// would take longer than that to fill.
    expires: Timestamp,
}

impl<'a> Meter<'a> {
    pub fn load(
        limit: &'a Limit,
        stored: Option<Stored<'a>>,
        client: Digest,
        now: Timestamp,
    ) -> Self {
        Self::of(limit, stored, client, now)
    }

    pub fn restore(limit: &'a Limit, snapshot: &[(Timestamp, u64)], now: Timestamp) -> Self {
        Self { limit, state: AnyState::restore(limit, snapshot), now, expires: Timestamp::NEVER }
    }

    /// Keeps a holder's slots from expiring, and restores them if they have.
    pub fn renew(&mut self, held: u64, holder: Holder) {
        if let AnyState::Slots(slots) = &mut self.state {
            slots.renew(held, holder);
        }
    }
}

impl<'a, T: CounterState<'a>> Meter<'a, T> {
    fn of(limit: &'a Limit, stored: Option<Stored<'a>>, client: Digest, now: Timestamp) -> Self {
        let stored = stored.filter(|stored| stored.expires > now);
        let expires = stored.map_or(Timestamp::NEVER, |stored| stored.expires);
        Self { limit, state: T::load(limit, stored, client, now), now, expires }
    }

    pub fn used(&self) -> u64 {
        self.state.used()
    }

    pub fn verdict(&self, amount: u64) -> Verdict {
        self.verdict_with_slack(amount, 0)
    }

    /// The verdict if `slack` less were in use.
    pub fn verdict_with_slack(&self, amount: u64, slack: u64) -> Verdict {
        let capacity = self.limit.capacity();
        if capacity == 0 || amount > capacity {
            return Verdict::Never;
        }
        let target = capacity - amount + slack;
        if self.used() <= target {
            return Verdict::Pass;
        }
        let wait = self.state.falls_to(target).since(self.now).max(Millis(1));
        if wait <= self.limit.max_delay {
            Verdict::Delay(wait)
        } else {
            // Only a rejection can wait for the counter to be expires: a delayed request adds to it.
            Verdict::Wait((wait - self.limit.max_delay).min(self.expires.since(self.now)))
        }
    }

    pub fn quota(&self) -> Quota {
        let capacity = self.limit.capacity();
        let used = self.used().min(capacity);
        let reset =
            if used == 0 { self.now } else { self.state.falls_to(used - 1).min(self.expires) };
        Quota { remaining: capacity - used, reset }
    }

    /// Adds without asking whether there is room. `holder` names the worker that holds a slot.
    pub fn add(&mut self, amount: u64, holder: Holder) -> RefundToken {
        self.expires = Timestamp::NEVER;
        self.state.add(amount, holder)
    }

    pub fn refund(&mut self, amount: u64, token: RefundToken) {
        self.state.refund(amount, token)
    }

    /// Replaces `bytes` with the state, and returns its expiry, or `None` if there is nothing to remember.
    pub fn save(&self, bytes: &mut Vec<u8>) -> Option<Timestamp> {
        bytes.clear();
        self.state.save(bytes).map(|expires| expires.min(END_OF_TIME))
    }
}
