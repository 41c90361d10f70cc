//! What Envoy gives a worker: clocks, shared data, queues and metrics.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use tidegate::host::{Gauge, Host, Metric, QueueId, Queues, RuleMetric};
use tidegate::store::{Key, MemoryStore, SharedData, Version};
use tidegate::time::{ProxyTime, SteadyTime, Timestamp};

use super::agenda::{Agenda, Event};
use super::{MS, Micros, START};

/// One write in this many fails, as if another worker had got in first.
const WRITES_PER_CONFLICT: u32 = 32;

struct Queue {
    name: String,
    messages: VecDeque<Vec<u8>>,
    last_registrant: usize,
}

/// What the workers of one proxy share.
#[derive(Default)]
pub struct Proxy {
    /// How far the wall clock is ahead, in milliseconds.
    pub skew: Cell<i64>,
    pub data: MemoryStore,
    steady_at_start: Micros,
    queues: RefCell<Vec<Queue>>,
    counters: RefCell<HashMap<Metric, u64>>,
    rule_counters: RefCell<HashMap<(usize, RuleMetric), u64>>,
    in_fallback: Cell<bool>,
}

impl Proxy {
    pub fn new(steady_at_start: Micros) -> Self {
        Self { steady_at_start, ..Self::default() }
    }

    pub fn counter(&self, counter: Metric) -> u64 {
        self.counters.borrow().get(&counter).copied().unwrap_or(0)
    }

    pub fn rule_counter(&self, rule: usize, counter: RuleMetric) -> u64 {
        self.rule_counters.borrow().get(&(rule, counter)).copied().unwrap_or(0)
    }

    pub fn in_fallback(&self) -> bool {
        self.in_fallback.get()
    }

    pub fn queue_count(&self) -> usize {
        self.queues.borrow().len()
    }

    pub fn queued_bytes(&self) -> usize {
        self.queues.borrow().iter().flat_map(|queue| &queue.messages).map(Vec::len).sum()
    }
}

#[derive(Clone)]
pub struct WorkerHost {
    pub agenda: Rc<Agenda>,
    pub proxy: Rc<Proxy>,
    pub worker: usize,
}

impl SharedData for WorkerHost {
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        self.proxy.data.get(key)
    }

    fn swap(&self, key: &Key, value: &[u8], version: Version) -> bool {
        self.agenda.rng().u32(..WRITES_PER_CONFLICT) > 0
            && self.proxy.data.swap(key, value, version)
    }
}

impl Host for WorkerHost {
    fn wall_clock(&self) -> ProxyTime {
        ProxyTime(Timestamp((self.agenda.now() / MS).saturating_add_signed(self.proxy.skew.get())))
    }

    fn steady_clock(&self) -> SteadyTime {
        SteadyTime(self.agenda.now() - START + self.proxy.steady_at_start)
    }

    fn count_rule(&self, rule: usize, counter: RuleMetric) {
        *self.proxy.rule_counters.borrow_mut().entry((rule, counter)).or_default() += 1;
    }

    fn count(&self, counter: Metric, by: u64) {
        *self.proxy.counters.borrow_mut().entry(counter).or_default() += by;
    }

    fn set_gauge(&self, gauge: Gauge, value: u64) {
        if gauge == Gauge::RedisFallback {
            self.proxy.in_fallback.set(value == 1);
        }
    }
}

impl Queues for WorkerHost {
    fn register_queue(&self, name: &str) -> QueueId {
        let mut queues = self.proxy.queues.borrow_mut();
        let index = queues.iter().position(|queue| queue.name == name).unwrap_or_else(|| {
            queues.push(Queue { name: name.into(), messages: VecDeque::new(), last_registrant: 0 });
            queues.len() - 1
        });
        queues[index].last_registrant = self.worker;
        index as QueueId
    }

    fn enqueue(&self, queue: QueueId, message: &[u8]) {
        let queue = &mut self.proxy.queues.borrow_mut()[queue as usize];
        queue.messages.push_back(message.to_vec());
        let delay = self.agenda.rng().u64(..=self.agenda.wake_lateness.get());
        self.agenda.after(delay, queue.last_registrant, Event::QueueReady);
    }

    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>> {
        self.proxy.queues.borrow_mut()[queue as usize].messages.pop_front()
    }
}
