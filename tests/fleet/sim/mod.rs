//! A fleet of proxies, and the traffic that is sent to it.
//!
//! Each callback of a worker takes no time and is not interleaved with another's, so races inside
//! one are left to the tests in real Envoy.

mod agenda;
mod exchange;
mod host;
mod link;
pub mod logs;
mod server;
mod worker;

use std::rc::Rc;
use std::sync::Arc;

use agenda::{Agenda, Event};
pub use exchange::{Exchange, Outcome, Request, from};
use host::{Proxy, WorkerHost};
use link::Link;
use serde_json::{Value, json};
pub use server::StoredKey;
use tidegate::host::Metric;
use tidegate::policy::Policy;
use worker::Worker;

/// The tests do their sums on plain numbers, for both instants and durations.
pub type Micros = u64;
pub type Millis = u64;

pub const MS: Micros = 1_000;
pub const SECOND: Micros = 1_000 * MS;

/// Noon UTC on 31 January 2028.
pub const START: Micros = 1_832_932_800 * SECOND;

/// The default timeout, a timer's rounding and lateness, and a few turns of the event loop.
pub const LONGEST_WAIT: Micros = 106 * MS;

/// A policy of one rule or several, keyed by `x-key` unless they say otherwise. `redis` holds what
/// differs from the defaults, or is null for a policy without Redis.
pub fn policy(mut redis: Value, rules: Value) -> Value {
    let mut rules = if let Value::Array(rules) = rules { rules } else { vec![rules] };
    for (index, rule) in rules.iter_mut().enumerate() {
        let rule = rule.as_object_mut().unwrap();
        rule.entry("name").or_insert(format!("rule{index}").into());
        rule.entry("key").or_insert("header:x-key".into());
    }
    let mut policy = json!({"name": "sim", "rules": rules});
    if !redis.is_null() {
        redis["cluster"] = "redis".into();
        policy["redis"] = redis;
    }
    policy
}

/// `SEED=N` runs every test on other seeds.
pub fn first_seed() -> u64 {
    std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * 1_000)
}

pub struct Sim {
    pub agenda: Rc<Agenda>,
    pub link: Link,
    pub proxies: Vec<Rc<Proxy>>,
    pub exchanges: Vec<Exchange>,
    /// Every worker that there has been.
    workers: Vec<Option<Worker>>,
    /// For each proxy, the workers that take new requests.
    serving: Vec<Vec<usize>>,
    workers_each: usize,
}

impl Sim {
    pub fn new(seed: u64, policy: &Value, proxies: usize, workers_each: usize) -> Self {
        logs::start();
        let agenda = Rc::new(Agenda::new(first_seed() + seed));
        let new_proxy = |_| Rc::new(Proxy::new(agenda.rng().u64(SECOND..1_000_000 * SECOND)));
        let mut sim = Self {
            proxies: (0..proxies).map(new_proxy).collect(),
            link: Link::new(),
            exchanges: Vec::new(),
            workers: Vec::new(),
            serving: vec![Vec::new(); proxies],
            agenda,
            workers_each,
        };
        sim.push_policy(policy);
        sim
    }

    /// Timers are on time, and wakes and calls take none.
    pub fn without_delays(mut self) -> Self {
        self.agenda.timer_lateness.set(0);
        self.agenda.wake_lateness.set(0);
        self.link.latency = 0..=0;
        self
    }

    pub fn now(&self) -> Micros {
        self.agenda.now()
    }

    /// Loads a policy in every proxy. The workers of the one before finish their streams.
    pub fn push_policy(&mut self, policy: &Value) {
        let compiled = Policy::from_json(policy.to_string().as_bytes(), None);
        let policy = Arc::new(compiled.unwrap_or_else(|problems| panic!("{policy}: {problems:?}")));
        for proxy in 0..self.proxies.len() {
            for old in std::mem::take(&mut self.serving[proxy]) {
                self.workers[old].as_mut().unwrap().is_draining = true;
                self.workers[old].take_if(|worker| worker.has_drained());
            }
            for _ in 0..self.workers_each {
                let (agenda, worker) = (self.agenda.clone(), self.workers.len());
                let host = WorkerHost { agenda, proxy: self.proxies[proxy].clone(), worker };
                self.workers.push(Some(Worker::new(proxy, policy.clone(), host)));
                self.serving[proxy].push(worker);
            }
        }
    }

    pub fn workers_of(&self, proxy: usize) -> Vec<usize> {
        self.serving[proxy].clone()
    }

    /// Ends a worker and its streams, with no chance to clean up.
    pub fn kill_worker(&mut self, id: usize) {
        let worker = self.workers[id].take().unwrap();
        self.serving[worker.proxy].retain(|&serving| serving != id);
        let now = self.now();
        worker.open_streams().for_each(|stream| self.exchanges[stream].ended = Some(now));
        std::mem::forget(worker);
    }

    /// The client of a request on that worker goes away.
    pub fn abort(&mut self, worker: usize, stream: usize) {
        self.agenda.after(0, worker, Event::ClientLeaves(stream));
    }

    pub fn kill_proxy(&mut self, proxy: usize) {
        self.workers_of(proxy).into_iter().for_each(|worker| self.kill_worker(worker));
    }

