//! When Redis, the link or a worker fails, and when a policy is replaced at the worst moment.

use serde_json::{Value, json};
use tidegate::host::Metric;

use crate::sim::Outcome::*;
use crate::sim::{LONGEST_WAIT, MS, SECOND, Sim, from, logs, policy};

fn hourly(limit: u64, on_error: &str) -> Value {
    policy(json!({"on_error": on_error}), json!({"limits": {"limit": limit, "window": "1h"}}))
}

/// What the log must say of each, and how to start or end it.
type Outage = (&'static str, fn(&mut Sim, bool));

const OUTAGES: [Outage; 5] = [
    ("the connection failed", |sim, on| sim.link.refuses_connections = on),
    ("no answer within", |sim, on| sim.link.loss = if on { 1.0 } else { 0.0 }),
    ("no answer within", |sim, on| {
        if on {
            sim.link.redis_busy_until = sim.now() + 3 * SECOND;
        }
    }),
    ("out of memory", |sim, on| {
        sim.link.server.redis.run(&format!("CONFIG SET maxmemory {}", u8::from(on)))
    }),
    ("answered with an error", |sim, on| {
        sim.link.server.redis.run(&format!("CONFIG SET min-replicas-to-write {}", u8::from(on)))
    }),
];

#[test]
fn on_error_holds_through_an_outage_and_the_proxy_recovers_unaided() {
    for (seed, (cause, set_outage)) in (0..).zip(OUTAGES) {
        for (on_error, admitted) in [("local", 4), ("allow", 300), ("reject", 0)] {
            let mut sim = Sim::new(seed, &hourly(10, on_error), 2, 4);
            sim.skew_clocks();
            for proxy in [1, 1, 1, 1, 1, 0] {
                sim.ask(proxy, from("a"));
            }
            sim.exchanges.clear();

            set_outage(&mut sim, true);
            sim.pace(100, 3 * SECOND, |sim, _| sim.send_to(0, from("a")));
            // For a second, a silent Redis may be only overloaded, and then `allow` does not apply.
            let in_doubt = if on_error == "allow" && cause == "no answer within" { 115 } else { 0 };
            let range = admitted - in_doubt..=admitted;
            assert!(
                range.contains(&sim.count(Admitted)),
                "{cause}, {on_error}: {}",
                sim.count(Admitted)
            );
            assert_eq!(sim.count(Unavailable), if on_error == "reject" { 300 } else { 0 });
            assert!(sim.longest_wait() <= LONGEST_WAIT);
            assert!(sim.exchanges.iter().filter(|it| it.wait() > MS).count() <= 11);
            assert!(sim.proxies[0].in_fallback());

            set_outage(&mut sim, false);
            sim.run(1_200 * MS);
            assert!(!sim.proxies[0].in_fallback(), "{cause}");
            let outcomes: Vec<_> = (0..11).map(|it| sim.ask(it % 2, from("b")).outcome).collect();
            assert_eq!(outcomes, [[Admitted; 10].as_slice(), &[Limited]].concat());
            let logged = ["Redis cannot be used", cause, "Redis is back"].map(logs::count);
            assert_eq!(logged, [1, 1, 1], "{cause}");
        }
    }
}

#[test]
fn the_gauge_follows_an_outage_through_policy_pushes() {
    let other_database = |mut policy: Value| {
        policy["redis"]["database"] = 1.into();
        policy
    };
    let without_redis = policy(Value::Null, json!({"limits": {"limit": 10, "window": "1h"}}));
    for pushed in [hourly(20, "local"), other_database(hourly(10, "local")), without_redis] {
        let mut sim = Sim::new(0, &hourly(10, "local"), 1, 2);
        sim.link.refuses_connections = true;
        sim.ask(0, from("a"));
        assert!(sim.proxies[0].in_fallback());
        sim.push_policy(&pushed);
        sim.link.refuses_connections = false;
        sim.run(3 * SECOND);
        assert!(!sim.proxies[0].in_fallback(), "{pushed}");
    }
}

#[test]
fn a_proxy_that_starts_without_redis_joins_in_whatever_its_clock_says() {
    for skew in [-7_200_000, 7_200_000] {
        let mut sim = Sim::new(0, &hourly(3, "local"), 1, 2);
        sim.proxies[0].skew.set(skew);
        sim.link.refuses_connections = true;
        assert_eq!([(); 2].map(|()| sim.ask(0, from("a")).outcome), [Admitted; 2], "{skew}");
        sim.link.refuses_connections = false;
        sim.run(5 * SECOND);
        assert_eq!([(); 2].map(|()| sim.ask(0, from("a")).outcome), [Admitted, Limited], "{skew}");
    }
}

#[test]
fn a_request_that_gets_503_uses_up_nothing_even_if_its_call_ran() {
    let mut sim = Sim::new(0, &hourly(10, "reject"), 1, 2);
    sim.link.tamper_with_replies = Some(Box::new(Vec::clear));
    assert_eq!(sim.ask(0, from("a")).outcome, Unavailable);
    sim.link.tamper_with_replies = None;
    sim.run(10 * SECOND);
    assert_eq!(sim.ask(0, from("a")).remaining, Some(9));
}

#[test]
fn a_steady_client_is_not_rejected_because_redis_goes_away() {
    for algorithm in ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"] {
        let limit = json!({"algorithm": algorithm, "limit": 100, "window": "10s"});
        let mut sim = Sim::new(0, &policy(json!({}), json!({"limits": limit})), 1, 2);
        sim.repeat(&from("a"), 8, 15 * SECOND);
        sim.link.refuses_connections = true;
        sim.repeat(&from("a"), 8, 15 * SECOND);
        assert_eq!(sim.count(Limited), 0, "{algorithm}");
    }
}

