//! What many clients cost in memory, latency and CPU.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::common::load::{Amount, Load, Pace, Protocol, Reply, Tally, Traffic};
use crate::common::machine::MIB;
use crate::common::support::tidegate;
use crate::common::tidegate_stat;
use crate::contest::{self, Contestant};
use crate::figure::{Figure, Target};
use crate::policies::{AMPLE, daily, one_limit, one_rule, parallel_rules, with};
use crate::rig::{MAIN, Rig, STATS_LAG, one_worker};
use crate::{Bench, Row, filters};

/// Most of the million come over HTTP/2, which is quicker. The timed ones come among them, over HTTP/1.1.
const UNTIMED: u64 = 850_000;
const PACED: u64 = 50_000;
const PACED_RATE: u32 = 5_000;
const TIMED: u64 = 100_000;

/// With this many rules, a request makes as many entries, and the table fills that much sooner.
const RULES: u64 = 20;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new("1,000,000 clients", million),
        Row::new("a million in local_ratelimit", native_million),
        Row::new("flood at 1 MiB", |bench| flood(bench, 1)),
        Row::new("flood at 64 MiB", |bench| flood(bench, 64)),
    ]
}

pub fn log_rows() -> Vec<Row> {
    vec![Row::new("100,000 sliding logs of 100", logs)]
}

fn clients(count: u64, prefix: &str) -> Traffic {
    Traffic::clients(count).header("x-api-key", &format!("{prefix}-{{client}}"))
}

fn connect(rig: &Rig, listener: &str, traffic: Traffic) -> Result<Load> {
    rig.load(listener, traffic, 32, Pace::Spin)
}

/// Resident memory once Envoy has served requests, so that any growth is the clients' doing.
fn warm_resident_bytes(rig: &Rig, listener: &str) -> Result<f64> {
    for protocol in [Protocol::Http1, Protocol::Http2] {
        connect(rig, listener, clients(1, "warm").over(protocol))?.run(Amount::Requests(1_000))?;
    }
    rig.resident_bytes()
}

fn evicted(rig: &Rig) -> Figure {
    std::thread::sleep(STATS_LAG);
    Figure::new("evicted", tidegate_stat(&rig.envoy, "evicted") as f64, "entries")
        .target(Target::AtMost(0.0))
}

/// Sends a million new clients. Returns the memory for each, and p99 while they came: at a rate
/// that leaves Envoy time to spare, and flat out, where latency is just the queue for its core.
fn arrive(rig: &Rig, listener: &str) -> Result<[Figure; 3]> {
    const STEPS: u64 = 50;
    let resident = warm_resident_bytes(rig, listener)?;
    let mut untimed = connect(rig, listener, clients(UNTIMED, "untimed").over(Protocol::Http2))?;
    let mut timed = Vec::new();
    for (name, reply) in [(listener, Reply::allowed(AMPLE)), (MAIN, Reply::UNLIMITED)] {
        let paced = rig.load(name, clients(PACED, "paced"), 32, Pace::PerSecond(PACED_RATE))?;
        timed.push((paced, PACED, reply, Tally::default()));
        timed.push((connect(rig, name, clients(TIMED, "timed"))?, TIMED, reply, Tally::default()));
    }
    for _ in 0..STEPS {
        untimed.run(Amount::Requests(UNTIMED / STEPS))?.all(Reply::allowed(AMPLE))?;
        for (load, count, reply, times) in &mut timed {
            times.add(load.run(Amount::Requests(*count / STEPS))?.all(*reply)?);
        }
    }
    let each = (rig.resident_bytes()? - resident) / (UNTIMED + PACED + TIMED) as f64;
    let mut p99 = |name, index: usize| {
        Figure::new(name, timed[index].3.latency_ms(0.99), "ms")
            .against("no filter", timed[index + 2].3.latency_ms(0.99))
    };
    Ok([
        Figure::new("resident", each, "bytes each"),
        p99("p99 as they arrive, 5,000 a second", 0),
        p99("p99 as they arrive, flat out", 1),
    ])
}

