//! Counters outlive the policy that made them.

use serde_json::json;

use crate::proxy::*;
use crate::test;

#[test]
fn a_used_up_limit_outlives_edits_around_it() {
    for algorithm in WINDOWED {
        let api = rule("api", limit(algorithm, 3, "1h"));
        let other = |name, most| rule(name, limit("fixed_window", most, "1m"));
        let original = json!({"rules": [api, other("other", 100)]});
        let mut proxy = Proxy::new(original.clone());
        assert_eq!(proxy.burst(&from("ann"), 4), 3);
        for edited in [
            original,
            json!({"rules": [api, other("other", 200)]}),
            json!({"rules": [other("other", 200), api]}),
            json!({"rules": [other("ahead", 5), api], "max_memory": "1MiB"}),
            policy(json!([limit(algorithm, 9, "1s"), limit(algorithm, 3, "60m")]), json!({})),
        ] {
            proxy.reload(edited.clone());
            assert_eq!(proxy.send(&from("ann")).details, "tidegate_rate_limited[api]", "{edited}");
        }
    }
}

#[test]
fn a_counter_holds_what_was_used_when_its_limit_changes() {
    for algorithm in WINDOWED.into_iter().chain(["concurrency"]) {
        let limited_to = |most| policy(limit(algorithm, most, "1h"), json!({}));
        let mut proxy = Proxy::new(limited_to(10));
        assert_eq!(proxy.burst(&from("ann"), 11), 10);
        proxy.reload(limited_to(20));
        assert_eq!(proxy.burst(&from("ann"), 20), 10, "{algorithm}");
        proxy.reload(limited_to(5));
        let reply = proxy.send(&from("ann"));
        assert_eq!((reply.status, reply.remaining()), (429, 0), "{algorithm}");
    }
}

#[test]
fn retry_after_is_the_least_under_a_changed_limit() {
    for algorithm in WINDOWED {
        for (used, changed) in [(10, 5), (8, 5), (8, 2), (10, 1), (10, 9)] {
            let mut proxy = Proxy::new(policy(limit(algorithm, 10, "1m"), json!({})));
            assert_eq!(proxy.burst(&from("ann"), used), used);
            proxy.reload(policy(limit(algorithm, changed, "1m"), json!({})));
            proxy.assert_retry_after_is_least(&from("ann"));
        }
    }
}

#[test]
fn an_override_uses_the_counter_of_its_rule() {
    for algorithm in WINDOWED {
        let overrides = json!({"overrides": [
            {"match": {"path": "/pro"}, "limits": limit(algorithm, 20, "1h")},
            {"match": {"path": "/free"}, "limits": []},
        ]});
        let mut proxy = Proxy::new(policy(limit(algorithm, 10, "1h"), overrides));
        let passed = ["/", "/free", "/pro", "/"].map(|path| proxy.burst(&to(path, "ann"), 30));
        assert_eq!(passed, [10, 30, 10, 0], "{algorithm}");
    }
}

#[test]
fn another_algorithm_window_or_alignment_is_another_counter() {
    let mut proxy = Proxy::new(policy(limit("fixed_window", 2, "1h"), json!({})));
    let aligned = ["first_request", "staggered"]
        .map(|align| json!({"limit": 2, "window": "1h", "align": align}));
    let windows = ["2h", "31d", "month"].map(|window| limit("fixed_window", 2, window));
    let algorithms = WINDOWED.map(|algorithm| limit(algorithm, 2, "1h"));
    for limits in algorithms.into_iter().chain(aligned).chain(windows) {
        proxy.reload(policy(limits.clone(), json!({})));
        assert_eq!(proxy.burst(&from("ann"), 3), 2, "{limits}");
    }
}
