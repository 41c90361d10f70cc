//! What the engine does between requests: it ends delays, talks to Redis, and does housekeeping.

use super::{Engine, Phase, RequestId, Step, metrics};
use crate::fleet::Ticket;
use crate::fleet::transport::{CallError, CallId};
use crate::host::{Gauge, Host, Metric, RuleMetric};
use crate::limiter::TransactionId;
use crate::time::{Micros, SteadyTime};

const HOUSEKEEPING_PERIOD: Micros = Micros::from_millis(1_000);

impl<H: Host> Engine<H> {
    /// The timer from [`Action::SetTimer`](super::Action::SetTimer) has fired.
    pub fn handle_timer(&mut self) {
        self.pending.note_timer_fired();
        self.fleet.iter_mut().for_each(|fleet| fleet.handle_timer());
        let steady = self.host.steady_clock();
        if steady >= self.next_housekeeping {
            self.next_housekeeping = steady + HOUSEKEEPING_PERIOD;
            self.run_housekeeping();
        }
        self.handle_wake();
    }

    /// The worker has been woken, either for [`Action::Wake`](super::Action::Wake) or by a message on
    /// one of the transport's queues. A wake that has nothing to do is harmless.
    pub fn handle_wake(&mut self) {
        self.pending.note_woken();
        self.expire_redirects();
        self.event_time = self.now();
        self.end_delays();
        let call =
            self.fleet.as_mut().and_then(|fleet| fleet.poll(&mut self.limiter, self.event_time));
        self.apply_answers();
        self.pending.end_wake(call);
    }

    /// The bytes that Redis sent for an [`Action::CallRedis`](super::Action::CallRedis), or why the
    /// call failed.
    pub fn handle_redis_reply(&mut self, call: CallId, reply: Result<&[u8], CallError>) {
        if let Some(fleet) = &mut self.fleet {
            fleet.handle_reply(call, reply);
            self.pending.wake();
        }
    }

    fn end_delays(&mut self) {
        if self.delays.next_end().is_none() {
            return;
        }
        let steady = self.host.steady_clock();
        while let Some(id) = self.delays.next_due(steady) {
            let was_jitter = self.requests[id].phase == Phase::Jittering;
            self.cancel_pause(id);
            self.requests[id].phase = Phase::Running;
            let step = if was_jitter { self.decide(id, self.event_time) } else { Step::Continue };
            self.unpause(id, step);
        }
    }

    /// Decides the transactions whose wait for Redis is over.
    pub(super) fn apply_answers(&mut self) {
        let mut answers = self.fleet.as_mut().map(|fleet| fleet.take_answers()).unwrap_or_default();
        if !answers.is_empty() {
            // The answers may have been the first news of Redis's clock.
            self.event_time = self.now();
        }
        let now = self.event_time;
        while let Some(fleet) = &mut self.fleet
            && let Some(answer) = answers.pop_front()
        {
            let Ticket { request: id, transaction: which } = answer.ticket;
            let request = &mut self.requests[id];
            request.awaited_answers -= 1;
            let transaction = request.decision.get_mut(which);
            fleet.complete(&mut self.limiter, transaction, answer, now);
            if let Some(response) = &request.response {
                self.limiter.settle(transaction, &**response, now);
            }

            let is_enforced = which == TransactionId::Enforced;
            if is_enforced && request.phase == Phase::AwaitingRedis {
                request.phase = Phase::Running;
                let step = self.act_on_outcome(id, now);
                self.unpause(id, step);
            } else {
                let rejected =
                    if is_enforced { RuleMetric::Rejected } else { RuleMetric::WouldReject };
                metrics::count_outcome(&self.host, transaction, rejected);
                if request.has_ended {
                    self.finish(id);
                }
            }
        }
        self.schedule_flush();
    }

    /// Queues the action for a request that has been paused, unless it is paused again.
    fn unpause(&mut self, id: RequestId, step: Step) {
        if step != Step::Pause {
            self.requests[id].phase = Phase::Ready;
            self.pending.unpause(id, step);
        }
    }

    pub(super) fn next_timer(&self) -> SteadyTime {
        let fleet = self.fleet.as_ref().and_then(|fleet| fleet.next_poll());
        [self.delays.next_end(), fleet]
            .into_iter()
            .flatten()
            .fold(self.next_housekeeping, SteadyTime::min)
    }

    fn run_housekeeping(&mut self) {
        // The gauge is set every time, because the worker that saw an outage begin may have gone
        // before it ends.
        let is_down = self.fleet.as_mut().is_some_and(|fleet| fleet.run_housekeeping());
        self.host.set_gauge(Gauge::RedisFallback, is_down.into());
        let events = self.limiter.run_housekeeping(self.now());
        self.host.count(Metric::Evicted, events.evicted);
        self.host.count(Metric::CasRetries, events.cas_retries);
        self.host.count(Metric::DamagedPages, events.damaged_pages);
        self.host.set_gauge(Gauge::MemoryBytes, events.size.unwrap_or(0));
        self.host.set_gauge(Gauge::MemoryLimitBytes, self.policy.max_memory);
        self.host.flush_counts();
    }
}
