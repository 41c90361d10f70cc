//! What `check` and `explain` say about policies and requests, as users run them.

use std::process::Command;

use serde_json::{Value, json};

/// A rule named `r` that allows 10 a minute, with `fields` over it.
fn rule(fields: Value) -> Value {
    let mut rule = json!({"name": "r", "limits": {"limit": 10, "window": "1m"}});
    rule.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    rule
}

/// Returns whether the command succeeded, and all that it printed. `TIDEGATE_TOOL` names another build.
fn run(command: &str, policy: &Value, arguments: &[&str]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("policy.json"), policy.to_string()).unwrap();
    let tool = std::env::var_os("TIDEGATE_TOOL").unwrap_or(env!("CARGO_BIN_EXE_tidegate").into());
    let mut tool = Command::new(tool);
    let output =
        tool.current_dir(&folder).args([command, "policy.json"]).args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn with_rule(fields: Value) -> Value {
    json!({"rules": [rule(fields)]})
}

#[track_caller]
fn assert_check(policy: &Value, is_valid: bool, expected: &str) {
    let (passed, said) = run("check", policy, &[]);
    assert!(passed == is_valid && said.contains(expected), "{expected}: {said}");
}

#[track_caller]
fn assert_explains(policy: &Value, request: &[&str], expected: &str) {
    let (passed, said) = run("explain", policy, request);
    assert!(passed && said.contains(expected), "{expected}: {said}");
}

