//! Several rules at once: all or nothing across scopes, and what one proxy sees of another's work.

use serde_json::{Value, json};
use tidegate::host::RuleMetric;

use crate::sim::Outcome::*;
use crate::sim::{MS, SECOND, Sim, from, policy};

fn hourly(limit: u64) -> Value {
    json!({"limit": limit, "window": "1h"})
}

#[test]
fn a_request_that_one_rule_rejects_uses_up_nothing_of_another() {
    for (each, all) in [("proxy", "fleet"), ("fleet", "proxy"), ("fleet", "fleet")] {
        for overdraft in [0, 3] {
            let rules = json!([
                {"scope": each, "limits": hourly(5)},
                {"scope": all, "limits": hourly(10), "key": []},
            ]);
            let mut sim = Sim::new(0, &policy(json!({"overdraft": overdraft}), rules), 1, 4);
            let admitted = [("a", 40), ("b", 5), ("c", 5)].map(|(client, requests)| {
                (0..requests).for_each(|_| _ = sim.send(from(client)));
                // A worker repeats a refusal for a second, even if its cause has been given back.
                sim.run(1_100 * MS);
                sim.with(Admitted).filter(|it| it.request.client == client).count()
            });
            let total: usize = admitted.iter().sum();
            let case = format!("{each}, {all}, overdraft {overdraft}: {admitted:?}");
            assert!((5..=5 + overdraft).contains(&admitted[0]), "{case}");
            assert!((10..=10 + overdraft).contains(&total), "{case}");
            let in_redis = [each, all].iter().filter(|scope| **scope == "fleet").count();
            assert_eq!(sim.stored_count(), (total * in_redis) as u64, "{case}");
        }
    }
}

#[test]
fn redis_ends_up_with_exactly_what_was_admitted_under_mixed_scopes() {
    let rules = json!([
        {"scope": "proxy", "limits": hourly(3)},
        {"limits": hourly(100_000), "key": []},
        {"limits": hourly(20)},
    ]);
    let mut sim = Sim::new(0, &policy(json!({}), rules), 10, 2);
    sim.pace(10_000, 150 * MS, |sim, sent| sim.send(from(sent / 50)));
    sim.run(3 * SECOND);
    assert!(sim.count(Admitted) > 500 && sim.count(Limited) > 500);
    assert_eq!(sim.stored_count(), 2 * sim.count(Admitted));
}

#[test]
fn failures_are_counted_across_the_fleet_and_successes_are_free() {
    for align in ["clock", "first_request", "staggered"] {
        let limit = json!({"limit": 3, "window": "1h", "align": align});
        let rule = json!({"limits": limit, "count": {"status": 401}});
        let mut sim = Sim::new(0, &policy(json!({}), rule), 2, 2);
        sim.repeat(&from("a").lasting(MS), 300, SECOND);
        sim.run(SECOND);
        assert_eq!(sim.stored_count(), 0, "{align}");
        let successes = sim.count(Admitted);
        sim.repeat(&from("a").answered(401).lasting(20 * MS), 1_000, 100 * MS);
        sim.finish();
        assert_eq!(sim.count(Admitted) - successes, 3, "{align}");
    }
}

#[test]
fn counts_outlive_a_policy_and_a_new_limit_applies_to_them() {
    let with_limit = |limit| policy(json!({}), json!({"limits": hourly(limit)}));
    let mut sim = Sim::new(0, &with_limit(10), 3, 2);
    for (limit, admitted) in [(10, 10), (10, 10), (20, 20), (5, 20)] {
        sim.push_policy(&with_limit(limit));
        sim.repeat(&from("a"), 1_000, 30 * MS);
        sim.finish();
        assert_eq!(sim.count(Admitted), admitted);
    }
}

#[test]
fn strikes_on_different_proxies_add_up_to_a_ban_on_all() {
    let ban = json!({"after": 3, "within": "1m", "for": "20s"});
    let rule = json!({"limits": {"limit": 1, "window": "1s"}, "ban": ban});
    let mut sim = Sim::new(0, &policy(json!({}), rule), 5, 2);
    sim.skew_clocks();
    let outcomes = [0, 1, 2, 3, 4].map(|proxy| sim.ask(proxy, from("a")).outcome);
    assert_eq!(outcomes, [Admitted, Limited, Limited, Limited, Banned]);
    sim.run(19 * SECOND);
    assert_eq!(sim.ask(0, from("a")).outcome, Banned);
    sim.run(SECOND);
    assert_eq!(sim.ask(0, from("a")).outcome, Admitted);
}

#[test]
fn a_shadow_rule_counts_across_the_fleet_and_makes_nobody_wait() {
    let rule = json!({"mode": "shadow", "limits": hourly(10), "count": {"status": 401}});
    let mut sim = Sim::new(0, &policy(json!({}), rule), 3, 2);
    sim.repeat(&from("a"), 50, SECOND);
    sim.repeat(&from("a").answered(401), 30, SECOND);
    sim.run(SECOND);
    let count =
        |counter| sim.proxies.iter().map(|proxy| proxy.rule_counter(0, counter)).sum::<u64>();
    assert_eq!([count(RuleMetric::Allowed), count(RuleMetric::WouldReject)], [60, 20]);
    assert_eq!([sim.count(Admitted), sim.longest_wait()], [80, 0]);
}

#[test]
fn waiting_for_retry_after_is_enough_on_any_proxy() {
    for algorithm in ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"] {
        let limit = json!({"algorithm": algorithm, "limit": 3, "window": "7s"});
        let mut sim = Sim::new(0, &policy(json!({}), json!({"limits": limit})), 3, 2);
        sim.skew_clocks();
        for round in 0..20 {
            let rejected =
                (round..).map(|it| sim.ask(it % 3, from("a"))).find(|it| it.outcome == Limited);
            sim.run(rejected.unwrap().retry_after.unwrap() * SECOND);
            assert_eq!(sim.ask(round % 2, from("a")).outcome, Admitted, "{algorithm}");
            sim.run(round as u64 * 37 * MS);
        }
    }
}
