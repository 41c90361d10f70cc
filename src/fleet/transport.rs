//! How the fleet reaches Redis.
//!
//! The fleet hands over messages and later collects one [`Delivery`] for each. Everything between,
//! such as batching, choosing a server, resending and judging Redis's health, is the transport's
//! business. A transport does no I/O itself: it returns each [`RedisCall`] for the host to make.

use serde::{Deserialize, Serialize};

use super::wire::Encoded;
use crate::time::{LoopTime, Micros, RedisTime, SteadyTime};

/// No operation is sent whose answer could be larger than this.
pub const MAX_ANSWER_SIZE: usize = 32 << 10;

pub trait Transport {
    /// As of the last time that this worker looked.
    fn health(&self) -> Health;

    fn status(&self) -> Status;

    /// An estimate of Redis's clock, or `None` until Redis has answered.
    fn redis_time(&self, now: SteadyTime) -> Option<RedisTime>;

    /// Catches up with what the proxy's other workers have learned. It is called at least once a second.
    fn refresh(&mut self);

    /// Queues a message. It goes out after the next [`Self::poll`] or [`Self::flush`].
    fn send(&mut self, message: Message);

    /// Lets the queued messages go out although this worker may not poll soon.
    fn flush(&mut self, now: SteadyTime);

    /// Warns that this worker has refunds that it will send shortly. A message that is answered
    /// meanwhile is marked as one that may have overtaken them.
    fn expect_refunds(&mut self, now: SteadyTime);

    /// Returns a call for the host to make, if one is due.
    fn poll(&mut self, demand: Demand, now: Moment) -> Option<RedisCall>;

    /// What became of one of this worker's messages, with the message's id.
    fn receive(&mut self) -> Option<(u64, Delivery)>;

    fn handle_timer(&mut self, now: Moment);

    fn handle_reply(&mut self, call: CallId, reply: Result<&[u8], CallError>, now: Moment);

    /// For a worker that is ending, and will not see the replies to its calls.
    fn abandon_calls(&mut self);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    #[default]
    Good,
    /// Redis answers later than the timeout. Requests do not wait for it, but it is sent their charges.
    Slow,
    /// Redis is sent nothing but probes.
    Down,
}

/// What the fleet needs to know to time its work.
#[derive(Clone, Copy)]
pub struct Status {
    /// This worker has a call in flight.
    pub is_calling: bool,
    /// Some worker's messages are waiting for a call.
    pub has_messages: bool,
    /// The earliest that a call can start.
    pub next_call: SteadyTime,
    /// How long an answer is expected to take.
    pub latency: Micros,
    /// A message can overtake one that was sent up to this long before it.
    pub reorder_window: Micros,
}

/// What this worker is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    Nothing,
    Answers,
    /// An answer that a paused request depends on.
    PausedRequest,
}

/// The current instant on the two clocks that time waits.
#[derive(Clone, Copy)]
pub struct Moment {
    pub steady: SteadyTime,
    pub loop_time: LoopTime,
}

/// Some of one worker's operations.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub id: u64,
    /// After this nobody is waiting for it, so it should not be sent for the first time.
    pub deadline: SteadyTime,
    pub operations: u64,
    /// The most bytes that its answer can take.
    pub answer_size: u64,
    pub has_refunds: bool,
    pub encoded: Encoded,
}

/// What became of a message.
#[derive(Debug, Serialize, Deserialize)]
pub enum Delivery {
    Answered {
        #[serde(with = "serde_bytes")]
        answer: Vec<u8>,
        /// Redis may not have seen all of the refunds that the proxy made before this message.
        may_have_overtaken: bool,
    },
    /// Its deadline passed in the queue.
    NeverSent,
    /// It may or may not have been applied, and nothing more will be heard of it.
    Lost,
}

/// Tells a worker's calls apart.
pub type CallId = u64;

/// Bytes to send to Redis on a new connection.
#[derive(Debug)]
pub struct RedisCall {
    pub id: CallId,
    pub pipeline: Vec<u8>,
}

/// Why a call brought no reply from Redis. The text is for the log.
#[derive(Clone, Copy)]
pub enum CallError<'a> {
    /// No connection was made, so Redis cannot have run the call.
    NotSent(&'a str),
    Unanswered(&'a str),
}
