//! When a worker sends its operations and looks for answers.

use super::transport::{Health, Moment, RedisCall};
use super::{Fleet, Operation, Verb};
use crate::host::Host;
use crate::limiter::{Adjustment, Change, Charge, Counter, Limiter, RedisStatus, same_client};
use crate::time::{Clock, Micros, Now, RedisTime, SteadyTime};

/// The most background operations that are kept through an outage.
const MAX_BACKGROUND: usize = 32_768;

/// Background operations gather for this long, because a call costs far more than one of them.
const GATHER_FOR: Micros = Micros::from_millis(20);

/// The backlog is sent a little at a time, so that waiting requests are not queued behind all of it.
const MAX_SENT_LATE_CHARGES: usize = 128;

const POLL_PERIOD: Micros = Micros::from_millis(1);
const POLL_PERIOD_WHILE_UNHEALTHY: Micros = Micros::from_millis(10);

/// When [`Fleet::poll`] is needed after new work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Schedule {
    Unchanged,
    /// [`Fleet::next_poll`] may be earlier than it was.
    Earlier,
    /// As soon as the event loop turns.
    Now,
}

/// How urgent a refund is, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Refund {
    Other,
    ToFullCounter,
}

impl<H: Host> Fleet<H> {
    /// Call it after any event that may have made operations, so that they are sent soon.
    pub fn schedule_flush(&mut self, limiter: &mut Limiter<H>) -> Schedule {
        let refund = self.queue_adjustments(limiter);
        let has_unsent = !self.awaited.ready.is_empty()
            || !self.outbox.background.is_empty()
            || !self.backlog.is_empty();
        let mut is_earlier = !self.awaited.deferred.is_empty();
        if has_unsent && !self.is_down() {
            let steady = self.host.steady_clock();
            if self.outbox.is_urgent {
                return self.schedule_urgent_flush(limiter, refund, steady);
            }
            is_earlier |= self.outbox.due.is_none();
            self.outbox.due.get_or_insert(steady + GATHER_FOR);
        }
        if is_earlier { Schedule::Earlier } else { Schedule::Unchanged }
    }

    fn schedule_urgent_flush(
        &mut self,
        limiter: &mut Limiter<H>,
        refund: Option<Refund>,
        steady: SteadyTime,
    ) -> Schedule {
        // The client's next request may need the refunded room, and may come to another worker before
        // this one polls. So a refund is sent at once. A busy worker would send too many messages that
        // way, so it only warns the others that a rejection may be worth a second try.
        if refund == Some(Refund::ToFullCounter)
            || refund.is_some() && steady >= self.outbox.last_hurried + POLL_PERIOD
        {
            self.outbox.last_hurried = steady;
            self.flush(limiter, steady);
            self.transport.flush(steady);
        } else if refund.is_some() {
            self.transport.expect_refunds(steady);
        }
        // Envoy's timers may be several milliseconds late, so traffic triggers the poll where it can.
        let next_poll = self.transport.status().next_call.min(self.outbox.last_poll + POLL_PERIOD);
        if steady >= next_poll { Schedule::Now } else { Schedule::Earlier }
    }

    /// Makes operations of the limiter's adjustments. Returns the most urgent of the refunds.
    fn queue_adjustments(&mut self, limiter: &mut Limiter<H>) -> Option<Refund> {
        let adjustments = limiter.take_adjustments().into_iter();
        adjustments.filter_map(|adjustment| self.queue_adjustment(limiter, adjustment)).max()
    }

