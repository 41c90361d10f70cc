//! The status, headers and body that a client sees.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use tidegate::request::MemoryRequest;

use crate::proxy::*;
use crate::test;

const AWKWARD_NAME: &str = "a\"b\\c <i>&'é {limit}";

/// A proxy whose client has used up 30 a minute, at 0:20.
fn used_up(name: &str, response: Value) -> Proxy {
    let rules = [rule(name, limit("fixed_window", 30, "1m"))];
    let mut proxy = Proxy::new(json!({"rules": rules, "response": response}));
    assert_eq!(proxy.at(20 * SECOND).burst(&from("ann"), 30), 30);
    proxy
}

fn rejection(name: &str, response: Value) -> Reply {
    used_up(name, response).send(&from("ann"))
}

fn names(reply: &Reply) -> Vec<&str> {
    reply.headers.keys().map(String::as_str).collect()
}

#[test]
fn the_default_rejection_is_a_problem_document() {
    for name in ["api", AWKWARD_NAME] {
        let reply = rejection(name, json!({}));
        assert_eq!((reply.status, reply.grpc_status, reply.retry_after()), (429, 8, 40));
        assert_eq!(reply.header("content-type"), Some("application/problem+json"));
        let mut body = reply.json();
        assert!(body.as_object_mut().unwrap().remove("detail").unwrap().is_string());
        let expected =
            json!({"title": "Too Many Requests", "status": 429, "rule": name, "retry_after": 40});
        assert_eq!(body, expected);
    }
}

