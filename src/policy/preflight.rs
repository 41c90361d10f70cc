//! CORS preflights, which a browser sends by itself and without the client's credentials.

use std::sync::Arc;

use super::key::Key;
use super::reader::Reader;
use super::terms::{Limits, Terms};
use crate::algorithm::{Algorithm, Limit};

/// Whether a request that looks like a preflight lacks every header that `key` names, as a real one does.
#[cold]
pub(super) fn lacks_headers_of(key: &Key, reader: &mut Reader) -> bool {
    let policy = reader.policy;
    key.sources.iter().all(|&source| {
        !matches!(policy.sources[source].kind, super::SourceKind::Header(_))
            || reader.find(source).is_empty()
    })
}

/// The limits of a rule's preflights, which cannot show their plan: the list that allows the most
/// over time, with each limit raised to the highest that its counter has in any list.
pub(super) fn highest_limits(base: &Terms, overrides: &[Terms]) -> Arc<[Limit]> {
    let lists = Vec::from_iter([base].into_iter().chain(overrides).map(limits_for_preflights));
    let best = lists.iter().reduce(|best, list| if rate(list) > rate(best) { list } else { best });
    let mut limits = best.cloned().unwrap_or_default();
    for other in lists.iter().flatten() {
        let is_lower = |limit: &Limit| {
            limit.counter_id() == other.counter_id()
                && (limit.limit < other.limit || limit.capacity() < other.capacity())
        };
        if let Some(at) = limits.iter().position(is_lower) {
            let limit = &mut limits[at];
            if limit.burst.or(other.burst).is_some() {
                limit.burst = Some(limit.capacity().max(other.capacity()));
            }
            limit.limit = limit.limit.max(other.limit);
        }
    }
    limits.into()
}

/// Leaves out a limit that is 0 unless a claim raises it, which would refuse every browser.
fn limits_for_preflights(terms: &Terms) -> Vec<Limit> {
    let Limits { written, sourced, .. } = &terms.limits;
    let needs_claim = |at: usize| written[at].limit == 0 && sourced.iter().any(|it| it.0 == at);
    (0..written.len()).filter(|&at| !needs_claim(at)).map(|at| written[at]).collect()
}

/// What a list allows in a millisecond, in the long run. An unlimited list ranks lowest.
fn rate(limits: &[Limit]) -> f64 {
    let rates = limits.iter().map(|limit| match limit.algorithm() {
        Algorithm::Concurrency if limit.limit > 0 => f64::MAX,
        _ => limit.limit as f64 / limit.span().0 as f64,
    });
    rates.reduce(f64::min).unwrap_or(-1.0)
}
