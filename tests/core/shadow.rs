//! Shadow rules count and report, and change nothing else.

use serde_json::json;
use tidegate::limiter::Outcome;

use crate::proxy::*;
use crate::seeds::{for_seeds, pick};
use crate::test;

fn would_reject(exchange: &Exchange) -> bool {
    exchange.decision.shadows.iter().any(|transaction| transaction.outcome == Outcome::Rejected)
}

#[test]
fn a_shadow_rule_changes_no_reply() {
    let shadows = [
        json!({"limits": {"limit": 0}}),
        json!({"limits": limit("concurrency", 1, "")}),
        json!({"limits": with(limit("leaky_bucket", 1, "1s"), json!({"max_delay": "5s"}))}),
        json!({"ban": {"after": 1, "within": "1m", "for": "1h"}, "count": {"status": 401}}),
        json!({"key": "header:absent", "on_missing_key": "reject"}),
        json!({"key": [], "response": {"quota_headers": ["ietf"], "status": 503}}),
    ];
    for_seeds(20, |rng| {
        let enforced = rule("middle", limit(pick(rng, &WINDOWED), 4, "2s"));
        let mut rules = vec![enforced.clone()];
        for (number, settings) in shadows.iter().enumerate() {
            let name = format!("{}{number}", pick(rng, &["a", "z"]));
            let shadow = with(rule(&name, limit("sliding_log", 1, "1m")), settings.clone());
            rules.push(with(shadow, json!({"mode": "shadow"})));
        }
        let mut plain = Proxy::new(json!({"rules": [enforced]}));
        let mut shadowed = Proxy::new(json!({"rules": rules}));
        for _ in 0..60 {
            plain.now += rng.u64(..200);
            shadowed.now = plain.now;
            let (request, status) = (from(rng.u8(..2)), pick(rng, &[200, 401]));
            assert_eq!(
                shadowed.exchange(&request, Answer(status, None)),
                plain.exchange(&request, Answer(status, None))
            );
        }
    });
}

#[test]
fn a_shadow_policy_reports_just_what_it_would_have_rejected() {
    for_seeds(20, |rng| {
        let all = with(rule("all", limit(pick(rng, &WINDOWED), 7, "3s")), json!({"key": []}));
        let ban = json!({"ban": {"after": 4, "within": "1s", "for": "2s"}});
        let each = with(rule("each", limit(pick(rng, &WINDOWED), 2, "1s")), ban);
        let mut enforced = Proxy::new(json!({"rules": [all, each]}));
        let mut shadow = Proxy::new(json!({"rules": [all, each], "mode": "shadow"}));
        for _ in 0..100 {
            enforced.now += rng.u64(..200);
            shadow.now = enforced.now;
            let request = from(rng.u8(..3));
            let exchange = shadow.open(&request);
            assert_eq!(would_reject(&exchange), !enforced.open(&request).admitted());
            assert_eq!(shadow.close(exchange, OK), Reply { status: 200, ..Reply::default() });
        }
    });
}

#[test]
fn a_request_that_is_rejected_uses_up_no_shadow_limit() {
    let shadow = with(rule("shadow", limit("fixed_window", 2, "1h")), json!({"mode": "shadow"}));
    let mut proxy =
        Proxy::new(json!({"rules": [rule("api", limit("fixed_window", 1, "1s")), shadow]}));
    assert_eq!(proxy.burst(&from("ann"), 10), 1);
    assert!(!would_reject(&proxy.at(SECOND).open(&from("ann"))));
    assert!(would_reject(&proxy.at(2 * SECOND).open(&from("ann"))));
}

#[test]
fn enforcing_a_shadow_rule_goes_on_from_its_counts() {
    let in_mode = |mode| policy(limit("sliding_log", 5, "1h"), json!({"mode": mode}));
    let mut proxy = Proxy::new(in_mode("shadow"));
    proxy.burst(&from("ann"), 3);
    proxy.reload(in_mode("enforce"));
    assert_eq!(proxy.burst(&from("ann"), 5), 2);
}
