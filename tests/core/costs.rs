//! What a request costs, and what its response gives back or adds.

use serde_json::{Value, json};

use crate::proxy::*;
use crate::test;

fn counting_failures(algorithm: &str) -> Proxy {
    Proxy::new(policy(limit(algorithm, 3, "1m"), json!({"count": {"status": [401, "5xx"]}})))
}

fn priced_by_the_response(limits: Value) -> Proxy {
    Proxy::new(policy(limits, json!({"cost": {"from": "response_header:x-cost", "default": 10}})))
}

#[test]
fn successes_are_free_and_only_three_failures_reach_the_upstream() {
    for algorithm in WINDOWED {
        let mut proxy = counting_failures(algorithm);
        for _ in 0..100 {
            proxy.now += 10;
            assert_eq!(proxy.send(&from("ann")).status, 200, "{algorithm}");
        }
        assert_eq!(proxy.exchange(&from("ann"), Answer(401, None)).status, 401);
        let at_once: Vec<_> = (0..5).map(|_| proxy.open(&from("ann"))).collect();
        let statuses: Vec<_> =
            at_once.into_iter().map(|open| proxy.close(open, Answer(401, None)).status).collect();
        assert_eq!(statuses, [401, 401, 429, 429, 429], "{algorithm}");
        assert_eq!(proxy.send(&from("ann")).status, 429, "{algorithm}");
    }
}

#[test]
fn only_the_listed_statuses_stay_counted() {
    for (status, remaining) in
        [(200, 3), (400, 3), (401, 2), (402, 3), (499, 3), (500, 2), (599, 2)]
    {
        let reply = counting_failures("fixed_window").exchange(&from("ann"), Answer(status, None));
        assert_eq!(reply.remaining(), remaining, "{status}");
    }
}

#[test]
fn what_is_given_back_can_be_used_at_once() {
    for algorithm in WINDOWED {
        let mut proxy = counting_failures(algorithm);
        let slow = proxy.open(&from("ann"));
        assert_eq!(proxy.burst(&from("ann"), 6), 2);
        proxy.close(slow, OK);
        assert_eq!(proxy.burst(&from("ann"), 1), 1, "{algorithm}");
    }
}

#[test]
fn nothing_is_given_back_after_an_abort() {
    for algorithm in WINDOWED {
        let mut proxy = counting_failures(algorithm);
        let aborted = proxy.open(&from("ann"));
        proxy.abort(aborted);
        assert_eq!(proxy.burst(&from("ann"), 3), 2, "{algorithm}");
    }
}

#[test]
fn nothing_is_given_back_to_a_later_window() {
    for algorithm in WINDOWED {
        let mut proxy = counting_failures(algorithm);
        let slow = proxy.open(&from("ann"));
        assert_eq!(proxy.at(90 * SECOND).burst(&from("ann"), 4), 3);
        proxy.close(slow, OK);
        assert_eq!(proxy.burst(&from("ann"), 1), 0, "{algorithm}");
    }
}

#[test]
fn a_rule_without_count_keeps_what_another_gives_back() {
    let failures =
        with(rule("a", limit("fixed_window", 2, "1m")), json!({"count": {"status": 401}}));
    let mut proxy =
        Proxy::new(json!({"rules": [failures, rule("b", limit("fixed_window", 3, "1m"))]}));
    let statuses = [200, 503, 200, 200]
        .map(|status| proxy.exchange(&from("ann"), Answer(status, None)).status);
    assert_eq!(statuses, [200, 503, 200, 429]);
}

#[test]
fn a_cheap_request_passes_where_a_dear_one_does_not() {
    for algorithm in WINDOWED {
        let cost = json!({"cost": {"from": "header:x-cost", "default": 2}});
        let mut proxy = Proxy::new(policy(limit(algorithm, 10, "1m"), cost));
        let replies = [costing(6, "ann"), costing(5, "ann"), costing(0, "ann"), from("ann")]
            .map(|request| proxy.send(&request))
            .map(|reply| (reply.status, reply.remaining()));
        assert_eq!(replies, [(200, 4), (429, 4), (200, 3), (200, 1)], "{algorithm}");
        proxy.assert_retry_after_is_least(&costing(7, "ann"));
    }
}

#[test]
fn a_cost_that_can_never_fit_promises_no_time() {
    for algorithm in WINDOWED {
        let cost = json!({"cost": {"from": "header:x-cost", "default": 1}});
        let mut proxy = Proxy::new(policy(limit(algorithm, 10, "1m"), cost));
        for cost in [11, 1 << 32, u64::MAX] {
            let reply = proxy.send(&costing(cost, "ann"));
            assert_eq!((reply.status, reply.header("retry-after")), (429, None), "{algorithm}");
            assert_eq!(reply.json().get("retry_after"), None);
        }
        assert_eq!(proxy.send(&costing(10, "ann")).status, 200);
    }
}

#[test]
fn the_response_corrects_the_default_cost_and_into_debt() {
    for algorithm in WINDOWED {
        let mut proxy = priced_by_the_response(limit(algorithm, 100, "1m"));
        let remaining = [Some("3"), None, Some("0"), Some("40"), Some("500")]
            .map(|cost| proxy.exchange(&from("ann"), Answer(200, cost)).remaining());
        assert_eq!(remaining, [97, 87, 87, 47, 0], "{algorithm}");
        proxy.assert_retry_after_is_least(&from("ann"));
    }
}

#[test]
fn a_bucket_in_debt_pays_it_all_off() {
    let mut proxy = priced_by_the_response(limit("token_bucket", 60, "1m"));
    proxy.exchange(&from("ann"), Answer(200, Some("600")));
    assert_eq!(proxy.send(&from("ann")).retry_after(), 600 - 60 + 10);
}

#[test]
fn a_reported_cost_that_is_no_number_leaves_the_default() {
    for text in ["", "-5", "many", "NaN", "inf", "0x10"] {
        let mut proxy = priced_by_the_response(limit("fixed_window", 100, "1m"));
        assert_eq!(proxy.exchange(&from("ann"), Answer(200, Some(text))).remaining(), 90, "{text}");
    }
}

#[test]
fn an_absurd_reported_cost_does_not_wrap_around() {
    for algorithm in WINDOWED {
        let mut proxy = priced_by_the_response(limit(algorithm, 100, "366d"));
        let open: Vec<_> = (0..10).map(|_| proxy.open(&from("ann"))).collect();
        for exchange in open {
            let reply = proxy.close(exchange, Answer(200, Some("18446744073709551616")));
            assert_eq!(reply.remaining(), 0, "{algorithm}");
        }
        assert!(proxy.send(&from("ann")).retry_after() > 3_600, "{algorithm}");
    }
}
