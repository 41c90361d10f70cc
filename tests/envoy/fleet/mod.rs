//! Three Envoys of two workers each, and one real Redis.

mod access;
mod features;
mod limits;
mod load;
mod misbehaving;
mod outages;

use crate::prelude::*;

const DOWN: &str = "tidegate: Redis cannot be used: ";
const BACK: &str = "tidegate: Redis is back";

/// The timeout is long, so that a busy machine is not taken for an outage, and an outage rejects,
/// so that none goes unnoticed.
pub struct Setup {
    policy: Value,
    proxies: usize,
}

impl Setup {
    pub fn new(rules: impl IntoIterator<Item = Value>) -> Self {
        let redis = json!({"cluster": "redis", "timeout": "10s", "on_error": "reject"});
        Self { policy: policy(rules).with(json!({"redis": redis})), proxies: 3 }
    }

    /// Sets fields of the policy's `redis`.
    fn redis(mut self, fields: Value) -> Self {
        self.policy["redis"] = self.policy["redis"].take().with(fields);
        self
    }

    pub fn proxies(self, proxies: usize) -> Self {
        Self { proxies, ..self }
    }

    pub fn start(&self) -> Fleet {
        self.start_on(Redis::start())
    }

    fn start_on(&self, redis: Redis) -> Fleet {
        let backend = Backend::start();
        let config = self.config(redis_cluster(redis.port)).backend(&backend);
        Fleet {
            proxies: (0..self.proxies).map(|_| config.start()).collect(),
            config,
            redis,
            backend,
        }
    }

    /// The VM sees Envoy's `REDIS_PASSWORD`.
    fn config(&self, cluster: Value) -> Config {
        let mut filter = tidegate("tidegate", &self.policy);
        filter["typed_config"]["config"]["vm_config"]["environment_variables"] =
            json!({"host_env_keys": ["REDIS_PASSWORD"]});
        Config::default().pushable_filter(filter).cluster(cluster).workers(2)
    }
}

pub struct Fleet {
    pub proxies: Vec<Envoy>,
    /// For starting one more proxy.
    pub config: Config,
    redis: Redis,
    backend: Backend,
}

impl Target for Fleet {
    fn proxies(&self) -> &[Envoy] {
        &self.proxies
    }
}

/// Each proxy has logged one outage, for this cause, and is in fallback.
#[track_caller]
fn expect_outage(target: &impl Target, cause: &str) {
    target.expect_metric("redis_fallback", target.proxies().len() as u64);
    assert!(target.metric("redis_errors") > 0);
    for envoy in target.proxies() {
        let lines = logged(envoy, DOWN);
        assert!(
            matches!(&lines[..], [line] if line.contains(cause)),
            "expected {cause:?} once in {lines:#?}"
        );
    }
}

#[track_caller]
fn expect_recovery(target: &impl Target) {
    for envoy in target.proxies() {
        wait_until("the proxy to find Redis again", || logged(envoy, BACK).len() == 1);
    }
    wait_until("the gauge to fall", || target.metric("redis_fallback") == 0);
}
