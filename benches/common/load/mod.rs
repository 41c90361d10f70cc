//! A load generator for loopback that is cheap enough to leave Envoy the bottleneck.

mod http1;
mod http2;
mod tally;
mod traffic;

use std::time::{Duration, Instant};

use anyhow::Result;

pub use tally::{Reply, Tally};
pub use traffic::{Protocol, Traffic, client_address};

/// A run fails when nothing has been answered for this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// How many requests a run sends.
#[derive(Clone, Copy)]
pub enum Amount {
    Requests(u64),
    For(Duration),
}

impl Amount {
    fn wants_more(self, sent: u64, start: Instant) -> bool {
        match self {
            Amount::Requests(count) => sent < count,
            Amount::For(span) => start.elapsed() < span,
        }
    }
}

/// When a run sends its next request.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// As soon as a connection is free. Never sleeps, so Envoy does not pay for waking it.
    Spin,
    /// As soon as a connection is free. Sleeps in between, to share its core with servers.
    Yield,
    /// On a schedule, from which latency is counted. HTTP/1.1 only.
    PerSecond(u32),
}

/// Open connections, and a place in the traffic that each run goes on from.
pub struct Load {
    traffic: Traffic,
    pace: Pace,
    connections: Connections,
}

enum Connections {
    Http1(http1::Connections),
    Http2(Box<http2::Connection>),
}

impl Load {
    pub fn connect(port: u16, traffic: Traffic, in_flight: usize, pace: Pace) -> Result<Self> {
        let connections = match traffic.protocol {
            Protocol::Http1 => Connections::Http1(http1::Connections::open(port, in_flight)?),
            Protocol::Http2 | Protocol::Grpc => {
                Connections::Http2(Box::new(http2::Connection::open(port, in_flight)?))
            }
        };
        Ok(Self { traffic, pace, connections })
    }

    /// Returns when every request that it sent has been answered.
    pub fn run(&mut self, amount: Amount) -> Result<Tally> {
        match &mut self.connections {
            Connections::Http1(connections) => {
                connections.run(&mut self.traffic, amount, self.pace)
            }
            Connections::Http2(connection) => connection.run(&mut self.traffic, amount, self.pace),
        }
    }
}
