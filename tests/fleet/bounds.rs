//! Floods and churn: what a proxy keeps stays bounded, and it goes on serving.

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::*;
use crate::sim::{MS, SECOND, Sim, from, policy};

fn a_million() -> Value {
    json!({"limits": {"limit": 1_000_000, "window": "1h"}})
}

#[test]
fn a_flood_on_a_shadow_rule_leaves_the_enforced_ones_alone() {
    let (mut shadow, mut login) = (a_million(), a_million());
    (shadow["mode"], login["match"]) = ("shadow".into(), json!({"path": "/login"}));
    let mut sim = Sim::new(0, &policy(json!({"on_error": "reject"}), json!([shadow, login])), 1, 2);
    sim.link.time_per_counter = 50;
    sim.pace(50_000, 250 * MS, |sim, sent| {
        sim.send(from(sent).to(if sent % 100 == 0 { "/login" } else { "/" }))
    });
    sim.finish();
    assert_eq!([sim.count(Unavailable), sim.total(Metric::RedisOverloaded)], [0, 0]);
}

#[test]
fn a_worker_that_is_kept_from_running_does_not_blame_redis() {
    let mut sim = Sim::new(0, &policy(json!({"on_error": "allow"}), a_million()), 1, 1);
    sim.send(from("a"));
    while sim.link.calls.is_empty() {
        sim.step(u64::MAX);
    }
    sim.freeze_worker(0, 300 * MS);
    sim.run(SECOND);
    assert_eq!(sim.total(Metric::RedisErrors), 0);
    assert_eq!(sim.stored_count(), sim.count(Admitted));
}

#[test]
fn the_lease_table_stops_growing_and_empties_again() {
    let mut sim = Sim::new(0, &policy(json!({}), a_million()), 1, 1);
    let gets_a_lease = |sim: &mut Sim| (0..5).any(|_| sim.ask(0, from("busy")).wait() == 0);
    sim.pace(25_000, 660 * MS, |sim, sent| sim.send(from(sent)));
    assert!(!gets_a_lease(&mut sim), "16,500 clients did not fill the table");
    sim.run(1_200 * MS);
    assert!(gets_a_lease(&mut sim));
}

#[test]
fn policy_pushes_reuse_queues_and_leave_little_in_them() {
    let policy = policy(json!({}), a_million());
    let mut sim = Sim::new(0, &policy, 1, 4);
    for _ in 0..100 {
        sim.repeat(&from("a").lasting(5 * MS), 1_000, 20 * MS);
        sim.push_policy(&policy);
    }
    sim.run(5 * SECOND);
    let proxy = &sim.proxies[0];
    assert!(proxy.queue_count() <= 1 + 3 * 4, "{} queues", proxy.queue_count());
    assert!(proxy.queued_bytes() < 4_096, "{} bytes", proxy.queued_bytes());
}

#[test]
fn a_long_outage_leaves_one_charge_for_each_client() {
    let mut sim = Sim::new(0, &policy(json!({"overdraft": 5}), a_million()), 1, 4);
    sim.link.refuses_connections = true;
    sim.pace(100, 30 * SECOND, |sim, sent| sim.send(from(sent % 20)));
    assert!(sim.proxies[0].queued_bytes() < 1_024);
    assert!(sim.link.calls.len() < 40, "{} probes", sim.link.calls.len());
    sim.link.refuses_connections = false;
    sim.run(2 * SECOND);
    assert!(!sim.proxies[0].in_fallback());
    assert!(sim.link.operations <= 4 * 20 + 10, "{} operations were kept", sim.link.operations);
    assert_eq!(sim.stored_count(), 3_000);
}
