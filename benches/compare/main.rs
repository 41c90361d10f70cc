//! Tidegate beside no filter, Envoy's own limiters and the floor. The method is in benches/README.md.

#[path = "../common/mod.rs"]
mod common;
mod contest;
mod cost;
mod figure;
mod filters;
mod logs;
mod policies;
mod rig;
mod sections;

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use common::machine::{self, Cores};
use common::{count_variable, support};
use figure::Figure;

/// The settings of a run.
pub struct Bench {
    pub cores: Cores,
    /// For a row of short rounds. Rows with longer ones take a share of this.
    pub rounds: usize,
    pub hold: Option<Duration>,
}

type Measurement = Box<dyn Fn(&Bench) -> Result<Vec<Figure>>>;

pub struct Row {
    name: String,
    measure: Measurement,
}

impl Row {
    pub fn new(name: &str, measure: impl Fn(&Bench) -> Result<Vec<Figure>> + 'static) -> Self {
        Self { name: name.into(), measure: Box::new(measure) }
    }
}

fn main() -> Result<ExitCode> {
    let Some(mut filters) = common::arguments() else { return Ok(ExitCode::SUCCESS) };
    let list = filters.extract_if(.., |argument| argument == "--list").count() > 0;
    let chosen = choose(&filters, list)?;
    if list {
        for (section, rows) in chosen {
            rows.iter().for_each(|row| println!("{}/{}", section.name, row.name));
        }
        return Ok(ExitCode::SUCCESS);
    }

    let bench = Bench {
        cores: Cores::choose()?,
        rounds: count_variable("BENCH_ROUNDS")?.unwrap_or(80) as usize,
        hold: count_variable("BENCH_HOLD")?.map(Duration::from_secs),
    };
    let repeats = count_variable("BENCH_REPEAT")?.unwrap_or(1);
    machine::pin(&[machine::current_thread()?], &[bench.cores.load])?;
    println!("{}", describe_machine(&bench)?);

    let start = Instant::now();
    let (mut met, mut missed, mut failed) = (0, 0, 0);
    for (section, rows) in chosen {
        println!("\n## {}\n\n{}", section.title, figure::TABLE_HEAD);
        for row in rows {
            match (0..repeats)
                .map(|_| (row.measure)(&bench))
                .collect::<Result<_>>()
                .map(figure::merge)
            {
                Ok(figures) => {
                    figures.iter().for_each(|figure| println!("{}", figure.line(&row.name)));
                    met += figures.iter().filter(|figure| figure.met() == Some(true)).count();
                    missed += figures.iter().filter(|figure| figure.met() == Some(false)).count();
                }
                Err(error) => {
                    println!("| {} | | | | | **failed** |", row.name);
                    eprintln!("{}: {error:#}", row.name);
                    failed += 1;
                }
            }
        }
    }
    println!(
        "\nTargets: {met} met, {missed} missed. Rows failed: {failed}. Took {} s.",
        start.elapsed().as_secs()
    );
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The rows that any filter picks: a section's name, or else any part of `section/row`.
fn choose(filters: &[String], all: bool) -> Result<Vec<(&'static sections::Section, Vec<Row>)>> {
    let mut unused: Vec<_> = filters.iter().collect();
    let mut chosen = Vec::new();
    for section in &sections::ALL {
        let by_default = all || section.name != sections::ON_REQUEST;
        let mut rows = (section.rows)();
        rows.retain(|row| {
            let path = format!("{}/{}", section.name, row.name).to_lowercase();
            let picks =
                |filter: &String| match sections::ALL.iter().find(|named| named.name == filter) {
                    Some(named) => named.name == section.name,
                    None => path.contains(&filter.to_lowercase()),
                };
            unused.retain(|filter| !picks(filter));
            (filters.is_empty() && by_default) || filters.iter().any(picks)
        });
        if !rows.is_empty() {
            chosen.push((section, rows));
        }
    }
    ensure!(unused.is_empty(), "no section or row matches {unused:?}; --list shows them all");
    Ok(chosen)
}

fn describe_machine(bench: &Bench) -> Result<String> {
    let output = Command::new(support::tool("get-envoy")).arg("--version").output()?;
    let version = String::from_utf8_lossy(&output.stdout);
    let version = version.rsplit('/').nth(3).unwrap_or("of an unknown version");
    let processor =
        machine::proc_field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    Ok(format!(
        "Envoy {version}; {processor}, {} cores; {} rounds.",
        bench.cores.all.len(),
        bench.rounds
    ))
}
