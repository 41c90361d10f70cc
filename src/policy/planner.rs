//! Works out what a request must be charged.

use std::sync::Arc;

use super::fetch::AnyRequest;
use super::key::{Key, MAX_COUNTERS, NoKey};
use super::matching::MatchList;
use super::preflight::lacks_headers_of;
use super::reader::Reader;
use super::terms::Terms;
use super::{BadRequest, BadRequestCause, Plan, Policy, RuleCharge};
use crate::algorithm::Limit;

/// The part of a rule that says whom it charges, and what.
pub(super) struct CompiledRule {
    /// Where the rule stands in the policy as written.
    #[cfg_attr(not(feature = "inspect"), allow(dead_code))]
    pub position: usize,
    pub unless: MatchList,
    pub key: Key,
    pub terms: Terms,
    /// Their owners are indexes into `override_terms`.
    pub overrides: MatchList,
    pub override_terms: Vec<Terms>,
    /// `None` if the rule's `match` names `OPTIONS`, and so counts a preflight like any other request.
    pub preflight_limits: Option<Arc<[Limit]>>,
}

impl Policy {
    pub(super) fn plan_any(&self, request: &dyn AnyRequest, plan: &mut Plan) {
        let Plan { charges, bad_requests, untrusted_address, scratch } = plan;
        charges.clear();
        bad_requests.clear();
        let mut reader = Reader::new(self, request, scratch);
        for readings_planned in 0.. {
            let (planned, refused) = (charges.len(), bad_requests.len());
            self.plan_reading(&mut reader, charges, bad_requests);
            if readings_planned > 0 {
                self.merge_reading(&mut reader, charges, planned, bad_requests, refused);
            }
            if !reader.next_reading() {
                break;
            }
        }
        *untrusted_address = reader.met_untrusted_address();
    }

    /// Merges what a further reading of the path has added after the first `planned` charges and the
    /// first `refused` bad requests.
    #[cold]
    fn merge_reading(
        &self,
        reader: &mut Reader,
        charges: &mut Vec<RuleCharge>,
        planned: usize,
        bad_requests: &mut Vec<BadRequest>,
        refused: usize,
    ) {
        merge_charges(charges, planned, &mut |last| {
            let (rule, compiled) = (last.rule, &self.compiled_rules[last.rule]);
            if compiled.takes_as_preflight(reader) {
                last.client = compiled.key.preflight_client_by_address(reader);
            } else {
                let cause = BadRequestCause::TooManyValues;
                bad_requests.push(BadRequest { rule, source: "path".into(), cause });
            }
        });
        merge_bad_requests(bad_requests, refused);
    }

    fn plan_reading<'a>(
        &'a self,
        reader: &mut Reader<'a>,
        charges: &mut Vec<RuleCharge>,
        bad_requests: &mut Vec<BadRequest>,
    ) {
        if self.exempt.first(reader).is_some() {
            return;
        }
        self.matches.search(reader, |rule, reader| {
            if let Err(NoKey::Bad(source, cause)) =
                self.compiled_rules[rule].charge(rule, reader, charges)
            {
                let source = self.sources[source].text.clone();
                bad_requests.push(BadRequest { rule, source, cause });
            }
            true
        });
    }
}

impl CompiledRule {
    fn charge<'a>(
        &'a self,
        rule: usize,
        reader: &mut Reader<'a>,
        charges: &mut Vec<RuleCharge>,
    ) -> Result<(), NoKey> {
        if self.unless.first(reader).is_some() {
            return Ok(());
        }
        let terms = self.overrides.first(reader).map_or(&self.terms, |at| &self.override_terms[at]);
        if self.takes_as_preflight(reader) {
            charges.push(self.preflight_charge(rule, terms, reader));
            return Ok(());
        }
        let cost = terms.resolve_cost(reader);
        self.key.clients(reader, |client, shared_by_fallback, reader| {
            charges.push(RuleCharge {
                rule,
                client,
                limits: terms.limits.resolve(reader),
                cost: cost.unwrap_or(terms.cost.amount),
                cost_header: terms.cost.response_header.clone(),
                shared_by_fallback,
            });
        })?;
        cost.map(drop).map_err(|source| NoKey::Bad(source, BadRequestCause::NotANumber))
    }

    pub fn takes_as_preflight(&self, reader: &mut Reader) -> bool {
        self.preflight_limits.is_some()
            && reader
                .is_preflight(self.key.reads_headers || reader.policy.client_ip.header.is_some())
            && lacks_headers_of(&self.key, reader)
    }

    /// If `terms` leave the request unlimited, so does this: a rule that limits only its overrides
    /// must not hold everybody's preflights to those.
    #[cold]
    fn preflight_charge(&self, rule: usize, terms: &Terms, reader: &mut Reader) -> RuleCharge {
        let own = &terms.limits.written;
        RuleCharge {
            rule,
            client: self.key.preflight_client(reader),
            limits: self
                .preflight_limits
                .as_ref()
                .filter(|_| !own.is_empty())
                .unwrap_or(own)
                .clone(),
            cost: 1,
            cost_header: None,
            shared_by_fallback: true,
        }
    }
}

/// Folds the charges from `planned` on into those before, keeping the order of the rules. Calls
/// `too_many` with the last charge of a rule that has no room for another.
fn merge_charges(
    charges: &mut Vec<RuleCharge>,
    mut planned: usize,
    too_many: &mut dyn FnMut(&mut RuleCharge),
) {
    while charges.len() > planned {
        let Some(charge) = charges.pop() else { return };
        let end = charges[..planned].partition_point(|other| other.rule <= charge.rule);
        let start = charges[..end].partition_point(|other| other.rule < charge.rule);
        if let Some(same) = charges[start..end].iter_mut().find(|it| it.client == charge.client) {
            same.cost = same.cost.max(charge.cost);
            same.cost_header = same.cost_header.take().or(charge.cost_header);
            if same.limits != charge.limits {
                same.limits = stricter(&same.limits, &charge.limits);
            }
        } else if end - start < MAX_COUNTERS {
            charges.insert(end, charge);
            planned += 1;
        } else {
            too_many(&mut charges[end - 1]);
        }
    }
}

fn merge_bad_requests(bad_requests: &mut Vec<BadRequest>, refused: usize) {
    for bad in bad_requests.split_off(refused) {
        if let Err(at) = bad_requests.binary_search_by_key(&bad.rule, |other| other.rule) {
            bad_requests.insert(at, bad);
        }
    }
}

/// Every counter of either list, with the lesser allowance where both have it.
fn stricter(first: &[Limit], second: &[Limit]) -> Arc<[Limit]> {
    let mut limits = first.to_vec();
    for other in second {
        match limits.iter_mut().find(|limit| limit.counter_id() == other.counter_id()) {
            Some(limit) => {
                if limit.burst.or(other.burst).is_some() {
                    limit.burst = Some(limit.capacity().min(other.capacity()).max(1));
                }
                limit.limit = limit.limit.min(other.limit);
                limit.max_delay = limit.max_delay.min(other.max_delay);
            }
            None => limits.push(*other),
        }
    }
    limits.into()
}
