//! The transport for a host on which each call to Redis is a new connection, as in proxy-wasm.
//!
//! Connections are expensive, so a proxy makes calls at a limited rate, and each call carries the
//! messages of all its workers. Workers put their messages on one shared queue and take turns at
//! calling. The caller sends each answer to the mailbox of the worker that asked. The messages of a
//! failed call go back on the queue, and their receipts keep Redis from applying them twice.

mod pipeline;
mod queue;
pub mod resp;
mod shared_state;

use super::shared_record;
use super::transport::{
    CallError, CallId, Delivery, Demand, Health, Message, Moment, RedisCall, Status, Transport,
};
use super::wire::{self, Receipt};
use crate::digest::Digest;
use crate::host::{Gauge, Host, Metric, Queues};
use crate::mailbox::Mailbox;
use crate::policy::{Policy, Redis};
use crate::store::Key;
use crate::time::{LoopTime, Micros, RedisTime, SteadyTime, Timestamp};
use pipeline::Pipeline;
use queue::{Batch, Queued, SharedQueue};
use resp::{Failure, ScriptReply};
use shared_state::{CallStart, SharedRedisState, Success, Timing};

const BETWEEN_WARNINGS: Micros = Micros::from_millis(60_000);

/// A call that this worker is making.
struct Call {
    id: CallId,
    /// Empty for a probe.
    batch: Batch,
    start: CallStart,
    started: LoopTime,
    relies_on_cached_script: bool,
    may_overtake: bool,
    is_late: bool,
}

pub struct BatchingTransport<H: Host + Queues> {
    host: H,
    /// As this worker last saw it.
    state: SharedRedisState,
    state_key: Key,
    timing: Timing,
    queue: SharedQueue<H>,
    mailbox: Mailbox<H>,
    /// This worker has queued messages, and has not told the others yet.
    has_unannounced: bool,
    pipeline: Pipeline,
    policy_id: Digest,
    policy_name: String,
    /// Why this proxy can make no calls at all.
    setup_error: Option<String>,
    calls: Vec<Call>,
    last_id: CallId,
}

impl<H: Host + Queues + 'static> BatchingTransport<H> {
    /// Returns `None` if no rule of the policy is counted in Redis.
    pub fn for_policy(
        policy: &Policy,
        host: H,
        password: Option<&str>,
        random: u64,
    ) -> Option<Box<dyn Transport>> {
        let redis = policy.redis.as_ref().filter(|_| policy.rules.iter().any(|rule| rule.fleet))?;
        let pipeline = Pipeline::new(redis, password);
        let id = pipeline.id(policy.id, redis);
        Some(Box::new(Self {
            state: SharedRedisState::default(),
            state_key: Key::new(id, 0),
            timing: Timing::new(redis),
            queue: SharedQueue::new(host.clone(), format!("tidegate/redis/{:x}", id.low)),
            mailbox: Mailbox::new(host.clone(), random),
            has_unannounced: false,
            policy_id: policy.id,
            policy_name: policy.name.clone(),
            setup_error: password.map_or_else(|| missing_password(redis), |_| None),
            calls: Vec::new(),
            last_id: 0,
            host,
            pipeline,
        }))
    }
}

fn missing_password(redis: &Redis) -> Option<String> {
    let variable = redis.password_env.as_ref()?;
    Some(format!(
        "the variable {variable:?} of redis.password_env is empty or not set; set it for the proxy, and list \
         it under vm_config.environment_variables.host_env_keys (vmConfig.env in Istio)"
    ))
}

impl<H: Host + Queues> Transport for BatchingTransport<H> {
    fn health(&self) -> Health {
        self.state.health
    }

    fn status(&self) -> Status {
        Status {
            is_calling: !self.calls.is_empty(),
            has_messages: self.state.has_messages,
            next_call: self.state.next_turn(self.timing),
            latency: self.state.latency(self.timing),
            reorder_window: self.timing.overlap_after,
        }
    }

    fn redis_time(&self, now: SteadyTime) -> Option<RedisTime> {
        self.state.redis_time(now)
    }

    fn refresh(&mut self) {
        self.update_state(|_| {});
        if let Some(cause) = self.setup_error.clone().filter(|_| !self.state.is_down()) {
            let now = self.host.steady_clock();
            self.fail(CallStart::empty(now), &cause, true, now);
        }
    }

