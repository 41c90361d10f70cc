//! What a valid policy's author is unlikely to have meant.

use std::collections::{HashMap, HashSet};

use serde_json::json;

use super::overlap::{conflict, covers};
use super::text::{as_written, demand, subject};
use crate::policy::matching::{Condition, Match, Test};
use crate::policy::{Policy, Problem, SourceKind};
use crate::time::DAY;

/// A match is compared in full with this many at the head of a list, which keeps the work linear.
/// Exact repeats among overrides are found wherever they stand.
const COMPARED: usize = 64;

impl Policy {
    pub fn warnings(&self) -> Vec<Problem> {
        let mut warnings = Vec::new();
        let mut warn = |place: String, message: String| warnings.push(Problem { place, message });
        if self.rules.is_empty() {
            warn("rules".into(), "the list is empty, so nothing is limited; add a rule".into());
        } else if (0..self.rules.len()).all(|rule| self.lets_clients_choose_keys(rule)) {
            let message = "every key is chosen by the client, who gets a fresh counter by sending a new one; \
                           add a rule with \"key\": [\"ip\"], or verify the key before this filter";
            warn("rules".into(), message.into());
        }
        for message in self.exempt.matches.iter().flat_map(|it| self.slips(it)) {
            warn("exempt".into(), message);
        }
        let mut in_order: Vec<_> = (0..self.rules.len()).collect();
        in_order.sort_by_key(|&rule| self.compiled_rules[rule].position);
        // Rules inherit the policy's response, so each of its slips is told only once.
        let mut told = HashSet::new();
        for rule in in_order {
            let place = format!("rules[{}]", self.compiled_rules[rule].position);
            for message in self.rule_warnings(rule) {
                warn(place.clone(), message);
            }
            for message in self.rules[rule].response.unknown_placeholders() {
                if told.insert(message.clone()) {
                    warn(place.clone(), message);
                }
            }
            for (position, reason) in self.dead_overrides(rule) {
                warn(
                    format!("{place}.overrides[{position}]"),
                    format!("can never apply: {reason}"),
                );
            }
        }
        warnings
    }

    fn lets_clients_choose_keys(&self, rule: usize) -> bool {
        use SourceKind::{Cookie, Header, Param, Query};
        self.key_sources(rule)
            .iter()
            .any(|it| matches!(it.kind, Header(_) | Query(_) | Cookie(_) | Param(_)))
    }

    fn rule_warnings(&self, rule: usize) -> Vec<String> {
        let (settings, compiled, own) =
            (&self.rules[rule], &self.compiled_rules[rule], self.matches_of(rule));
        let mut messages = Vec::new();
        let reasons: Option<Vec<_>> = own.iter().map(|it| self.why_unreachable(rule, it)).collect();
        if let Some(reason) = reasons.and_then(|reasons| reasons.into_iter().next()) {
            messages.push(format!("can never apply: {reason}"));
        }
        let all_terms = compiled.override_terms.iter().chain([&compiled.terms]);
        let mut limits = all_terms.flat_map(|terms| terms.limits.written.iter());
        if !settings.fleet && limits.any(|limit| limit.limit > 0 && limit.span() >= DAY) {
            let fix = if self.redis.is_some() { "use \"scope\": \"fleet\"" } else { "add `redis`" };
            messages.push(format!("a quota of a day or more is kept apart in each proxy, and lost when it restarts; {fix}"));
        }
        if settings.ban.is_some() && settings.is_global {
            messages.push("with \"key\": [] a ban shuts out everybody; give the rule a key".into());
        }
        let all_matches =
            own.iter().chain(&compiled.unless.matches).chain(&compiled.overrides.matches);
        messages.extend(all_matches.flat_map(|it| self.slips(it)));
        messages
    }

    /// Conditions that are written as though they meant something else.
    fn slips(&self, candidate: &Match) -> Vec<String> {
        let mut messages = open_regexes(candidate);
        for condition in &candidate.conditions {
            if let Condition::Value(
                source,
                Test::OneOf(set) | Test::Prefix(set, _) | Test::Contains(set),
            ) = condition
            {
                // Real values of `Accept` and its relatives have stars.
                if !self.sources[*source].text.starts_with("header:accept") {
                    let mut members = set.members();
                    members.sort_unstable();
                    messages.extend(members.into_iter().filter_map(false_wildcard));
                }
            }
        }
        messages
    }

