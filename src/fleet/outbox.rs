//! A worker's operations on their way to Redis, and what it does with the answers.

use std::collections::VecDeque;

use super::mirror::{self, Report};
use super::post::{Fate, Message};
use super::wire::{self, Operation, Reading, Verb};
use super::{Answer, Fleet, Outcome};
use crate::algorithm::Verdict;
use crate::host::Host;
use crate::limiter::{Adjustment, Change, Limiter, Role, same_counters};
use crate::mailbox::Mailbox;
use crate::time::{Clock, Micros, Millis, Now, SECOND};

/// Past this many operations with no answer yet, a request that needs Redis gets 503.
const MAX_UNANSWERED: usize = 4_096;

/// Shadow rules give way early: their requests do not wait, so nothing else slows them.
const MAX_UNANSWERED_FOR_SHADOW: usize = 256;

/// The most corrections that are kept through an outage.
const MAX_NOTES: usize = 32_768;

/// Small enough that a batch can be cut near its limit.
const MESSAGE_OPERATIONS: usize = 64;

/// Operations that nobody waits on gather for this long, as a call costs far more than one of them.
const GATHER_FOR: Micros = 20_000;

const POLL_PERIOD: Micros = 1_000;
const POLL_PERIOD_WHILE_DOWN: Micros = 20_000;

/// How long past the timeout an answer is looked for. The worker that had the message may have died.
const LOST_AFTER: Micros = 5_000_000;

const REPEAT_REFUSAL_FOR: Millis = SECOND;

struct Posted {
    id: u64,
    operations: Vec<Operation>,
    /// When its first request began to wait, or else when it was posted.
    made: Micros,
    has_tickets: bool,
}

pub(super) struct Outbox {
    /// Operations that are no use once they are late.
    pub asks: Vec<Operation>,
    /// Operations that must reach Redis however long that takes.
    pub notes: Vec<Operation>,
    posted: VecDeque<Posted>,
    posted_operations: usize,
    next_id: u64,
    last_poll: Micros,
    /// Somebody is waiting on an operation that has not been posted.
    pub is_urgent: bool,
    /// When the others are posted, if there are any.
    due: Option<Micros>,
}

impl Outbox {
    pub fn new(first_id: u64) -> Self {
        let (asks, notes, posted) = Default::default();
        let (posted_operations, last_poll, is_urgent, due) = Default::default();
        Self {
            asks,
            notes,
            posted,
            posted_operations,
            next_id: first_id,
            last_poll,
            is_urgent,
            due,
        }
    }

    pub fn is_full(&self, for_shadow: bool) -> bool {
        let bound = if for_shadow { MAX_UNANSWERED_FOR_SHADOW } else { MAX_UNANSWERED };
        self.asks.len() + self.notes.len() + self.posted_operations >= bound
    }

    fn has_paused_request(&self) -> bool {
        let asks = self.posted.iter().filter(|posted| posted.has_tickets);
        asks.flat_map(|posted| &posted.operations)
            .any(|ask| ask.ticket.is_some_and(|ticket| ticket.tab == 0))
    }

    #[inline]
    fn has_unposted(&self) -> bool {
        !self.asks.is_empty() || !self.notes.is_empty()
    }
}

impl<H: Host> Fleet<H> {
    /// Sees to it that new operations are posted soon, and returns whether that takes an earlier poll.
    #[inline]
    pub fn nudge(&mut self, limiter: &mut Limiter<H>, mailbox: &mut Mailbox<H>) -> bool {
        self.collect_adjustments(limiter);
        if !self.outbox.has_unposted() || self.caller.link.is_down() {
            return false;
        }
        if !self.outbox.is_urgent {
            let is_first = self.outbox.due.is_none();
            self.outbox.due.get_or_insert_with(|| self.host.steady_clock() + GATHER_FOR);
            return is_first;
        }
        // Envoy's timers may be several milliseconds late, so traffic does the waking where it can.
        let next_turn = self.caller.link.next_turn(self.caller.pace);
        if self.host.steady_clock() >= next_turn.min(self.outbox.last_poll + POLL_PERIOD) {
            mailbox.wake();
        }
        true
    }

