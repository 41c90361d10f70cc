//! Where windows begin and end, and what a steady client gets from each algorithm.

use std::collections::BTreeSet;

use serde_json::json;

use crate::proxy::*;
use crate::test;

#[test]
fn a_burst_on_each_side_of_the_minute() {
    // One second into the minute, 59/60 of the hundred still weigh 98; two seconds refill three.
    let admitted = [
        ("fixed_window", 200),
        ("sliding_log", 100),
        ("sliding_counter", 102),
        ("token_bucket", 103),
    ];
    for (algorithm, expected) in admitted {
        let mut proxy = Proxy::new(policy(limit(algorithm, 100, "1m"), json!({})));
        let before = proxy.at(59 * SECOND).burst(&from("ann"), 100);
        let after = proxy.at(61 * SECOND).burst(&from("ann"), 100);
        assert_eq!(before + after, expected, "{algorithm}");
    }
}

#[test]
fn an_address_waits_for_the_next_clock_minute() {
    let mut proxy =
        Proxy::new(json!({"rules": [{"name": "api", "limits": [{"limit": 30, "window": "1m"}]}]}));
    let mut request = from("ann");
    request.set_address([192, 0, 2, 1].into());
    assert_eq!(proxy.at(5 * SECOND).burst(&request, 30), 30);

    let reply = proxy.at(20 * SECOND).send(&request);
    assert_eq!((reply.status, reply.retry_after(), reply.quota()), (429, 40, (30, 0, 60)));
    request.set_address([192, 0, 2, 2].into());
    assert_eq!(proxy.send(&request).remaining(), 29);
}

#[test]
fn a_client_that_sends_too_fast_still_gets_its_limit() {
    for algorithm in WINDOWED {
        let mut proxy = Proxy::new(policy(limit(algorithm, 10, "1m"), json!({})));
        for minute in 0..10 {
            let times = (0..12).map(|request| minute * MINUTE + request * 5 * SECOND);
            let passed: u64 = times.map(|time| proxy.at(time).burst(&from("ann"), 1)).sum();
            // A bucket starts full, and spends that over the first minutes.
            let most = if algorithm == "token_bucket" && minute < 5 { 12 } else { 10 };
            assert!((9..=most).contains(&passed), "{algorithm}: {passed} in minute {minute}");
        }
    }
}

#[test]
fn a_logged_request_still_counts_at_exactly_one_window() {
    let mut proxy = Proxy::new(policy(limit("sliding_log", 1, "1m"), json!({})));
    assert_eq!(proxy.send(&from("ann")).status, 200);
    assert_eq!(proxy.send(&from("ann")).retry_after(), 61);
    assert_eq!(proxy.at(MINUTE).send(&from("ann")).retry_after(), 1);
    assert_eq!(proxy.at(MINUTE + 1).send(&from("ann")).status, 200);
}

#[test]
fn a_monthly_quota_returns_with_the_calendar_month() {
    let mut proxy = Proxy::new(policy(limit("fixed_window", 3, "month"), json!({})));
    assert_eq!(proxy.burst(&from("ann"), 2), 2);
    assert_eq!(proxy.at(30 * DAY + 12 * HOUR).burst(&from("ann"), 2), 1);
    assert_eq!(proxy.send(&from("ann")).retry_after(), 43_200);

    proxy.at(31 * DAY);
    let months = (2025..2029).flat_map(|year| {
        [31, if year == 2028 { 29 } else { 28 }, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
    });
    for days in months.skip(1) {
        assert_eq!(proxy.burst(&from("ann"), 4), 3);
        assert_eq!(proxy.send(&from("ann")).retry_after(), days * 86_400);
        proxy.now += days * DAY - 1;
        assert_eq!(proxy.send(&from("ann")).retry_after(), 1);
        proxy.now += 1;
    }
}

#[test]
fn a_first_request_opens_the_window() {
    let limits = json!({"limit": 2, "window": "1m", "align": "first_request"});
    let mut proxy = Proxy::new(policy(limits, json!({})));
    assert_eq!(proxy.at(25 * SECOND).send(&from("ann")).quota(), (2, 1, 85));
    assert_eq!(proxy.at(70 * SECOND).send(&from("ann")).quota(), (2, 0, 85));
    assert_eq!(proxy.at(85 * SECOND - 1).send(&from("ann")).status, 429);
    assert_eq!(proxy.at(100 * SECOND).send(&from("ann")).quota(), (2, 1, 160));
}

#[test]
fn staggered_windows_are_spread_out_and_stable_for_each_client() {
    let staggered = policy(json!({"limit": 1, "window": "1m", "align": "staggered"}), json!({}));
    let mut proxy = Proxy::new(staggered.clone());
    let mut another_proxy = Proxy::on(Default::default(), staggered, 1, 99);
    let mut offsets = BTreeSet::new();
    for user in 0..300 {
        let (.., reset) = proxy.at(0).send(&from(user)).quota();
        assert!((1..=60).contains(&reset), "{reset}");
        proxy.assert_retry_after_is_least(&from(user));
        let (.., later) = another_proxy.at(DAY + user * 777).send(&from(user)).quota();
        assert_eq!(later % 60, reset % 60);
        offsets.insert(reset);
    }
    assert!(offsets.len() > 55, "{offsets:?}");
}

#[test]
fn a_leaky_bucket_lets_requests_leave_evenly() {
    let limits = with(limit("leaky_bucket", 10, "1s"), json!({"max_delay": "350ms"}));
    let mut proxy = Proxy::new(policy(limits, json!({})));
    for held in [0, 100, 200, 300] {
        let reply = proxy.send(&from("ann"));
        assert_eq!((reply.status, reply.held), (200, held));
    }
    assert_eq!(proxy.at(49).send(&from("ann")).retry_after(), 1);
    assert_eq!(proxy.at(50).send(&from("ann")).held, 350);
}

#[test]
fn a_token_bucket_starts_with_its_burst_and_never_holds_more() {
    let limits = with(limit("token_bucket", 1, "1s"), json!({"burst": 5}));
    let mut proxy = Proxy::new(policy(limits, json!({})));
    assert_eq!(proxy.burst(&from("ann"), 9), 5);
    assert_eq!(proxy.at(2_999).burst(&from("ann"), 9), 2);
    assert_eq!(proxy.at(HOUR).burst(&from("ann"), 9), 5);
}

#[test]
fn a_clock_that_steps_back_frees_nothing() {
    for algorithm in WINDOWED {
        let mut proxy = Proxy::new(policy(limit(algorithm, 5, "1m"), json!({})));
        assert_eq!(proxy.at(HOUR + SECOND).burst(&from("ann"), 3), 3);
        assert_eq!(proxy.at(HOUR - 5 * MINUTE).burst(&from("ann"), 9), 2, "{algorithm}");
        proxy.tick();
        assert_eq!(proxy.at(HOUR + SECOND).burst(&from("ann"), 9), 0, "{algorithm}");
        proxy.at(HOUR - MINUTE).assert_retry_after_is_least(&from("ann"));
    }
}
