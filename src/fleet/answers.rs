//! What a worker does with Redis's answers.

use super::flush::clear_unread;
use super::transport::Delivery;
use super::wire::{self, OperationResult};
use super::{Answer, Decided, Fleet, Operation, Verb};
use crate::algorithm::Verdict;
use crate::host::Host;
use crate::limiter::{Charge, CopyUpdate, Limiter, RedisCounters, RedisStatus, Role, same_client};
use crate::policy::OnError;
use crate::time::{Clock, Millis, Now, RedisTime, SECOND};

const CACHE_REJECTION_FOR: Millis = SECOND;

/// What holds for all the operations of an answered message.
#[derive(Clone, Copy)]
struct Reply {
    /// When Redis ran the message.
    applied: RedisTime,
    may_have_overtaken: bool,
    /// How many of this worker's earlier messages have no answer yet.
    earlier_unanswered: usize,
}

impl<H: Host> Fleet<H> {
    /// `index` is the message's place in the outbox.
    pub(super) fn handle_delivery(
        &mut self,
        limiter: &mut Limiter<H>,
        index: usize,
        delivery: Delivery,
        now: Now,
    ) {
        let Some(operations) = self.outbox.remove(index, matches!(delivery, Delivery::Lost)) else {
            return;
        };
        operations.iter().filter(|it| it.verb == Verb::Take).for_each(|it| self.awaited.close(it));
        if let Delivery::Answered { ref answer, may_have_overtaken } = delivery
            && let Some((applied, results)) = wire::decode(&operations, answer)
        {
            let reply = Reply { applied, may_have_overtaken, earlier_unanswered: index };
            for (operation, result) in operations.into_iter().zip(&results) {
                match operation.verb {
                    Verb::Take | Verb::Force => {
                        self.handle_decision(limiter, operation, result, reply, now)
                    }
                    Verb::LateCharge => {
                        follow_late_charge(limiter, &operation, result, applied, now)
                    }
                    _ => clear_unread(limiter, &operation, now),
                }
            }
        } else {
            let may_have_run = !matches!(delivery, Delivery::NeverSent);
            operations
                .into_iter()
                .for_each(|it| self.handle_unanswered(limiter, it, may_have_run, now));
        }
    }

    fn handle_decision(
        &mut self,
        limiter: &mut Limiter<H>,
        mut operation: Operation,
        result: &OperationResult,
        reply: Reply,
        now: Now,
    ) {
        let mut requests = vec![operation.charges.clone(); operation.requests];
        let kept = self.read_clients(limiter, &operation, &mut requests, result, reply, now);
        if operation.is_abandoned {
            clear_unread(limiter, &operation, now);
        }
        self.withdraw(limiter, &requests[0], result.allowed - kept, now);
        if reply.may_have_overtaken
            && operation.retry_at.is_none()
            && result.allowed < operation.tickets.len()
            && requests.last().is_some_and(|charges| could_pass_after_refund(charges))
        {
            self.retry(limiter, &mut operation, &requests[result.allowed], result.allowed);
        }
        for (index, (&ticket, mut charges)) in operation.tickets.iter().zip(requests).enumerate() {
            let is_charged = index < result.allowed;
            // Redis's word stands even if its snapshots do not explain the rejection.
            if !is_charged && !charges.iter().any(Charge::is_rejected) {
                charges[0].result.verdict = Verdict::Wait(Millis(1));
            }
            let is_withdrawn = is_charged && index >= kept;
            let decided = (!is_withdrawn).then_some(Decided { charges, is_charged });
            self.answers.push_back(Answer { ticket, asked: operation.made, decided });
        }
    }

    /// Fills in the results of each request's charges, and updates each client's lease, local copy
    /// and cached rejection. Returns how many of the requests that Redis allowed stay allowed.
    fn read_clients(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: &Operation,
        requests: &mut [Vec<Charge>],
        result: &OperationResult,
        reply: Reply,
        now: Now,
    ) -> usize {
        let mut kept = if operation.is_abandoned { 0 } else { result.allowed };
        let mut group = 0..0;
        for (index, sent) in operation.charges.chunk_by(same_client).enumerate() {
            group = group.end..group.end + sent.len();
            let mut redis =
                RedisCounters::new(sent, &result.snapshots[group.clone()], reply.applied);
            for (request, charges) in requests.iter_mut().enumerate() {
                redis.replay(&mut charges[group.clone()], request < result.allowed);
            }
            let last = &requests[requests.len() - 1][group.clone()];
            self.accept_lease(
                limiter,
                operation,
                &mut redis,
                last,
                result.granted[index],
                reply.applied,
            );
            if operation.is_abandoned {
                continue;
            }
            let withdrawn = self.update_copy(limiter, operation, index, redis, kept, now);
            if withdrawn > 0 {
                kept -= withdrawn;
                refund_copy(limiter, &requests[0][..group.start], withdrawn, now);
            }
            if result.allowed > 0 {
                // A cheaper request has been allowed, so a cached wait may now be too short.
                limiter.rejections().remove(last[0].counter.client);
            }
            self.cache_rejection(limiter, last, reply, now);
        }
        kept
    }

    fn accept_lease(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: &Operation,
        redis: &mut RedisCounters,
        charges: &[Charge],
        granted: u64,
        applied: RedisTime,
    ) {
        let client = charges[0].counter.client;
        let Some(request) = operation.leases.iter().find(|it| it.client == client) else { return };
        redis.add_lease(charges, granted);
        let replaced = self.leases.grant(request, charges, granted, operation.made, applied);
        self.outbox.background.extend(replaced);
        // Permits are spent without checking the local copy, so Redis must know all that it holds.
        if self.lag.has_lagged(operation.made) && limiter.local_copy().is_ahead_of(redis, charges) {
            self.leases.revoke(client);
        }
    }

