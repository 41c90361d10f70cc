//! A worker's turn at calling Redis for the whole proxy.
//!
//! Each call is a new connection, so a proxy makes one at a time, at a capped rate, and sends all
//! of its workers' messages in it.

use super::link::{Link, Pace};
use super::post::{Fate, Message};
use super::resp::{self, Failure};
use super::wire::{self, Encoded, Operation, SCRIPT, Verb};
use crate::algorithm::{Algorithm, Align, Limit, Window};
use crate::digest::Digest;
use crate::host::{Counter, Gauge, Host, QueueId};
use crate::limiter::Line;
use crate::policy::{Policy, Redis};
use crate::store::Key;
use crate::time::{MICROS_PER_MILLI, Micros, SECOND};

/// A call needs a few turns of its worker's event loop, and in a flood those are slow. So no one
/// turn counts for more than this share of the patience, and the delay is not held against Redis.
const FEWEST_TURNS_TO_TIME_OUT: Micros = 6;

struct Call {
    /// Empty for a probe.
    messages: Vec<Message>,
    started: Micros,
    waited: Micros,
    last_turn: Micros,
}

pub struct Caller<H> {
    host: H,
    /// As this worker last saw it.
    pub link: Link,
    pub pace: Pace,
    link_key: Key,
    queue_name: String,
    queue: Option<QueueId>,
    auth: Vec<u8>,
    database: String,
    script_hash: String,
    probe: Encoded,
    policy_name: String,
    call: Option<Call>,
}

impl<H: Host> Caller<H> {
    pub fn new(host: H, policy: &Policy, redis: &Redis, password: Option<String>) -> Self {
        let mut auth = Vec::new();
        match (&redis.username, &password) {
            (Some(username), Some(password)) => {
                resp::push_command(&mut auth, &["AUTH", username, password])
            }
            (None, Some(password)) => resp::push_command(&mut auth, &["AUTH", password]),
            (_, None) => {}
        }
        let (database, script_hash) =
            (redis.database.to_string(), sha1_smol::Sha1::from(SCRIPT).digest().to_string());
        // An old and a new policy share a link only if they would make the same call.
        let parts = [redis.cluster.as_bytes(), database.as_bytes(), script_hash.as_bytes(), &auth];
        let id = parts.iter().fold(policy.id.child(), |id, part| id.field(0xff, part)).finish();
        Self {
            link: Link::default(),
            pace: Pace::new(redis),
            link_key: Key::new(id, 0),
            queue_name: format!("tidegate/redis/{:x}", id.low),
            queue: None,
            probe: probe(policy.id),
            policy_name: policy.name.clone(),
            call: None,
            host,
            auth,
            database,
            script_hash,
        }
    }

    pub fn update_link<T>(&mut self, change: impl FnMut(&mut Link) -> T) -> T {
        let result;
        (self.link, result) = Link::update(&self.host, &self.link_key, change);
        result
    }

    fn queue(&mut self) -> QueueId {
        *self.queue.get_or_insert_with(|| self.host.register_queue(&self.queue_name))
    }

    /// Leaves a message for the next call. The link must then be told that there are some.
    pub fn post(&mut self, message: &Message) {
        let queue = self.queue();
        self.host.enqueue(queue, &message.to_bytes());
    }

    pub fn is_calling(&self) -> bool {
        self.call.is_some()
    }

    /// Only a timer proves that the event loop has turned, and looked at its sockets. Wakes from a
    /// queue can follow each other within one turn.
    pub fn on_timer(&mut self) {
        let Some(call) = &mut self.call else { return };
        let (now, patience) = (self.host.steady_clock(), self.pace.patience);
        call.waited +=
            now.saturating_sub(call.last_turn).min(patience.div_ceil(FEWEST_TURNS_TO_TIME_OUT));
        call.last_turn = now;
        if call.waited >= patience {
            self.on_reply(Err(&format!("no answer within {} ms", patience / MICROS_PER_MILLI)));
        }
    }

    /// Returns the bytes to send if this worker gets the turn.
    pub fn poll(
        &mut self,
        has_posted: bool,
        has_paused_request: bool,
        now: Micros,
    ) -> Option<Vec<u8>> {
        let (pace, is_free) = (self.pace, self.call.is_none());
        let has_turn = self.update_link(|link| {
            if has_posted {
                link.announce_messages(has_paused_request, now);
            }
            is_free && link.take_turn(pace, has_paused_request, now)
        });
        if !has_turn {
            return None;
        }
        let messages = if self.link.is_down() { self.drop_asks() } else { self.collect(now)? };
        let pipeline = match messages.as_slice() {
            [] => self.pipeline([&self.probe].into_iter()),
            messages => self.pipeline(messages.iter().map(|message| &message.encoded)),
        };
        self.call = Some(Call { messages, started: now, waited: 0, last_turn: now });
        self.host.count(Counter::RedisCalls, 1);
        Some(pipeline)
    }

