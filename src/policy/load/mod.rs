//! From JSON to a compiled policy, or to a list of everything that is wrong with it.

mod field;
mod grammar;
mod json;
mod matches;
mod node;
mod paths;
mod redis;
mod regexes;
mod response;
mod rule;
#[cfg(feature = "inspect")]
pub mod schema;
mod sources;
mod terms;
mod units;

use std::collections::BTreeMap;

use super::fetch::NameLengths;
use super::matching::{Match, MatchList, Purpose};
use super::{Policy, Problem};
use crate::digest::Digest;
use grammar::PolicyFields;
use json::Json;
use matches::Role;
use node::{Findings, Node, ROOT, name_fault, quoted};
use rule::{Inherited, Loaded};
use sources::Sources;

#[cfg(feature = "inspect")]
pub use {terms::algorithm_name, units::span_text};

pub use units::MAX_DELAY;

pub const MAX_POLICY_BYTES: usize = 32 << 20;
const MAX_RULES: usize = 20_000;
const DEFAULT_MEMORY: u64 = 64 << 20;

pub fn from_json(configuration: &[u8], plugin_name: Option<&str>) -> Result<Policy, Vec<Problem>> {
    let json =
        parse(configuration).map_err(|message| vec![Problem { place: ROOT.into(), message }])?;
    let findings = Findings::default();
    let policy = policy(&Node::root(&json, &findings), plugin_name);
    let problems = findings.problems.into_inner();
    if problems.is_empty() { Ok(policy) } else { Err(problems) }
}

fn parse(configuration: &[u8]) -> Result<Json<'_>, String> {
    if configuration.len() > MAX_POLICY_BYTES {
        return Err(format!("has {} bytes, and the most allowed is 32MiB", configuration.len()));
    }
    let text = configuration.strip_prefix("\u{feff}".as_bytes()).unwrap_or(configuration);
    if text.trim_ascii().is_empty() {
        return Err(
            "the configuration is empty; give the policy as JSON in a google.protobuf.StringValue \
                    (an empty Struct arrives as nothing)"
                .into(),
        );
    }
    serde_json::from_slice(text).map_err(|error| match text {
        _ if is_protobuf_struct(text) => "the configuration is a protobuf Struct, not JSON; set its \"@type\" to \
             type.googleapis.com/google.protobuf.StringValue, with the policy as JSON text in `value`"
            .into(),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the configuration is UTF-16; save it as UTF-8".into(),
        _ if text.trim_ascii().starts_with(b"{") => format!("not valid JSON: {error}"),
        _ => format!("not valid JSON: {error}; the filter reads only JSON, which `tidegate render` makes from YAML"),
    })
}

/// A Struct opens with its first entry's tag and length, then the tag and length of that entry's name.
fn is_protobuf_struct(bytes: &[u8]) -> bool {
    let [b'\n', rest @ ..] = bytes else { return false };
    let length_bytes = rest.iter().take_while(|&&byte| byte >= 0x80).count() + 1;
    matches!(rest.get(length_bytes..), Some([b'\n', length, name @ ..]) if name.get(usize::from(*length)) == Some(&0x12))
}

fn policy(node: &Node, plugin_name: Option<&str>) -> Policy {
    let PolicyFields {
        rules,
        name,
        exempt,
        client_ip,
        jwt_payload,
        response,
        mode,
        max_memory,
        redis,
        _schema,
    } = PolicyFields::read(node);
    if redis.is_some() && name.is_none() {
        node.report("`name` is required with `redis`, since proxies find their shared counters by it; add one");
    }
    let name = match (name, plugin_name.filter(|name| !name.trim().is_empty())) {
        (Some(name), _) => name.name().unwrap_or_default(),
        (None, Some(name)) => {
            if let Some(fault) = name_fault(name) {
                node.report(&format!(
                    "the plugin's name cannot be the policy's, so add `name`: {fault}"
                ));
            }
            name.into()
        }
        (None, None) => "default".into(),
    };
    let mut inherited = Inherited {
        policy: Digest::of(name.as_bytes()),
        shadow: mode.and_then(|node| rule::is_shadow(&node)).unwrap_or(false),
        has_redis: redis.is_some(),
        response: response::unset(),
    };
    if let Some(node) = response {
        response::apply(&node, &mut inherited.response);
        // Each rule has a copy.
        let copies = rules.map_or(0, |rules| rules.items().len());
        if node.reserve(node.json.text_bytes().saturating_mul(copies)).is_none() {
            inherited.response = response::unset();
        }
    }
    let max_memory = max_memory.and_then(|node| node.memory_size()).unwrap_or(DEFAULT_MEMORY);
    let redis = redis.and_then(|node| redis::redis(&node));
    let client_ip = client_ip.map(|node| sources::client_ip(&node)).unwrap_or_default();
    let jwt_payload = jwt_payload.and_then(|node| node.name()).unwrap_or_else(|| "payload".into());
    let mut sources = Sources::new(&jwt_payload);
    let exempt = exempt.map(|node| matches::list(&node, Role::Exempt, 0, &mut sources));
    let by_name =
        rules.map(|node| rules_by_name(&node, &inherited, &mut sources)).unwrap_or_default();

    let (mut rules, mut matches, mut compiled) = (Vec::new(), Vec::new(), Vec::new());
    for (owner, loaded) in by_name.into_iter().enumerate() {
        rules.push(loaded.rule);
        matches.extend(loaded.matches.into_iter().map(|it| Match { owner, ..it }));
        compiled.push(loaded.compiled);
    }
    let sources = sources.list;
    Policy {
        name,
        id: inherited.policy,
        shadow: inherited.shadow,
        max_memory,
        redis,
        rules,
        header_lengths: NameLengths::of(&sources, &client_ip),
        client_ip,
        jwt_payload,
        exempt: MatchList::new(exempt.unwrap_or_default(), Purpose::Exemption, &sources),
        matches: MatchList::new(matches, Purpose::Limit, &sources),
        compiled_rules: compiled,
        sources,
    }
}

fn rules_by_name(node: &Node, inherited: &Inherited, sources: &mut Sources) -> Vec<Loaded> {
    let items = node.items_up_to(MAX_RULES);
    let mut rules = Vec::new();
    let mut positions = BTreeMap::new();
    for (position, item) in items.iter().enumerate() {
        let loaded = rule::rule(item, position, inherited, sources);
        let name = &loaded.rule.name;
        let first = *positions.entry(name.clone()).or_insert(position);
        if first != position && !name.is_empty() {
            item.report(&format!(
                "the name {} is also that of {}; rename one",
                quoted(name),
                items[first].place()
            ));
        }
        rules.push(Some(loaded));
    }
    positions.values().filter_map(|&position| rules[position].take()).collect()
}
