//! HTTP/2, gRPC, a proxied hop, streamed responses and many workers.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::common::load::{Amount, Pace, Protocol, Reply, Traffic};
use crate::common::servers::{CHUNK, CHUNKS, Server};
use crate::common::support::{cluster, tidegate};
use crate::common::tidegate_stat;
use crate::contest::{self, Contestant, Turn};
use crate::cost::Cost;
use crate::figure::{Figure, Target};
use crate::policies::{AMPLE, TIGHT, daily, one_limit, one_rule};
use crate::rig::{MAIN, Rig, STATS_LAG, one_worker};
use crate::{Bench, Row, filters};

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, protocol) in [("HTTP/2", Protocol::Http2), ("gRPC", Protocol::Grpc)] {
        let traffic = Traffic::clients(1).over(protocol);
        let allowed = Cost::allowed(one_rule(json!({}))).traffic(traffic.clone());
        rows.push(allowed.at_most(1.05).row(&format!("{name}, allowed")));
        // A rejected gRPC call skips the hop that it takes with no filter, so there is no "added".
        if protocol == Protocol::Http2 {
            let rejected = Cost::rejected(one_limit(daily(TIGHT))).traffic(traffic);
            rows.push(rejected.at_most(0.95).row(&format!("{name}, rejected")));
        }
    }
    rows.extend([
        Row::new("proxied hop", proxied_hop),
        Row::new("response of 10,000 chunks", chunks),
        Row::new("one hot key on 8 workers", hot_key),
    ]);
    rows
}

/// Contestants that are all allowed, on the main listener and then on each of `limited`.
fn allowed(
    rig: &Rig,
    limited: &[&'static str],
    traffic: &Traffic,
    in_flight: usize,
    turn: Turn,
) -> Result<Vec<Contestant>> {
    let contestant = |&listener| {
        let mut load = rig.load(listener, traffic.clone(), in_flight, Pace::Yield)?;
        load.run(Amount::Requests(2 * traffic.clients_at_once()))?;
        let reply = if listener == MAIN { Reply::UNLIMITED } else { Reply::allowed(AMPLE) };
        Ok(Contestant { turn, ..Contestant::new(listener, load, reply) })
    };
    [MAIN].iter().chain(limited).map(contestant).collect()
}

fn proxied_hop(bench: &Bench) -> Result<Vec<Figure>> {
    let backend = Server::http1()?;
    let filters = [
        tidegate("tidegate", one_rule(json!({}))),
        filters::native(AMPLE),
        filters::floor("allow")?,
    ];
    let rig = Rig::start(bench, one_worker().upstream(cluster("backend", backend.port)), &filters)?;
    let mut contestants =
        allowed(&rig, &["tidegate", "native", "floor"], &Traffic::clients(1_000), 32, Turn::SHORT)?;
    let series = contest::run(bench, &rig, &mut contestants, 2)?;
    let [bare, own, native, floor] = &series[..] else { unreachable!() };
    let figure = |detail, series: &contest::Series| {
        Figure::paired(
            detail,
            &series.per_second,
            "requests/s",
            "local_ratelimit",
            &native.per_second,
        )
    };
    Ok(vec![
        figure("", own).target(Target::AtLeast(0.88)),
        figure("floor", floor),
        figure("no filter", bare),
    ])
}

fn chunks(bench: &Bench) -> Result<Vec<Figure>> {
    let backend = Server::http2()?;
    let config = one_worker().upstream(filters::http2_cluster("backend", backend.port));
    let rig = Rig::start(
        bench,
        config,
        &[tidegate("tidegate", one_rule(json!({}))), filters::floor("allow")?],
    )?;
    let traffic = Traffic::clients(1).path("/chunks");
    let mut contestants = allowed(&rig, &["tidegate", "floor"], &traffic, 1, Turn::requests(1, 1))?;
    let series = contest::run(bench, &rig, &mut contestants, 4)?;
    let [bare, own, floor] = &series[..] else { unreachable!() };
    // Each chunk has its own framing only if Envoy passed it through the filters by itself.
    let framed = CHUNKS * (CHUNK.len() + "40\r\n\r\n".len());
    ensure!(own.response_bytes >= framed as u64, "the response did not come in {CHUNKS} chunks");
    let figure = |detail, series: &contest::Series| {
        Figure::paired(
            detail,
            &series.cpu_microseconds,
            "µs in all",
            "no filter",
            &bare.cpu_microseconds,
        )
    };
    Ok(vec![figure("", own).target(Target::AtMost(1.05)), figure("floor", floor)])
}

fn hot_key(bench: &Bench) -> Result<Vec<Figure>> {
    const LIMIT: u64 = 100_000;
    let config =
        one_worker().workers(8).listener("connection_balance_config", json!({"exact_balance": {}}));
    let rig = Rig::start_unpinned(
        bench,
        config.filter(tidegate("tidegate", one_limit(daily(LIMIT)))),
        &[],
    )?;
    let mut load = rig.load(MAIN, Traffic::clients(1), 64, Pace::Yield)?;
    let within = load.run(Amount::Requests(LIMIT))?.all(Reply::allowed(LIMIT))?;
    load.run(Amount::Requests(1_000))?.all(Reply::rejected(LIMIT))?;
    std::thread::sleep(STATS_LAG);
    Ok(vec![
        Figure::new("exactly the limit passes, at", within.per_second(), "requests/s"),
        Figure::new("contention", tidegate_stat(&rig.envoy, "cas_retries") as f64, "CAS retries"),
    ])
}
