//! One limit across many proxies, counted in Redis. No I/O: calls and replies pass through as bytes.
//!
//! This module decides which way each request goes. `outbox` gets operations to Redis, and `answers`
//! deals with what comes back.

mod answers;
mod caller;
mod lease;
mod link;
mod mirror;
mod outbox;
mod post;
pub mod resp;
pub mod wire;

use std::collections::VecDeque;

use caller::Caller;
use lease::Leases;
use outbox::Outbox;
use wire::{Operation, Verb};

use crate::algorithm::{Algorithm, Align, Limit, Window};
use crate::host::{Counter, Host};
use crate::limiter::{Limiter, Line, Role, Standing, Tab, same_counters};
use crate::policy::{OnError, Redis};
use crate::time::{Clock, MICROS_PER_MILLI, Micros, Millis, Now};

/// Names a tab that is waiting for Redis.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub visit: usize,
    pub tab: usize,
}

pub struct Answer {
    pub ticket: Ticket,
    asked: Micros,
    outcome: Outcome,
}

enum Outcome {
    /// The tab's fleet lines, filled in, and whether they were charged.
    Decided(Vec<Line>, bool),
    Unanswered,
}

/// One worker's part in the fleet.
pub struct Fleet<H> {
    host: H,
    on_error: OnError,
    timeout: Micros,
    overdraft: Option<Limit>,
    leases: Leases,
    outbox: Outbox,
    caller: Caller<H>,
    answers: VecDeque<Answer>,
    rng: fastrand::Rng,
}

impl<H: Host> Fleet<H> {
    pub fn new(
        limiter: &mut Limiter<H>,
        host: H,
        redis: &Redis,
        password: Option<String>,
        mut rng: fastrand::Rng,
    ) -> Self {
        limiter.for_redis = Some(Vec::new());
        let overdraft =
            Limit::new(Algorithm::Concurrency, redis.overdraft, Window::None, Align::Clock);
        Self {
            on_error: redis.on_error,
            timeout: redis.timeout * MICROS_PER_MILLI,
            overdraft: (redis.overdraft > 0).then(|| overdraft.named("overdraft")),
            leases: Leases::new(rng.fork()),
            outbox: Outbox::new(rng.u64(..)),
            caller: Caller::new(host.clone(), &limiter.policy, redis, password),
            answers: VecDeque::new(),
            host,
            rng,
        }
    }

    /// Once Redis has answered this proxy.
    #[inline(never)]
    pub fn redis_clock(&self) -> Option<Millis> {
        self.caller.link.redis_clock(self.host.steady_clock())
    }

    /// Decides a tab, or leaves it undecided until [`Self::next_answer`] returns its ticket.
    #[inline]
    pub fn take(&mut self, limiter: &mut Limiter<H>, tab: &mut Tab, ticket: Ticket, now: Now) {
        let split = first_fleet_line(tab);
        if tab.standing != Standing::Undecided || split == tab.lines.len() {
            return limiter.take(tab, now);
        }
        let steady = self.host.steady_clock();
        // Only a charge that is final and immediate can be made before Redis knows of it.
        let is_final = !tab.awaits_response
            && !tab.holds_slots
            && tab.lines.iter().all(|line| line.limit.max_delay == 0);
        let (own, fleet) = tab.lines.split_at_mut(split);

        let admitted = if is_final
            && fleet.chunk_by_mut(same_counters).all(|lines| self.leases.covers(lines, steady, now))
        {
            let admitted = limiter.take_lines(own, now);
            for lines in fleet.chunk_by(same_counters).filter(|_| admitted) {
                if let Some((renewal, is_urgent)) = self.leases.spend(lines, steady) {
                    self.outbox.asks.push(renewal);
                    self.outbox.is_urgent |= is_urgent;
                }
            }
            admitted
        } else if self.is_down() {
            return self.fall_back(limiter, tab, now);
        } else if !limiter.peek(own, now) {
            limiter.record_rejection(own, now);
            limiter.peek(fleet, now);
            false
        } else if fleet.chunk_by_mut(same_counters).any(|lines| limiter.refusals.recall(lines, now))
        {
            limiter.peek(fleet, now);
            false
        } else if self.outbox.is_full(fleet[0].shadow) {
            return self.turn_away(tab);
        } else {
            let mut operation = Operation::new(Verb::Take, fleet.to_vec(), steady);
            for lines in fleet.chunk_by(same_counters).filter(|_| is_final) {
                operation.leases.extend(self.leases.note_demand(lines, steady));
            }
            if !(is_final && self.overdraw(limiter, tab, &mut operation, now)) {
                (operation.ticket, self.outbox.is_urgent) = (Some(ticket), true);
                return self.outbox.asks.push(operation);
            }
            self.outbox.notes.push(operation);
            true
        };
        self.host.count(Counter::RedisLocalDecisions, 1);
        limiter.conclude(tab, admitted);
    }

