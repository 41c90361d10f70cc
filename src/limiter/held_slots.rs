//! The concurrency slots that this worker holds.
//!
//! Slots expire, so that those of a worker that has died come back. A living worker renews its own
//! for as long as their requests last.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::{Change, Charge, Limiter, RedisStatus};
use crate::algorithm::{Holder, MAX_USED, SLOT_LIFE};
use crate::store::SharedData;
use crate::time::{Clock, Millis, Now, Timestamp};

const RENEW_EVERY: Millis = Millis(SLOT_LIFE.0 / 3);

/// The counter's tag, the holder, and whether Redis has the slots too.
type Key = (u64, Holder, RedisStatus);

pub(super) struct HeldSlots {
    /// Each charge has the amount of all the requests that share its key.
    charges: HashMap<Key, Charge, FxSeededState>,
    renewed: Timestamp,
}

fn key(charge: &Charge) -> Key {
    (charge.counter.tag(), charge.record.token.holder(), charge.record.redis)
}

impl HeldSlots {
    pub fn new(seed: usize) -> Self {
        Self {
            charges: HashMap::with_hasher(FxSeededState::with_seed(seed)),
            renewed: Timestamp::EPOCH,
        }
    }

    #[inline(never)]
    pub fn add(&mut self, charge: &Charge) {
        if charge.amount > 0 {
            let held = self.charges.entry(key(charge)).or_insert_with(|| charge.with_amount(0));
            held.amount = held.amount.saturating_add(charge.amount);
        }
    }

    pub fn remove(&mut self, charge: &Charge) {
        match self.charges.get_mut(&key(charge)) {
            Some(held) if held.amount > charge.amount => held.amount -= charge.amount,
            _ => _ = self.charges.remove(&key(charge)),
        }
    }
}

impl<S: SharedData> Limiter<S> {
    pub(super) fn renew_slots(&mut self, now: Now) {
        let time = now.on(Clock::Proxy);
        if self.held_slots.renewed.distance(time) < RENEW_EVERY {
            return;
        }
        self.held_slots.renewed = time;
        for mut charge in self.held_slots.charges.values().cloned().collect::<Vec<_>>() {
            let held = charge.amount.min(MAX_USED);
            self.adjust(&mut charge, Change::Renew(held), now);
        }
    }
}
