//! Interleaved rounds, in each of which every contestant takes a short turn.

use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use crate::Bench;
use crate::common::load::{Amount, Load, Reply, Tally};
use crate::common::machine::cpu_time;
use crate::rig::Rig;

/// Long enough for Envoy to go to sleep, which is when Linux brings its CPU time up to date.
const SETTLE: Duration = Duration::from_micros(300);

#[derive(Clone, Copy)]
pub enum Expected {
    Reply(Reply),
    /// For a limiter whose headers are not known.
    Status(u16),
}

#[derive(Clone, Copy)]
pub struct Turn {
    /// Not measured: it refills the caches that the last contestant emptied.
    pub lead_in: Amount,
    pub measured: Amount,
}

impl Turn {
    pub const SHORT: Self = Self::requests(64, 256);

    pub const fn requests(lead_in: u64, measured: u64) -> Self {
        Self { lead_in: Amount::Requests(lead_in), measured: Amount::Requests(measured) }
    }

    pub const fn milliseconds(lead_in: u64, measured: u64) -> Self {
        let (lead_in, measured) = (Duration::from_millis(lead_in), Duration::from_millis(measured));
        Self { lead_in: Amount::For(lead_in), measured: Amount::For(measured) }
    }
}

pub struct Contestant {
    pub listener: &'static str,
    pub load: Load,
    pub expected: Expected,
    pub turn: Turn,
    /// Threads outside Envoy whose CPU time counts too.
    pub helpers: Vec<u32>,
}

/// A contestant's figures, one for each round.
#[derive(Default)]
pub struct Series {
    pub cpu_microseconds: Vec<f64>,
    pub per_second: Vec<f64>,
    pub response_bytes: u64,
}

impl Series {
    /// The CPU time of a request, less that of `baseline` in the same round.
    pub fn added_to(&self, baseline: &Series) -> Vec<f64> {
        self.cpu_microseconds
            .iter()
            .zip(&baseline.cpu_microseconds)
            .map(|(own, base)| own - base)
            .collect()
    }
}

impl Contestant {
    pub fn new(listener: &'static str, load: Load, reply: Reply) -> Self {
        Self {
            listener,
            load,
            expected: Expected::Reply(reply),
            turn: Turn::SHORT,
            helpers: Vec::new(),
        }
    }

    fn run(&mut self, amount: Amount) -> Result<Tally> {
        let checked = self.load.run(amount).and_then(|tally| match self.expected {
            Expected::Reply(reply) => tally.all(reply),
            Expected::Status(status) => {
                ensure!(
                    tally.with_status(status) == tally.requests(),
                    "expected {status}: {:?}",
                    tally.replies
                );
                Ok(tally)
            }
        });
        thread::sleep(SETTLE);
        checked.with_context(|| format!("listener `{}`", self.listener))
    }

    fn take_turn(&mut self, envoy_threads: &[u32], series: &mut Series) -> Result<()> {
        let threads = [envoy_threads, &self.helpers].concat();
        self.run(self.turn.lead_in)?;
        let before = cpu_time(&threads)?;
        let tally = self.run(self.turn.measured)?;
        let spent = cpu_time(&threads)? - before;
        series.cpu_microseconds.push(spent.as_secs_f64() * 1e6 / tally.requests() as f64);
        series.per_second.push(tally.per_second());
        series.response_bytes = tally.bytes / tally.requests();
        Ok(())
    }
}

/// Runs `bench.rounds / divisor` rounds, and returns a series for each contestant.
pub fn run(
    bench: &Bench,
    rig: &Rig,
    contestants: &mut [Contestant],
    divisor: usize,
) -> Result<Vec<Series>> {
    if let Some(span) = bench.hold {
        hold(rig, contestants, span)?;
    }
    let threads = rig.threads()?;
    let mut series: Vec<_> = contestants.iter().map(|_| Series::default()).collect();
    let mut order: Vec<_> = (0..contestants.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..bench.rounds.div_ceil(divisor) {
        random.shuffle(&mut order);
        for &index in &order {
            contestants[index].take_turn(&threads, &mut series[index])?;
        }
    }
    Ok(series)
}

/// Keeps one listener under load, for a profiler.
fn hold(rig: &Rig, contestants: &mut [Contestant], span: Duration) -> Result<()> {
    let listener = env::var("BENCH_HOLD_ON").unwrap_or("tidegate".into());
    let contestant = contestants.iter_mut().find(|contestant| contestant.listener == listener);
    let contestant = contestant
        .with_context(|| format!("BENCH_HOLD_ON: this row has no listener `{listener}`"))?;
    eprintln!("Holding `{listener}` under load for {span:?}. Envoy's pid: {}", rig.envoy.pid());
    let tally = contestant.run(Amount::For(span))?;
    eprintln!("{} requests, {:.0} a second", tally.requests(), tally.per_second());
    Ok(())
}
