//! Clients that keep trying are shut out.

use crate::prelude::*;

const BAN_SECONDS: u64 = 90 * 86_400;

/// The ban is longer than any window, so `Retry-After` tells one from the other.
pub fn ban_after(rejections: u64) -> Value {
    json!({"ban": {"after": rejections, "within": "1h", "for": BAN_SECONDS}})
}

pub fn is_ban(response: &Response) -> bool {
    response.status == 429 && nearly(BAN_SECONDS).contains(&response.number("retry-after"))
}

#[test]
fn enough_rejections_ban_one_client_from_one_rule_even_once_it_has_room() {
    let rules =
        |limit| [&each_algorithm(limit, ban_after(3))[..], &[rule("other", hourly(9))]].concat();
    let envoy = serve(rules(2));
    for name in algorithms() {
        assert_eq!(["a", "b"].map(|user| envoy.passes(&call(name, user), 4)), [2, 2], "{name}");
        assert!(
            is_ban(&envoy.send(&call(name, "a"))),
            "{name}: the third rejection tells of the ban"
        );
    }
    envoy.push_policy(policy(rules(100)));
    for name in algorithms() {
        assert!(is_ban(&envoy.send(&call(name, "a"))), "{name}");
        assert_eq!(envoy.passes(&call(name, "b"), 3), 3, "{name}");
    }
    assert_eq!(envoy.passes(&call("other", "a"), 1), 1);
}

#[test]
fn rejections_caused_only_by_requests_in_flight_lead_to_no_ban() {
    let (envoy, backend) =
        proxy([rule("r", hourly(2)).with(ban_after(2)).with(json!({"count": {"status": 401}}))]);
    let held = envoy.begin(&call("r", "a").header("x-hold", "1"), 2);
    backend.wait_for(2);
    assert_eq!(envoy.passes(&call("r", "a"), 6), 0);
    backend.release();
    assert_eq!(passed(&finish(held)), 2);
    assert_eq!(envoy.passes(&call("r", "a"), 6), 6);

    let failures = [0; 5].map(|_| envoy.send(&call("r", "a").header("x-status", "401")));
    assert!(with_status(&failures, 401) == 2 && is_ban(&failures[4]), "{failures:?}");
}

#[test]
fn a_counter_that_clients_share_by_fallback_is_never_banned() {
    let rules = [
        rule("shared", hourly(1)).with(ban_after(1)).with(json!({"on_missing_key": "shared"})),
        rule("untrusted", hourly(1)).with(ban_after(1)).with(json!({"key": "ip"})),
    ];
    let envoy = Config::with_policy(policy(rules)).manager("use_remote_address", false).start();
    for name in ["shared", "untrusted"] {
        let request = Request::get(format!("/{name}")).header("x-forwarded-for", "192.0.2.1");
        assert_eq!(envoy.passes(&request, 5), 1);
        assert_rejected(&envoy.send(&request), name, nearly(3600));
    }
}
