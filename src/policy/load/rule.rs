//! A rule as a policy writes it.

use std::ops::RangeInclusive;

use super::grammar::{BanFields, CountFields, JitterFields, OverrideFields, RuleFields};
use super::matches::{self, Role, Templates};
use super::node::Node;
use super::sources::Sources;
use super::units::MAX_DELAY;
use super::{grammar, response, terms};
use crate::algorithm::{Algorithm, MAX_WINDOW};
use crate::digest::Digest;
use crate::policy::key::{Key, OnMissingKey};
use crate::policy::matching::{Match, MatchList, Purpose};
use crate::policy::planner::CompiledRule;
use crate::policy::preflight;
use crate::policy::source::SourceId;
use crate::policy::terms::{Cost, Terms};
use crate::policy::{Ban, Jitter, Response, Rule};
use crate::time::Millis;

const MAX_KEY_SOURCES: usize = 16;
const MAX_OVERRIDES: usize = 200_000;

/// What a rule takes from the policy around it.
pub struct Inherited {
    pub policy: Digest,
    pub shadow: bool,
    pub has_redis: bool,
    pub response: Response,
}

pub struct Loaded {
    pub rule: Rule,
    pub matches: Vec<Match>,
    pub compiled: CompiledRule,
}

pub fn rule(node: &Node, position: usize, inherited: &Inherited, sources: &mut Sources) -> Loaded {
    let RuleFields {
        name,
        limits,
        matching,
        unless,
        key,
        on_missing_key: on_missing,
        overrides,
        cost,
        count,
        ban,
        jitter,
        scope,
        mode,
        response: reply,
    } = RuleFields::read(node);
    let name = name.and_then(|node| node.name()).unwrap_or_default();

    let before = node.problem_count();
    let matches = match matching {
        Some(node) => matches::list(&node, Role::Rule, 0, sources),
        None => vec![Match { owner: 0, conditions: Box::default(), sets_pattern: true }],
    };
    let patterns: Vec<_> = matches.iter().flat_map(Match::patterns).collect();
    let templates = (node.problem_count() == before).then_some(&patterns[..]);
    let unless = unless.map(|node| matches::list(&node, Role::Unless(templates), 0, sources));
    let key = match key {
        Some(node) => key_sources(&node, templates, sources),
        None => sources.parse("ip", node).into_iter().collect(),
    };
    let on_missing =
        on_missing.and_then(|it| it.choice(&grammar::ON_MISSING_KEY)).unwrap_or(OnMissingKey::Ip);

    let before = node.problem_count();
    let terms = Terms {
        limits: limits.map(|node| terms::limits(&node, sources)).unwrap_or_default(),
        cost: cost
            .and_then(|node| terms::cost(&node, templates, sources))
            .unwrap_or(Cost::fixed(1)),
    };
    terms::check_cost(&cost.unwrap_or(*node), &terms);
    let (override_matches, override_terms) =
        overrides.map(|node| load_overrides(&node, &terms, templates, sources)).unwrap_or_default();
    if let Some(limits) = limits.filter(|_| node.problem_count() == before) {
        check_use(&limits, [cost, count], override_terms.iter().chain([&terms]));
    }

    let fleet = scope.and_then(|node| match node.choice(&grammar::SCOPE_IS_FLEET)? {
        true if !inherited.has_redis => {
            node.refuse("`fleet` needs Redis; add `redis` to the policy, or use `proxy`")
        }
        fleet => Some(fleet),
    });
    let mut response = inherited.response.clone();
    if let Some(node) = reply {
        response::apply(&node, &mut response);
    }
    response::settle_content_type(&mut response);

    let rule = Rule {
        shadow: mode.and_then(|node| is_shadow(&node)).unwrap_or(inherited.shadow),
        fleet: fleet.unwrap_or(inherited.has_redis),
        is_global: key.is_empty(),
        varies: !override_terms.is_empty()
            || !terms.limits.sourced.is_empty()
            || !terms.cost.is_fixed(),
        count: count.and_then(|node| statuses(&node)),
        ban: ban.and_then(|node| load_ban(&node)),
        jitter: jitter.and_then(|node| load_jitter(&node)),
        response,
        name,
    };
    let compiled = CompiledRule {
        position,
        preflight_limits: (!matches.iter().any(|it| matches::names_options(it, sources)))
            .then(|| preflight::highest_limits(&terms, &override_terms)),
        unless: MatchList::new(unless.unwrap_or_default(), Purpose::Exemption, &sources.list),
        key: Key::new(inherited.policy, &rule.name, key, on_missing, &sources.list),
        terms,
        overrides: MatchList::new(override_matches, Purpose::Exemption, &sources.list),
        override_terms,
    };
    Loaded { rule, matches, compiled }
}

