//! Turns a plan into transactions that are ready to commit.

use super::{Charge, Counter, Decision, Limiter, Outcome, Role, Transaction};
use crate::algorithm::Limit;
use crate::policy::{Plan, RuleCharge};
use crate::store::SharedData;
use crate::time::Clock;

impl<S: SharedData> Limiter<S> {
    /// Fills in an empty decision. Nothing is charged yet.
    pub fn prepare(&self, plan: &Plan, decision: &mut Decision) {
        match plan.charges.as_slice() {
            [only] if plan.bad_requests.is_empty() && !self.policy.rules[only.rule].shadow => {
                decision.enforced.rules.push(only.rule);
                self.add_charges(only, &mut decision.enforced);
            }
            _ => self.prepare_several(plan, decision),
        }
    }

    #[inline(never)]
    fn prepare_several(&self, plan: &Plan, decision: &mut Decision) {
        plan.charges.iter().for_each(|planned| _ = self.transaction_of(planned.rule, decision));
        // Proxy rules go before fleet rules. Within each, global counters (`"key": []`) are committed
        // last, so that they seldom have to be refunded.
        for group in [(false, false), (false, true), (true, false), (true, true)] {
            for planned in &plan.charges {
                let rule = &self.policy.rules[planned.rule];
                if (rule.fleet, rule.is_global) == group {
                    self.add_charges(planned, self.transaction_of(planned.rule, decision));
                }
            }
        }
        for bad_request in &plan.bad_requests {
            let transaction = self.transaction_of(bad_request.rule, decision);
            transaction.outcome = Outcome::Rejected;
            transaction.bad_request.get_or_insert_with(|| bad_request.clone());
        }
    }

    /// Finds the transaction that a rule belongs to, and lists the rule in it.
    ///
    /// The rules of a shadow policy share one transaction, as they would if it were enforced. A
    /// shadow rule among enforced ones has a transaction of its own.
    fn transaction_of<'d>(&self, rule: usize, decision: &'d mut Decision) -> &'d mut Transaction {
        let Decision { enforced, shadows } = decision;
        let transaction = if self.policy.rules[rule].shadow {
            let has_rule = |it: &Transaction| self.policy.shadow || it.rules.first() == Some(&rule);
            let index = shadows.iter().position(has_rule).unwrap_or_else(|| {
                shadows.push(Transaction::default());
                shadows.len() - 1
            });
            &mut shadows[index]
        } else {
            enforced
        };
        if transaction.rules.last().is_none_or(|&last| last < rule) {
            transaction.rules.push(rule);
        }
        transaction
    }

    /// Adds a charge for each of a rule's limits, and for the counters of its ban.
    fn add_charges(&self, planned: &RuleCharge, transaction: &mut Transaction) {
        let rule = &self.policy.rules[planned.rule];
        for limit in planned.limits.iter() {
            transaction.push(self.new_charge(
                planned,
                Role::Limit,
                limit,
                limit.amount(planned.cost),
            ));
        }
        if rule.ban.is_some() && !planned.shared_by_fallback {
            self.add_ban_charges(planned, transaction);
        }
        transaction.awaits_response |= rule.count.is_some() || planned.cost_header.is_some();
    }

    #[inline(never)]
    fn add_ban_charges(&self, planned: &RuleCharge, transaction: &mut Transaction) {
        for (role, limit, amount) in
            self.bans[planned.rule].iter().flat_map(|ban| ban.charges(planned.cost))
        {
            transaction.push(self.new_charge(planned, role, limit, amount));
        }
    }

    fn new_charge(&self, planned: &RuleCharge, role: Role, limit: &Limit, amount: u64) -> Charge {
        let rule = &self.policy.rules[planned.rule];
        let mut counter = Counter {
            rule: planned.rule,
            client: planned.client,
            role,
            limit: *limit,
            clock: if rule.fleet { Clock::Redis } else { Clock::Proxy },
            shadow: rule.shadow,
        };
        counter.limit.is_refundable = rule.count.is_some() || planned.cost_header.is_some();
        let cost_header = planned.cost_header.clone();
        Charge { cost_header, ..Charge::new(counter, amount, self.holder.into()) }
    }
}
