//! Puts what the passes found into one report.

use anyhow::Result;
use tidegate::digest::Digest;
use tidegate::policy::{Plan, Policy};

use super::clients::{Clients, Hit};
use super::entry::Entry;
use super::format::timestamp;
use super::gaps;
use super::phrases::{count, counted, instant};
use super::proxy::MAX_IN_FLIGHT;
use super::report::{Client, Report, RuleReport, Skipped};
use super::simulation::Summary;
use super::traffic::Traffic;

const MAX_KEY_CHARACTERS: usize = 200;

pub fn add_clients(
    rules: &mut [RuleReport],
    clients: Vec<Clients>,
    policy: &Policy,
    traffic: &mut Traffic,
) -> Result<()> {
    for (rule, mut clients) in rules.iter_mut().zip(clients) {
        for Hit { rejected, requests, client, example } in clients.take_hit_hardest() {
            let record = traffic.entries.record_at(example)?;
            let key = key_text(policy, client, &Entry::decode(&record, &traffic.fields));
            rule.hit_hardest.push(Client { key, requests, rejected });
        }
        (rule.clients, rule.clients_rejected) = (clients.count, clients.rejected);
        rule.limits = clients.limits;
    }
    Ok(())
}

/// The limiter knows a client only by a hash, so its name comes from one of its requests.
fn key_text(policy: &Policy, client: Digest, request: &Entry) -> String {
    let mut plan = Plan::default();
    policy.plan(request, &mut plan);
    let charge = plan.charges.iter().find(|charge| charge.client == client);
    let text = charge.map(|charge| policy.describe_key(request, charge)).unwrap_or_default();
    match text.char_indices().nth(MAX_KEY_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

pub fn report(
    policy: &Policy,
    files: Vec<String>,
    traffic: &Traffic,
    mut summary: Summary,
) -> Report {
    for (index, rule) in summary.rules.iter_mut().enumerate() {
        rule.warnings = gaps::of_rule(policy, index, rule.has_slots, traffic);
    }
    let mut warnings = gaps::of_policy(policy, traffic);
    if summary.evicted > 0 {
        warnings.push(format!(
            "max_memory ran out, so {} dropped, as in a proxy; some clients started afresh",
            counted(summary.evicted, "live counter"),
        ));
    }
    if summary.ended_early > 0 {
        warnings.push(format!(
            "more than {} requests were in flight at once, so {} ended early",
            count(MAX_IN_FLIGHT as u64),
            count(summary.ended_early),
        ));
    }
    let totals = &traffic.totals;
    let skipped = traffic.skipped.iter().map(|(skip, &(lines, first))| Skipped {
        lines,
        reason: skip.reason(),
        first_file: files[first.file].clone(),
        first_line: first.line,
    });
    Report {
        policy: policy.name.clone(),
        skipped: skipped.collect(),
        files,
        from: instant(timestamp(totals.earliest)).to_string(),
        to: instant(timestamp(totals.latest)).to_string(),
        requests: totals.requests,
        rejected: summary.rejected,
        would_reject: summary.would_reject,
        out_of_order: totals.out_of_order,
        warnings,
        rules: summary.rules,
        timeline: summary.timeline,
    }
}
