//! What came back from a run.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

/// Enough of a response to tell that the intended limit decided it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reply {
    /// For gRPC: 200 for OK, 429 for RESOURCE_EXHAUSTED, and otherwise the gRPC status.
    pub status: u16,
    /// `X-RateLimit-Limit`.
    pub limit: Option<u64>,
}

impl Reply {
    pub const UNLIMITED: Self = Self { status: 200, limit: None };

    pub const fn allowed(limit: u64) -> Self {
        Self { status: 200, limit: Some(limit) }
    }

    pub const fn rejected(limit: u64) -> Self {
        Self { status: 429, limit: Some(limit) }
    }

    pub(super) fn parse_limit(value: &[u8]) -> Option<u64> {
        str::from_utf8(value).ok()?.split(',').next()?.parse().ok()
    }
}

#[derive(Default)]
pub struct Tally {
    pub replies: BTreeMap<Reply, u64>,
    pub elapsed: Duration,
    /// Heads and bodies over HTTP/1.1; bodies alone over HTTP/2.
    pub bytes: u64,
    latencies: Vec<Duration>,
}

impl Tally {
    pub(super) fn record(&mut self, reply: Reply, bytes: usize, latency: Duration) {
        *self.replies.entry(reply).or_default() += 1;
        self.bytes += bytes as u64;
        self.latencies.push(latency);
    }

    pub fn add(&mut self, other: Self) {
        for (reply, count) in other.replies {
            *self.replies.entry(reply).or_default() += count;
        }
        self.elapsed += other.elapsed;
        self.bytes += other.bytes;
        self.latencies.extend(other.latencies);
    }

    pub fn requests(&self) -> u64 {
        self.latencies.len() as u64
    }

    pub fn with_status(&self, status: u16) -> u64 {
        self.replies
            .iter()
            .filter(|(reply, _)| reply.status == status)
            .map(|(_, count)| count)
            .sum()
    }

    pub fn per_second(&self) -> f64 {
        self.requests() as f64 / self.elapsed.as_secs_f64()
    }

    /// The latency that this share of the requests stayed within, in milliseconds.
    pub fn latency_ms(&mut self, share: f64) -> f64 {
        let rank = ((self.latencies.len() - 1) as f64 * share).ceil() as usize;
        self.latencies.select_nth_unstable(rank).1.as_secs_f64() * 1e3
    }

    /// Fails unless every response was `expected`: a figure for any other would be of the wrong thing.
    pub fn all(self, expected: Reply) -> Result<Self> {
        ensure!(
            self.replies.keys().eq([&expected]),
            "expected only {expected:?}, but got {:?}",
            self.replies
        );
        Ok(self)
    }
}
