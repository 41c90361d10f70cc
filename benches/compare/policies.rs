//! The policies that several sections use.

use serde_json::{Value, json};

use crate::common::load::client_address;

/// A limit that no row reaches. The floor reports the same one.
pub const AMPLE: u64 = 1_000_000_000;

/// The limit of a row that rejects. The floor reports the same one.
pub const TIGHT: u64 = 3;

/// `base`, with the fields of `changes` in place of its own.
pub fn with(mut base: Value, changes: Value) -> Value {
    for (name, value) in changes.as_object().into_iter().flatten() {
        base[name] = value.clone();
    }
    base
}

pub fn daily(limit: u64) -> Value {
    json!({"limit": limit, "window": "1d"})
}

/// An ample fixed window for each `x-api-key`. A missing key is rejected, so that it fails the row.
pub fn rule(changes: Value) -> Value {
    let usual = json!({"name": "api", "key": "header:x-api-key", "on_missing_key": "reject", "limits": daily(AMPLE)});
    with(usual, changes)
}

pub fn one_rule(changes: Value) -> Value {
    json!({"rules": [rule(changes)]})
}

pub fn one_limit(limit: Value) -> Value {
    one_rule(json!({"limits": limit}))
}

/// Rules that all match, so that each new client makes `count` entries.
pub fn parallel_rules(count: u64, changes: Value) -> Vec<Value> {
    (0..count)
        .map(|index| with(rule(changes.clone()), json!({"name": format!("rule{index}")})))
        .collect()
}

pub fn by_address() -> Value {
    json!({"rules": [{"name": "api", "limits": daily(AMPLE)}]})
}

/// A rule for each of `/service0`, `/service1` and so on.
pub fn many_rules(count: u64) -> Value {
    let service = |index| {
        rule(
            json!({"name": format!("service{index}"), "match": {"path_prefix": format!("/service{index}")}}),
        )
    };
    json!({"rules": (0..count).map(service).collect::<Vec<_>>()})
}

/// A rule by address that matches ranges spread over 10.0.0.0/8, no two of which touch.
pub fn many_ranges(count: u64) -> Value {
    let ranges: Vec<_> =
        (0..count).map(|client| format!("{}/29", client_address(client))).collect();
    json!({"rules": [{"name": "api", "match": {"ip": ranges}, "limits": daily(AMPLE)}]})
}

/// An ample override for each of `key-0`, `key-1` and so on, in a rule that is otherwise tight.
pub fn many_overrides(count: u64) -> Value {
    let plan = |index| json!({"match": {"values": {"header:x-api-key": format!("key-{index}")}}, "limits": daily(AMPLE)});
    one_rule(json!({"limits": daily(TIGHT), "overrides": (0..count).map(plan).collect::<Vec<_>>()}))
}
