//! One worker's requests under one policy, from their headers to their end.
//!
//! This is the only entry point for a host. The engine does no I/O. The host passes events to the
//! `handle_*` methods, and after each event it carries out every [`Action`] that
//! [`Engine::poll_action`] returns.
//!
//! A request can be paused up to three times: for jitter, for Redis, and for a bucket's `max_delay`.

mod action;
mod background;
mod delays;
mod metrics;
mod redirect;
mod reply;
mod request;

use std::collections::VecDeque;
use std::sync::Arc;

pub use action::Action;
pub use redirect::RedirectId;
pub use reply::AccessLogFields;
pub use request::{RequestId, StreamId};

use crate::algorithm::Verdict;
use crate::fleet::transport::Transport;
use crate::fleet::{Fleet, Schedule, Ticket};
use crate::host::{Host, RuleMetric};
use crate::limiter::{Decision, Limiter, Outcome, Role, TransactionId, Upstream};
use crate::policy::{Plan, Policy};
use crate::request::Request;
use crate::response::{Rejection, Responder};
use crate::time::{Micros, Now, SECOND, SteadyTime};
use action::PendingActions;
use delays::Delays;
use redirect::Redirect;
use request::{Phase, RequestState, Requests, SavedResponse};

/// What the host does with a request whose headers it has just passed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Continue,
    /// An [`Action::Resume`] or [`Action::Reject`] will follow.
    Pause,
    /// Send the reply from [`Engine::write_rejection`].
    Reject,
}

pub struct Engine<H: Host> {
    policy: Arc<Policy>,
    host: H,
    limiter: Limiter<H>,
    fleet: Option<Box<Fleet<H>>>,
    responder: Responder,
    requests: Requests,
    delays: Delays,
    /// Requests that are between two legs of an internal redirect, oldest first.
    redirects: VecDeque<Redirect>,
    pending: PendingActions,
    /// When the latest request or wake came. Reading the clock again would cost a call to the host.
    event_time: Now,
    next_housekeeping: SteadyTime,
    /// These two are reused for each request, to keep their buffers.
    plan: Plan,
    rejection: Rejection,
    has_jitter: bool,
    has_warned_of_address: bool,
    rng: fastrand::Rng,
}

impl<H: Host> Engine<H> {
    /// Without a `transport`, rules whose scope is the fleet are counted in the proxy. `random`
    /// should be unpredictable where clients may be hostile.
    ///
    /// It changes no shared data, because Envoy also configures a plugin in a VM that it throws away.
    pub fn new(
        policy: Arc<Policy>,
        host: H,
        transport: Option<Box<dyn Transport>>,
        random: [u64; 3],
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(random[2]);
        let fleet = policy.redis.as_ref().zip(transport).map(|(redis, transport)| {
            Box::new(Fleet::new(policy.clone(), redis, host.clone(), transport, rng.fork()))
        });
        Self {
            limiter: Limiter::new(policy.clone(), host.clone(), [random[0], random[1]]),
            responder: Responder::new(policy.clone()),
            requests: Requests::default(),
            delays: Delays::default(),
            redirects: VecDeque::new(),
            pending: PendingActions::new(),
            event_time: Now::default(),
            next_housekeeping: SteadyTime::default(),
            plan: Plan::default(),
            rejection: Rejection::default(),
            has_jitter: policy.rules.iter().any(|rule| rule.jitter.is_some() && !rule.shadow),
            has_warned_of_address: false,
            policy,
            host,
            fleet,
            rng,
        }
    }

    fn now(&self) -> Now {
        Now::new(self.host.wall_clock(), self.fleet.as_ref().and_then(|fleet| fleet.redis_time()))
    }

    /// What the policy asked of the latest request.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// What has been decided about an open request so far.
    pub fn decision(&self, id: RequestId) -> &Decision {
        &self.requests[id].decision
    }

