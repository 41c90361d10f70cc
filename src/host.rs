//! What the engine needs from the program that runs it. The filter supplies Envoy's services, and
//! `replay` and the tests supply their own.

use crate::store::SharedData;
use crate::time::{ProxyTime, SteadyTime};

/// Shared data, clocks and metrics. A clone is another handle on the same host.
pub trait Host: SharedData + Clone {
    fn wall_clock(&self) -> ProxyTime;

    fn steady_clock(&self) -> SteadyTime;

    /// Adds 1 to a metric of the rule with this index.
    fn count_rule(&self, rule: usize, metric: RuleMetric);

    fn count(&self, metric: Metric, by: u64);

    /// Called about once a second, for a host that buffers its counts.
    fn flush_counts(&self) {}

    fn set_gauge(&self, gauge: Gauge, value: u64);
}

/// Message queues that all of a proxy's workers can use.
pub trait Queues {
    /// Opens a queue. From now on, each message on it wakes this worker.
    fn register_queue(&self, name: &str) -> QueueId;

    fn enqueue(&self, queue: QueueId, message: &[u8]);

    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>>;
}

pub type QueueId = u32;

/// Declares the metrics of one kind with their names.
macro_rules! metrics {
    ($kind:ident { $($variant:ident $name:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $kind { $($variant),* }

        impl $kind {
            /// In the order of the variants.
            pub const NAMES: &[&str] = &[$($name),*];
        }
    };
}

metrics!(RuleMetric {
    Allowed "allowed",
    Rejected "rejected",
    WouldReject "would_reject",
    Delayed "delayed",
    Banned "banned",
});

metrics!(Metric {
    Evicted "evicted",
    CasRetries "cas_retries",
    DamagedPages "damaged_pages",
    UntrustedAddress "untrusted_address",
    RedisCalls "redis_calls",
    RedisErrors "redis_errors",
    RedisWaits "redis_waits",
    RedisWaitMicroseconds "redis_wait_microseconds",
    RedisLocalDecisions "redis_local_decisions",
    RedisOverloaded "redis_overloaded",
    RedisUncharged "redis_uncharged",
});

metrics!(Gauge {
    MemoryBytes "memory_bytes",
    MemoryLimitBytes "memory_limit_bytes",
    RedisFallback "redis_fallback",
});
