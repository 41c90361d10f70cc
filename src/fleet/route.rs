//! Chooses how a request with fleet charges is decided. Choosing charges nothing and queues nothing.

use super::transport::{Health, MAX_ANSWER_SIZE};
use super::{Fleet, has_final_cost, split_charges, wire};
use crate::host::Host;
use crate::limiter::{Charge, Limiter, Transaction, same_client};
use crate::time::{Now, SteadyTime};

/// With this many operations unanswered, a worker decides further requests by itself.
const MAX_UNANSWERED: usize = 4_096;

/// Shadow rules stop earlier. Their requests do not wait, so nothing else would slow them down.
const MAX_UNANSWERED_FOR_SHADOW: usize = 256;

pub(super) enum Route {
    /// This worker holds leases for all of the fleet charges.
    Lease,
    Reject(RejectCause),
    /// Redis is down, slow or overloaded.
    Fallback,
    AskRedis {
        /// The request need not wait if its client has overdraft left.
        may_overdraw: bool,
        placement: Placement,
    },
}

/// Why the proxy can reject a request without asking Redis.
pub(super) enum RejectCause {
    ProxyRule,
    /// Redis has just rejected the same request.
    Cached,
    /// The local copy has no room, and Redis may not know that yet. It holds the fleet charges with
    /// their results.
    LocalCopy(Vec<Charge>),
}

/// Where a request waits in [`Awaited`](super::awaited::Awaited).
pub(super) enum Placement {
    /// In the operation of an identical request.
    Join(usize),
    Open,
    /// Behind its client's earlier operations.
    Defer,
}

impl<H: Host> Fleet<H> {
    pub(super) fn choose_route(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        steady: SteadyTime,
        now: Now,
    ) -> Route {
        if self.is_leased(transaction, steady, now) {
            return Route::Lease;
        }
        self.choose_route_without_lease(limiter, transaction, steady, now)
    }

    /// If leases cover all of the fleet charges, fills in their quotas.
    pub(super) fn is_leased(
        &self,
        transaction: &mut Transaction,
        steady: SteadyTime,
        now: Now,
    ) -> bool {
        has_final_cost(transaction)
            && split_charges(transaction)
                .1
                .chunk_by_mut(same_client)
                .all(|group| self.leases.covers(group, steady, now))
    }

    #[inline(never)]
    fn choose_route_without_lease(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        steady: SteadyTime,
        now: Now,
    ) -> Route {
        // Another worker may have found Redis healthy again since this one last looked.
        if self.transport.health() != Health::Good {
            self.refresh();
        }
        let may_overdraw =
            self.overdraft.is_some() && has_final_cost(transaction) && !self.is_full(false);
        let (own, fleet) = split_charges(transaction);
        if !limiter.has_room(own, now) {
            return Route::Reject(RejectCause::ProxyRule);
        }
        if self.is_down() {
            return Route::Fallback;
        }
        if fleet.chunk_by_mut(same_client).any(|group| limiter.rejections().look_up(group, now)) {
            return Route::Reject(RejectCause::Cached);
        }
        if self.lag.trusts_copy(fleet, steady) {
            let mut results = fleet.to_vec();
            if !limiter.has_room(&mut results, now) {
                return Route::Reject(RejectCause::LocalCopy(results));
            }
        }
        if self.transport.health() == Health::Slow || wire::answer_size(fleet) > MAX_ANSWER_SIZE {
            return Route::Fallback;
        }
        match self.find_placement(fleet) {
            Some(placement) => Route::AskRedis { may_overdraw, placement },
            None => Route::Fallback,
        }
    }

    /// `None` if the queue has no room.
    fn find_placement(&self, charges: &[Charge]) -> Option<Placement> {
        if let Some(index) = self.awaited.find_identical(charges) {
            return Some(Placement::Join(index));
        }
        let is_shadow = charges[0].counter.shadow;
        let is_full = self.is_full(is_shadow);
        if self.awaited.must_defer(charges, &self.policy, is_full) {
            (!is_shadow && self.awaited.can_defer()).then_some(Placement::Defer)
        } else {
            (!is_full).then_some(Placement::Open)
        }
    }

    pub(super) fn is_full(&self, for_shadow: bool) -> bool {
        let most = if for_shadow { MAX_UNANSWERED_FOR_SHADOW } else { MAX_UNANSWERED };
        self.awaited.ready.len() + self.outbox.background.len() + self.outbox.sent_operations
            >= most
    }
}
