//! Shadow mode counts and reports, and does nothing else.

use crate::bans::ban_after;
use crate::prelude::*;

fn shadow(value: Value) -> Value {
    value.with(json!({"mode": "shadow"}))
}

#[test]
fn a_shadow_policy_never_rejects_delays_or_adds_headers() {
    let drip = json!({"limit": 1, "window": "20s", "algorithm": "leaky_bucket", "max_delay": "1m"});
    let rules = [
        rule("r", hourly(2)).with(ban_after(1)),
        rule("held", drip).with(json!({"jitter": {"fraction": 1, "max_delay": "1m"}})),
        rule("keyless", hourly(2))
            .with(json!({"key": "header:absent", "on_missing_key": "reject"})),
        rule("enforced", hourly(2)).with(json!({"mode": "enforce"})),
    ];
    let envoy = Config::with_policy(shadow(policy(rules))).start();
    for name in ["r", "held", "keyless"] {
        for response in envoy.at_once(&call(name, "a"), 7) {
            let added = response
                .headers
                .iter()
                .any(|(name, _)| name.contains("ratelimit") || name == "retry-after");
            assert!(response.status == 200 && !added, "{name}: {response:?}");
        }
    }
    envoy.expect_metric("rule.r.would_reject", 5);
    envoy.expect_metric("rule.r.allowed", 2);
    assert_eq!(["rule.r.rejected", "rule.held.delayed"].map(|name| envoy.metric(name)), [0, 0]);
    assert_eq!(envoy.passes(&call("enforced", "a"), 4), 2);
}

#[test]
fn a_shadow_rule_changes_nothing_for_the_others() {
    let envoy =
        serve([shadow(rule("r", hourly(2)).with(json!({"name": "trial"}))), rule("r", hourly(5))]);
    let remaining = [0; 5].map(|_| quota(&envoy.send(&call("r", "a"))));
    assert_eq!(remaining, [(5, 4), (5, 3), (5, 2), (5, 1), (5, 0)]);
    envoy.expect_metric("rule.trial.would_reject", 3);
    assert_rejected(&envoy.send(&call("r", "a")), "r", nearly(3600));
}

#[test]
fn a_rule_that_leaves_the_shadow_keeps_its_counts() {
    let envoy = serve([shadow(rule("r", hourly(5)))]);
    assert_eq!(envoy.passes(&call("r", "a"), 3), 3);
    envoy.push_policy(policy([rule("r", hourly(5))]));
    assert_eq!(envoy.passes(&call("r", "a"), 5), 2);
}
