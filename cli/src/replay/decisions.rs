//! `--decisions`: one line of JSON for each request.

use serde::Serialize;
use tidegate::limiter::Transaction;
use tidegate::policy::Policy;

use super::entry::Place;

#[derive(Serialize)]
pub struct DecisionLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    line: u64,
    allowed: bool,
    rule: Option<&'a str>,
    remaining: Option<u64>,
    retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bad_request: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    held_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    would_reject: Option<&'a str>,
}

impl<'a> DecisionLine<'a> {
    pub fn new(
        policy: &'a Policy,
        files: &'a [String],
        place: Place,
        transaction: &'a Transaction,
        shadows: &[Transaction],
    ) -> Self {
        let name = |rule: usize| policy.rules[rule].name.as_str();
        let allowed = transaction.is_allowed();
        let deciding = transaction.deciding_charge().filter(|_| transaction.bad_request.is_none());
        Self {
            file: (files.len() > 1).then(|| files[place.file].as_str()),
            line: place.line,
            allowed,
            rule: transaction
                .rejecting_rule()
                .or(deciding.map(|charge| charge.counter.rule))
                .map(name),
            remaining: deciding.map(|charge| charge.result.quota.remaining),
            retry_after: transaction.retry_after(),
            bad_request: transaction.bad_request.as_ref().map(|bad_request| &*bad_request.source),
            held_ms: transaction.delay().filter(|_| allowed).map(|(delay, _)| delay.0),
            would_reject: shadows
                .iter()
                .find_map(|transaction| transaction.rejecting_rule())
                .map(name),
        }
    }
}
