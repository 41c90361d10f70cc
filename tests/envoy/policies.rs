//! Pieces of policies.

use crate::prelude::*;

/// The window starts with the first request, so no boundary falls inside a test.
pub fn hourly(limit: u64) -> Value {
    json!({"limit": limit, "window": "1h", "align": "first_request"})
}

/// One limit of each algorithm that counts over time, by name. None refills during a test.
pub fn counting_algorithms(limit: u64) -> [(&'static str, Value); 4] {
    let monthly =
        |algorithm| (algorithm, json!({"limit": limit, "window": "30d", "algorithm": algorithm}));
    [
        ("fixed_window", hourly(limit)),
        monthly("sliding_log"),
        monthly("sliding_counter"),
        monthly("token_bucket"),
    ]
}

/// A [`rule`] named after each of [`counting_algorithms`], with these further fields.
pub fn each_algorithm(limit: u64, fields: Value) -> [Value; 4] {
    counting_algorithms(limit).map(|(name, limit)| rule(name, limit).with(fields.clone()))
}

pub fn algorithms() -> [&'static str; 4] {
    counting_algorithms(0).map(|(name, _)| name)
}

pub fn cost_from(source: &str, default: u64) -> Value {
    json!({"cost": {"from": source, "default": default}})
}

/// A leaky bucket that lets one request through and has no time to hold a second.
pub fn one_drop() -> Value {
    json!({"limit": 1, "window": "1h", "algorithm": "leaky_bucket", "max_delay": "1s"})
}

pub fn in_flight(limit: u64) -> Value {
    json!({"limit": limit, "algorithm": "concurrency"})
}

/// A rule for the paths under `/NAME`, keyed by the header that [`call`] sets.
pub fn rule(name: &str, limits: Value) -> Value {
    json!({"name": name, "match": {"path_prefix": format!("/{name}")}, "key": "header:x-user", "limits": limits})
}

/// A request that [`rule`] matches.
pub fn call(rule: &str, user: impl ToString) -> Request {
    Request::get(format!("/{rule}")).header("x-user", user.to_string())
}

pub fn policy(rules: impl IntoIterator<Item = Value>) -> Value {
    json!({"name": "test", "rules": Vec::from_iter(rules)})
}

/// An Envoy that answers 200 to whatever these rules let through.
pub fn serve(rules: impl IntoIterator<Item = Value>) -> Envoy {
    Config::with_policy(policy(rules)).start()
}

/// An Envoy in front of a backend.
pub fn proxy(rules: impl IntoIterator<Item = Value>) -> (Envoy, Backend) {
    let backend = Backend::start();
    (Config::with_policy(policy(rules)).backend(&backend).start(), backend)
}

pub trait With {
    /// The object with these fields added or replaced.
    fn with(self, fields: Value) -> Value;
}

impl With for Value {
    fn with(mut self, fields: Value) -> Value {
        let Value::Object(fields) = fields else { panic!("{fields} is not an object") };
        self.as_object_mut().unwrap().extend(fields);
        self
    }
}
