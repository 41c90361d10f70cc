//! Counts each rule's part in a decision, and reports a client address that cannot be trusted.

use super::Engine;
use crate::host::{Host, Metric, RuleMetric};
use crate::limiter::{Charge, Outcome, Transaction};
use crate::store::{Key, update_record};

pub fn count_allowed(host: &impl Host, transaction: &Transaction) {
    transaction.rules.iter().for_each(|&rule| host.count_rule(rule, RuleMetric::Allowed));
}

/// `rejected` is the metric for the rules that had no room.
pub fn count_outcome(host: &impl Host, transaction: &Transaction, rejected: RuleMetric) {
    match (transaction.outcome, &transaction.bad_request) {
        (Outcome::Allowed, _) => count_allowed(host, transaction),
        (Outcome::Rejected, Some(bad_request)) => host.count_rule(bad_request.rule, rejected),
        (Outcome::Rejected, None) => {
            for charges in transaction.charges.chunk_by(|a, b| a.counter.rule == b.counter.rule) {
                let rule = charges[0].counter.rule;
                if charges.iter().any(Charge::is_rejected) {
                    host.count_rule(rule, rejected);
                }
                if charges.iter().any(Charge::is_banned) {
                    host.count_rule(rule, RuleMetric::Banned);
                }
            }
        }
        (Outcome::Undecided | Outcome::Unavailable, _) => {}
    }
}

impl<H: Host> Engine<H> {
    /// The warning is logged once for the whole proxy.
    #[inline(never)]
    pub(super) fn report_untrusted_address(&mut self) {
        self.host.count(Metric::UntrustedAddress, 1);
        if std::mem::replace(&mut self.has_warned_of_address, true) {
            return;
        }
        let key = Key::new(self.policy.id.child().field(0, b"address warning").finish(), 0);
        if update_record(&self.host, &key, |[warned]| std::mem::replace(warned, 1) == 0) {
            log::warn!(
                "tidegate: policy {:?} got a client address that Envoy copied from the caller's own X-Forwarded-For, \
                 so all such requests share one counter. Set use_remote_address: true on the HTTP connection manager, \
                 with xff_num_trusted_hops if a balancer is in front (numTrustedProxies in Istio), or set the policy's \
                 client_ip to a header that your balancer writes",
                self.policy.name
            );
        }
    }
}
