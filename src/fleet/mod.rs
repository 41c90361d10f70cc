//! Limits that many proxies share, counted in Redis. This module does no I/O.
//!
//! `route` chooses how a request is decided, and this file carries that out. A request that has to
//! ask Redis becomes an `operation` and waits in `awaited`. `flush` sends operations through the
//! `transport`, and `answers` reads what comes back. If no answer comes in time, `timeouts` ends the
//! wait, and `fallback` decides the request from the local copy and adds it to the `backlog`.

mod answers;
mod awaited;
mod backlog;
pub mod batching;
mod fallback;
mod flush;
mod lag;
mod lease;
mod loop_clock;
mod operation;
mod outbox;
mod route;
mod shared_record;
mod timeouts;
pub mod transport;
pub mod wire;

use std::collections::VecDeque;
use std::sync::Arc;

pub use flush::Schedule;
pub use operation::{Operation, Ticket, Verb};

use crate::algorithm::{Algorithm, Align, Holder, Limit, Window};
use crate::host::{Host, Metric};
use crate::limiter::{Charge, Counter, Limiter, Outcome, Role, Transaction, same_client};
use crate::policy::{OnError, Policy, Redis};
use crate::time::{Clock, LoopTime, Micros, Now, RedisTime, SteadyTime};
use awaited::Awaited;
use backlog::Backlog;
use lag::Lag;
use lease::Leases;
use loop_clock::LoopClock;
use outbox::Outbox;
use route::{Placement, RejectCause, Route};
use transport::{CallError, CallId, Health, Moment, Transport};

/// The end of one transaction's wait for Redis. Pass it to [`Fleet::complete`].
pub struct Answer {
    pub ticket: Ticket,
    asked: SteadyTime,
    /// `None` if Redis has not decided it.
    decided: Option<Decided>,
}

struct Decided {
    /// The transaction's fleet charges, with their results.
    charges: Vec<Charge>,
    /// Whether Redis made them.
    is_charged: bool,
}

/// One worker's part in the fleet.
pub struct Fleet<H> {
    host: H,
    policy: Arc<Policy>,
    transport: Box<dyn Transport>,
    timeout: Micros,
    on_error: OnError,
    overdraft: Option<Limit>,
    clock: LoopClock,
    leases: Leases,
    awaited: Awaited,
    outbox: Outbox,
    answers: VecDeque<Answer>,
    backlog: Backlog,
    lag: Lag<H>,
    /// Holds the slots that are taken without Redis. It changes each second, so that such a slot
    /// expires even if its release reaches Redis before the slot does.
    fallback_holder: Holder,
    rng: fastrand::Rng,
}

impl<H: Host> Fleet<H> {
    pub fn new(
        policy: Arc<Policy>,
        redis: &Redis,
        host: H,
        transport: Box<dyn Transport>,
        mut rng: fastrand::Rng,
    ) -> Self {
        let overdraft =
            Limit::new(Algorithm::Concurrency, redis.overdraft, Window::None, Align::Clock);
        Self {
            timeout: redis.timeout.into(),
            on_error: redis.on_error,
            overdraft: (redis.overdraft > 0).then(|| overdraft.named("overdraft")),
            clock: LoopClock::new(redis.timeout.into()),
            leases: Leases::new(rng.fork()),
            awaited: Awaited::default(),
            outbox: Outbox::new(&mut rng),
            answers: VecDeque::new(),
            backlog: Backlog::new(rng.u32(..) as usize),
            lag: Lag::new(host.clone(), policy.id),
            fallback_holder: Holder(rng.u32(..).into()),
            host,
            policy,
            transport,
            rng,
        }
    }

    /// `None` until Redis has answered this proxy.
    #[inline(never)]
    pub fn redis_time(&self) -> Option<RedisTime> {
        self.transport.redis_time(self.host.steady_clock())
    }

    fn now(&self) -> Now {
        Now::new(self.host.wall_clock(), self.redis_time())
    }

    fn is_down(&self) -> bool {
        self.transport.health() == Health::Down
    }

