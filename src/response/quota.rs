//! The `X-RateLimit` headers.

use smallvec::SmallVec;

use super::{Headers, Responder};
use crate::limiter::{Line, Role, Tab};
use crate::time::{Now, SECOND};

impl Responder {
    /// Reports the tightest limit for each header suffix. Few settings need `now`, which costs a
    /// call to the host.
    #[inline]
    pub fn quota_headers(&self, tab: &Tab, now: impl Fn() -> Now, headers: &mut impl Headers) {
        let response = |line: &Line| &self.policy.rules[line.rule].response;
        let mut tightest = SmallVec::<[&Line; 2]>::new();
        for line in tab
            .lines
            .iter()
            .filter(|line| line.role == Role::Limit && response(line).x_ratelimit_headers)
        {
            match tightest
                .iter_mut()
                .find(|other| response(other).header_suffix == response(line).header_suffix)
            {
                Some(other) if line.precedence() < other.precedence() => *other = line,
                Some(_) => {}
                None => tightest.push(line),
            }
        }

        let mut digits = itoa::Buffer::new();
        for line in &tightest {
            let wording = &self.wordings[line.rule];
            if headers.claim(&wording.limit_header, urgency(line)) {
                let since = if response(line).reset_as_seconds { now().on(line.clock) } else { 0 };
                let reset = line.quota.reset.saturating_sub(since).div_ceil(SECOND);
                headers.set(&wording.limit_header, digits.format(line.limit.limit).as_bytes());
                headers
                    .set(&wording.remaining_header, digits.format(line.quota.remaining).as_bytes());
                headers.set(&wording.reset_header, digits.format(reset).as_bytes());
            }
        }
        if self.ietf {
            self.ietf_headers(tab, now, headers);
        }
    }
}

#[inline]
pub(super) fn urgency(line: &Line) -> u64 {
    if line.verdict.rejects() { 0 } else { line.quota.remaining + 1 }
}
