//! Large policies against a policy of one rule, and how long they take to load.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::common::load::{Amount, Pace, Reply, Traffic};
use crate::common::machine::MIB;
use crate::common::support::tidegate;
use crate::cost::{Cost, Reference};
use crate::figure::{Figure, Target, number};
use crate::policies::{
    AMPLE, TIGHT, by_address, daily, many_overrides, many_ranges, many_rules, one_limit, one_rule,
};
use crate::rig::{MAIN, Rig, one_worker};
use crate::{Bench, Row};

/// Every row has this many clients, so that only the policy grows.
const CLIENTS: u64 = 1_000;

struct Dimension {
    name: &'static str,
    usual: u64,
    policy: fn(u64) -> Value,
    one_rule: fn() -> Value,
    traffic: fn() -> Traffic,
}

static DIMENSIONS: [Dimension; 3] = [
    Dimension {
        name: "rules",
        usual: 1_000,
        policy: many_rules,
        one_rule: || one_rule(json!({})),
        traffic: || Traffic::clients(CLIENTS).path("/service{client}/items"),
    },
    Dimension {
        name: "CIDR ranges",
        usual: 10_000,
        policy: many_ranges,
        one_rule: by_address,
        traffic: || Traffic::clients(CLIENTS).header("x-forwarded-for", "{address}"),
    },
    Dimension {
        name: "overrides",
        usual: 10_000,
        policy: many_overrides,
        one_rule: || one_rule(json!({})),
        traffic: || Traffic::clients(CLIENTS),
    },
];

pub fn rows() -> Vec<Row> {
    let limits = ["1m", "1h", "1d"].map(|window| json!({"limit": AMPLE, "window": window}));
    let reference = Reference::Policy {
        label: "one limit",
        policy: one_rule(json!({})),
        traffic: Traffic::clients(1),
    };
    let mut rows = vec![
        Cost { reference, ..Cost::allowed(one_limit(json!(limits))) }
            .at_most(1.15)
            .row("three limits"),
    ];
    for dimension in &DIMENSIONS {
        for scale in [1, 10] {
            let name = format!("{} {}", number((dimension.usual * scale) as f64), dimension.name);
            rows.push(Row::new(&name, move |bench| dimension.measure(bench, scale)));
        }
    }
    rows
}

impl Dimension {
    fn measure(&self, bench: &Bench, scale: u64) -> Result<Vec<Figure>> {
        let (policy, traffic) = ((self.policy)(self.usual * scale), (self.traffic)());
        let config = one_worker().manager("xff_num_trusted_hops", 1);

        let rig = Rig::start(
            bench,
            config.clone().pushable_filter(tidegate("tidegate", one_limit(daily(TIGHT)))),
            &[],
        )?;
        let mut load = rig.load(MAIN, traffic.clone(), 1, Pace::Yield)?;
        let filter = tidegate("tidegate", &policy);
        let (start, resident) = (Instant::now(), rig.resident_bytes()?);
        ensure!(rig.envoy.push(&filter), "Envoy refused the policy:\n{:.2000}", rig.envoy.log());
        load.run(Amount::Requests(1))?.all(Reply::allowed(AMPLE))?;
        let load_time =
            Figure::new("push to first answer", start.elapsed().as_secs_f64() * 1e3, "ms");
        let memory =
            Figure::new("resident growth", (rig.resident_bytes()? - resident) / MIB, "MiB");
        drop(rig);

        let reference = Reference::Policy {
            label: "one rule",
            policy: (self.one_rule)(),
            traffic: traffic.clone(),
        };
        let at_most = (scale == 1).then_some(1.3);
        let mut figures =
            Cost { reference, config, traffic, at_most, ..Cost::allowed(policy) }.measure(bench)?;
        figures.extend([load_time.target(Target::AtMost(1_000.0 * scale as f64)), memory]);
        Ok(figures)
    }
}
