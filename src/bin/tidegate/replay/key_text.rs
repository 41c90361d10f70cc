//! Names a client for the report. The limiter knows only a hash, so the name comes from one of the
//! client's requests, spelled as that request spells it.

use tidegate::policy::{OnMissingKey, Policy, SourceKind};
use tidegate::request::{Request, address, fields, property};

use super::entry::Entry;
use super::fields::{Side, origin};

const MAX_CHARACTERS: usize = 200;

pub fn of(policy: &Policy, rule: usize, entry: &Entry) -> String {
    let mut parts = Vec::new();
    for source in policy.key_sources(rule) {
        let (name, values) = (&source.text, values(&source.kind, entry));
        parts.push(match source.kind {
            SourceKind::Ip => network(policy, entry),
            _ if values.is_empty() && policy.on_missing_key(rule) == OnMissingKey::Shared => {
                return "all that lack a key".into();
            }
            _ if values.is_empty() => format!("{} (no {name})", network(policy, entry)),
            SourceKind::Param(_) | SourceKind::Pattern => format!("{name} of {}", values.concat()),
            _ => format!("{name}={}", values.join(" or ")),
        });
    }
    let text = if parts.is_empty() { "everybody".into() } else { parts.join(", ") };
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

fn values(kind: &SourceKind, entry: &Entry) -> Vec<String> {
    let (side, name) = origin(kind);
    let lines = entry.all(side, name);
    let values: Vec<&[u8]> = match kind {
        SourceKind::Query(name) => {
            lines.flat_map(|line| fields::query_values(line, name.as_bytes())).collect()
        }
        SourceKind::Cookie(name) => {
            lines.flat_map(|line| fields::cookie_values(line, name.as_bytes())).collect()
        }
        SourceKind::Path | SourceKind::Param(_) | SourceKind::Pattern => {
            lines.filter_map(|line| line.split(|&byte| byte == b'?').next()).collect()
        }
        _ => lines.collect(),
    };
    let given = values.into_iter().filter(|value| !value.is_empty());
    given.map(|value| String::from_utf8_lossy(value).into_owned()).collect()
}

fn network(policy: &Policy, entry: &Entry) -> String {
    let settings = &policy.client_ip;
    let from_header = settings.header.as_ref().and_then(|name| {
        let lines: Vec<_> = entry.all(Side::Request, name.as_bytes()).collect();
        address::parse(address::from_end(lines.into_iter(), settings.hops)?)
    });
    let logged = || address::parse(&entry.property(property::SOURCE_ADDRESS)?);
    let Some(address) = from_header.or_else(logged) else { return "no address".into() };
    let (prefix, whole) =
        if address.is_ipv4() { (settings.ipv4_prefix, 32) } else { (settings.ipv6_prefix, 128) };
    if prefix == whole {
        address.to_string()
    } else {
        format!("{}/{prefix}", settings.network(address))
    }
}
