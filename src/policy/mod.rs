//! The policy: the JSON as written, its checks, and the compiled form that plans each request.

mod fetch;
mod key;
mod load;
mod matching;
mod plan;
mod planner;
mod reader;
mod settings;
mod source;
mod terms;

pub use key::{MAX_KEY_VALUES, OnMissingKey};
pub use load::MAX_POLICY_BYTES;
pub use plan::{BadRequest, BadRequestCause, Charge, Plan};
pub use settings::*;
pub use source::{ClientIp, Source, SourceKind};

use crate::digest::Digest;
use crate::request::Request;
use fetch::NameLengths;
use matching::{Condition, MatchList};
use planner::Charging;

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
    charging: Vec<Charging>,
}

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

    /// Every source that the policy reads. The address may be read too, in place of a missing key.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The sources of a rule's key, in order.
    pub fn key_sources(&self, rule: usize) -> Vec<&Source> {
        self.charging[rule].key.sources.iter().map(|&id| &self.sources[id]).collect()
    }

    pub fn on_missing_key(&self, rule: usize) -> OnMissingKey {
        self.charging[rule].key.on_missing
    }

    /// The sources that a rule's matches, key, limits and costs read, each once.
    pub fn rule_sources(&self, rule: usize) -> Vec<&Source> {
        let charging = &self.charging[rule];
        let own = self.matches.matches.iter().filter(|it| it.owner == rule);
        let mut ids = self
            .match_sources(own.chain(&charging.unless.matches).chain(&charging.overrides.matches));
        ids.extend(&charging.key.sources);
        for terms in charging.override_terms.iter().chain([&charging.terms]) {
            ids.extend(terms.limits.sourced.iter().map(|&(_, id)| id).chain(terms.cost.source));
        }
        self.distinct_sources(ids)
    }

    /// The sources that `exempt` reads, each once.
    pub fn exempt_sources(&self) -> Vec<&Source> {
        self.distinct_sources(self.match_sources(self.exempt.matches.iter()))
    }

    /// The response headers that correct a rule's cost, each once.
    pub fn cost_headers(&self, rule: usize) -> Vec<&str> {
        let charging = &self.charging[rule];
        let terms = charging.override_terms.iter().chain([&charging.terms]);
        let names = terms.filter_map(|terms| terms.cost.response_header.as_deref());
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    fn match_sources<'a>(&self, matches: impl Iterator<Item = &'a matching::Match>) -> Vec<usize> {
        let id_of = |kind| self.sources.iter().position(|source| source.kind == kind);
        let (path, ip) = (id_of(SourceKind::Path), id_of(SourceKind::Ip));
        let conditions = matches.flat_map(|it| &it.conditions);
        conditions
            .filter_map(|condition| match condition {
                Condition::Path(_) | Condition::PathRegex(_) => path,
                Condition::Address(_) => ip,
                Condition::Value(id, _) => Some(*id),
            })
            .collect()
    }

    fn distinct_sources(&self, mut ids: Vec<usize>) -> Vec<&Source> {
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter().map(|id| &self.sources[id]).collect()
    }
}
