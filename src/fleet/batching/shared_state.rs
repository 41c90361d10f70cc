//! What a proxy's workers share about Redis: whose turn it is to call, its health, and its clock.

use serde::{Deserialize, Serialize};

use crate::fleet::transport::Health;
use crate::policy::Redis;
use crate::time::{Micros, RedisTime, SteadyTime, Timestamp};

const FIRST_PROBE_AFTER: Micros = Micros::from_millis(50);
const LONGEST_BETWEEN_PROBES: Micros = Micros::from_millis(1_000);

/// If a call is still unanswered this long after the timeout, Redis is down and not just slow.
const DOWN_AFTER: Micros = Micros::from_millis(1_000);

/// The next call may start when the last has been in flight this long. Calls to a nearby Redis end
/// sooner, so they keep their order.
const OVERLAP_AFTER: Micros = Micros::from_millis(10);

/// How long the next turn is kept for a worker that has a paused request.
const RESERVATION: Micros = Micros::from_millis(20);

/// Bounds on the window, which is how many operations a proxy may have in flight.
const SMALLEST_WINDOW: u64 = 256;
const FIRST_WINDOW: u64 = 2_048;
const LARGEST_WINDOW: u64 = 8_192;

/// The intervals that follow from a policy's `timeout` and `max_calls`.
#[derive(Clone, Copy)]
pub struct Timing {
    /// Between calls, at an even pace.
    interval: Micros,
    /// How far calls may run ahead of the even pace, so that one seldom waits when few are made.
    head_start: Micros,
    pub overlap_after: Micros,
    pub timeout: Micros,
    /// The longest that calls should take when Redis is fully loaded.
    target: Micros,
    /// A call that takes longer is too late for requests that had to wait for it to start.
    pub late_after: Micros,
    pub down_after: Micros,
}

impl Timing {
    pub fn new(redis: &Redis) -> Self {
        let ahead = redis.max_calls / 20;
        let interval = Micros(1_000_000 / (redis.max_calls - ahead).max(1) + 1);
        let timeout = Micros::from(redis.timeout);
        let overlap_after = OVERLAP_AFTER.min(timeout / 4);
        Self {
            interval,
            head_start: interval * ahead,
            overlap_after,
            timeout,
            target: timeout / 4 * 3,
            late_after: timeout - overlap_after,
            down_after: timeout + DOWN_AFTER,
        }
    }
}

/// What is noted when a call starts, for use when it ends.
#[derive(Clone, Copy)]
pub struct CallStart {
    /// This also identifies the call, and orders it among the others.
    pub at: SteadyTime,
    /// How many operations the proxy had ever sent, and how many were in flight, with this call's.
    sent: u64,
    in_flight: u64,
}

impl CallStart {
    pub fn empty(at: SteadyTime) -> Self {
        Self { at, sent: 0, in_flight: 0 }
    }
}

/// A call that Redis has answered.
pub struct Success {
    pub start: CallStart,
    pub ended: SteadyTime,
    /// This leaves out the time in which the worker was too busy to notice the answer.
    pub took: Micros,
    pub redis_now: RedisTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SharedRedisState {
    pub health: Health,
    pub has_messages: bool,
    /// Redis is believed to have the script in its cache.
    pub has_script: bool,
    /// The log has said why Redis is down, and not just that a call failed.
    pub has_exact_cause: bool,

    /// When the next call would start, at an even pace.
    paced: SteadyTime,
    /// No call starts before this, unless the newest call ends.
    taken_until: SteadyTime,
    /// Until then, a worker with a paused request is expected to make the next call.
    reserved_until: SteadyTime,
    next_probe: SteadyTime,
    /// How many calls have been made since the health changed.
    probes: u64,

    newest_call: SteadyTime,
    /// The start of the newest call that has ended. Older calls say nothing about Redis's health.
    newest_ended: SteadyTime,
    /// The start of the first call since any call ended.
    silent_since: Option<SteadyTime>,
    /// The start of the newest call that carries refunds, until it ends.
    refunds_in_flight: Option<SteadyTime>,
    /// Until then, a worker may have refunds that it has not sent.
    pub refunds_expected_until: SteadyTime,

    /// Running totals of operations. A call that ends counts for all calls before it too, so a call
    /// whose worker has died does not stay in flight.
    sent: u64,
    ended: u64,
    /// `None` until it has been measured.
    window: Option<u64>,
    last_call_took: Micros,

    /// The microseconds to add to the steady clock, wrapping, to get Redis's.
    clock_offset: Option<u64>,
    /// When the first of a run of late answers came.
    late_since: Option<SteadyTime>,
    /// When the log may next say that Redis is slow.
    pub next_warning: SteadyTime,
}

impl SharedRedisState {
    pub fn is_down(&self) -> bool {
        self.health == Health::Down
    }

    /// A request with less time left than this would be charged only to be refunded.
    pub fn latency(&self, timing: Timing) -> Micros {
        self.last_call_took.min(timing.target)
    }

    fn window(&self) -> u64 {
        self.window.unwrap_or(FIRST_WINDOW)
    }

    /// How many operations the next call should carry.
    pub fn room(&self) -> u64 {
        self.window().saturating_sub(self.sent.wrapping_sub(self.ended))
    }

    pub fn redis_time(&self, now: SteadyTime) -> Option<RedisTime> {
        Some(RedisTime(Timestamp(now.0.wrapping_add(self.clock_offset?) / 1_000)))
    }

    pub fn next_turn(&self, timing: Timing) -> SteadyTime {
        let turn = (self.paced - timing.head_start).max(self.taken_until);
        if self.room() == 0 { turn.max(self.newest_call + timing.timeout) } else { turn }
    }

    pub fn is_probe_due(&self, now: SteadyTime) -> bool {
        self.health != Health::Good && now >= self.next_probe
    }

