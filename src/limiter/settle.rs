//! What happens after a request is allowed: its response may correct the charges, and its end
//! releases its slots.

use super::{Change, Charge, Limiter, RedisStatus, Role, Transaction};
use crate::algorithm::MAX_AMOUNT;
use crate::policy::Rule;
use crate::store::SharedData;
use crate::time::Now;

/// The parts of a response that a policy can read.
pub trait Upstream {
    fn status(&self) -> Option<u16>;

    /// `name` is in lower case.
    fn header(&self, name: &str) -> Option<Vec<u8>>;
}

/// A response of which only the status is known.
impl Upstream for Option<u16> {
    fn status(&self) -> Option<u16> {
        *self
    }

    fn header(&self, _name: &str) -> Option<Vec<u8>> {
        None
    }
}

/// A change to a counter that Redis has to repeat. If the charge is [`RedisStatus::Owed`], the
/// change is its final amount.
#[derive(Debug)]
pub struct Adjustment {
    pub charge: Charge,
    pub change: Change,
}

impl Charge {
    /// What the request costs, now that its response is known.
    pub fn settled_amount(&self, rule: &Rule, upstream: &impl Upstream) -> u64 {
        let is_counted = rule.count.as_ref().is_none_or(|counted| {
            upstream
                .status()
                .is_none_or(|status| counted.iter().any(|range| range.contains(&status)))
        });
        let reported = || parse_cost(&upstream.header(self.cost_header.as_ref()?)?);
        if is_counted { reported().unwrap_or(self.amount) } else { 0 }
    }
}

impl<S: SharedData> Limiter<S> {
    /// Refunds the charges if the rule does not count this status, and corrects costs that the
    /// response's headers give.
    #[inline(never)]
    pub fn settle(&mut self, transaction: &mut Transaction, upstream: &impl Upstream, now: Now) {
        if !transaction.is_allowed() || !std::mem::take(&mut transaction.awaits_response) {
            return;
        }
        for charge in &mut transaction.charges {
            if charge.counter.role == Role::Unsettled {
                self.release(charge, now);
            }
            if !charge.counter.is_rate_limit() {
                continue;
            }
            let cost = charge.settled_amount(&self.policy.rules[charge.counter.rule], upstream);
            if cost < charge.amount {
                self.adjust(charge, Change::Refund(charge.amount - cost), now);
            } else if cost > charge.amount {
                self.adjust(charge, Change::Add(cost - charge.amount), now);
            }
            self.report_if_owed(charge, cost);
        }
    }

    /// Releases the slots of a request that has ended in any way. If it had no response, the
    /// amounts that were charged first are final.
    #[inline(never)]
    pub fn finish(&mut self, transaction: &mut Transaction, now: Now) {
        if !transaction.is_allowed() {
            return;
        }
        let holds_slots = std::mem::take(&mut transaction.holds_slots);
        for charge in &mut transaction.charges {
            if holds_slots && charge.counter.has_slots() {
                self.release(charge, now);
            }
            self.report_if_owed(charge, charge.amount);
        }
    }

    /// Rejects a request although its counters have room, and refunds anything that it was charged.
    #[inline(never)]
    pub fn revoke(&mut self, transaction: &mut Transaction, now: Now) {
        if transaction.is_allowed() {
            self.finish(transaction, now);
            self.refund(&transaction.charges, now);
        } else {
            self.has_room(&mut transaction.charges, now);
        }
        self.set_outcome(transaction, false);
    }

    fn report_if_owed(&mut self, charge: &mut Charge, cost: u64) {
        if charge.record.redis == RedisStatus::Owed {
            self.adjustments.push(Adjustment { charge: charge.clone(), change: Change::Add(cost) });
            charge.record.redis = RedisStatus::Counted;
        }
    }

    fn release(&mut self, charge: &mut Charge, now: Now) {
        if charge.amount > 0 {
            self.held_slots.remove(charge);
            self.adjust(charge, Change::Refund(charge.amount), now);
            charge.amount = 0;
        }
    }

    /// Changes a charge's counter in the table, and notes the change for Redis if it has the charge.
    #[inline(never)]
    pub(super) fn adjust(&mut self, charge: &mut Charge, change: Change, now: Now) {
        if let Change::Refund(0) = change {
            return;
        }
        let (client, time) = (charge.counter.client, now.on(charge.counter.clock));
        charge.result.quota =
            self.table.update(client, now, |page| self.counters.change(page, charge, change, time));
        if charge.record.redis == RedisStatus::Counted {
            self.adjustments.push(Adjustment { charge: charge.clone(), change });
        }
    }
}

/// Anything but a number of zero or more leaves the default cost. A fraction is rounded up.
fn parse_cost(value: &[u8]) -> Option<u64> {
    let cost: f64 = std::str::from_utf8(value).ok()?.trim().parse().ok()?;
    (cost >= 0.0 && cost.is_finite()).then(|| (cost.ceil() as u64).min(MAX_AMOUNT))
}
