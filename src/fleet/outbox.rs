//! A worker's operations on their way to Redis.

use std::collections::VecDeque;

use super::Fleet;
use super::post::{Fate, Message};
use super::wire::{self, Operation, Verb};
use crate::host::Host;
use crate::limiter::{Adjustment, Change, Limiter};
use crate::mailbox::Mailbox;
use crate::time::{Clock, Micros, Now};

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

pub(super) struct Posted {
    id: u64,
    pub operations: Vec<Operation>,
    /// When its first request began to wait, or else when it was posted.
    pub made: Micros,
    pub has_tickets: bool,
}

pub(super) struct Outbox {
    /// Operations that are no use once they are late.
    pub asks: Vec<Operation>,
    /// Operations that must reach Redis however long that takes.
    pub notes: Vec<Operation>,
    pub posted: VecDeque<Posted>,
    pub posted_operations: usize,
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
