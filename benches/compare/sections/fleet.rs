//! Limits on Redis, beside Envoy's `ratelimit` filter calling a service that does no work.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::common::load::{Amount, Load, Pace, Reply, Tally, Traffic};
use crate::common::machine::{self, cpu_time};
use crate::common::servers::Server;
use crate::common::support::{Config, Redis, cluster, redis_cluster, tidegate};
use crate::common::tidegate_stat;
use crate::contest::{self, Contestant, Expected, Turn};
use crate::figure::{Figure, Target};
use crate::policies::{one_limit, with};
use crate::rig::{MAIN, Rig, one_worker};
use crate::{Bench, Row, filters};

/// The default of `max_calls`.
const MAX_CALLS: f64 = 200.0;
const BUSY: u64 = 1_000_000;

pub fn rows() -> Vec<Row> {
    let populations = [
        ("1,000 clients at 1,000,000 a minute", BUSY, Traffic::clients(1_000)),
        // They leave short of their limit, since a rejection would save the hop.
        ("1,000 clients at 100 a minute", 100, Traffic::clients(1_000).replaced_after(90)),
        ("clients seen once", 100, Traffic::new_clients()),
    ];
    let mut rows = Vec::new();
    for (population, limit, traffic) in populations {
        for (overdraft, connections) in [(0, 32), (0, 512), (5, 32), (5, 512)] {
            let name = format!("{population}, overdraft {overdraft}, {connections} connections");
            let case = Case { limit, overdraft, connections, traffic: traffic.clone() };
            rows.push(Row::new(&name, move |bench| case.measure(bench)));
        }
    }
    rows.push(Row::new("waiting, 2 workers", |bench| waiting(bench, 2)));
    rows.push(Row::new("waiting, 16 workers", |bench| waiting(bench, 16)));
    rows
}

/// A long timeout, so that a stall of the machine does not send the proxy into its fallback.
fn fleet_filter(limit: u64, overdraft: u64) -> Value {
    let redis =
        json!({"cluster": "redis", "overdraft": overdraft, "timeout": "1s", "on_error": "reject"});
    let policy = with(
        one_limit(json!({"limit": limit, "window": "1m"})),
        json!({"name": "shop", "redis": redis}),
    );
    tidegate("tidegate", policy)
}

fn with_redis(redis: &Redis) -> Config {
    one_worker().cluster(redis_cluster(redis.port))
}

struct Case {
    limit: u64,
    overdraft: u64,
    connections: usize,
    traffic: Traffic,
}

impl Case {
    fn measure(&self, bench: &Bench) -> Result<Vec<Figure>> {
        let (redis, backend, responder) = (Redis::start(), Server::http1()?, Server::http2()?);
        let config = with_redis(&redis)
            .cluster(filters::http2_cluster("responder", responder.port))
            .upstream(cluster("backend", backend.port));
        let filters = [
            fleet_filter(self.limit, self.overdraft),
            filters::floor("allow")?,
            filters::rate_limit_service(),
        ];
        let rig = Rig::start(bench, config, &filters)?;

        // Tidegate's turn is as long as a lease, and starts once leases are under way.
        let (usual, leasing) = (Turn::milliseconds(20, 100), Turn::milliseconds(300, 1_000));
        let mut contestants = Vec::new();
        for (listener, expected, turn, helpers) in [
            (MAIN, Expected::Reply(Reply::UNLIMITED), usual, vec![]),
            (
                "tidegate",
                Expected::Reply(Reply::allowed(self.limit)),
                leasing,
                machine::threads(redis.pid())?,
            ),
            ("floor", Expected::Status(200), usual, vec![]),
            ("service", Expected::Reply(Reply::UNLIMITED), usual, vec![responder.thread]),
        ] {
            let mut load =
                rig.load(listener, self.traffic.clone(), self.connections, Pace::Yield)?;
            load.run(Amount::Requests(1_024))?;
            contestants.push(Contestant { listener, load, expected, turn, helpers });
        }
        let series = contest::run(bench, &rig, &mut contestants, 40)?;
        ensure!(
            rig.envoy.stat("cluster.backend.ratelimit.ok") > 0,
            "the responder was never asked"
        );
        ensure!(redis.run::<u64>("DBSIZE") > 0, "nothing reached Redis");
        ensure!(
            tidegate_stat(&rig.envoy, "redis_errors") == 0,
            "calls to Redis failed:\n{}",
            rig.envoy.log()
        );

        let [bare, own, floor, service] = &series[..] else { unreachable!() };
        let cpu = |label, other: &contest::Series| {
            Figure::paired("CPU", &own.added_to(bare), "µs added", label, &other.added_to(bare))
        };
        let throughput = |label, other: &contest::Series| {
            Figure::paired("throughput", &own.per_second, "requests/s", label, &other.per_second)
        };
        let mut figures = vec![
            cpu("responder", service).target(Target::AtMost(1.0)),
            throughput("responder", service)
                .target((self.connections == 512).then_some(Target::AtLeast(1.0))),
            throughput("no filter", bare)
                .target((self.limit == BUSY).then_some(Target::AtLeast(0.8))),
        ];
        if self.limit == BUSY {
            figures.push(cpu("floor", floor).target(Target::AtMost(2.0)));
        }
        Ok(figures)
    }
}