    /// Another worker's probe may have closed the breaker since this one last looked.
    fn is_down(&mut self) -> bool {
        if self.caller.link.is_down() {
            self.read_link();
        }
        self.caller.link.is_down()
    }

    /// Admits a request on the proxy's own copy of the counts, if its overdraft allows.
    fn overdraw(
        &mut self,
        limiter: &mut Limiter<H>,
        tab: &mut Tab,
        operation: &mut Operation,
        now: Now,
    ) -> bool {
        let Some(limit) = self.overdraft else { return false };
        let split = first_fleet_line(tab);
        let mut lines = Vec::with_capacity(tab.lines.len() + 1);
        lines.extend_from_slice(&tab.lines[..split]);
        for group in operation.lines.chunk_by(same_counters) {
            lines.extend_from_slice(group);
            lines.push(Line { role: Role::Overdraft, limit, amount: 1, ..group[0].clone() });
        }
        if !limiter.try_lines(&mut lines, now) {
            return false;
        }
        for (line, charged) in
            tab.lines.iter_mut().zip(lines.iter().filter(|line| line.role != Role::Overdraft))
        {
            line.quota = charged.quota;
        }
        lines.drain(..split);
        // Redis should know at once if the client's next requests may have to ask it.
        self.outbox.is_urgent |= lines.iter().any(|line| match line.role {
            Role::Overdraft => line.quota.remaining == 0,
            Role::Limit => line.quota.remaining < limit.limit,
            _ => false,
        });
        (operation.verb, operation.lines) = (Verb::Force, lines);
        true
    }

    fn fall_back(&self, limiter: &mut Limiter<H>, tab: &mut Tab, now: Now) {
        match self.on_error {
            OnError::Local => {}
            OnError::Allow => tab.lines.truncate(first_fleet_line(tab)),
            OnError::Reject => tab.standing = Standing::Unavailable,
        }
        limiter.take(tab, now);
    }

    fn turn_away(&self, tab: &mut Tab) {
        self.host.count(Counter::RedisOverloaded, 1);
        tab.standing = Standing::Unavailable;
    }

    pub fn next_answer(&mut self) -> Option<Answer> {
        self.answers.pop_front()
    }

    /// Decides a tab that has been waiting.
    pub fn conclude(&mut self, limiter: &mut Limiter<H>, tab: &mut Tab, answer: Answer, now: Now) {
        self.host.count(Counter::RedisWaits, 1);
        self.host.count(
            Counter::RedisWaitMicroseconds,
            self.host.steady_clock().saturating_sub(answer.asked),
        );
        match answer.outcome {
            Outcome::Unanswered if self.caller.link.is_down() => self.fall_back(limiter, tab, now),
            // While Redis is well, `on_error` would be a way round the limit.
            Outcome::Unanswered => self.turn_away(tab),
            Outcome::Decided(lines, charged) => {
                let split = first_fleet_line(tab);
                tab.lines.truncate(split);
                tab.lines.extend(lines);
                let (own, fleet) = tab.lines.split_at_mut(split);
                let admitted = charged && limiter.take_lines(own, now);
                if charged && !admitted {
                    limiter.undo(fleet, now);
                }
                limiter.conclude(tab, admitted);
            }
        }
    }

    pub fn read_link(&mut self) {
        self.caller.update_link(|_| {});
    }

    pub fn on_timer(&mut self) {
        self.caller.on_timer();
    }

    pub fn on_reply(&mut self, reply: Result<&[u8], &str>) {
        self.caller.on_reply(reply);
    }
}

#[inline]
fn first_fleet_line(tab: &Tab) -> usize {
    tab.lines.partition_point(|line| line.clock == Clock::Proxy)
}
