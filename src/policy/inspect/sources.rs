//! Which parts of a request a policy reads.

use std::collections::BTreeSet;

use crate::policy::matching::{Condition, Match};
use crate::policy::{OnMissingKey, Policy, Source, SourceKind};

impl Policy {
    /// Every source that the policy reads. The address may be read too, in place of a missing key.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The sources of a rule's key, in order.
    pub fn key_sources(&self, rule: usize) -> Vec<&Source> {
        self.compiled_rules[rule].key.sources.iter().map(|&id| &self.sources[id]).collect()
    }

    pub fn on_missing_key(&self, rule: usize) -> OnMissingKey {
        self.compiled_rules[rule].key.on_missing
    }

    /// The sources that a rule's matches, key, limits and costs read, each once.
    pub fn rule_sources(&self, rule: usize) -> Vec<&Source> {
        let compiled = &self.compiled_rules[rule];
        let own = self.matches.matches.iter().filter(|it| it.owner == rule);
        let mut ids = self
            .match_sources(own.chain(&compiled.unless.matches).chain(&compiled.overrides.matches));
        ids.extend(&compiled.key.sources);
        for terms in compiled.override_terms.iter().chain([&compiled.terms]) {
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
        let compiled = &self.compiled_rules[rule];
        let terms = compiled.override_terms.iter().chain([&compiled.terms]);
        let names = terms.filter_map(|terms| terms.cost.response_header.as_deref());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn match_sources<'a>(&self, matches: impl Iterator<Item = &'a Match>) -> Vec<usize> {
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