pub fn is_shadow(mode: &Node) -> Option<bool> {
    mode.choice(&grammar::MODE_IS_SHADOW)
}

fn key_sources(node: &Node, templates: Templates, sources: &mut Sources) -> Vec<SourceId> {
    let mut key = Vec::new();
    for item in &node.items_up_to(MAX_KEY_SOURCES) {
        match item.text().and_then(|text| matches::source(&text, item, templates, sources)) {
            Some(source) if key.contains(&source) => item.report("is in the key twice; keep one"),
            source => key.extend(source),
        }
    }
    key
}

fn load_overrides(
    node: &Node,
    base: &Terms,
    templates: Templates,
    sources: &mut Sources,
) -> (Vec<Match>, Vec<Terms>) {
    let (mut all_matches, mut all_terms) = (Vec::new(), Vec::new());
    for (index, item) in node.items_up_to(MAX_OVERRIDES).iter().enumerate() {
        let before = item.problem_count();
        let OverrideFields { matching, limits, cost } = OverrideFields::read(item);
        if limits.or(cost).is_none() && item.problem_count() == before {
            item.report("changes nothing; add `limits` or `cost` (\"limits\": [] is unlimited)");
        }
        if let Some(node) = matching {
            all_matches.extend(matches::list(&node, Role::Override(templates), index, sources));
        }
        let terms = Terms {
            limits: limits
                .map_or_else(|| base.limits.clone(), |node| terms::limits(&node, sources)),
            cost: cost
                .and_then(|node| terms::cost(&node, templates, sources))
                .unwrap_or_else(|| base.cost.clone()),
        };
        if let Some(node) = cost.or(limits) {
            terms::check_cost(&node, &terms);
        }
        if let Some(cost) = cost.filter(|_| item.problem_count() == before) {
            check_concurrency(&cost, &mut [&terms].into_iter());
        }
        all_terms.push(terms);
    }
    (all_matches, all_terms)
}

/// Refuses a rule that limits nobody, and those of `fields` that none of its limits would use.
fn check_use<'a>(
    limits: &Node,
    fields: [Option<Node>; 2],
    all: impl Iterator<Item = &'a Terms> + Clone,
) {
    if all.clone().all(|terms| terms.limits.written.is_empty()) {
        limits.report(
            "the rule limits nobody; add a limit such as {\"limit\": 100, \"window\": \"1m\"}",
        );
    }
    fields.iter().flatten().for_each(|field| check_concurrency(field, &mut all.clone()));
}

fn check_concurrency(field: &Node, all: &mut dyn Iterator<Item = &Terms>) {
    let mut limits = all.flat_map(|terms| terms.limits.written.iter()).peekable();
    if limits.peek().is_some() && limits.all(|limit| limit.algorithm() == Algorithm::Concurrency) {
        field.report("concurrency counts requests in flight, and ignores this field; remove it, or add a limit with a window");
    }
}

fn statuses(node: &Node) -> Option<Vec<RangeInclusive<u16>>> {
    let CountFields { status } = CountFields::read(node);
    let status = status?;
    let range = |item: &Node| match item.text()?.trim().to_ascii_lowercase().as_bytes() {
        [class @ b'1'..=b'5', b'x', b'x'] => {
            let first = u16::from(class - b'0') * 100;
            Some(first..=first + 99)
        }
        _ if item.as_number().is_some() => item.integer(100, 599).map(|it| it as u16..=it as u16),
        _ => item.expected("a status such as 401, or a class such as \"5xx\""),
    };
    Some(status.alternatives().iter().filter_map(range).collect())
}

fn load_ban(node: &Node) -> Option<Ban> {
    let BanFields { after, within, duration } = BanFields::read(node);
    let after = after.and_then(|node| node.integer(1, 1_000));
    let [within, duration] = [within, duration].map(|node| node?.duration(Millis(1), MAX_WINDOW));
    Some(Ban { after: after?, within: within?, duration: duration? })
}

fn load_jitter(node: &Node) -> Option<Jitter> {
    let JitterFields { fraction, max_delay } = JitterFields::read(node);
    let fraction = fraction.and_then(|node| {
        let share = node.as_number().filter(|share| (0.0..=1.0).contains(share));
        share.or_else(|| node.expected("a share from 0 to 1, such as 0.1"))
    });
    let max_delay = max_delay.and_then(|node| node.duration(Millis(1), MAX_DELAY));
    Some(Jitter { fraction: fraction?, max_delay: max_delay? })
}