    fn queue_adjustment(
        &mut self,
        limiter: &mut Limiter<H>,
        adjustment: Adjustment,
    ) -> Option<Refund> {
        let Adjustment { mut charge, change } = adjustment;
        let verb;
        (verb, charge.amount) = match change {
            Change::Add(amount) => (Verb::Add, amount),
            Change::Refund(amount) => (Verb::Refund, amount),
            Change::Renew(held) => (Verb::Renew, held),
        };
        match verb {
            Verb::Add if charge.record.redis == RedisStatus::Owed => {
                if !charge.counter.shadow {
                    self.lag.remove_unsettled();
                }
                self.add_to_backlog(&charge);
                return None;
            }
            Verb::Refund => {
                charge.amount -= self.backlog.cancel(&charge, Some(charge.record.token))
            }
            Verb::Renew if self.is_down() || self.backlog.contains(&charge) => return None,
            // A release may overtake the renewal, which would then restore a slot that nobody holds.
            Verb::Renew => limiter.replace_holder(),
            _ => {}
        }
        if charge.amount == 0 {
            return None;
        }
        if self.outbox.background.len() >= MAX_BACKGROUND {
            limiter.replace_holder();
            return None;
        }
        let was_full = charge.result.quota.remaining <= charge.amount;
        self.outbox.background.push(Operation::background(verb, vec![charge]));
        self.outbox.is_urgent = true;
        (verb == Verb::Refund).then_some(if was_full {
            Refund::ToFullCounter
        } else {
            Refund::Other
        })
    }

    /// Whether a request or a call is being timed, which takes frequent polls.
    pub(super) fn is_timing(&self) -> bool {
        !self.awaited.ready.is_empty()
            || !self.awaited.deferred.is_empty()
            || self.outbox.has_waiting_request()
            || self.transport.status().is_calling
    }

    pub fn next_poll(&self) -> Option<SteadyTime> {
        let period = match self.transport.health() {
            Health::Good
                if self.outbox.is_urgent
                    || self.transport.status().has_messages
                    || self.is_timing() =>
            {
                POLL_PERIOD
            }
            Health::Good => {
                return self.leases.next_sweep().into_iter().chain(self.outbox.due).min();
            }
            Health::Slow if self.outbox.has_waiting_request() => POLL_PERIOD,
            Health::Slow | Health::Down => POLL_PERIOD_WHILE_UNHEALTHY,
        };
        Some(self.outbox.last_poll + period)
    }

    /// Reads answers, sends operations and ends waits that have timed out. Returns a call for the
    /// host to make, if one is due.
    pub fn poll(&mut self, limiter: &mut Limiter<H>, mut now: Now) -> Option<RedisCall> {
        let steady = self.host.steady_clock();
        self.outbox.last_poll = steady;
        let loop_time = self.loop_time(steady);
        let deliveries: Vec<_> = std::iter::from_fn(|| self.transport.receive()).collect();
        let has_deliveries = !deliveries.is_empty();
        if has_deliveries {
            // The answers may be the first news of Redis's clock.
            self.refresh();
            now = self.redis_time().map_or(now, |redis| now.with_redis(redis));
            self.update_backlog_clock();
        }
        for (id, delivery) in deliveries {
            if let Some(index) = self.outbox.sent.iter().position(|sent| sent.receipt.id == id) {
                self.handle_delivery(limiter, index, delivery, now);
            }
        }
        self.forget_lost_messages(limiter, steady, now);
        if !self.awaited.deferred.is_empty()
            && (has_deliveries || loop_time >= self.awaited.next_due)
        {
            self.review_deferred(limiter, loop_time, now);
        }
        self.leases.sweep(steady, &mut self.outbox.background);
        self.queue_adjustments(limiter);
        self.lag.has_unsent &= !self.backlog.is_empty() || self.outbox.sent_late_charges > 0;
        self.lag.extend(steady);
        // An answer may have made room for more of the backlog.
        self.outbox.is_urgent |=
            has_deliveries && !self.backlog.is_empty() && self.outbox.sent_late_charges == 0;

        if self.outbox.is_urgent || self.outbox.due.is_some_and(|due| due <= steady) {
            self.flush(limiter, steady);
        }
        let call = self.transport.poll(self.outbox.demand(), Moment { steady, loop_time });
        if self.is_down() {
            self.stop_waiting();
        }
        self.time_out(loop_time);
        call
    }

    fn update_backlog_clock(&mut self) {
        if !self.backlog.is_empty() {
            self.backlog.set_clock(self.host.wall_clock(), self.redis_time());
        }
    }

