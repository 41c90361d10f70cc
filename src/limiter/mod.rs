//! From a plan to a decision: check every limit, commit, and give back.

mod ban;
mod counters;
mod in_flight;
mod refusals;
mod settle;
mod tab;
mod take;

use std::rc::Rc;

pub use ban::strike;
pub use counters::{Change, Counters, Mode};
pub use settle::{Adjustment, Upstream};
pub use tab::{Decision, Line, Role, Standing, Tab, same_counters};

use crate::policy::{Charge, Plan, Policy};
use crate::store::{Page, SharedData, Table};
use crate::time::Now;

/// One worker's limiter for one policy. It counts every rule in the table that it is given.
pub struct Limiter<S> {
    pub policy: Rc<Policy>,
    pub table: Table<S>,
    /// Names this worker in the slots that it takes from now on.
    pub holder: u32,
    pub refusals: refusals::Refusals,
    pub counters: Counters,
    /// Changes to counters that Redis keeps, for the fleet to send. Without one, there are none.
    pub for_redis: Option<Vec<Adjustment>>,
    bans: Vec<Option<Box<ban::BanCounters>>>,
    in_flight: in_flight::InFlight,
    /// The pages of the tab that is being taken, kept here to reuse the allocation.
    pages: Vec<Page>,
}

impl<S: SharedData> Limiter<S> {
    /// `random` should be unpredictable where clients may be hostile.
    pub fn new(policy: Rc<Policy>, shared: S, random: [u64; 2]) -> Self {
        let mut rng = fastrand::Rng::with_seed(random[0] ^ random[1].rotate_left(32));
        Self {
            table: Table::new(shared, policy.id, policy.max_memory, random),
            holder: rng.u32(..),
            refusals: refusals::Refusals::new(rng.u32(..) as usize),
            counters: Counters::default(),
            for_redis: None,
            bans: policy.rules.iter().map(ban::BanCounters::of).collect(),
            in_flight: in_flight::InFlight::new(rng.u32(..) as usize),
            pages: Vec::new(),
            policy,
        }
    }

    /// Decides a request at once, replacing the contents of `decision`. Follow it with
    /// [`Self::settle`] when the response comes, and [`Self::finish`] in any case.
    pub fn decide(&mut self, plan: &Plan, now: Now, decision: &mut Decision) {
        self.prepare(plan, decision);
        self.take(&mut decision.enforced, now);
        if decision.enforced.standing == Standing::Admitted {
            decision.shadows.iter_mut().for_each(|tab| self.take(tab, now));
        }
    }

    /// Lays out the tabs of a request, none of them taken yet.
    #[inline]
    pub fn prepare(&self, plan: &Plan, decision: &mut Decision) {
        decision.enforced.clear();
        decision.shadows.clear();
        if let [charge] = plan.charges.as_slice() {
            let tab = self.tab_of(charge.rule, decision);
            self.add_lines(charge, tab);
        } else {
            self.add_in_order(&plan.charges, decision);
        }
        for bad_request in &plan.bad_requests {
            let tab = self.tab_of(bad_request.rule, decision);
            tab.standing = Standing::Rejected;
            tab.bad_request.get_or_insert_with(|| bad_request.clone());
        }
    }

    /// The proxy's lines go before the fleet's. Within each, a counter that everybody shares is
    /// taken last, so that it is seldom given back.
    fn add_in_order(&self, charges: &[Charge], decision: &mut Decision) {
        charges.iter().for_each(|charge| _ = self.tab_of(charge.rule, decision));
        for turn in [(false, false), (false, true), (true, false), (true, true)] {
            for charge in charges {
                let rule = &self.policy.rules[charge.rule];
                if (rule.fleet, rule.one_counter) == turn {
                    self.add_lines(charge, self.tab_of(charge.rule, decision));
                }
            }
        }
    }

    /// The tab that a rule belongs to, with the rule listed on it.
    ///
    /// The rules of a shadow policy stand or fall together, as they would if it were enforced. A
    /// shadow rule among enforced ones stands alone.
    #[inline]
    fn tab_of<'d>(&self, rule: usize, decision: &'d mut Decision) -> &'d mut Tab {
        let Decision { enforced, shadows } = decision;
        let tab = if self.policy.rules[rule].shadow {
            let is_its_own = |tab: &Tab| self.policy.shadow || tab.rules.first() == Some(&rule);
            let index = shadows.iter().position(is_its_own).unwrap_or_else(|| {
                shadows.push(Tab::default());
                shadows.len() - 1
            });
            &mut shadows[index]
        } else {
            enforced
        };
        if tab.rules.last().is_none_or(|&last| last < rule) {
            tab.rules.push(rule);
        }
        tab
    }

    #[inline]
    fn add_lines(&self, charge: &Charge, tab: &mut Tab) {
        let rule = &self.policy.rules[charge.rule];
        let first = tab.lines.len();
        for limit in charge.limits.iter() {
            tab.lines.push(Line::new(
                charge,
                rule,
                Role::Limit,
                limit,
                limit.amount(charge.cost),
                self.holder,
            ));
        }
        if let Some(ban) = self.bans[charge.rule].as_ref().filter(|_| !charge.shared_by_fallback) {
            let lines = ban.parts(charge.cost);
            tab.lines.extend(lines.map(|(role, limit, amount)| {
                Line::new(charge, rule, role, limit, amount, self.holder)
            }));
        }
        tab.awaits_response |= rule.count.is_some() || charge.cost_header.is_some();
        tab.holds_slots |= tab.lines[first..].iter().any(Line::is_slot);
    }

    /// Housekeeping, for about once a second.
    pub fn tick(&mut self, now: Now) {
        self.refusals.forget_old(now);
        self.renew_slots(now);
        self.table.sweep(now);
    }
}