    /// Decides a transaction, or leaves it undecided until [`Self::take_answers`] returns its ticket.
    #[inline(never)]
    pub fn decide(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        ticket: Ticket,
        now: Now,
    ) {
        let split = first_fleet_charge(transaction);
        if transaction.outcome != Outcome::Undecided || split == transaction.charges.len() {
            return limiter.commit(transaction, now);
        }
        let steady = self.host.steady_clock();
        let allowed = match self.choose_route(limiter, transaction, steady, now) {
            Route::Lease => Some(self.pay_from_leases(limiter, transaction, steady, now)),
            Route::Reject(cause) => {
                reject_locally(limiter, transaction, cause, now);
                Some(false)
            }
            Route::Fallback => return self.fall_back(limiter, transaction, 0, now),
            Route::AskRedis { may_overdraw, placement } => {
                let mut operation = self.new_operation(transaction, steady);
                if may_overdraw && self.overdraw(limiter, transaction, &mut operation, now) {
                    self.outbox.background.push(operation);
                    Some(true)
                } else {
                    operation.tickets.push(ticket);
                    self.ask_redis(limiter, transaction, operation, placement, now)
                }
            }
        };
        if let Some(allowed) = allowed {
            self.host.count(Metric::RedisLocalDecisions, 1);
            limiter.set_outcome(transaction, allowed);
        }
    }

    /// Returns false if a proxy rule rejects the request.
    fn pay_from_leases(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        steady: SteadyTime,
        now: Now,
    ) -> bool {
        let (own, fleet) = split_charges(transaction);
        let allowed = limiter.charge_or_reject(own, now);
        if allowed {
            self.spend_leases(fleet, steady);
        }
        allowed
    }

    fn spend_leases(&mut self, charges: &[Charge], steady: SteadyTime) {
        for group in charges.chunk_by(same_client) {
            if let Some((mut renewal, is_urgent)) = self.leases.spend(group, steady) {
                renewal.deadline = self.loop_time(steady) + self.timeout;
                self.awaited.open(renewal);
                self.outbox.is_urgent |= is_urgent;
            }
        }
    }

    /// The operation for a transaction's fleet charges. It asks for a lease if its client is busy.
    #[inline(never)]
    fn new_operation(&mut self, transaction: &Transaction, steady: SteadyTime) -> Operation {
        let charges = &transaction.charges[first_fleet_charge(transaction)..];
        let mut operation = Operation::new(Verb::Take, charges.to_vec(), steady);
        if has_final_cost(transaction) {
            for group in charges.chunk_by(same_client) {
                operation.leases.extend(self.leases.note_demand(group, steady));
            }
        }
        operation
    }

    /// Allows a request from the local copy if the client has overdraft left, and turns its
    /// operation into one that only reports that.
    #[inline(never)]
    fn overdraw(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        operation: &mut Operation,
        now: Now,
    ) -> bool {
        let Some(limit) = self.overdraft else { return false };
        let split = first_fleet_charge(transaction);
        let mut charges = transaction.charges[..split].to_vec();
        for group in operation.charges.chunk_by(same_client) {
            let counter = Counter { role: Role::Overdraft, limit, ..group[0].counter };
            charges.extend_from_slice(group);
            charges.push(Charge::new(counter, 1, limiter.holder().into()));
        }
        if !limiter.try_charge(&mut charges, now) {
            return false;
        }
        let made = charges.iter().filter(|charge| charge.counter.role != Role::Overdraft);
        for (charge, made) in transaction.charges.iter_mut().zip(made) {
            charge.result.quota = made.result.quota;
        }
        charges.drain(..split);
        // Redis should know at once if the client's next requests may have to ask it.
        self.outbox.is_urgent |= charges.iter().any(|charge| match charge.counter.role {
            Role::Overdraft => charge.result.quota.remaining == 0,
            Role::Limit => charge.result.quota.remaining < limit.limit,
            _ => false,
        });
        (operation.verb, operation.charges) = (Verb::Force, charges);
        true
    }

    /// Queues an operation and returns `None`, unless a proxy rule rejects the request after all.
    #[inline(never)]
    fn ask_redis(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        mut operation: Operation,
        placement: Placement,
        now: Now,
    ) -> Option<bool> {
        // Proxy rules are charged before the wait, or they could not stop a flood of waiting requests.
        let count = self.charged_early(transaction);
        let early = &mut transaction.charges[..count];
        early.iter_mut().for_each(|charge| charge.counter.limit.is_refundable = true);
        if !limiter.charge_or_reject(early, now) {
            self.cancel_lease_requests(&operation);
            limiter.has_room(split_charges(transaction).1, now);
            return Some(false);
        }
        let loop_time = self.loop_time(operation.made);
        operation.deadline = loop_time + self.timeout;
        match placement {
            Placement::Join(index) => self.awaited.join(index, operation),
            Placement::Open => self.awaited.open(operation),
            Placement::Defer => self.awaited.defer(operation, loop_time),
        }
        self.outbox.is_urgent = true;
        None
    }

