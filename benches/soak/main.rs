//! Changing clients, floods, aborts, policy pushes and a distant Redis with faults, all at once.
//! See benches/README.md.

#[path = "../common/mod.rs"]
mod common;
mod fault;
mod policy;
mod stress;
mod witness;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use common::machine::{MIB, resident_bytes};
use common::servers::Server;
use common::support::{Config, Envoy, Redis, Relay, cluster, redis_cluster};
use common::{count_variable, tidegate_stat};
use fault::Fault;
use stress::{FloodPause, Stress};
use witness::Witnesses;

/// What the allocator and V8 may take beyond the level of the second quarter.
/// Memory rises in steps of several MiB, each time floods and pushes coincide in a new peak.
const MEMORY_SLACK: f64 = 16.0 * MIB;

#[derive(Default)]
struct Cycles {
    witnesses: Witnesses,
    resident: Vec<f64>,
    faults: u64,
    unrecovered: u64,
}

fn main() -> Result<ExitCode> {
    if common::arguments().is_none() {
        return Ok(ExitCode::SUCCESS);
    }
    let span = Duration::from_secs(count_variable("SOAK_SECONDS")?.unwrap_or(600));
    let (mut redis, backend) = (Redis::start(), Server::http1()?);
    let relay = Relay::distant(&redis, fault::ROUND_TRIP);
    let envoy = Config::with_policy(policy::edition(0))
        .workers(2)
        .listener("connection_balance_config", json!({"exact_balance": {}}))
        .many_streams()
        .cluster(redis_cluster(relay.port))
        .upstream(cluster("backend", backend.port))
        .route(json!({"match": {"prefix": stress::FLOOD_PATH}, "direct_response": {"status": 200}}))
        .start();

    let (cycles, stress) =
        stress::during(&envoy, |pause| run_cycles(&envoy, &mut redis, &relay, pause, span))?;
    let claims = claims(&envoy, &cycles?, &stress);
    println!("\n| Claim | Seen | Result |\n| --- | --- | --- |");
    for (claim, seen, holds) in &claims {
        println!("| {claim} | {seen} | {} |", if *holds { "holds" } else { "**fails**" });
    }
    if claims.iter().all(|(_, _, holds)| *holds) {
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("\nEnvoy's log begins:\n{:.4000}", envoy.log());
    Ok(ExitCode::FAILURE)
}

/// Goes on until the time is up and every kind of fault has happened.
fn run_cycles(
    envoy: &Envoy,
    redis: &mut Redis,
    relay: &Relay,
    pause: &FloodPause,
    span: Duration,
) -> Result<Cycles> {
    let start = Instant::now();
    let mut cycles = Cycles::default();
    for (cycle, fault) in Fault::ALL.into_iter().cycle().enumerate() {
        if cycle >= Fault::ALL.len() && start.elapsed() >= span {
            break;
        }
        let mut press = |scope| cycles.witnesses.press(envoy, pause, cycle, scope);
        press("proxy");
        press("fleet");
        fault.begin(redis, relay);
        thread::sleep(Duration::from_secs(2));
        press("proxy");
        press("fleet");
        fault.end(redis, relay);
        let has_recovered = fault::recovers(envoy);
        press("proxy");
        if !fault.loses_data() {
            press("fleet");
        }
        cycles.faults += 1;
        cycles.unrecovered += u64::from(!has_recovered);

        let resident = resident_bytes(envoy.pid())?;
        cycles.resident.push(resident);
        let (seconds, errors) = (start.elapsed().as_secs(), server_errors(envoy));
        println!("{seconds:>4} s  {:>6.1} MiB  {errors} 5xx so far  {fault:?}", resident / MIB);
    }
    Ok(cycles)
}

/// Envoy's count, which has the answers to aborted requests too.
fn server_errors(envoy: &Envoy) -> u64 {
    envoy.stat("http.main.downstream_rq_5xx")
}

fn claims(envoy: &Envoy, cycles: &Cycles, stress: &Stress) -> Vec<(&'static str, String, bool)> {
    let Cycles { witnesses, resident, faults, unrecovered } = cycles;
    let mut statuses = stress.statuses.clone();
    for (status, count) in &witnesses.statuses {
        *statuses.entry(*status).or_default() += count;
    }
    let server_errors = server_errors(envoy);
    let (exceeded, starved) = (&witnesses.exceeded, witnesses.starved());
    let quarter = |index: usize| {
        let samples = &resident[resident.len() * index / 4..resident.len() * (index + 1) / 4];
        samples.iter().sum::<f64>() / samples.len() as f64
    };
    let [evicted, redis_errors, late, damaged] =
        ["evicted", "redis_errors", "redis_overloaded", "damaged_pages"]
            .map(|name| tidegate_stat(envoy, name));
    vec![
        (
            "No 5xx",
            format!("statuses {statuses:?}; {server_errors} 5xx in all"),
            server_errors == 0 && statuses.keys().all(|status| [200, 429].contains(status)),
        ),
        (
            "No client gets more than its limit",
            format!("{} clients pressed; over: {exceeded:?}", witnesses.count()),
            exceeded.is_empty(),
        ),
        ("Every client gets its limit", format!("short: {starved:?}"), starved.is_empty()),
        (
            "Redis is used again after a fault",
            format!("{unrecovered} of {faults} faults outlasted"),
            *unrecovered == 0,
        ),
        ("No page is damaged", format!("{damaged} damaged"), damaged == 0),
        (
            "Memory is flat",
            format!(
                "{:.1} MiB in the second quarter, {:.1} MiB in the last",
                quarter(1) / MIB,
                quarter(3) / MIB
            ),
            quarter(3) <= quarter(1) + MEMORY_SLACK,
        ),
        (
            "The stress took effect",
            format!(
                "{} pushes, {} floods, {} aborts, {evicted} evictions, {redis_errors} failed calls, \
                 {late} requests that Redis was late for",
                stress.pushes, stress.floods, stress.aborts
            ),
            ![stress.pushes, stress.floods, stress.aborts, evicted, redis_errors, late]
                .contains(&0),
        ),
    ]
}
