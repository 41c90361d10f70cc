//! Workers, and running several of them against each other.

use std::sync::Arc;

use serde_json::Value;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};
use tidegate::digest::Digest;
use tidegate::engine::RequestId;
use tidegate::host::Metric;
use tidegate::limiter::Transaction;
use tidegate::offline::OfflineWorker;
use tidegate::policy::Policy;
use tidegate::request::MemoryRequest;
use tidegate::store::{Owners, Table};
use tidegate::time::Timestamp;

use crate::host::{Host, Switching};

/// The start of a UTC day.
pub const START: u64 = 1_735_689_600_000;

/// Checks this many schedules of each kind: uniformly random ones, and ones with a few long stalls.
pub fn explore(schedules: usize, check: impl Fn() + Send + Sync + 'static) {
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.failure_persistence = FailurePersistence::Print;
    let check = Arc::new(check);
    let again = check.clone();
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config.clone()).run(move || check());
    Runner::new(PctScheduler::new_from_seed(1, 3, schedules), config).run(move || again());
}

/// A policy and the shared data that its workers use.
#[derive(Clone)]
pub struct Proxy {
    pub host: Host,
    pub policy: String,
    pub now: u64,
}

impl Proxy {
    pub fn new(policy: &Value) -> Self {
        Self { host: Host::default(), policy: policy.to_string(), now: START }
    }

    pub fn copy(&self) -> Self {
        Self { host: self.host.copy(), ..self.clone() }
    }

    fn numbered_worker(&self, number: u64) -> Worker {
        let policy = Arc::new(Policy::from_json(self.policy.as_bytes(), None).unwrap());
        let random = [number, !number, number].map(|seed| fastrand::Rng::with_seed(seed).u64(..));
        Worker { worker: OfflineWorker::new(policy, self.host.clone(), random), now: self.now }
    }

    /// A worker for before or after a race.
    pub fn worker(&self) -> Worker {
        self.numbered_worker(1_000)
    }

    fn recorded_size(&self) -> u64 {
        let name = Digest::of(b"default");
        Table::new(self.host.clone(), name, Owners::default(), 0, [0; 2]).report_size()
    }

    /// Runs `work` on each of several new workers at once, and returns what each got. The size
    /// that they have reported in the end must be that of the pages.
    pub fn race(
        &self,
        workers: u64,
        switching: Switching,
        work: impl Fn(u64, &mut Worker) -> u64 + Clone + Send + 'static,
    ) -> Vec<u64> {
        let threads: Vec<_> = (0..workers)
            .map(|number| {
                let (mut proxy, work) = (self.clone(), work.clone());
                proxy.host.switching = switching.clone();
                shuttle::thread::spawn(move || {
                    // A worker reports its growth when it is dropped.
                    work(number, &mut proxy.numbered_worker(number))
                })
            })
            .collect();
        let results = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        assert_eq!(self.recorded_size(), self.host.page_bytes(), "the size record");
        results
    }
}

pub struct Worker {
    worker: OfflineWorker<Host>,
    pub now: u64,
}

/// A request that has been decided and has not ended.
pub struct Decision {
    id: RequestId,
    pub enforced: Transaction,
}

pub fn is_admitted(decision: &Decision) -> bool {
    decision.enforced.is_allowed()
}

impl Worker {
    /// `target` is a path and a query, from which the tests' policies take their keys.
    pub fn decide(&mut self, target: &str) -> Decision {
        let request = MemoryRequest::new("GET", "shop.example", target);
        let id = self.worker.request(&request, Timestamp(self.now)).expect("a rule applies");
        Decision { id, enforced: self.worker.engine.decision(id).enforced.clone() }
    }

    pub fn respond(&mut self, decision: Decision, status: u16) {
        self.worker.respond(decision.id, &Some(status), Timestamp(self.now));
        self.worker.end(decision.id, Timestamp(self.now));
    }

    /// Counts the admitted among `times` requests, none of which ends.
    pub fn send(&mut self, target: &str, times: u64) -> u64 {
        (0..times).map(|_| u64::from(is_admitted(&self.decide(target)))).sum()
    }

    /// Returns how many live entries this worker has evicted.
    pub fn tick(&mut self) -> u64 {
        self.worker.tick(Timestamp(self.now));
        self.worker.take_count(Metric::Evicted)
    }
}
