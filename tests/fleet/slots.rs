//! Concurrency across the fleet: slots are never too many, and always come back.

use serde_json::{Value, json};

use crate::sim::Outcome::*;
use crate::sim::{MS, SECOND, Sim, from, policy};

fn in_flight(limit: u64) -> Value {
    let rule = json!({"limits": {"algorithm": "concurrency", "limit": limit}});
    policy(json!({"on_error": "reject", "overdraft": 5}), rule)
}

fn most_in_flight(sim: &Sim) -> i32 {
    let changes = sim.with(Admitted).flat_map(|it| [(it.decided, 1), (it.ended.unwrap(), -1)]);
    let mut changes: Vec<_> = changes.collect();
    changes.sort();
    let levels = changes.iter().scan(0, |level, (_, change)| {
        *level += change;
        Some(*level)
    });
    levels.max().unwrap()
}

#[test]
fn no_more_than_the_limit_are_in_flight_and_every_slot_comes_back() {
    for (seed, (proxies, loss)) in (0..).zip([(3, 0.0), (100, 0.0), (3, 0.01), (100, 0.01)]) {
        let mut sim = Sim::new(seed, &in_flight(20), proxies, 2);
        sim.link.loss = loss;
        sim.skew_clocks();
        sim.pace(1_000, SECOND, |sim, sent| {
            let span = sim.agenda.rng().u64(..60 * MS);
            let request = from("a").lasting(span);
            sim.send(if sent % 3 == 0 { request.leaving_after(span / 10) } else { request })
        });
        sim.link.loss = 0.0;
        sim.finish();
        // A slot whose call was lost stays taken until it lapses.
        let (least, most) = (if loss > 0.0 { 10 } else { 20 }, most_in_flight(&sim));
        assert!((least..=20).contains(&most), "{proxies} proxies, {loss} lost: {most}");
        sim.run(if loss > 0.0 { 30 * SECOND } else { 20 * MS });
        assert!(sim.stored_keys().is_empty(), "{proxies} proxies, {loss} lost");
    }
}

#[test]
fn a_slot_lasts_as_long_as_its_request_and_lapses_after_its_proxy() {
    let mut sim = Sim::new(0, &in_flight(1), 2, 2);
    sim.ask(0, from("a").lasting(3_600 * SECOND));
    for _ in 0..20 {
        sim.skew_clocks();
        sim.run(5 * SECOND);
        assert_eq!(sim.ask(1, from("a")).outcome, Limited);
    }
    sim.kill_proxy(0);
    sim.run(30 * SECOND);
    assert_eq!(sim.ask(1, from("a")).outcome, Admitted);
}

#[test]
fn a_slot_whose_release_was_lost_comes_back_under_steady_traffic() {
    let mut sim = Sim::new(0, &in_flight(3), 1, 1);
    sim.ask(0, from("a").lasting(10 * MS));
    sim.link.loss = 1.0;
    sim.run(50 * MS);
    sim.link.loss = 0.0;
    sim.repeat(&from("a").lasting(1_500 * MS), 1, 30 * SECOND);
    sim.finish();
    let outcomes = [(); 3].map(|()| sim.ask(0, from("a").lasting(SECOND)).outcome);
    assert_eq!(outcomes, [Admitted; 3]);
}

#[test]
fn a_slot_that_is_freed_in_an_outage_is_free_when_redis_is_back() {
    let mut sim = Sim::new(0, &in_flight(1), 2, 2);
    sim.ask(0, from("a").lasting(SECOND));
    sim.link.refuses_connections = true;
    sim.ask(0, from("b"));
    sim.run(2 * SECOND);
    sim.link.refuses_connections = false;
    sim.run(2 * SECOND);
    assert_eq!(sim.ask(1, from("a")).outcome, Admitted);
}

#[test]
fn a_slot_that_redis_has_lost_is_taken_again() {
    let mut sim = Sim::new(0, &in_flight(1), 2, 2);
    sim.ask(0, from("a").lasting(20 * SECOND));
    sim.link.server.redis.run::<()>("FLUSHALL");
    sim.run(10 * SECOND);
    assert_eq!(sim.ask(1, from("a")).outcome, Limited);
    sim.run(11 * SECOND);
    assert_eq!(sim.ask(1, from("a")).outcome, Admitted);
}

#[test]
fn a_slot_of_a_replaced_policy_is_freed_on_a_proxy_that_then_stays_idle() {
    let mut sim = Sim::new(0, &in_flight(1), 2, 2);
    sim.ask(0, from("a").lasting(2 * SECOND));
    sim.push_policy(&in_flight(1));
    assert_eq!(sim.ask(1, from("a")).outcome, Limited);
    sim.run(4 * SECOND);
    assert_eq!(sim.ask(1, from("a")).outcome, Admitted);
}
