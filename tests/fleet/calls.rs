//! How often a proxy calls Redis, and how long requests wait for that.

use serde_json::{Value, json};
use tidegate::host::Metric;
use tidegate::policy::Policy;

use crate::sim::Outcome::*;
use crate::sim::{Exchange, MS, SECOND, Sim, from, policy};

fn a_minute(limit: u64, redis: Value) -> Value {
    policy(redis, json!({"limits": {"limit": limit, "window": "1m"}}))
}

/// The most calls that any proxy made within any second.
fn busiest_second(sim: &Sim) -> u64 {
    let of_proxy = |proxy| {
        let calls = sim.link.calls.iter().filter(|call| call.1 == proxy);
        let times: Vec<_> = calls.map(|call| call.0).collect();
        let from = |(index, &first)| times.partition_point(|&time| time < first + SECOND) - index;
        times.iter().enumerate().map(from).max().unwrap_or(0)
    };
    (0..sim.proxies.len()).map(of_proxy).max().unwrap() as u64
}

#[test]
fn max_calls_holds_whatever_the_number_of_workers() {
    for (workers, max_calls) in [(2, 200), (16, 200), (16, 30)] {
        let policy = a_minute(100, json!({"max_calls": max_calls}));
        let mut sim = Sim::new(0, &policy, 1, workers);
        sim.pace(1_500, SECOND, |sim, sent| sim.send(from(sent)));
        sim.link.server.redis.run::<()>("SCRIPT FLUSH");
        sim.push_policy(&policy);
        sim.pace(1_500, SECOND / 2, |sim, sent| sim.send(from(sent)));
        sim.finish();
        let calls = busiest_second(&sim);
        assert!((max_calls * 9 / 10..=max_calls).contains(&calls), "{workers} workers: {calls}");
        assert_eq!(sim.total(Metric::RedisCalls), sim.link.calls.len() as u64);
    }
}

#[test]
fn the_fewest_calls_that_a_policy_may_ask_for_still_answer_in_time() {
    for timeout in ["20ms", "100ms", "1s"] {
        let mut policies =
            (1..).map(|calls| a_minute(100, json!({"timeout": timeout, "max_calls": calls})));
        let policy = policies.find(|it| Policy::from_json(it.to_string().as_bytes(), None).is_ok());
        let mut sim = Sim::new(0, policy.as_ref().unwrap(), 1, 2);
        sim.pace(200, 3 * SECOND, |sim, sent| sim.send(from(sent)));
        sim.finish();
        assert_eq!(sim.count(Unavailable), 0, "{}", policy.unwrap()["redis"]);
    }
}

#[test]
fn an_idle_proxy_calls_at_once_and_then_not_at_all() {
    let mut sim = Sim::new(0, &a_minute(100, json!({})), 1, 16);
    sim.link.latency = 200..=200;
    sim.pace(10, 5 * SECOND, |sim, sent| sim.send(from(sent)));
    sim.run(30 * SECOND);
    assert!(sim.longest_wait() < MS, "{} µs", sim.longest_wait());
    assert_eq!([sim.count(Admitted), sim.link.calls.len() as u64], [50, 50]);
}

#[test]
fn ten_thousand_new_clients_a_second_wait_under_fifteen_milliseconds() {
    for workers in [2, 16] {
        let mut sim = Sim::new(0, &a_minute(100, json!({})), 1, workers);
        sim.link.time_per_counter = 10;
        sim.pace(10_000, 400 * MS, |sim, sent| sim.send(from(sent)));
        sim.finish();
        let mut waits: Vec<_> = sim.with(Admitted).map(Exchange::wait).collect();
        waits.sort();
        assert_eq!(waits.len(), 4_000);
        assert!(waits[3_960] < 15 * MS, "{workers} workers: {} µs", waits[3_960]);
    }
}

#[test]
fn busy_clients_are_decided_in_the_proxy_whether_admitted_or_rejected() {
    for limit in [1_000_000, 10] {
        let mut sim = Sim::new(0, &a_minute(limit, json!({})), 3, 2);
        sim.repeat(&from("a"), 1_500, 3 * SECOND);
        sim.finish();
        let waited = sim.exchanges.iter().filter(|it| it.wait() > 0).count() as u64;
        assert!(waited < 90, "a limit of {limit}: {waited} waited");
        assert_eq!(sim.total(Metric::RedisWaits), waited);
        assert_eq!(sim.total(Metric::RedisLocalDecisions), 4_500 - waited);
    }
}

#[test]
fn a_flushed_script_cache_is_refilled_without_a_request_noticing() {
    let mut sim = Sim::new(0, &a_minute(100, json!({"on_error": "reject"})), 3, 2);
    for _ in 0..5 {
        sim.pace(1_000, 100 * MS, |sim, sent| sim.send(from(sent)));
        sim.link.server.redis.run::<()>("SCRIPT FLUSH");
    }
    sim.finish();
    assert_eq!([sim.count(Admitted), sim.stored_count()], [500, 500]);
    assert_eq!(sim.total(Metric::RedisErrors), 0);
}

/// Prints a table with `cargo test --test fleet load_on_redis -- --nocapture`. `MAX_CALLS`, `RATE`
/// (requests a second to each proxy) and `DURATION` change the load.
#[test]
fn load_on_redis() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (max_calls, rate) = (setting("MAX_CALLS", 50), setting("RATE", 60));
    let seconds = setting("DURATION", 1);
    println!("max_calls {max_calls}, {rate} requests a second to each proxy, for {seconds} s\n");
    println!("| Clients | Proxies | Requests/s | Calls/s | Script operations/s |");
    println!("| --- | --- | --- | --- | --- |");
    for (name, clients) in [("Each seen once", usize::MAX), ("One, at 10,000,000 a minute", 1)] {
        for proxies in [1, 10, 100] {
            let policy = a_minute(10_000_000, json!({"max_calls": max_calls}));
            let mut sim = Sim::new(0, &policy, proxies as usize, 2);
            let requests = rate * proxies;
            sim.pace(requests, seconds * SECOND, |sim, sent| sim.send(from(sent % clients)));
            let calls = sim.link.calls.len() as u64 / seconds;
            let operations = sim.link.operations / seconds;
            println!("| {name} | {proxies} | {requests} | {calls} | {operations} |");
            sim.finish();
            assert_eq!(sim.count(Admitted), requests * seconds);
            assert!(busiest_second(&sim) <= max_calls && operations <= requests);
        }
    }
}
