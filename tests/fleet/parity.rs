//! The script against the Rust: a fleet of one must answer as a proxy without Redis does.

use serde_json::{Value, json};
use tidegate::algorithm::MAX_AMOUNT;

use crate::sim::{Exchange, MS, Millis, Outcome, Request, START, Sim, first_seed, from, policy};

const DAY: Millis = tidegate::time::DAY.0;

/// Sends each request at its time after the start, to a proxy without Redis and to a fleet of one.
fn run_both(rules: &Value, requests: &[(Millis, Request)]) -> [Vec<Exchange>; 2] {
    [Value::Null, json!({"max_calls": 100_000})].map(|redis| {
        let mut sim = Sim::new(1, &policy(redis, rules.clone()), 1, 1).without_delays();
        for (time, request) in requests {
            // Responses that are due in this millisecond go first, and may share the request's call.
            sim.idle_until(START + time * MS - 1);
            sim.step(START + time * MS);
            sim.agenda.move_to(START + time * MS);
            sim.send(request.clone());
        }
        sim.finish();
        sim.exchanges
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    /// With this much remaining.
    Pass(u64),
    /// For this many milliseconds.
    Held(Millis),
    /// With this `Retry-After`.
    Wait(u64),
    Banned(u64),
    Never,
}
use Seen::*;

fn seen(exchange: &Exchange) -> Seen {
    match (exchange.outcome, exchange.retry_after) {
        (Outcome::Admitted, _) if exchange.wait() >= MS => Held(exchange.wait() / MS),
        (Outcome::Admitted, _) => Pass(exchange.remaining.unwrap()),
        (Outcome::Limited, Some(seconds)) => Wait(seconds),
        (Outcome::Banned, Some(seconds)) => Banned(seconds),
        (Outcome::Limited | Outcome::Banned, None) => Never,
        _ => panic!("{exchange:?}"),
    }
}

type Case = (Value, Vec<(Millis, Request, Seen)>);

fn limit(algorithm: &str, limit: u64, window: &str) -> Value {
    json!({"algorithm": algorithm, "limit": limit, "window": window})
}

#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let a = || from("a");
    let by_request = json!({"from": "header:x-cost", "default": 1});
    let by_response = json!({"from": "response_header:x-used", "default": 1});
    let leaky = |limit| json!({"algorithm": "leaky_bucket", "limit": limit, "window": "1s", "max_delay": "2s"});
    let most = MAX_AMOUNT;
    vec![
        (json!({"limits": limit("fixed_window", 2, "1m")}), vec![
            (1_000, a(), Pass(1)), (2_000, a(), Pass(0)), (20_000, a(), Wait(40)),
            (20_001, from("b"), Pass(1)), (59_999, a(), Wait(1)), (60_000, a(), Pass(1)),
        ]),
        (json!({"limits": {"limit": 1, "window": "1m", "align": "first_request"}}), vec![
            (30_000, a(), Pass(0)), (60_000, a(), Wait(30)), (89_999, a(), Wait(1)),
            (90_000, a(), Pass(0)),
        ]),
        // 31 January at noon, then a February of 29 days.
        (json!({"limits": limit("fixed_window", 1, "month")}), vec![
            (1, a(), Pass(0)), (2, a(), Wait(43_200)), (DAY / 2, a(), Pass(0)),
            (DAY / 2 + 15 * DAY, a(), Wait(14 * 86_400)), (DAY / 2 + 29 * DAY - 1, a(), Wait(1)),
            (DAY / 2 + 29 * DAY, a(), Pass(0)), (DAY / 2 + 30 * DAY, a(), Wait(30 * 86_400)),
        ]),
        (json!({"limits": limit("sliding_log", 2, "10s")}), vec![
            (1_000, a(), Pass(1)), (5_000, a(), Pass(0)), (6_000, a(), Wait(6)),
            (11_000, a(), Wait(1)), (11_001, a(), Pass(0)), (11_002, a(), Wait(4)),
        ]),
        (json!({"limits": limit("sliding_counter", 4, "10s"), "cost": by_request}), vec![
            (1_000, a().costing(4), Pass(0)), (10_000, a(), Wait(1)), (15_000, a(), Pass(1)),
            (15_001, a().costing(3), Wait(3)), (17_501, a().costing(3), Pass(0)),
        ]),
        (json!({"limits": {"algorithm": "token_bucket", "limit": 1, "window": "5s", "burst": 2}}), vec![
            (1_000, a(), Pass(1)), (1_001, a(), Pass(0)), (2_000, a(), Wait(4)),
            (5_999, a(), Wait(1)), (6_000, a(), Pass(0)), (60_000, a(), Pass(1)),
        ]),
        (json!({"limits": leaky(1)}), vec![
            (1_000, a(), Pass(0)), (1_100, a(), Held(900)), (1_200, a(), Held(1_800)),
            (1_300, a(), Wait(1)), (2_000, a(), Held(2_000)),
        ]),
        (json!({"limits": leaky(1), "overrides": {"match": {"path": "/pro"}, "limits": leaky(10)}}), vec![
            (1_000, a().to("/pro"), Pass(0)), (1_010, a(), Held(990)),
        ]),
        (json!({"limits": {"algorithm": "concurrency", "limit": 1}}), vec![
            (1_000, a().lasting(50_000 * MS), Pass(0)), (2_000, a(), Wait(1)),
            (50_000, a(), Wait(1)), (51_001, a(), Pass(0)),
        ]),
        (json!({"limits": {"limit": 0}}), vec![(1, a(), Never), (2, a(), Never)]),
        (json!({"limits": [limit("fixed_window", 1, "1s"), limit("fixed_window", 2, "1h")]}), vec![
            (1, a(), Pass(0)), (2, a(), Wait(1)), (1_000, a(), Pass(0)), (2_000, a(), Wait(3_598)),
        ]),
        (json!({"limits": limit("fixed_window", 10, "1m"), "cost": by_response}), vec![
            (1_000, a().using(0), Pass(10)), (2_000, a().using(4), Pass(6)),
            (3_000, a().using(20), Pass(0)), (4_000, a(), Wait(56)),
        ]),
        (json!({"limits": limit("token_bucket", 10, "10s"), "cost": by_response}), vec![
            (1_000, a().using(30), Pass(0)), (2_000, a(), Wait(20)), (22_000, a(), Pass(0)),
        ]),
        // The first response and the second request reach Redis in one call.
        (json!({"limits": {"limit": 1, "window": "1m", "align": "first_request"}, "count": {"status": 401}}), vec![
            (1_000, a().lasting(500 * MS), Pass(1)), (1_500, a(), Pass(1)),
            (2_000, a().answered(401), Pass(0)), (3_000, a(), Wait(59)),
        ]),
        (json!({"limits": limit("fixed_window", 1, "1s"), "ban": {"after": 2, "within": "1m", "for": "30s"}}), vec![
            (1, a(), Pass(0)), (2, a(), Wait(1)), (3, a(), Wait(30)), (10_003, a(), Banned(20)),
            (30_002, a(), Banned(1)), (30_003, a(), Pass(0)), (30_004, a(), Wait(1)),
        ]),
        (json!({"limits": limit("fixed_window", most, "1m"), "cost": by_request}), vec![
            (1, a().costing(most - 1), Pass(1)), (2, a().costing(2), Wait(60)), (3, a(), Pass(0)),
        ]),
        (json!({"limits": limit("token_bucket", most, "100d"), "cost": by_request}), vec![
            (DAY, a().costing(most), Pass(0)), (2 * DAY, a().costing(most / 100 + 1), Wait(1)),
            (3 * DAY, a().costing(most / 50 - 1), Pass(1)),
        ]),
        // The refunds overlap, and the refill that came in between was wasted.
        (json!({"limits": limit("token_bucket", 3, "1m"), "count": {"status": 401}}), vec![
            (1_000, a().lasting(100 * MS), Pass(2)), (1_001, a().lasting(25_000 * MS), Pass(0)),
            (22_000, a().answered(401), Pass(2)), (22_001, a().answered(401), Pass(1)),
            (22_002, a().answered(401), Pass(0)), (27_000, a().answered(401), Wait(15)),
        ]),
        // In Tokyo the start is at 21:00, and in Newfoundland at 08:30.
        (json!({"limits": {"limit": 1, "window": "month", "utc_offset": "+09:00"}}), vec![
            (1, a(), Pass(0)), (1_000, a(), Wait(10_799)), (DAY / 8, a(), Pass(0)),
            (DAY / 8 + 1_000, a(), Wait(29 * 86_400 - 1)),
        ]),
        (json!({"limits": {"limit": 1, "window": "1d", "utc_offset": "-03:30"}}), vec![
            (1, a(), Pass(0)), (DAY / 2, a(), Wait(12_600)), (DAY / 2 + 12_600_000, a(), Pass(0)),
        ]),
        // Weeks start on Monday, and the start is a Monday at noon.
        (json!({"limits": limit("fixed_window", 1, "week")}), vec![
            (1, a(), Pass(0)), (DAY / 2, a(), Wait(6 * 86_400)), (DAY / 2 + 6 * DAY, a(), Pass(0)),
        ]),
        (json!({"limits": limit("sliding_log", 5, "1m"), "cost": by_request}), vec![
            (1_000, a().costing(6), Never), (2_000, a().costing(2), Pass(3)),
            (12_000, a().costing(2), Pass(1)), (22_000, a(), Pass(0)),
            (23_000, a().costing(4), Wait(50)),
        ]),
    ]
}

#[test]
fn both_give_the_answers_of_one_table() {
    for (rule, steps) in cases() {
        let (requests, expected): (Vec<_>, Vec<_>) =
            steps.into_iter().map(|(time, request, seen)| ((time, request), seen)).unzip();
        let [local, fleet] = run_both(&rule, &requests);
        assert_eq!(local.iter().map(seen).collect::<Vec<_>>(), expected, "without Redis: {rule}");
        assert_eq!(fleet.iter().map(seen).collect::<Vec<_>>(), expected, "with Redis: {rule}");
    }
}

#[test]
fn both_stop_counting_at_the_same_depth_of_debt() {
    let cost = json!({"from": "response_header:x-used", "default": 1});
    for algorithm in ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"] {
        for (size, window) in [(10, "1m"), (MAX_AMOUNT, "10s"), (MAX_AMOUNT, "366d")] {
            let rule = json!({"limits": limit(algorithm, size, window), "cost": cost});
            // All are admitted before the first reports its cost, and they report in one millisecond.
            let costly =
                |index: u64| (1 + index, from("a").using(MAX_AMOUNT).lasting((100 - index) * MS));
            let later = [200, 5_000, 15_000, 45_000, 70_000].map(|time| (time, from("a")));
            let requests: Vec<_> = (0..8).map(costly).chain(later).collect();
            let [local, fleet] =
                run_both(&rule, &requests).map(|it| Vec::from_iter(it.iter().map(seen)));
            assert!(matches!(local[8], Wait(_)), "{rule}: {local:?}");
            assert_eq!(local, fleet, "{rule}");
        }
    }
}

