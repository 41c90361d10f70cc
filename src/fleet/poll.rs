//! When a worker posts its operations, reads its answers, and tries for a turn at calling Redis.

use super::answers::times;
use super::link::Health;
use super::local_copy::may_withdraw;
use super::outbox::Envelope;
use super::post::Fate;
use super::wire::{Operation, Verb};
use super::{Fleet, RedisCall};
use crate::host::Host;
use crate::limiter::{Adjustment, Change, Limiter, Line};
use crate::mailbox::Mailbox;
use crate::time::{Clock, Micros, Millis, Now};

/// The most corrections that are kept through an outage.
const MAX_NOTES: usize = 32_768;

/// Operations that nobody waits on gather for this long, as a call costs far more than one of them.
const GATHER_FOR: Micros = 20_000;

/// The backlog goes a little at a time, so that requests that wait are not queued behind it.
const MAX_POSTED_CHARGES: usize = 128;

const POLL_PERIOD: Micros = 1_000;
const POLL_PERIOD_IN_TROUBLE: Micros = 10_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Refund {
    Other,
    ToFullCounter,
}

impl<H: Host> Fleet<H> {
    /// Sees to it that new operations are posted soon, and returns whether that takes an earlier poll.
    #[inline]
    pub fn nudge(&mut self, limiter: &mut Limiter<H>, mailbox: &mut Mailbox<H>) -> bool {
        let refund = self.collect_adjustments(limiter);
        let has_unposted = !self.asks.ready.is_empty()
            || !self.outbox.notes.is_empty()
            || !self.backlog.is_empty();
        if !has_unposted || self.caller.link.is_down() {
            return !self.asks.held.is_empty();
        }
        let steady = self.host.steady_clock();
        if !self.outbox.is_urgent {
            let is_first = self.outbox.due.is_none();
            self.outbox.due.get_or_insert(steady + GATHER_FOR);
            return is_first || !self.asks.held.is_empty();
        }
        if let Some(refund) = refund {
            self.hurry_refund(refund, limiter, mailbox, steady);
        }
        // Envoy's timers may be several milliseconds late, so traffic does the waking where it can.
        if steady
            >= self.caller.link.next_turn(self.caller.pace).min(self.outbox.last_poll + POLL_PERIOD)
        {
            mailbox.wake();
        }
        true
    }

    /// The client's next request may need the room, and may come to another worker before this one
    /// polls. So the refund is posted at once. A busy worker, which would post too many messages that
    /// way, tells the others that a rejection may be worth a second try.
    fn hurry_refund(
        &mut self,
        refund: Refund,
        limiter: &mut Limiter<H>,
        mailbox: &mut Mailbox<H>,
        steady: Micros,
    ) {
        let until = steady + self.caller.pace.overlap_after;
        if refund == Refund::ToFullCounter || steady >= self.outbox.last_hurried + POLL_PERIOD {
            self.outbox.last_hurried = steady;
            self.post(limiter, mailbox, steady);
            self.caller.update_link(|link| link.has_messages = true);
        } else if self.caller.link.refunds_unposted_until + POLL_PERIOD < until {
            self.caller.update_link(|link| link.refunds_unposted_until = until);
        }
    }

