//! Envoy as the gate's host.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use proxy_wasm::hostcalls;
use proxy_wasm::types::MetricType;

use super::abi;
use crate::host::{Counter, Gauge, Host, QueueId, RuleCounter};
use crate::policy::Policy;
use crate::store::{Key, SharedData, Version};
use crate::time::{Micros, Millis};

thread_local! {
    /// The host leaks every definition, so a new policy reuses those of the old.
    static DEFINED: RefCell<HashMap<String, u32>> = RefCell::default();
}

#[derive(Clone)]
pub struct Envoy(Rc<MetricIds>);

struct MetricIds {
    /// Each rule's counters in turn.
    rules: Vec<u32>,
    counters: Vec<u32>,
    gauges: Vec<u32>,
}

impl Envoy {
    pub fn new(policy: &Policy) -> Self {
        let prefix = format!("tidegate.policy.{}", metric_label(&policy.name));
        let rule_counters = policy.rules.iter().flat_map(|rule| {
            define(
                MetricType::Counter,
                &format!("{prefix}.rule.{}", metric_label(&rule.name)),
                RuleCounter::NAMES,
            )
        });
        Self(Rc::new(MetricIds {
            rules: rule_counters.collect(),
            counters: define(MetricType::Counter, &prefix, Counter::NAMES),
            gauges: define(MetricType::Gauge, &prefix, Gauge::NAMES),
        }))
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
    #[inline]
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        abi::shared_data(&key.0)
            .map_or((Vec::new(), Version::ABSENT), |(bytes, cas)| (bytes, Version(cas)))
    }

    #[inline]
    fn swap(&self, key: &Key, value: &[u8], version: Version) -> bool {
        abi::set_shared_data(&key.0, value, version.0)
    }
}

impl Host for Envoy {
    #[inline]
    fn wall_clock(&self) -> Millis {
        abi::wall_nanos() / 1_000_000
    }

    fn steady_clock(&self) -> Micros {
        abi::steady_nanos() / 1_000
    }

    fn register_queue(&self, name: &str) -> QueueId {
        hostcalls::register_shared_queue(name).unwrap_or_default()
    }

    fn enqueue(&self, queue: QueueId, message: &[u8]) {
        _ = hostcalls::enqueue_shared_queue(queue, Some(message));
    }

    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>> {
        abi::dequeue(queue)
    }

    #[inline]
    fn count_rule(&self, rule: usize, counter: RuleCounter) {
        _ = hostcalls::increment_metric(
            self.0.rules[rule * RuleCounter::NAMES.len() + counter as usize],
            1,
        );
    }

    fn count(&self, counter: Counter, by: u64) {
        if by > 0 {
            _ = hostcalls::increment_metric(self.0.counters[counter as usize], by as i64);
        }
    }

    fn set_gauge(&self, gauge: Gauge, value: u64) {
        _ = hostcalls::record_metric(self.0.gauges[gauge as usize], value);
    }
}
