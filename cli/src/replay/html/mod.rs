//! The report as one page that needs no script and nothing from outside.

mod chart;

use std::fmt::{self, Write as _};
use std::io::{self, Write};

use super::phrases::{self, count, share};
use super::report::{Report, RuleReport};
use crate::terminal::Text;

/// Displays users' text so that it cannot become markup, in an element or a quoted attribute.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text(self.0).to_string().chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(out, "&#{};", u32::from(character)),
            _ => out.write_char(character),
        })
    }
}

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let (policy, style) = (Escaped(&report.policy), include_str!("page.css"));
    let files = report.files.join(", ");
    let (files, from, to) = (Escaped(&files), &report.from, &report.to);
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tidegate replay: {policy}</title>
<style>{style}</style>
<header><p>Tidegate replay</p><h1>{policy}</h1><p>{files} · {from} to {to}</p></header>
<section><h2>All requests</h2>"#
    )?;
    let mut figures = vec![
        (count(report.requests), "requests".into()),
        (count(report.rejected), format!("rejected, {}", share(report.rejected, report.requests))),
    ];
    if report.rules.iter().any(|rule| rule.shadow) {
        figures.push((count(report.would_reject), "more that shadow rules would reject".into()));
    }
    write_figures(out, &figures)?;
    write_notes(out, &phrases::notes(report))?;
    chart::write(out, &report.timeline, "rejected")?;
    writeln!(out, "</section>")?;
    report.rules.iter().try_for_each(|rule| write_rule(out, rule))?;
    writeln!(out, "</html>")
}

fn write_rule(out: &mut impl Write, rule: &RuleReport) -> io::Result<()> {
    let (class, mode) = if rule.shadow { ("shadow", "shadow rule") } else { ("enforce", "rule") };
    writeln!(
        out,
        r#"<section class="{class}"><h2>{} <small>{mode}</small></h2>"#,
        Escaped(&rule.name)
    )?;
    let label = phrases::rejected_label(rule);
    let mut figures = vec![
        (count(rule.matched), "matched".into()),
        (count(rule.rejected), format!("{label}, {}", share(rule.rejected, rule.matched))),
        (count(rule.clients), "clients".into()),
        (count(rule.clients_rejected), "clients hit".into()),
    ];
    figures.extend(phrases::rare_counts(rule).map(|(number, label)| (count(number), label.into())));
    write_figures(out, &figures)?;
    write_notes(out, &rule.warnings)?;
    if rule.matched > 0 {
        chart::write(out, &rule.timeline, label)?;
    }
    writeln!(out, r#"<div class="tables">"#)?;
    write_table(out, phrases::LIMIT_COLUMNS, &phrases::limit_rows(rule))?;
    write_table(out, phrases::client_columns(rule), &phrases::client_rows(rule))?;
    writeln!(out, "</div></section>")
}

fn write_figures(out: &mut impl Write, figures: &[(String, String)]) -> io::Result<()> {
    write!(out, r#"<ul class="figures">"#)?;
    figures
        .iter()
        .try_for_each(|(number, label)| write!(out, "<li><b>{number}</b>{}", Escaped(label)))?;
    writeln!(out, "</ul>")
}

fn write_notes(out: &mut impl Write, notes: &[String]) -> io::Result<()> {
    notes.iter().try_for_each(|note| writeln!(out, r#"<p class="note">{}</p>"#, Escaped(note)))
}

fn write_table(out: &mut impl Write, columns: [&str; 4], rows: &[[String; 4]]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    write!(out, "<table><tr>")?;
    columns.iter().try_for_each(|column| write!(out, "<th>{column}</th>"))?;
    for row in rows {
        write!(out, "\n<tr>")?;
        row.iter().try_for_each(|cell| write!(out, "<td>{}</td>", Escaped(cell)))?;
    }
    writeln!(out, "</table>")
}
