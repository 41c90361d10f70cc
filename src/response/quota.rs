//! The `X-RateLimit` headers.

use super::{Headers, Responder};
use crate::aside::aside;
use crate::limiter::{Line, Role, Tab};
use crate::time::{Now, SECOND};

impl Responder {
    /// Reports the tightest limit for each header suffix. Few settings need `now`, which costs a
    /// call to the host.
    #[inline(always)]
    pub fn quota_headers(&self, tab: &Tab, now: impl Fn() -> Now, headers: &mut impl Headers) {
        for (index, line) in tab.lines.iter().enumerate() {
            let response = &self.policy.rules[line.rule].response;
            let wording = &self.wordings[line.rule];
            if line.role != Role::Limit
                || !response.x_ratelimit_headers
                || tab.lines.len() > 1 && self.is_outdone(tab, index)
                || !headers.claim(&wording.limit_header, urgency(line))
            {
                continue;
            }
            let since = if response.reset_as_seconds { aside(|| now().on(line.clock)) } else { 0 };
            let reset = line.quota.reset.saturating_sub(since).div_ceil(SECOND);
            let names = [&wording.limit_header, &wording.remaining_header, &wording.reset_header];
            for (name, number) in
                names.into_iter().zip([line.limit.limit, line.quota.remaining, reset])
            {
                headers.set(name, itoa::Buffer::new().format(number).as_bytes());
            }
        }
        if self.ietf {
            self.ietf_headers(tab, now, headers);
        }
    }

    /// Whether another line, tighter or as tight and earlier, is reported under the same names.
    #[inline(never)]
    fn is_outdone(&self, tab: &Tab, index: usize) -> bool {
        let line = &tab.lines[index];
        tab.lines.iter().enumerate().any(|(other_index, other)| {
            let response = &self.policy.rules[other.rule].response;
            other.role == Role::Limit
                && response.x_ratelimit_headers
                && (other.precedence(), other_index) < (line.precedence(), index)
                && (other.rule == line.rule
                    || response.header_suffix
                        == self.policy.rules[line.rule].response.header_suffix)
        })
    }
}

#[inline]
pub(super) fn urgency(line: &Line) -> u64 {
    if line.verdict.rejects() { 0 } else { line.quota.remaining + 1 }
}