/// A run in which every request is one ask, as Redis saw it.
struct Asks {
    tally: Tally,
    calls: f64,
    redis_microseconds: f64,
}

impl Asks {
    fn run(redis: &Redis, mut load: Load, span: Duration) -> Result<Self> {
        load.run(Amount::For(span / 8))?;
        let threads = machine::threads(redis.pid())?;
        let connections = || redis.info("total_connections_received");
        let (connections_before, cpu_before) = (connections(), cpu_time(&threads)?);
        let tally = load.run(Amount::For(span))?.all(Reply::allowed(100))?;
        let redis_microseconds = (cpu_time(&threads)? - cpu_before).as_secs_f64() * 1e6;
        // Asking for the count is itself a connection.
        Ok(Self { tally, calls: connections() - connections_before - 1.0, redis_microseconds })
    }
}

fn waiting(bench: &Bench, workers: usize) -> Result<Vec<Figure>> {
    let redis = Redis::start();
    let config = with_redis(&redis)
        .workers(workers)
        .listener("connection_balance_config", json!({"exact_balance": {}}));
    let rig = Rig::start(bench, config, &[fleet_filter(100, 0)])?;
    let ask = |prefix, connections, rate, seconds| {
        let traffic = Traffic::new_clients().header("x-api-key", &format!("{prefix}-{{client}}"));
        Asks::run(
            &redis,
            rig.load("tidegate", traffic, connections, Pace::PerSecond(rate))?,
            Duration::from_secs(seconds),
        )
    };
    let mut idle = ask("idle", 1, 50, 2)?;
    let mut busy = ask("busy", 512, 10_000, 3)?;

    // Two runs give two equations for the CPU of a call and that of an ask.
    let (idle_asks, busy_asks) = (idle.tally.requests() as f64, busy.tally.requests() as f64);
    let determinant = idle.calls * busy_asks - busy.calls * idle_asks;
    let per_call =
        (idle.redis_microseconds * busy_asks - busy.redis_microseconds * idle_asks) / determinant;
    let per_ask =
        (idle.calls * busy.redis_microseconds - busy.calls * idle.redis_microseconds) / determinant;
    let proxies = |asks: f64| (1e6 / (MAX_CALLS * per_call + asks * per_ask)).floor();
    Ok(vec![
        Figure::new("median when idle", idle.tally.latency_ms(0.5), "ms")
            .target(Target::AtMost(2.0)),
        Figure::new("p99 at 10,000 new clients a second", busy.tally.latency_ms(0.99), "ms")
            .target(Target::AtMost(15.0)),
        // A run holds one call more than it has gaps between calls.
        Figure::new(
            "calls at that rate",
            (busy.calls - 1.0) / busy.tally.elapsed.as_secs_f64(),
            "calls/s",
        )
        .target(Target::AtMost(MAX_CALLS)),
        Figure::new("Redis's CPU for a call", per_call, "µs"),
        Figure::new("Redis's CPU for an ask", per_ask, "µs"),
        Figure::new(
            "so a Redis core carries, at 200 calls and 200 asks a second each",
            proxies(200.0),
            "proxies",
        ),
        Figure::new("and at 200 calls and 2,000 asks a second each", proxies(2_000.0), "proxies"),
    ])
}
