//! What the engine keeps for each open request.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::delays::Delay;
use crate::limiter::{Decision, Upstream};

/// The engine's number for an open request. It is reused after the request has ended.
pub type RequestId = usize;

/// The host's own number for a request.
pub type StreamId = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// It is not paused.
    #[default]
    Running,
    /// It is paused for a random time, and has not been decided.
    Jittering,
    AwaitingRedis,
    /// It has been allowed, and is paused for a bucket's `max_delay`.
    Delayed,
    /// Its pause is over, and its action is waiting to be polled.
    Ready,
    /// It has ended or has been answered while paused, so it must get no action.
    Cancelled,
}

#[derive(Default)]
pub struct RequestState {
    pub stream: StreamId,
    pub decision: Decision,
    pub phase: Phase,
    pub delay: Option<Delay>,
    /// The rule that delayed it, for the access log.
    pub delayed_by: Option<usize>,
    /// How many of its transactions are waiting for Redis.
    pub awaited_answers: u32,
    pub response: Option<Box<SavedResponse>>,
    pub has_ended: bool,
    /// The request that was internally redirected to this one.
    pub earlier_leg: Option<RequestId>,
}

/// The open requests. Unlike a slab, it keeps the buffers of a request that has ended, so that the
/// next request allocates nothing.
#[derive(Default)]
pub struct Requests {
    all: Vec<RequestState>,
    free: Vec<RequestId>,
}

impl Requests {
    pub fn open(&mut self, stream: StreamId, earlier_leg: Option<RequestId>) -> RequestId {
        let id = self.free.pop().unwrap_or_else(|| self.grow());
        let request = &mut self.all[id];
        (request.stream, request.earlier_leg) = (stream, earlier_leg);
        (request.phase, request.delayed_by, request.has_ended) = (Phase::Running, None, false);
        request.decision.clear();
        id
    }

    #[cold]
    fn grow(&mut self) -> RequestId {
        self.all.push(RequestState::default());
        self.all.len() - 1
    }

    /// The request must have no `delay`, no `response` and no `awaited_answers` left.
    pub fn close(&mut self, id: RequestId) {
        self.free.push(id);
    }
}

impl Index<RequestId> for Requests {
    type Output = RequestState;

    fn index(&self, id: RequestId) -> &RequestState {
        &self.all[id]
    }
}

impl IndexMut<RequestId> for Requests {
    fn index_mut(&mut self, id: RequestId) -> &mut RequestState {
        &mut self.all[id]
    }
}

/// A request does not wait for its shadow rules, so its response can come before Redis's answer.
/// This keeps what those rules need of the response until then.
pub struct SavedResponse {
    status: Option<u16>,
    headers: Vec<(Arc<str>, Option<Vec<u8>>)>,
}

impl SavedResponse {
    pub fn of(upstream: &impl Upstream, decision: &Decision) -> Self {
        let charges = decision.shadows.iter().flat_map(|transaction| &transaction.charges);
        let names = charges.filter_map(|charge| charge.cost_header.as_ref());
        Self {
            status: upstream.status(),
            headers: names.map(|name| (name.clone(), upstream.header(name))).collect(),
        }
    }
}

impl Upstream for SavedResponse {
    fn status(&self) -> Option<u16> {
        self.status
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        self.headers.iter().find(|(saved, _)| **saved == *name)?.1.clone()
    }
}
