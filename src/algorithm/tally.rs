//! What each algorithm provides, and the one type that can be any of them.

use super::bucket::Bucket;
use super::fixed_window::FixedWindow;
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::slots::Slots;
use super::{Algorithm, Limit, Mark, Stored};
use crate::digest::Digest;
use crate::time::Millis;

/// One counter at one instant.
pub trait Tally<'a> {
    /// `stored` has not expired.
    fn load(limit: &Limit, stored: Option<Stored<'a>>, client: Digest, now: Millis) -> Self;

    fn used(&self) -> u64;

    /// The first instant at which no more than `target` is in use, given that more is now.
    fn falls_to(&self, target: u64) -> Millis;

    /// Adds without asking whether there is room. Only slots care who the `holder` is.
    fn add(&mut self, amount: u64, holder: u64) -> Mark;

    fn give_back(&mut self, amount: u64, mark: Mark);

    /// Writes the state and returns its expiry, or `None` if there is nothing to remember.
    fn save(&self, state: &mut Vec<u8>) -> Option<Millis>;
}

pub enum AnyTally<'a> {
    FixedWindow(FixedWindow),
    SlidingLog(SlidingLog<'a>),
    SlidingCounter(SlidingCounter),
    Bucket(Bucket),
    Slots(Slots),
}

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

impl<'a> Tally<'a> for AnyTally<'a> {
    fn load(limit: &Limit, stored: Option<Stored<'a>>, client: Digest, now: Millis) -> Self {
        match limit.algorithm() {
            Algorithm::FixedWindow => Self::FixedWindow(Tally::load(limit, stored, client, now)),
            Algorithm::SlidingLog => Self::SlidingLog(Tally::load(limit, stored, client, now)),
            Algorithm::SlidingCounter => {
                Self::SlidingCounter(Tally::load(limit, stored, client, now))
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                Self::Bucket(Tally::load(limit, stored, client, now))
            }
            Algorithm::Concurrency => Self::Slots(Tally::load(limit, stored, client, now)),
        }
    }

    fn used(&self) -> u64 {
        with_tally!(self, tally => tally.used())
    }

    fn falls_to(&self, target: u64) -> Millis {
        with_tally!(self, tally => tally.falls_to(target))
    }

    fn add(&mut self, amount: u64, holder: u64) -> Mark {
        with_tally!(self, tally => tally.add(amount, holder))
    }

    fn give_back(&mut self, amount: u64, mark: Mark) {
        with_tally!(self, tally => tally.give_back(amount, mark))
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Millis> {
        with_tally!(self, tally => tally.save(state))
    }
}
