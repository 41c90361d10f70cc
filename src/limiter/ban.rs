//! Bans, which are built from ordinary counters.
//!
//! Each rejection adds a strike to a sliding log. The last strike fills a fixed window with a limit
//! of 1, and the client is banned until that window ends.

use super::charge::apply_ban;
use super::counters::{Counters, meter, used};
use super::{Change, Charge, Role};
use crate::algorithm::{Algorithm, Align, Limit, MAX_AMOUNT, Window};
use crate::policy::Rule;
use crate::store::Page;
use crate::time::Now;

/// The limits of the counters that one rule's ban needs.
pub(super) struct BanLimits {
    ban: Limit,
    strikes: Limit,
    unsettled: Option<Limit>,
}

impl BanLimits {
    pub fn of(rule: &Rule) -> Option<Box<Self>> {
        let ban = rule.ban?;
        let in_force =
            Limit::new(Algorithm::FixedWindow, 1, Window::Span(ban.duration), Align::FirstRequest);
        let strikes =
            Limit::new(Algorithm::SlidingLog, ban.after, Window::Span(ban.within), Align::Clock);
        let unsettled = Limit::new(Algorithm::Concurrency, MAX_AMOUNT, Window::None, Align::Clock);
        Some(Box::new(Self {
            ban: in_force.named("ban"),
            strikes: strikes.named(&format!("strikes within {}", ban.within.0)),
            unsettled: rule.count.is_some().then(|| unsettled.named("unsettled")),
        }))
    }

    /// The role, limit and amount of each charge that a request of this cost needs.
    pub fn charges(&self, cost: u64) -> impl Iterator<Item = (Role, &Limit, u64)> {
        let unsettled = self.unsettled.as_ref().map(|limit| (Role::Unsettled, limit, cost));
        [(Role::Ban, &self.ban, 1), (Role::Strikes, &self.strikes, 1)].into_iter().chain(unsettled)
    }
}

/// Counts a strike against a client that has been rejected, and bans it if that was the last one.
pub(super) fn strike(counters: &mut Counters, page: &mut Page, charges: &mut [Charge], now: Now) {
    let with_role = |role| charges.iter().find(|charge| charge.counter.role == role);
    let (Some(ban), Some(strikes)) = (with_role(Role::Ban), with_role(Role::Strikes)) else {
        return;
    };
    let time = now.on(ban.counter.clock);
    if used(page, &ban.counter, time) > 0 {
        return;
    }
    // It is no strike if the request would fit once the requests in flight were refunded.
    let unsettled = with_role(Role::Unsettled).map_or(0, |it| used(page, &it.counter, time));
    let is_strike = charges.iter().filter(|it| it.counter.role == Role::Limit).any(|charge| {
        let slack = if charge.counter.has_slots() { 0 } else { unsettled };
        meter(page, &charge.counter, time).1.verdict_with_slack(charge.amount, slack).rejects()
    });
    if is_strike && counters.change(page, strikes, Change::Add(1), time).remaining == 0 {
        if let Some(entry) = page.find(strikes.counter.tag()) {
            page.remove(entry);
        }
        let ends = counters.change(page, ban, Change::Add(1), time).reset;
        apply_ban(charges, ends, now);
    }
}
