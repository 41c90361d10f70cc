//! Why a request does not get an exemption or an override that it comes close to.

use super::text::shown;
use super::trace::shortfall;
use crate::policy::Policy;
use crate::policy::matching::{Condition, Match, Purpose};
use crate::policy::reader::Reader;
use crate::request::Request;

/// The most items of one list that are explained.
const SHOWN: usize = 3;

/// One match that the request fails.
struct Miss {
    position: usize,
    /// How much of the match holds: 0 if none of it does.
    nearness: usize,
    reason: Option<String>,
}

impl Policy {
    /// Why the request fails the items of `exempt` that it comes closest to.
    pub fn exempt_misses(&self, request: &impl Request) -> Vec<String> {
        let mut misses = Vec::new();
        self.each_reading(request, &mut |reader| {
            judge(&reader.policy.exempt.matches, reader, &mut misses)
        });
        closest("exempt", misses, 0)
    }

    /// The same for a rule's `unless` and `overrides`, of which only those that partly hold are given.
    pub fn rule_misses(&self, request: &impl Request, rule: usize) -> Vec<String> {
        let (mut unless, mut overrides) = (Vec::new(), Vec::new());
        self.each_reading(request, &mut |reader| {
            let policy = reader.policy;
            if policy
                .matches_of(rule)
                .iter()
                .any(|it| it.failing_condition(Purpose::Limit, reader).is_none())
            {
                judge(&policy.compiled_rules[rule].unless.matches, reader, &mut unless);
                judge(&policy.compiled_rules[rule].overrides.matches, reader, &mut overrides);
            }
        });
        for (miss, candidate) in
            overrides.iter_mut().zip(&self.compiled_rules[rule].overrides.matches)
        {
            miss.position = candidate.owner;
        }
        // Nothing from the first override that holds onwards could have been chosen instead.
        if let Some(chosen) =
            overrides.iter().find(|miss| miss.reason.is_none()).map(|it| it.position)
        {
            overrides.retain(|miss| miss.position < chosen);
        }
        [closest("unless", unless, 1), closest("overrides", overrides, 1)].concat()
    }
}

/// Adds what one reading shows to `misses`, which has an entry for each match.
fn judge<'a>(matches: &'a [Match], reader: &mut Reader<'a>, misses: &mut Vec<Miss>) {
    let is_as_sent = misses.is_empty();
    for (position, candidate) in matches.iter().enumerate() {
        if is_as_sent {
            misses.push(Miss { position, nearness: 0, reason: None });
        }
        let miss = &mut misses[position];
        let failing_condition = candidate.failing_condition(Purpose::Exemption, reader);
        let mut conditions = candidate.conditions.iter();
        let held = conditions.position(|it| {
            failing_condition.is_some_and(|failing_condition| std::ptr::eq(it, failing_condition))
        });
        miss.nearness = miss.nearness.max(held.unwrap_or(usize::MAX));
        let Some(condition) = failing_condition.filter(|_| miss.reason.is_none()) else { continue };
        let mut reason = shortfall(condition, reader);
        match condition {
            Condition::Value(source, test) if test.holds(*source, Purpose::Limit, reader) => {
                reason += " in each of its values";
                miss.nearness = usize::MAX;
            }
            Condition::Path(_) | Condition::PathRegex(_) if !is_as_sent => {
                reason = format!("as some servers read it, {reason}");
            }
            _ if !is_as_sent => reason = format!("as {}, {reason}", shown(reader.path())),
            _ => {}
        }
        miss.reason = Some(reason);
    }
}

fn closest(list: &str, mut misses: Vec<Miss>, least_nearness: usize) -> Vec<String> {
    misses.sort_by_key(|miss| std::cmp::Reverse(miss.nearness));
    let near = misses.into_iter().filter(|miss| miss.nearness >= least_nearness);
    let lines = near.filter_map(|miss| {
        Some(format!("{list}[{}] does not match: {}", miss.position, miss.reason?))
    });
    lines.take(SHOWN).collect()
}
