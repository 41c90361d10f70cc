//! Works out curl commands that run into a policy's limits.

use serde_json::Value;
use tidegate::algorithm::{Algorithm, Limit};
use tidegate::policy::{Plan, Policy, SourceKind};
use tidegate::request::{Request, property};

use crate::policy_file::PolicyFile;
use crate::terminal;

const MAX_EXAMPLES: usize = 6;
/// What curl can be trusted to outrun, and to send within seconds.
const MAX_RATE_PER_SECOND: u64 = 100;
const MAX_REQUESTS: u64 = 5_000;

pub fn describe(file: &PolicyFile, ports: &[u16]) -> String {
    let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
    let origin = match ports.as_slice() {
        [port] => format!("http://127.0.0.1:{port}"),
        _ => format!("http://127.0.0.1:{{{}}}", ports.join(",")),
    };
    let mut text = format!("One request, with its quota headers:\n  curl -i '{origin}/'\n");
    let examples = list(&file.json["rules"]).iter().filter_map(|rule| {
        let index = file.policy.rules.iter().position(|compiled| rule["name"] == *compiled.name)?;
        let sample = Sample::of(rule, &file.policy, index)?;
        let count = sample.enough_for(&file.policy, index)?.div_ceil(ports.len() as u64);
        let name = terminal::Text(&file.policy.rules[index].name);
        Some(format!(
            "\nPast the limit of the rule \"{name}\":\n  {}\n",
            sample.curl(&origin, count)
        ))
    });
    text.extend(examples.take(MAX_EXAMPLES));
    text
}

/// A request that a rule may apply to.
struct Sample {
    method: String,
    host: String,
    path: String,
    key_headers: Vec<String>,
}

impl Sample {
    const HOST: &str = "127.0.0.1";
    const KEY: &str = "demo";

    /// None if it would need quoting for the shell or for curl.
    fn of(rule: &Value, policy: &Policy, index: usize) -> Option<Self> {
        let field = |name: &str| list(&list(&rule["match"]).first()?[name]).first()?.as_str();
        let segments = field("path").or(field("path_prefix")).unwrap_or("/").split('/');
        let segments: Vec<_> =
            segments.map(|segment| if segment.starts_with('{') { "1" } else { segment }).collect();
        let key_headers =
            policy.key_sources(index).into_iter().filter_map(|source| match &source.kind {
                SourceKind::Header(name) => Some(name.clone()),
                _ => None,
            });
        let sample = Self {
            method: field("method").unwrap_or("GET").to_ascii_uppercase(),
            host: field("host").unwrap_or(Self::HOST).replace('*', "www"),
            path: segments.join("/"),
            key_headers: key_headers.collect(),
        };
        let is_plain =
            ([&sample.method, &sample.host, &sample.path].into_iter().chain(&sample.key_headers))
                .all(|word| {
                    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/".contains(&byte))
                });
        (is_plain && sample.method != "HEAD").then_some(sample)
    }

    /// How many in a row are sure to be rejected by the rule, even if a window ends among them.
    fn enough_for(&self, policy: &Policy, index: usize) -> Option<u64> {
        let mut plan = Plan::default();
        policy.plan(self, &mut plan);
        let rule = &policy.rules[index];
        let is_counted = !rule.shadow && rule.count.is_none() && plan.bad_requests.is_empty();
        let charge = plan.charges.iter().find(|charge| is_counted && charge.rule == index)?;
        let can_be_outrun = |limit: &&Limit| {
            let per_second = limit.limit / charge.cost.max(1) * 1000 / limit.span().0;
            limit.algorithm() != Algorithm::Concurrency
                && limit.max_delay.0 == 0
                && per_second <= MAX_RATE_PER_SECOND
        };
        let room = charge.limits.iter().filter(can_be_outrun).map(Limit::capacity).min()?;
        Some(2 * room.checked_div(charge.cost)? + 1).filter(|&count| count <= MAX_REQUESTS)
    }

    fn curl(&self, origin: &str, count: u64) -> String {
        let mut command = String::from(r"curl -s -o /dev/null -w '%{http_code}\n'");
        if self.method != "GET" {
            command += &format!(" -X {}", self.method);
        }
        if self.host != Self::HOST {
            command += &format!(" -H 'host: {}'", self.host);
        }
        command.extend(self.key_headers.iter().map(|name| format!(" -H '{name}: {}'", Self::KEY)));
        format!("{command} '{origin}{}?n=[1-{count}]' | uniq -c", self.path)
    }
}

impl Request for Sample {
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let line = [(":method", &*self.method), (":authority", &self.host), (":path", &self.path)];
        let keys = self.key_headers.iter().map(|name| (name.as_str(), Self::KEY));
        line.into_iter().chain(keys).map(|(name, value)| (name.as_bytes(), value.as_bytes()))
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        (path == property::SOURCE_ADDRESS).then(|| b"127.0.0.1:50000".to_vec())
    }
}

/// A policy may give one value where a list belongs.
fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
