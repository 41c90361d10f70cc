//! A counter under its limit: verdicts and quotas, for any algorithm.

use super::bucket::Bucket;
use super::fixed_window::FixedWindow;
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::slots::Slots;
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

enum AnyTally<'a> {
    FixedWindow(FixedWindow),
    SlidingLog(SlidingLog<'a>),
    SlidingCounter(SlidingCounter),
    Bucket(Bucket),
    Slots(Slots),
}

/// Dispatches without a `dyn` call, which is slow in wasm and cannot be inlined.
macro_rules! with_tally {
    ($any:expr, $tally:ident => $body:expr) => {
        match $any {
            AnyTally::FixedWindow($tally) => $body,
            AnyTally::SlidingLog($tally) => $body,
            AnyTally::SlidingCounter($tally) => $body,
            AnyTally::Bucket($tally) => $body,
            AnyTally::Slots($tally) => $body,
        }
    };
}

pub struct Meter<'a> {
    limit: &'a Limit,
    tally: AnyTally<'a>,
    now: Millis,
    /// When the counter is forgotten if nothing is added. A bucket whose rate has been lowered
    /// would take longer than that to fill.
    forgotten: Millis,
}

impl<'a> Meter<'a> {
    #[inline]
    pub fn load(limit: &'a Limit, stored: Option<Stored<'a>>, client: Digest, now: Millis) -> Self {
        let stored = stored.filter(|stored| stored.expires > now);
        let tally = match limit.algorithm() {
            Algorithm::FixedWindow => {
                AnyTally::FixedWindow(FixedWindow::load(limit, stored, client, now))
            }
            Algorithm::SlidingLog => AnyTally::SlidingLog(SlidingLog::load(limit, stored, now)),
            Algorithm::SlidingCounter => {
                AnyTally::SlidingCounter(SlidingCounter::load(limit, stored, now))
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                AnyTally::Bucket(Bucket::load(limit, stored, now))
            }
            Algorithm::Concurrency => AnyTally::Slots(Slots::load(stored, now)),
        };
        Self { limit, tally, now, forgotten: stored.map_or(Millis::MAX, |stored| stored.expires) }
    }

    #[inline]
    pub fn used(&self) -> u64 {
        with_tally!(&self.tally, tally => tally.used())
    }

    fn falls_to(&self, target: u64) -> Millis {
        with_tally!(&self.tally, tally => tally.falls_to(target))
    }

    #[inline]
    pub fn verdict(&self, amount: u64) -> Verdict {
        self.verdict_with_slack(amount, 0)
    }

    /// The verdict if `slack` less were in use.
    #[inline]
    pub fn verdict_with_slack(&self, amount: u64, slack: u64) -> Verdict {
        let capacity = self.limit.capacity();
        if capacity == 0 || amount > capacity {
            return Verdict::Never;
        }
        let target = capacity - amount + slack;
        if self.used() <= target {
            return Verdict::Pass;
        }
        let wait = self.falls_to(target).saturating_sub(self.now).max(1);
        if wait <= self.limit.max_delay {
            Verdict::Hold(wait)
        } else {
            // Only a rejection can wait for the counter to be forgotten: a held request adds to it.
            Verdict::Wait((wait - self.limit.max_delay).min(self.forgotten - self.now))
        }
    }

    #[inline]
    pub fn quota(&self) -> Quota {
        let capacity = self.limit.capacity();
        let used = self.used().min(capacity);
        let reset = if used == 0 { self.now } else { self.falls_to(used - 1).min(self.forgotten) };
        Quota { remaining: capacity - used, reset }
    }

    /// Adds without asking whether there is room. `holder` names the worker that holds a slot.
    #[inline]
    pub fn add(&mut self, amount: u64, holder: u64) -> Mark {
        self.forgotten = Millis::MAX;
        with_tally!(&mut self.tally, tally => tally.add(amount, holder))
    }

    /// Keeps a holder's slots from lapsing, and restores them if they have.
    pub fn renew(&mut self, held: u64, holder: u64) {
        if let AnyTally::Slots(slots) = &mut self.tally {
            slots.renew(held, holder);
        }
    }

    pub fn give_back(&mut self, amount: u64, mark: Mark) {
        with_tally!(&mut self.tally, tally => tally.give_back(amount, mark))
    }

    /// Replaces `state` and returns its expiry, or `None` if there is nothing to remember.
    #[inline]
    pub fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        state.clear();
        with_tally!(&self.tally, tally => tally.save(state)).map(|expires| expires.min(END_OF_TIME))
    }
}
