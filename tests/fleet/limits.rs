//! How much a fleet admits: never too much, and seldom too little.

use crate::sim::Millis;
use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::*;
use crate::sim::{LONGEST_WAIT, MS, SECOND, Sim, from, policy};

const COUNTING: [&str; 4] = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];

#[derive(Clone, Copy, Debug)]
struct Limit {
    algorithm: &'static str,
    limit: u64,
    window: Millis,
}

impl Limit {
    /// So long that no run sees it refill.
    fn yearly(algorithm: &'static str, limit: u64) -> Self {
        Self { algorithm, limit, window: 365 * 86_400_000 }
    }

    fn policy(self, redis: Value) -> Value {
        let Self { algorithm, limit, window } = self;
        let mut limit = json!({"algorithm": algorithm, "limit": limit});
        limit["window"] = format!("{window}ms").into();
        if algorithm == "leaky_bucket" {
            limit["max_delay"] = "50ms".into();
        }
        policy(redis, json!({"limits": limit}))
    }

    /// The most that may be admitted from one millisecond to another, with `excess` allowed.
    fn most(self, first: Millis, last: Millis, excess: u64) -> u64 {
        let Self { algorithm, limit, window } = self;
        match algorithm {
            "token_bucket" => limit + excess + limit * (last - first) / window,
            "leaky_bucket" => 1 + excess + limit * (last - first) / window,
            "sliding_log" => (limit + excess) * ((last - first) / (window + 1) + 1),
            _ => (limit + excess) * (last / window - first / window + 1),
        }
    }

    /// Checks every interval, counting the requests that both arrived and were admitted within it.
    #[track_caller]
    fn assert_held(self, sim: &Sim, excess: u64) {
        let mut spans: Vec<_> =
            sim.with(Admitted).map(|it| (it.decided / MS, it.arrived / MS)).collect();
        spans.sort();
        let mut starts: Vec<_> = spans.iter().map(|&(_, arrived)| arrived).collect();
        starts.sort();
        starts.dedup();
        for first in starts {
            let later = &spans[spans.partition_point(|&(decided, _)| decided < first)..];
            for (count, &(last, _)) in (1..).zip(later.iter().filter(|span| span.1 >= first)) {
                let most = self.most(first, last, excess);
                assert!(count <= most, "{self:?}: {count} > {most} from {first} to {last}");
            }
        }
        if self.algorithm == "sliding_counter" {
            self.assert_weighted_count_held(&spans, excess);
        }
    }

    fn assert_weighted_count_held(self, spans: &[(Millis, Millis)], excess: u64) {
        let window = self.window;
        let (mut index, mut previous, mut current) = (0, 0, 0);
        for &(decided, _) in spans.iter().filter(|span| span.0 / window == span.1 / window) {
            if decided / window != index {
                previous = if decided / window == index + 1 { current } else { 0 };
                (index, current) = (decided / window, 0);
            }
            current += 1;
            let weighted = previous * (window - decided % window) / window + current;
            assert!(weighted <= self.limit + excess, "{self:?}: {weighted} at {decided}");
        }
    }
}

#[test]
fn a_small_limit_is_met_exactly_by_a_hundred_proxies() {
    for (seed, algorithm) in (0..).zip(COUNTING) {
        for limit in [1, 20] {
            let mut sim =
                Sim::new(seed, &Limit::yearly(algorithm, limit).policy(json!({})), 100, 2);
            sim.skew_clocks();
            sim.repeat(&from("a"), 100_000, 3 * MS);
            sim.finish();
            assert_eq!([sim.count(Admitted), sim.count(Limited)], [limit, 300 - limit]);
        }
    }
}

#[test]
fn a_large_limit_is_nearly_met_and_never_passed() {
    for (seed, algorithm) in (0..).zip(COUNTING) {
        for proxies in [3, 100] {
            let limit = Limit::yearly(algorithm, 1_500);
            let mut sim = Sim::new(seed, &limit.policy(json!({})), proxies, 2);
            sim.repeat(&from("a"), 4_000, SECOND / 2);
            sim.finish();
            let admitted = sim.count(Admitted);
            assert!((1_470..=1_500).contains(&admitted), "{limit:?}, {proxies}: {admitted}");
        }
    }
}

#[test]
fn lasting_demand_gets_what_one_proxy_would_give() {
    for (seed, algorithm) in (0..).zip(COUNTING.into_iter().chain(["leaky_bucket"])) {
        let limit = Limit { algorithm, limit: 500, window: 1_000 };
        let [alone, fleet] = [(Value::Null, 1), (json!({}), 5)].map(|(redis, proxies)| {
            let mut sim = Sim::new(seed, &limit.policy(redis), proxies, 2);
            sim.repeat(&from("a"), 900, 2_900 * MS);
            sim.finish();
            limit.assert_held(&sim, 0);
            sim.count(Admitted)
        });
        assert!(fleet * 100 >= alone * 98, "{limit:?}: {fleet} of {alone}");
    }
}

