//! What the engine asks its host to do.

use std::collections::VecDeque;

use super::{Engine, Phase, RequestId, Step, StreamId};
use crate::fleet::transport::RedisCall;
use crate::host::Host;
use crate::time::{Millis, SteadyTime};

/// Envoy resumes or answers each stream from inside the callbacks of the one before, so a long
/// batch would overflow the stack.
const MAX_UNPAUSED_AT_ONCE: usize = 48;

#[derive(Debug)]
pub enum Action {
    /// Let a paused request go on. It comes only after a wake or a timer.
    Resume(StreamId),
    /// Send a paused request the reply from [`Engine::write_rejection`]. It comes only after a wake
    /// or a timer.
    Reject(StreamId, RequestId),
    /// Make this call, and pass its result to [`Engine::handle_redis_reply`].
    CallRedis(RedisCall),
    /// Call [`Engine::handle_wake`] as soon as the event loop has turned.
    Wake,
    /// Call [`Engine::handle_timer`] after this long. It replaces the timer that was set before.
    SetTimer(Millis),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wake {
    NotNeeded,
    Needed,
    Requested,
}

/// The actions that the host has yet to poll.
pub(super) struct PendingActions {
    /// False if there are certainly none, as after most events.
    any: bool,
    call: Option<RedisCall>,
    /// Paused requests whose wait is over, and how many of them this event may still unpause.
    ready: VecDeque<(RequestId, Step)>,
    unpauses_left: usize,
    wake: Wake,
    /// When the host's timer fires, if it is set.
    timer: SteadyTime,
    checks_timer: bool,
}

impl PendingActions {
    /// The first action sets the timer.
    pub fn new() -> Self {
        Self {
            any: true,
            call: None,
            ready: VecDeque::new(),
            unpauses_left: 0,
            wake: Wake::NotNeeded,
            timer: SteadyTime::NEVER,
            checks_timer: true,
        }
    }

    /// The timer may have to fire earlier than it was set to.
    pub fn check_timer(&mut self) {
        (self.checks_timer, self.any) = (true, true);
    }

    pub fn note_timer_fired(&mut self) {
        self.timer = SteadyTime::NEVER;
        self.check_timer();
    }

    pub fn wake(&mut self) {
        if self.wake == Wake::NotNeeded {
            (self.wake, self.any) = (Wake::Needed, true);
        }
    }

    pub fn note_woken(&mut self) {
        self.wake = Wake::NotNeeded;
    }

    pub fn unpause(&mut self, id: RequestId, step: Step) {
        self.ready.push_back((id, step));
    }

    pub fn cancel_unpause(&mut self, id: RequestId) {
        self.ready.retain(|&(other, _)| other != id);
    }

    /// Ends the work of a wake. Envoy does not let one callback both make a call and answer a
    /// stream, so after a call the paused requests wait for another wake.
    pub fn end_wake(&mut self, call: Option<RedisCall>) {
        self.unpauses_left = if call.is_some() { 0 } else { MAX_UNPAUSED_AT_ONCE };
        self.checks_timer |= call.is_some();
        (self.call, self.any) = (call, true);
    }
}

impl<H: Host> Engine<H> {
    /// After every event, call this until it returns `None`.
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.pending.any { self.next_action() } else { None }
    }

    #[inline(never)]
    fn next_action(&mut self) -> Option<Action> {
        let pending = &mut self.pending;
        if let Some(call) = pending.call.take() {
            return Some(Action::CallRedis(call));
        }
        if pending.unpauses_left > 0
            && let Some((id, step)) = pending.ready.pop_front()
        {
            pending.unpauses_left -= 1;
            let request = &mut self.requests[id];
            request.phase = Phase::Running;
            let is_rejected = step == Step::Reject;
            return Some(if is_rejected {
                Action::Reject(request.stream, id)
            } else {
                Action::Resume(request.stream)
            });
        }
        pending.unpauses_left = 0;
        if !pending.ready.is_empty() {
            pending.wake();
        }
        if pending.wake == Wake::Needed {
            pending.wake = Wake::Requested;
            return Some(Action::Wake);
        }
        pending.any = false;
        if !std::mem::take(&mut pending.checks_timer) {
            return None;
        }
        let due = self.next_timer();
        (due < self.pending.timer).then(|| {
            self.pending.timer = due;
            Action::SetTimer(due.since(self.host.steady_clock()).to_millis().max(Millis(1)))
        })
    }
}