    #[inline]
    fn collect_adjustments(&mut self, limiter: &mut Limiter<H>) {
        let Some(adjustments) =
            limiter.for_redis.as_mut().filter(|adjustments| !adjustments.is_empty())
        else {
            return;
        };
        self.outbox.is_urgent = true;
        for Adjustment { mut line, change } in adjustments.drain(..) {
            let verb;
            (verb, line.amount) = match change {
                Change::Add(amount) => (Verb::Add, amount),
                Change::GiveBack(amount) => (Verb::GiveBack, amount),
                Change::Renew(held) => (Verb::Renew, held),
            };
            if self.outbox.notes.len() < MAX_NOTES {
                self.outbox.notes.push(Operation::new(verb, vec![line], 0));
            } else {
                limiter.holder = self.rng.u32(..);
            }
        }
    }

    pub fn next_poll(&self) -> Option<Micros> {
        let is_busy = self.outbox.is_urgent || !self.outbox.posted.is_empty();
        let period = match () {
            _ if self.caller.is_calling() => POLL_PERIOD,
            _ if self.caller.link.is_down() => POLL_PERIOD_WHILE_DOWN,
            _ if is_busy => POLL_PERIOD,
            _ => return self.leases.next_return().into_iter().chain(self.outbox.due).min(),
        };
        Some(self.outbox.last_poll + period)
    }

    /// Reads answers and posts operations. Returns the bytes for Redis if it is this worker's turn.
    pub fn poll(
        &mut self,
        limiter: &mut Limiter<H>,
        mailbox: &mut Mailbox<H>,
        now: Now,
    ) -> Option<Vec<u8>> {
        let steady = self.host.steady_clock();
        self.outbox.last_poll = steady;
        let mut now = now;
        let letters: Vec<_> = std::iter::from_fn(|| mailbox.receive()).collect();
        if !letters.is_empty() {
            // The answers may be the first news of Redis's clock.
            self.read_link();
            now =
                Now::new(now.on(Clock::Proxy), self.redis_clock().unwrap_or(now.on(Clock::Redis)));
        }
        for letter in &letters {
            let (id, fate) = Fate::from_bytes(letter);
            if let Some(index) = self.outbox.posted.iter().position(|posted| posted.id == id) {
                self.close(limiter, index, fate, now);
            }
        }
        self.leases.return_ended(steady, &mut self.outbox.notes);
        self.collect_adjustments(limiter);

        let is_due = self.outbox.is_urgent || self.outbox.due.is_some_and(|due| due <= steady);
        let has_posted = is_due && self.post(limiter, mailbox, steady, now);
        let has_work = !self.outbox.posted.is_empty()
            || self.caller.is_calling()
            || self.caller.link.has_messages
            || self.caller.link.is_down();
        let is_paused = self.outbox.has_paused_request();
        let call = has_work.then(|| self.caller.poll(has_posted, is_paused, steady)).flatten();
        self.expire(limiter, steady, now);
        call
    }

    /// Notes go first, so that a slot is free again before the next request asks for it.
    fn post(
        &mut self,
        limiter: &mut Limiter<H>,
        mailbox: &mut Mailbox<H>,
        steady: Micros,
        now: Now,
    ) -> bool {
        (self.outbox.is_urgent, self.outbox.due) = (false, None);
        if self.caller.link.is_down() {
            let asks = std::mem::take(&mut self.outbox.asks);
            asks.into_iter().for_each(|ask| self.give_up(limiter, ask, now));
        }
        if self.caller.link.is_down() || !self.outbox.has_unposted() {
            return false;
        }
        for (operations, are_asks) in
            [(&mut self.outbox.notes, false), (&mut self.outbox.asks, true)]
        {
            let mut operations = operations.drain(..).peekable();
            while operations.peek().is_some() {
                let operations: Vec<_> = operations.by_ref().take(MESSAGE_OPERATIONS).collect();
                let first_waiting = operations.iter().find(|operation| operation.ticket.is_some());
                let made = first_waiting.map_or(steady, |operation| operation.made);
                self.outbox.next_id = self.outbox.next_id.wrapping_add(1);
                self.caller.post(&Message {
                    id: self.outbox.next_id,
                    reply_to: mailbox.queue(),
                    deadline: if are_asks { made + self.timeout } else { Micros::MAX },
                    operations: operations.len() as u64,
                    encoded: wire::encode(limiter.policy.id, &operations, now.on(Clock::Redis)),
                });
                self.outbox.posted_operations += operations.len();
                self.outbox.posted.push_back(Posted {
                    id: self.outbox.next_id,
                    operations,
                    made,
                    has_tickets: are_asks,
                });
            }
        }
        true
    }

