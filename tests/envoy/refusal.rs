//! A bad policy is refused with its place and cause, and Envoy keeps the one that it had.

use crate::prelude::*;

const REFUSED: &str = "tidegate: policy refused: ";

/// Returns the lines that the refusal logged.
#[track_caller]
fn refuse(envoy: &Envoy, filter: &Value) -> Vec<String> {
    let before = logged(envoy, REFUSED).len();
    assert!(!envoy.push(filter), "Envoy took {filter}");
    logged(envoy, REFUSED).split_off(before)
}

#[test]
fn each_kind_of_mistake_is_named_and_leaves_the_old_policy_and_its_counters() {
    let good = rule("r", hourly(50));
    let envoy = serve([good.clone()]);
    let edited = |fields| policy([good.clone().with(fields)]).to_string();
    let limited = |limits| edited(json!({"limits": limits}));
    let mistakes: [(String, &[&str]); _] = [
        (r#"{"rules": [}"#.into(), &["line 1"]),
        (String::new(), &["empty"]),
        (json!({"name": "test"}).to_string(), &["rules"]),
        (limited(json!([{"limit": 5, "windw": "1m"}])), &["rules[0].limits[0]", "windw", "window"]),
        (limited(json!([{"limit": 5, "window": "soon"}])), &["rules[0].limits[0].window", "soon"]),
        (limited(json!([{"limit": -5, "window": "1m"}])), &["rules[0].limits[0].limit"]),
        (
            limited(json!([{"limit": 5, "window": "1m", "algorithm": "sliding_lg"}])),
            &["sliding_lg", "sliding_log"],
        ),
        (
            limited(json!([{"limit": 5, "window": "1m", "burst": 9}])),
            &["rules[0].limits[0]", "burst"],
        ),
        (
            limited(json!([{"limit": 5, "window": "1m", "algorithm": "leaky_bucket"}])),
            &["max_delay"],
        ),
        (limited(json!([{"limit": 5, "window": "1m", "algorithm": "concurrency"}])), &["window"]),
        (
            limited(json!([{"limit": 5, "window": "1m"}, {"limit": 9, "window": 60}])),
            &["rules[0].limits[1]"],
        ),
        (
            limited(json!([{"limit": {"from": "header:x-quota", "default": 5}, "window": "1m"}])),
            &["jwt"],
        ),
        (edited(json!({"cost": 51})), &["rules[0]", "cost"]),
        (edited(json!({"key": ["heder:x"]})), &["rules[0].key", "header"]),
        (edited(json!({"match": {"path_regex": "("}})), &["rules[0].match", "path_regex"]),
        (edited(json!({"match": {"ip": "10.0.0.0/33"}})), &["rules[0].match", "10.0.0.0/33"]),
        (edited(json!({"scope": "fleet"})), &["rules[0].scope", "redis"]),
        (
            edited(json!({"response": {"headers": {"x-a": "b\r\nx-c: d"}}})),
            &["rules[0].response.headers"],
        ),
        (policy([good.clone(), good.clone()]).to_string(), &["rules[1]", "name"]),
        (
            policy([good.clone()]).with(json!({"max_memory": "1KiB"})).to_string(),
            &["max_memory", "64"],
        ),
        (json!({"rules": [good], "redis": {"cluster": "redis"}}).to_string(), &["name"]),
    ];
    for (used, (text, expected)) in (1..).zip(mistakes) {
        let lines = refuse(&envoy, &tidegate("tidegate", &text));
        let names_it = |line: &String| {
            line.starts_with("[error]") && expected.iter().all(|part| line.contains(part))
        };
        assert!(lines.iter().any(names_it), "{text}\nexpected {expected:?} in {lines:#?}");
        assert_eq!(quota(&envoy.send(&call("r", "a"))), (50, 50 - used), "{text}");
    }
    envoy.push_policy(policy([rule("r", hourly(1))]));
    assert_eq!(envoy.passes(&call("r", "b"), 3), 1);
}

#[test]
fn every_problem_gets_a_line_and_a_refused_policy_changes_no_gauge() {
    let envoy = serve([rule("r", hourly(1))]);
    assert_eq!(envoy.passes(&call("r", "a"), 2), 1);
    let rules = [
        rule("a", json!({"limit": 1, "window": "soon"})),
        rule("b", hourly(1)).with(json!({"cost": 2})),
    ];
    let lines =
        refuse(&envoy, &tidegate("tidegate", policy(rules).with(json!({"max_memory": "64KiB"}))));
    assert!(
        matches!(&lines[..], [a, b] if a.contains("rules[0]") && b.contains("rules[1]")),
        "{lines:#?}"
    );
    envoy.expect_metric("memory_limit_bytes", 64 << 20);
    assert_eq!(envoy.passes(&call("r", "a"), 2), 0);
}

#[test]
fn a_struct_is_refused_with_the_advice_to_use_a_string_value() {
    let policy = policy([rule("r", hourly(1))]);
    let mut filter = tidegate("tidegate", "");
    filter["typed_config"]["config"]["configuration"] =
        json!({"@type": "type.googleapis.com/google.protobuf.Struct", "value": policy});
    let lines = refuse(&Config::with_policy(&policy).start(), &filter);
    assert!(
        matches!(&lines[..], [line] if line.contains("Struct") && line.contains("StringValue")),
        "{lines:#?}"
    );
}

#[test]
fn envoy_does_not_start_with_a_bad_policy() {
    let config = Config::default().filter(tidegate("tidegate", json!({"rulez": []})));
    let log = Envoy::start(&config).err().expect("Envoy started");
    assert!(log.contains(REFUSED) && log.contains("rulez"), "{log}");
}
