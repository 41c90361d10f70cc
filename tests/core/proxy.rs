//! A proxy with a clock that the test sets. Its workers take requests in turn.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};
use tidegate::engine::RequestId;
use tidegate::host::{Gauge, Metric};
use tidegate::limiter::{Decision, Upstream};
use tidegate::offline::OfflineWorker;
use tidegate::policy::{Plan, Policy};
use tidegate::request::MemoryRequest;
use tidegate::response::Headers;
use tidegate::store::TableEvents;
use tidegate::time::Timestamp;

use crate::store::Store;

/// The tests do their sums on plain numbers, for both instants and durations.
pub type Millis = u64;

pub const SECOND: Millis = 1_000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

/// 2025-01-01T00:00:00Z, where every proxy's clock starts.
pub const START: Millis = 1_735_689_600 * SECOND;

/// The algorithms that take just a limit and a window.
pub const WINDOWED: [&str; 4] = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];

pub fn limit(algorithm: &str, limit: u64, window: &str) -> Value {
    match algorithm {
        "concurrency" => json!({"algorithm": algorithm, "limit": limit}),
        _ => json!({"algorithm": algorithm, "limit": limit, "window": window}),
    }
}

/// A rule that tells clients apart by the header that [`from`] sets.
pub fn rule(name: &str, limits: Value) -> Value {
    json!({"name": name, "key": "header:x-user", "limits": limits})
}

/// The fields of both objects.
pub fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// A rule for the path `/NAME`.
pub fn on_path(name: &str, limits: Value, more: Value) -> Value {
    with(with(rule(name, limits), more), json!({"match": {"path": format!("/{name}")}}))
}

/// A policy whose one rule, `api`, has these limits and further fields.
pub fn policy(limits: Value, more: Value) -> Value {
    json!({"rules": [with(rule("api", limits), more)]})
}

pub fn from(user: impl ToString) -> MemoryRequest {
    to("/", user)
}

pub fn to(path: &str, user: impl ToString) -> MemoryRequest {
    let mut request = MemoryRequest::new("GET", "shop.example", path);
    request.add_header("x-user", user.to_string());
    request
}

pub fn costing(cost: u64, user: &str) -> MemoryRequest {
    let mut request = from(user);
    request.add_header("x-cost", cost.to_string());
    request
}

pub struct Proxy {
    pub now: Millis,
    pub store: Store,
    policy: Arc<Policy>,
    workers: Vec<OfflineWorker<Store>>,
    turn: usize,
    rng: Rng,
}

/// A request that has been decided and has not ended.
pub struct Exchange {
    pub decision: Decision,
    pub worker: usize,
    /// `None` if no rule applies.
    id: Option<RequestId>,
}

impl Exchange {
    pub fn admitted(&self) -> bool {
        self.id.is_none() || self.decision.enforced.is_allowed()
    }
}

/// What the upstream answers: a status, and perhaps an `x-cost` header.
pub struct Answer<'a>(pub u16, pub Option<&'a str>);

pub const OK: Answer = Answer(200, None);

impl Upstream for Answer<'_> {
    fn status(&self) -> Option<u16> {
        Some(self.0)
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        self.1.filter(|_| name == "x-cost").map(Vec::from)
    }
}

fn compile(policy: &Value) -> Arc<Policy> {
    let compiled = Policy::from_json(policy.to_string().as_bytes(), None);
    Arc::new(compiled.unwrap_or_else(|problems| panic!("{policy} is refused: {problems:?}")))
}

impl Proxy {
    pub fn new(policy: Value) -> Self {
        Self::on(Store::default(), policy, 2, 0)
    }

    pub fn on(store: Store, policy: Value, workers: usize, seed: u64) -> Self {
        let policy = compile(&policy);
        let mut proxy = Self {
            now: START,
            store,
            policy,
            workers: Vec::new(),
            turn: 0,
            rng: Rng::with_seed(seed),
        };
        proxy.workers = (0..workers).map(|_| proxy.new_worker()).collect();
        proxy
    }

    fn new_worker(&mut self) -> OfflineWorker<Store> {
        OfflineWorker::new(
            self.policy.clone(),
            self.store.clone(),
            [self.rng.u64(..), self.rng.u64(..), 0],
        )
    }

    /// Replaces a worker with one that knows nothing of its requests.
    pub fn kill(&mut self, worker: usize) {
        let new = self.new_worker();
        std::mem::forget(std::mem::replace(&mut self.workers[worker], new));
    }

    pub fn reload(&mut self, policy: Value) {
        self.tick();
        let next = Self::on(self.store.clone(), policy, self.workers.len(), self.rng.u64(..));
        *self = Self { now: self.now, ..next };
    }

    /// Sets the clock to this long after [`START`].
    pub fn at(&mut self, offset: Millis) -> &mut Self {
        self.now = START + offset;
        self
    }