#[test]
fn a_limit_of_zero_promises_no_time() {
    let response =
        json!({"response": {"headers": {"x-wait": "{retry_after}", "x-rule": "{rule}"}}});
    let reply = Proxy::new(policy(json!({"limit": 0}), response)).send(&from("ann"));
    assert_eq!((reply.status, reply.remaining(), reply.header("x-rule")), (429, 0, Some("api")));
    assert_eq!((reply.header("retry-after"), reply.header("x-wait")), (None, None));
    assert_eq!(reply.json().get("retry_after"), None);

    let response =
        json!({"body": r#"{"wait": {retry_after}}"#, "content_type": "application/json"});
    let mut proxy = Proxy::new(policy(json!({"limit": 0}), json!({"response": response})));
    assert_eq!(proxy.send(&from("ann")).json(), json!({"wait": null}));
}

#[test]
fn a_missing_key_is_named_in_a_400() {
    let strict = json!({"on_missing_key": "reject"});
    let mut proxy = Proxy::new(policy(limit("fixed_window", 1, "1m"), strict));
    let reply = proxy.send(&MemoryRequest::new("GET", "shop.example", "/"));
    assert_eq!((reply.status, reply.header("retry-after")), (400, None));
    assert_eq!(reply.details, "tidegate_bad_request[api]");
    assert_eq!(reply.json()["status"], 400);
    assert!(reply.json()["detail"].as_str().unwrap().contains("header:x-user"), "{reply:?}");
}

#[test]
fn placeholders_are_escaped_for_the_content_type() {
    let body = |content_type, template| {
        let reply =
            rejection(AWKWARD_NAME, json!({"body": template, "content_type": content_type}));
        assert_eq!(reply.header("content-type"), Some(content_type));
        reply
    };
    for content_type in ["application/json", "Application/Problem+JSON; charset=utf-8"] {
        let reply = body(content_type, r#"{"rule": "{rule}", "of": {limit}, "in": {retry_after}}"#);
        assert_eq!(reply.json(), json!({"rule": AWKWARD_NAME, "of": 30, "in": 40}));
    }
    for content_type in ["text/html; charset=utf-8", "application/xml"] {
        let expected = "<p>a&quot;b\\c &lt;i&gt;&amp;&#39;é {limit}</p>";
        assert_eq!(body(content_type, "<p>{rule}</p>").body, expected);
    }
    assert_eq!(body("text/plain", "{rule}: {limit}").body, format!("{AWKWARD_NAME}: 30"));
}

#[test]
fn a_word_that_resembles_remaining_or_reset_is_still_text() {
    let body = "{reset_at} {preset} {remain} {} {reset}";
    let reply = rejection("api", json!({"body": body, "reset": "seconds"}));
    assert_eq!(reply.body, "{reset_at} {preset} {remain} {} 40");
}

#[test]
#[cfg(feature = "inspect")]
fn each_unknown_placeholder_is_listed_once_with_its_fix() {
    let response = json!({
        "body": r#"{"a": {}, "b": "{reset_at} {client} {client} {reset}"} p {color: red}"#,
        "headers": {"x-why": "{Remaining}"},
    });
    let written = policy(limit("fixed_window", 1, "1m"), json!({"response": response}));
    let policy = tidegate::policy::Policy::from_value(&written, None).unwrap();
    let warnings = policy.rules[0].response.unknown_placeholders();
    let expected = [
        ("{reset_at} in the response's body", "did you mean {reset}?"),
        ("{client} in the response's body", "{retry_after}, {remaining}, {reset}, or remove it"),
        ("{Remaining} in the response header x-why", "did you mean {remaining}?"),
    ];
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for (warning, (start, end)) in warnings.iter().zip(expected) {
        assert!(warning.starts_with(start) && warning.ends_with(end), "{warning}");
    }
}

#[test]
fn under_a_ban_nothing_remains_until_it_ends() {
    let more = json!({
        "ban": {"after": 1, "within": "1m", "for": "1h"},
        "response": {"body": "{remaining} {reset}", "reset": "seconds"},
    });
    let mut proxy = Proxy::new(policy(limit("fixed_window", 5, "1m"), more));
    assert_eq!(proxy.burst(&from("ann"), 6), 5);
    assert_eq!(proxy.at(10 * MINUTE).send(&from("ann")).body, "0 3000");
}

#[test]
fn a_rules_own_header_replaces_the_quota_header_of_that_name() {
    let reply = rejection("api", json!({"headers": {"X-RateLimit-Limit": "{limit} a minute"}}));
    assert_eq!(reply.header("x-ratelimit-limit"), Some("30 a minute"));
    assert_eq!(reply.header("x-ratelimit-remaining"), Some("0"));
}

#[test]
fn a_name_stays_printable_in_headers_and_the_access_log() {
    let response =
        json!({"headers": {"X-Why": "{rule}/{limit}/{retry_after}"}, "quota_headers": "ietf"});
    let reply = rejection(AWKWARD_NAME, response);
    assert!(reply.header("x-why").unwrap().ends_with("/30/40"), "{reply:?}");
    assert!(reply.header("ratelimit").unwrap().starts_with(r#""a\"b\\c "#), "{reply:?}");
    for text in reply.headers.values().chain([&reply.details]) {
        assert!(text.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{text}");
    }
}

#[test]
fn a_rules_response_overrides_the_policys_field_by_field() {
    let own = json!({"response": {"status": 503}});
    let shared = json!({"response": {"status": 420, "reset": "seconds", "headers": {"x-a": "b"}}});
    let mut proxy = Proxy::new(with(policy(limit("fixed_window", 1, "1m"), own), shared));
    let admitted = proxy.at(20_500).send(&from("ann"));
    assert_eq!(
        names(&admitted),
        ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]
    );
    let reply = proxy.send(&from("ann"));
    assert_eq!((reply.status, reply.grpc_status, &reply.json()["status"]), (503, 8, &json!(503)));
    assert_eq!((reply.number("x-ratelimit-reset"), reply.header("x-a")), (40, Some("b")));
}

#[test]
fn retry_after_as_a_date_is_the_first_second_that_passes() {
    let mut proxy = used_up("api", json!({"retry_after": "date"}));
    let minute = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(START + MINUTE));
    for time in [20_000, 20_500, 59_999] {
        let reply = proxy.at(time).send(&from("ann"));
        assert_eq!(reply.header("retry-after"), Some(&*minute), "at {time}");
    }
}

#[test]
fn retry_jitter_adds_up_to_its_length_to_header_and_body_alike() {
    let mut proxy = used_up("api", json!({"retry_jitter": "3s"}));
    let waits = (0..100).map(|_| {
        let reply = proxy.send(&from("ann"));
        assert_eq!(reply.json()["retry_after"], reply.retry_after());
        assert_eq!(reply.quota(), (30, 0, 60));
        reply.retry_after()
    });
    assert_eq!(waits.collect::<BTreeSet<_>>(), (40..=43).collect());
}

#[test]
fn no_quota_headers_come_from_a_rule_that_is_left_out_or_does_not_apply() {
    let silent = rejection("api", json!({"quota_headers": []}));
    assert_eq!(names(&silent), ["content-type", "retry-after"]);
    let elsewhere = policy(limit("fixed_window", 1, "1m"), json!({"match": {"path": "/x"}}));
    assert!(Proxy::new(elsewhere).send(&from("ann")).headers.is_empty());
}

/// Two requests a minute, and beside it a rule that is reported apart.
fn with_a_suffixed_rule(limits: Value, cost: u64) -> Proxy {
    let apart = json!({"cost": cost, "response": {"header_suffix": "-Tokens"}});
    let rules = [rule("api", limit("fixed_window", 2, "1m")), with(rule("tokens", limits), apart)];
    Proxy::new(json!({"rules": rules}))
}

#[test]
fn a_suffixed_rule_is_reported_apart_and_uncharged_by_a_rejection() {
    let mut proxy = with_a_suffixed_rule(limit("fixed_window", 100, "1h"), 30);
    for expected in [(200, 1, 70), (200, 0, 40), (429, 0, 40), (429, 0, 40), (429, 0, 40)] {
        let reply = proxy.send(&from("ann"));
        let tokens = reply.number("x-ratelimit-remaining-tokens");
        assert_eq!((reply.status, reply.remaining(), tokens), expected);
        assert_eq!(reply.number("x-ratelimit-limit-tokens"), 100);
    }
}

#[test]
fn a_bucket_that_would_hold_a_rejected_request_has_nothing_remaining() {
    let leaky = with(limit("leaky_bucket", 1, "1s"), json!({"max_delay": "10s"}));
    let mut proxy = with_a_suffixed_rule(leaky, 1);
    proxy.burst(&from("ann"), 2);
    assert_eq!(proxy.send(&from("ann")).number("x-ratelimit-remaining-tokens"), 0);
}

#[test]
fn ietf_headers_list_the_deciding_limit_first() {
    let rules = [
        rule("hourly", limit("fixed_window", 100, "1h")),
        rule("minutely", limit("fixed_window", 1, "1m")),
    ];
    let mut proxy = Proxy::new(json!({"rules": rules, "response": {"quota_headers": "ietf"}}));
    for status in [200, 429] {
        let reply = proxy.at(20 * SECOND).send(&from("ann"));
        assert_eq!((reply.status, reply.header("x-ratelimit-limit")), (status, None));
        assert_eq!(
            reply.header("ratelimit"),
            Some(r#""minutely";r=0;t=40;a=0;w=40, "hourly";r=99;t=3580;a=99;w=3580"#)
        );
        assert_eq!(
            reply.header("ratelimit-policy"),
            Some(r#""minutely";q=1;w=60, "hourly";q=100;w=3600"#)
        );
    }
}
