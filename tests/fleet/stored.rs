//! What the script leaves in Redis: its format, and when it expires.

use crate::sim::Millis;
use serde_json::{Value, json};

use crate::sim::Outcome::*;
use crate::sim::{MS, Request, SECOND, START, Sim, StoredKey, from, policy};

/// A rule, and its key after three requests of one client: the name, the value in hexadecimal with
/// `?` for what is random, and the expiry after the start. Later releases must go on from these, so
/// add to them and do not edit them.
#[rustfmt::skip]
const GOLDEN: &[(&str, &str, &str, Millis)] = &[
    (r#"{"limits": {"limit": 3, "window": "1m"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f3061ef5d1fa939199ff", "cf000001aac34fe0600300a090", 60000),
    (r#"{"limits": {"limit": 3, "window": "1m", "align": "first_request"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f306fc880c6eccd7d72d", "cf000001aac34fe4480300a090", 61000),
    (r#"{"limits": {"limit": 3, "window": "1h", "align": "staggered"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f3061fddd6ab60289405", "cf000001aac35d0cfa0300a090", 923386),
    (r#"{"limits": {"limit": 3, "window": "month"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f30690189cbf930120bf", "cf000001aac5e224000300a090", 43200000),
    (r#"{"limits": {"limit": 3, "window": "1m", "algorithm": "sliding_log"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f30695c8a0fcfef8a3db", "cf000001aac34f01b80300d93000809eef34ac7a42000000000000f03f0000ddef34ac7a42000000000000f03f00801bf034ac7a42000000000000f03f90", 63001),
    (r#"{"limits": {"limit": 3, "window": "1m", "algorithm": "sliding_counter"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f30695c0af4a4dcafec6", "cf000001aac34fe0600300a090", 120000),
    (r#"{"limits": {"limit": 3, "window": "1m", "algorithm": "token_bucket"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f306f130300987694c03", "cf000001aac34f01b802cdd2f0a090", 61000),
    (r#"{"limits": {"limit": 1, "window": "1m", "algorithm": "leaky_bucket", "max_delay": "2m"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f3063d8bd2bcb48d93b6", "cf000001aac34f01b802cde290a090", 181000),
    (r#"{"limits": {"limit": 3, "algorithm": "concurrency"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f3065ed0bf45135ebff1", "000000a093ce????????03cf000001aac34f6360", 28000),
    (r#"{"limits": {"limit": 1, "window": "1s"}, "cost": {"from": "header:x-cost", "default": 1}, "ban": {"after": 3, "within": "1m", "for": "1h"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f3065725869f2106ac4d", "cf000001aac385f0380100a090", 3603000),
    (r#"{"limits": {"limit": 1, "window": "1s"}, "cost": {"from": "header:x-cost", "default": 1}, "ban": {"after": 4, "within": "1m", "for": "1h"}}"#,
     "tg1:{7fa3e8fe}:70bc57c9b8d0f306aae1b7e631907780", "cf000001aac34f01b80300d93000809eef34ac7a42000000000000f03f0000ddef34ac7a42000000000000f03f00801bf034ac7a42000000000000f03f90", 63001),
];

fn fleet_of_one(rule: &str) -> Sim {
    Sim::new(0, &policy(json!({}), serde_json::from_str(rule).unwrap()), 1, 1).without_delays()
}

/// Only the rules with a ban read the cost, which is more than their limit.
fn request() -> Request {
    from("a").costing(2).lasting(60 * SECOND)
}

fn after_three_requests(rule: &str) -> Sim {
    let mut sim = fleet_of_one(rule);
    sim.run(SECOND);
    sim.repeat(&request(), 1, 3 * SECOND);
    sim
}

#[test]
fn the_script_writes_the_golden_keys() {
    for &(rule, name, hex, expires) in GOLDEN {
        let keys = after_three_requests(rule).stored_keys();
        let [key] = &keys[..] else { panic!("{rule}: {keys:?}") };
        let mut written: String = key.value.iter().map(|byte| format!("{byte:02x}")).collect();
        hex.match_indices('?').for_each(|(at, mask)| written.replace_range(at..=at, mask));
        assert_eq!(
            (&*key.name, &*written, key.expires - START / MS),
            (name, hex, expires),
            "{rule}"
        );
    }
}

#[test]
fn a_new_proxy_goes_on_from_the_golden_keys() {
    for &(rule, name, hex, expires) in GOLDEN {
        let hex = hex.replace('?', "7");
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let value = (0..hex.len()).step_by(2).map(byte).collect();
        let mut new = fleet_of_one(rule);
        new.link.server.put(&StoredKey { name: name.into(), value, expires: START / MS + expires });
        new.run(4 * SECOND);

        let [new, old] = [new, after_three_requests(rule)].map(|mut sim| {
            [request(), from("a")].map(|it| sim.ask(0, it)).map(|it| (it.outcome, it.retry_after))
        });
        assert_eq!(new, old, "{rule}");
        assert_ne!(new[1].0, Admitted, "{rule}");
    }
}

#[test]
fn a_key_outlives_its_count_by_at_most_a_window_or_two_for_a_fixed_one() {
    const WINDOW: u64 = 10 * SECOND;
    let shapes = [
        (json!({"align": "clock"}), 2),
        (json!({"align": "first_request"}), 2),
        (json!({"align": "staggered"}), 2),
        (json!({"algorithm": "sliding_log"}), 1),
        (json!({"algorithm": "sliding_counter"}), 1),
        (json!({"algorithm": "token_bucket"}), 1),
    ];
    for (seed, (mut limit, windows)) in (0..).zip(shapes.iter().cycle().take(18).cloned()) {
        // The largest limit is leased, and its proxy is killed with a lease in hand.
        let size = [5, 40, 4_000][seed as usize / 6];
        (limit["limit"], limit["window"]) = (size.into(), "10s".into());
        let cost = json!({"from": "header:x-cost", "default": 1});
        let rule = json!({"limits": limit, "cost": cost});
        let [mut alone, mut fleet] = [Value::Null, json!({})]
            .map(|redis| Sim::new(seed, &policy(redis, rule.clone()), 1, 1).without_delays());
        for sim in [&mut alone, &mut fleet] {
            sim.repeat(&from("secret"), 5, (seed + 3) * SECOND);
        }
        fleet.kill_proxy(0);
        let [key] = &fleet.stored_keys()[..] else { panic!("{rule} has other keys") };
        assert!(!key.name.contains("secret") && !key.value.windows(6).any(|it| it == b"secret"));

        // The count is empty once a proxy without Redis has room for the whole limit.
        while alone.ask(0, from("secret").costing(size)).outcome != Admitted {
            alone.run(50 * MS);
        }
        let (empty, expires) = (alone.now(), key.expires * MS);
        assert!((empty - 50 * MS..=empty + windows * WINDOW).contains(&expires), "{rule}");
    }
}
