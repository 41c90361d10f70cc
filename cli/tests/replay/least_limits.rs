//! The least limits are held to their meaning: replay with them, and with one less.

use serde_json::{Value, json};

use crate::run::{Replay, one_rule, request};

/// Ten seconds of 200 clients, a few of them busy.
fn traffic(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let line = |index: u64| {
        let client = if index < 200 { index } else { (random.f64().powi(3) * 200.0) as u64 };
        let fields = json!({
            "status": if random.bool() { 200 } else { 401 },
            "duration": random.u64(..300),
            "headers": {"cost": random.u64(1..4)},
            "response_headers": {"used": random.u64(..9)},
        });
        request(random.u64(..10_000), &format!("192.0.2.{client}"), fields)
    };
    (0..1_500).map(line).collect()
}

fn assert_least(mut rule: Value, log: &str) {
    let mut replay_with = |limit: u64| {
        rule["limits"]["limit"] = limit.into();
        Replay::new(one_rule(rule.clone()), log).report()["rules"][0].take()
    };
    let found = replay_with(5);
    for (least, may_reject) in [("least_for_nobody", 0), ("least_for_top_percent", 2)] {
        let least = found["limits"][0][least].as_u64().unwrap();
        let [at, below] = [least, least - 1]
            .map(|limit| replay_with(limit)["clients_rejected"].as_u64().unwrap());
        assert!(
            at <= may_reject && below > may_reject,
            "{at} clients at {least}, {below} below: {found}"
        );
    }
}

#[test]
fn for_every_algorithm() {
    let limits = [
        json!({"window": "2s"}),
        json!({"window": "2s", "align": "first_request"}),
        json!({"window": "2s", "align": "staggered"}),
        json!({"window": "2s", "algorithm": "sliding_log"}),
        json!({"window": "2s", "algorithm": "sliding_counter"}),
        json!({"window": "2s", "algorithm": "token_bucket"}),
        json!({"window": "2s", "algorithm": "token_bucket", "burst": 6}),
        json!({"window": "2s", "algorithm": "leaky_bucket", "max_delay": "500ms"}),
        json!({"algorithm": "concurrency"}),
    ];
    for (seed, limit) in (0..).zip(limits) {
        assert_least(json!({"limits": limit}), &traffic(seed));
    }
}

#[test]
fn with_costs_and_counted_statuses() {
    for (seed, algorithm) in (0..).zip(["fixed_window", "sliding_log", "token_bucket"]) {
        for mut rule in [
            json!({"cost": {"from": "header:cost", "default": 1}}),
            json!({"cost": {"from": "response_header:used", "default": 2}}),
            json!({"count": {"status": 401}}),
        ] {
            rule["limits"] = json!({"window": "2s", "algorithm": algorithm});
            assert_least(rule, &traffic(seed));
        }
    }
}

#[test]
fn a_sliding_log_is_sized_to_the_millisecond() {
    let policy =
        one_rule(json!({"limits": {"limit": 1, "window": "1h", "algorithm": "sliding_log"}}));
    let log = [0, 1, 3_600_001].map(|time| request(time, "192.0.2.1", json!({}))).concat();
    assert_eq!(Replay::new(policy, log).report()["rules"][0]["limits"][0]["least_for_nobody"], 2);
}

#[test]
fn no_rate_makes_up_for_too_small_a_burst() {
    let limit = json!({"limit": 1, "window": "1s", "algorithm": "token_bucket", "burst": 2});
    let replay = Replay::new(
        one_rule(json!({"limits": limit})),
        request(0, "192.0.2.1", json!({})).repeat(3),
    );
    assert_eq!(
        replay.report()["rules"][0]["limits"][0].get("least_for_nobody"),
        Some(&Value::Null)
    );
    assert!(replay.stdout(&["log"]).contains("needs a larger burst"));
}
