//! Bans, made of ordinary counters: a log of strikes, and a window of one that the last strike opens.

use super::counters::meter;
use super::{Counters, Line, Role};
use crate::algorithm::{Algorithm, Align, Limit, MAX_AMOUNT, Quota, Verdict, Window};
use crate::policy::Rule;
use crate::store::Page;
use crate::time::Now;

pub(super) struct BanCounters {
    ban: Limit,
    strikes: Limit,
    unsettled: Option<Limit>,
}

impl BanCounters {
    pub fn of(rule: &Rule) -> Option<Box<Self>> {
        let ban = rule.ban?;
        let in_force =
            Limit::new(Algorithm::FixedWindow, 1, Window::Span(ban.duration), Align::FirstRequest);
        let strikes =
            Limit::new(Algorithm::SlidingLog, ban.after, Window::Span(ban.within), Align::Clock);
        let unsettled = Limit::new(Algorithm::Concurrency, MAX_AMOUNT, Window::None, Align::Clock);
        Some(Box::new(Self {
            ban: in_force.named("ban"),
            strikes: strikes.named(&format!("strikes within {}", ban.within)),
            unsettled: rule.count.is_some().then(|| unsettled.named("unsettled")),
        }))
    }

    /// The role, limit and amount of each line that a request of this cost needs.
    pub fn parts(&self, cost: u64) -> impl Iterator<Item = (Role, &Limit, u64)> {
        let unsettled = self.unsettled.as_ref().map(|limit| (Role::Unsettled, limit, cost));
        [(Role::Ban, &self.ban, 1), (Role::Strikes, &self.strikes, 1)].into_iter().chain(unsettled)
    }
}

/// Under a ban, none of the client's limits has anything left before it ends.
pub(super) fn extend_waits(lines: &mut [Line], now: Now) {
    let ban = lines.iter().find(|line| line.role == Role::Ban && line.verdict.rejects());
    if let Some(ends) = ban.map(|ban| ban.quota.reset) {
        wait_until(lines, ends, now);
    }
}

fn wait_until(lines: &mut [Line], ends: u64, now: Now) {
    for line in lines.iter_mut().filter(|line| line.role == Role::Limit) {
        let reset = if line.verdict.rejects() { line.quota.reset.max(ends) } else { ends };
        line.quota = Quota { remaining: 0, reset };
        line.verdict = line.verdict.max(Verdict::Wait(ends.saturating_sub(now.on(line.clock))));
    }
}

/// Records that one client's lines have rejected a request, and bans it if that is the last strike.
pub fn strike(counters: &mut Counters, page: &mut Page, lines: &mut [Line], now: Now) {
    let with_role = |role| lines.iter().find(|line| line.role == role);
    let (Some(ban), Some(strikes)) = (with_role(Role::Ban), with_role(Role::Strikes)) else {
        return;
    };
    let time = now.on(ban.clock);
    if counters.used(page, ban, time) > 0 {
        return;
    }
    let unsettled = with_role(Role::Unsettled).map_or(0, |line| counters.used(page, line, time));
    let deserved = lines.iter().filter(|line| line.role == Role::Limit).any(|line| {
        let slack = if line.is_slot() { 0 } else { unsettled };
        meter(page, line, time).1.verdict_with_slack(line.amount, slack).rejects()
    });
    if deserved && counters.add(page, strikes, 1, time).remaining == 0 {
        if let Some(entry) = page.find(strikes.tag()) {
            page.remove(entry);
        }
        let ends = counters.add(page, ban, 1, time).reset;
        wait_until(lines, ends, now);
    }
}
