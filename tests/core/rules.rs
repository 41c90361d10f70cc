//! Several limits and rules on one request.

use serde_json::{Value, json};

use crate::proxy::*;
use crate::seeds::{for_seeds, pick};
use crate::test;

/// Admits `most` at one instant, with any algorithm.
fn at_once(algorithm: &str, most: u64, window_seconds: u64) -> Value {
    let limit = limit(algorithm, most, &format!("{window_seconds}s"));
    if algorithm != "leaky_bucket" {
        return limit;
    }
    let last_leaves = (window_seconds * SECOND * (most - 1)).div_ceil(most);
    with(limit, json!({"max_delay": format!("{last_leaves}ms")}))
}

fn timed_algorithms() -> impl Iterator<Item = &'static str> {
    WINDOWED.into_iter().chain(["leaky_bucket"])
}

#[test]
fn a_rejected_request_uses_up_nothing_of_another_rule() {
    for algorithm in timed_algorithms().chain(["concurrency"]) {
        for (each_name, all_name) in [("a", "b"), ("b", "a")] {
            let each = rule(each_name, at_once(algorithm, 5, 60));
            let all = with(rule(all_name, at_once(algorithm, 10, 60)), json!({"key": []}));
            for rules in [[&each, &all], [&all, &each]] {
                let mut proxy = Proxy::new(json!({"rules": rules}));
                let passed = [("ann", 8), ("bob", 5), ("cy", 1)]
                    .map(|(user, times)| proxy.burst(&from(user), times));
                assert_eq!(passed, [5, 5, 0], "{rules:?}");
            }
        }
    }
}

#[test]
fn the_reply_describes_the_hour_when_only_the_minute_has_room() {
    let waits = [3_600, 3_601, 3_601, 1_200, 1_200];
    for (algorithm, wait) in timed_algorithms().zip(waits) {
        let (minute, hour) = (at_once(algorithm, 10, 60), at_once(algorithm, 3, 3_600));
        for limits in [[&minute, &hour], [&hour, &minute]] {
            let mut proxy = Proxy::new(policy(json!(limits), json!({})));
            assert_eq!(proxy.burst(&from("ann"), 3), 3);
            let reply = proxy.at(10 * SECOND).send(&from("ann"));
            let (limit, remaining, reset) = reply.quota();
            assert_eq!((limit, remaining, reply.retry_after()), (3, 0, wait - 10), "{algorithm}");
            // A leaky bucket takes a request into its queue before it has a token to spare.
            assert_eq!(reset, if algorithm == "leaky_bucket" { 3_600 } else { wait });
        }
    }
}

#[test]
fn waiting_retry_after_passes_and_a_second_less_does_not() {
    let algorithms: Vec<_> = timed_algorithms().collect();
    for_seeds(150, |rng| {
        let mut any_limit =
            |windows: &[u64]| at_once(pick(rng, &algorithms), rng.u64(2..12), pick(rng, windows));
        let rules = [
            rule("one", json!([any_limit(&[1, 7]), any_limit(&[60, 3_600])])),
            rule("two", any_limit(&[2, 45, 600])),
        ];
        let mut proxy = Proxy::new(json!({"rules": rules}));
        for _ in 0..6 {
            while proxy.send(&from("ann")).status == 200 {
                proxy.now += pick(rng, &[0, 0, 1, 30, 333]);
            }
            proxy.assert_retry_after_is_least(&from("ann"));
        }
    });
}

#[test]
fn the_longest_wait_decides_and_then_the_first_name() {
    let deciding = |rules: &[(&str, &str)]| {
        let rules = rules.iter().map(|(name, window)| rule(name, limit("fixed_window", 1, window)));
        let mut proxy = Proxy::new(json!({"rules": rules.collect::<Value>()}));
        proxy.send(&from("ann"));
        proxy.send(&from("ann")).details
    };
    assert_eq!(deciding(&[("a", "1m"), ("c", "1h"), ("b", "1s")]), "tidegate_rate_limited[c]");
    assert_eq!(deciding(&[("c", "1h"), ("b", "1h"), ("a", "1s")]), "tidegate_rate_limited[b]");
}

#[test]
fn an_admitted_request_is_told_of_the_limit_with_the_least_remaining() {
    let limits = json!([limit("fixed_window", 3, "1s"), limit("fixed_window", 4, "1h")]);
    let mut proxy = Proxy::new(policy(limits, json!({})));
    assert_eq!(proxy.send(&from("ann")).quota(), (3, 2, 1));
    assert_eq!(proxy.send(&from("ann")).quota(), (3, 1, 1));
    assert_eq!(proxy.at(SECOND).send(&from("ann")).quota(), (4, 1, 3_600));
}

#[test]
fn rules_and_policies_with_the_same_limits_count_apart() {
    let on_path = |name, path| {
        with(rule(name, limit("fixed_window", 2, "1m")), json!({"match": {"path": path}}))
    };
    let named = |name| json!({"name": name, "rules": [on_path("a", "/a"), on_path("b", "/b")]});
    let mut first = Proxy::new(named("first"));
    let mut second = Proxy::on(first.store.clone(), named("second"), 2, 0);
    for proxy in [&mut first, &mut second] {
        assert_eq!(["/a", "/b"].map(|path| proxy.burst(&to(path, "ann"), 3)), [2, 2]);
    }
    let mut namesake = Proxy::on(first.store.clone(), named("first"), 2, 1);
    assert_eq!(namesake.send(&to("/a", "ann")).status, 429);
}

#[test]
fn a_repeated_key_is_counted_under_every_value_or_none() {
    let mut proxy = Proxy::new(policy(limit("fixed_window", 3, "1m"), json!({})));
    let mut both = from("ann");
    both.add_header("x-user", "bob");
    assert_eq!(proxy.burst(&from("bob"), 2), 2);
    assert_eq!(proxy.burst(&both, 3), 1);
    assert_eq!(["ann", "bob"].map(|user| proxy.burst(&from(user), 3)), [2, 0]);
}

#[test]
fn a_bad_request_uses_up_nothing() {
    let strict = json!({"key": "header:x-cost", "on_missing_key": "reject"});
    let one = limit("fixed_window", 1, "1m");
    let rules = [rule("api", one.clone()), with(rule("strict", one), strict)];
    let mut proxy = Proxy::new(json!({"rules": rules}));
    assert_eq!(proxy.send(&from("ann")).status, 400);
    assert_eq!(proxy.send(&costing(1, "ann")).status, 200);
}