    /// A request's headers have arrived. `redirect` identifies the request if it was given to
    /// [`Self::handle_redirect`] before.
    ///
    /// Returns `None` if no rule applies to any leg, and the engine then needs no more events for it.
    /// Otherwise [`Self::handle_end`] or [`Self::handle_redirect`] must follow.
    pub fn handle_request(
        &mut self,
        stream: StreamId,
        request: &impl Request,
        redirect: Option<RedirectId>,
    ) -> Option<(RequestId, Step)> {
        let earlier_leg = redirect.and_then(|redirect| self.take_last_leg(redirect));
        self.policy.plan(request, &mut self.plan);
        if self.plan.untrusted_address {
            self.report_untrusted_address();
        }
        if self.plan.charges.is_empty()
            && self.plan.bad_requests.is_empty()
            && earlier_leg.is_none()
        {
            return None;
        }
        let now = self.now();
        self.event_time = now;
        let id = self.requests.open(stream, earlier_leg);
        self.limiter.prepare(&self.plan, &mut self.requests[id].decision);
        if earlier_leg.is_some() {
            self.deduct_earlier_legs(id);
        }
        let jitter = if self.has_jitter { self.draw_jitter(id) } else { None };
        let step = match jitter {
            Some((duration, charge)) => {
                self.delay_or_reject(id, charge, duration, Phase::Jittering, now)
            }
            None => self.decide(id, now),
        };
        Some((id, step))
    }

    /// How long to delay a request before deciding it, and the index of the charge whose rule says so.
    #[inline(never)]
    fn draw_jitter(&mut self, id: RequestId) -> Option<(Micros, usize)> {
        let transaction = &self.requests[id].decision.enforced;
        let rules = transaction.rules.iter().filter(|_| transaction.outcome == Outcome::Undecided);
        let draws = rules.filter_map(|&rule| {
            let jitter =
                self.policy.rules[rule].jitter.filter(|it| self.rng.f64() < it.fraction)?;
            let mut counters = transaction.charges.iter().map(|charge| &charge.counter);
            let charge = counters.position(|it| it.rule == rule && it.role == Role::Limit)?;
            Some((Micros(self.rng.u64(..=Micros::from(jitter.max_delay).0)), charge))
        });
        draws.max()
    }

    fn decide(&mut self, id: RequestId, now: Now) -> Step {
        if self.decide_transaction(id, TransactionId::Enforced, now) {
            return self.act_on_outcome(id, now);
        }
        self.requests[id].phase = Phase::AwaitingRedis;
        Step::Pause
    }

    /// Returns false if the transaction has to wait for Redis.
    fn decide_transaction(&mut self, id: RequestId, which: TransactionId, now: Now) -> bool {
        let request = &mut self.requests[id];
        let transaction = request.decision.get_mut(which);
        let Some(fleet) = &mut self.fleet else {
            self.limiter.commit(transaction, now);
            return true;
        };

        fleet.decide(
            &mut self.limiter,
            transaction,
            Ticket { request: id, transaction: which },
            now,
        );
        let is_decided = transaction.outcome != Outcome::Undecided;
        request.awaited_answers += u32::from(!is_decided);
        self.schedule_flush();
        is_decided
    }

    /// The enforced transaction has been decided. Shadow rules count only a request that goes on.
    fn act_on_outcome(&mut self, id: RequestId, now: Now) -> Step {
        let transaction = &self.requests[id].decision.enforced;
        if !transaction.is_allowed() {
            return self.reject(id);
        }
        let step = match transaction.delay() {
            Some((duration, charge)) => {
                self.delay_or_reject(id, charge, duration.into(), Phase::Delayed, now)
            }
            None => Step::Continue,
        };
        if step != Step::Reject {
            let decision = &self.requests[id].decision;
            metrics::count_allowed(&self.host, &decision.enforced);
            if !decision.shadows.is_empty() {
                self.decide_shadows(id, now);
            }
        }
        step
    }

    #[inline(never)]
    fn decide_shadows(&mut self, id: RequestId, now: Now) {
        for index in 0..self.requests[id].decision.shadows.len() {
            if self.decide_transaction(id, TransactionId::Shadow(index), now) {
                let transaction = &self.requests[id].decision.shadows[index];
                metrics::count_outcome(&self.host, transaction, RuleMetric::WouldReject);
            }
        }
    }

    #[inline(never)]
    fn reject(&mut self, id: RequestId) -> Step {
        metrics::count_outcome(
            &self.host,
            &self.requests[id].decision.enforced,
            RuleMetric::Rejected,
        );
        Step::Reject
    }

