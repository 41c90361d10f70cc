//! Envoy as the engine's host.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use proxy_wasm::hostcalls;
use proxy_wasm::types::MetricType;

use super::abi;
use crate::host::{Gauge, Host, Metric, QueueId, Queues, RuleMetric};
use crate::policy::Policy;
use crate::store::{Key, SharedData, Version};
use crate::time::{ProxyTime, SteadyTime, Timestamp};

thread_local! {
    /// The host leaks every definition, so a new policy reuses those of the old.
    static DEFINED: RefCell<HashMap<String, u32>> = RefCell::default();
}

/// Past this many increments between flushes, a worker is busy, and buffers the rest to save host calls.
const PROMPT_INCREMENTS: u32 = 500;

#[derive(Clone)]
pub struct Envoy(Rc<Metrics>);

struct Metrics {
    /// The policy's counters, then each rule's in turn: an id, and what has yet to be added to it.
    counters: Vec<(u32, Cell<u64>)>,
    gauges: Vec<u32>,
    prompt_increments_left: Cell<u32>,
}

impl Envoy {
    pub fn new(policy: &Policy) -> Self {
        let prefix = format!("tidegate.policy.{}", metric_label(&policy.name));
        let mut counters = define(MetricType::Counter, &prefix, Metric::NAMES);
        for rule in &policy.rules {
            let prefix = format!("{prefix}.rule.{}", metric_label(&rule.name));
            counters.extend(define(MetricType::Counter, &prefix, RuleMetric::NAMES));
        }
        Self(Rc::new(Metrics {
            counters: counters.into_iter().map(|id| (id, Cell::new(0))).collect(),
            gauges: define(MetricType::Gauge, &prefix, Gauge::NAMES),
            prompt_increments_left: Cell::new(PROMPT_INCREMENTS),
        }))
    }

    fn increment(&self, counter: usize, by: u64) {
        let (id, buffered) = &self.0.counters[counter];
        match self.0.prompt_increments_left.get().checked_sub(1) {
            None => buffered.set(buffered.get() + by),
            Some(left) => {
                self.0.prompt_increments_left.set(left);
                increment_now(*id, by);
            }
        }
    }
}

impl Metrics {
    fn flush(&self) {
        if self.prompt_increments_left.replace(PROMPT_INCREMENTS) == 0 {
            self.counters.iter().for_each(|(id, buffered)| increment_now(*id, buffered.take()));
        }
    }
}

impl Drop for Metrics {
    fn drop(&mut self) {
        self.flush();
    }
}

#[inline(never)]
fn increment_now(id: u32, by: u64) {
    if by > 0 {
        _ = hostcalls::increment_metric(id, by as i64);
    }
}

fn define(kind: MetricType, prefix: &str, names: &[&str]) -> Vec<u32> {
    DEFINED.with_borrow_mut(|defined| {
        let id = |name| {
            let entry = defined.entry(format!("{prefix}.{name}"));
            *entry
                .or_insert_with_key(|name| hostcalls::define_metric(kind, name).unwrap_or(u32::MAX))
        };
        names.iter().map(id).collect()
    })
}

/// A name as one segment of a stat's name, spelled so that Istio's own tag rules leave it alone.
fn metric_label(name: &str) -> String {
    let mut label =
        name.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
    if label.starts_with("shadow_allowed") || label.starts_with("shadow_denied") {
        label.insert(0, '_');
    }
    if label.ends_with("cache") || label.ends_with("component") {
        label.push('_');
    }
    label
}

impl SharedData for Envoy {
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        abi::shared_data(&key.0)
            .map_or((Vec::new(), Version::ABSENT), |(bytes, cas)| (bytes, Version(cas)))
    }

    fn swap(&self, key: &Key, value: &[u8], version: Version) -> bool {
        abi::set_shared_data(&key.0, value, version.0)
    }
}

impl Host for Envoy {
    fn wall_clock(&self) -> ProxyTime {
        ProxyTime(Timestamp(abi::wall_nanos() / 1_000_000))
    }

    fn steady_clock(&self) -> SteadyTime {
        SteadyTime(abi::steady_nanos() / 1_000)
    }

    fn count_rule(&self, rule: usize, metric: RuleMetric) {
        self.increment(Metric::NAMES.len() + rule * RuleMetric::NAMES.len() + metric as usize, 1);
    }

    fn count(&self, metric: Metric, by: u64) {
        self.increment(metric as usize, by);
    }

    fn flush_counts(&self) {
        self.0.flush();
    }

    fn set_gauge(&self, gauge: Gauge, value: u64) {
        _ = hostcalls::record_metric(self.0.gauges[gauge as usize], value);
    }
}

impl Queues for Envoy {
    fn register_queue(&self, name: &str) -> QueueId {
        hostcalls::register_shared_queue(name).unwrap_or_default()
    }

    fn enqueue(&self, queue: QueueId, message: &[u8]) {
        _ = hostcalls::enqueue_shared_queue(queue, Some(message));
    }

    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>> {
        abi::dequeue(queue)
    }
}