#[test]
fn nothing_is_freed_when_the_clock_of_redis_steps_back() {
    for algorithm in ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"] {
        let limit = json!({"algorithm": algorithm, "limit": 3, "window": "10s"});
        let mut sim = Sim::new(0, &policy(json!({}), json!({"limits": limit})), 2, 2);
        sim.repeat(&from("a"), 100, 50 * MS);
        sim.link.redis_skew = -25_000;
        sim.repeat(&from("a"), 10, 25 * SECOND);
        assert_eq!(sim.count(Admitted), 3, "{algorithm}");
        sim.run(20 * SECOND);
        assert_eq!(sim.ask(0, from("a")).remaining, Some(2), "{algorithm}");
    }
}

#[test]
fn a_slow_link_keeps_nobody_past_the_timeout() {
    for (seed, latency) in (0..).zip([20 * MS, 37 * MS, 60 * MS]) {
        let mut sim = Sim::new(seed, &hourly(10, "reject"), 2, 4);
        sim.link.latency = latency / 2..=latency;
        sim.pace(500, 2 * SECOND, |sim, sent| sim.send(from(sent)));
        sim.finish();
        assert!(sim.longest_wait() <= LONGEST_WAIT, "{} µs", sim.longest_wait());
        assert!(latency > 20 * MS || sim.count(Admitted) == 1_000, "{}", sim.count(Admitted));
    }
}

