//! A proxy on the log's clock: the filter's limiter, and the requests that are in flight.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use tidegate::limiter::{Decision, Limiter, Role, Standing};
use tidegate::policy::{Plan, Policy};
use tidegate::store::MemoryStore;
use tidegate::time::{Millis, SECOND};

use super::entry::Entry;
use super::fields::Fields;

pub const MAX_IN_FLIGHT: usize = 100_000;

/// Often enough to renew slots. The filter's tick is more frequent, but only frees memory sooner.
const TICK: Millis = 5 * SECOND;

/// On a quiet log, housekeeping by the clock alone would take longer than the requests do.
const REQUESTS_PER_IDLE_TICK: u64 = 1_024;

pub struct Proxy<'a> {
    /// Of the latest request.
    pub plan: Plan,
    pub decision: Decision,
    /// Requests that were ended before their time, because too many were in flight.
    pub ended_early: u64,
    limiter: Limiter<MemoryStore>,
    fields: &'a Fields,
    last_tick: Millis,
    requests_since_tick: u64,
    /// When each request in flight ends, and its place in `flights`.
    endings: BinaryHeap<Reverse<(Millis, usize)>>,
    flights: Vec<Flight>,
    vacant: Vec<usize>,
}

#[derive(Default)]
struct Flight {
    decision: Decision,
    record: Vec<u8>,
}

impl<'a> Proxy<'a> {
    pub fn new(policy: Rc<Policy>, fields: &'a Fields) -> Self {
        Self {
            plan: Plan::default(),
            decision: Decision::default(),
            ended_early: 0,
            // A fixed seed, so that the same log always gives the same report.
            limiter: Limiter::new(policy, MemoryStore::default(), [1, 1]),
            fields,
            last_tick: 0,
            requests_since_tick: 0,
            endings: BinaryHeap::new(),
            flights: Vec::new(),
            vacant: Vec::new(),
        }
    }

    /// Fills in `plan` and `decision`. Follow it with [`Self::send_on`].
    pub fn decide(&mut self, entry: &Entry, time: Millis) {
        self.advance_to(time);
        self.limiter.policy.plan(entry, &mut self.plan);
        self.limiter.decide(&self.plan, time.into(), &mut self.decision);
        if self.time_in_flight(entry) == 0 {
            settle(&mut self.limiter, &mut self.decision, entry, time);
        } else if self.decision.enforced.awaits_response {
            self.foresee_quotas(entry);
        }
    }

    /// A response's headers show what remains once it has been settled, which is yet to happen.
    fn foresee_quotas(&mut self, entry: &Entry) {
        let tab = &mut self.decision.enforced;
        if tab.standing != Standing::Admitted {
            return;
        }
        for line in tab.lines.iter_mut().filter(|line| line.role == Role::Limit && !line.is_slot())
        {
            let settled = line.settled_amount(&self.limiter.policy.rules[line.rule], entry);
            line.quota.remaining = (line.quota.remaining + line.amount).saturating_sub(settled);
        }
    }

    /// Ends the latest request, or keeps it in flight for as long as the log says that it took.
    pub fn send_on(&mut self, entry: &Entry, record: &[u8], time: Millis) {
        if !self.decision.tabs_mut().any(|tab| tab.awaits_response || tab.holds_slots) {
            return;
        }
        let duration = self.time_in_flight(entry);
        if duration == 0 {
            return finish(&mut self.limiter, &mut self.decision, time);
        }
        if self.endings.len() == MAX_IN_FLIGHT {
            self.ended_early += 1;
            self.end_next(time);
        }
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.flights.push(Flight::default());
            self.flights.len() - 1
        });
        let flight = &mut self.flights[index];
        std::mem::swap(&mut flight.decision, &mut self.decision);
        record.clone_into(&mut flight.record);
        self.endings.push(Reverse((time + duration, index)));
    }

    /// How many live counters were dropped to stay within `max_memory`.
    pub fn take_evicted(&mut self) -> u64 {
        self.limiter.table.take_events().evicted
    }

    fn time_in_flight(&self, entry: &Entry) -> Millis {
        entry.duration + self.decision.enforced.hold().map_or(0, |(hold, _)| hold)
    }

    fn advance_to(&mut self, time: Millis) {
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

    fn tick(&mut self, time: Millis) {
        self.limiter.tick(time.into());
        (self.last_tick, self.requests_since_tick) = (time, 0);
    }

    fn end_next(&mut self, time: Millis) {
        let Some(Reverse((_, index))) = self.endings.pop() else { return };
        let Flight { decision, record } = &mut self.flights[index];
        settle(&mut self.limiter, decision, &Entry::decode(record, self.fields), time);
        finish(&mut self.limiter, decision, time);
        self.vacant.push(index);
    }
}

fn settle(
    limiter: &mut Limiter<MemoryStore>,
    decision: &mut Decision,
    entry: &Entry,
    time: Millis,
) {
    decision.tabs_mut().for_each(|tab| limiter.settle(tab, entry, time.into()));
}

fn finish(limiter: &mut Limiter<MemoryStore>, decision: &mut Decision, time: Millis) {
    decision.tabs_mut().for_each(|tab| limiter.finish(tab, time.into()));
}
