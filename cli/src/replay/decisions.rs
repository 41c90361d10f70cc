//! `--decisions`: one line of JSON for each request.

use serde::Serialize;
use tidegate::limiter::{Decision, Standing};
use tidegate::policy::Policy;
use tidegate::time::Millis;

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
    held_ms: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    would_reject: Option<&'a str>,
}

impl<'a> DecisionLine<'a> {
    pub fn new(
        policy: &'a Policy,
        files: &'a [String],
        place: Place,
        decision: &'a Decision,
    ) -> Self {
        let name = |rule: usize| policy.rules[rule].name.as_str();
        let tab = &decision.enforced;
        let allowed = tab.standing == Standing::Admitted;
        let deciding = tab.deciding_line().filter(|_| tab.bad_request.is_none());
        Self {
            file: (files.len() > 1).then(|| files[place.file].as_str()),
            line: place.line,
            allowed,
            rule: tab.rejecting_rule().or(deciding.map(|line| line.rule)).map(name),
            remaining: deciding.map(|line| line.quota.remaining),
            retry_after: tab.retry_after(),
            bad_request: tab.bad_request.as_ref().map(|bad_request| &*bad_request.source),
            held_ms: tab.hold().filter(|_| allowed).map(|(hold, _)| hold),
            would_reject: decision.shadows.iter().find_map(|tab| tab.rejecting_rule()).map(name),
        }
    }
}