#[test]
fn a_star_in_a_value_draws_a_warning_with_the_fix() {
    for (condition, fix) in [
        (json!("trial*"), r#"{"prefix":"trial"}"#),
        (json!({"prefix": "trial*"}), r#"{"prefix":"trial"}"#),
        (json!(["a", "*"]), r#"{"present":true}"#),
        (json!("*@a.example"), r#"{"regex":".*@a\\.example"}"#),
    ] {
        let matcher = json!({"values": {"jwt:plan": condition}});
        assert_check(&with_rule(json!({"match": matcher})), true, fix);
        assert_check(&json!({"exempt": matcher, "rules": rule(json!({}))}), true, fix);
    }
    assert_check(&with_rule(json!({"unless": {"route": "api-*"}})), true, "no wildcard");
    let accept = with_rule(json!({"match": {"values": {"header:accept": "*/*"}}}));
    assert!(run("check", &accept, &["--strict"]).0);
}

#[test]
fn conditions_that_one_list_claim_could_meet_draw_no_warning() {
    let in_group = |name| json!({"values": {"jwt:groups": name}});
    let fields =
        json!({"match": in_group("dev"), "overrides": {"match": in_group("admin"), "cost": 0}});
    let (passed, said) = run("check", &with_rule(fields), &["--strict"]);
    assert!(passed, "{said}");
}

fn many_rules(count: usize, fields: impl Fn(usize) -> Value) -> Value {
    let rules = (0..count).map(|index| {
        let mut rule = rule(fields(index));
        rule["name"] = index.into();
        rule
    });
    json!({"rules": Vec::from_iter(rules)})
}

#[test]
fn an_unknown_placeholder_draws_one_warning_however_many_rules_inherit_it() {
    let mut policy = many_rules(3, |_| json!({}));
    policy["response"] = json!({"body": "Wait until {reset_at}."});
    let (passed, said) = run("check", &policy, &[]);
    assert!(passed && said.matches("did you mean {reset}?").count() == 1, "{said}");
}

#[test]
fn a_policy_that_would_exhaust_the_memory_of_a_worker_is_refused() {
    let matching =
        |count, field: &str, text: &str| many_rules(count, |_| json!({"match": {field: text}}));
    let mut large_response = many_rules(5_000, |_| json!({}));
    large_response["response"] = json!({"body": "a".repeat(60_000)});
    for policy in [
        matching(2_000, "path_regex", "/(?:[0-9]{1000}){6}"),
        matching(2, "path_regex", &format!("/{}", "(0)".repeat(1_300))),
        matching(5_000, "path", &"/a".repeat(1_000)),
        large_response,
    ] {
        let (passed, said) = run("check", &policy, &[]);
        assert!(!passed && said.lines().count() == 1 && said.contains("256MiB"), "{said:.500}");
    }
}

#[test]
fn the_most_rules_can_each_have_an_everyday_regex() {
    let regex = |index| format!("/api/v[0-9]+/service{index}/(items|orders)/[a-z0-9-]+");
    assert_check(
        &many_rules(20_000, |index| json!({"match": {"path_regex": regex(index)}})),
        true,
        "is valid",
    );
}

#[test]
fn an_unknown_source_is_answered_with_those_that_the_field_takes() {
    for from in ["body:n", "resp:x-cost"] {
        let sources = "`header:NAME`, `query:NAME`, `cookie:NAME`, `param:NAME`, `jwt:NAME`, `property:NAME`, `response_header:NAME`";
        assert_check(&with_rule(json!({"cost": {"from": from}})), false, sources);
    }
    let limits = json!({"limit": {"from": "claim:n", "default": 1}, "window": 1});
    assert_check(
        &with_rule(json!({"limits": limits})),
        false,
        "use one of `jwt:NAME`, `property:NAME`\n",
    );
}

#[test]
fn explain_says_why_a_request_is_not_exempt() {
    let exempt = json!([
        {"path": "/healthz"},
        {"path_prefix": "/public"},
        {"path": "/metrics", "ip": "192.0.2.0/24"},
        {"values": {"header:x-role": "staff"}},
    ]);
    let policy = json!({"exempt": exempt, "rules": rule(json!({}))});
    for (request, expected) in [
        (
            &["GET", "/healthz/"][..],
            r#"exempt[0] does not match: path is "/healthz/", and must be "/healthz""#,
        ),
        (
            &["GET", "/public/../a"],
            r#"exempt[1] does not match: as some servers read it, path is "/a""#,
        ),
        (
            &["GET", "/metrics"],
            "exempt[2] does not match: ip is 203.0.113.1, and must be in 192.0.2.0/24",
        ),
        (
            &["GET", "/", "-H", "x-role: staff", "-H", "x-role: guest"],
            r#"exempt[3] does not match: header:x-role is "staff" and "guest", and must be "staff" in each"#,
        ),
    ] {
        assert_explains(&policy, request, &format!("The request is not exempt.\n  {expected}"));
    }
    assert!(!run("explain", &policy, &["GET", "/healthz"]).1.contains("not exempt"));
}

#[test]
fn explain_says_why_unless_or_an_override_nearly_holds() {
    let near = json!({"path": "/a", "method": "PUT"});
    let overrides = json!([{"match": {"path": "/far"}, "cost": 2}, {"match": near, "cost": 3}]);
    let policy = with_rule(json!({"unless": near, "overrides": overrides}));
    let reason = r#"does not match: method is "GET", and must be "PUT""#;
    assert_explains(
        &policy,
        &["GET", "/a"],
        &format!("applies\n  unless[0] {reason}\n  overrides[1] {reason}\n  key"),
    );
}

#[test]
fn explain_knows_preflights_costs_and_cookies() {
    let policy = with_rule(json!({"key": "cookie:sid", "cost": {"from": "query:rows"}}));
    let preflight = ["OPTIONS", "/", "-H", "origin: a", "-H", "access-control-request-method: PUT"];
    assert_explains(
        &policy,
        &preflight,
        "apart from other requests\n  key    ip=203.0.113.1 (no cookie:sid)",
    );
    assert_explains(&policy, &["GET", "/?rows=all"], "answers 400\n  query:rows gives the cost");
    for key in ["cookie:sid=%61", "cookie:sid=a"] {
        assert_explains(&policy, &["GET", "/", "-H", "cookie: sid=%61"], key);
    }
}

#[test]
fn a_utc_offset_belongs_to_a_fixed_window_on_the_clock() {
    let limited = |fields: Value| {
        let mut limits = json!({"limit": 5, "window": "1d", "utc_offset": "+09:00"});
        limits.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        with_rule(json!({"limits": limits}))
    };
    for (fields, expected) in [
        (json!({"window": "month"}), "5 per month (fixed_window, at UTC+09:00)"),
        (
            json!({"window": "week", "utc_offset": "-03:30"}),
            "5 per 7d (fixed_window, at UTC-03:30, from Monday)",
        ),
    ] {
        assert_explains(&limited(fields), &["GET", "/"], expected);
    }
    for offset in [json!(9), json!("09:00"), json!("+14:01"), json!("+09:60"), json!("Asia/Tokyo")]
    {
        assert_check(
            &limited(json!({"utc_offset": offset})),
            false,
            "utc_offset: expected a fixed offset",
        );
    }
    assert_check(&limited(json!({"align": "staggered"})), false, "aligned to the clock");
    assert_check(
        &limited(json!({"algorithm": "sliding_log"})),
        false,
        "sliding_log ignores this field",
    );
}
