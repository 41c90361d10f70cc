//! Decides a request that Redis cannot decide, and notes what Redis has to be charged for it.

use super::{Fleet, first_fleet_charge};
use crate::algorithm::Verdict;
use crate::host::{Host, Metric};
use crate::limiter::{Charge, Limiter, Outcome, RedisStatus, Transaction};
use crate::policy::OnError;
use crate::time::Now;

impl<H: Host> Fleet<H> {
    /// Applies `on_error`. The first `early` charges have been made already.
    pub(super) fn fall_back(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        early: usize,
        now: Now,
    ) {
        let split = first_fleet_charge(transaction);
        let charges = &mut transaction.charges;
        let (is_down, is_shadow) = (self.is_down(), charges[split].counter.shadow);
        if !is_down && !is_shadow {
            self.host.count(Metric::RedisOverloaded, 1);
        }
        for charge in charges[split..].iter_mut().filter(|charge| charge.counter.has_slots()) {
            charge.record.token = self.fallback_holder.into();
        }
        let steady = self.host.steady_clock();
        let allowed = match self.on_error {
            _ if is_shadow => limiter.charge_or_reject(&mut charges[early..], now),
            OnError::Reject => {
                limiter.refund(&charges[..early], now);
                transaction.outcome = Outcome::Unavailable;
                return;
            }
            // Only while Redis is down, or overloading it would be a way around a limit.
            OnError::Allow if is_down => {
                self.lag.announce(&charges[split..], steady);
                let allowed = limiter.charge_or_reject(&mut charges[early..split], now);
                if allowed {
                    charges[split..]
                        .iter_mut()
                        .for_each(|it| count_without_limiting(limiter, it, now));
                }
                allowed
            }
            OnError::Allow | OnError::Local => {
                if limiter.has_room(&mut charges[split..].to_vec(), now) {
                    self.lag.announce(&charges[split..], steady);
                }
                limiter.charge_or_reject(&mut charges[early..], now)
            }
        };
        if allowed {
            for charge in charges[split..].iter_mut().filter(|it| it.counter.counts_requests()) {
                self.note_unconfirmed(charge, transaction.awaits_response);
            }
        } else {
            limiter.refund(&charges[..early], now);
        }
        limiter.set_outcome(transaction, allowed);
    }

    /// A refundable charge is reported only when its response has made it final. Redis cuts a late
    /// charge off at the counter's capacity, so a refund after that could free too much.
    fn note_unconfirmed(&mut self, charge: &mut Charge, awaits_response: bool) {
        let counter = charge.counter;
        if awaits_response && counter.limit.is_refundable && !counter.has_slots() {
            charge.record.redis = RedisStatus::Owed;
            if !counter.shadow {
                self.lag.add_unsettled(self.host.steady_clock());
            }
        } else {
            charge.record.redis = RedisStatus::Counted;
            self.add_to_backlog(charge);
        }
    }

    pub(super) fn add_to_backlog(&mut self, charge: &Charge) {
        self.backlog.set_clock(self.host.wall_clock(), self.redis_time());
        self.backlog.add(charge);
        self.lag.has_unsent |= !charge.counter.shadow;
        self.lag.extend(self.host.steady_clock());
    }
}

/// Charges the local copy if it has room. If not, it is at its capacity, and Redis is owed nothing.
fn count_without_limiting<H: Host>(limiter: &mut Limiter<H>, charge: &mut Charge, now: Now) {
    if charge.counter.counts_requests() && !limiter.try_charge(std::slice::from_mut(charge), now) {
        charge.amount = 0;
    }
    charge.result.verdict = Verdict::Pass;
}
