//! Floods from one client and from many: nobody else notices, and no limit gives way.

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::{self, *};
use crate::sim::{LONGEST_WAIT, MS, SECOND, START, Sim, from, policy};

fn hourly(limit: u64) -> Value {
    json!({"limits": {"limit": limit, "window": "1h"}})
}

fn count_of(sim: &Sim, client: &str, outcome: Outcome) -> usize {
    sim.with(outcome).filter(|it| it.request.client == client).count()
}

#[test]
fn one_client_gets_exactly_its_limit_from_a_flood_and_takes_little_of_redis() {
    let count = json!({"status": 200});
    let ban = json!({"after": 50, "within": "1m", "for": "1m"});
    for (seed, (field, value)) in (0..).zip([("cost", json!(1)), ("count", count), ("ban", ban)]) {
        for limit in [100, 6_000] {
            let mut rule = hourly(limit);
            rule[field] = value.clone();
            let mut sim = Sim::new(seed, &policy(json!({"on_error": "reject"}), rule), 2, 2);
            sim.link.set_distance(30 * MS);
            sim.link.time_per_counter = 10;
            for sent in 0..10_000 {
                sim.send(if sent % 100 == 0 { from(sent) } else { from("flood") });
            }
            sim.finish();
            // Up to 1% of a large limit may be left in leases, which go back within a second or so.
            sim.run(2 * SECOND);
            sim.repeat(
                &from("flood"),
                1,
                if limit > 400 && field == "cost" { 70 * SECOND } else { 0 },
            );
            sim.finish();
            assert_eq!(count_of(&sim, "flood", Admitted) as u64, limit, "{field}");
            assert_eq!([sim.count(Admitted), sim.count(Unavailable)], [limit + 100, 0], "{field}");
            assert!(sim.link.operations < 500, "{field}: {} operations", sim.link.operations);
        }
    }
}

#[test]
fn a_flood_of_requests_that_all_differ_waits_behind_itself() {
    let by_path = json!({"key": "header:x-cost", "limits": {"limit": 5, "window": "1h"}});
    let mut sim = Sim::new(0, &policy(json!({}), json!([hourly(100), by_path])), 2, 2);
    sim.link.set_distance(30 * MS);
    sim.link.time_per_counter = 10;
    for sent in 0..10_000 {
        sim.send(if sent % 100 == 0 { from(sent) } else { from("flood") }.costing(sent));
    }
    sim.finish();
    assert_eq!([count_of(&sim, "flood", Admitted), sim.count(Admitted) as usize], [100, 200]);
    assert_eq!(sim.total(Metric::RedisOverloaded), 0);
    assert!(sim.longest_wait() <= LONGEST_WAIT);
}

#[test]
fn a_proxys_own_rule_stops_a_flood_before_the_queue_whatever_state_redis_is_in() {
    let mut own = hourly(50);
    own["scope"] = "proxy".into();
    let by_token = json!({"key": "header:x-cost", "limits": {"limit": 5, "window": "1h"}});
    for on_error in ["local", "allow", "reject"] {
        for is_down in [false, true] {
            let policy = policy(json!({"on_error": on_error}), json!([own, by_token]));
            let mut sim = Sim::new(0, &policy, 1, 2);
            sim.link.refuses_connections = is_down;
            (0..5_000).for_each(|sent| _ = sim.send(from("flood").costing(sent)));
            sim.finish();
            let passed = if is_down && on_error == "reject" { Unavailable } else { Admitted };
            assert_eq!(
                [sim.count(passed), sim.count(Limited)],
                [50, 4_950],
                "{on_error}, {is_down}"
            );
            assert!(sim.link.operations <= 50);
        }
    }
}

#[test]
fn a_flood_of_new_keys_that_overloads_redis_frees_nobody_and_is_charged_afterwards() {
    for (workers, on_error) in [(2, "local"), (16, "allow")] {
        let mut sim = Sim::new(0, &policy(json!({"on_error": on_error}), hourly(20)), 1, workers);
        // Redis can take 5,000 a second.
        sim.link.time_per_counter = 200;
        sim.repeat(&from("spent"), 1_000, 20 * MS);
        let mut most_queued = 0;
        for _ in 0..24 {
            sim.pace(12_000, 50 * MS, |sim, sent| match sent % 200 {
                0 => sim.send(from("spent")),
                100 => sim.send(from("steady")),
                _ => sim.send(from(sent)),
            });
            most_queued = most_queued.max(sim.proxies[0].queued_bytes());
        }
        sim.run(5 * SECOND);
        let [spent, steady] = ["spent", "steady"].map(|client| count_of(&sim, client, Admitted));
        assert_eq!([spent, steady], [20, 20]);
        assert_eq!([sim.count(Unavailable), sim.total(Metric::RedisErrors)], [0, 0]);
        assert!(sim.total(Metric::RedisOverloaded) > 5_000);
        assert!(sim.longest_wait() <= LONGEST_WAIT, "{} µs", sim.longest_wait());
        assert_eq!(sim.stored_count(), sim.count(Admitted), "each is charged once");
        assert!(most_queued < 1 << 20 && sim.proxies[0].queued_bytes() == 0, "{most_queued}");
    }
}

#[test]
fn under_reject_a_flood_gets_503_and_redis_still_answers_as_many_as_it_can() {
    for workers in [2, 16] {
        let mut sim = Sim::new(0, &policy(json!({"on_error": "reject"}), hourly(20)), 1, workers);
        sim.link.time_per_counter = 200;
        sim.pace(12_000, 2_400 * MS, |sim, sent| sim.send(from(sent)));
        sim.run(2 * SECOND);
        assert_eq!(sim.total(Metric::RedisErrors), 0);
        assert_eq!(sim.total(Metric::RedisOverloaded), sim.count(Unavailable));
        assert!(sim.with(Unavailable).all(|it| it.retry_after == Some(1)));
        assert_eq!(sim.stored_count(), sim.count(Admitted), "a 503 uses up nothing");

        let late = sim.with(Admitted).filter(|it| it.arrived >= START + 2 * SECOND).count();
        assert!(late >= 1_200, "{workers} workers admitted {late} of a possible 2,000");
    }
}

#[test]
fn a_full_queue_decides_at_once() {
    for (on_error, outcome) in [("local", Admitted), ("allow", Admitted), ("reject", Unavailable)] {
        let mut sim = Sim::new(0, &policy(json!({"on_error": on_error}), hourly(1)), 1, 1);
        (0..5_000).for_each(|client| _ = sim.send(from(client)));
        assert_eq!(sim.count(outcome), 5_000 - 4_096);
        let again = sim.send(from(4_999));
        assert_eq!(
            sim.exchanges[again].outcome,
            if outcome == Admitted { Limited } else { outcome }
        );
    }
}
