//! Caches a worker's recent rejections, so that a flood from one client touches neither shared data
//! nor Redis. A rejection that a refund could lift is not cached.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxSeededState;

use super::Charge;
use crate::algorithm::Verdict;
use crate::digest::Digest;
use crate::policy::Policy;
use crate::time::{Clock, Millis, Now, Timestamp};

const MAX_CLIENTS: usize = 8_192;

struct Rejection {
    charges: Vec<Charge>,
    clock: Clock,
    at: Timestamp,
    lasts: Millis,
}

impl Rejection {
    /// `None` if it has expired, or if the clock has stepped back.
    fn age(&self, now: Now) -> Option<Millis> {
        let now = now.on(self.clock);
        (self.at..self.at + self.lasts).contains(&now).then(|| now.since(self.at))
    }
}

pub struct RejectionCache {
    policy: Arc<Policy>,
    by_client: HashMap<Digest, Rejection, FxSeededState>,
    /// A part of the digest of each of the last few clients to be rejected.
    recent: [u16; 128],
}

impl RejectionCache {
    pub(super) fn new(policy: Arc<Policy>, seed: usize) -> Self {
        let by_client = HashMap::with_hasher(FxSeededState::with_seed(seed));
        Self { policy, by_client, recent: [0; 128] }
    }

    /// Notes a rejection, and says whether this client had another a moment ago. Caching costs more
    /// than reading a page, so it is worthwhile only for such clients.
    pub(super) fn is_repeat(&mut self, client: Digest) -> bool {
        let place = &mut self.recent[client.high as usize % 128];
        std::mem::replace(place, client.low as u16) == client.low as u16
    }

    /// Caches one client's rejected charges for up to `at_most`. It does nothing if a refund could
    /// lift the rejection, or if the next rejection has to count towards a ban.
    #[inline(never)]
    pub fn insert(&mut self, charges: &[Charge], now: Now, at_most: Millis) {
        let Some(Charge { counter, cost_header, .. }) = charges.first() else { return };
        let rule = &self.policy.rules[counter.rule];
        let may_be_refunded = rule.count.is_some()
            || cost_header.is_some()
            || charges.iter().any(|charge| charge.counter.has_slots());
        if (may_be_refunded || rule.ban.is_some()) && !charges.iter().any(Charge::is_banned) {
            return;
        }
        // A live entry is not extended, because these results may have come from it.
        let is_full = self.by_client.len() >= MAX_CLIENTS;
        if self.by_client.get(&counter.client).map_or(is_full, |cached| cached.age(now).is_some()) {
            return;
        }
        let wait = |charge: &Charge| match charge.result.verdict {
            Verdict::Wait(wait) => wait,
            _ => at_most,
        };
        let rejection = Rejection {
            charges: charges.to_vec(),
            clock: counter.clock,
            at: now.on(counter.clock),
            lasts: charges.iter().map(wait).fold(at_most, Millis::min),
        };
        self.by_client.insert(counter.client, rejection);
    }

    /// If the same charges of this client were rejected recently, fills in their results.
    pub fn look_up(&self, charges: &mut [Charge], now: Now) -> bool {
        !self.by_client.is_empty() && self.fill_in(charges, now)
    }

    #[inline(never)]
    fn fill_in(&self, charges: &mut [Charge], now: Now) -> bool {
        let Some(cached) = charges.first().and_then(|it| self.by_client.get(&it.counter.client))
        else {
            return false;
        };
        let Some(age) = cached.age(now) else { return false };
        let is_same = |(old, new): (&Charge, &Charge)| {
            old.counter.limit == new.counter.limit && old.amount == new.amount
        };
        if cached.charges.len() != charges.len()
            || !cached.charges.iter().zip(&*charges).all(is_same)
        {
            return false;
        }
        for (old, new) in cached.charges.iter().zip(charges) {
            new.result.quota = old.result.quota;
            new.result.verdict = match old.result.verdict {
                Verdict::Wait(wait) => Verdict::Wait(wait - age),
                other => other,
            };
        }
        true
    }

    pub fn remove(&mut self, client: Digest) {
        self.by_client.remove(&client);
    }

    pub(super) fn remove_expired(&mut self, now: Now) {
        self.by_client.retain(|_, rejection| rejection.age(now).is_some());
    }
}
