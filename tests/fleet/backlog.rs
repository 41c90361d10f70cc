//! What a proxy admits by itself is charged to Redis afterwards: once, and within its window.

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::*;
use crate::sim::{MS, SECOND, Sim, from, policy};

const COUNTING: [&str; 4] = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];

fn rule(algorithm: &str, limit: u64, window: &str) -> Value {
    json!({"limits": {"algorithm": algorithm, "limit": limit, "window": window}})
}

/// How many more requests of the client pass, on a proxy that has not seen it.
fn room(sim: &mut Sim, client: &str) -> usize {
    let last = sim.proxies.len() - 1;
    (0..1_000).take_while(|_| sim.ask(last, from(client).answered(401)).outcome == Admitted).count()
}

type Outage = fn(&mut Sim, bool);

/// Calls that are refused, that are lost, that run late, and that run but whose replies are lost.
const OUTAGES: [Outage; 4] = [
    |sim, on| sim.link.refuses_connections = on,
    |sim, on| sim.link.loss = if on { 1.0 } else { 0.0 },
    |sim, on| {
        sim.link.redis_busy_until =
            sim.link.redis_busy_until.max(sim.now() + u64::from(on) * 2 * SECOND)
    },
    |sim, on| sim.link.tamper_with_replies = if on { Some(Box::new(Vec::clear)) } else { None },
];

#[test]
fn the_fleet_does_not_hand_out_the_same_quota_again() {
    for (seed, (algorithm, on_error)) in
        (0..).zip(COUNTING.into_iter().zip(["local", "allow", "local", "allow"]))
    {
        for (kind, set_outage) in OUTAGES.into_iter().enumerate() {
            for has_push in [false, true] {
                let policy = policy(json!({"on_error": on_error}), rule(algorithm, 100, "30d"));
                let mut sim = Sim::new(seed, &policy, 3, 2);
                sim.skew_clocks();
                sim.pace(100, 50 * MS, |sim, _| sim.send_to(0, from("a")));
                set_outage(&mut sim, true);
                sim.pace(100, 890 * MS, |sim, sent| sim.send_to(sent % 2, from("a")));
                sim.finish();
                if has_push {
                    sim.push_policy(&policy);
                }
                sim.run(1_200 * MS);
                set_outage(&mut sim, false);
                sim.run(4 * SECOND);
                assert_eq!(sim.count(Admitted), 94);
                assert_eq!(room(&mut sim, "a"), 6, "{algorithm}, outage {kind}, push {has_push}");
            }
        }
    }
}

#[test]
fn a_burst_into_a_stall_is_charged_in_full_and_no_further() {
    for (seed, algorithm) in (0..).zip(COUNTING) {
        let mut sim = Sim::new(seed, &policy(json!({}), rule(algorithm, 100, "30d")), 2, 4);
        sim.link.redis_busy_until = sim.now() + SECOND / 2;
        (0..600).for_each(|_| _ = sim.send(from("a")));
        sim.run(3 * SECOND);
        assert_eq!(sim.count(Admitted), 200, "{algorithm}");
        assert_eq!(sim.stored_count(), 100, "{algorithm}");
    }
}

#[test]
fn nothing_is_charged_to_a_later_window() {
    for algorithm in COUNTING {
        let mut sim = Sim::new(0, &policy(json!({}), rule(algorithm, 10, "10s")), 2, 2);
        sim.link.refuses_connections = true;
        sim.pace(100, 100 * MS, |sim, _| sim.send_to(0, from("a")));
        sim.run(20 * SECOND);
        sim.pace(100, 30 * MS, |sim, _| sim.send_to(0, from("a")));
        sim.link.refuses_connections = false;
        sim.run(1_200 * MS);
        assert_eq!(room(&mut sim, "a"), 7, "{algorithm}");
    }
}

#[test]
fn a_steady_client_is_not_rejected_because_redis_comes_back() {
    for algorithm in COUNTING {
        let mut sim = Sim::new(0, &policy(json!({}), rule(algorithm, 100, "10s")), 2, 2);
        for is_down in [false, true, false] {
            sim.link.refuses_connections = is_down;
            sim.repeat(&from("a"), 8, 15 * SECOND);
        }
        assert_eq!(sim.count(Limited), 0, "{algorithm}");
    }
}