    /// Before a probe: requests that are still queued have had `on_error`, and must not be charged
    /// when Redis is back. Returns the probe's batch, which is empty.
    fn drop_asks(&mut self) -> Vec<Message> {
        let queue = self.queue();
        let queued: Vec<_> = std::iter::from_fn(|| self.host.dequeue(queue)).collect();
        for message in queued.iter().filter_map(|bytes| Message::from_bytes(bytes)) {
            match message.deadline {
                Micros::MAX => self.post(&message),
                _ => self.tell(&message, Fate::NeverSent),
            }
        }
        Vec::new()
    }

    /// The next batch, or `None`, with the turn given back, if nothing is left to send.
    fn collect(&mut self, now: Micros) -> Option<Vec<Message>> {
        let (queue, pace) = (self.queue(), self.pace);
        let (mut messages, mut operations) = (Vec::new(), 0);
        while let Some(bytes) = self.host.dequeue(queue) {
            let Some(message) = Message::from_bytes(&bytes) else { continue };
            if message.deadline <= now + self.link.time_needed(pace) {
                self.tell(&message, Fate::NeverSent);
                continue;
            }
            operations += message.operations;
            messages.push(message);
            if operations >= self.link.batch_limit() {
                self.update_link(|link| link.has_messages = true);
                break;
            }
        }
        if messages.is_empty() {
            self.update_link(|link| link.return_unused_turn(pace));
            return None;
        }
        Some(messages)
    }

    fn pipeline<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = &'a Encoded> + Clone,
    ) -> Vec<u8> {
        let key_count: usize = messages.clone().map(|message| message.key_count).sum();
        let (command, script) =
            if self.link.has_script { ("EVALSHA", &*self.script_hash) } else { ("EVAL", SCRIPT) };
        let mut out = Vec::with_capacity(256 + key_count * 96);
        out.extend_from_slice(&self.auth);
        resp::push_array_head(&mut out, 4 + key_count + messages.len());
        for part in [command, script, itoa::Buffer::new().format(key_count)] {
            resp::push_bulk(&mut out, part.as_bytes());
        }
        messages.clone().for_each(|message| out.extend_from_slice(&message.keys));
        // The script selects the database, so that it cannot run in the wrong one if that fails.
        resp::push_bulk(&mut out, self.database.as_bytes());
        messages.for_each(|message| resp::push_bulk(&mut out, &message.numbers));
        // Envoy hands over the reply only when Redis closes the connection.
        resp::push_command(&mut out, &["QUIT"]);
        out
    }

    pub fn on_reply(&mut self, reply: Result<&[u8], &str>) {
        let Some(call) = self.call.take() else { return };
        let (pace, now) = (self.pace, self.host.steady_clock());
        let reply = reply.map_err(|cause| Failure::Other(cause.into()));
        match reply.and_then(|bytes| resp::parse(bytes, !self.auth.is_empty())) {
            Ok(reply) if reply.answers.len() == call.messages.len().max(1) => {
                let operations = call.messages.iter().map(|message| message.operations).sum();
                if self.update_link(|link| {
                    link.succeed(pace, call.started, now, operations, reply.now)
                }) {
                    self.host.set_gauge(Gauge::RedisFallback, 0);
                    log::warn!("tidegate: Redis is back (policy {:?})", self.policy_name);
                }
                for (message, answer) in call.messages.iter().zip(reply.answers) {
                    self.tell(message, Fate::Answered(answer, reply.now));
                }
            }
            Err(Failure::NoScript) if self.link.has_script => {
                call.messages.iter().for_each(|message| self.post(message));
                self.update_link(|link| {
                    (link.has_script, link.has_messages) = (false, true);
                    link.give_up_turn();
                });
            }
            Err(Failure::Other(cause)) => self.fail(&call, &cause, now),
            _ => self.fail(&call, "its reply does not fit the call", now),
        }
    }

    fn fail(&mut self, call: &Call, cause: &str, now: Micros) {
        self.host.count(Counter::RedisErrors, 1);
        if self.update_link(|link| link.fail(now)) {
            self.host.set_gauge(Gauge::RedisFallback, 1);
            log::error!(
                "tidegate: Redis cannot be used: {cause}; on_error applies to policy {:?}",
                self.policy_name
            );
        }
        call.messages.iter().for_each(|message| self.tell(message, Fate::Unknown));
    }

    /// For a worker that is going away, and will not see the reply to its call.
    pub fn abandon_call(&mut self) {
        if let Some(call) = self.call.take() {
            self.update_link(Link::give_up_turn);
            call.messages.iter().for_each(|message| self.tell(message, Fate::Unknown));
        }
    }

    fn tell(&self, message: &Message, fate: Fate) {
        self.host.enqueue(message.reply_to, &fate.to_bytes(message.id));
    }
}

/// A write, so that a replica or a full Redis does not pass for a healthy one.
fn probe(policy: Digest) -> Encoded {
    let limit = Limit::new(Algorithm::FixedWindow, 1, Window::Span(SECOND), Align::FirstRequest)
        .named("probe");
    wire::encode(
        policy,
        &[Operation::new(Verb::Force, vec![Line::in_fleet(policy, limit, 1)], 0)],
        0,
    )
}