fn million(bench: &Bench) -> Result<Vec<Figure>> {
    // Policies of one name share their counters, so `strict` rejects whoever `tidegate` remembers.
    let shop = |limit| with(one_limit(daily(limit)), json!({"name": "shop"}));
    let filters = [
        tidegate("tidegate", shop(AMPLE)),
        tidegate("strict", shop(1)),
        tidegate("reference", one_rule(json!({}))),
    ];
    let rig = Rig::start(bench, one_worker(), &filters)?;
    let [resident, paced_p99, p99] = arrive(&rig, "tidegate")?;
    let again = connect(&rig, "strict", clients(TIMED, "timed").over(Protocol::Http2))?
        .run(Amount::Requests(TIMED))?;

    let contestant = |listener, count, reply| {
        anyhow::Ok(Contestant::new(
            listener,
            connect(&rig, listener, clients(count, "untimed"))?,
            reply,
        ))
    };
    let mut contestants = [
        contestant(MAIN, UNTIMED, Reply::UNLIMITED)?,
        contestant("tidegate", UNTIMED, Reply::allowed(AMPLE))?,
        contestant("reference", 1, Reply::allowed(AMPLE))?,
    ];
    let series = contest::run(bench, &rig, &mut contestants, 1)?;
    let [bare, many, one] = &series[..] else { unreachable!() };
    Ok(vec![
        resident.target(Target::AtMost(40.0)),
        paced_p99.target(Target::AtMost(2.0)),
        p99.target(Target::AtMost(2.0)),
        Figure::new(
            "forgotten, of a tenth asked again",
            (TIMED - again.with_status(429)) as f64,
            "clients",
        )
        .target(Target::AtMost(0.0)),
        evicted(&rig),
        Figure::paired("CPU", &many.added_to(bare), "µs added", "one client", &one.added_to(bare))
            .target(Target::AtMost(1.3)),
    ])
}

fn native_million(bench: &Bench) -> Result<Vec<Figure>> {
    Ok(arrive(&Rig::start(bench, one_worker(), &[filters::native(AMPLE)])?, "native")?.into())
}

/// An Envoy with this policy, a load for it, and its resident memory before that load.
fn prepare(bench: &Bench, policy: Value, traffic: Traffic) -> Result<(Rig, Load, f64)> {
    let rig = Rig::start(bench, one_worker(), &[tidegate("tidegate", policy)])?;
    let resident = warm_resident_bytes(&rig, "tidegate")?;
    let load = connect(&rig, "tidegate", traffic.over(Protocol::Http2))?;
    Ok((rig, load, resident))
}

/// New clients until the table is full, and then half as many again, or 500,000 keys if that is more.
fn flood(bench: &Bench, max_mib: u64) -> Result<Vec<Figure>> {
    const STEP: u64 = 100_000;
    let policy =
        json!({"max_memory": format!("{max_mib}MiB"), "rules": parallel_rules(RULES, json!({}))});
    let (rig, mut load, resident) = prepare(bench, policy, Traffic::new_clients())?;
    let (mut keys, mut enough, mut peak, mut last_rate) = (0, None, resident, 0.0);
    while enough.is_none_or(|enough| keys < enough) {
        last_rate =
            load.run(Amount::Requests(STEP / RULES))?.all(Reply::allowed(AMPLE))?.per_second();
        peak = peak.max(rig.resident_bytes()?);
        keys += STEP;
        if enough.is_none() && tidegate_stat(&rig.envoy, "evicted") > 0 {
            enough = Some(keys + (keys / 2).max(500_000));
        }
        ensure!(enough.is_some() || keys < 200 * STEP, "nothing was evicted for {keys} keys");
    }
    Ok(vec![
        Figure::new("resident growth", (peak - resident) / MIB, "MiB")
            .target(Target::AtMost(1.5 * max_mib as f64 + 4.0)),
        Figure::new("size of the flood", keys as f64, "keys"),
        Figure::new("at the cap", last_rate * RULES as f64, "new keys/s"),
    ])
}

fn logs(bench: &Bench) -> Result<Vec<Figure>> {
    const CLIENTS: u64 = 100_000 / RULES;
    let rules = parallel_rules(
        RULES,
        json!({"limits": {"algorithm": "sliding_log", "limit": 100, "window": "1h"}}),
    );
    let (rig, mut load, resident) =
        prepare(bench, json!({"rules": rules}), Traffic::clients(CLIENTS))?;
    load.run(Amount::Requests(100 * CLIENTS))?.all(Reply::allowed(100))?;
    load.run(Amount::Requests(CLIENTS))?.all(Reply::rejected(100))?;
    let growth = Figure::new("resident growth", (rig.resident_bytes()? - resident) / MIB, "MiB");
    Ok(vec![growth.target(Target::AtMost(100.0)), evicted(&rig)])
}