    fn flush(&mut self, limiter: &mut Limiter<H>, steady: SteadyTime) {
        (self.outbox.is_urgent, self.outbox.due) = (false, None);
        if !self.is_down() {
            self.queue_backlog(
                limiter,
                Some(MAX_SENT_LATE_CHARGES.saturating_sub(self.outbox.sent_late_charges)),
            );
            self.send_all(limiter, steady);
        }
    }

    /// Makes operations of up to `most` debts. With no bound, it takes even those that should wait.
    fn queue_backlog(&mut self, limiter: &mut Limiter<H>, most: Option<usize>) {
        if self.backlog.is_empty() {
            return;
        }
        self.update_backlog_clock();
        let (now, mut copy) = (RedisTime(self.now().on(Clock::Redis)), limiter.local_copy());
        let has_abandoned = self.outbox.sent.iter().any(|sent| sent.has_abandoned);
        let mut must_wait = |charge: &Charge| {
            // Redis may have charged some of these requests already. Its answer will say.
            has_abandoned && self.awaited.is_open(charge.counter.client)
                // Redis may be full of requests that are about to be withdrawn, and would drop the charge.
                || !charge.counter.shadow && copy.is_oversubscribed(charge, now)
        };
        let debts = self
            .backlog
            .take(most.unwrap_or(usize::MAX), &mut |it| most.is_none() || !must_wait(it));
        let mut used = |counter: &Counter| copy.used(counter, now);
        self.outbox
            .background
            .extend(debts.into_iter().map(|debt| debt.into_operation(now, &mut used)));
    }

    /// Background operations go first, so that a slot is free again before the next request asks for it.
    fn send_all(&mut self, limiter: &mut Limiter<H>, steady: SteadyTime) {
        if self.outbox.background.is_empty() && self.awaited.ready.is_empty() {
            return;
        }
        let (now, moment) = (self.now(), Moment { steady, loop_time: self.clock.at(steady) });
        let redis_now = RedisTime(now.on(Clock::Redis));
        for mut operations in
            [std::mem::take(&mut self.outbox.background), std::mem::take(&mut self.awaited.ready)]
        {
            for operation in &mut operations {
                let (requests, mut copy) = (operation.unread_requests(), limiter.local_copy());
                let groups = operation.charges.chunk_by(same_client);
                operation.used_when_sent =
                    groups.map(|it| copy.mark_unread(it, requests, now)).collect();
            }
            self.outbox.send(operations, &mut *self.transport, self.policy.id, moment, redis_now);
        }
    }

    /// Call it when the worker ends. What Redis should still hear is left for the workers of the next
    /// policy to send.
    pub fn shut_down(&mut self, limiter: &mut Limiter<H>) {
        let (now, steady) = (self.now(), self.host.steady_clock());
        self.transport.abandon_calls();
        self.leases.sweep(SteadyTime::NEVER, &mut self.outbox.background);
        self.queue_adjustments(limiter);
        let unanswered = std::mem::take(&mut self.outbox.sent);
        for operation in
            unanswered.iter().flat_map(|sent| &sent.operations).filter(|it| it.is_abandoned)
        {
            self.assume_applied(operation);
            // This worker holds no slots now, so releasing one that it never got does no harm.
            for slot in operation.charges.iter().filter(|charge| charge.counter.has_slots()) {
                let release =
                    Operation::background(Verb::Refund, vec![slot.times(operation.requests)]);
                self.outbox.background.push(release);
            }
        }
        self.queue_backlog(limiter, None);
        self.send_all(limiter, steady);
        self.transport.flush(steady);
        for operation in
            unanswered.iter().chain(&self.outbox.sent).flat_map(|sent| &sent.operations)
        {
            clear_unread(limiter, operation, now);
        }
    }
}

/// For an operation that was sent, and whose answer will not update the local copy.
pub(super) fn clear_unread<H: Host>(limiter: &mut Limiter<H>, operation: &Operation, now: Now) {
    for group in operation.charges.chunk_by(same_client) {
        limiter.local_copy().clear_unread(group, operation.unread_requests(), now);
    }
}
