//! A proxy on the log's clock: the filter's engine, and the requests that are in flight.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use slab::Slab;
use tidegate::engine::RequestId;
use tidegate::host::Metric;
use tidegate::limiter::{Decision, Outcome, Transaction};
use tidegate::offline::OfflineWorker;
use tidegate::policy::{Plan, Policy};
use tidegate::store::MemoryStore;
use tidegate::time::{Millis, Timestamp};

use super::entry::Entry;
use super::fields::Fields;

pub const MAX_IN_FLIGHT: usize = 100_000;

/// Often enough to renew slots. The filter's housekeeping is more frequent, but that only frees
/// memory sooner.
const TICK: Millis = Millis(5_000);

/// On a quiet log, housekeeping by the clock alone would take longer than the requests do.
const REQUESTS_PER_IDLE_TICK: u64 = 1_024;

pub struct Proxy<'a> {
    /// Requests that were ended before their time, because too many were in flight.
    pub ended_early: u64,
    policy: Arc<Policy>,
    worker: OfflineWorker<MemoryStore>,
    /// `None` if no rule applies to the latest request.
    latest: Option<RequestId>,
    /// The decision for such a request.
    unlimited: Decision,
    fields: &'a Fields,
    last_tick: Timestamp,
    requests_since_tick: u64,
    /// When each request in flight ends, and its key in `in_flight`.
    endings: BinaryHeap<Reverse<(Timestamp, usize)>>,
    /// Each request with its encoded log entry, which holds its response.
    in_flight: Slab<(RequestId, Vec<u8>)>,
}

impl<'a> Proxy<'a> {
    pub fn new(policy: Arc<Policy>, fields: &'a Fields) -> Self {
        let mut unlimited = Decision::default();
        unlimited.enforced.outcome = Outcome::Allowed;
        Self {
            ended_early: 0,
            // A fixed seed, so that the same log always gives the same report.
            worker: OfflineWorker::new(policy.clone(), MemoryStore::default(), [1; 3]),
            latest: None,
            last_tick: Timestamp::EPOCH,
            requests_since_tick: 0,
            endings: BinaryHeap::new(),
            in_flight: Slab::new(),
            policy,
            unlimited,
            fields,
        }
    }

    /// Decides a request, which becomes the latest. Follow it with [`Self::send_on`].
    pub fn decide(&mut self, entry: &Entry, time: Timestamp) {
        self.advance_to(time);
        self.latest = self.worker.request(entry, time);
        if let Some(id) = self.latest.filter(|_| self.time_in_flight(entry) == Millis::ZERO) {
            self.worker.respond(id, entry, time);
        }
    }

    pub fn plan(&self) -> &Plan {
        self.worker.engine.plan()
    }

    pub fn decision(&self) -> &Decision {
        self.latest.map_or(&self.unlimited, |id| self.worker.engine.decision(id))
    }

    /// The latest request's enforced transaction, as its response's headers will show it. They show
    /// what remains after the response has been settled, which may be yet to happen.
    pub fn as_reported(&self, entry: &Entry) -> Cow<'_, Transaction> {
        let mut transaction = Cow::Borrowed(&self.decision().enforced);
        if transaction.is_allowed() && transaction.awaits_response {
            for charge in
                transaction.to_mut().charges.iter_mut().filter(|it| it.counter.is_rate_limit())
            {
                let settled = charge.settled_amount(&self.policy.rules[charge.counter.rule], entry);
                let remaining = &mut charge.result.quota.remaining;
                *remaining = (*remaining + charge.amount).saturating_sub(settled);
            }
        }
        transaction
    }

    /// Ends the latest request, or keeps it in flight for as long as the log says that it took.
    pub fn send_on(&mut self, entry: &Entry, record: &[u8], time: Timestamp) {
        let Some(id) = self.latest else { return };
        if !self.decision().transactions().any(Transaction::needs_finish) {
            return self.worker.end(id, time);
        }
        let duration = self.time_in_flight(entry);
        if duration == Millis::ZERO {
            return self.worker.end(id, time);
        }
        if self.endings.len() == MAX_IN_FLIGHT {
            self.ended_early += 1;
            self.end_next(time);
        }
        let key = self.in_flight.insert((id, record.to_vec()));
        self.endings.push(Reverse((time + duration, key)));
    }

    /// How many live counters were dropped to stay within `max_memory`.
    pub fn take_evicted(&mut self) -> u64 {
        self.tick(self.last_tick);
        self.worker.take_count(Metric::Evicted)
    }

    fn time_in_flight(&self, entry: &Entry) -> Millis {
        entry.duration + self.decision().enforced.delay().map_or(Millis::ZERO, |(delay, _)| delay)
    }

    fn advance_to(&mut self, time: Timestamp) {
        while let Some(&Reverse((end, _))) = self.endings.peek() {
            if self.last_tick + TICK <= end.min(time) {
                self.tick(self.last_tick + TICK);
            } else if end <= time {
                self.end_next(end);
            } else {
                break;
            }
        }
        self.requests_since_tick += 1;
        if self.last_tick + TICK <= time {
            if self.requests_since_tick >= REQUESTS_PER_IDLE_TICK {
                self.tick(time);
            }
            self.last_tick = time;
        }
    }

    fn tick(&mut self, time: Timestamp) {
        self.worker.tick(time);
        (self.last_tick, self.requests_since_tick) = (time, 0);
    }

    fn end_next(&mut self, time: Timestamp) {
        let Some(Reverse((_, key))) = self.endings.pop() else { return };
        let (id, record) = self.in_flight.remove(key);
        self.worker.respond(id, &Entry::decode(&record, self.fields), time);
        self.worker.end(id, time);
    }
}
