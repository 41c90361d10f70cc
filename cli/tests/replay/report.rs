//! What the report says of each rule.

use serde_json::{Value, json};

use crate::run::{Replay, column, one_rule, request};

/// Client N sends N requests at once, for N from 1 up.
fn staircase(clients: u64) -> String {
    let of_client =
        |n: u64| request(n, &format!("192.0.2.{n}"), json!({"path": "/"})).repeat(n as usize);
    (1..=clients).map(of_client).collect()
}

fn per_minute(limit: u64) -> Value {
    json!([{"limit": limit, "window": "1m"}])
}

#[test]
fn it_counts_requests_and_clients_and_names_those_hit_hardest() {
    let replay = Replay::new(one_rule(json!({"limits": per_minute(188)})), staircase(200));
    let rule = &replay.report()["rules"][0];
    let counts = ["matched", "rejected", "clients", "clients_rejected"].map(|name| &rule[name]);
    assert_eq!(counts, [20_100, 78, 200, 12]);
    let hardest = rule["hit_hardest"].as_array().unwrap();
    assert_eq!(column(hardest, "rejected"), json!([12, 11, 10, 9, 8, 7, 6, 5, 4, 3]));
    assert_eq!(hardest[0]["requests"], 200);
    assert!(hardest[1]["key"].as_str().unwrap().contains("192.0.2.199"));
    let limit = &rule["limits"][0];
    assert_eq!([&limit["least_for_nobody"], &limit["least_for_top_percent"]], [200, 198]);

    let text = replay.stdout(&["log", "--top", "1"]);
    assert!(text.contains("matched 20,100 requests from 200 clients"), "{text}");
    assert!(text.contains("192.0.2.200") && !text.contains("192.0.2.199"), "{text}");
}

#[test]
fn a_shadow_rule_reports_and_changes_nothing() {
    let policy = json!({"rules": [
        {"name": "live", "limits": per_minute(3)},
        {"name": "trial", "mode": "shadow", "limits": per_minute(2)},
        {"name": "unused", "match": {"path": "/other"}, "limits": per_minute(1)},
    ]});
    let replay = Replay::new(policy, staircase(4));
    let report = replay.report();
    assert_eq!([&report["rejected"], &report["would_reject"]], [1, 2]);
    let rules = report["rules"].as_array().unwrap();
    assert_eq!(column(rules, "matched"), json!([10, 10, 0]));
    assert_eq!(column(rules, "rejected"), json!([1, 2, 0]));
    assert_eq!(
        column(&replay.decisions()[6..], "would_reject"),
        json!([null, null, "trial", null])
    );
    assert!(replay.stdout(&["log"]).contains("matched no request"));
}

#[test]
fn bans_holds_and_bad_requests_are_told_apart() {
    let log = request(0, "192.0.2.1", json!({})).repeat(6);
    let ban = json!({"ban": {"after": 2, "within": "1m", "for": "1h"}});
    let bucket = json!({"limits": {"algorithm": "leaky_bucket", "limit": 1, "window": "1s", "max_delay": "2s"}});
    let keyed = json!({"key": "header:k", "on_missing_key": "reject"});
    for (rule, counts, third_decision) in [
        (ban, [5, 3, 0, 0], ("retry_after", json!(3_600))),
        (bucket, [3, 0, 2, 0], ("held_ms", json!(2_000))),
        (keyed, [6, 0, 0, 6], ("bad_request", json!("header:k"))),
    ] {
        let replay = Replay::new(one_rule(rule), &log);
        let rule = &replay.report()["rules"][0];
        assert_eq!(
            ["rejected", "banned", "delayed", "bad_requests"].map(|name| &rule[name]),
            counts
        );
        assert_eq!(replay.decisions()[2][third_decision.0], third_decision.1);
    }
}

#[test]
fn an_override_is_sized_on_its_own_clients() {
    let overrides =
        json!([{"match": {"ip": ["192.0.2.5", "192.0.2.6"]}, "limits": per_minute(50)}]);
    let report = Replay::new(one_rule(json!({"overrides": overrides})), staircase(6)).report();
    let limits = report["rules"][0]["limits"].as_array().unwrap();
    assert_eq!(column(limits, "limit"), json!([1, 50]));
    assert_eq!(column(limits, "clients"), json!([4, 2]));
    assert_eq!(column(limits, "least_for_nobody"), json!([4, 6]));
}

#[test]
fn fleet_rules_are_counted_with_no_redis() {
    let mut policy = one_rule(json!({}));
    (policy["name"], policy["redis"]) = (json!("shop"), json!({"cluster": "redis"}));
    assert_eq!(Replay::new(policy, staircase(3)).report()["rejected"], 3);
}

#[test]
fn a_long_request_keeps_its_slot_to_its_end() {
    let policy = one_rule(json!({"limits": {"algorithm": "concurrency", "limit": 1}}));
    let log = [(0, 300_000), (299_999, 0), (300_000, 0)]
        .map(|(time, duration)| request(time, "192.0.2.1", json!({"duration": duration})));
    let decisions = Replay::new(policy, log.concat()).decisions();
    assert_eq!(column(&decisions, "allowed"), json!([true, false, true]));
}

#[test]
fn running_out_of_memory_is_reported() {
    let mut policy = one_rule(json!({}));
    policy["max_memory"] = "64KiB".into();
    let client = |n: u32| request(0, &std::net::Ipv4Addr::from(n).to_string(), json!({}));
    let report = Replay::new(policy, (1..=8_000).map(client).collect::<String>()).report();
    assert!(report["warnings"].to_string().contains("max_memory"), "{report}");
    assert_eq!(report["rules"][0]["clients"], 8_000);
}

#[test]
fn a_client_is_named_by_its_key() {
    let fields = json!({"path": "/a?user=ann", "headers": {"k": "secret", "cookie": "x=1; id=7"}});
    let log = request(0, "2001:db8::1", fields).repeat(2);
    for (key, name) in [
        (json!("ip"), "ip=2001:db8::/64"),
        (json!(["header:k", "query:user"]), "header:k=secret, query:user=ann"),
        (json!(["cookie:id", "path"]), "cookie:id=7, path=/a"),
        (json!("header:other"), "ip=2001:db8::/64 (no header:other)"),
        (json!([]), "everybody"),
    ] {
        let report = Replay::new(one_rule(json!({"key": key})), &log).report();
        assert_eq!(report["rules"][0]["hit_hardest"][0]["key"], name);
    }
}

#[test]
fn a_preflight_is_counted_apart_if_the_log_shows_its_headers() {
    let policy = one_rule(json!({"key": "header:x-api-key", "on_missing_key": "reject"}));
    let report = |headers: Value| {
        let line = request(0, "192.0.2.1", json!({"method": "OPTIONS", "headers": headers}));
        Replay::new(&policy, line).report()
    };
    let mut headers =
        json!({"Origin": "https://a.example", "Access-Control-Request-Method": "PUT"});
    assert_eq!(report(headers.clone())["rules"][0]["bad_requests"], 0);
    headers["cookie"] = "a=b".into();
    assert_eq!(report(headers)["rules"][0]["bad_requests"], 1);
    assert!(report(json!({})).to_string().contains("CORS preflights count as ordinary"));
}