/// What is added to a rule, besides its limit.
const FEATURES: [&str; 9] =
    ["", "cost", "correction", "count", "ban", "count ban", "cost huge", "override", "cost second"];

/// Compares the two on random traffic, under each feature. `shape` is a limit without its numbers.
fn compare_at_random(shape: Value) {
    let mut admitted = Vec::new();
    for (seed, features) in (first_seed()..).zip(FEATURES) {
        let is_concurrency = shape["algorithm"] == "concurrency";
        let is_leaky = shape["algorithm"] == "leaky_bucket";
        let varies = ["cost", "correction", "override"].iter().any(|it| features.contains(it));
        if is_concurrency && !matches!(features, "" | "ban" | "override") || is_leaky && varies {
            continue;
        }
        let mut rng = fastrand::Rng::with_seed(seed);
        let (rule, unit, gap) = random_rule(&shape, features, &mut rng);
        let mut time = 0;
        let requests = std::iter::repeat_with(|| {
            time += 1 + rng.u64(..gap) * rng.choice([0, 0, 1, 1, 1, 1, 2, 8]).unwrap();
            let request = from(rng.u8(..5) / 4).costing(rng.u64(1..=3 * unit));
            let request = request.using(rng.u64(..=6)).answered(rng.choice([200, 401]).unwrap());
            let request = request.to(rng.choice(["/", "/pro"]).unwrap());
            let lasts = rng.u64(..gap.min(2_000)) * if is_concurrency { 20 } else { rng.u64(..4) };
            // The microsecond puts a response after any request of the same millisecond.
            (time, request.lasting(lasts * MS + 1))
        });
        let requests: Vec<_> = requests.take(150).collect();

        let [local, fleet] = run_both(&rule, &requests);
        for (index, (local, fleet)) in local.iter().zip(&fleet).enumerate() {
            assert_eq!(seen(local), seen(fleet), "seed {seed}, request {index} of {rule}");
        }
        admitted.extend(local.iter().map(|it| it.outcome == Outcome::Admitted));
    }
    let percent = admitted.iter().filter(|it| **it).count() * 100 / admitted.len();
    assert!((10..95).contains(&percent), "{percent}% were admitted, which tests little");
}

