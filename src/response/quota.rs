//! The `X-RateLimit` headers.

use super::{Headers, Responder, upstream};
use crate::limiter::{Charge, Role, Transaction};
use crate::policy::Response;
use crate::time::{Now, Timestamp};

impl Responder {
    /// Reports the tightest limit for each header suffix. Few settings need `now`, which costs a
    /// call to the host.
    pub fn quota_headers(
        &self,
        transaction: &Transaction,
        now: impl Fn() -> Now,
        headers: &mut impl Headers,
    ) {
        for (index, charge) in transaction.charges.iter().enumerate() {
            let response = &self.policy.rules[charge.counter.rule].response;
            let rule_text = &self.rule_texts[charge.counter.rule];
            if charge.counter.role != Role::Limit
                || !response.x_ratelimit_headers
                || transaction.charges.len() > 1 && self.is_outdone(transaction, index)
            {
                continue;
            }
            // Looking for absent headers costs less than reading the status.
            let theirs = headers.upstream_header(&rule_text.remaining_header);
            let has_theirs = theirs.is_some()
                || headers.upstream_header(&rule_text.limit_header).is_some()
                || headers.upstream_header(&rule_text.reset_header).is_some();
            let remaining = charge.result.quota.remaining;
            let upstream_prevails = |headers: &_| {
                has_theirs && upstream::x_ratelimit_prevails(theirs.as_deref(), remaining, headers)
            };
            if !claim(headers, &rule_text.limit_header, charge, upstream_prevails) {
                continue;
            }
            let reset = reset(charge, response, &now);
            let names =
                [&rule_text.limit_header, &rule_text.remaining_header, &rule_text.reset_header];
            for (name, number) in names.into_iter().zip([
                charge.counter.limit.limit,
                charge.result.quota.remaining,
                reset,
            ]) {
                let mut digits = itoa::Buffer::new();
                let value = digits.format(number).as_bytes();
                if has_theirs { headers.set(name, value) } else { headers.add(name, value) }
            }
        }
        if self.ietf {
            self.ietf_headers(transaction, now, headers);
        }
    }

    /// Whether another charge, tighter or as tight and earlier, is reported under the same names.
    #[inline(never)]
    fn is_outdone(&self, transaction: &Transaction, index: usize) -> bool {
        let charge = &transaction.charges[index];
        transaction.charges.iter().enumerate().any(|(other_index, other)| {
            let response = &self.policy.rules[other.counter.rule].response;
            other.counter.role == Role::Limit
                && response.x_ratelimit_headers
                && (other.precedence(), other_index) < (charge.precedence(), index)
                && (other.counter.rule == charge.counter.rule
                    || response.header_suffix
                        == self.policy.rules[charge.counter.rule].response.header_suffix)
        })
    }
}

/// The value of `X-RateLimit-Reset`.
pub(super) fn reset(charge: &Charge, response: &Response, now: &impl Fn() -> Now) -> u64 {
    let since =
        if response.reset_as_seconds { now().on(charge.counter.clock) } else { Timestamp::EPOCH };
    charge.result.quota.reset.since(since).seconds()
}

/// Decides whether this policy writes the family of headers that starts with `name`. It does not if
/// another policy in the filter chain has written a tighter limit, or if no policy has written any
/// and the upstream's own headers prevail.
pub(super) fn claim<H: Headers>(
    headers: &mut H,
    name: &str,
    charge: &Charge,
    upstream_prevails: impl FnOnce(&H) -> bool,
) -> bool {
    let urgency = if charge.is_rejected() { 0 } else { charge.result.quota.remaining + 1 };
    let writes =
        headers.claimed(name).map_or_else(|| !upstream_prevails(headers), |other| urgency < other);
    if writes {
        headers.claim(name, urgency);
    }
    writes
}
