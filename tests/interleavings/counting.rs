//! Requests racing with requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::host::Switching::Always;
use crate::race::{Proxy, explore, is_admitted};

/// Every algorithm, set to admit `most` requests at one instant.
fn each_algorithm(most: u64) -> impl Iterator<Item = Value> {
    let windowed = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"]
        .map(|algorithm| json!({"algorithm": algorithm, "limit": most, "window": "1m"}));
    let queue = format!("{}ms", (most - 1) * 1_000 + 1);
    windowed.into_iter().chain([
        json!({"algorithm": "leaky_bucket", "limit": 1, "window": "1s", "max_delay": queue}),
        json!({"algorithm": "concurrency", "limit": most}),
    ])
}

fn by_user(limits: Value) -> Value {
    json!({"name": "each", "key": "query:user", "limits": limits})
}

fn total(results: Vec<u64>) -> u64 {
    results.into_iter().sum()
}

#[test]
fn only_one_worker_makes_the_first_write_of_a_page() {
    explore(200, || {
        let proxy = Proxy::new(&json!({"rules": [by_user(json!({"limit": 1, "window": "1m"}))]}));
        let mut first = proxy.worker();
        first.send("/?user=settles-the-seed", 1);
        drop(first);
        assert_eq!(total(proxy.race(3, Always, |_, worker| worker.send("/?user=ann", 1))), 1);
    });
}

#[test]
fn workers_agree_on_the_seed() {
    explore(200, || {
        let proxy = Proxy::new(&json!({"rules": [by_user(json!({"limit": 1, "window": "1m"}))]}));
        proxy.race(3, Always, |number, worker| worker.send(&format!("/?user={number}"), 1));
        let mut later = proxy.worker();
        assert!((0..3).all(|number| later.send(&format!("/?user={number}"), 1) == 0));
    });
}

#[test]
fn exactly_the_limit_passes_on_a_new_key() {
    for limit in each_algorithm(5) {
        explore(100, move || {
            let proxy = Proxy::new(&json!({"rules": [by_user(limit.clone())]}));
            let passed = proxy.race(4, Always, |_, worker| worker.send("/?user=ann", 2));
            assert_eq!(total(passed), 5, "{limit}");
        });
    }
}

#[test]
fn a_request_is_counted_by_all_of_its_rules_or_by_none() {
    for (each, all) in each_algorithm(2).zip(each_algorithm(3)) {
        explore(100, move || {
            let on_paths = |mut rule: Value, paths: [&str; 2]| {
                rule["match"] = json!({"path": paths});
                rule
            };
            let proxy = Proxy::new(&json!({"rules": [
                on_paths(by_user(each.clone()), ["/both", "/each"]),
                on_paths(json!({"name": "all", "key": [], "limits": all}), ["/both", "/all"]),
            ]}));
            let passed = proxy.race(4, Always, |number, worker| {
                worker.send(&format!("/both?user={}", number % 2), 2)
            });

            // What is left on each counter shows what the race really took from it.
            let mut later = proxy.worker();
            for user in 0..2 {
                let left = later.send(&format!("/each?user={user}"), 3);
                assert_eq!(passed[user] + passed[user + 2] + left, 2, "{each}");
            }
            assert_eq!(total(passed) + later.send("/all", 4), 3, "{all}");
        });
    }
}

#[test]
fn give_backs_free_their_own_share_and_no_more() {
    for limit in each_algorithm(3).take(4) {
        explore(100, move || {
            let mut rule = by_user(limit.clone());
            rule["count"] = json!({"status": 401});
            let proxy = Proxy::new(&json!({"rules": [rule]}));
            let failures = proxy.race(4, Always, |_, worker| {
                let success = worker.decide("/?user=ann");
                worker.respond(success, 200);
                let failure = worker.decide("/?user=ann");
                let reached_upstream = is_admitted(&failure);
                worker.respond(failure, 401);
                reached_upstream.into()
            });
            assert_eq!(total(failures) + proxy.worker().send("/?user=ann", 4), 3, "{limit}");
        });
    }
}

#[test]
fn slots_are_never_oversold_and_all_come_back() {
    explore(300, || {
        let limit = json!({"algorithm": "concurrency", "limit": 2});
        let proxy = Proxy::new(&json!({"rules": [by_user(limit)]}));
        let in_flight = Arc::new(AtomicU64::new(0));
        proxy.race(4, Always, move |_, worker| {
            for _ in 0..2 {
                let decision = worker.decide("/?user=ann");
                if is_admitted(&decision) {
                    assert!(in_flight.fetch_add(1, Relaxed) < 2);
                    shuttle::thread::yield_now();
                    in_flight.fetch_sub(1, Relaxed);
                }
                worker.respond(decision, 200);
            }
            0
        });
        assert_eq!(proxy.host.page_bytes(), 0);
    });
}

#[test]
fn no_strike_is_lost_or_counted_twice() {
    for (after, wait) in [(4, 3_600), (5, 60)] {
        explore(150, move || {
            let mut rule = by_user(json!({"limit": 2, "window": "1m"}));
            rule["ban"] = json!({"after": after, "within": "1m", "for": "1h"});
            let mut proxy = Proxy::new(&json!({"rules": [rule.clone()]}));
            assert_eq!(total(proxy.race(3, Always, |_, worker| worker.send("/?user=ann", 2))), 2);

            // So that asking is not itself the last strike.
            rule["ban"]["after"] = json!(100);
            proxy.policy = json!({"rules": [rule]}).to_string();
            assert_eq!(proxy.worker().decide("/?user=ann").enforced.retry_after(), Some(wait));
        });
    }
}

#[test]
fn a_worker_whose_clock_is_in_the_last_window_does_not_reopen_it() {
    explore(200, || {
        let proxy = Proxy::new(&json!({"rules": [by_user(json!({"limit": 2, "window": "1m"}))]}));
        let passed = proxy.race(4, Always, |number, worker| {
            worker.now -= number % 2;
            worker.send("/?user=ann", 2)
        });
        // A late request counts in whichever window it finds.
        assert!(passed[0] + passed[2] <= 2 && passed.iter().sum::<u64>() <= 4, "{passed:?}");
        assert_eq!(proxy.worker().send("/?user=ann", 1), 0);
    });
}
