//! Redis answers some of a client's requests while the proxy decides the others by itself.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::Admitted;
use crate::sim::{MS, SECOND, START, Sim, from, policy};

const LIMIT: u64 = 8;
const CLIENTS: usize = 12;

/// Makes Redis or a worker late, in one of the ways that a flood does.
fn cause_trouble(sim: &mut Sim, policy: &Value) {
    let mut rng = sim.agenda.rng().fork();
    match rng.u8(..8) {
        0 => sim.link.redis_busy_until = sim.now() + rng.u64(..200 * MS),
        1 => sim.link.set_distance(rng.u64(40 * MS..80 * MS)),
        2 | 3 => sim.link.set_distance(30 * MS),
        // A worker that is replaced cannot learn what its last call did, which `count` depends on.
        4 if policy["rules"][0]["count"].is_null() => sim.push_policy(policy),
        _ => {
            let worker = rng.choice(sim.workers_of(0)).unwrap();
            let longest = if rng.u8(..8) == 0 { 1_500 * MS } else { 200 * MS };
            sim.freeze_worker(worker, rng.u64(..longest));
        }
    }
}

/// Each client sends twice its limit in a burst, amid trouble, and again when all is calm.
fn each_client_gets_exactly_its_limit(rules: &Value) {
    let policy = policy(json!({}), rules.clone());
    let is_concurrency = rules["limits"]["algorithm"] == "concurrency";
    let lasts = if is_concurrency { 20 * SECOND } else { 0 };
    let (mut waits, mut late, mut wrong) = (0, 0, Vec::new());
    for seed in 0..16 {
        let mut sim = Sim::new(seed, &policy, 1, 2 + seed as usize % 3);
        sim.link.set_distance(30 * MS);
        for client in 0..CLIENTS {
            for _ in 0..2 * LIMIT {
                if sim.agenda.rng().u8(..10) == 0 {
                    cause_trouble(&mut sim, &policy);
                }
                sim.send(from(client).lasting(lasts));
                let pause = sim.agenda.rng().u64(..=client as u64 % 4 * 10 * MS);
                sim.run(pause);
            }
            sim.run(client as u64 % 3 * 500 * MS);
        }
        sim.link.set_distance(30 * MS);
        sim.run(6 * SECOND);
        // A charge that is about to be withdrawn can fill another rule for a moment, so these ask again.
        for client in (0..CLIENTS).cycle().take(CLIENTS * if rules.is_array() { 8 } else { 1 }) {
            sim.send(from(client));
        }
        sim.finish();

        let mut admitted = BTreeMap::from_iter((0..CLIENTS).map(|client| (client.to_string(), 0)));
        sim.with(Admitted).for_each(|it| *admitted.get_mut(&it.request.client).unwrap() += 1);
        wrong.extend(admitted.into_iter().filter(|it| it.1 != LIMIT).map(|it| (seed, it)));
        waits += sim.total(Metric::RedisWaits);
        late += sim.total(Metric::RedisOverloaded);
    }
    assert!(waits > 300 && late > 300, "{waits} waits, and {late} requests found Redis late");
    assert_eq!(wrong, [], "each is a seed, a client and what it got under {rules}");
}

fn daily(algorithm: &str) -> Value {
    json!({"limits": {"algorithm": algorithm, "limit": LIMIT, "window": "1d"}})
}

#[test]
fn one_proxy_keeps_windows_exact_while_redis_comes_and_goes() {
    for algorithm in ["fixed_window", "sliding_log", "sliding_counter"] {
        each_client_gets_exactly_its_limit(&daily(algorithm));
    }
}

#[test]
fn one_proxy_keeps_a_bucket_exact_while_redis_comes_and_goes() {
    each_client_gets_exactly_its_limit(&daily("token_bucket"));
}

#[test]
fn one_proxy_keeps_concurrency_exact_while_redis_comes_and_goes() {
    each_client_gets_exactly_its_limit(
        &json!({"limits": {"algorithm": "concurrency", "limit": LIMIT}}),
    );
}

#[test]
fn one_proxy_keeps_a_limit_that_counts_by_status_exact_while_redis_comes_and_goes() {
    let mut rule = daily("fixed_window");
    rule["count"] = json!({"status": 200});
    each_client_gets_exactly_its_limit(&rule);
}

#[test]
fn requests_that_one_rule_rejects_late_take_nothing_from_another() {
    let everybody = json!({"key": [], "limits": {"limit": LIMIT * 13, "window": "1d"}});
    let generous = json!({"limits": {"limit": LIMIT + 3, "window": "1d"}});
    each_client_gets_exactly_its_limit(&json!([generous, daily("sliding_log"), everybody]));
}

