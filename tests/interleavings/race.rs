//! Workers, and running several of them against each other.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};
use tidegate::limiter::{Decision, Limiter, Standing};
use tidegate::policy::{Plan, Policy};
use tidegate::request::MemoryRequest;
use tidegate::time::Millis;

use crate::host::{Host, Switching};

/// The start of a UTC day.
pub const START: Millis = 1_735_689_600_000;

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
    pub now: Millis,
}

impl Proxy {
    pub fn new(policy: &Value) -> Self {
        Self { host: Host::default(), policy: policy.to_string(), now: START }
    }

    pub fn copy(&self) -> Self {
        Self { host: self.host.copy(), ..self.clone() }
    }

    fn numbered_worker(&self, number: u64) -> Worker {
        let policy = Rc::new(Policy::from_json(self.policy.as_bytes(), None).unwrap());
        let random = [number, !number].map(|seed| fastrand::Rng::with_seed(seed).u64(..));
        Worker { limiter: Limiter::new(policy, self.host.clone(), random), now: self.now }
    }

    /// A worker for before or after a race.
    pub fn worker(&self) -> Worker {
        self.numbered_worker(1_000)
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
                    let mut worker = proxy.numbered_worker(number);
                    let result = work(number, &mut worker);
                    worker.report_size();
                    result
                })
            })
            .collect();
        let results = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        assert_eq!(self.worker().report_size(), self.host.page_bytes(), "the size record");
        results
    }
}

pub struct Worker {
    limiter: Limiter<Host>,
    pub now: Millis,
}

pub fn is_admitted(decision: &Decision) -> bool {
    decision.enforced.standing == Standing::Admitted
}

impl Worker {
    /// `target` is a path and a query, from which the tests' policies take their keys.
    pub fn decide(&mut self, target: &str) -> Decision {
        let (mut plan, mut decision) = (Plan::default(), Decision::default());
        self.limiter.policy.plan(&MemoryRequest::new("GET", "shop.example", target), &mut plan);
        self.limiter.decide(&plan, self.now.into(), &mut decision);
        decision
    }

    pub fn respond(&mut self, mut decision: Decision, status: u16) {
        self.limiter.settle(&mut decision.enforced, &Some(status), self.now.into());
        self.limiter.finish(&mut decision.enforced, self.now.into());
    }

    /// Counts the admitted among `times` requests, none of which ends.
    pub fn send(&mut self, target: &str, times: u64) -> u64 {
        (0..times).map(|_| u64::from(is_admitted(&self.decide(target)))).sum()
    }

    /// Returns how many live entries this worker has evicted.
    pub fn tick(&mut self) -> u64 {
        self.limiter.tick(self.now.into());
        self.limiter.table.take_events().evicted
    }

    pub fn report_size(&mut self) -> u64 {
        self.limiter.table.report_size()
    }
}
