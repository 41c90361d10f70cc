//! One limit across many proxies, counted in Redis. No I/O: calls and replies pass through as bytes.
//!
//! This module decides which way each request goes. `poll` gets operations to Redis, `answers` deals
//! with what comes back, and `fallback` decides the requests that Redis cannot.

mod answers;
mod asks;
mod backlog;
mod caller;
mod fallback;
mod lease;
mod link;
mod local_copy;
mod mirror;
mod outbox;
mod pipeline;
mod poll;
mod post;
mod queue;
pub mod resp;
mod turn_clock;
pub mod wire;

use std::collections::VecDeque;

use asks::Asks;
use backlog::Backlog;
use caller::Caller;
pub use caller::{CallError, CallId, RedisCall};
use lease::Leases;
use link::Health;
use outbox::Outbox;
use queue::MAX_ANSWER_SIZE;
use wire::{Operation, Verb};

use crate::algorithm::{Algorithm, Align, Limit, Window};
use crate::host::{Counter, Host};
use crate::limiter::{Limiter, Line, Role, Standing, Tab, same_counters};
use crate::policy::{OnError, Policy, Redis};
use crate::time::{Clock, Micros, Millis, Now};

/// Past this many operations with no answer yet, a worker decides further requests by itself.
const MAX_UNANSWERED: usize = 4_096;

/// Shadow rules give way early: their requests do not wait, so nothing else slows them.
const MAX_UNANSWERED_FOR_SHADOW: usize = 256;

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

/// How a request that no lease covers is decided.
enum Route {
    /// One of the proxy's own rules has no room.
    RejectByOwnRule,
    /// The proxy knows that Redis would reject it.
    RejectAgain,
    /// The proxy's copy of the counts has no room, and is ahead of Redis.
    RejectByCopy,
    FallBack,
    Queue,
    /// Behind its client's earlier requests.
    Hold,
}

