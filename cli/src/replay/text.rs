//! The report on a terminal.

use std::io::{self, Write};

use super::phrases::{self, count, counted, share};
use super::report::{Report, RuleReport};
use crate::terminal::Text;

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Report { requests, rejected, would_reject, from, to, .. } = report;
    let policy = Text(&report.policy);
    writeln!(out, "Policy {policy}: {} from {from} to {to}", counted(*requests, "request"))?;
    write!(out, "  {} rejected ({})", count(*rejected), share(*rejected, *requests))?;
    if report.rules.iter().any(|rule| rule.shadow) {
        write!(out, "; shadow rules would reject {} more", count(*would_reject))?;
    }
    writeln!(out)?;
    write_notes(out, &phrases::notes(report))?;
    report.rules.iter().try_for_each(|rule| write_rule(out, rule))
}

/// What would be lost when standard output has the decisions in place of the report.
pub fn write_notes_alone(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let of_rules = report.rules.iter().flat_map(|rule| {
        rule.warnings.iter().map(|warning| format!("rule {}: {warning}", rule.name))
    });
    let mut notes = phrases::notes(report).into_iter().chain(of_rules);
    notes.try_for_each(|note| writeln!(out, "note: {}", Text(&note)))
}

fn write_notes(out: &mut impl Write, notes: &[String]) -> io::Result<()> {
    notes.iter().try_for_each(|note| writeln!(out, "  note: {}", Text(note)))
}

fn write_rule(out: &mut impl Write, rule: &RuleReport) -> io::Result<()> {
    let mode = if rule.shadow { " (shadow)" } else { "" };
    writeln!(out, "\nRule {}{mode}", Text(&rule.name))?;
    if rule.matched == 0 {
        writeln!(out, "  matched no request")?;
    } else {
        let (requests, clients) =
            (counted(rule.matched, "request"), counted(rule.clients, "client"));
        writeln!(out, "  matched {requests} from {clients}")?;
        let (label, share) = (phrases::rejected_label(rule), share(rule.rejected, rule.matched));
        let clients = counted(rule.clients_rejected, "client");
        write!(out, "  {label} {} ({share}) from {clients}", count(rule.rejected))?;
        for (number, label) in phrases::rare_counts(rule) {
            write!(out, "; {} {label}", count(number))?;
        }
        writeln!(out)?;
    }
    write_notes(out, &rule.warnings)?;
    write_table(out, phrases::LIMIT_COLUMNS, phrases::limit_rows(rule))?;
    write_table(out, phrases::client_columns(rule), phrases::client_rows(rule))
}

fn write_table(out: &mut impl Write, columns: [&str; 4], rows: Vec<[String; 4]>) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let escaped = rows.iter().map(|row| row.each_ref().map(|cell| Text(cell).to_string()));
    let rows: Vec<_> = std::iter::once(columns.map(String::from)).chain(escaped).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = [0, 1, 2, 3].map(width);
    writeln!(out)?;
    for [name, numbers @ ..] in &rows {
        write!(out, "  {name:<0$}", widths[0])?;
        for (number, width) in numbers.iter().zip(&widths[1..]) {
            write!(out, "  {number:>width$}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}