    /// Ends the wait of requests that Redis will not answer in time.
    fn expire(&mut self, limiter: &mut Limiter<H>, steady: Micros, now: Now) {
        let is_down = self.caller.link.is_down();
        for posted in self.outbox.posted.iter_mut().filter(|posted| posted.has_tickets) {
            if is_down || steady >= posted.made + self.timeout {
                posted.has_tickets = false;
                for operation in &mut posted.operations {
                    let answer = operation.ticket.take().map(|ticket| Answer {
                        ticket,
                        asked: operation.made,
                        outcome: Outcome::Unanswered,
                    });
                    self.answers.extend(answer);
                }
            }
        }
        while self
            .outbox
            .posted
            .front()
            .is_some_and(|posted| steady >= posted.made + self.timeout + LOST_AFTER)
        {
            self.close(limiter, 0, Fate::Unknown, now);
        }
    }

    fn close(&mut self, limiter: &mut Limiter<H>, index: usize, fate: Fate, now: Now) {
        let Some(Posted { operations, .. }) = self.outbox.posted.remove(index) else { return };
        self.outbox.posted_operations -= operations.len();
        if let Fate::Answered(answer, redis_now) = fate
            && let Some(readings) = wire::decode(&operations, answer)
        {
            for (operation, reading) in operations.into_iter().zip(&readings) {
                self.absorb(limiter, operation, reading, redis_now, now);
            }
            return;
        }
        if !matches!(fate, Fate::NeverSent) {
            // A slot may have been taken, or not freed. Under a holder that is given up, it lapses.
            limiter.holder = self.rng.u32(..);
        }
        for operation in operations {
            self.give_up(limiter, operation, now);
        }
    }

    /// An operation with no answer is never sent again, and nothing is refunded for it.
    fn give_up(&mut self, limiter: &mut Limiter<H>, mut operation: Operation, now: Now) {
        for request in &operation.leases {
            self.leases.grant(request, &[], 0, 0, 0);
        }
        for line in operation.lines.iter_mut().filter(|line| line.role == Role::Overdraft) {
            limiter.adjust(line, Change::GiveBack(1), now);
        }
        self.answers.extend(operation.ticket.map(|ticket| Answer {
            ticket,
            asked: operation.made,
            outcome: Outcome::Unanswered,
        }));
    }

    fn absorb(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: Operation,
        reading: &Reading,
        redis_now: Millis,
        now: Now,
    ) {
        let Operation { verb, mut lines, leases, ticket, made } = operation;
        let mut snapshots = reading.snapshots.as_slice();
        for (group, &granted) in lines.chunk_by_mut(same_counters).zip(&reading.granted) {
            let own;
            (own, snapshots) = snapshots.split_at(group.len());
            mirror::absorb(
                limiter,
                group,
                &Report { snapshots: own, admitted: reading.admitted, granted, redis_now },
                now,
            );
            if let Some(request) = leases.iter().find(|request| request.client == group[0].client) {
                let limits = group.iter().take_while(|line| line.role == Role::Limit).count();
                self.outbox.notes.extend(self.leases.grant(
                    request,
                    &group[..limits],
                    granted,
                    made,
                    redis_now,
                ));
            }
            if reading.admitted {
                limiter.refusals.forget(group[0].client);
            } else if group.iter().any(|line| line.verdict.rejects()) {
                let seen = Now::from(redis_now.min(now.on(Clock::Redis)));
                limiter.refusals.remember(
                    &limiter.policy.rules[group[0].rule],
                    group,
                    seen,
                    REPEAT_REFUSAL_FOR,
                );
            }
        }
        match ticket {
            Some(ticket) => {
                if !reading.admitted && !lines.iter().any(|line| line.verdict.rejects()) {
                    lines[0].verdict = Verdict::Wait(1);
                }
                self.answers.push_back(Answer {
                    ticket,
                    asked: made,
                    outcome: Outcome::Decided(lines, reading.admitted),
                });
            }
            // Its request stopped waiting, so it was not admitted on this charge.
            None if verb == Verb::Take && reading.admitted => limiter.undo(&mut lines, now),
            None => {}
        }
    }

    /// Leaves what Redis should still hear for the workers of the next policy to send.
    pub fn hand_over(&mut self, limiter: &mut Limiter<H>, mailbox: &mut Mailbox<H>) {
        self.caller.abandon_call();
        self.leases.return_ended(Micros::MAX, &mut self.outbox.notes);
        self.collect_adjustments(limiter);
        self.outbox.asks.clear();
        if self.post(limiter, mailbox, self.host.steady_clock(), Now::from(self.host.wall_clock()))
        {
            self.caller.update_link(|link| link.has_messages = true);
        }
    }
}
