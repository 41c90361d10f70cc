//! Matches as a policy writes them.

use std::net::IpAddr;

use ipnet::IpNet;
use regex_lite::Regex;

use super::grammar::{ConditionFields, MatchFields};
use super::node::{Node, quoted};
use super::sources::Sources;
use super::{paths, regexes};
use crate::policy::matching::{Condition, Match, Paths, Ranges, Test, ValueSet};
use crate::policy::pattern::Pattern;
use crate::policy::source::{SourceId, SourceKind};
use crate::request::{credentials, fields, property};

/// The longest value or prefix in a condition.
const MAX_VALUE_BYTES: usize = 8_192;

/// In a match the first covers the second, because frameworks run one handler for both.
const GET: &[u8] = b"GET";
const HEAD: &[u8] = b"HEAD";

/// The paths that `param` and `pattern` can refer to. `None` if some could not be read.
pub type Templates<'a> = Option<&'a [&'a Pattern]>;

/// Where a match stands.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    Rule,
    Exempt,
    Unless(Templates<'a>),
    Override(Templates<'a>),
}

/// A match, or a list of them.
pub fn list(node: &Node, role: Role, owner: usize, sources: &mut Sources) -> Vec<Match> {
    let items = match role {
        Role::Rule | Role::Override(_) => node.alternatives(),
        Role::Exempt | Role::Unless(_) => node.items(),
    };
    items.iter().map(|item| one(item, role, owner, sources)).collect()
}

fn one(node: &Node, role: Role, owner: usize, sources: &mut Sources) -> Match {
    let before = node.problem_count();
    let MatchFields { path, path_prefix, path_regex, method, host, route, ip, values } =
        MatchFields::read(node);
    let mut conditions = Vec::new();
    for (node, is_prefix) in [(path, false), (path_prefix, true)] {
        let Some(node) = node else { continue };
        let items = node.alternatives();
        let patterns = items.iter().filter_map(|item| paths::spellings(item, is_prefix));
        conditions.push(Condition::Path(Paths::new(patterns.flatten().collect())));
    }
    if let Some(node) = path_regex {
        conditions.push(Condition::PathRegex(
            node.alternatives().iter().filter_map(paths::path_regex).collect(),
        ));
    }
    if !conditions.is_empty() {
        sources.parse("path", node);
    }
    let mut found = Match { owner, conditions: conditions.into(), sets_pattern: false };

    let own = found.patterns();
    let templates = match role {
        Role::Rule | Role::Exempt => (node.problem_count() == before).then_some(&own[..]),
        Role::Unless(templates) | Role::Override(templates) => templates,
    };
    let plain = [("method", method), ("host", host), ("route", route), ("ip", ip)];
    let plain = plain.into_iter().filter_map(|(name, node)| Some((name, node?)));
    let (mut cheap, mut costly) = (Vec::new(), Vec::new());
    for (name, node) in plain.chain(values.iter().flat_map(Node::entries)) {
        let Some(source) = source(name, &node, templates, sources) else { continue };
        let kind = sources.kind(source);
        let group = if kind.property().is_some() { &mut costly } else { &mut cheap };
        add_conditions(&node, source, kind, group);
    }
    let mut conditions = std::mem::take(&mut found.conditions).into_vec();
    conditions.extend(cheap.into_iter().chain(costly));
    if conditions.is_empty()
        && node.problem_count() == before
        && matches!(role, Role::Exempt | Role::Unless(_))
    {
        node.report("an empty match holds for every request, so nothing would be limited; add a field, or remove it");
    }
    Match {
        owner,
        conditions: conditions.into(),
        sets_pattern: matches!(role, Role::Rule | Role::Exempt),
    }
}

/// Whether a match asks for `OPTIONS` by name.
pub fn names_options(candidate: &Match, sources: &Sources) -> bool {
    candidate.conditions.iter().any(|condition| match condition {
        Condition::Value(source, test) if *sources.kind(*source) == SourceKind::Method => {
            // A regex such as `.*` accepts any word, and so names none.
            test.accepts(b"OPTIONS") && !test.accepts(b"UNNAMED")
        }
        _ => false,
    })
}

/// A source that is used where `templates` are the rule's paths.
pub fn source(
    text: &str,
    node: &Node,
    templates: Templates,
    sources: &mut Sources,
) -> Option<SourceId> {
    let id = sources.parse(text, node)?;
    match (sources.kind(id), templates) {
        (SourceKind::Pattern, Some([])) => {
            node.refuse("`pattern` says which of the rule's paths matched, and its `match` has none; add one")
        }
        (SourceKind::Param(name), Some(paths)) if paths.iter().all(|it| it.position_of(name).is_none()) => {
            node.refuse(&format!("no path in the rule's `match` has the parameter {{{name}}}; add it, as in \"/users/{{{name}}}\""))
        }
        _ => Some(id),
    }
}

fn add_conditions(node: &Node, source: SourceId, kind: &SourceKind, out: &mut Vec<Condition>) {
    if *kind == SourceKind::Ip {
        let nets = node.alternatives().iter().filter_map(|item| Some((range(item)?, 0))).collect();
        return out.push(Condition::Address(Ranges::new(nets)));
    }
    let mut add = |test| out.push(Condition::Value(source, test));
    if !node.is_object() {
        let set = members(node, kind);
        return add(if *kind == SourceKind::Host { Test::Host(set) } else { Test::OneOf(set) });
    }
    let before = node.problem_count();
    let ConditionFields { prefix, regex, contains, present } = ConditionFields::read(node);
    match [prefix, regex, contains, present] {
        [Some(prefix), None, None, None] => add(Test::prefix(prefixes(&prefix, kind))),
        [None, Some(regex), None, None] => add(regex_test(&regex, kind)),
        [None, None, Some(word), None] => add(Test::Contains(words(&word, kind))),
        [None, None, None, Some(present)] => add(Test::Present(present.flag().unwrap_or_default())),
        _ if node.problem_count() > before => {}
        _ => node.report("needs exactly one of `prefix`, `regex`, `contains` and `present`"),
    }
}

fn has_one_case(kind: &SourceKind) -> bool {
    matches!(kind, SourceKind::Method | SourceKind::Host | SourceKind::Path | SourceKind::Param(_))
}

/// A value or prefix, in the spelling that the source has.
fn value(node: &Node, kind: &SourceKind) -> Option<String> {
    let text = node.text()?;
    if text.is_empty() {
        return node.refuse(
            "an empty value counts as absent, so this matches nothing; use {\"present\": false}",
        );
    }
    if text.len() > MAX_VALUE_BYTES {
        return node.expected(&format!("at most {MAX_VALUE_BYTES} bytes"));
    }
    Some(match kind {
        SourceKind::Path if !text.starts_with('/') => {
            return node.expected("a path, which starts with a slash");
        }
        SourceKind::Method => text.trim().to_ascii_uppercase(),
        _ if kind.is_authorization() => {
            let mut value = Vec::new();
            credentials::authorization(text.as_bytes(), &mut value);
            String::from_utf8_lossy(&value).into()
        }
        _ if has_one_case(kind) => text.to_ascii_lowercase(),
        _ => text.into(),
    })
}

fn members(node: &Node, kind: &SourceKind) -> ValueSet {
    let mut members = Vec::new();
    node.alternatives().iter().for_each(|item| add_member(item, kind, &mut members));
    if *kind == SourceKind::Method && members.iter().any(|it| **it == *GET) {
        members.push(HEAD.into());
    }
    ValueSet::new(members)
}

fn words(node: &Node, kind: &SourceKind) -> ValueSet {
    let written = members(node, kind);
    if !kind.is_authorization() {
        return written;
    }
    // Any of them may be a scheme.
    let spellings = written.members().into_iter().flat_map(|word| {
        let mut scheme = Box::<[u8]>::from(word);
        credentials::respell(&mut scheme);
        [word.into(), scheme]
    });
    ValueSet::new(spellings.collect())
}

fn prefixes(node: &Node, kind: &SourceKind) -> Vec<Box<[u8]>> {
    let mut prefixes = Vec::new();
    for item in &node.alternatives() {
        let Some(prefix) = value(item, kind) else { continue };
        let prefix = prefix.into_bytes();
        prefixes.push(prefix.as_slice().into());
        if *kind == SourceKind::Method && GET.starts_with(&prefix) {
            prefixes.push(HEAD.into());
        } else if kind.is_authorization() && !prefix.contains(&b' ') {
            // It may be the start of a bare key, or of a scheme.
            prefixes.extend(credentials::scheme_prefixes(&prefix));
        }
    }
    prefixes
}

fn regex_test(node: &Node, kind: &SourceKind) -> Test {
    let items = node.alternatives();
    let mut all: Vec<_> =
        items.iter().filter_map(|it| regexes::regex(it, has_one_case(kind))).collect();
    if *kind == SourceKind::Method && all.iter().any(|regex| regex.is_match("GET")) {
        all.extend(Regex::new("^(?:HEAD)$"));
    }
    Test::Regex(all)
}

fn add_member(node: &Node, kind: &SourceKind, out: &mut Vec<Box<[u8]>>) {
    let Some(text) = value(node, kind) else { return };
    let fault = match kind {
        SourceKind::Host => return out.extend(host(node, text.trim())),
        SourceKind::Method if !fields::is_token(&text) || text.contains(['*', '|']) => {
            "is not a method; list several as [\"GET\", \"POST\"], or leave the field out for all"
        }
        SourceKind::Header(_) if text.trim_ascii() != text || text.contains(['\r', '\n', '\0']) => {
            "matches nothing, since no header has a line break or a space at either end; remove it"
        }
        _ => {
            if matches!(kind, SourceKind::Jwt(_) | SourceKind::Property(..)) {
                out.extend(property::lookalike(&text).map(|bytes| bytes.as_slice().into()));
            }
            return out.push(text.into_bytes().into());
        }
    };
    node.report(&format!("{} {fault}", quoted(&text)));
}

fn host(node: &Node, text: &str) -> Option<Box<[u8]>> {
    let is_wildcard = text.starts_with("*.");
    let mut name = Vec::new();
    fields::host(&text.as_bytes()[usize::from(is_wildcard)..], &mut name);
    let is_valid = (1..=253).contains(&name.len())
        && name.starts_with(b".") == is_wildcard
        && name.iter().all(|it| it.is_ascii_alphanumeric() || b"-._[]:".contains(it))
        && !text.contains('/')
        && (text.starts_with('[') || text.matches(':').count() < 2);
    if !is_valid {
        return node.expected(
            "a host in ASCII such as \"example.com\", \"*.example.com\" or \"[2001:db8::1]\"",
        );
    }
    Some(name.into())
}

fn range(node: &Node) -> Option<IpNet> {
    let parse = |text: &str| {
        let (address, length) =
            text.split_once('/').map_or((text, None), |(it, length)| (it, Some(length)));
        let address: IpAddr = address.parse().ok()?;
        let Some(length) = length else { return Some(address.to_canonical().into()) };
        match (length.parse::<u8>().ok()?, address.to_canonical()) {
            (length @ 96.., mapped) if mapped != address => IpNet::new(mapped, length - 96).ok(),
            (length, _) => IpNet::new(address, length).ok(),
        }
    };
    let net = node.json.as_str().and_then(|text| parse(text.trim()));
    net.or_else(|| node.expected("an address or CIDR range such as \"192.0.2.0/24\""))
}
