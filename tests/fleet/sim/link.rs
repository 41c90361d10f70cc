//! The network between the proxies and Redis, and the time that Redis takes.

use std::cell::LazyCell;
use std::ops::RangeInclusive;

use crate::sim::Micros;

use super::MS;
use super::agenda::{Agenda, Event};
use super::server::Server;

type Tamper = Box<dyn FnMut(&mut Vec<u8>)>;

pub struct Link {
    /// Each way.
    pub latency: RangeInclusive<Micros>,
    /// What a new connection takes before it can carry a call.
    pub handshake: Micros,
    /// The share of calls that is lost, and again of replies.
    pub loss: f64,
    pub refuses_connections: bool,
    /// How long Redis takes over each counter that a call names.
    pub time_per_counter: Micros,
    /// Calls queue up until then, and are still run.
    pub redis_busy_until: Micros,
    /// How far its clock is ahead, in milliseconds.
    pub redis_skew: i64,
    pub tamper_with_replies: Option<Tamper>,
    /// When each call was made, and by which proxy.
    pub calls: Vec<(Micros, usize)>,
    /// How many counters the script has been asked about.
    pub operations: u64,
    pub server: LazyCell<Server>,
}

impl Link {
    pub fn new() -> Self {
        Self {
            latency: 100..=MS,
            handshake: 0,
            loss: 0.0,
            refuses_connections: false,
            time_per_counter: 0,
            redis_busy_until: 0,
            redis_skew: 0,
            tamper_with_replies: None,
            calls: Vec::new(),
            operations: 0,
            server: LazyCell::new(Server::start),
        }
    }

    /// Puts Redis this round trip away, give or take a sixth.
    pub fn set_distance(&mut self, round_trip: Micros) {
        (self.handshake, self.latency) = (round_trip, round_trip * 5 / 12..=round_trip * 7 / 12);
    }

    pub(super) fn send(&mut self, agenda: &Agenda, worker: usize, token: u64, pipeline: Vec<u8>) {
        let event = match self.refuses_connections {
            true => Event::CallResponse(token, None),
            false => Event::CallArrives(token, pipeline),
        };
        self.carry(agenda, self.handshake, worker, event);
    }

    pub(super) fn serve(&mut self, agenda: &Agenda, worker: usize, token: u64, pipeline: Vec<u8>) {
        let now = agenda.now();
        if now < self.redis_busy_until {
            let event = Event::CallArrives(token, pipeline);
            return agenda.after(self.redis_busy_until - now, worker, event);
        }
        let clock = (now / MS).saturating_add_signed(self.redis_skew);
        let (mut reply, operations) = self.server.run(&pipeline, clock);
        if let Some(tamper) = &mut self.tamper_with_replies {
            tamper(&mut reply);
        }
        let work = operations * self.time_per_counter;
        self.operations += operations;
        self.redis_busy_until = now + work;
        self.carry(agenda, work, worker, Event::CallResponse(token, Some(reply)));
    }

    fn carry(&self, agenda: &Agenda, after: Micros, worker: usize, event: Event) {
        let mut rng = agenda.rng();
        if rng.f64() >= self.loss {
            agenda.after(after + rng.u64(self.latency.clone()), worker, event);
        }
    }
}
