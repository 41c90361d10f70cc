//! Bans after repeated rejections.

use serde_json::{Value, json};
use tidegate::request::MemoryRequest;

use crate::proxy::*;
use crate::test;

fn banning(limits: Value, more: Value) -> Proxy {
    let ban = json!({"ban": {"after": 3, "within": "1m", "for": "15m"}});
    Proxy::new(policy(limits, with(ban, more)))
}

fn one_a_second(more: Value) -> Proxy {
    banning(limit("fixed_window", 1, "1s"), more)
}

#[test]
fn the_last_strike_is_told_to_wait_out_the_ban() {
    for algorithm in WINDOWED {
        let mut proxy = banning(limit(algorithm, 1, "10s"), json!({}));
        assert_eq!(proxy.burst(&from("ann"), 2), 1);
        assert!(proxy.send(&from("ann")).retry_after() <= 11);
        let last_strike = proxy.at(SECOND).send(&from("ann"));
        assert_eq!((last_strike.retry_after(), last_strike.quota()), (900, (1, 0, 901)));

        let banned = proxy.at(5 * MINUTE).send(&from("ann"));
        assert_eq!((banned.retry_after(), banned.quota()), (601, (1, 0, 901)));
        assert_eq!(banned.details, "tidegate_banned[api]");
        assert_eq!(proxy.send(&from("bob")).status, 200);
    }
}

#[test]
fn rejections_neither_extend_a_ban_nor_lead_to_the_next() {
    let mut proxy = one_a_second(json!({}));
    assert_eq!(proxy.burst(&from("ann"), 4), 1);
    for second in (1..900).step_by(7).chain([899; 5]) {
        assert_eq!(proxy.at(second * SECOND).send(&from("ann")).retry_after(), 900 - second);
    }
    assert_eq!(proxy.at(15 * MINUTE).send(&from("ann")).status, 200);
    assert_eq!([(); 3].map(|()| proxy.send(&from("ann")).retry_after()), [1, 1, 900]);
}

#[test]
fn strikes_further_apart_than_within_do_not_add_up() {
    let mut proxy = one_a_second(json!({}));
    for round in 0..10 {
        assert_eq!(proxy.at(round * 31 * SECOND).burst(&from("ann"), 1), 1);
        assert_eq!(proxy.send(&from("ann")).retry_after(), 1);
    }
    assert_eq!(proxy.send(&from("ann")).retry_after(), 900);
}

#[test]
fn a_limit_that_outlasts_the_ban_sets_the_wait() {
    let mut proxy = banning(limit("fixed_window", 1, "1h"), json!({}));
    assert_eq!(proxy.burst(&from("ann"), 3), 1);
    assert_eq!([(); 2].map(|()| proxy.send(&from("ann")).retry_after()), [3_600; 2]);
}

#[test]
fn a_ban_covers_all_that_its_rule_matches_and_nothing_else() {
    let mut proxy = one_a_second(json!({
        "match": {"path_prefix": "/api"},
        "overrides": [{"match": {"path": "/api/free"}, "limits": []}],
    }));
    proxy.burst(&to("/api", "ann"), 4);
    assert_eq!(proxy.at(MINUTE).send(&to("/api/free", "ann")).retry_after(), 840);
    assert_eq!(proxy.send(&to("/home", "ann")).status, 200);
}

#[test]
fn a_ban_outlives_a_raised_limit() {
    let mut proxy = one_a_second(json!({}));
    proxy.burst(&from("ann"), 4);
    let ban = json!({"ban": {"after": 50, "within": "1h", "for": "1m"}});
    proxy.reload(policy(limit("token_bucket", 100, "1s"), ban));
    proxy.at(2 * MINUTE).assert_retry_after_is_least(&from("ann"));
    assert_eq!(proxy.now, START + 15 * MINUTE);
}

#[test]
fn rejections_by_another_rule_are_not_strikes() {
    let ban = json!({"ban": {"after": 1, "within": "1m", "for": "15m"}});
    let lenient = with(rule("lenient", limit("fixed_window", 100, "1s")), ban);
    let mut proxy =
        Proxy::new(json!({"rules": [lenient, rule("tight", limit("fixed_window", 1, "1s"))]}));
    assert_eq!(proxy.burst(&from("ann"), 10), 1);
    assert_eq!(proxy.at(SECOND).send(&from("ann")).status, 200);
}

#[test]
fn requests_that_may_yet_be_given_back_lead_to_no_ban() {
    for algorithm in WINDOWED {
        let mut proxy = banning(limit(algorithm, 2, "1m"), json!({"count": {"status": 401}}));
        proxy.exchange(&from("ann"), Answer(401, None));
        let slow = proxy.open(&from("ann"));
        assert_eq!(proxy.burst(&from("ann"), 20), 0);
        proxy.close(slow, OK);
        assert_eq!(proxy.exchange(&from("ann"), Answer(401, None)).status, 401, "{algorithm}");

        proxy.burst(&from("ann"), 2);
        assert_eq!(proxy.send(&from("ann")).retry_after(), 900, "{algorithm}");
    }
}

#[test]
fn an_aborted_request_stops_shielding_its_client() {
    let mut proxy = one_a_second(json!({"count": {"status": 401}}));
    let aborted = proxy.open(&from("ann"));
    proxy.abort(aborted);
    proxy.burst(&from("ann"), 2);
    assert_eq!(proxy.send(&from("ann")).retry_after(), 900);
}

#[test]
fn an_unlimited_client_is_not_rejected_for_what_it_has_in_flight() {
    let mut proxy = one_a_second(json!({
        "count": {"status": 401},
        "cost": {"from": "header:x-cost", "default": 1},
        "overrides": [{"match": {"path": "/"}, "limits": []}],
    }));
    assert_eq!(proxy.burst(&costing(u64::MAX, "ann"), 10), 10);
}

#[test]
fn a_counter_shared_by_fallback_is_never_banned() {
    let keyless = MemoryRequest::new("GET", "shop.example", "/");
    let mut forged = keyless.clone();
    forged.add_header("x-forwarded-for", "192.0.2.1");
    forged.set_property("source\0address", "192.0.2.1:0");
    for (settings, request) in [
        (json!({"on_missing_key": "shared"}), &keyless),
        (json!({"on_missing_key": "ip"}), &forged),
        (json!({"key": "ip"}), &forged),
    ] {
        let mut proxy = one_a_second(settings.clone());
        assert_eq!(proxy.burst(request, 20), 1);
        assert_eq!(proxy.at(SECOND).send(request).status, 200, "{settings}");
    }
}
