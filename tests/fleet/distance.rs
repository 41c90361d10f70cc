//! A healthy Redis that is far away, at default settings.

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::*;
use crate::sim::{LONGEST_WAIT, MS, SECOND, Sim, from, logs, policy};

fn yearly(algorithm: &str, limit: u64, redis: Value) -> Value {
    policy(redis, json!({"limits": {"algorithm": algorithm, "limit": limit, "window": "365d"}}))
}

#[test]
fn limits_are_exact_up_to_35_milliseconds_away() {
    let algorithms = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];
    for (seed, (round_trip, algorithm)) in (0..).zip([10, 25, 30, 35].into_iter().zip(algorithms)) {
        for workers in [2, 16] {
            let mut sim = Sim::new(seed, &yearly(algorithm, 8, json!({})), 2, workers);
            sim.link.set_distance(round_trip * MS);
            sim.link.time_per_counter = 10;
            sim.pace(2_000, SECOND, |sim, sent| sim.send(from(sent / 400 * 20 + sent % 20)));
            sim.finish();
            let case = format!("{round_trip} ms, {workers} workers");
            assert_eq!([sim.count(Admitted), sim.count(Limited)], [800, 1_200], "{case}");
            assert_eq!(sim.total(Metric::RedisOverloaded), 0, "{case}");
        }
    }
}

#[test]
fn a_busy_proxy_stays_exact_when_redis_moves_away() {
    let mut sim = Sim::new(0, &yearly("fixed_window", 8, json!({})), 1, 4);
    sim.link.time_per_counter = 10;
    for round_trip in [MS, 30 * MS] {
        sim.link.set_distance(round_trip);
        sim.pace(8_000, SECOND / 2, |sim, sent| sim.send(from(sent)));
    }
    sim.finish();
    assert_eq!([sim.count(Admitted), sim.total(Metric::RedisOverloaded)], [8_000, 0]);
}

#[test]
fn too_far_away_each_proxy_decides_without_waiting_and_the_log_says_what_to_change() {
    for on_error in ["local", "allow"] {
        let mut sim =
            Sim::new(0, &yearly("fixed_window", 100, json!({"on_error": on_error})), 2, 4);
        sim.link.set_distance(80 * MS);
        sim.repeat(&from("a"), 50, 10 * SECOND);
        sim.run(SECOND);
        // Each proxy hears of the other's requests a few tenths of a second late.
        assert!((100..=115).contains(&sim.count(Admitted)), "{on_error}: {}", sim.count(Admitted));
        assert_eq!([sim.count(Unavailable), sim.stored_count()], [0, 100]);
        assert!(sim.longest_wait() <= LONGEST_WAIT);
        assert!(sim.exchanges.iter().filter(|it| it.wait() > 0).count() < 20);
        assert_eq!([logs::count("raise redis.timeout to "), logs::count("cannot be used")], [2, 0]);
    }
}

#[test]
fn the_timeout_that_the_log_asks_for_is_enough() {
    let mut sim = Sim::new(0, &yearly("fixed_window", 100, json!({})), 2, 4);
    (sim.link.handshake, sim.link.latency) = (80 * MS, 40 * MS..=40 * MS);
    sim.ask(0, from("b"));
    sim.run(SECOND);
    assert_eq!(logs::count("raise redis.timeout to 250ms"), 1);

    sim.push_policy(&yearly("fixed_window", 100, json!({"timeout": "250ms"})));
    sim.run(2 * SECOND);
    sim.repeat(&from("a"), 1_000, 300 * MS);
    sim.finish();
    assert_eq!([sim.count(Admitted), sim.total(Metric::RedisOverloaded)], [101, 1]);
}

#[test]
fn a_tenants_burst_of_different_users_is_exact() {
    let daily = |limit| json!({"limit": limit, "window": "365d"});
    let rules = json!([{"key": "host", "limits": daily(600)}, {"limits": daily(5)}]);
    let mut sim = Sim::new(0, &policy(json!({}), rules), 2, 1);
    sim.link.set_distance(30 * MS);
    (0..1_000).for_each(|user| _ = sim.send_to(user % 2, from(user)));
    sim.finish();
    // Up to 1% may be left in leases.
    assert!((594..=600).contains(&sim.count(Admitted)), "{}", sim.count(Admitted));
    assert_eq!(sim.total(Metric::RedisOverloaded), 0);
}

#[test]
fn a_stall_is_not_taken_for_distance() {
    let mut sim = Sim::new(0, &yearly("fixed_window", 100, json!({})), 1, 2);
    for stall in [SECOND / 2, 3 * SECOND] {
        sim.link.redis_busy_until = sim.now() + stall;
        sim.repeat(&from("a"), 50, 5 * SECOND);
    }
    assert_eq!(logs::count("too slow"), 0);
}