    /// How many of a transaction's charges are made before Redis is asked. They are those of proxy
    /// rules, except for global counters, which one client's waiting requests must not fill.
    fn charged_early(&self, transaction: &Transaction) -> usize {
        transaction.charges.partition_point(|Charge { counter, .. }| {
            counter.clock == Clock::Proxy && !self.policy.rules[counter.rule].is_global
        })
    }

    pub fn take_answers(&mut self) -> VecDeque<Answer> {
        std::mem::take(&mut self.answers)
    }

    /// Decides a transaction that has been waiting.
    pub fn complete(
        &mut self,
        limiter: &mut Limiter<H>,
        transaction: &mut Transaction,
        answer: Answer,
        now: Now,
    ) {
        let steady = self.host.steady_clock();
        self.host.count(Metric::RedisWaits, 1);
        self.host.count(Metric::RedisWaitMicroseconds, steady.since(answer.asked).0);
        let early = self.charged_early(transaction);
        let Some(Decided { charges, is_charged }) = answer.decided else {
            return self.fall_back(limiter, transaction, early, now);
        };
        // The room that Redis lacked may be in this worker's lease.
        let is_leased = !is_charged && self.is_leased(transaction, steady, now);
        if !is_leased {
            transaction.charges.truncate(first_fleet_charge(transaction));
            transaction.charges.extend(charges);
        }
        let (own, fleet) = split_charges(transaction);
        let allowed = (is_charged || is_leased) && limiter.charge_or_reject(&mut own[early..], now);
        if !allowed {
            limiter.refund(&own[..early], now);
        }
        match (allowed, is_charged) {
            (true, false) => self.spend_leases(fleet, steady),
            (false, true) => limiter.refund(fleet, now),
            _ => {}
        }
        limiter.set_outcome(transaction, allowed);
    }

    /// Call it about once a second. Returns whether Redis is down.
    pub fn run_housekeeping(&mut self) -> bool {
        self.refresh();
        self.fallback_holder = Holder(self.rng.u32(..).into());
        self.lag.extend(self.host.steady_clock());
        self.host.count(Metric::RedisUncharged, self.backlog.take_dropped());
        self.is_down()
    }

    /// Catches up with what the proxy's other workers have learned.
    fn refresh(&mut self) {
        self.transport.refresh();
        self.lag.refresh();
    }

    /// Call it when the worker's timer fires, before [`Self::poll`].
    pub fn handle_timer(&mut self) {
        self.clock.begin_turn(self.host.steady_clock());
        self.transport.handle_timer(self.moment());
    }

    pub fn handle_reply(&mut self, call: CallId, reply: Result<&[u8], CallError>) {
        self.transport.handle_reply(call, reply, self.moment());
    }

    fn moment(&self) -> Moment {
        let steady = self.host.steady_clock();
        Moment { steady, loop_time: self.clock.at(steady) }
    }

    /// Reads the event-loop clock. No timer keeps it running while there is nothing to time, so it
    /// is restarted here.
    fn loop_time(&mut self, steady: SteadyTime) -> LoopTime {
        if !self.is_timing() {
            self.clock.begin_turn(steady);
        }
        self.clock.at(steady)
    }
}

/// Completes the results of a request that the proxy can reject without asking Redis.
#[inline(never)]
fn reject_locally<H: Host>(
    limiter: &mut Limiter<H>,
    transaction: &mut Transaction,
    cause: RejectCause,
    now: Now,
) {
    let (own, fleet) = split_charges(transaction);
    match cause {
        RejectCause::ProxyRule => {
            limiter.record_rejection(own, now);
            limiter.has_room(fleet, now);
        }
        RejectCause::Cached => _ = limiter.has_room(fleet, now),
        RejectCause::LocalCopy(results) => {
            fleet.clone_from_slice(&results);
            limiter.record_rejection(fleet, now);
        }
    }
}

fn first_fleet_charge(transaction: &Transaction) -> usize {
    transaction.charges.partition_point(|charge| charge.counter.clock == Clock::Proxy)
}

/// The charges of proxy rules, and those of fleet rules.
fn split_charges(transaction: &mut Transaction) -> (&mut [Charge], &mut [Charge]) {
    let split = first_fleet_charge(transaction);
    transaction.charges.split_at_mut(split)
}

/// Only a request that is not delayed, and whose charges cannot change later, can be allowed before
/// Redis knows of it.
fn has_final_cost(transaction: &Transaction) -> bool {
    !transaction.needs_finish()
        && transaction.charges.iter().all(|it| it.counter.limit.max_delay.0 == 0)
}