/// One worker's part in the fleet.
pub struct Fleet<H> {
    host: H,
    on_error: OnError,
    overdraft: Option<Limit>,
    /// For the lines of [`Role::Unread`].
    unread: Limit,
    leases: Leases,
    asks: Asks,
    outbox: Outbox,
    backlog: Backlog,
    is_backlog_on_wall_clock: bool,
    /// Redis has yet to confirm a charge for a rule that is enforced.
    owes_enforced: bool,
    /// How many enforced charges that Redis is owed await their responses, and when the latest was made.
    unsettled: usize,
    last_unsettled: Micros,
    /// Holds the slots that are taken without Redis. It changes each second, so that such a slot
    /// lapses even if its release reaches Redis before it does.
    fallback_holder: u32,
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
            overdraft: (redis.overdraft > 0).then(|| overdraft.named("overdraft")),
            unread: overdraft.named("unread"),
            leases: Leases::new(rng.fork()),
            asks: Asks::default(),
            outbox: Outbox::new(&mut rng),
            backlog: Backlog::new(rng.u32(..) as usize),
            is_backlog_on_wall_clock: false,
            owes_enforced: false,
            unsettled: 0,
            last_unsettled: 0,
            fallback_holder: rng.u32(..),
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
        let admitted = if self.is_leased(tab, steady, now) {
            let (own, fleet) = tab.lines.split_at_mut(split);
            let admitted = limiter.take_lines(own, now);
            if admitted {
                self.spend_leases(fleet, steady);
            }
            admitted
        } else {
            match self.choose_route(limiter, tab, steady, now) {
                Route::RejectByOwnRule => {
                    limiter.record_rejection(&mut tab.lines[..split], now);
                    limiter.peek(&mut tab.lines[split..], now);
                    false
                }
                Route::RejectAgain => false,
                Route::RejectByCopy => {
                    limiter.record_rejection(&mut tab.lines[split..], now);
                    false
                }
                Route::FallBack => return self.fall_back(limiter, tab, 0, now),
                route => match self.ask(limiter, tab, ticket, route, steady, now) {
                    Some(admitted) => admitted,
                    None => return,
                },
            }
        };
        self.host.count(Counter::RedisLocalDecisions, 1);
        limiter.conclude(tab, admitted);
    }

    /// If leases cover all of the tab's fleet lines, fills in their quotas.
    #[inline]
    fn is_leased(&self, tab: &mut Tab, steady: Micros, now: Now) -> bool {
        let split = first_fleet_line(tab);
        is_final(tab)
            && tab.lines[split..]
                .chunk_by_mut(same_counters)
                .all(|lines| self.leases.covers(lines, steady, now))
    }

    #[inline]
    fn spend_leases(&mut self, fleet: &[Line], steady: Micros) {
        for lines in fleet.chunk_by(same_counters) {
            if let Some((mut renewal, is_urgent)) = self.leases.spend(lines, steady) {
                renewal.deadline = self.turn_clock(steady) + self.caller.pace.timeout;
                self.asks.open(renewal);
                self.outbox.is_urgent |= is_urgent;
            }
        }
    }

    #[inline(never)]
    fn choose_route(
        &mut self,
        limiter: &mut Limiter<H>,
        tab: &mut Tab,
        steady: Micros,
        now: Now,
    ) -> Route {
        // Another worker's call may have ended the trouble since this one last looked.
        if self.caller.link.health != Health::Good {
            self.caller.read_link();
        }
        let split = first_fleet_line(tab);
        let (own, fleet) = tab.lines.split_at_mut(split);
        if !limiter.peek(own, now) {
            return Route::RejectByOwnRule;
        }
        if self.caller.link.is_down() {
            return Route::FallBack;
        }
        if fleet.chunk_by_mut(same_counters).any(|lines| limiter.refusals.recall(lines, now)) {
            limiter.peek(fleet, now);
            return Route::RejectAgain;
        }
        if self.trusts_copy(fleet, steady) {
            let mut copy = fleet.to_vec();
            if !limiter.peek(&mut copy, now) {
                fleet.clone_from_slice(&copy);
                return Route::RejectByCopy;
            }
        }
        if self.caller.link.health == Health::Slow || wire::answer_size(fleet) > MAX_ANSWER_SIZE {
            return Route::FallBack;
        }
        let (is_shadow, is_full) = (fleet[0].shadow, self.is_full(fleet[0].shadow));
        match self.asks.must_hold(fleet, &limiter.policy, is_full) {
            _ if self.asks.find_same(fleet).is_some() => Route::Queue,
            true if !is_shadow && self.asks.can_hold() => Route::Hold,
            false if !is_full => Route::Queue,
            _ => Route::FallBack,
        }
    }

    fn is_full(&self, for_shadow: bool) -> bool {
        let bound = if for_shadow { MAX_UNANSWERED_FOR_SHADOW } else { MAX_UNANSWERED };
        self.asks.ready.len() + self.outbox.notes.len() + self.outbox.posted_operations >= bound
    }

    /// Sends a request's fleet lines on their way. Returns whether it is admitted, unless it has to wait.
    #[inline(never)]
    fn ask(
        &mut self,
        limiter: &mut Limiter<H>,
        tab: &mut Tab,
        ticket: Ticket,
        route: Route,
        steady: Micros,
        now: Now,
    ) -> Option<bool> {
        let split = first_fleet_line(tab);
        let mut ask = Operation::new(Verb::Take, tab.lines[split..].to_vec(), steady);
        if is_final(tab) {
            for lines in ask.lines.chunk_by(same_counters) {
                ask.leases.extend(self.leases.note_demand(lines, steady));
            }
            if !self.is_full(false) && self.overdraw(limiter, tab, &mut ask, now) {
                self.outbox.notes.push(ask);
                return Some(true);
            }
        }
        // A proxy's rule against floods has to count requests that are still waiting.
        let early = taken_early(tab, &limiter.policy);
        tab.lines[..early].iter_mut().for_each(|line| line.limit.is_refundable = true);
        if !limiter.take_lines(&mut tab.lines[..early], now) {
            self.give_up(&mut ask);
            limiter.peek(&mut tab.lines[split..], now);
            return Some(false);
        }
        let turn = self.turn_clock(steady);
        ask.tickets.push(ticket);
        ask.deadline = turn + self.caller.pace.timeout;
        match (self.asks.find_same(&ask.lines), route) {
            (Some(same), _) => {
                same.requests += 1;
                same.tickets.push(ticket);
                same.leases.extend(ask.leases);
            }
            (None, Route::Hold) => self.asks.hold(ask, turn),
            (None, _) => self.asks.open(ask),
        }
        self.outbox.is_urgent = true;
        None
    }

    /// The time on the turn clock, which is not kept running while there is nothing to time.
    fn turn_clock(&mut self, steady: Micros) -> Micros {
        if !self.is_timing() {
            self.caller.clock.begin_turn(steady);
        }
        self.caller.clock.at(steady)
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
        let (taken, split) = (taken_early(tab, &limiter.policy), first_fleet_line(tab));
        let Outcome::Decided(lines, charged) = answer.outcome else {
            return self.fall_back(limiter, tab, taken, now);
        };
        // The room that Redis lacked may be in this worker's lease.
        let steady = self.host.steady_clock();
        let is_leased = !charged && self.is_leased(tab, steady, now);
        if !is_leased {
            tab.lines.truncate(split);
            tab.lines.extend(lines);
        }
        let (own, fleet) = tab.lines.split_at_mut(split);
        let admitted = (charged || is_leased) && limiter.take_lines(&mut own[taken..], now);
        if !admitted {
            limiter.undo(&mut own[..taken], now);
        }
        match (admitted, charged) {
            (true, false) => self.spend_leases(fleet, steady),
            (false, true) => limiter.undo(fleet, now),
            _ => {}
        }
        limiter.conclude(tab, admitted);
    }

    /// Housekeeping, for about once a second. Returns whether Redis is down.
    pub fn tick(&mut self) -> bool {
        self.caller.read_link();
        self.fallback_holder = self.rng.u32(..);
        self.note_unsettled(self.host.steady_clock());
        self.host.count(Counter::RedisUncharged, std::mem::take(&mut self.backlog.dropped));
        self.caller.link.is_down()
    }

    pub fn on_timer(&mut self) {
        self.caller.on_timer();
    }

    pub fn on_reply(&mut self, call: CallId, reply: Result<&[u8], CallError>) {
        self.caller.on_reply(call, reply);
    }
}

#[inline]
fn first_fleet_line(tab: &Tab) -> usize {
    tab.lines.partition_point(|line| line.clock == Clock::Proxy)
}

/// How many lines are charged before Redis is asked: the proxy's own, less the counters that
/// everybody shares, which one client's waiting requests must not fill.
fn taken_early(tab: &Tab, policy: &Policy) -> usize {
    tab.lines
        .partition_point(|line| line.clock == Clock::Proxy && !policy.rules[line.rule].one_counter)
}

/// Only a charge that is final and immediate can be made before Redis knows of it.
#[inline]
fn is_final(tab: &Tab) -> bool {
    !tab.awaits_response
        && !tab.holds_slots
        && tab.lines.iter().all(|line| line.limit.max_delay == 0)
}