    /// Adds `allowed` requests to the local copy of the operation's client number `index`. Returns
    /// how many do not fit, because the proxy gave their room to others while it decided by itself.
    fn update_copy(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: &Operation,
        index: usize,
        redis: RedisCounters,
        allowed: usize,
        now: Now,
    ) -> usize {
        let Some(charges) = operation.charges.chunk_by(same_client).nth(index) else { return 0 };
        // A request on overdraft was added to the copy when it was allowed.
        let ends_overdraft = operation.verb == Verb::Force;
        let allowed = if ends_overdraft { 0 } else { allowed };
        let is_in_step = !ends_overdraft && !self.lag.has_lagged(operation.made);
        let known_to_redis = operation.used_when_sent.get(index).filter(|_| is_in_step);
        let read = operation.unread_requests();
        let update = CopyUpdate { charges, redis, read, allowed, ends_overdraft, known_to_redis };
        let mut is_trusted = || {
            // The worker that filled the copy may have announced that only a moment ago.
            self.lag.refresh();
            self.lag.trusts_copy(charges, operation.made)
        };
        allowed - limiter.local_copy().update(update, now, &mut is_trusted)
    }

    fn cache_rejection(
        &self,
        limiter: &mut Limiter<H>,
        charges: &[Charge],
        reply: Reply,
        now: Now,
    ) {
        // An earlier request may be what filled the counter. If that one times out, it must not be
        // rejected because of its own charge.
        if charges.iter().any(Charge::is_rejected)
            && !self.outbox.has_request_of(charges[0].counter.client, reply.earlier_unanswered)
        {
            let rejected_at = now.with_redis(RedisTime(reply.applied.0.min(now.on(Clock::Redis))));
            limiter.rejections().insert(charges, rejected_at, CACHE_REJECTION_FOR);
        }
    }

    /// Takes back what Redis charged for requests that were decided without its answer. Those that
    /// the proxy allowed are in the backlog, so the two cancel out.
    fn withdraw(
        &mut self,
        limiter: &mut Limiter<H>,
        charges: &[Charge],
        requests: usize,
        now: Now,
    ) {
        for charge in charges.iter().filter(|it| requests > 0 && it.counter.counts_requests()) {
            let (mut charge, counter) = (charge.times(requests), charge.counter);
            charge.amount -= self.backlog.cancel(&charge, Some(charge.record.token));
            // If the local copy is full, the charge stays. It stands for requests that another worker
            // allowed, whose own late charges may have found Redis full.
            let stays = self.on_error != OnError::Reject
                && !counter.has_slots()
                && !counter.limit.is_refundable
                && limiter.local_copy().used(&counter, RedisTime(now.on(Clock::Redis)))
                    >= counter.limit.capacity();
            if charge.amount > 0 && !stays {
                self.outbox.background.push(Operation::background(Verb::Refund, vec![charge]));
                self.outbox.is_urgent = true;
            }
        }
    }

    /// Asks once more for the requests from number `allowed` on, because a refund that was on its
    /// way to Redis may have made room.
    fn retry(
        &mut self,
        limiter: &Limiter<H>,
        operation: &mut Operation,
        charges: &[Charge],
        allowed: usize,
    ) {
        // The first rejection has been counted as a strike already.
        let mut charges: Vec<_> =
            charges.iter().filter(|it| it.counter.role != Role::Strikes).cloned().collect();
        for slot in charges.iter_mut().filter(|charge| charge.counter.has_slots()) {
            slot.record.token = limiter.holder().into();
        }
        let mut retry = Operation::new(Verb::Take, charges, operation.made);
        retry.tickets.extend(operation.tickets.drain(allowed..));
        retry.requests = retry.tickets.len();
        let loop_time = self.moment().loop_time;
        let retry_at = loop_time + self.transport.status().reorder_window;
        (retry.retry_at, retry.deadline) = (Some(retry_at), retry_at + self.timeout);
        self.awaited.defer(retry, loop_time);
    }
}

/// Raises the local copy to the count that Redis reports after a late charge.
fn follow_late_charge<H: Host>(
    limiter: &mut Limiter<H>,
    operation: &Operation,
    result: &OperationResult,
    applied: RedisTime,
    now: Now,
) {
    let charges = &operation.charges[..1];
    let redis = RedisCounters::new(charges, &result.snapshots, applied);
    let update = CopyUpdate {
        charges,
        redis,
        read: 0,
        allowed: 0,
        ends_overdraft: false,
        known_to_redis: None,
    };
    limiter.local_copy().update(update, now, &mut || false);
}

/// Refunds this many requests in the local copy, and not in Redis.
fn refund_copy<H: Host>(limiter: &mut Limiter<H>, charges: &[Charge], requests: usize, now: Now) {
    let mut charges: Vec<_> = charges.iter().map(|charge| charge.times(requests)).collect();
    charges.iter_mut().for_each(|charge| charge.record.redis = RedisStatus::NotCounted);
    limiter.refund(&charges, now);
}

fn could_pass_after_refund(charges: &[Charge]) -> bool {
    charges.iter().filter(|charge| charge.is_rejected()).all(|Charge { counter, .. }| {
        counter.role == Role::Limit && (counter.has_slots() || counter.limit.is_refundable)
    })
}
