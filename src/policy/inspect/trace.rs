//! Why each rule does or does not apply to a request, by the planner's own matchers.

use super::text::{demand, quoted, shown, subject};
use crate::policy::fetch::Address;
use crate::policy::key::{NoKey, Part};
use crate::policy::matching::{Condition, Match, Purpose};
use crate::policy::reader::{Reader, Scratch};
use crate::policy::source::SourceId;
use crate::policy::{BadRequestCause, Policy, RuleCharge, SourceKind};
use crate::request::Request;

/// What the policy makes of one reading of the request.
#[derive(Debug)]
pub struct Trace {
    pub path: String,
    pub decodes_cookies: bool,
    /// One for each rule.
    pub outcomes: Vec<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// By this item of `exempt`.
    Exempt(usize),
    /// What stands in the way of each of the rule's matches.
    NoMatch(Vec<String>),
    /// By this item of `unless`.
    Unless(usize),
    /// This source of the key is absent.
    Skipped(String),
    BadRequest(String, BadRequestCause),
    /// With this override, if any.
    Applies(Option<usize>),
    /// On the rule's counters for CORS preflights.
    Preflight,
}

impl Policy {
    /// One trace for each reading that matters, the request as sent first.
    pub fn trace(&self, request: &impl Request) -> Vec<Trace> {
        let mut traces = Vec::<Trace>::new();
        self.each_reading(request, &mut |reader| {
            let exempt = first_holding(&reader.policy.exempt.matches, reader);
            let outcomes = (0..self.rules.len())
                .map(|rule| exempt.map_or_else(|| self.outcome(rule, reader), Outcome::Exempt))
                .collect();
            let path = shown(reader.path());
            let trace = Trace { path, decodes_cookies: reader.decodes_cookies(), outcomes };
            let is_new =
                |other: &Trace| other.path != trace.path || other.outcomes != trace.outcomes;
            if traces.iter().all(is_new) {
                traces.push(trace);
            }
        });
        traces
    }

    /// The key of one of the charges that were planned for `request`, such as `ip=192.0.2.1`.
    pub fn describe_key(&self, request: &impl Request, charge: &RuleCharge) -> String {
        let key = &self.compiled_rules[charge.rule].key;
        if key.sources.is_empty() {
            return "everybody".into();
        }
        if charge.client == key.keyless_client() {
            return "everybody without a key".into();
        }
        let mut parts = Vec::new();
        self.each_reading(request, &mut |reader| {
            let mut own = reader.policy.matches_of(charge.rule).iter();
            if !parts.is_empty()
                || own.all(|it| it.failing_condition(Purpose::Limit, reader).is_some())
            {
                return;
            }
            let mut clients = Vec::new();
            if self.compiled_rules[charge.rule].takes_as_preflight(reader) {
                if charge.client == key.preflight_client_by_address(reader) {
                    return parts.push(
                        self.describe_part(key.sources[0], &Part::Address(reader.address())),
                    );
                }
                clients.push(key.preflight_client(reader));
            } else {
                let _ = key.clients(reader, |client, _, _| clients.push(client));
            }
            if let Some(combination) = clients.iter().position(|client| *client == charge.client) {
                key.parts(combination, reader, |source, part| {
                    parts.push(self.describe_part(source, &part))
                });
            }
        });
        parts.join(", ")
    }

    pub(super) fn matches_of(&self, rule: usize) -> &[Match] {
        let all = &self.matches.matches;
        &all[all.partition_point(|it| it.owner < rule)..all.partition_point(|it| it.owner <= rule)]
    }

    pub(super) fn each_reading(&self, request: &impl Request, visit: &mut dyn FnMut(&mut Reader)) {
        let mut scratch = Scratch::default();
        let mut reader = Reader::new(self, request, &mut scratch);
        visit(&mut reader);
        while reader.next_reading() {
            visit(&mut reader);
        }
    }

    fn outcome(&self, rule: usize, reader: &mut Reader) -> Outcome {
        let policy = reader.policy;
        let mut obstacles = Vec::new();
        let own = policy.matches_of(rule);
        for candidate in own {
            let Some(condition) = candidate.failing_condition(Purpose::Limit, reader) else {
                break;
            };
            obstacles.push(shortfall(condition, reader));
        }
        if obstacles.len() == own.len() {
            return Outcome::NoMatch(obstacles);
        }
        let compiled = &policy.compiled_rules[rule];
        if let Some(position) = first_holding(&compiled.unless.matches, reader) {
            return Outcome::Unless(position);
        }
        let text = |source: SourceId| self.sources[source].text.to_string();
        if compiled.takes_as_preflight(reader) {
            return Outcome::Preflight;
        }
        let chosen = compiled.overrides.first(reader);
        let terms = chosen.map_or(&compiled.terms, |at| &compiled.override_terms[at]);
        match compiled.key.clients(reader, |_, _, _| {}) {
            Ok(()) => match terms.resolve_cost(reader) {
                Ok(_) => Outcome::Applies(chosen),
                Err(source) => Outcome::BadRequest(text(source), BadRequestCause::NotANumber),
            },
            Err(NoKey::Skipped(source)) => Outcome::Skipped(text(source)),
            Err(NoKey::Bad(source, cause)) => Outcome::BadRequest(text(source), cause),
        }
    }

    fn describe_part(&self, source: SourceId, part: &Part) -> String {
        let source = &self.sources[source];
        let address = match *part {
            Part::Value(value) => return format!("{}={}", source.text, shown(value)),
            Part::Address(Address::Known(address)) => {
                let settings = &self.client_ip;
                match (settings.network(address), settings.ipv4_prefix, settings.ipv6_prefix) {
                    (network, ..32, _) if network.is_ipv4() => {
                        format!("{network}/{}", settings.ipv4_prefix)
                    }
                    (network, _, ..128) if network.is_ipv6() => {
                        format!("{network}/{}", settings.ipv6_prefix)
                    }
                    (network, ..) => network.to_string(),
                }
            }
            Part::Address(other) => address_text(other),
        };
        match source.kind {
            SourceKind::Ip => format!("ip={address}"),
            _ => format!("ip={address} (no {})", source.text),
        }
    }
}

fn first_holding<'a>(matches: &'a [Match], reader: &mut Reader<'a>) -> Option<usize> {
    matches.iter().position(|it| it.failing_condition(Purpose::Exemption, reader).is_none())
}

/// Such as `method is "GET", and must be "POST"`.
pub(super) fn shortfall(condition: &Condition, reader: &mut Reader) -> String {
    let (subject, found) = (subject(condition, reader.policy), found(condition, reader));
    format!("{subject} is {found}, and must be {}", demand(condition, 4))
}

/// What the request has for the source that a condition is on.
fn found(condition: &Condition, reader: &mut Reader) -> String {
    match condition {
        Condition::Path(_) | Condition::PathRegex(_) => quoted(reader.path()),
        Condition::Address(_) => address_text(reader.address()),
        Condition::Value(source, _) => {
            let values: Vec<_> = reader.values(*source).map(quoted).collect();
            if values.is_empty() { "absent".into() } else { values.join(" and ") }
        }
    }
}

fn address_text(address: Address) -> String {
    match address {
        Address::Known(address) => address.to_string(),
        Address::Untrusted => "untrusted".into(),
        Address::Absent => "absent".into(),
    }
}
