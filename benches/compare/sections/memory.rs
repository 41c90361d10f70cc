//! What many clients cost in memory, latency and CPU.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::common::load::{Amount, Load, Pace, Reply, Traffic};
use crate::common::machine::MIB;
use crate::common::support::tidegate;
use crate::common::tidegate_stat;
use crate::cost::{Cost, Reference};
use crate::figure::{Figure, Target};
use crate::policies::{AMPLE, daily, one_limit, one_rule, parallel_rules};
use crate::rig::{MAIN, Rig, STATS_LAG, one_worker};
use crate::{Bench, Row, filters};

const MILLION: u64 = 1_000_000;

/// With this many rules, a request makes as many entries, and the table fills that much sooner.
const RULES: u64 = 10;

pub fn rows() -> Vec<Row> {
    let reference = Reference::Policy {
        label: "one client",
        policy: one_rule(json!({})),
        traffic: Traffic::clients(1),
    };
    vec![
        Row::new("1,000,000 clients arrive", arrival),
        Cost { reference, ..Cost::allowed(one_rule(json!({}))) }
            .traffic(Traffic::clients(MILLION))
            .at_most(1.3)
            .row("1,000,000 clients take turns"),
        Row::new("flood at 1 MiB", |bench| flood(bench, 1)),
        Row::new("flood at 64 MiB", |bench| flood(bench, 64)),
        Row::new("100,000 sliding logs of 100", logs),
    ]
}

/// An Envoy that has served requests, so that what it grows by from here is the clients' doing.
struct Warm {
    rig: Rig,
    load: Load,
    resident: f64,
}

impl Warm {
    fn start(bench: &Bench, filter: Option<Value>, traffic: Traffic) -> Result<Self> {
        let rig = Rig::start(
            bench,
            filter.into_iter().fold(one_worker(), |config, filter| config.filter(filter)),
            &[],
        )?;
        let warm_up = Traffic::clients(1).header("x-api-key", "warm-up");
        rig.load(MAIN, warm_up, 32, Pace::Spin)?.run(Amount::Requests(5_000))?;
        let load = rig.load(MAIN, traffic, 32, Pace::Spin)?;
        Ok(Self { resident: rig.resident_bytes()?, rig, load })
    }

    fn growth(&self) -> Result<f64> {
        Ok(self.rig.resident_bytes()? - self.resident)
    }

    fn evicted(&self) -> u64 {
        std::thread::sleep(STATS_LAG);
        tidegate_stat(&self.rig.envoy, "evicted")
    }
}

fn arrival(bench: &Bench) -> Result<Vec<Figure>> {
    let arrive = |filter, requests, reply| {
        let mut envoy = Warm::start(bench, filter, Traffic::clients(MILLION))?;
        let p99 = envoy.load.run(Amount::Requests(requests))?.all(reply)?.latency_ms(0.99);
        let bytes_each = envoy.growth()? / MILLION as f64;
        anyhow::Ok((p99, bytes_each, envoy))
    };
    let (bare_p99, ..) = arrive(None, MILLION / 4, Reply::UNLIMITED)?;
    let (native_p99, native_bytes, _) =
        arrive(Some(filters::native(1)), MILLION, Reply::allowed(1))?;
    let (p99, bytes, mut envoy) =
        arrive(Some(tidegate("tidegate", one_limit(daily(1)))), MILLION, Reply::allowed(1))?;
    let forgotten = MILLION - envoy.load.run(Amount::Requests(MILLION))?.with_status(429);
    Ok(vec![
        Figure::new("resident", bytes, "bytes each").target(Target::AtMost(40.0)),
        Figure::new("resident, local_ratelimit", native_bytes, "bytes each"),
        Figure::new("forgotten", forgotten as f64, "clients").target(Target::AtMost(0.0)),
        Figure::new("p99", p99, "ms").against("no filter", bare_p99).target(Target::AtMost(2.0)),
        Figure::new("p99, local_ratelimit", native_p99, "ms").against("no filter", bare_p99),
    ])
}

/// New clients until the table is full, and then as many again, or 200,000 if that is more.
fn flood(bench: &Bench, max_mib: u64) -> Result<Vec<Figure>> {
    const STEP: u64 = 20_000;
    let policy =
        json!({"max_memory": format!("{max_mib}MiB"), "rules": parallel_rules(RULES, json!({}))});
    let mut envoy = Warm::start(bench, Some(tidegate("tidegate", policy)), Traffic::new_clients())?;
    let (mut steps, mut steps_to_fill, mut peak, mut last_rate) = (0, None, 0f64, 0.0);
    while steps_to_fill.is_none_or(|to_fill| steps < to_fill + u64::max(to_fill, 10)) {
        last_rate =
            envoy.load.run(Amount::Requests(STEP))?.all(Reply::allowed(AMPLE))?.per_second();
        peak = peak.max(envoy.growth()?);
        steps += 1;
        if steps_to_fill.is_none() && tidegate_stat(&envoy.rig.envoy, "evicted") > 0 {
            steps_to_fill = Some(steps);
        }
        ensure!(steps_to_fill.is_some() || steps < 100, "nothing was evicted");
    }
    Ok(vec![
        Figure::new("resident growth", peak / MIB, "MiB")
            .target(Target::AtMost(1.5 * max_mib as f64 + 4.0)),
        Figure::new("size of the flood", (steps * STEP * RULES) as f64, "keys"),
        Figure::new("at the cap", last_rate * RULES as f64, "new keys/s"),
    ])
}

fn logs(bench: &Bench) -> Result<Vec<Figure>> {
    const CLIENTS: u64 = 100_000 / RULES;
    let rules = parallel_rules(
        RULES,
        json!({"limits": {"algorithm": "sliding_log", "limit": 100, "window": "1h"}}),
    );
    let mut envoy = Warm::start(
        bench,
        Some(tidegate("tidegate", json!({"rules": rules}))),
        Traffic::clients(CLIENTS),
    )?;
    envoy.load.run(Amount::Requests(100 * CLIENTS))?.all(Reply::allowed(100))?;
    envoy.load.run(Amount::Requests(CLIENTS))?.all(Reply::rejected(100))?;
    Ok(vec![
        Figure::new("resident growth", envoy.growth()? / MIB, "MiB").target(Target::AtMost(100.0)),
        Figure::new("evicted", envoy.evicted() as f64, "logs").target(Target::AtMost(0.0)),
    ])
}
