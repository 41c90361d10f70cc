//! Charges a request to its counters, all or none, and refunds it when needed.
//!
//! A request's life in this module is `prepare`, `commit`, `settle` on its response, and `finish`.
//! The limiter counts only in the proxy's own table. For rules that Redis counts, that table is the
//! local copy, and `fleet` decides when to use it.

mod ban;
mod charge;
mod commit;
mod counters;
mod held_slots;
mod local_copy;
mod prepare;
mod redis_counters;
mod rejection_cache;
mod settle;
mod transaction;

use std::sync::Arc;

pub use charge::{Charge, ChargeRecord, ChargeResult, Counter, RedisStatus, Role, same_client};
pub use counters::Change;
pub use local_copy::{CopyUpdate, LocalCopy, UsedCounts};
pub use redis_counters::RedisCounters;
pub use rejection_cache::RejectionCache;
pub use settle::{Adjustment, Upstream};
pub use transaction::{Decision, Outcome, Transaction, TransactionId};

use crate::algorithm::{Algorithm, Align, Holder, Limit, Window};
use crate::policy::Policy;
use crate::store::{Owners, Page, SharedData, Table, TableEvents};
use crate::time::Now;
use ban::BanLimits;
use counters::Counters;
use held_slots::HeldSlots;

/// One worker's limiter for one policy.
pub struct Limiter<S> {
    policy: Arc<Policy>,
    table: Table<S>,
    counters: Counters,
    rejections: RejectionCache,
    /// One for each rule.
    bans: Vec<Option<Box<BanLimits>>>,
    /// The limit of the counters that have [`Role::Unread`].
    unread: Limit,
    /// Identifies this worker in the slots that it takes from now on.
    holder: Holder,
    held_slots: HeldSlots,
    /// Changes that Redis has yet to be told of.
    adjustments: Vec<Adjustment>,
    /// The pages of the transaction that is being committed, kept here to reuse the allocation.
    pages: Vec<Page>,
    rng: fastrand::Rng,
}

impl<S: SharedData> Limiter<S> {
    /// `random` should be unpredictable where clients may be hostile.
    pub fn new(policy: Arc<Policy>, shared: S, random: [u64; 2]) -> Self {
        let mut rng = fastrand::Rng::with_seed(random[0] ^ random[1].rotate_left(32));
        let mut rules = Owners::default();
        let owners = policy.rules.iter().map(|rule| rules.add(&rule.name)).collect();
        Self {
            table: Table::new(shared, policy.id, rules, policy.max_memory, random),
            counters: Counters::new(owners),
            holder: Holder(rng.u32(..).into()),
            rejections: RejectionCache::new(policy.clone(), rng.u32(..) as usize),
            bans: policy.rules.iter().map(BanLimits::of).collect(),
            unread: Limit::new(Algorithm::Concurrency, 0, Window::None, Align::Clock)
                .named("unread"),
            held_slots: HeldSlots::new(rng.u32(..) as usize),
            adjustments: Vec::new(),
            pages: Vec::new(),
            policy,
            rng,
        }
    }

    pub fn rejections(&mut self) -> &mut RejectionCache {
        &mut self.rejections
    }

    pub fn local_copy(&mut self) -> LocalCopy<'_, S> {
        LocalCopy::new(&mut self.table, &mut self.counters, self.unread)
    }

    pub fn holder(&self) -> Holder {
        self.holder
    }

    /// Takes slots under a new holder from now on. Any slot that Redis wrongly keeps for the old
    /// holder is then no longer renewed, and expires.
    pub fn replace_holder(&mut self) {
        self.holder = Holder(self.rng.u32(..).into());
    }

    /// The changes to counters that Redis has to repeat, since this was last called.
    pub fn take_adjustments(&mut self) -> Vec<Adjustment> {
        std::mem::take(&mut self.adjustments)
    }

    /// Call it about once a second. Returns what has happened in the table since the last call.
    pub fn run_housekeeping(&mut self, now: Now) -> TableEvents {
        self.rejections.remove_expired(now);
        self.renew_slots(now);
        self.table.sweep(now);
        self.table.take_events()
    }

    /// Adds this worker's unreported growth to the table's shared size. Call it before the worker ends.
    pub fn shut_down(&mut self) {
        self.table.report_size();
    }
}
