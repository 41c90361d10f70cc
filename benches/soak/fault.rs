//! What happens to Redis.

use std::thread;
use std::time::Duration;

use crate::common::support::{Envoy, Redis};
use crate::common::tidegate_stat;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Stalled,
    RestartedEmpty,
    ScriptsFlushed,
    OutOfMemory,
}

impl Fault {
    pub const ALL: [Self; 4] =
        [Self::Stalled, Self::RestartedEmpty, Self::ScriptsFlushed, Self::OutOfMemory];

    pub fn begin(self, redis: &mut Redis) {
        match self {
            Self::Stalled => redis.stall(),
            Self::RestartedEmpty => redis.stop(),
            Self::ScriptsFlushed => redis.run("SCRIPT FLUSH"),
            Self::OutOfMemory => redis.run("CONFIG SET maxmemory 1"),
        }
    }

    pub fn end(self, redis: &mut Redis) {
        match self {
            Self::Stalled => redis.resume(),
            Self::RestartedEmpty => redis.restart(),
            Self::ScriptsFlushed => {}
            Self::OutOfMemory => redis.run("CONFIG SET maxmemory 0"),
        }
    }
}

/// Whether the proxy leaves its fallback within 20 seconds.
pub fn recovers(envoy: &Envoy) -> bool {
    (0..20).any(|_| {
        thread::sleep(Duration::from_secs(1));
        tidegate_stat(envoy, "redis_fallback") == 0
    })
}
