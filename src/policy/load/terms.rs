//! Limits and costs as a policy writes them.

use super::grammar::{self, ALGORITHMS};
use super::grammar::{LimitFields, SourcedCostFields, SourcedLimitFields};
use super::matches::{self, Templates};
use super::node::Node;
use super::sources::{self, Sources};
use super::units::MAX_DELAY;
use crate::algorithm::{Algorithm, Align, Limit, MAX_AMOUNT, Window};
use crate::policy::source::{SourceId, SourceKind};
use crate::policy::terms::{Cost, Limits, Terms};
use crate::time::Millis;

/// In one list.
const MAX_LIMITS: usize = 16;

const COST_SOURCES: [&str; 7] =
    ["header", "query", "cookie", "param", "jwt", "property", "response_header"];

pub fn algorithm_name(algorithm: Algorithm) -> &'static str {
    ALGORITHMS.names[ALGORITHMS.values.iter().position(|&it| it == algorithm).unwrap_or(0)]
}

pub fn limits(node: &Node, sources: &mut Sources) -> Limits {
    let (mut written, mut sourced) = (Vec::<Limit>::new(), Vec::new());
    for item in &node.items_up_to(MAX_LIMITS) {
        let Some((limit, source)) = limit(item, sources) else { continue };
        if written
            .iter()
            .any(|it| (it.algorithm(), it.window()) == (limit.algorithm(), limit.window()))
        {
            item.report(
                "has the algorithm and window of an earlier limit in this list; keep the lower one",
            );
        }
        sourced.extend(source.map(|source| (written.len(), source)));
        written.push(limit);
    }
    Limits { written: written.into(), sourced }
}

fn limit(node: &Node, sources: &mut Sources) -> Option<(Limit, Option<SourceId>)> {
    use Algorithm::{Concurrency, FixedWindow, LeakyBucket, TokenBucket};

    let before = node.problem_count();
    let LimitFields { limit: amount, window, algorithm, align, utc_offset, burst, max_delay } =
        LimitFields::read(node);
    let is_complete = node.problem_count() == before;
    let amount = amount.and_then(|node| limit_amount(&node, sources));
    let span = window.map_or(Some(Window::None), |node| node.window());
    let alignment = align.map_or(Some(Align::Clock), |node| node.choice(&grammar::ALIGNS));
    let offset = utc_offset.and_then(|node| node.utc_offset());
    let capacity = burst.and_then(|node| node.integer(1, MAX_AMOUNT));
    let delay = max_delay.and_then(|node| node.duration(Millis::ZERO, MAX_DELAY));
    let algorithm = algorithm.map_or(Some(FixedWindow), |node| node.choice(&ALGORITHMS))?;
    let name = algorithm_name(algorithm);

    for (field, applies, users) in [
        (window, algorithm != Concurrency, "another algorithm"),
        (align, algorithm == FixedWindow, "fixed_window"),
        (utc_offset, algorithm == FixedWindow, "fixed_window"),
        (burst, algorithm == TokenBucket, "token_bucket"),
        (max_delay, matches!(algorithm, TokenBucket | LeakyBucket), "token_bucket or leaky_bucket"),
    ] {
        if let Some(field) = field.filter(|_| !applies && is_complete) {
            field.report(&format!("{name} ignores this field; remove it, or use {users}"));
        }
    }
    if let Some(window) = window.filter(|_| span == Some(Window::Month) && algorithm != Concurrency)
        && (algorithm != FixedWindow || alignment.is_some_and(|it| it != Align::Clock))
    {
        window.report(
            "a calendar month needs fixed_window aligned to the clock; use that, or \"30d\"",
        );
    }
    if let Some(field) = utc_offset.filter(|_| algorithm == FixedWindow)
        && alignment.is_some_and(|it| it != Align::Clock)
    {
        field.report(
            "moves only a window that is aligned to the clock; remove it, or remove `align`",
        );
    }
    if is_complete && amount != Some((0, None)) {
        if window.is_none() && algorithm != Concurrency {
            node.report("`window` is required; add one such as \"1m\"");
        }
        if algorithm == LeakyBucket && (max_delay.is_none() || delay == Some(Millis::ZERO)) {
            node.report("leaky_bucket needs a `max_delay` above 0, the longest that a request may be held; add one such as \"5s\"");
        }
    }
    let (amount, source) = amount?;
    let mut limit = Limit::new(algorithm, amount, span?, alignment?);
    limit.burst = capacity.or(limit.burst);
    limit.utc_offset = offset.unwrap_or(0);
    limit.max_delay = delay.unwrap_or_default();
    (node.problem_count() == before).then_some((limit, source))
}

fn limit_amount(node: &Node, sources: &mut Sources) -> Option<(u64, Option<SourceId>)> {
    if !node.is_object() {
        return Some((node.integer(0, MAX_AMOUNT)?, None));
    }
    let SourcedLimitFields { from, default } = SourcedLimitFields::read(node);
    let default = default.and_then(|node| node.integer(0, MAX_AMOUNT));
    let from = from?;
    let text = from.text()?;
    sources::check_family(&text, &from, &["jwt", "property"])?;
    let source = sources.parse(&text, &from)?;
    if !matches!(sources.kind(source), SourceKind::Jwt(_) | SourceKind::Property(..)) {
        return from.refuse("a client could choose its own limit; read it from a `jwt:` or `property:` source, or use `overrides`");
    }
    Some((default?, Some(source)))
}

pub fn cost(node: &Node, templates: Templates, sources: &mut Sources) -> Option<Cost> {
    if !node.is_object() {
        return node.integer(0, MAX_AMOUNT).map(Cost::fixed);
    }
    let SourcedCostFields { from, default } = SourcedCostFields::read(node);
    let default = default.map_or(Some(1), |node| node.integer(0, MAX_AMOUNT));
    let from = from?;
    let text = from.text()?;
    let (family, name) = sources::split(&text);
    if family == "response_header" {
        let name = sources::header_name(name).map_err(|fault| from.report(&fault)).ok()?;
        return Some(Cost { response_header: Some(name.into()), ..Cost::fixed(default?) });
    }
    sources::check_family(&text, &from, &COST_SOURCES)?;
    let source = matches::source(&text, &from, templates, sources)?;
    if name.is_empty() {
        return from.expected(
            "a source that can hold a number, such as \"header:NAME\" or \"response_header:NAME\"",
        );
    }
    Some(Cost { source: Some(source), ..Cost::fixed(default?) })
}

/// Reports, at `node`, a cost that cannot work with its limits.
pub fn check_cost(node: &Node, terms: &Terms) {
    let Terms { limits, cost } = terms;
    for limit in limits.written.iter() {
        let (amount, capacity) = (limit.amount(cost.amount), limit.capacity());
        if limit.algorithm() == Algorithm::LeakyBucket && !cost.is_fixed() {
            return node.report("leaky_bucket lets one request through at a time, so its cost cannot vary; use token_bucket with `max_delay`");
        }
        if cost.source.is_none() && capacity > 0 && amount > capacity {
            return node.report(&format!(
                "a cost of {amount} never fits in a limit that holds {capacity}; lower the cost or raise the limit, or write \"limit\": 0 to reject everything"
            ));
        }
    }
}