    /// Delays a request because of one of its charges, or rejects it if too many are delayed.
    #[inline(never)]
    fn delay_or_reject(
        &mut self,
        id: RequestId,
        charge: usize,
        duration: Micros,
        phase: Phase,
        now: Now,
    ) -> Step {
        let request = &mut self.requests[id];
        let transaction = &mut request.decision.enforced;
        let counter = transaction.charges[charge].counter;
        request.delay = self.delays.add(id, counter.client, self.host.steady_clock() + duration);
        if request.delay.is_some() {
            (request.phase, request.delayed_by) = (phase, Some(counter.rule));
            self.pending.check_timer();
            self.host.count_rule(counter.rule, RuleMetric::Delayed);
            return Step::Pause;
        }
        self.limiter.revoke(transaction, now);
        let result = &mut transaction.charges[charge].result;
        (result.verdict, result.quota.remaining) =
            (Verdict::Wait(SECOND.max(duration.to_millis())), 0);
        self.schedule_flush();
        self.reject(id)
    }

    /// A response's headers have arrived. Returns whether it answers an allowed request, and so needs
    /// [`Self::write_quota_headers`]. The host may also pass in the rejections that it sends.
    pub fn handle_response(&mut self, id: RequestId, upstream: &impl Upstream) -> bool {
        if self.requests[id].earlier_leg.is_some() {
            self.settle_earlier_legs(id, upstream);
        }
        let RequestState { phase, decision, .. } = &self.requests[id];
        if *phase != Phase::Running {
            // Envoy has answered by itself, as after a timeout, and a second reply would crash it.
            self.cancel_pause(id);
            return false;
        }
        let is_allowed = decision.enforced.is_allowed();
        if decision.enforced.awaits_response || !decision.shadows.is_empty() {
            self.settle(id, upstream);
        }
        is_allowed
    }

    #[inline(never)]
    fn settle(&mut self, id: RequestId, upstream: &impl Upstream) {
        if self.requests[id].decision.transactions().any(|it| it.awaits_response) {
            let now = self.now();
            let request = &mut self.requests[id];
            request
                .decision
                .transactions_mut()
                .for_each(|it| self.limiter.settle(it, upstream, now));
            if request.awaited_answers > 0 {
                request.response = Some(Box::new(SavedResponse::of(upstream, &request.decision)));
            }
            self.schedule_flush();
        }
    }

    /// A request has ended, with or without a response. `id` means nothing after this.
    pub fn handle_end(&mut self, id: RequestId) {
        let RequestState { phase, decision, earlier_leg, .. } = &self.requests[id];
        let is_simple =
            *phase == Phase::Running && earlier_leg.is_none() && decision.shadows.is_empty();
        if is_simple && !decision.enforced.needs_finish() {
            self.requests.close(id);
        } else {
            self.end_legs(Some(id));
        }
    }

    fn end_leg(&mut self, id: RequestId) {
        self.cancel_pause(id);
        self.requests[id].has_ended = true;
        self.finish(id);
    }

    /// Makes sure that a request is neither resumed nor rejected later.
    #[inline(never)]
    fn cancel_pause(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        if let Some(delay) = request.delay.take() {
            self.delays.remove(id, delay);
        }
        if std::mem::replace(&mut request.phase, Phase::Cancelled) == Phase::Ready {
            self.pending.cancel_unpause(id);
        }
    }

    /// Releases what an ended request holds. Its state stays until Redis has answered for it.
    #[inline(never)]
    fn finish(&mut self, id: RequestId) {
        if self.requests[id].decision.transactions().any(|it| it.needs_finish() && it.is_allowed())
        {
            let now = self.now();
            self.requests[id]
                .decision
                .transactions_mut()
                .for_each(|it| self.limiter.finish(it, now));
            self.schedule_flush();
        }
        if self.requests[id].awaited_answers == 0 {
            self.requests[id].response = None;
            self.requests.close(id);
        }
    }

    /// Call it after anything that may have made work for Redis.
    #[inline(never)]
    fn schedule_flush(&mut self) {
        match self.fleet.as_mut().map(|fleet| fleet.schedule_flush(&mut self.limiter)) {
            None | Some(Schedule::Unchanged) => {}
            Some(Schedule::Earlier) => self.pending.check_timer(),
            Some(Schedule::Now) => {
                self.pending.check_timer();
                self.pending.wake();
            }
        }
    }
}

impl<H: Host> Drop for Engine<H> {
    fn drop(&mut self) {
        self.expire_redirects();
        // Requests that have ended may still be waiting for answers, and may hold slots until then.
        self.fleet.iter_mut().for_each(|fleet| fleet.stop_waiting());
        self.apply_answers();
        self.fleet.iter_mut().for_each(|fleet| fleet.shut_down(&mut self.limiter));
        self.limiter.shut_down();
    }
}
