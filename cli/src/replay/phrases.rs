//! The wording that the text report and the page share.

use std::time::Duration;

use indicatif::HumanCount;
use jiff::Timestamp;
use tidegate::time::{self, DAY, Millis};

use super::report::{Report, RuleReport, Skipped};

pub const LIMIT_COLUMNS: [&str; 4] =
    ["Limit", "Clients", "Least to reject nobody", "Least to reject only the top 1%"];

pub fn count(number: u64) -> String {
    HumanCount(number).to_string()
}

/// Such as "1 request" and "1,200 requests".
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// A percentage that never rounds to none or all when it is not.
pub fn share(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole as f64 {
        _ if part == 0 => "0%".into(),
        _ if part == whole => "100%".into(),
        ..0.1 => "<0.1%".into(),
        99.9.. => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

pub fn span(span: Millis) -> String {
    match span {
        _ if span > Millis::ZERO && span.0.is_multiple_of(DAY.0) => {
            format!("{}d", span.0 / DAY.0)
        }
        _ => humantime::format_duration(Duration::from_millis(span.0)).to_string(),
    }
}

pub fn instant(time: time::Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.0 as i64).unwrap_or(Timestamp::MAX)
}

pub fn rejected_label(rule: &RuleReport) -> &'static str {
    if rule.shadow { "would reject" } else { "rejected" }
}

/// The counts of a rule that are usually zero, where they are not.
pub fn rare_counts(rule: &RuleReport) -> impl Iterator<Item = (u64, &'static str)> {
    [(rule.banned, "under a ban"), (rule.bad_requests, "with status 400"), (rule.delayed, "held")]
        .into_iter()
        .filter(|(number, _)| *number > 0)
}

pub fn limit_rows(rule: &RuleReport) -> Vec<[String; 4]> {
    let least = |limit: Option<u64>| limit.map_or("needs a larger burst".into(), count);
    let rows = rule.limits.iter().map(|limit| {
        let (nobody, top) = (limit.least_for_nobody, limit.least_for_top_percent);
        [limit.description.clone(), count(limit.clients), least(nobody), least(top)]
    });
    rows.collect()
}

pub fn client_columns(rule: &RuleReport) -> [&'static str; 4] {
    ["Hit hardest", "Requests", if rule.shadow { "Would reject" } else { "Rejected" }, "Share"]
}

pub fn client_rows(rule: &RuleReport) -> Vec<[String; 4]> {
    let rows = rule.hit_hardest.iter().map(|client| {
        let share = share(client.rejected, client.requests);
        [client.key.clone(), count(client.requests), count(client.rejected), share]
    });
    rows.collect()
}

/// What to know about the logs as a whole.
pub fn notes(report: &Report) -> Vec<String> {
    let skipped = report.skipped.iter().map(|Skipped { lines, reason, first_file, first_line }| {
        let lines = counted(*lines, "line");
        format!("skipped {lines} {reason}; the first is line {first_line} of {first_file}")
    });
    skipped.chain(report.warnings.iter().cloned()).collect()
}
