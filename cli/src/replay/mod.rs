//! `tidegate replay`: access logs through a policy, on the logs' own clock.
//!
//! Three passes, joined by sorts that spill to disk: `traffic` puts the requests in time order,
//! `simulation` decides them, and `clients` goes through them again client by client.

mod clients;
mod codec;
mod decisions;
mod entry;
mod fields;
mod findings;
mod format;
mod gaps;
mod html;
mod input;
mod least;
mod limits;
mod phrases;
mod progress;
mod proxy;
mod report;
mod simulation;
mod sorter;
mod text;
mod totals;
mod traffic;

use std::fs;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressDrawTarget;

use self::clients::Ledger;
use self::decisions::DecisionLine;
use self::fields::Fields;
use self::input::is_standard_input;
use self::report::Report;
use crate::{policy_file, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The policy, in JSON or YAML
    policy: PathBuf,
    /// Logs in Common or Combined Log Format, Envoy's or Istio's default format, or JSON Lines
    /// (Traefik's and Caddy's too); also as a container's log; plain or gzip; `-` is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long, conflicts_with = "decisions")]
    json: bool,
    /// Print one line of JSON for each request, in place of the report
    #[arg(long)]
    decisions: bool,
    /// Also write the report, with charts, as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// How many of the clients hit hardest to list for each rule
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: u16,
}

pub fn run(args: Args) -> Result<ExitCode> {
    check_paths(&args)?;
    let policy = Arc::new(policy_file::load(&args.policy)?.policy);
    let files: Vec<_> = args.logs.iter().map(|path| traffic::name_of(path)).collect();
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());

    let progress = progress::for_reading(&args.logs);
    if args.decisions && io::stdout().is_terminal() {
        progress.set_draw_target(ProgressDrawTarget::hidden());
    }
    let mut traffic = traffic::read(&args.logs, Fields::read_by(&policy), &progress)?;
    let ledger = (!args.decisions || args.html.is_some()).then(Ledger::new);
    let mut json = Vec::new();
    let mut summary = simulation::run(&policy, &mut traffic, ledger, &progress, |entry, proxy| {
        if args.decisions {
            json.clear();
            serde_json::to_writer(
                &mut json,
                &DecisionLine::new(
                    &policy,
                    &files,
                    entry.place,
                    &proxy.as_reported(entry),
                    &proxy.decision().shadows,
                ),
            )?;
            terminal::write_json(&mut out, &json)?;
        }
        Ok(())
    })?;
    if let Some(ledger) = summary.ledger.take() {
        let clients = ledger.by_rule(policy.rules.len(), args.top.into(), &progress)?;
        findings::add_clients(&mut summary.rules, clients, &policy, &mut traffic)?;
    }
    progress.finish_and_clear();

    let report = findings::report(&policy, files, &traffic, summary);
    if let Some(path) = &args.html {
        write_page(path, &report).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if args.decisions {
        out.flush()?;
        text::write_notes_alone(&mut io::stderr().lock(), &report)?;
    } else if args.json {
        terminal::write_json(&mut out, &serde_json::to_vec_pretty(&report)?)?;
    } else {
        text::write(&mut out, &report)?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Finds a slip in the arguments before the long part, and before it can do harm.
fn check_paths(Args { policy, logs, html, .. }: &Args) -> Result<()> {
    let inputs = || logs.iter().chain([policy]);
    let from_standard_input = inputs().filter(|path| is_standard_input(path)).count();
    ensure!(
        from_standard_input <= 1,
        "`-` is given twice, and standard input can be read only once"
    );
    let page = html.as_ref().and_then(|page| page.canonicalize().ok());
    for input in inputs().filter(|path| !is_standard_input(path)) {
        input.metadata().with_context(|| input.display().to_string())?;
        let is_page = page.is_some() && input.canonicalize().ok() == page;
        ensure!(!is_page, "--html would overwrite {}, which is an input", input.display());
    }
    Ok(())
}

fn write_page(path: &Path, report: &Report) -> io::Result<()> {
    let mut page = Vec::new();
    html::write(&mut page, report)?;
    fs::write(path, page)
}
