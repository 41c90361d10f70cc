//! A row of the CPU time that a policy adds to a request, against the floor or a simpler policy.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::common::load::{Amount, Pace, Protocol, Reply, Traffic};
use crate::common::servers::Server;
use crate::common::support::{Config, released_module, tidegate, wasm_filter};
use crate::common::tidegate_stat;
use crate::contest::{self, Contestant, Expected, Turn};
use crate::figure::{Estimate, Figure, Target};
use crate::policies::{AMPLE, TIGHT};
use crate::rig::{MAIN, Rig, STATS_LAG, one_worker};
use crate::{Bench, Row, filters};

const IN_FLIGHT: usize = 32;
const WARM_UP_REQUESTS: u64 = 500;

pub enum Reference {
    /// The floor, with this configuration.
    Floor(&'static str),
    /// The same policy in the released module, or in the one that `BENCH_BASELINE` names.
    Release,
    /// Another policy, which allows this traffic under an ample limit.
    Policy { label: &'static str, policy: Value, traffic: Traffic },
}

pub struct Cost {
    pub policy: Value,
    pub traffic: Traffic,
    pub reply: Reply,
    pub reference: Reference,
    pub at_most: Option<f64>,
    pub config: Config,
    /// Also show no filter, `local_ratelimit` and any other limiter, and check the floor's reply.
    pub rivals: bool,
    /// A stat that must have risen, where the reply cannot show that the feature was used.
    pub stat: Option<&'static str>,
    /// Tidegate's turn, if it needs a long one. The row then has few rounds.
    pub long_turn: Option<Turn>,
}

impl Cost {
    /// One client, allowed under an ample limit.
    pub fn allowed(policy: Value) -> Self {
        Self {
            policy,
            traffic: Traffic::clients(1),
            reply: Reply::allowed(AMPLE),
            reference: Reference::Floor("allow"),
            at_most: None,
            config: one_worker(),
            rivals: false,
            stat: None,
            long_turn: None,
        }
    }

    /// One client, which has used up a tight limit.
    pub fn rejected(policy: Value) -> Self {
        Self {
            reply: Reply::rejected(TIGHT),
            reference: Reference::Floor("reject"),
            ..Self::allowed(policy)
        }
    }

    pub fn traffic(self, traffic: Traffic) -> Self {
        Self { traffic, ..self }
    }

    pub fn reply(self, reply: Reply) -> Self {
        Self { reply, ..self }
    }

    pub fn at_most(self, ratio: f64) -> Self {
        Self { at_most: Some(ratio), ..self }
    }

    pub fn row(self, name: &str) -> Row {
        Row::new(name, move |bench| self.measure(bench))
    }

    pub fn measure(&self, bench: &Bench) -> Result<Vec<Figure>> {
        let rejecting = self.reply.status != 200;
        let usual =
            Expected::Reply(if rejecting { Reply::rejected(TIGHT) } else { Reply::allowed(AMPLE) });
        let mut filters = vec![tidegate("tidegate", &self.policy)];
        let mut entrants = vec![
            (MAIN, &self.traffic, Expected::Reply(Reply::UNLIMITED)),
            ("tidegate", &self.traffic, Expected::Reply(self.reply)),
        ];
        let label = match &self.reference {
            Reference::Floor(mode) => {
                filters.push(filters::floor(mode)?);
                entrants.push(("floor", &self.traffic, usual));
                if *mode == "address" { "floor with a property read" } else { "floor" }
            }
            Reference::Release => {
                let other =
                    std::env::var_os("BENCH_BASELINE").map(std::path::absolute).transpose()?;
                let baseline = other.clone().unwrap_or_else(released_module);
                filters.push(wasm_filter("release", &baseline, &self.policy));
                entrants.push(("release", &self.traffic, Expected::Reply(self.reply)));
                if other.is_some() { "baseline" } else { "0.1.0" }
            }
            Reference::Policy { label, policy, traffic } => {
                filters.push(tidegate("reference", policy));
                entrants.push(("reference", traffic, usual));
                label
            }
        };
        if self.rivals {
            filters.push(filters::native(if rejecting { TIGHT } else { AMPLE }));
            entrants.push(("native", &self.traffic, usual));
            if let Some(other) = filters::other(rejecting)? {
                filters.push(other);
                entrants.push(("other", &self.traffic, Expected::Status(self.reply.status)));
            }
        }

        // Envoy cannot answer gRPC by itself.
        let backend = (self.traffic.protocol == Protocol::Grpc).then(Server::http2).transpose()?;
        let (config, pace) = match &backend {
            Some(backend) => (
                self.config.clone().upstream(filters::http2_cluster("backend", backend.port)),
                Pace::Yield,
            ),
            None => (self.config.clone(), Pace::Spin),
        };
        let rig = Rig::start(bench, config, &filters)?;
        let mut contestants = Vec::new();
        for (listener, traffic, expected) in entrants {
            let mut load = rig.load(listener, traffic.clone(), IN_FLIGHT, pace)?;
            // Every client gets its entry, and uses up its limit if it is to be rejected.
            let has_state = ![MAIN, "floor"].contains(&listener);
            let each = u64::from(has_state) * if rejecting { TIGHT } else { 1 };
            load.run(Amount::Requests(WARM_UP_REQUESTS + each * traffic.clients_at_once()))?;
            let turn = self.long_turn.filter(|_| listener == "tidegate").unwrap_or(Turn::SHORT);
            contestants.push(Contestant { listener, load, expected, turn, helpers: Vec::new() });
        }
        let divisor = match (self.long_turn, self.at_most) {
            (Some(_), _) => 16,
            (None, None) => 4,
            (None, Some(_)) => 1,
        };
        let series = contest::run(bench, &rig, &mut contestants, divisor)?;
        if let Some(stat) = self.stat {
            std::thread::sleep(STATS_LAG);
            ensure!(tidegate_stat(&rig.envoy, stat) > 0, "no request counted as `{stat}`");
        }

        let [bare, own, reference, rivals @ ..] = &series[..] else { unreachable!() };
        let figure = |detail, series: &contest::Series| {
            Figure::paired(
                detail,
                &series.added_to(bare),
                "µs added",
                label,
                &reference.added_to(bare),
            )
        };
        let mut figures = vec![figure("", own).target(self.at_most.map(Target::AtMost))];
        if self.rivals {
            // The digits of the wait vary with the time of day.
            let sizes = (own.response_bytes, reference.response_bytes);
            ensure!(
                sizes.0.abs_diff(sizes.1) <= 12,
                "Tidegate's and the floor's replies differ: {sizes:?} bytes"
            );
            let names = ["local_ratelimit", "the other limiter"];
            figures.extend(names.into_iter().zip(rivals).map(|(name, rival)| figure(name, rival)));
            figures.push(Figure::new(
                "no filter",
                Estimate::of(bare.cpu_microseconds.clone()).median,
                "µs in all",
            ));
        }
        Ok(figures)
    }
}
