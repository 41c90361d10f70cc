//! Requests in flight.

use crate::prelude::*;

pub fn slow(rule: &str, user: &str) -> Request {
    call(rule, user).header("x-hold", "1")
}

/// Sends so many slow requests at once, and counts those that were in flight together.
pub fn admitted_together(
    target: &impl Target,
    backend: &Backend,
    rule: &str,
    user: &str,
    times: usize,
) -> usize {
    let answered = || -> u64 {
        target.proxies().iter().map(|envoy| envoy.stat("http.main.downstream_rq_4xx")).sum()
    };
    let settled = || answered() as usize + backend.received().len();
    let before = settled();
    let connections = target.begin(&slow(rule, user), times);
    wait_until("each request to be rejected or reach the backend", || settled() >= before + times);
    backend.release();
    passed(&finish(connections))
}

/// A slot is given back just after the client has its answer, so a test must wait to see it.
#[track_caller]
pub fn expect_free_slots(target: &impl Target, backend: &Backend, slots: usize) {
    let (mut admitted, start) = (0, Instant::now());
    wait_until("the slots to come back", || {
        admitted = admitted_together(target, backend, "r", "a", slots + 3);
        admitted >= slots
    });
    assert_eq!(admitted, slots);
    assert!(start.elapsed() < Duration::from_secs(20), "the slots lapsed, and were not given back");
}

#[test]
fn a_thousand_requests_at_once_on_eight_workers_fill_exactly_the_slots() {
    let backend = Backend::start();
    let envoy = Config::with_policy(policy([rule("r", in_flight(100))]))
        .workers(8)
        .backend(&backend)
        .start();
    assert_eq!(admitted_together(&envoy, &backend, "r", "a", 1000), 100);
    expect_free_slots(&envoy, &backend, 100);
}

#[test]
fn a_rejection_says_to_retry_in_a_second_and_uses_up_no_other_limit() {
    let (envoy, backend) = proxy([rule("r", json!([in_flight(2), hourly(5)]))]);
    let held = envoy.begin(&slow("r", "a"), 2);
    backend.wait_for(2);
    for _ in 0..10 {
        let response = envoy.send(&call("r", "a"));
        assert_rejected(&response, "r", 1..=1);
        assert_eq!(quota(&response), (2, 0));
    }
    backend.release();
    assert_eq!(passed(&finish(held)), 2);
    envoy.expect_room(&call("r", "a"), 3);
    assert_rejected(&envoy.send(&call("r", "a")), "r", nearly(3600));
}

#[test]
fn a_request_rejected_for_its_own_slots_takes_none_of_the_shared_ones() {
    let (envoy, backend) = proxy([
        rule("r", in_flight(10)).with(json!({"name": "all", "key": []})),
        rule("r", in_flight(5)),
    ]);
    let mut held = Vec::new();
    for (user, received, rejected) in [("a", 5, 3), ("b", 10, 6)] {
        held.extend(envoy.begin(&slow("r", user), 8));
        backend.wait_for(received);
        wait_until("the rest to be rejected", || {
            envoy.stat("http.main.downstream_rq_4xx") == rejected
        });
    }
    assert_rejected(&envoy.send(&call("r", "c")), "all", 1..=1);
}

#[test]
fn slots_come_back_when_clients_abort_and_when_the_upstream_resets() {
    let (envoy, backend) = proxy([rule("r", in_flight(2))]);
    let aborting = envoy.begin(&slow("r", "a"), 2);
    backend.wait_for(2);
    assert_eq!(envoy.passes(&call("r", "a"), 3), 0);
    drop(aborting);
    wait_until("Envoy to see the aborts", || envoy.stat("http.main.downstream_rq_active") == 0);

    for _ in 0..4 {
        wait_until("a request to be reset", || {
            envoy.send(&call("r", "a").header("x-reset", "1")).status == 503
        });
    }
    expect_free_slots(&envoy, &backend, 2);
}

#[test]
fn a_slot_is_one_request_whatever_it_costs() {
    let (envoy, backend) =
        proxy([rule("r", json!([in_flight(3), hourly(100)])).with(json!({"cost": 2}))]);
    assert_eq!(admitted_together(&envoy, &backend, "r", "a", 6), 3);
}
