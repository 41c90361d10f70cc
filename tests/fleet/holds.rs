//! Requests that the gate holds back, with Redis and without, and the bounds on them.

use serde_json::{Value, json};
use tidegate::host::RuleMetric;

use crate::sim::Outcome::*;
use crate::sim::{MS, SECOND, Sim, from, policy};

fn leaky(limit: u64, window: &str, max_delay: &str) -> Value {
    let algorithm = "leaky_bucket";
    json!({"algorithm": algorithm, "limit": limit, "window": window, "max_delay": max_delay})
}

#[test]
fn a_burst_leaves_evenly_whatever_the_wall_clocks_do() {
    for (redis, proxies) in [(Value::Null, 1), (json!({}), 10)] {
        let rule = json!({"limits": leaky(10, "1s", "1950ms")});
        let mut sim = Sim::new(0, &policy(redis, rule), proxies, 4);
        (0..30).for_each(|_| _ = sim.send(from("a")));
        sim.run(SECOND / 2);
        sim.skew_clocks();
        sim.finish();
        let mut times: Vec<_> = sim.with(Admitted).map(|it| it.decided).collect();
        times.sort();
        assert_eq!([times.len() as u64, sim.count(Limited)], [20, 10]);
        assert!(times.windows(2).all(|pair| (pair[1] - pair[0]).abs_diff(100 * MS) <= 8 * MS));
    }
}

#[test]
fn a_worker_holds_a_thousand_of_one_client_and_the_rest_use_up_nothing() {
    for redis in [Value::Null, json!({})] {
        let limits = json!([leaky(1, "1s", "1h"), {"limit": 2_000, "window": "1h"}]);
        let mut sim = Sim::new(0, &policy(redis.clone(), json!({"limits": limits})), 1, 1);
        sim.repeat(&from("a").leaving_after(SECOND / 2), 10_000, 110 * MS);
        sim.run(100 * MS);
        assert_eq!([Admitted, Undecided, Limited].map(|it| sim.count(it)), [1, 1_000, 99]);
        assert!(sim.with(Limited).all(|it| it.retry_after.is_some()));
        assert_eq!(sim.ask(0, from("b")).outcome, Admitted);
        if !redis.is_null() {
            // Two counters hold each request, less the part of a token that has come back.
            assert!((2_002..=2_004).contains(&sim.stored_count()), "{}", sim.stored_count());
        }

        // The clients that have left make room.
        sim.run(SECOND);
        let next = sim.send(from("a"));
        sim.run(SECOND);
        assert_eq!(sim.exchanges[next].outcome, Undecided);
    }
}

#[test]
fn a_worker_holds_ten_thousand_in_all() {
    let jitter = json!({"fraction": 1, "max_delay": "1s"});
    let rule = json!({"limits": {"limit": 1_000, "window": "1h"}, "jitter": jitter});
    let mut sim = Sim::new(0, &policy(Value::Null, rule), 1, 1);
    (0..10_050).for_each(|sent| _ = sim.send(from(sent % 20)));
    assert_eq!([sim.count(Undecided), sim.count(Limited)], [10_000, 50]);
    assert!(sim.with(Limited).all(|it| it.retry_after == Some(1)));
    sim.finish();
    assert_eq!(sim.proxies[0].rule_counter(0, RuleMetric::Delayed), 10_000);
    assert!(sim.longest_wait() <= SECOND + 10 * MS);
    assert_eq!(sim.ask(0, from(0)).remaining, Some(499));
}

#[test]
fn jitter_comes_before_the_decision_and_a_client_that_leaves_is_not_counted() {
    let jitter = json!({"fraction": 0.5, "max_delay": "1s"});
    let rule = json!({"limits": {"limit": 300, "window": "1h"}, "jitter": jitter});
    let mut sim = Sim::new(0, &policy(json!({}), rule), 3, 2);
    sim.repeat(&from("a"), 1_000, 400 * MS);
    sim.finish();
    let held = sim.exchanges.iter().filter(|it| it.wait() > 20 * MS).count();
    assert!((160..240).contains(&held), "{held}");
    assert_eq!(sim.count(Admitted), 300);

    sim.repeat(&from("b").leaving_after(1), 1_000, 200 * MS);
    sim.run(2 * SECOND);
    assert!((370..430).contains(&sim.stored_count()), "{}", sim.stored_count());
}
