//! Loading policies and planning requests, with no proxy.
#![cfg(all(feature = "inspect", not(target_family = "wasm")))]

mod fuzz;
mod loading;
mod paths;
mod planning;
#[path = "../envoy/matching/spellings.rs"]
mod spellings;

use serde_json::{Value, json};
use tidegate::policy::{Plan, Policy};
use tidegate::request::MemoryRequest;

fn compile(policy: &Value) -> Policy {
    Policy::from_value(policy, None).unwrap_or_else(|problems| panic!("{problems:#?}"))
}

/// A rule named `r` that allows 10 a minute, with `fields` over it.
fn rule(fields: Value) -> Value {
    let mut rule = json!({"name": "r", "limits": {"limit": 10, "window": "1m"}});
    rule.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    rule
}

fn one_rule(fields: Value) -> Policy {
    compile(&json!({"rules": [rule(fields)]}))
}

fn get(target: impl AsRef<[u8]>) -> MemoryRequest {
    let mut request = MemoryRequest::new("GET", "a.example", target);
    request.set_address([192, 0, 2, 1].into());
    request
}

fn plan(policy: &Policy, request: &MemoryRequest) -> Plan {
    let mut plan = Plan::default();
    policy.plan(request, &mut plan);
    plan
}

fn keys(policy: &Policy, request: &MemoryRequest) -> Vec<String> {
    let charges = plan(policy, request).charges;
    let mut keys: Vec<_> = charges.iter().map(|it| policy.describe_key(request, it)).collect();
    keys.sort();
    keys
}
