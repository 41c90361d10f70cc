//! One limit across the fleet.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Setup;
use crate::concurrency::{admitted_together, expect_free_slots, slow};
use crate::prelude::*;

/// Twelve connections, four to each proxy, that send so many requests each.
fn press(target: &impl Target, request: &Request, each: usize) -> usize {
    passed(
        &target.race(12, |_, mut connection| (0..each).map(|_| connection.send(request)).collect()),
    )
}

#[test]
fn a_small_limit_is_met_exactly() {
    let mut rules = each_algorithm(20, json!({})).to_vec();
    rules.extend([rule("leaky_bucket", one_drop()), rule("r", in_flight(20))]);
    let fleet = Setup::new(rules).start();
    for name in algorithms() {
        assert_eq!(passed(&fleet.at_once(&call(name, "together"), 300)), 20, "{name}");
        assert_eq!(fleet.passes(&call(name, "in turn"), 40), 20, "{name}");
        assert_eq!(press(&fleet, &call(name, "pressing"), 10), 20, "{name}");
    }
    assert_eq!(passed(&fleet.at_once(&call("leaky_bucket", "a"), 300)), 1);
    assert_eq!(admitted_together(&fleet, &fleet.backend, "r", "a", 300), 20);
    expect_free_slots(&fleet, &fleet.backend, 20);
}

#[test]
fn demand_above_a_large_limit_gets_at_least_98_percent_of_it_and_never_more() {
    let fleet = Setup::new(each_algorithm(2000, json!({}))).start();
    for name in algorithms() {
        let passes = press(&fleet, &call(name, "a"), 250);
        assert!((1960..=2000).contains(&passes), "{name}: {passes}");
    }
    assert!(fleet.metric("redis_local_decisions") > 0);
}

#[test]
fn a_client_within_90_percent_is_never_rejected_however_it_spreads_its_requests() {
    let fleet = Setup::new(each_algorithm(1000, json!({}))).start();
    for name in algorithms() {
        assert_eq!(press(&fleet, &call(name, "evenly"), 75), 900, "{name}");
        // Each move leaves behind whatever the last proxy had taken in advance.
        for hop in 0..15 {
            assert_eq!(press(fleet.nth(hop), &call(name, "hopping"), 5), 60, "{name}, hop {hop}");
        }
    }
}

#[test]
fn windows_that_roll_over_never_admit_more_than_their_rate() {
    let per_second = |name| rule(name, json!({"limit": 200, "window": "1s", "algorithm": name}));
    let fleet = Setup::new(algorithms().map(per_second)).start();
    for name in algorithms() {
        let start = Instant::now();
        let passes = passed(&fleet.race(12, |_, mut connection| {
            let running = || {
                (start.elapsed() < Duration::from_millis(2200))
                    .then(|| connection.send(&call(name, "a")))
            };
            std::iter::from_fn(running).collect()
        }));
        let windows =
            start.elapsed().as_secs() as usize + if name == "sliding_log" { 1 } else { 2 };
        assert!(passes <= 200 * windows, "{name}: {passes} in {:?}", start.elapsed());
        wait_until("the limit to refill", || fleet.passes(&call(name, "a"), 3) == 3);
    }
}

#[test]
fn a_proxy_killed_in_mid_run_lets_no_more_through() {
    let mut fleet = Setup::new(each_algorithm(1000, json!({}))).start();
    for name in algorithms() {
        let (before, sent) = (fleet.backend.received().len(), AtomicUsize::new(0));
        fleet.race(12, |_, mut connection| {
            let mut send = |_| {
                if sent.fetch_add(1, Ordering::Relaxed) == 400 {
                    fleet.nth(0).kill();
                }
                connection.try_send(&call(name, "a")).ok()
            };
            (0..150).map_while(&mut send).collect()
        });
        fleet.proxies[0] = fleet.config.start();
        fleet.passes(&call(name, "a"), 30);
        let reached = fleet.backend.received().len() - before;
        assert!((950..=1000).contains(&reached), "{name}: {reached} reached the backend");
    }
}

#[test]
fn the_slots_of_a_killed_proxy_come_back_and_those_of_a_long_request_do_not() {
    let local = rule("local", in_flight(1)).with(json!({"scope": "proxy"}));
    let fleet = Setup::new([rule("r", in_flight(2)), local]).start();
    let survivor = fleet.nth(1);
    let _long = [survivor.begin(&slow("r", "long"), 2), survivor.begin(&slow("local", "long"), 1)];
    fleet.backend.wait_for(3);
    let _doomed = fleet.nth(0).begin(&slow("r", "doomed"), 2);
    fleet.backend.wait_for(5);
    fleet.nth(0).kill();

    let killed = Instant::now();
    assert_eq!(survivor.passes(&call("r", "doomed"), 3), 0);
    sleep(Duration::from_secs(30).saturating_sub(killed.elapsed()));
    assert_eq!(survivor.passes(&call("r", "doomed"), 1), 1);
    assert_eq!(
        [fleet.nth(2).passes(&call("r", "long"), 3), survivor.passes(&call("local", "long"), 3)],
        [0, 0]
    );
}

#[test]
fn a_leaky_bucket_paces_the_whole_fleet() {
    let drip = json!({"limit": 5, "window": "1s", "algorithm": "leaky_bucket", "max_delay": "10s"});
    let fleet = Setup::new([rule("r", drip)]).start();
    let start = Instant::now();
    assert_eq!(passed(&fleet.at_once(&call("r", "a"), 9)), 9);
    crate::held::assert_paced(&fleet.backend, start, 200);
}

#[test]
fn overdraft_exceeds_a_limit_by_at_most_that_many_for_each_proxy() {
    let mut rules = each_algorithm(20, json!({})).to_vec();
    rules.push(rule("r", in_flight(4)));
    let fleet = Setup::new(rules).redis(json!({"overdraft": 5})).start();
    for name in algorithms() {
        let together = passed(&fleet.at_once(&call(name, "together"), 300));
        for passes in [
            together,
            press(&fleet, &call(name, "pressing"), 40),
            fleet.passes(&call(name, "in turn"), 90),
        ] {
            assert!((20..=35).contains(&passes), "{name}: {passes}");
        }
    }
    assert_eq!(admitted_together(&fleet, &fleet.backend, "r", "a", 30), 4);
}

#[test]
fn requests_within_the_overdraft_do_not_wait_and_are_counted_afterwards() {
    let fleet = Setup::new([rule("r", hourly(10))]).redis(json!({"overdraft": 4})).start();
    // One connection, and so one worker: another's request could reach Redis ahead of the four.
    let mut connection = fleet.nth(0).connect();
    let mut passes =
        |times| passed(&Vec::from_iter((0..times).map(|_| connection.send(&call("r", "a")))));
    fleet.redis.stall();
    assert_eq!(passes(4), 4);
    fleet.redis.resume();
    assert_eq!(passes(20), 6);
    let passes = fleet.nth(1).passes(&call("r", "a"), 20);
    assert!(passes <= 4, "{passes} more passed");
}
