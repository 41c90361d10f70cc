//! `tidegate explain`

mod request;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tidegate::policy::inspect::{Outcome, Trace, describe_limit};
use tidegate::policy::{BadRequestCause, MAX_COUNTERS, MAX_KEY_VALUES, Plan, RuleCharge};

use crate::policy_file;
use crate::terminal::Text;

#[derive(clap::Args)]
pub struct Args {
    /// The policy, as JSON or YAML
    policy: PathBuf,
    #[command(flatten)]
    request: request::Options,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let policy = policy_file::load(&args.policy)?.policy;
    let request = args.request.request(&policy)?;
    let mut plan = Plan::default();
    policy.plan(&request, &mut plan);
    let traces = policy.trace(&request);

    let mut lines = Vec::new();
    let paths: Vec<_> =
        traces.iter().filter(|it| !it.decodes_cookies).map(|it| &*it.path).collect();
    if paths.len() > 1 {
        lines.push(format!(
            "The request is held to the limits of each reading of its path: {}",
            paths.join(" and ")
        ));
        lines.push(String::new());
    }
    let mut others = Vec::new();
    for (index, rule) in policy.rules.iter().enumerate() {
        let is_bad = plan.bad_requests.iter().any(|bad| bad.rule == index);
        let charges: Vec<_> = plan.charges.iter().filter(|charge| charge.rule == index).collect();
        let (group, verdict) = match (is_bad, charges.is_empty(), rule.shadow) {
            (true, _, false) => (&mut lines, "answers 400"),
            (true, _, true) => (&mut lines, "would answer 400, but is in shadow mode"),
            (false, false, false) => (&mut lines, "applies"),
            (false, false, true) => (&mut lines, "applies in shadow mode"),
            (false, true, _) => (&mut others, "does not apply"),
        };
        group.push(format!("{}: {verdict}", rule.name));
        group.extend(reasons(&traces, index));
        if is_bad || !charges.is_empty() {
            group.extend(policy.rule_misses(&request, index).iter().map(|it| format!("  {it}")));
        }
        if is_bad && !traces.iter().any(|it| matches!(it.outcomes[index], Outcome::BadRequest(..)))
        {
            group.push(format!("  the readings of the request make more than {MAX_COUNTERS} keys"));
        }
        for charge in charges.into_iter().filter(|_| !is_bad) {
            group.push(format!("  key    {}", policy.describe_key(&request, charge)));
            group.extend(terms(charge, rule.fleet));
        }
    }
    if plan.charges.is_empty() && plan.bad_requests.is_empty() {
        lines.push("No rule applies.".into());
    } else if let misses @ [_, ..] = &policy.exempt_misses(&request)[..] {
        lines.extend([String::new(), "The request is not exempt.".into()]);
        lines.extend(misses.iter().map(|it| format!("  {it}")));
    }
    if !others.is_empty() {
        lines.push(String::new());
    }

    let mut out = BufWriter::new(io::stdout().lock());
    lines.iter().chain(&others).try_for_each(|line| writeln!(out, "{}", Text(line)))?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn reasons(traces: &[Trace], rule: usize) -> Vec<String> {
    let readings_agree =
        traces.iter().all(|trace| trace.outcomes[rule] == traces[0].outcomes[rule]);
    let shown = if readings_agree { &traces[..1] } else { traces };
    let lines = shown.iter().flat_map(|trace| {
        let cookies = if trace.decodes_cookies { ", with cookies decoded" } else { "" };
        let reading =
            if readings_agree { String::new() } else { format!("as {}{cookies}: ", trace.path) };
        let reasons = match &trace.outcomes[rule] {
            Outcome::Applies(None) if readings_agree => Vec::new(),
            outcome => describe(outcome),
        };
        reasons.into_iter().map(move |reason| format!("  {reading}{reason}"))
    });
    lines.collect()
}

fn describe(outcome: &Outcome) -> Vec<String> {
    vec![match outcome {
        Outcome::NoMatch(obstacles) => return obstacles.clone(),
        Outcome::Exempt(position) => format!("exempt[{position}] matches"),
        Outcome::Unless(position) => format!("unless[{position}] matches"),
        Outcome::Skipped(source) => format!("{source} is absent, and on_missing_key is skip"),
        Outcome::BadRequest(source, BadRequestCause::Missing) => {
            format!("{source} is absent, and on_missing_key is reject")
        }
        Outcome::BadRequest(source, BadRequestCause::TooManyValues) => {
            format!("the values of {source} make more than {MAX_KEY_VALUES} keys")
        }
        Outcome::BadRequest(source, BadRequestCause::NotANumber) => {
            format!("{source} gives the cost, and is not a plain decimal number")
        }
        Outcome::Preflight => "a CORS preflight, which is counted apart from other requests".into(),
        Outcome::Applies(Some(position)) => format!("overrides[{position}] matches"),
        Outcome::Applies(None) => "the rule matches, with no override".into(),
    }]
}

fn terms(charge: &RuleCharge, is_fleet: bool) -> Vec<String> {
    let scope = if is_fleet { ", across the fleet" } else { "" };
    let mut lines: Vec<_> =
        charge.limits.iter().map(|it| format!("  limit  {}{scope}", describe_limit(it))).collect();
    match (&charge.cost_header, charge.cost) {
        _ if lines.is_empty() => lines.push("  limit  none".into()),
        (Some(header), cost) => {
            lines.push(format!("  cost   {cost}, then what the response's {header} says"))
        }
        (None, 1) => {}
        (None, cost) => lines.push(format!("  cost   {cost}")),
    }
    lines
}
