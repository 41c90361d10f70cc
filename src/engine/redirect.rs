//! Requests that Envoy redirects internally.
//!
//! Envoy ends the stream with no response, and starts another for the target. The engine sees each
//! of these legs as a request of its own, and charges it only what the earlier legs were not
//! charged. All of the legs stay open until the last one ends, and its response settles them all.

use super::{Engine, Phase, RequestId, RequestState};
use crate::host::Host;
use crate::limiter::{Role, Transaction, Upstream};
use crate::time::{Micros, SteadyTime};

/// An earlier filter may delay the next leg, or answer it so that it never comes.
const WAIT_FOR_NEXT_LEG: Micros = Micros::from_millis(60_000);
const MAX_WAITING: usize = 10_000;

/// A random number, chosen by the host, that identifies a request in all of its legs.
pub type RedirectId = u64;

/// A request that is between two legs.
pub(super) struct Redirect {
    id: RedirectId,
    /// `None` if no rule has applied yet.
    last_leg: Option<RequestId>,
    expires: SteadyTime,
    /// Its concurrency slots have been released.
    is_late: bool,
}

impl<H: Host> Engine<H> {
    /// Takes the place of [`Self::handle_end`] for a request that was redirected. If the next leg
    /// `may_go_elsewhere`, such as to a newer policy, this one's slots are released at once.
    pub fn handle_redirect(
        &mut self,
        id: RedirectId,
        mut last_leg: Option<RequestId>,
        may_go_elsewhere: bool,
    ) {
        if let Some(leg) = last_leg {
            let request = &self.requests[leg];
            // Any filter may restart a stream. A leg that was not let through pays for no other.
            if request.phase != Phase::Running || !request.decision.enforced.is_allowed() {
                last_leg = request.earlier_leg;
                self.end_leg(leg);
            }
        }
        let expires = self.host.steady_clock() + WAIT_FOR_NEXT_LEG;
        self.redirects.push_back(Redirect { id, last_leg, expires, is_late: false });
        self.pending.wake();
        if may_go_elsewhere {
            self.expire_redirects();
        }
    }

    /// If this is false, the host need not look for a new request's [`RedirectId`].
    pub fn expects_redirect(&self) -> bool {
        !self.redirects.is_empty()
    }

    #[inline(never)]
    pub(super) fn take_last_leg(&mut self, id: RedirectId) -> Option<RequestId> {
        let index = self.redirects.iter().rposition(|redirect| redirect.id == id)?;
        self.redirects.remove(index)?.last_leg
    }

    /// Takes out of a new leg's decision what its earlier legs were charged.
    #[inline(never)]
    pub(super) fn deduct_earlier_legs(&mut self, id: RequestId) {
        let mut decision = std::mem::take(&mut self.requests[id].decision);
        let mut leg = id;
        while let Some(earlier) = self.requests[leg].earlier_leg {
            for charged in self.requests[earlier].decision.transactions_mut() {
                decision.transactions_mut().for_each(|transaction| deduct(charged, transaction));
            }
            leg = earlier;
        }
        self.requests[id].decision = decision;
    }

    /// `last`, and then the legs before it.
    pub(super) fn legs(&self, last: RequestId) -> impl Iterator<Item = &RequestState> {
        std::iter::successors(Some(&self.requests[last]), |leg| {
            Some(&self.requests[leg.earlier_leg?])
        })
    }

    #[inline(never)]
    pub(super) fn settle_earlier_legs(&mut self, mut leg: RequestId, upstream: &impl Upstream) {
        while let Some(earlier) = self.requests[leg].earlier_leg {
            self.settle(earlier, upstream);
            leg = earlier;
        }
    }

    /// The enforced charges of all the legs, for the response to describe. `None` if there is only one leg.
    pub(super) fn merge_legs(&self, last: RequestId) -> Option<Transaction> {
        self.requests[last].earlier_leg.map(|_| self.merge_several_legs(last))
    }

    #[cold]
    fn merge_several_legs(&self, last: RequestId) -> Transaction {
        let mut all = self.requests[last].decision.enforced.clone();
        for charge in self.legs(last).skip(1).flat_map(|leg| &leg.decision.enforced.charges) {
            if !all.charges.iter().any(|later| later.counter.tag() == charge.counter.tag()) {
                all.charges.push(charge.clone());
            }
        }
        all
    }

    /// Ends this leg and those before it.
    #[inline(never)]
    pub(super) fn end_legs(&mut self, mut leg: Option<RequestId>) {
        while let Some(id) = leg {
            leg = self.requests[id].earlier_leg;
            self.end_leg(id);
        }
    }

    /// The next leg usually starts before the worker is woken, and keeps its concurrency slots. A leg
    /// that is later than that may never come, so its slots are released. If it does come, it takes
    /// them again.
    #[inline(never)]
    pub(super) fn expire_redirects(&mut self) {
        if self.redirects.is_empty() {
            return;
        }
        let (now, steady) = (self.now(), self.host.steady_clock());
        for redirect in self.redirects.iter_mut().rev().take_while(|redirect| !redirect.is_late) {
            redirect.is_late = true;
            let mut leg = redirect.last_leg;
            while let Some(id) = leg {
                self.requests[id]
                    .decision
                    .transactions_mut()
                    .for_each(|it| self.limiter.finish(it, now));
                leg = self.requests[id].earlier_leg;
            }
        }
        while let Some(&Redirect { expires, last_leg, .. }) = self.redirects.front()
            && (expires <= steady || self.redirects.len() > MAX_WAITING)
        {
            self.redirects.pop_front();
            self.end_legs(last_leg);
        }
        self.schedule_flush();
    }
}

/// Takes out of `transaction` what an earlier leg was `charged`. If the legs differ, the higher cost
/// and the lower limit apply.
#[inline(never)]
fn deduct(charged: &mut Transaction, transaction: &mut Transaction) {
    let was_allowed = charged.is_allowed();
    transaction.rules.retain(|rule| !charged.rules.contains(rule));
    transaction.charges.retain_mut(|charge| {
        let counter = charge.counter;
        let same =
            charged.charges.iter_mut().find(|earlier| earlier.counter.tag() == counter.tag());
        let Some(earlier) = same.filter(|_| counter.counts_requests()) else { return true };
        let used = earlier.counter.limit.capacity().saturating_sub(earlier.result.quota.remaining);
        if was_allowed && used > counter.limit.capacity() {
            return true;
        }
        if !counter.has_slots() && (earlier.cost_header.is_some() || charge.cost_header.is_some()) {
            // The response will say what the whole request cost.
            earlier.cost_header = earlier.cost_header.take().or(charge.cost_header.take());
            charged.awaits_response = true;
            return false;
        }
        charge.amount = charge.amount.saturating_sub(earlier.amount);
        charge.amount > 0
    });
    // A ban's counters come after their client's limits, and are dropped if none of those is left.
    let mut limited = None;
    transaction.charges.retain(|charge| {
        if charge.counter.role == Role::Limit {
            limited = Some(charge.counter.client);
        }
        limited == Some(charge.counter.client)
    });
    transaction.holds_slots = transaction.charges.iter().any(|charge| charge.counter.has_slots());
}
