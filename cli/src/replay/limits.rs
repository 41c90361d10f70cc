//! The limits that clients were held to, and how large each client needed them to be.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tidegate::algorithm::{Algorithm, Limit, Window};
use tidegate::policy::RuleCharge;
use tidegate::policy::inspect::describe_limit;
use tidegate::time::Millis;

use super::report::LimitReport;

/// Numbers each list of limits that a rule or one of its overrides applies.
#[derive(Default)]
pub struct LimitLists {
    pub lists: Vec<LimitList>,
    numbers: FxHashMap<(usize, SmallVec<Identity, 4>), usize>,
    /// The list that each rule applied last, which is nearly always the next one too.
    latest: Vec<Option<(Arc<[Limit]>, usize)>>,
}

pub struct LimitList {
    pub rule: usize,
    pub limits: Arc<[Limit]>,
}

/// Equal for equal limits.
pub type Identity = (u64, u64, Option<u64>, Millis);

pub fn identity(limit: &Limit) -> Identity {
    (limit.counter_id(), limit.limit, limit.burst, limit.max_delay)
}

impl LimitLists {
    #[inline]
    pub fn number(&mut self, charge: &RuleCharge) -> usize {
        let RuleCharge { rule, limits, .. } = charge;
        if let Some(Some((latest, number))) = self.latest.get(*rule)
            && Arc::ptr_eq(latest, limits)
        {
            return *number;
        }
        let key = (*rule, limits.iter().map(identity).collect());
        let number = *self.numbers.entry(key).or_insert_with(|| {
            self.lists.push(LimitList { rule: *rule, limits: limits.clone() });
            self.lists.len() - 1
        });
        self.latest.resize(self.latest.len().max(rule + 1), None);
        self.latest[*rule] = Some((limits.clone(), number));
        number
    }
}

/// For one limit of one rule: how many clients needed each size.
pub struct Demand {
    pub rule: usize,
    pub limit: Limit,
    clients_needing: BTreeMap<u64, u64>,
}

const NO_LIMIT_WOULD_DO: u64 = u64::MAX;

impl Demand {
    /// `None` for a limit of 0 with no window, of which no larger size can be tried.
    pub fn new(rule: usize, limit: Limit) -> Option<Self> {
        let has_size =
            limit.window() != Window::None || limit.algorithm() == Algorithm::Concurrency;
        has_size.then(|| Self { rule, limit, clients_needing: BTreeMap::new() })
    }

    pub fn add_client(&mut self, least_limit: Option<u64>) {
        *self.clients_needing.entry(least_limit.unwrap_or(NO_LIMIT_WOULD_DO)).or_default() += 1;
    }

    pub fn report(&self) -> LimitReport {
        let clients = self.clients_needing.values().sum();
        LimitReport {
            limit: self.limit.limit,
            description: describe_limit(&self.limit),
            clients,
            least_for_nobody: self.least_rejecting_at_most(0),
            least_for_top_percent: self.least_rejecting_at_most(clients / 100),
        }
    }

    fn least_rejecting_at_most(&self, rejected_clients: u64) -> Option<u64> {
        let mut from_the_top = 0;
        let (&least, _) = self.clients_needing.iter().rev().find(|&(_, clients)| {
            from_the_top += clients;
            from_the_top > rejected_clients
        })?;
        (least != NO_LIMIT_WOULD_DO).then_some(least)
    }
}