#[test]
fn the_limit_holds_through_kills_losses_and_stepping_clocks() {
    let fleets = [4, 100].into_iter().flat_map(|proxies| {
        COUNTING.into_iter().chain(["leaky_bucket"]).map(move |algorithm| (proxies, algorithm))
    });
    for (seed, (proxies, algorithm)) in (0..).zip(fleets) {
        let limit = Limit { algorithm, limit: 400, window: 1_000 };
        let mut sim = Sim::new(seed, &limit.policy(json!({"on_error": "reject"})), proxies, 2);
        (sim.link.loss, sim.link.latency) = (0.02, 100..=8 * MS);
        for victim in 0..3 {
            sim.skew_clocks();
            sim.repeat(&from("a"), 1_100, 700 * MS);
            sim.kill_proxy(victim);
        }
        sim.finish();
        limit.assert_held(&sim, 0);
        assert!(sim.count(Admitted) > 400 && sim.count(Limited) > 0, "{limit:?}");
        assert!(sim.total(Metric::RedisErrors) > 0, "{limit:?}: no call was lost");
        assert!(algorithm == "leaky_bucket" || sim.longest_wait() <= LONGEST_WAIT, "{limit:?}");
    }
}

#[test]
fn a_bucket_does_not_forget_permits_that_a_killed_proxy_spent() {
    let limit = Limit { algorithm: "token_bucket", limit: 100_000, window: 10_000_000 };
    let mut rule = limit.policy(json!({}));
    rule["rules"][0]["cost"] = json!({"from": "header:x-cost", "default": 1});
    let mut sim = Sim::new(0, &rule, 2, 1);
    // Two requests at once earn a lease, which is spent just before it ends.
    sim.send_to(0, from("a"));
    sim.ask(0, from("a"));
    let leased = sim.stored_count() - 2;
    sim.run(990 * MS);
    let spent = sim.ask(0, from("a").costing(leased));
    assert_eq!((spent.outcome, spent.wait()), (Admitted, 0));
    sim.kill_proxy(0);

    let expires = sim.stored_keys()[0].expires * MS;
    assert!(expires >= spent.decided + leased * SECOND / 10, "the key goes before the refill ends");
}

#[test]
fn a_client_within_ninety_percent_is_never_rejected_however_it_is_spread() {
    type Spread = fn(usize) -> usize;
    let spreads: [Spread; 3] = [|sent| sent % 100, |sent| sent / 7 % 100, |sent| sent / 150 % 4];
    for (seed, algorithm) in (0..).zip(COUNTING) {
        // The client is whatever one proxy lets through at 90%, from more than enough demand. It
        // pauses around the ends of windows, where the link's delay could move a request across.
        let limit = Limit { algorithm, limit: 800, window: 2_000 };
        let mut alone = Sim::new(seed, &Limit { limit: 720, ..limit }.policy(Value::Null), 1, 1);
        for _ in 0..2 {
            alone.run(20 * MS);
            alone.repeat(&from("a"), 10_000, 60 * MS);
            alone.repeat(&from("a"), 500, 1_900 * MS);
            alone.run(20 * MS);
        }
        for spread in spreads {
            let mut sim = Sim::new(seed, &limit.policy(json!({})), 100, 1);
            for (sent, exchange) in alone.with(Admitted).enumerate() {
                sim.run_until(exchange.arrived);
                sim.send_to(spread(sent), from("a"));
            }
            sim.finish();
            assert_eq!(sim.count(Admitted), alone.count(Admitted), "{limit:?}");
        }
    }
}

#[test]
fn unspent_leases_stay_within_one_percent_and_come_back() {
    for (seed, algorithm) in (0..).zip(["fixed_window", "sliding_counter", "token_bucket"]) {
        let mut sim = Sim::new(seed, &Limit::yearly(algorithm, 20_000).policy(json!({})), 20, 2);
        let mut most_unspent = 0;
        for _ in 0..30 {
            sim.repeat(&from("a"), 4_000, 10 * MS);
            sim.finish();
            // Long enough for the leases that have been replaced to be returned.
            sim.run(20 * MS);
            most_unspent = most_unspent.max(sim.stored_count() - sim.count(Admitted));
        }
        assert!((100..=200).contains(&most_unspent), "{algorithm}: {most_unspent}");
        sim.run(2 * SECOND);
        let stored = sim.stored_count();
        assert!(stored.abs_diff(1_200) <= u64::from(algorithm == "token_bucket"), "{stored}");
    }
}

#[test]
fn overdraft_exceeds_the_limit_by_no_more_than_its_size_for_each_proxy() {
    for (seed, algorithm) in (0..).zip(COUNTING) {
        for (proxies, overdraft, limit) in [(3, 5, 100), (3, 2, 400), (100, 1, 100)] {
            let limit = Limit { algorithm, limit, window: 1_000 };
            let redis = json!({"overdraft": overdraft});
            let mut sim = Sim::new(seed, &limit.policy(redis), proxies, 4);
            sim.link.latency = MS..=5 * MS;
            sim.run(700 * MS);
            sim.repeat(&from("a"), 5_000, 100 * MS);
            sim.repeat(&from("a"), 700, 1_300 * MS);
            sim.finish();
            limit.assert_held(&sim, overdraft * proxies as u64);
            assert!(sim.with(Admitted).any(|it| it.wait() == 0), "{limit:?}: nothing overdrawn");
        }
    }
}

#[test]
fn every_overdrawn_request_reaches_redis_once() {
    let redis = json!({"overdraft": 5});
    let mut sim = Sim::new(0, &Limit::yearly("fixed_window", 100).policy(redis), 3, 2);
    sim.pace(2_000, SECOND / 2, |sim, sent| sim.send(from(sent % 50)));
    sim.run(SECOND);
    assert_eq!([sim.count(Admitted), sim.stored_count(), sim.longest_wait()], [1_000, 1_000, 0]);
}