    /// Returns the most pressing of the refunds that Redis has to hear of.
    #[inline]
    fn collect_adjustments(&mut self, limiter: &mut Limiter<H>) -> Option<Refund> {
        let adjustments =
            limiter.for_redis.as_mut().filter(|adjustments| !adjustments.is_empty())?;
        let mut refund = None;
        for Adjustment { mut line, change } in adjustments.drain(..) {
            let verb;
            (verb, line.amount) = match change {
                Change::Add(amount) => (Verb::Add, amount),
                Change::GiveBack(amount) => (Verb::GiveBack, amount),
                Change::Renew(held) => (Verb::Renew, held),
            };
            match verb {
                Verb::Add if line.is_owed => {
                    self.unsettled = self.unsettled.saturating_sub(usize::from(!line.shadow));
                    self.owe(&line);
                    continue;
                }
                Verb::GiveBack => line.amount -= self.backlog.cancel(&line, Some(line.mark)),
                Verb::Renew if self.caller.link.is_down() || self.backlog.has(&line) => continue,
                // A release may overtake it. The slot that it then restores lapses with its holder.
                Verb::Renew => limiter.holder = self.rng.u32(..),
                _ => {}
            }
            if line.amount > 0 && self.outbox.notes.len() < MAX_NOTES {
                let was_full = line.quota.remaining <= line.amount;
                let kind = if was_full { Refund::ToFullCounter } else { Refund::Other };
                refund = refund.max((verb == Verb::GiveBack).then_some(kind));
                self.outbox.notes.push(Operation::new(verb, vec![line], 0));
                self.outbox.is_urgent = true;
            } else if line.amount > 0 {
                limiter.holder = self.rng.u32(..);
            }
        }
        refund
    }

    /// Whether a request or a call is being timed, which takes frequent polls.
    pub(super) fn is_timing(&self) -> bool {
        self.caller.is_calling()
            || !self.asks.ready.is_empty()
            || !self.asks.held.is_empty()
            || self.outbox.has_waiting_request()
    }

    pub fn next_poll(&self) -> Option<Micros> {
        let link = &self.caller.link;
        let period = match link.health {
            Health::Good if self.outbox.is_urgent || link.has_messages || self.is_timing() => {
                POLL_PERIOD
            }
            Health::Good => {
                return self.leases.next_return().into_iter().chain(self.outbox.due).min();
            }
            Health::Slow if self.outbox.has_waiting_request() => POLL_PERIOD,
            Health::Slow | Health::Down => POLL_PERIOD_IN_TROUBLE,
        };
        Some(self.outbox.last_poll + period)
    }

    /// Reads answers and posts operations. Returns a call to make if it is this worker's turn.
    pub fn poll(
        &mut self,
        limiter: &mut Limiter<H>,
        mailbox: &mut Mailbox<H>,
        mut now: Now,
    ) -> Option<RedisCall> {
        let steady = self.host.steady_clock();
        self.outbox.last_poll = steady;
        let turn = self.turn_clock(steady);
        let letters: Vec<_> = std::iter::from_fn(|| mailbox.receive()).collect();
        if !letters.is_empty() {
            // The answers may be the first news of Redis's clock.
            self.caller.read_link();
            now =
                Now::new(now.on(Clock::Proxy), self.redis_clock().unwrap_or(now.on(Clock::Redis)));
        }
        self.align_backlog();
        for letter in &letters {
            let (id, fate) = Fate::from_bytes(letter);
            if let Some(index) =
                self.outbox.posted.iter().position(|posted| posted.receipt.id == id)
            {
                self.close(limiter, index, fate, now);
            }
        }
        self.forget_lost(limiter, steady, now);
        if !self.asks.held.is_empty() && (!letters.is_empty() || turn >= self.asks.next_due) {
            self.review_held(limiter, turn, now);
        }
        self.leases.return_ended(steady, &mut self.outbox.notes);
        self.collect_adjustments(limiter);
        self.owes_enforced &= !self.backlog.is_empty() || self.outbox.posted_charges > 0;
        self.note_behind(steady);
        // An answer may have made room for more of the backlog.
        self.outbox.is_urgent |=
            !letters.is_empty() && !self.backlog.is_empty() && self.outbox.posted_charges == 0;

        let is_due = self.outbox.is_urgent || self.outbox.due.is_some_and(|due| due <= steady);
        let has_posted = is_due && self.post(limiter, mailbox, steady);
        let link = &self.caller.link;
        let has_work =
            !self.outbox.posted.is_empty() || link.has_messages || link.health != Health::Good;
        let is_paused = self.outbox.has_paused_request();
        let call = has_work.then(|| self.caller.poll(has_posted, is_paused, steady)).flatten();
        if self.caller.link.is_down() {
            self.stop_waiting();
        }
        self.expire(turn);
        call
    }