    /// Takes the turn to call, if it is free and there is a batch or a probe to send.
    ///
    /// A policy push can end a worker in the middle of a call, but not while it has a paused request.
    /// So a worker that has none leaves the turn to those that do.
    pub fn take_turn(&mut self, timing: Timing, has_paused_request: bool, now: SteadyTime) -> bool {
        let is_available = (self.has_messages && !self.is_down() || self.is_probe_due(now))
            && now >= self.next_turn(timing)
            && (has_paused_request || now >= self.reserved_until);
        if !is_available {
            return false;
        }
        self.paced = self.paced.max(now) + timing.interval;
        self.has_messages &= self.is_down();
        self.reserved_until = SteadyTime::default();
        // While Redis is silent, calls become less frequent, so that connections do not pile up.
        let silent_since = *self.silent_since.get_or_insert(now);
        let silence = if self.is_down() { Micros::ZERO } else { now.since(silent_since) };
        self.taken_until = now + timing.overlap_after.max(silence / 8);
        self.newest_call = now;
        self.probes += 1;
        let between_probes = if self.is_down() {
            FIRST_PROBE_AFTER * (1 << self.probes.min(8))
        } else {
            timing.timeout
        };
        self.next_probe = now + between_probes.min(LONGEST_BETWEEN_PROBES);
        true
    }

    /// Undoes [`Self::take_turn`] when there turns out to be nothing to send.
    pub fn cancel_turn(&mut self, timing: Timing, taken: SteadyTime) {
        self.paced = self.paced - timing.interval;
        self.end_call(CallStart::empty(taken));
    }

    pub fn announce_messages(&mut self, has_paused_request: bool, now: SteadyTime) {
        self.has_messages = true;
        if has_paused_request {
            self.reserved_until = now + RESERVATION;
        }
    }

    /// Whether a call that starts now could reach Redis ahead of refunds that were made earlier.
    pub fn could_overtake_refunds(&self, timing: Timing, now: SteadyTime) -> bool {
        now < self.refunds_expected_until
            || self.refunds_in_flight.is_some_and(|sent| now < sent + timing.timeout)
    }

    /// `at` is when the turn was taken.
    pub fn start_call(&mut self, at: SteadyTime, operations: u64, has_refunds: bool) -> CallStart {
        if has_refunds {
            self.refunds_in_flight = Some(at);
        }
        self.sent += operations;
        CallStart { at, sent: self.sent, in_flight: self.sent.wrapping_sub(self.ended) }
    }

    /// For a call that has ended in any way.
    pub fn end_call(&mut self, call: CallStart) {
        if call.at == self.newest_call {
            self.taken_until = SteadyTime::default();
        }
        self.refunds_in_flight.take_if(|started| *started == call.at);
        (self.silent_since, self.ended) = (None, self.ended.max(call.sent));
    }

    fn set_health(&mut self, health: Health, now: SteadyTime) {
        if self.health != health {
            (self.health, self.probes, self.next_probe) = (health, 0, now + FIRST_PROBE_AFTER);
        }
    }

    /// For a call that is late, and may still be answered.
    pub fn note_late(&mut self, started: SteadyTime, now: SteadyTime) {
        if self.health == Health::Good && started >= self.newest_ended {
            self.set_health(Health::Slow, now);
        }
    }

    pub fn note_missing_script(&mut self, now: SteadyTime) {
        (self.has_script, self.next_probe) = (false, now);
    }

    /// Whether this call was late although it started after a late answer. If so, one stall of Redis
    /// cannot explain both.
    pub fn is_still_slow(&self, call: CallStart) -> bool {
        self.late_since.is_some_and(|since| call.at >= since)
    }

    pub fn fail(&mut self, call: CallStart, now: SteadyTime) {
        self.end_call(call);
        if call.at >= self.newest_ended {
            (self.newest_ended, self.last_call_took, self.late_since) =
                (call.at, Micros::ZERO, None);
            // Probes go without the script's text. If the password is wrong, Redis closes the
            // connection on so long a command, and does not say why.
            self.has_script = true;
            self.set_health(Health::Down, now);
        }
    }

    pub fn succeed(&mut self, timing: Timing, call: &Success) {
        let Success { start, ended, took, .. } = *call;
        self.end_call(start);
        self.has_script = true;
        self.update_clock(call);
        if start.at < self.newest_ended {
            return;
        }
        // The window becomes what Redis could have answered in the target time. In a flood, Redis then
        // answers some requests in time, and not all of them late.
        let fitting =
            start.in_flight.saturating_mul(timing.target.0) / took.max(timing.target / 2).0;
        if fitting > self.window() || took > timing.target && start.in_flight > SMALLEST_WINDOW {
            self.window = Some(fitting.clamp(SMALLEST_WINDOW, LARGEST_WINDOW));
        }
        let is_late = took > timing.late_after;
        self.set_health(if is_late { Health::Slow } else { Health::Good }, ended);
        self.late_since = is_late.then(|| self.late_since.unwrap_or(ended));
        if is_late && took > self.last_call_took * 2 {
            // It was a stall and not the distance, so the next call may well be in time.
            self.next_probe = ended;
        }
        (self.newest_ended, self.last_call_took) = (start.at, took);
    }

    /// Redis read its clock at some point during the call. The offset moves only if it contradicts that.
    fn update_clock(&mut self, call: &Success) {
        let least = (call.redis_now.0.0 * 1_000).wrapping_sub(call.ended.0);
        let uncertainty = call.ended.since(call.start.at) + Micros::from_millis(1);
        if self.clock_offset.is_none_or(|offset| offset.wrapping_sub(least) > uncertainty.0) {
            self.clock_offset = Some(least);
        }
    }
}
