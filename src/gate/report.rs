//! Counting each rule's part in a decision.

use crate::host::{Host, RuleCounter};
use crate::limiter::{Standing, Tab};

#[inline(always)]
pub fn count_allowed(host: &impl Host, tab: &Tab) {
    tab.rules.iter().for_each(|&rule| host.count_rule(rule, RuleCounter::Allowed));
}

/// `rejected` is the counter for the rules that had no room.
#[inline(always)]
pub fn count(host: &impl Host, tab: &Tab, rejected: RuleCounter) {
    match (tab.standing, &tab.bad_request) {
        (Standing::Admitted, _) => count_allowed(host, tab),
        (Standing::Rejected, Some(bad_request)) => host.count_rule(bad_request.rule, rejected),
        (Standing::Rejected, None) => {
            for lines in tab.lines.chunk_by(|a, b| a.rule == b.rule) {
                if lines.iter().any(|line| line.verdict.rejects()) {
                    host.count_rule(lines[0].rule, rejected);
                    if tab.is_banned_by(lines[0].rule) {
                        host.count_rule(lines[0].rule, RuleCounter::Banned);
                    }
                }
            }
        }
        (Standing::Undecided | Standing::Unavailable, _) => {}
    }
}