/// Returns the rule, the size of its costs, and a gap between requests that keeps it about full.
fn random_rule(shape: &Value, features: &str, rng: &mut fastrand::Rng) -> (Value, u64, Millis) {
    let has = |feature| features.contains(feature);
    let unit = if has("huge") { MAX_AMOUNT / 8 - rng.u64(..1_000) } else { 1 };
    let (mut limit, size) = (shape.clone(), rng.u64(3..=7));
    let window = match () {
        _ if shape["window"] == "month" => 30 * DAY,
        _ if has("huge") => rng.u64(DAY..=366 * DAY),
        _ => rng.choice([1_000, 7_001, 10_000, 60_000]).unwrap(),
    };
    limit["limit"] = (size * unit).into();
    if shape["algorithm"] != "concurrency" && shape["window"].is_null() {
        limit["window"] = format!("{window}ms").into();
    }
    if shape["algorithm"] == "token_bucket" {
        limit["burst"] = (rng.u64(3..=7) * unit).into();
    }
    let mut rule = json!({"limits": limit});
    if has("cost") {
        rule["cost"] = json!({"from": "header:x-cost", "default": 1});
    }
    if has("correction") {
        rule["cost"] = json!({"from": "response_header:x-used", "default": 1});
    }
    if has("override") {
        // At two rates, a bucket's `Retry-After` from Redis is enough but not always the least.
        limit[if shape["algorithm"] == "token_bucket" { "burst" } else { "limit" }] = 9.into();
        rule["overrides"] = json!([{"match": {"path": "/pro"}, "limits": limit}]);
    }
    if has("second") {
        let second = json!({"limit": 3 * size, "window": format!("{}ms", 5 * window)});
        rule["limits"] = json!([limit, second]);
    }
    if has("count") {
        rule["count"] = json!({"status": 401});
    }
    if has("ban") {
        let span = format!("{}ms", window / 2);
        rule["ban"] = json!({"after": 3, "within": span, "for": span});
    }
    (rule, unit, window / size / 2)
}

macro_rules! at_random {
    ($($name:ident: $shape:tt,)*) => {
        mod both_agree_on_random_traffic {
            use super::*;
            $(#[test] fn $name() { compare_at_random(json!($shape)) })*
        }
    };
}

at_random! {
    on_the_clock: {"algorithm": "fixed_window"},
    from_the_first_request: {"align": "first_request"},
    staggered: {"align": "staggered"},
    by_month: {"window": "month"},
    sliding_log: {"algorithm": "sliding_log"},
    sliding_counter: {"algorithm": "sliding_counter"},
    token_bucket: {"algorithm": "token_bucket"},
    token_bucket_with_delay: {"algorithm": "token_bucket", "max_delay": "700ms"},
    leaky_bucket: {"algorithm": "leaky_bucket", "max_delay": "700ms"},
    concurrency: {"algorithm": "concurrency"},
}