#[test]
fn a_policy_push_in_mid_call_lets_nobody_past_the_limit() {
    let policy = hourly(1, "allow");
    let mut sim = Sim::new(0, &policy, 1, 4);
    sim.link.latency = 3 * MS..=3 * MS;
    for round in 0..100 {
        // Clients that give up let an old worker go while it carries the others' requests.
        sim.pace(2_000, 15 * MS, |sim, sent| {
            let request = from(sent / 10);
            sim.send(if round % 2 == 0 && sent % 4 > 0 {
                request.leaving_after(MS)
            } else {
                request
            })
        });
        sim.push_policy(&policy);
    }
    sim.finish();
    let admitted: Vec<_> = sim.with(Admitted).map(|it| &it.request.client).collect();
    assert!(admitted.len() > 150 && admitted.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(sim.total(Metric::RedisErrors), 0);
    assert!(sim.longest_wait() <= LONGEST_WAIT);
}

#[test]
fn policy_pushes_under_load_go_unnoticed() {
    let slots = json!({"limits": {"algorithm": "concurrency", "limit": 1_000}});
    // Old workers have leases to return under the first, and slots to free under the second.
    for policy in [hourly(100_000, "reject"), policy(json!({}), slots)] {
        let mut sim = Sim::new(0, &policy, 1, 4);
        sim.link.latency = MS..=4 * MS;
        for _ in 0..100 {
            // One busy client among many that are seen once.
            sim.pace(1_000, 23 * MS, |sim, sent| {
                let lasts = sim.agenda.rng().u64(..50 * MS);
                sim.send(from(sent % 2 * sent).lasting(lasts))
            });
            sim.push_policy(&policy);
        }
        sim.finish();
        assert_eq!([sim.count(Admitted), sim.count(Unavailable)], [2_300, 0], "{policy}");
    }
}

#[test]
fn the_other_workers_go_on_when_one_dies_in_mid_call() {
    let mut sim = Sim::new(0, &hourly(1, "allow"), 1, 3);
    sim.send_to_worker(0, from("a"));
    while sim.link.calls.is_empty() {
        sim.step(u64::MAX);
    }
    sim.kill_worker(0);
    sim.repeat(&from("b"), 100, 2 * SECOND);
    sim.finish();
    assert_eq!([sim.count(Admitted), sim.total(Metric::RedisErrors)], [1, 0]);
    assert!(sim.longest_wait() <= LONGEST_WAIT);
    assert_eq!(sim.exchanges.last().unwrap().outcome, Limited);
}

/// Replaces numbers in the script's answers with extremes, or damages the bytes around them.
fn garble(reply: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    const EXTREMES: [u64; 8] =
        [0, 1, 3, 1 << 32, (1 << 42) - 2, (1 << 42) - 1, 4_000_000_000_000_001, u64::MAX];
    let Ok(parsed) = tidegate::fleet::batching::resp::parse(reply, false) else { return };
    let mut perhaps =
        |number| if rng.u8(..6) == 0 { rng.choice(EXTREMES).unwrap() } else { number };
    let mut out =
        format!("*{}\r\n:{}\r\n", parsed.answers.len() + 1, perhaps(parsed.now.0.0)).into_bytes();
    for mut answer in parsed.answers {
        let (length, mut packed) = (rmp::decode::read_array_len(&mut answer).unwrap(), Vec::new());
        rmp::encode::write_array_len(&mut packed, length).unwrap();
        for _ in 0..length {
            let number = rmp::decode::read_int(&mut answer).unwrap();
            rmp::encode::write_uint(&mut packed, perhaps(number)).unwrap();
        }
        tidegate::fleet::batching::resp::push_bulk(&mut out, &packed);
    }
    let place = rng.usize(..out.len());
    match rng.u8(..100) {
        0 => out.truncate(place),
        1 => out[place] = rng.u8(..),
        _ => {}
    }
    *reply = out;
}

#[test]
fn nothing_that_redis_sends_panics_a_worker_or_strands_a_request() {
    let ban = json!({"after": 3, "within": "1s", "for": "1s"});
    let cost = json!({"from": "response_header:x-used", "default": 2});
    let algorithms = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];
    for (seed, algorithm) in (0..).zip(algorithms) {
        let limit = |limit| json!({"algorithm": algorithm, "limit": limit, "window": "10s"});
        let rules = json!([
            {"match": {"path": "/0"}, "limits": limit(100_000)},
            {"match": {"path": "/1"}, "limits": limit(5), "cost": cost},
            {"match": {"path": "/2"}, "limits": limit(5), "ban": ban, "count": {"status": 401}},
            {"match": {"path": "/3"}, "limits": {"algorithm": "concurrency", "limit": 2}},
        ]);
        let mut sim = Sim::new(seed, &policy(json!({"overdraft": seed % 2}), rules), 2, 2);
        let mut rng = fastrand::Rng::with_seed(seed);
        sim.link.tamper_with_replies = Some(Box::new(move |reply| garble(reply, &mut rng)));
        sim.pace(200, 8 * SECOND, |sim, sent| {
            let request = from(sent % 3).to(["/0", "/1", "/2", "/3"][sent % 4]);
            sim.send(request.using(sent as u64 % 5).lasting(10 * MS))
        });
        sim.finish();
        assert!(sim.longest_wait() <= LONGEST_WAIT, "{algorithm}");
        assert!(sim.link.calls.len() > 300, "{algorithm}: few replies were tried");
    }
}
