//! The IETF's `RateLimit` and `RateLimit-Policy` headers, which are structured fields (RFC 9651).

use std::borrow::Cow;

use sfv::{Integer, KeyRef, ListSerializer, StringRef, key_ref, string_ref};

use super::quota::claim;
use super::{Headers, Responder, upstream};
use crate::algorithm::Window;
use crate::limiter::{Charge, Role, Transaction, same_client};
use crate::time::Now;

/// Keeps the headers to a size that clients and other proxies accept.
const MAX_ITEMS: usize = 16;

const QUOTA: &KeyRef = key_ref("q");
const WINDOW: &KeyRef = key_ref("w");
const UNIT: &KeyRef = key_ref("qu");
const REMAINING: &KeyRef = key_ref("r");
const RESET: &KeyRef = key_ref("t");
const AVAILABLE: &KeyRef = key_ref("a");
const CONCURRENT_REQUESTS: &StringRef = string_ref("concurrent-requests");

impl Responder {
    #[inline(never)]
    pub(super) fn ietf_headers<H: Headers>(
        &self,
        transaction: &Transaction,
        now: impl Fn() -> Now,
        headers: &mut H,
    ) {
        // Each limit with its number in its rule, if the rule has several.
        let mut items: Vec<(&Charge, Option<u64>)> = Vec::new();
        for group in transaction.charges.chunk_by(same_client) {
            if self.policy.rules[group[0].counter.rule].response.ietf_headers {
                let limits = || group.iter().filter(|charge| charge.counter.role == Role::Limit);
                let numbered = limits().nth(1).is_some();
                items.extend(
                    limits().zip(1..).map(|(charge, number)| (charge, numbered.then_some(number))),
                );
            }
        }
        // Only the first few are sent, so only they are put in order.
        for sorted in 0..items.len().min(MAX_ITEMS) {
            let next = (sorted..items.len()).min_by_key(|&index| items[index].0.precedence());
            items.swap(sorted, next.unwrap_or(sorted));
        }
        let Some(&(tightest, _)) = items.first() else { return };
        let upstream_prevails = |headers: &H| {
            let remaining = tightest.result.quota.remaining;
            headers
                .upstream_header("ratelimit")
                .is_some_and(|theirs| upstream::ietf_prevails(&theirs, remaining, headers))
        };
        if !claim(headers, "ratelimit", tightest, upstream_prevails) {
            return;
        }
        items.truncate(MAX_ITEMS);

        let now = now();
        let (mut policies, mut quotas) = (ListSerializer::new(), ListSerializer::new());
        for (index, &(charge, number)) in items.iter().enumerate() {
            let Charge { counter, result, .. } = charge;
            // A repeated key is counted under each of its values, and the tightest is reported.
            let is_repeat =
                |other: &(&Charge, _)| (other.0.counter.rule, other.1) == (counter.rule, number);
            if items[..index].iter().any(is_repeat) {
                continue;
            }
            let name = &self.rule_texts[counter.rule].header_name;
            let name = number.map_or(Cow::from(name), |number| format!("{name}-{number}").into());
            let Ok(name) = StringRef::from_str(&name) else { continue };

            let mut policy = policies.bare_item(name);
            policy.parameter(QUOTA, integer(counter.limit.limit));
            match counter.limit.window() {
                Window::Span(span) => policy.parameter(WINDOW, integer(span.seconds())),
                _ if counter.has_slots() => policy.parameter(UNIT, CONCURRENT_REQUESTS),
                _ => {}
            }
            // Draft 10 reads `r` and `t`, draft 12 reads `a` and `w`, and each ignores the others.
            let left = integer(result.quota.remaining);
            let seconds = integer(result.quota.reset.since(now.on(counter.clock)).seconds());
            quotas.bare_item(name).parameters([
                (REMAINING, left),
                (RESET, seconds),
                (AVAILABLE, left),
                (WINDOW, seconds),
            ]);
        }
        headers.set("ratelimit-policy", policies.finish().unwrap_or_default().as_bytes());
        headers.set("ratelimit", quotas.finish().unwrap_or_default().as_bytes());
    }
}

fn integer(number: u64) -> Integer {
    number.try_into().unwrap_or(Integer::MAX)
}
