//! What a proxy's workers share about Redis: whose turn it is to call, the breaker, and its clock.

use crate::policy::Redis;
use crate::store::{Key, SharedData, update_record};
use crate::time::{MICROS_PER_MILLI, Micros, Millis};

const FIRST_PROBE_AFTER: Micros = 50_000;
const LONGEST_BETWEEN_PROBES: Micros = 1_000_000;

/// How long past its patience a call keeps the turn, in case its worker has died.
const TURN_GRACE: Micros = 1_000_000;

const RESERVATION: Micros = 20_000;

const SMALLEST_BATCH: u64 = 128;
const LARGEST_BATCH: u64 = 2_048;

/// The limits that a policy puts on calls.
#[derive(Clone, Copy)]
pub struct Pace {
    interval: Micros,
    /// How far calls may run ahead of the even pace, so that one seldom waits when few are made.
    head_start: Micros,
    /// How long a call may take. Less than a request's timeout, so that `on_error` can still apply.
    pub patience: Micros,
}

impl Pace {
    pub fn new(redis: &Redis) -> Self {
        let ahead = redis.max_calls / 20;
        let interval = 1_000_000 / (redis.max_calls - ahead).max(1) + 1;
        Self {
            interval,
            head_start: ahead * interval,
            patience: redis.timeout * MICROS_PER_MILLI / 4 * 3,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// When the next call would be, at an even pace.
    paced: Micros,
    /// No call starts before this: one is in flight, or the breaker is waiting to probe.
    taken_until: Micros,
    pub has_messages: bool,
    /// Until then, a worker with a paused request is expected to make the next call.
    reserved_until: Micros,
    /// Calls that have failed in a row. The breaker is open unless it is 0.
    failures: u64,
    /// What to add to the steady clock, wrapping, to get Redis's; 0 until Redis has answered.
    clock_offset: u64,
    batch_limit: u64,
    last_call_took: Micros,
    pub has_script: bool,
}

impl Link {
    /// Changes the shared record, and returns it with what `change` did.
    pub fn update<T>(
        shared: &impl SharedData,
        key: &Key,
        mut change: impl FnMut(&mut Self) -> T,
    ) -> (Self, T) {
        update_record(shared, key, |record: &mut [u64; 8]| {
            let [flags, numbers @ ..] = record;
            let mut link = Self {
                has_messages: *flags & 1 != 0,
                has_script: *flags & 2 != 0,
                ..Self::default()
            };
            link.numbers().into_iter().zip(*numbers).for_each(|(field, number)| *field = number);
            let result = change(&mut link);
            *flags = u64::from(link.has_messages) | u64::from(link.has_script) << 1;
            *numbers = link.numbers().map(|field| *field);
            (link, result)
        })
    }

    fn numbers(&mut self) -> [&mut u64; 7] {
        [
            &mut self.paced,
            &mut self.taken_until,
            &mut self.reserved_until,
            &mut self.failures,
            &mut self.clock_offset,
            &mut self.batch_limit,
            &mut self.last_call_took,
        ]
    }

    /// A message with less time left than this would be charged only to be refunded.
    pub fn time_needed(&self, pace: Pace) -> Micros {
        (2 * self.last_call_took).min(pace.patience / 3 * 2)
    }

    pub fn is_down(&self) -> bool {
        self.failures > 0
    }

    /// The most operations that the next call should carry.
    pub fn batch_limit(&self) -> u64 {
        self.batch_limit.clamp(SMALLEST_BATCH, LARGEST_BATCH)
    }

    #[inline]
    pub fn redis_clock(&self, steady: Micros) -> Option<Millis> {
        (self.clock_offset != 0).then(|| steady.wrapping_add(self.clock_offset) / MICROS_PER_MILLI)
    }

    pub fn next_turn(&self, pace: Pace) -> Micros {
        self.paced.saturating_sub(pace.head_start).max(self.taken_until)
    }

    /// Takes the turn to call, if it is free and there is a batch or a probe to send.
    ///
    /// A policy push can end a worker in mid-call, but not while it has a paused request. So one
    /// that has none leaves the turn to those that do.
    pub fn take_turn(&mut self, pace: Pace, has_paused_request: bool, now: Micros) -> bool {
        let available = (self.has_messages || self.is_down())
            && now >= self.next_turn(pace)
            && (has_paused_request || now >= self.reserved_until);
        if available {
            self.paced = self.paced.max(now) + pace.interval;
            self.taken_until = now + pace.patience + TURN_GRACE;
            self.has_messages &= self.is_down();
            self.reserved_until = 0;
        }
        available
    }

    pub fn announce_messages(&mut self, has_paused_request: bool, now: Micros) {
        self.has_messages = true;
        if has_paused_request {
            self.reserved_until = now + RESERVATION;
        }
    }

    pub fn give_up_turn(&mut self) {
        self.taken_until = 0;
    }

    /// Undoes `take_turn` when there turned out to be nothing to send.
    pub fn return_unused_turn(&mut self, pace: Pace) {
        self.paced = self.paced.saturating_sub(pace.interval);
        self.give_up_turn();
    }

    /// Returns whether this closed the breaker.
    pub fn succeed(
        &mut self,
        pace: Pace,
        started: Micros,
        ended: Micros,
        operations: u64,
        redis_now: Millis,
    ) -> bool {
        // Redis read its clock at some point in the call. The offset moves only when it must.
        let least = (redis_now * MICROS_PER_MILLI).wrapping_sub(ended);
        let uncertainty = ended.saturating_sub(started) + MICROS_PER_MILLI;
        if self.clock_offset.wrapping_sub(least) > uncertainty {
            self.clock_offset = least;
        }
        // Batches shrink when Redis is slow, so that a flood fills the queue instead of timing out.
        let took = ended.saturating_sub(started);
        if took > pace.patience / 2 {
            self.batch_limit = self.batch_limit() / 2;
        } else if took < pace.patience / 4 && operations >= self.batch_limit() {
            self.batch_limit = self.batch_limit() * 3 / 2;
        }
        (self.has_script, self.last_call_took) = (true, took);
        self.give_up_turn();
        std::mem::take(&mut self.failures) > 0
    }

    /// Returns whether this opened the breaker.
    pub fn fail(&mut self, now: Micros) -> bool {
        self.taken_until =
            now + (FIRST_PROBE_AFTER << self.failures.min(8)).min(LONGEST_BETWEEN_PROBES);
        self.failures = self.failures.saturating_add(1);
        (self.has_script, self.batch_limit) = (false, 0);
        self.failures == 1
    }
}