    pub fn tick(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.tick(Timestamp(self.now)));
    }

    /// Lets time pass, with the housekeeping of each second.
    pub fn idle(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += SECOND;
            self.tick();
        }
    }

    /// What the workers' metrics say after their next housekeeping.
    pub fn take_events(&mut self) -> TableEvents {
        self.tick();
        let sum = |metric| self.workers.iter().map(|worker| worker.take_count(metric)).sum();
        TableEvents {
            evicted: sum(Metric::Evicted),
            cas_retries: sum(Metric::CasRetries),
            damaged_pages: sum(Metric::DamagedPages),
            size: self.workers.last().map(|worker| worker.gauge(Gauge::MemoryBytes)),
        }
    }

    pub fn plan(&self, request: &MemoryRequest) -> Plan {
        let mut plan = Plan::default();
        self.policy.plan(request, &mut plan);
        plan
    }

    pub fn open(&mut self, request: &MemoryRequest) -> Exchange {
        self.turn = (self.turn + 1) % self.workers.len();
        let worker = &mut self.workers[self.turn];
        let id = worker.request(request, Timestamp(self.now));
        let decision = id.map(|id| worker.engine.decision(id).clone()).unwrap_or_default();
        Exchange { decision, worker: self.turn, id }
    }

    /// Ends a request with no response.
    pub fn abort(&mut self, exchange: Exchange) {
        if let Some(id) = exchange.id {
            self.workers[exchange.worker].end(id, Timestamp(self.now));
        }
    }

    /// Ends a request with the upstream's answer, or with its rejection.
    pub fn close(&mut self, exchange: Exchange, answer: Answer) -> Reply {
        let (worker, mut reply) =
            (&mut self.workers[exchange.worker], Reply { status: answer.0, ..Reply::default() });
        let Some(id) = exchange.id else { return reply };
        if worker.respond(id, &answer, Timestamp(self.now)) {
            worker.engine.write_quota_headers(id, &mut reply);
            reply.held = exchange.decision.enforced.delay().map_or(0, |(delay, _)| delay.0);
        } else {
            let rejection = worker.engine.write_rejection(id, &from(""), &mut reply);
            (reply.status, reply.grpc_status) = (rejection.status, rejection.grpc_status);
            reply.body = String::from_utf8(rejection.body.clone()).unwrap();
            reply.details = String::from_utf8(rejection.details.clone()).unwrap();
        }
        self.abort(exchange);
        reply
    }

    pub fn exchange(&mut self, request: &MemoryRequest, answer: Answer) -> Reply {
        let exchange = self.open(request);
        self.close(exchange, answer)
    }

    pub fn send(&mut self, request: &MemoryRequest) -> Reply {
        self.exchange(request, OK)
    }

    /// Sends a request `times` times at once, and counts those admitted. None of them ends.
    pub fn burst(&mut self, request: &MemoryRequest, times: u64) -> u64 {
        (0..times).map(|_| u64::from(self.open(request).admitted())).sum()
    }

    /// Sends one request from each of these clients, and counts those admitted.
    pub fn crowd(&mut self, path: &str, users: std::ops::Range<u64>) -> u64 {
        users.map(|user| self.burst(&to(path, user), 1)).sum()
    }

    /// Checks that a rejected request fails a second before its `Retry-After`, and passes then.
    #[track_caller]
    pub fn assert_retry_after_is_least(&mut self, request: &MemoryRequest) {
        let (rejected_at, reply) = (self.now, self.send(request));
        let seconds = reply.number("retry-after");
        self.now = rejected_at + (seconds - 1) * SECOND;
        assert_eq!(self.send(request).status, 429, "a second early, after {reply:?}");
        self.now += SECOND;
        assert_eq!(self.send(request).status, 200, "on time, after {reply:?}");
    }
}

/// What the client sees.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub grpc_status: i32,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub details: String,
    pub held: Millis,
}

impl Headers for Reply {
    fn set(&mut self, name: &str, value: &[u8]) {
        let earlier =
            self.headers.insert(name.to_owned(), String::from_utf8(value.to_vec()).unwrap());
        assert_eq!(earlier, None, "Envoy would send {name} twice");
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let Some(value) = self.header(name) else { panic!("no {name} in {self:?}") };
        value.parse().unwrap()
    }

    #[track_caller]
    pub fn retry_after(&self) -> u64 {
        self.number("retry-after")
    }

    #[track_caller]
    pub fn remaining(&self) -> u64 {
        self.number("x-ratelimit-remaining")
    }

    /// The limit, what remains, and the reset in seconds after [`START`].
    #[track_caller]
    pub fn quota(&self) -> (u64, u64, u64) {
        let reset = self.number("x-ratelimit-reset") - START / SECOND;
        (self.number("x-ratelimit-limit"), self.remaining(), reset)
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}
