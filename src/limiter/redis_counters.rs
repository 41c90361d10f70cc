//! One client's counters as Redis had them, rebuilt from the snapshots in its answer.
//!
//! The script only says how many requests it allowed. Their verdicts and quotas are worked out
//! here, by the same code that decides proxy rules.

use super::ban::strike;
use super::counters::Counters;
use super::{Change, Charge, RedisStatus};
use crate::algorithm::{Meter, Mode, Snapshot};
use crate::store::Page;
use crate::time::{Clock, Now, RedisTime};

pub struct RedisCounters {
    /// A page that is never stored.
    pub(super) page: Page,
    counters: Counters,
    /// When Redis took the snapshots.
    pub(super) taken: Now,
}

impl RedisCounters {
    /// `snapshots` has one for each charge, from before the charges were made.
    pub fn new(charges: &[Charge], snapshots: &[Snapshot], taken: RedisTime) -> Self {
        let (mut page, mut counters) = (Page::default(), Counters::default());
        let taken = Now::default().with_redis(taken);
        for (Charge { counter, .. }, snapshot) in charges.iter().zip(snapshots) {
            let meter = Meter::restore(&counter.limit, snapshot, taken.on(Clock::Redis));
            counters.insert(&mut page, counter, &meter);
        }
        Self { page, counters, taken }
    }

    /// Repeats what Redis did with the next request, and fills in the results of its charges.
    pub fn replay(&mut self, charges: &mut [Charge], was_allowed: bool) {
        let Self { page, counters, taken } = self;
        if was_allowed {
            counters.charge(page, charges, *taken, Mode::Force);
            charges.iter_mut().for_each(|charge| charge.record.redis = RedisStatus::Counted);
        } else if !counters.charge(&mut page.clone(), charges, *taken, Mode::IfRoom) {
            strike(counters, page, charges, *taken);
        }
    }

    /// Adds the permits of a lease that Redis has granted.
    pub fn add_lease(&mut self, charges: &[Charge], permits: u64) {
        for charge in charges {
            self.counters.change(
                &mut self.page,
                charge,
                Change::Add(permits),
                self.taken.on(Clock::Redis),
            );
        }
    }
}
