//! Warnings for what a policy reads and the logs do not have.

use tidegate::policy::{OnMissingKey, Policy, Source, SourceKind};
use tidegate::request::preflight::REQUEST_METHOD;

use super::fields::{Field, Side, origin};
use super::phrases::count;
use super::traffic::Traffic;
use crate::policy_file::reads_address;

pub fn of_policy(policy: &Policy, traffic: &Traffic) -> Vec<String> {
    let in_exempt = policy.exempt_sources().into_iter();
    let mut gaps: Vec<_> = in_exempt
        .filter_map(|source| {
            Some(format!("{}, which `exempt` reads", of_source(source, policy, traffic)?))
        })
        .collect();
    if let Some(name) = &policy.client_ip.header
        && traffic.seen((Side::Request, name.as_bytes())) == 0
    {
        gaps.push(format!(
            "the log has no header:{name} for `client_ip`, so the logged address is used"
        ));
    }
    let totals = &traffic.totals;
    if totals.with_unused_forwarded > 0
        && policy.client_ip.header.is_none()
        && reads_address(policy)
    {
        gaps.push(format!(
            "the log holds forwarded addresses for {} of {} requests, which the policy does not use; behind a balancer, \
             replay with \"client_ip\": {{\"from\": \"header:x-forwarded-for\", \"hops\": N}}, where N counts from the end of the logged list",
            count(totals.with_unused_forwarded),
            count(totals.requests),
        ));
    }
    if totals.signs.options && traffic.seen((Side::Request, REQUEST_METHOD)) == 0 {
        gaps.push(
            "the log has OPTIONS requests but no header:access-control-request-method, so any CORS preflights \
             count as ordinary requests here, although the filter counts them apart"
                .into(),
        );
    }
    let reads_path = traffic.fields.0[Field::PATH.0].wanted;
    if reads_path && totals.signs.envoy_gateway_path && !totals.signs.envoy_headers {
        gaps.push(
            "Envoy Gateway logs a rewritten path in place of the original, which the filter sees, \
             unless its ClientTrafficPolicy has `headers.enableEnvoyHeaders: true`"
                .into(),
        );
    }
    gaps
}

pub fn of_rule(policy: &Policy, rule: usize, has_slots: bool, traffic: &Traffic) -> Vec<String> {
    let mut gaps = Vec::new();
    for source in policy.rule_sources(rule) {
        let Some(gap) = of_source(source, policy, traffic) else { continue };
        let is_in_key = policy.key_sources(rule).iter().any(|key| key.kind == source.kind);
        let effect = match policy.on_missing_key(rule) {
            _ if !is_in_key => "which this rule reads, so it counts as absent",
            OnMissingKey::Ip if source.kind != SourceKind::Ip => {
                "so the address stands in for it in the key"
            }
            OnMissingKey::Ip | OnMissingKey::Shared => "so those requests share one counter",
            OnMissingKey::Skip => "so this rule skips those requests",
            OnMissingKey::Reject => "so those requests get 400",
        };
        gaps.push(format!("{gap}, {effect}"));
    }

    let totals = &traffic.totals;
    let mut note = |what: &str, seen, effect| {
        gaps.extend(lack(what, seen, totals.requests).map(|gap| format!("{gap}, so {effect}")));
    };
    for name in policy.cost_headers(rule) {
        if traffic.seen((Side::Response, name.as_bytes())) == 0 {
            note(&format!("response_header:{name}"), 0, "the default cost stands");
        }
    }
    if policy.rules[rule].count.is_some() {
        note("status", totals.with_status, "those requests all count");
    }
    if has_slots {
        note("duration", totals.with_duration, "those requests take up no concurrency");
    }
    gaps
}

fn of_source(source: &Source, policy: &Policy, traffic: &Traffic) -> Option<String> {
    let mut seen = traffic.seen(origin(&source.kind));
    if let (SourceKind::Ip, Some(name)) = (&source.kind, &policy.client_ip.header) {
        seen = seen.max(traffic.seen((Side::Request, name.as_bytes())));
    }
    // Real requests often lack a header. Only its absence from all of them points to the log.
    let is_optional =
        matches!(source.kind, SourceKind::Header(_) | SourceKind::Cookie(_) | SourceKind::Route);
    if is_optional && seen > 0 { None } else { lack(&source.text, seen, traffic.totals.requests) }
}

fn lack(what: &str, seen: u64, requests: u64) -> Option<String> {
    match requests - seen {
        0 => None,
        _ if seen == 0 => Some(format!("the log has no {what}")),
        lacking => Some(format!(
            "the log has no {what} for {} of {} requests",
            count(lacking),
            count(requests)
        )),
    }
}
