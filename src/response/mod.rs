//! From a decision to a status, headers and a body.

mod escape;
mod ietf;
mod quota;
mod rejection;
mod rpc;
mod title;
mod upstream;

use std::sync::Arc;

pub use rejection::Rejection;
pub use rpc::Protocol;

use crate::policy::{Policy, Rule};

/// Where a response's headers go.
pub trait Headers {
    /// Sets a header, in place of any that has this name.
    fn set(&mut self, name: &str, value: &[u8]);

    /// Sets a header that is known to be absent, which saves the host a search.
    fn add(&mut self, name: &str, value: &[u8]) {
        self.set(name, value);
    }

    /// How urgent the family of headers that starts with `name` is, if another policy in the chain
    /// has written it. Lower is more urgent.
    fn claimed(&self, _name: &str) -> Option<u64> {
        None
    }

    /// Tells the other policies in the chain that this one has written the family.
    fn claim(&mut self, _name: &str, _urgency: u64) {}

    /// A header that the response came with. A rejection has none.
    fn upstream_header(&self, _name: &str) -> Option<Vec<u8>> {
        None
    }
}

/// Writes responses for one policy.
pub struct Responder {
    policy: Arc<Policy>,
    rule_texts: Vec<RuleText>,
    /// For each rule, all of a plain rejection but its wait.
    usual_rejections: Vec<Rejection>,
    /// Whether any rule asks for the IETF headers.
    ietf: bool,
}

/// What can be worked out once for a rule.
struct RuleText {
    limit_header: String,
    remaining_header: String,
    reset_header: String,
    /// The name as the inside of a JSON string.
    json_name: String,
    /// The name as printable ASCII.
    header_name: String,
}

impl Responder {
    pub fn new(policy: Arc<Policy>) -> Self {
        let rule_texts: Vec<_> = policy.rules.iter().map(RuleText::of).collect();
        let ietf = policy.rules.iter().any(|rule| rule.response.ietf_headers);
        let usual = |(rule, rule_text): (&Rule, _)| {
            Rejection::over_limit(&rule.response, rule_text, false, None)
        };
        let usual_rejections = policy.rules.iter().zip(&rule_texts).map(usual).collect();
        Self { policy, rule_texts, usual_rejections, ietf }
    }
}

impl RuleText {
    fn of(rule: &Rule) -> Self {
        let header = |part: &str| ["x-ratelimit-", part, &rule.response.header_suffix].concat();
        Self {
            limit_header: header("limit"),
            remaining_header: header("remaining"),
            reset_header: header("reset"),
            json_name: escape::json(&rule.name),
            header_name: escape::header(&rule.name),
        }
    }
}

fn push_number(out: &mut Vec<u8>, number: u64) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}