#[test]
fn a_late_answer_about_the_last_window_leaves_this_windows_count_alone() {
    let rule = json!({"limits": {"limit": 20, "window": "1s"}});
    let mut sim = Sim::new(0, &policy(json!({}), rule), 1, 2);
    // It learns Redis's clock while Redis is near.
    sim.ask(0, from("other"));
    sim.link.set_distance(150 * MS);
    sim.repeat(&from("other"), 10, 2 * SECOND);
    for window in 2..12 {
        // The charges of the first burst reach Redis in this window, and their answer comes in the next.
        for (at, requests) in [(640 + 10 * window, 10), (1_010, 5), (1_300, 30)] {
            sim.run_until(START + 2 * window * SECOND + at * MS);
            (0..requests).for_each(|_| _ = sim.send(from("a")));
        }
    }
    sim.finish();
    assert_eq!(sim.with(Admitted).filter(|it| it.request.client == "a").count(), 10 * (10 + 20));
}

#[test]
fn a_copy_that_redis_has_forgotten_is_not_held_against_a_client_in_the_next_outage() {
    let mut sim = Sim::new(0, &policy(json!({}), daily("token_bucket")), 1, 2);
    sim.repeat(&from("a"), 100, 80 * MS);
    sim.run(2 * SECOND);
    sim.link.server.redis.run::<()>("FLUSHALL");
    sim.repeat(&from("a"), 100, 30 * MS);
    sim.link.refuses_connections = true;
    sim.repeat(&from("a"), 100, SECOND);
    sim.finish();
    assert_eq!(sim.count(Admitted), 2 * LIMIT);
}

#[test]
fn a_late_rejection_does_not_make_the_proxy_forget_other_proxies_refunds() {
    let rule = json!({"limits": {"limit": 2, "window": "1d"}, "count": {"status": 401}});
    let mut sim = Sim::new(0, &policy(json!({}), rule), 2, 1);
    (0..2).for_each(|_| _ = sim.ask(0, from("spent").answered(401)));
    // The first proxy sees the counter full, and then the second refunds it.
    (0..2).for_each(|_| _ = sim.ask(1, from("a").lasting(SECOND)));
    sim.ask(0, from("a"));
    sim.run(5 * SECOND);
    sim.link.redis_busy_until = sim.now() + 150 * MS;
    assert_ne!(sim.ask(0, from("spent")).outcome, Admitted);
    sim.run(1_500 * MS);
    assert_eq!(sim.ask(0, from("a")).outcome, Admitted);
}

#[test]
fn what_a_stalled_worker_has_yet_to_report_is_not_admitted_or_leased_again() {
    for (seed, limit) in (0..).zip([8, 2_000, 2_000, 2_000]) {
        let rule = json!({"limits": {"limit": limit, "window": "1d"}});
        let mut sim = Sim::new(seed, &policy(json!({}), rule), 1, 2);
        let [stalled, other] = sim.workers_of(0)[..] else { unreachable!() };
        sim.ask(0, from("other"));
        sim.link.refuses_connections = true;
        sim.pace(limit * 5, 100 * MS, |sim, _| sim.send_to_worker(stalled, from("a")));
        sim.run(100 * MS);
        sim.freeze_worker(stalled, 4 * SECOND);
        sim.link.refuses_connections = false;
        sim.run((300 + seed % 2 * 1_000) * MS);
        sim.pace(limit, 2 * SECOND, |sim, _| sim.send_to_worker(other, from("a")));
        sim.finish();
        let admitted = sim.count(Admitted) - 1;
        assert!(admitted.abs_diff(limit) <= limit / 100, "{admitted} of {limit}");
    }
}

#[test]
fn requests_that_were_refunded_are_not_held_against_a_client_in_the_next_outage() {
    let rule = json!({"limits": {"limit": LIMIT, "window": "1d"}, "count": {"status": 401}});
    for seed in 0..6 {
        let mut sim = Sim::new(seed, &policy(json!({}), rule.clone()), 1, 2);
        sim.link.set_distance(30 * MS);
        sim.repeat(&from("a"), 50, 2 * SECOND);
        sim.run(5 * SECOND);
        sim.link.refuses_connections = true;
        sim.repeat(&from("a").answered(401), 5, 4 * SECOND);
        sim.finish();
        let admitted = sim.with(Admitted).filter(|it| it.request.status == 401).count() as u64;
        // One may stay, if its refund overtook an answer that still counted it.
        assert!((LIMIT - 1..=LIMIT).contains(&admitted), "{admitted}");
    }
}
