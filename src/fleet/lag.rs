//! Tracks whether Redis lags behind the local copy, because the proxy has allowed requests by itself
//! and Redis has not been charged for them yet.
//!
//! While it does, a request needs room in the local copy as well as in Redis. The workers share two
//! deadlines for that, and a worker keeps extending them for as long as it has charges to send.

use serde::{Deserialize, Serialize};

use super::shared_record;
use crate::digest::Digest;
use crate::limiter::Charge;
use crate::store::{Key, SharedData};
use crate::time::{Micros, SteadyTime};

/// How far `unsent_until` is extended, when half of that is left. It allows for a worker that a
/// flood or a large policy stalls.
const UNSENT_FOR: Micros = Micros::from_millis(10_000);

/// How far `unsettled_until` is extended, when two thirds of that are left. It is shorter, because
/// meanwhile the proxy may reject a client that other proxies have refunded.
const UNSETTLED_FOR: Micros = Micros::from_millis(3_000);

/// The longest that one request which awaits its response keeps extending `unsettled_until`.
const LONGEST_UNSETTLED: Micros = Micros::from_millis(60_000);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Deadlines {
    /// Until then, a worker may have final charges that Redis has not confirmed.
    unsent_until: SteadyTime,
    /// Until then, a worker may have allowed requests whose cost depends on a response still to come.
    unsettled_until: SteadyTime,
}

pub struct Lag<S> {
    shared: S,
    key: Key,
    /// As this worker last saw them.
    deadlines: Deadlines,
    /// This worker has final charges of enforced rules that Redis has not confirmed.
    pub has_unsent: bool,
    /// How many of its charges await a response, and when it made the latest.
    unsettled: usize,
    last_unsettled: SteadyTime,
}

impl<S: SharedData> Lag<S> {
    pub fn new(shared: S, policy: Digest) -> Self {
        Self {
            shared,
            key: Key::new(policy.child().field(0, b"lag").finish(), 0),
            deadlines: Deadlines::default(),
            has_unsent: false,
            unsettled: 0,
            last_unsettled: SteadyTime::default(),
        }
    }

    pub fn refresh(&mut self) {
        self.update(&mut |_| {});
    }

    fn update(&mut self, change: &mut dyn FnMut(&mut Deadlines)) {
        self.deadlines = shared_record::update(&self.shared, &self.key, change);
    }

    /// Whether Redis may have lagged at any time from `since` on.
    pub fn has_lagged(&self, since: SteadyTime) -> bool {
        since < self.deadlines.unsent_until.max(self.deadlines.unsettled_until)
    }

    /// Whether a request that was made at `since` needs room in the local copy, whatever Redis says.
    /// The copy misses other proxies' refunds, so for refundable charges it is trusted less readily.
    pub fn trusts_copy(&self, charges: &[Charge], since: SteadyTime) -> bool {
        since < self.deadlines.unsettled_until
            || self.has_lagged(since) && charges.iter().all(|it| !it.counter.limit.is_refundable)
    }

    /// Call it before making these charges without Redis. A worker that then finds the copy full can
    /// see why.
    pub fn announce(&mut self, charges: &[Charge], now: SteadyTime) {
        if charges.iter().any(|it| it.counter.limit.is_refundable && !it.counter.has_slots()) {
            self.extend_unsettled(now);
        } else {
            self.extend_unsent(now);
        }
    }

    pub fn add_unsettled(&mut self, now: SteadyTime) {
        (self.unsettled, self.last_unsettled) = (self.unsettled + 1, now);
    }

    pub fn remove_unsettled(&mut self) {
        self.unsettled = self.unsettled.saturating_sub(1);
    }

    /// Extends the deadlines as far as this worker's own charges call for.
    pub fn extend(&mut self, now: SteadyTime) {
        if self.unsettled > 0 && now < self.last_unsettled + LONGEST_UNSETTLED {
            self.extend_unsettled(now);
        }
        if self.has_unsent {
            self.extend_unsent(now);
        }
    }

    fn extend_unsettled(&mut self, now: SteadyTime) {
        if self.deadlines.unsettled_until < now + UNSETTLED_FOR / 3 * 2 {
            self.update(&mut |deadlines| deadlines.unsettled_until = now + UNSETTLED_FOR);
        }
    }

    fn extend_unsent(&mut self, now: SteadyTime) {
        if !self.has_lagged(now + UNSENT_FOR / 2) {
            self.update(&mut |deadlines| deadlines.unsent_until = now + UNSENT_FOR);
        }
    }
}
