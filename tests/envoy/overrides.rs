//! Plans and tiers.

use crate::prelude::*;

fn plan(name: &str, fields: Value) -> Value {
    json!({"match": {"values": {"header:x-plan": {"prefix": name}}}}).with(fields)
}

fn on_plan(rule: &str, user: &str, plan: &str) -> Request {
    call(rule, user).header("x-plan", plan)
}

#[test]
fn the_first_override_that_matches_replaces_the_limits_the_cost_or_both() {
    let overrides = [
        plan("pro-max", json!({"limits": hourly(12), "cost": 2})),
        plan("pro", json!({"limits": hourly(8)})),
        plan("heavy", json!({"cost": 2})),
        plan("internal", json!({"limits": []})),
        plan("blocked", json!({"limits": {"limit": 0}})),
    ];
    let envoy = serve([rule("r", hourly(4)).with(json!({"overrides": overrides}))]);
    let plans = ["free", "pro-max", "pro", "heavy", "internal", "blocked"];
    assert_eq!(plans.map(|name| envoy.passes(&on_plan("r", name, name), 15)), [4, 6, 8, 2, 15, 0]);
}

#[test]
fn an_override_goes_on_from_the_rules_counter() {
    let rules = counting_algorithms(10).into_iter().zip(counting_algorithms(20)).map(
        |((name, free), (_, pro))| {
            rule(name, free).with(json!({"overrides": plan("pro", json!({"limits": pro}))}))
        },
    );
    let envoy = serve(rules);
    for name in algorithms() {
        let passes =
            ["free", "pro", "free"].map(|plan| envoy.passes(&on_plan(name, "a", plan), 15));
        assert_eq!(passes, [10, 10, 0], "{name}");
    }
}

#[test]
fn no_respelling_and_no_repeated_value_earns_an_override() {
    let overrides = [
        plan("pro", json!({"limits": []})),
        json!({"match": {"path_prefix": "/r/cheap"}, "limits": []}),
    ];
    let envoy = serve([rule("r", hourly(2)).with(json!({"overrides": overrides}))]);
    assert_eq!(envoy.passes(&call("r/cheap/x", "a"), 5), 5);
    assert_eq!(envoy.passes(&call("r/cheap/../dear", "b"), 5), 2);
    assert_eq!(envoy.passes(&call("r/dear/../cheap", "c"), 5), 2);
    assert_eq!(envoy.passes(&on_plan("r", "d", "pro").header("x-plan", "free"), 5), 2);
}
