//! Runs the engine with no proxy around it, for `tidegate replay` and for tests.
//!
//! The caller sets the wall clock. There is no Redis, and a request that would be delayed goes on
//! at once, so every request is decided at the time of its arrival.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use crate::engine::{Action, Engine, RequestId, Step};
use crate::host::{Gauge, Host, Metric, RuleMetric};
use crate::limiter::Upstream;
use crate::policy::{MAX_DELAY, Policy};
use crate::request::Request;
use crate::store::{Key, SharedData, Version};
use crate::time::{ProxyTime, SteadyTime, Timestamp};

/// One worker. Several can share their data, as the workers of a proxy do.
pub struct OfflineWorker<S: SharedData + Clone> {
    /// For reading decisions and writing responses. Events go through the methods of this type.
    pub engine: Engine<OfflineHost<S>>,
    state: Rc<State>,
}

#[derive(Clone)]
pub struct OfflineHost<S> {
    shared: S,
    state: Rc<State>,
}

#[derive(Default)]
struct State {
    wall: Cell<Timestamp>,
    steady: Cell<SteadyTime>,
    counts: [Cell<u64>; Metric::NAMES.len()],
    gauges: [Cell<u64>; Gauge::NAMES.len()],
}

impl<S: SharedData + Clone> OfflineWorker<S> {
    pub fn new(policy: Arc<Policy>, shared: S, random: [u64; 3]) -> Self {
        let state = Rc::<State>::default();
        let host = OfflineHost { shared, state: state.clone() };
        Self { engine: Engine::new(policy, host, None, random), state }
    }

    /// Decides a request. Returns `None` if no rule applies; otherwise [`Self::end`] must follow.
    pub fn request(&mut self, request: &impl Request, now: Timestamp) -> Option<RequestId> {
        self.state.wall.set(now);
        let (id, step) = self.engine.handle_request(0, request, None)?;
        let mut is_paused = step == Step::Pause;
        while is_paused {
            self.skip_waits();
            self.engine.handle_wake();
            is_paused = !self.drain_actions();
        }
        Some(id)
    }

    /// Returns whether the request was allowed.
    pub fn respond(&mut self, id: RequestId, upstream: &impl Upstream, now: Timestamp) -> bool {
        self.state.wall.set(now);
        self.engine.handle_response(id, upstream)
    }

    pub fn end(&mut self, id: RequestId, now: Timestamp) {
        self.state.wall.set(now);
        self.engine.handle_end(id);
    }

    /// Does the housekeeping that a proxy does each second, and brings the metrics up to date.
    pub fn tick(&mut self, now: Timestamp) {
        self.state.wall.set(now);
        self.skip_waits();
        self.engine.handle_timer();
        self.drain_actions();
    }

    /// How much a metric has risen since this was last called.
    pub fn take_count(&self, metric: Metric) -> u64 {
        self.state.counts[metric as usize].take()
    }

    pub fn gauge(&self, gauge: Gauge) -> u64 {
        self.state.gauges[gauge as usize].get()
    }

    /// Moves the steady clock on by the longest delay that a policy can have.
    fn skip_waits(&self) {
        self.state.steady.update(|steady| steady + MAX_DELAY.into());
    }

    /// Returns whether a paused request was unpaused.
    fn drain_actions(&mut self) -> bool {
        let actions = std::iter::from_fn(|| self.engine.poll_action());
        actions.filter(|action| matches!(action, Action::Resume(_) | Action::Reject(..))).count()
            > 0
    }
}

impl<S: SharedData> SharedData for OfflineHost<S> {
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        self.shared.get(key)
    }

    fn swap(&self, key: &Key, value: &[u8], version: Version) -> bool {
        self.shared.swap(key, value, version)
    }
}

impl<S: SharedData + Clone> Host for OfflineHost<S> {
    fn wall_clock(&self) -> ProxyTime {
        ProxyTime(self.state.wall.get())
    }

    fn steady_clock(&self) -> SteadyTime {
        self.state.steady.get()
    }

    fn count_rule(&self, _rule: usize, _metric: RuleMetric) {}

    fn count(&self, metric: Metric, by: u64) {
        self.state.counts[metric as usize].update(|count| count + by);
    }

    fn set_gauge(&self, gauge: Gauge, value: u64) {
        self.state.gauges[gauge as usize].set(value);
    }
}