    fn send(&mut self, message: Message) {
        self.queue.push(&Queued { message, reply_to: self.mailbox.queue(), first_sent: None });
        self.has_unannounced = true;
    }

    fn flush(&mut self, now: SteadyTime) {
        if std::mem::take(&mut self.has_unannounced) {
            self.update_state(|state| state.has_messages = true);
            if self.state.is_down() {
                self.queue.tidy(now);
            }
        }
    }

    fn expect_refunds(&mut self, now: SteadyTime) {
        // Moving the deadline by less than a millisecond is not worth a write.
        let until = now + self.timing.overlap_after;
        if self.state.refunds_expected_until + Micros::from_millis(1) < until {
            self.update_state(|state| state.refunds_expected_until = until);
        }
    }

    fn poll(&mut self, demand: Demand, now: Moment) -> Option<RedisCall> {
        let (steady, has_sent) = (now.steady, std::mem::take(&mut self.has_unannounced));
        if demand == Demand::Nothing
            && !self.state.has_messages
            && self.state.health == Health::Good
        {
            return None;
        }
        if self.setup_error.is_some() {
            self.refresh();
            if has_sent {
                self.queue.tidy(steady);
            }
            return None;
        }
        let (timing, has_paused_request) = (self.timing, demand == Demand::PausedRequest);
        let (mut has_turn, mut is_probe_due) = (false, false);
        self.update_state(|state| {
            if has_sent {
                state.announce_messages(has_paused_request, steady);
            }
            is_probe_due = state.is_probe_due(steady);
            has_turn = state.take_turn(timing, has_paused_request, steady);
        });
        if !has_turn {
            return None;
        }
        let batch = if self.state.is_down() {
            self.queue.tidy(steady);
            Batch::default()
        } else {
            self.queue.take_batch(self.state.room(), steady + self.state.latency(timing))
        };
        if batch.messages.is_empty() && !is_probe_due {
            self.update_state(|state| state.cancel_turn(timing, steady));
            return None;
        }
        Some(self.start_call(batch, now))
    }

    fn receive(&mut self) -> Option<(u64, Delivery)> {
        std::iter::from_fn(|| self.mailbox.receive())
            .find_map(|bytes| postcard::from_bytes(&bytes).ok())
    }

    fn handle_timer(&mut self, now: Moment) {
        self.mailbox.renew();
        let Timing { down_after, late_after, .. } = self.timing;
        while let Some(call) =
            self.calls.first().filter(|call| now.loop_time >= call.started + down_after)
        {
            let cause = format!("no answer within {} ms", down_after.to_millis().0);
            self.handle_reply(call.id, Err(CallError::Unanswered(&cause)), now);
        }
        let mut newest_late = None;
        for call in self.calls.iter_mut().filter(|call| now.loop_time > call.started + late_after) {
            if !std::mem::replace(&mut call.is_late, true) {
                newest_late = Some(call.start.at);
            }
        }
        if let Some(started) = newest_late {
            self.update_state(|state| state.note_late(started, now.steady));
        }
    }

    fn handle_reply(&mut self, id: CallId, reply: Result<&[u8], CallError>, now: Moment) {
        let Some(index) = self.calls.iter().position(|call| call.id == id) else { return };
        let call = self.calls.remove(index);
        let cause = match reply.map(|bytes| resp::parse(bytes, self.pipeline.has_auth())) {
            Ok(Ok(reply)) if reply.answers.len() == call.batch.messages.len().max(1) => {
                return self.succeed(&call, &reply, now);
            }
            Ok(Err(Failure::NoScript)) if call.relies_on_cached_script => {
                self.update_state(|state| state.note_missing_script(now.steady));
                return self.requeue(call, false);
            }
            Ok(Err(Failure::Other(cause))) => cause,
            Ok(_) => "its reply does not fit the call".into(),
            Err(CallError::NotSent(cause) | CallError::Unanswered(cause)) => cause.into(),
        };
        self.host.count(Metric::RedisErrors, 1);
        self.fail(call.start, &cause, reply.is_ok(), now.steady);
        self.requeue(call, !matches!(reply, Err(CallError::NotSent(_))));
    }

    fn abandon_calls(&mut self) {
        std::mem::take(&mut self.calls).into_iter().for_each(|call| self.requeue(call, true));
    }
}