    pub fn freeze_worker(&mut self, id: usize, span: Micros) {
        self.workers[id].as_mut().unwrap().frozen_until = self.agenda.now() + span;
    }

    /// Sets each proxy's wall clock up to an hour from the true time, either way.
    pub fn skew_clocks(&self) {
        for proxy in &self.proxies {
            proxy.skew.set(self.agenda.rng().i64(-3_600_000..=3_600_000));
        }
    }

    /// Each way of sending returns the index of the exchange.
    pub fn send_to_worker(&mut self, id: usize, request: Request) -> usize {
        let (stream, now) = (self.exchanges.len(), self.now());
        let worker = self.workers[id].as_mut().unwrap();
        self.exchanges.push(Exchange {
            request,
            outcome: Outcome::Undecided,
            retry_after: None,
            remaining: None,
            arrived: now,
            decided: now,
            ended: None,
        });
        worker.on_request(stream, &mut self.exchanges);
        stream
    }

    pub fn send_to(&mut self, proxy: usize, request: Request) -> usize {
        let worker = *self.agenda.rng().choice(&self.serving[proxy]).unwrap();
        self.send_to_worker(worker, request)
    }

    /// To any proxy that is alive.
    pub fn send(&mut self, request: Request) -> usize {
        let mut proxies = std::iter::repeat_with(|| self.agenda.rng().usize(..self.proxies.len()));
        let proxy = proxies.find(|&proxy| !self.serving[proxy].is_empty()).unwrap();
        self.send_to(proxy, request)
    }

    /// Sends a request and waits for its outcome.
    pub fn ask(&mut self, proxy: usize, request: Request) -> Exchange {
        let stream = self.send_to(proxy, request);
        let deadline = self.now() + 60 * SECOND;
        while self.exchanges[stream].outcome == Outcome::Undecided {
            assert!(self.step(deadline), "stuck: {:?}", self.exchanges[stream]);
        }
        self.run(0);
        self.exchanges[stream].clone()
    }

    /// Calls `send` at an even pace, with the index that the next exchange will have.
    pub fn pace(
        &mut self,
        per_second: u64,
        span: Micros,
        mut send: impl FnMut(&mut Self, usize) -> usize,
    ) {
        let start = self.now();
        for sent in 1..=per_second * span / SECOND {
            send(self, self.exchanges.len());
            self.run_until(start + sent * SECOND / per_second);
        }
    }

    /// The same request again and again, spread over the fleet.
    pub fn repeat(&mut self, request: &Request, per_second: u64, span: Micros) {
        self.pace(per_second, span, |sim, _| sim.send(request.clone()));
    }

    pub fn run(&mut self, span: Micros) {
        self.run_until(self.now() + span);
    }

    pub fn run_until(&mut self, end: Micros) {
        while self.step(end) {}
        self.agenda.move_to(end);
    }

    /// Like `run_until`, but leaps over the time in which the fleet is at rest.
    pub fn idle_until(&mut self, end: Micros) {
        while self.workers.iter().flatten().any(Worker::has_streams) && self.step(end) {}
        self.run_until(end.min(self.now() + 2 * SECOND));
        self.agenda.move_to(end);
        self.run(0);
    }

    /// Handles the next event, if one is due by `end`.
    pub fn step(&mut self, end: Micros) -> bool {
        let Some((id, event)) = self.agenda.next_by(end) else { return false };
        let now = self.now();
        match (event, &mut self.workers[id]) {
            (Event::CallArrives(token, call), _) => self.link.serve(&self.agenda, id, token, call),
            (_, None) => {}
            (event, Some(worker)) if now < worker.frozen_until => {
                self.agenda.after(worker.frozen_until - now, id, event)
            }
            (event, Some(worker)) => {
                if let Some(call) = worker.handle(event, &mut self.exchanges) {
                    self.link.calls.push((now, worker.proxy));
                    self.link.send(&self.agenda, id, call.id, call.pipeline);
                }
                self.workers[id].take_if(|worker| worker.has_drained());
            }
        }
        true
    }

    /// Runs until every stream has ended.
    pub fn finish(&mut self) {
        let deadline = self.now() + 120 * SECOND;
        for stream in 0..self.exchanges.len() {
            while self.exchanges[stream].ended.is_none() {
                assert!(self.step(deadline), "stuck: {:?}", self.exchanges[stream]);
            }
        }
    }

    pub fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Exchange> {
        self.exchanges.iter().filter(move |exchange| exchange.outcome == outcome)
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.with(outcome).count() as u64
    }

    pub fn longest_wait(&self) -> Micros {
        self.exchanges.iter().map(Exchange::wait).max().unwrap()
    }

    /// A metric, summed over the proxies.
    pub fn total(&self, counter: Metric) -> u64 {
        self.proxies.iter().map(|proxy| proxy.counter(counter)).sum()
    }

    pub fn stored_keys(&self) -> Vec<StoredKey> {
        self.link.server.keys(self.now() / MS)
    }

    /// The sum of the counts that Redis has stored.
    pub fn stored_count(&self) -> u64 {
        let count = |key: &StoredKey| {
            let mut value = key.value.as_slice();
            let [_at, used] = [(); 2].map(|()| rmp::decode::read_int::<u64, _>(&mut value));
            used.unwrap()
        };
        self.stored_keys().iter().map(count).sum()
    }
}
