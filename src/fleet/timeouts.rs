//! What a worker does when Redis's answer is late, or does not come at all.

use std::collections::VecDeque;

use super::flush::clear_unread;
use super::outbox::first_deadline;
use super::transport::Delivery;
use super::wire::RECEIPT_LIFE;
use super::{Answer, Decided, Fleet, Operation};
use crate::host::Host;
use crate::limiter::{Limiter, Role, same_client};
use crate::time::{LoopTime, Now, SteadyTime};

impl<H: Host> Fleet<H> {
    /// Ends the wait of the requests that Redis has not answered by `now`.
    pub(super) fn time_out(&mut self, now: LoopTime) {
        for sent in self.outbox.sent.iter_mut().filter(|it| it.deadline.is_some_and(|at| at <= now))
        {
            for operation in sent.operations.iter_mut().filter(|it| it.deadline <= now) {
                sent.has_abandoned |= !operation.tickets.is_empty();
                abandon(operation, &mut self.answers);
            }
            sent.deadline = first_deadline(&sent.operations);
        }
    }

    /// Ends the wait of every request.
    pub fn stop_waiting(&mut self) {
        self.time_out(LoopTime::NEVER);
        for mut operation in std::mem::take(&mut self.awaited.ready) {
            self.awaited.close(&operation);
            self.give_up(&mut operation);
        }
        std::mem::take(&mut self.awaited.deferred).iter_mut().for_each(|it| self.give_up(it));
    }

    /// Moves each deferred operation on, if it can be rejected, has timed out or may now be sent.
    pub(super) fn review_deferred(
        &mut self,
        limiter: &mut Limiter<H>,
        loop_time: LoopTime,
        now: Now,
    ) {
        for mut operation in std::mem::take(&mut self.awaited.deferred) {
            let charges = &mut operation.charges;
            if charges
                .chunk_by_mut(same_client)
                .any(|group| limiter.rejections().look_up(group, now))
            {
                limiter.has_room(charges, now);
                for ticket in std::mem::take(&mut operation.tickets) {
                    let decided = Some(Decided { charges: charges.clone(), is_charged: false });
                    self.answers.push_back(Answer { ticket, asked: operation.made, decided });
                }
                self.cancel_lease_requests(&operation);
            } else if operation.deadline <= loop_time {
                self.give_up(&mut operation);
            } else if self.is_full(false)
                || operation.retry_at > Some(loop_time)
                || self.awaited.must_defer(charges, &self.policy, false)
            {
                self.awaited.defer(operation, loop_time);
            } else {
                // With a distant Redis, the wait so far has left too little time for a call.
                if operation.retry_at.is_none() {
                    operation.deadline = loop_time + self.timeout;
                }
                self.awaited.open(operation);
                self.outbox.is_urgent = true;
            }
        }
    }

    /// No answer will come for a message if the worker that was calling Redis with it has died.
    pub(super) fn forget_lost_messages(
        &mut self,
        limiter: &mut Limiter<H>,
        steady: SteadyTime,
        now: Now,
    ) {
        let lifetime = self.timeout + RECEIPT_LIFE.into();
        while self.outbox.sent.front().is_some_and(|sent| steady >= sent.at + lifetime) {
            self.handle_delivery(limiter, 0, Delivery::Lost, now);
        }
    }

    /// For an operation of a message that brought no usable answer.
    pub(super) fn handle_unanswered(
        &mut self,
        limiter: &mut Limiter<H>,
        mut operation: Operation,
        may_have_run: bool,
        now: Now,
    ) {
        clear_unread(limiter, &operation, now);
        if may_have_run {
            // A slot may have been taken, or not released.
            limiter.replace_holder();
            self.assume_applied(&operation);
        } else if !operation.tickets.is_empty()
            && self.moment().loop_time + self.transport.status().latency < operation.deadline
        {
            // It was this worker that was slow, and Redis can still answer in time.
            self.awaited.open(operation);
            self.outbox.is_urgent = true;
            return;
        }
        operation.charges.retain(|charge| charge.counter.role == Role::Overdraft);
        limiter.refund(&operation.charges, now);
        self.give_up(&mut operation);
    }

    fn give_up(&mut self, operation: &mut Operation) {
        self.cancel_lease_requests(operation);
        abandon(operation, &mut self.answers);
    }

    pub(super) fn cancel_lease_requests(&mut self, operation: &Operation) {
        operation.leases.iter().for_each(|request| self.leases.cancel_request(request));
    }

    /// For an operation whose answer will never be seen. If its requests were decided without it,
    /// the backlog must not charge them a second time.
    pub(super) fn assume_applied(&mut self, operation: &Operation) {
        if operation.is_abandoned {
            for charge in operation.charges.iter().filter(|charge| !charge.counter.has_slots()) {
                self.backlog.cancel(&charge.times(operation.requests), None);
            }
        }
    }
}

/// Hands an operation's requests back to be decided without Redis.
fn abandon(operation: &mut Operation, answers: &mut VecDeque<Answer>) {
    for ticket in std::mem::take(&mut operation.tickets) {
        operation.is_abandoned = true;
        answers.push_back(Answer { ticket, asked: operation.made, decided: None });
    }
}
