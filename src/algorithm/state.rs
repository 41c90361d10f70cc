//! What each algorithm provides, and the one type that can be any of them.

use super::bucket::Bucket;
use super::fixed_window::FixedWindow;
use super::sliding_counter::SlidingCounter;
use super::sliding_log::SlidingLog;
use super::slots::Slots;
use super::{Algorithm, Holder, Limit, RefundToken, Stored};
use crate::digest::Digest;
use crate::time::Timestamp;

/// One counter at one instant.
pub trait CounterState<'a> {
    /// `stored` is `None` for a new counter, and for one that has expired.
    fn load(limit: &Limit, stored: Option<Stored<'a>>, client: Digest, now: Timestamp) -> Self;

    /// Rebuilds a counter from what the Redis script reports of it.
    fn restore(limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self;

    fn used(&self) -> u64;

    /// The first instant at which no more than `target` is in use, given that more is now.
    fn falls_to(&self, target: u64) -> Timestamp;

    /// Adds without asking whether there is room. Only slots care who the `holder` is.
    fn add(&mut self, amount: u64, holder: Holder) -> RefundToken;

    fn refund(&mut self, amount: u64, token: RefundToken);

    /// Writes the state and returns its expiry, or `None` if there is nothing to remember.
    fn save(&self, bytes: &mut Vec<u8>) -> Option<Timestamp>;
}

pub enum AnyState<'a> {
    FixedWindow(FixedWindow),
    SlidingLog(SlidingLog<'a>),
    SlidingCounter(SlidingCounter),
    Bucket(Bucket),
    Slots(Slots),
}

macro_rules! with_state {
    ($any:expr, $state:ident => $body:expr) => {
        match $any {
            AnyState::FixedWindow($state) => $body,
            AnyState::SlidingLog($state) => $body,
            AnyState::SlidingCounter($state) => $body,
            AnyState::Bucket($state) => $body,
            AnyState::Slots($state) => $body,
        }
    };
}

impl<'a> CounterState<'a> for AnyState<'a> {
    fn load(limit: &Limit, stored: Option<Stored<'a>>, client: Digest, now: Timestamp) -> Self {
        match limit.algorithm() {
            Algorithm::FixedWindow => {
                Self::FixedWindow(CounterState::load(limit, stored, client, now))
            }
            Algorithm::SlidingLog => {
                Self::SlidingLog(CounterState::load(limit, stored, client, now))
            }
            Algorithm::SlidingCounter => {
                Self::SlidingCounter(CounterState::load(limit, stored, client, now))
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                Self::Bucket(CounterState::load(limit, stored, client, now))
            }
            Algorithm::Concurrency => Self::Slots(CounterState::load(limit, stored, client, now)),
        }
    }

    fn restore(limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        match limit.algorithm() {
            Algorithm::FixedWindow => Self::FixedWindow(FixedWindow::restore(limit, snapshot)),
            Algorithm::SlidingLog => Self::SlidingLog(SlidingLog::restore(limit, snapshot)),
            Algorithm::SlidingCounter => {
                Self::SlidingCounter(SlidingCounter::restore(limit, snapshot))
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                Self::Bucket(Bucket::restore(limit, snapshot))
            }
            Algorithm::Concurrency => Self::Slots(Slots::restore(limit, snapshot)),
        }
    }

    fn used(&self) -> u64 {
        with_state!(self, state => state.used())
    }

    fn falls_to(&self, target: u64) -> Timestamp {
        with_state!(self, state => state.falls_to(target))
    }

    fn add(&mut self, amount: u64, holder: Holder) -> RefundToken {
        with_state!(self, state => state.add(amount, holder))
    }

    fn refund(&mut self, amount: u64, token: RefundToken) {
        with_state!(self, state => state.refund(amount, token))
    }

    fn save(&self, bytes: &mut Vec<u8>) -> Option<Timestamp> {
        with_state!(self, state => state.save(bytes))
    }
}

/// One pair of a snapshot. A pair that is missing, as in a damaged reply, is empty.
pub fn pair(snapshot: &[(Timestamp, u64)], index: usize) -> (Timestamp, u64) {
    snapshot.get(index).copied().unwrap_or_default()
}