impl<H: Host + Queues> BatchingTransport<H> {
    fn update_state(&mut self, mut change: impl FnMut(&mut SharedRedisState)) {
        self.state = shared_record::update(&self.host, &self.state_key, &mut change);
    }

    fn start_call(&mut self, batch: Batch, now: Moment) -> RedisCall {
        let may_overtake = self.state.could_overtake_refunds(self.timing, now.steady);
        let has_refunds = batch.messages.iter().any(|queued| queued.message.has_refunds);
        let mut start = CallStart::empty(now.steady);
        self.update_state(|state| {
            state.has_messages |= batch.is_full;
            start = state.start_call(now.steady, batch.operations, has_refunds);
        });
        // A probe writes a receipt, so that a replica or a full Redis does not pass for a healthy one.
        let probe;
        let mut messages: Vec<_> =
            batch.messages.iter().map(|queued| &queued.message.encoded).collect();
        if messages.is_empty() {
            let receipt = Receipt { worker: now.steady.0, slot: 0, id: now.steady.0 };
            probe = wire::encode(self.policy_id, receipt, &[], RedisTime(Timestamp::EPOCH));
            messages.push(&probe);
        }
        let pipeline = self.pipeline.write(&messages, self.state.has_script);
        self.last_id += 1;
        self.calls.push(Call {
            id: self.last_id,
            batch,
            start,
            started: now.loop_time,
            relies_on_cached_script: self.state.has_script,
            may_overtake,
            is_late: false,
        });
        self.host.count(Metric::RedisCalls, 1);
        RedisCall { id: self.last_id, pipeline }
    }

    fn succeed(&mut self, call: &Call, reply: &ScriptReply, now: Moment) {
        let took = now.loop_time.since(call.started);
        let success = Success { start: call.start, ended: now.steady, took, redis_now: reply.now };
        let (timing, mut is_back, mut warns) = (self.timing, false, false);
        self.update_state(|state| {
            let was_down = state.is_down();
            state.succeed(timing, &success);
            is_back = was_down && !state.is_down();
            warns = state.is_still_slow(call.start) && now.steady >= state.next_warning;
            if warns {
                state.next_warning = now.steady + BETWEEN_WARNINGS;
            }
        });
        if is_back {
            self.host.set_gauge(Gauge::RedisFallback, 0);
            log::warn!("tidegate: Redis is back (policy {:?})", self.policy_name);
        }
        if warns {
            self.warn_of_slowness(took);
        }
        for (queued, answer) in call.batch.messages.iter().zip(&reply.answers) {
            let delivery = Delivery::Answered {
                answer: answer.to_vec(),
                may_have_overtaken: call.may_overtake,
            };
            self.queue.deliver(queued, &delivery);
        }
    }

    fn warn_of_slowness(&self, took: Micros) {
        let [took, timeout] = [took, self.timing.timeout].map(|duration| duration.0 / 1_000);
        log::warn!(
            "tidegate: Redis is too slow: a call took {took} ms and redis.timeout is {timeout} ms, so policy {:?} is \
             not waiting for it. If Redis is far away, raise redis.timeout to {}ms: a call takes two round \
             trips, and more with TLS. If it is busy, give it fewer proxies or lower redis.max_calls",
            self.policy_name,
            (took * 3 / 2).next_multiple_of(50)
        );
    }

    /// Logs the cause when an outage starts, and once more if only a later call shows the exact one.
    fn fail(&mut self, start: CallStart, cause: &str, is_exact: bool, now: SteadyTime) {
        let mut is_news = false;
        self.update_state(|state| {
            let was_down = state.is_down();
            state.fail(start, now);
            is_news = state.is_down() && (!was_down || is_exact && !state.has_exact_cause);
            if is_news {
                state.has_exact_cause = is_exact;
            }
        });
        if is_news {
            self.host.set_gauge(Gauge::RedisFallback, 1);
            log::error!(
                "tidegate: Redis cannot be used: {cause}; on_error applies to policy {:?}",
                self.policy_name
            );
        }
    }

    fn requeue(&mut self, mut call: Call, may_have_run: bool) {
        for queued in &mut call.batch.messages {
            if may_have_run {
                queued.first_sent.get_or_insert(call.start.at);
            }
            self.queue.push(queued);
        }
        self.update_state(|state| {
            state.end_call(call.start);
            state.has_messages |= !call.batch.messages.is_empty();
        });
    }
}
