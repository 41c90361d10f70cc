//! The policy: the JSON as written, its checks, and the compiled form that plans each request.

mod fetch;
#[cfg(feature = "inspect")]
pub mod inspect;
mod key;
mod load;
mod matching;
mod pattern;
mod plan;
mod planner;
mod preflight;
mod reader;
mod settings;
mod source;
mod terms;

pub use key::{MAX_COUNTERS, MAX_KEY_VALUES, OnMissingKey};
pub use load::{MAX_DELAY, MAX_POLICY_BYTES};
pub use plan::{BadRequest, BadRequestCause, Plan, RuleCharge};
pub use settings::*;
pub use source::{ClientIp, Source, SourceKind};

use crate::digest::Digest;
use crate::request::Request;
use fetch::NameLengths;
use matching::MatchList;
use planner::CompiledRule;

/// A compiled policy. It never changes, so the threads of a host can share one.
pub struct Policy {
    pub name: String,
    /// `Digest::of(name)`.
    pub id: Digest,
    /// Whether the top-level `mode` is `shadow`.
    pub shadow: bool,
    pub max_memory: u64,
    pub redis: Option<Redis>,
    /// Sorted by name, so that a lower index wins a tie.
    pub rules: Vec<Rule>,
    pub client_ip: ClientIp,
    /// The key under which `jwt_authn` leaves the verified claims.
    pub jwt_payload: String,
    sources: Vec<Source>,
    header_lengths: NameLengths,
    exempt: MatchList,
    /// The `match` of every rule.
    matches: MatchList,
    /// One for each of `rules`.
    compiled_rules: Vec<CompiledRule>,
}

const _: () = {
    const fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<Policy>();
};

/// One thing that is wrong with a policy. It displays as "place: cause; fix".
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Problem {
    /// Such as `rules[2].limits[0].window`.
    pub place: String,
    pub message: String,
}

impl Policy {
    /// Compiles a plugin's configuration, or lists everything that is wrong with it.
    pub fn from_json(
        configuration: &[u8],
        plugin_name: Option<&str>,
    ) -> Result<Self, Vec<Problem>> {
        load::from_json(configuration, plugin_name)
    }

    /// The same for a policy that has been parsed, as one written in YAML has.
    #[cfg(feature = "inspect")]
    pub fn from_value(
        policy: &serde_json::Value,
        plugin_name: Option<&str>,
    ) -> Result<Self, Vec<Problem>> {
        load::from_json(policy.to_string().as_bytes(), plugin_name)
    }

    /// Replaces the contents of `plan` with what this request must be charged.
    pub fn plan(&self, request: &impl Request, plan: &mut Plan) {
        self.plan_any(request, plan);
    }
}