    /// Why no request that satisfies `candidate` is charged to the rule.
    fn why_unreachable(&self, rule: usize, candidate: &Match) -> Option<String> {
        if let Some(condition) = conflict(candidate, candidate, &self.sources) {
            return Some(format!(
                "its conditions on {} exclude each other; remove one",
                subject(condition, self)
            ));
        }
        let lists = [("exempt", &self.exempt), ("unless", &self.compiled_rules[rule].unless)];
        lists.into_iter().find_map(|(name, list)| {
            let position =
                list.matches.iter().take(COMPARED).position(|it| covers(it, candidate))?;
            Some(format!("{name}[{position}] covers all that it matches; narrow that"))
        })
    }

    fn dead_overrides(&self, rule: usize) -> Vec<(usize, String)> {
        let all = &self.compiled_rules[rule].overrides.matches;
        let mut first_owners = HashMap::new();
        let mut why_dead = |candidate: &Match| {
            let first = *first_owners.entry(self.spelling(candidate)).or_insert(candidate.owner);
            let mut earlier = all.iter().take(COMPARED).take_while(|it| it.owner < candidate.owner);
            let winner = earlier.find(|it| covers(it, candidate)).map_or(first, |it| it.owner);
            if winner != candidate.owner {
                return Some(format!(
                    "overrides[{winner}] comes first and covers all that it matches; put the narrower one first"
                ));
            }
            let conflicts: Option<Vec<_>> = self
                .matches_of(rule)
                .iter()
                .map(|own| conflict(candidate, own, &self.sources))
                .collect();
            match conflicts.as_deref() {
                Some([condition, ..]) => Some(format!(
                    "the rule's own `match` excludes this {}; widen that",
                    subject(condition, self)
                )),
                _ => self.why_unreachable(rule, candidate),
            }
        };
        let dead = all.chunk_by(|one, other| one.owner == other.owner).filter_map(|matches| {
            let reasons: Vec<_> = matches.iter().map(&mut why_dead).collect();
            Some((
                matches[0].owner,
                reasons.into_iter().collect::<Option<Vec<_>>>()?.swap_remove(0),
            ))
        });
        dead.collect()
    }

    /// The same for matches that ask for the same.
    fn spelling(&self, candidate: &Match) -> Vec<(&str, String)> {
        let mut conditions: Vec<_> = candidate
            .conditions
            .iter()
            .map(|it| (subject(it, self), demand(it, usize::MAX)))
            .collect();
        conditions.sort();
        conditions
    }
}

/// Regexes that are written as though they searched the text.
fn open_regexes(candidate: &Match) -> Vec<String> {
    let regexes = candidate.conditions.iter().flat_map(|condition| match condition {
        Condition::PathRegex(regexes) => regexes.iter().map(|entry| &entry.0).collect(),
        Condition::Value(_, Test::Regex(regexes)) => regexes.iter().collect(),
        _ => Vec::new(),
    });
    let is_open = |text: &&str| match (text.starts_with('^'), text.ends_with('$')) {
        (true, false) => !text.ends_with(".*") && !text.ends_with(".+"),
        (false, true) => !text.starts_with(['/', '.', '(', '[']),
        _ => false,
    };
    let open = regexes.map(as_written).filter(is_open);
    open.map(|text| format!("the regex \"{text}\" is anchored at one end, but must cover the whole text; add `.*` or an anchor at the other")).collect()
}

/// A value with a `*`, which matches only a real star.
fn false_wildcard(value: &[u8]) -> Option<String> {
    let text = str::from_utf8(value).ok()?;
    let fix = match text.split_once('*')? {
        ("", "") => json!({"present": true}),
        (start, "") => json!({"prefix": start}),
        _ => json!({"regex": Vec::from_iter(text.split('*').map(regex_lite::escape)).join(".*")}),
    };
    Some(format!(
        "the `*` in {} is no wildcard; write {fix}, or a regex with \\* for a real star",
        json!(text)
    ))
}
