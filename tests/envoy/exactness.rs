//! Counts are exact across workers, and all-or-nothing across limits and rules.

use crate::prelude::*;

#[test]
fn a_thousand_requests_at_once_on_eight_workers_admit_exactly_the_limit() {
    let mut rules = each_algorithm(100, json!({})).to_vec();
    rules.push(rule("leaky_bucket", one_drop()));
    let envoy = Config::with_policy(policy(rules)).workers(8).start();
    for name in algorithms() {
        assert_eq!(passed(&envoy.at_once(&call(name, "a"), 1000)), 100, "{name}");
    }
    assert_eq!(passed(&envoy.at_once(&call("leaky_bucket", "a"), 1000)), 1);
}

#[test]
fn workers_that_race_for_the_first_request_of_a_key_admit_one() {
    let envoy = Config::with_policy(policy([rule("r", hourly(1))])).workers(8).start();
    let responses =
        envoy.race(8, |_, connection| in_turn(connection, (0..3000).map(|user| call("r", user))));
    assert_eq!(passed(&responses), 3000);
}

#[test]
fn contention_on_one_key_neither_rejects_nor_loses_a_count() {
    let envoy = Config::with_policy(policy([rule("r", hourly(16_000))])).workers(8).start();
    let responses =
        envoy.race(16, |_, connection| in_turn(connection, (0..1000).map(|_| call("r", "hot"))));
    assert_eq!(passed(&responses), 16_000);
    let mut remaining = Vec::from_iter(responses.iter().map(|response| quota(response).1));
    remaining.sort_unstable();
    assert!(remaining.into_iter().eq(0..16_000), "each request has a Remaining of its own");
    assert_eq!(envoy.passes(&call("r", "hot"), 5), 0);
}

/// Five for each user and ten for all, for each algorithm and with the rules in both orders.
pub fn each_and_all() -> (Vec<String>, Vec<Value>) {
    let (mut paths, mut rules) = (Vec::new(), Vec::new());
    for ((algorithm, each), (_, all)) in
        counting_algorithms(5).into_iter().zip(counting_algorithms(10))
    {
        for all_first in [false, true] {
            let path = format!("{algorithm}-{all_first}");
            let all =
                rule(&path, all.clone()).with(json!({"name": format!("{path}-all"), "key": []}));
            let each = rule(&path, each.clone());
            rules.extend(if all_first { [all, each] } else { [each, all] });
            paths.push(path);
        }
    }
    (paths, rules)
}

#[test]
fn a_request_that_one_rule_rejects_uses_up_nothing_of_another() {
    let (paths, rules) = each_and_all();
    let envoy = serve(rules);
    for path in paths {
        assert_eq!(
            ["a", "b", "c"].map(|user| envoy.passes(&call(&path, user), 8)),
            [5, 5, 0],
            "{path}"
        );
    }
}

#[test]
fn a_race_across_two_rules_admits_no_more_than_either_and_loses_no_room() {
    let all = rule("r", hourly(300)).with(json!({"name": "all", "key": []}));
    let envoy = serve([rule("r", hourly(2)), all]);
    let responses =
        envoy.race(8, |_, connection| in_turn(connection, (0..100).map(|user| call("r", user))));
    assert_eq!(passed(&responses), 200);
    let others = in_turn(envoy.connect(), (100..400).map(|user| call("r", user)));
    assert_eq!(passed(&others), 100);
}

#[test]
fn a_request_that_one_limit_rejects_uses_up_nothing_of_the_rules_other_limit() {
    let daily = json!({"limit": 10, "window": "1d", "algorithm": "sliding_log"});
    let envoy = serve([rule("r", json!([daily, hourly(3)]))]);
    assert_eq!(envoy.passes(&call("r", "a"), 20), 3);
    envoy.push_policy(policy([rule("r", json!([daily, hourly(100)]))]));
    assert_eq!(envoy.passes(&call("r", "a"), 20), 7);
}

#[test]
fn rules_with_the_same_limits_have_separate_counters() {
    let envoy = serve([rule("one", hourly(3)), rule("two", hourly(3))]);
    assert_eq!(["one", "two"].map(|name| envoy.passes(&call(name, "a"), 5)), [3, 3]);
}

#[test]
fn policies_with_the_same_rules_have_separate_counters() {
    // Both see every request, so a shared counter would let half as many through.
    let named = |name| policy([rule("r", hourly(6))]).with(json!({"name": name}));
    let named_by_plugin = json!({"rules": [rule("r", hourly(6))]});
    let envoy = Config::default()
        .filter(tidegate("first", named("one")))
        .filter(tidegate("second", named("two")))
        .filter(tidegate("third", &named_by_plugin))
        .filter(tidegate("fourth", &named_by_plugin))
        .start();
    assert_eq!(envoy.passes(&call("r", "a"), 10), 6);
}

#[test]
fn a_request_is_counted_whatever_the_upstream_answers() {
    let (envoy, backend) = proxy([rule("r", hourly(2))]);
    let statuses = [0; 3].map(|_| envoy.send(&call("r", "a").header("x-status", "500")).status);
    assert_eq!(statuses, [500, 500, 429]);
    assert_eq!(backend.received().len(), 2);
}