#[test]
fn only_what_the_response_counts_is_charged() {
    for algorithm in COUNTING {
        let mut rule = rule(algorithm, 10, "30d");
        rule["count"] = json!({"status": 401});
        let mut sim = Sim::new(0, &policy(json!({}), rule), 2, 2);
        sim.link.refuses_connections = true;
        // Some are answered in the outage and some after it. One client leaves with no answer.
        for (status, lasts) in [(200, MS), (401, MS), (200, 3 * SECOND), (401, 3 * SECOND)] {
            sim.ask(0, from("a").answered(status).lasting(lasts));
        }
        sim.ask(0, from("a").lasting(SECOND).leaving_after(SECOND / 2));
        sim.run(SECOND);
        sim.link.refuses_connections = false;
        sim.run(3 * SECOND);
        assert_eq!(room(&mut sim, "a"), 7, "{algorithm}");
    }
}

#[test]
fn a_flood_fills_the_backlog_only_so_far_and_busy_clients_keep_their_place() {
    let mut sim = Sim::new(0, &policy(json!({}), rule("fixed_window", 100, "1h")), 2, 1);
    sim.link.refuses_connections = true;
    sim.ask(0, from("first"));
    sim.pace(20_000, 2 * SECOND, |sim, sent| {
        sim.send_to(0, if sent % 500 == 0 { from("busy") } else { from(sent) })
    });
    sim.link.refuses_connections = false;
    sim.run(5 * SECOND);
    assert!(sim.link.operations <= 32_768);
    assert_eq!(sim.stored_count() + sim.total(Metric::RedisUncharged), 40_001);
    assert_eq!(room(&mut sim, "busy"), 20);
}

#[test]
fn pushes_during_a_long_outage_do_not_pile_up() {
    let policy = policy(json!({}), rule("fixed_window", 100, "1h"));
    let mut sim = Sim::new(0, &policy, 1, 1);
    sim.link.refuses_connections = true;
    sim.ask(0, from("first"));
    let queued = [(); 5].map(|()| {
        sim.pace(25_000, SECOND, |sim, sent| sim.send(from(sent)));
        sim.push_policy(&policy);
        sim.proxies[0].queued_bytes()
    });
    assert!(queued[4] < queued[0] * 3, "{queued:?}");
}

#[test]
fn requests_that_still_await_their_responses_are_not_forgotten_when_redis_returns() {
    for algorithm in COUNTING {
        let mut rule = rule(algorithm, 5, "30d");
        rule["count"] = json!({"status": 401});
        let mut sim = Sim::new(0, &policy(json!({}), rule), 1, 2);
        sim.link.refuses_connections = true;
        sim.repeat(&from("a").answered(401).lasting(8 * SECOND), 10, SECOND);
        sim.link.refuses_connections = false;
        sim.repeat(&from("a").answered(401), 10, 15 * SECOND);
        assert_eq!(sim.count(Admitted), 5, "{algorithm}");
    }
}

#[test]
fn a_refused_connection_loses_no_charge_however_long_the_outage() {
    let mut sim = Sim::new(0, &policy(json!({}), rule("sliding_log", 20, "30d")), 2, 1);
    sim.link.refuses_connections = true;
    sim.pace(100, 100 * MS, |sim, _| sim.send_to(0, from("a")));
    sim.run(70 * SECOND);
    sim.link.refuses_connections = false;
    sim.run(3 * SECOND);
    assert_eq!(room(&mut sim, "a"), 10);
}

#[test]
fn a_bucket_that_has_refilled_is_not_drained_by_what_an_old_policy_owed() {
    let policy = policy(json!({}), rule("token_bucket", 10, "10s"));
    let mut sim = Sim::new(0, &policy, 2, 1);
    sim.link.refuses_connections = true;
    sim.pace(100, 100 * MS, |sim, _| sim.send_to(0, from("a")));
    sim.finish();
    sim.push_policy(&policy);
    sim.run(20 * SECOND);
    sim.link.refuses_connections = false;
    sim.run(1_200 * MS);
    assert_eq!(room(&mut sim, "a"), 10);
}

#[test]
fn late_charges_keep_a_large_log_small() {
    let mut sim = Sim::new(0, &policy(json!({}), rule("sliding_log", 1_000_000, "1d")), 1, 2);
    sim.link.set_distance(80 * MS);
    sim.repeat(&from("a"), 200, 5 * SECOND);
    sim.run(2 * SECOND);
    assert_eq!(sim.stored_count(), 1_000);
    assert!(sim.stored_keys().iter().all(|key| key.value.len() < 100));
}
