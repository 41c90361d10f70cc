//! Limits, conditions and values in words.

use crate::algorithm::{Algorithm, Align, Limit, Window};
use crate::policy::Policy;
use crate::policy::load::{algorithm_name, span_text};
use crate::policy::matching::{Condition, Test};
use crate::policy::pattern::Pattern;
use crate::time::DAY;

/// Such as "10 per 1s (token_bucket, burst 20)".
pub fn describe_limit(limit: &Limit) -> String {
    let window = match limit.window() {
        _ if limit.limit == 0 => return "0, which rejects everything".into(),
        Window::Span(span) => format!("per {}", span_text(span)),
        Window::Month => "per month".into(),
        Window::None => "in flight".into(),
    };
    let mut details = vec![algorithm_name(limit.algorithm()).to_owned()];
    match limit.align() {
        Align::Clock if limit.utc_offset == 0 => {}
        Align::Clock => {
            let sign = if limit.utc_offset < 0 { '-' } else { '+' };
            let minutes = limit.utc_offset.unsigned_abs();
            details.push(format!("at UTC{sign}{:02}:{:02}", minutes / 60, minutes % 60));
        }
        Align::FirstRequest => details.push("from the first request".into()),
        Align::Staggered => details.push("staggered".into()),
    }
    let is_on_the_clock =
        (limit.algorithm(), limit.align()) == (Algorithm::FixedWindow, Align::Clock);
    if is_on_the_clock && limit.span().0.is_multiple_of(7 * DAY.0) {
        details.push("from Monday".into());
    }
    if let Some(burst) = limit.burst.filter(|_| limit.algorithm() == Algorithm::TokenBucket) {
        details.push(format!("burst {burst}"));
    }
    if limit.max_delay.0 > 0 {
        details.push(format!("held up to {}", span_text(limit.max_delay)));
    }
    format!("{} {window} ({})", limit.limit, details.join(", "))
}

/// Bytes that are not UTF-8 show as escapes.
pub(super) fn shown(value: &[u8]) -> String {
    value
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}

pub(super) fn quoted(value: &[u8]) -> String {
    format!("\"{}\"", shown(value))
}

/// A regex without the anchors that the loader puts around it.
pub(super) fn as_written(regex: &regex_lite::Regex) -> &str {
    &regex.as_str()["^(?:".len()..regex.as_str().len() - ")$".len()]
}

/// The source that a condition is on.
pub(super) fn subject<'a>(condition: &Condition, policy: &'a Policy) -> &'a str {
    match condition {
        Condition::Path(_) | Condition::PathRegex(_) => "path",
        Condition::Address(_) => "ip",
        Condition::Value(source, _) => &policy.sources[*source].text,
    }
}

/// What a condition asks for, naming at most `most` of its alternatives.
pub(super) fn demand(condition: &Condition, most: usize) -> String {
    let texts =
        |patterns: &[Pattern]| patterns.iter().map(|it| quoted(it.text.as_bytes())).collect();
    let members = |members: Vec<&[u8]>| members.into_iter().map(quoted).collect();
    let (lead, mut options): (_, Vec<String>) = match condition {
        Condition::Path(paths) if paths.patterns().iter().any(|it| it.is_prefix) => {
            ("under ", texts(paths.patterns()))
        }
        Condition::Path(paths) => ("", texts(paths.patterns())),
        Condition::PathRegex(regexes) => (
            "covered by the regex ",
            regexes.iter().map(|it| quoted(it.1.text.as_bytes())).collect(),
        ),
        Condition::Address(ranges) => {
            ("in ", ranges.all().map(|(net, _)| net.to_string()).collect())
        }
        Condition::Value(_, Test::Present(true)) => return "present".into(),
        Condition::Value(_, Test::Present(false)) => return "absent".into(),
        Condition::Value(_, Test::OneOf(set)) => ("", members(set.members())),
        Condition::Value(_, Test::Host(set)) => (
            "",
            set.members().into_iter().map(|host| quoted(host).replacen("\".", "\"*.", 1)).collect(),
        ),
        Condition::Value(_, Test::Contains(set)) => {
            ("a value with the item or word ", members(set.members()))
        }
        Condition::Value(_, Test::Prefix(set, _)) => ("led by ", members(set.members())),
        Condition::Value(_, Test::Regex(regexes)) => (
            "covered by the regex ",
            regexes.iter().map(|it| quoted(as_written(it).as_bytes())).collect(),
        ),
    };
    options.sort();
    options.dedup();
    if options.len() > most {
        let others = options.split_off(most).len();
        options.push(format!("{others} more"));
    }
    format!("{lead}{}", options.join(" or "))
}