    /// Notes go first, so that a slot is free again before the next request asks for it.
    fn post(&mut self, limiter: &mut Limiter<H>, mailbox: &mut Mailbox<H>, steady: Micros) -> bool {
        (self.outbox.is_urgent, self.outbox.due) = (false, None);
        if self.caller.link.is_down() {
            return false;
        }
        let most = MAX_POSTED_CHARGES.saturating_sub(self.outbox.posted_charges);
        let charges = self.take_charges(limiter, Some(most));
        self.outbox.notes.extend(charges);
        self.post_all(limiter, mailbox, steady)
    }

    /// With no bound, it takes even the charges that should wait.
    fn take_charges(&mut self, limiter: &mut Limiter<H>, most: Option<usize>) -> Vec<Operation> {
        if self.backlog.is_empty() {
            return Vec::new();
        }
        self.align_backlog();
        let now = self.redis_now();
        // Redis may have charged some of these requests already. Its answer will say.
        let has_abandoned = self.outbox.posted.iter().any(|posted| posted.has_abandoned);
        let mut must_wait = |line: &Line| {
            has_abandoned && self.asks.is_open(line.client)
                || !line.shadow && may_withdraw(limiter, self.unread, line, now)
        };
        let mut is_ready = |line: &Line| most.is_none() || !must_wait(line);
        let debts = self.backlog.take(most.unwrap_or(usize::MAX), now, &mut is_ready);
        let mut used =
            |line: &Line| limiter.counters.used(&mut limiter.table.read(line.client), line, now);
        debts.into_iter().map(|debt| debt.into_operation(now, &mut used)).collect()
    }

    fn post_all(
        &mut self,
        limiter: &mut Limiter<H>,
        mailbox: &mut Mailbox<H>,
        steady: Micros,
    ) -> bool {
        if self.outbox.notes.is_empty() && self.asks.ready.is_empty() {
            return false;
        }
        let envelope = Envelope {
            policy: limiter.policy.id,
            reply_to: mailbox.queue(),
            steady,
            turn: self.caller.clock.at(steady),
            redis_now: self.redis_now(),
        };
        let now = self.now();
        for mut operations in
            [std::mem::take(&mut self.outbox.notes), std::mem::take(&mut self.asks.ready)]
        {
            operations.iter_mut().for_each(|operation| self.note_posted(limiter, operation, now));
            self.outbox.post(operations, &envelope, &mut |message| self.caller.queue.push(message));
        }
        true
    }

    fn now(&self) -> Now {
        Now::new(self.host.wall_clock(), self.redis_now())
    }

    pub(super) fn redis_now(&self) -> Millis {
        self.redis_clock().unwrap_or_else(|| self.host.wall_clock())
    }

    /// Leaves what Redis should still hear for the workers of the next policy to send.
    pub fn hand_over(&mut self, limiter: &mut Limiter<H>, mailbox: &mut Mailbox<H>) {
        self.caller.abandon_calls();
        self.leases.return_ended(Micros::MAX, &mut self.outbox.notes);
        self.collect_adjustments(limiter);
        for ask in
            std::mem::take(&mut self.outbox.posted).iter().flat_map(|posted| &posted.operations)
        {
            self.forget_posted(limiter, ask, self.now());
            self.assume_applied(ask);
            // This worker holds no slots now, so freeing one that it never got does no harm.
            let slots = ask.lines.iter().filter(|line| ask.is_abandoned && line.is_slot());
            self.outbox
                .notes
                .extend(slots.map(|line| {
                    Operation::new(Verb::GiveBack, vec![times(line, ask.requests)], 0)
                }));
        }
        let charges = self.take_charges(limiter, None);
        self.outbox.notes.extend(charges);
        let steady = self.host.steady_clock();
        if self.post_all(limiter, mailbox, steady) {
            self.caller.update_link(|link| link.has_messages = true);
            if self.caller.link.is_down() {
                self.caller.queue.tidy(steady);
            }
        }
        for operation in self.outbox.posted.iter().flat_map(|posted| &posted.operations) {
            self.forget_posted(limiter, operation, self.now());
        }
    }
}
