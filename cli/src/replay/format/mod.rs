//! The log formats. Each line is recognised by itself, so one file may mix them.

mod common;
mod container;
mod envoy;
mod json;
mod mesh;
mod rfc3339;
mod scan;

use jiff::Timestamp;
use tidegate::time::END_OF_TIME;

use super::entry::EntryWriter;

pub const FORMATS: &str = "Common or Combined Log Format, Envoy's or Istio's default format, \
                           Traefik's or Caddy's JSON, or JSON Lines with a \"time\" and an \"ip\" or \"path\"; \
                           also inside a Docker or Kubernetes log; as UTF-8 text or gzip";

/// Microseconds since the Unix epoch: finer than the limiter's clock, so as to keep the order.
pub type LogTime = u64;

pub fn timestamp(time: LogTime) -> tidegate::time::Timestamp {
    tidegate::time::Timestamp(time / 1_000)
}

/// Why a line is not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    UnknownFormat,
    NoRequest,
    BadTime,
    TimeOutOfRange,
    NoTime,
    NoAddressOrPath,
    BadJson,
    JsonType,
    CutShort,
    TooLong,
    CarriageReturn,
    Unfinished,
    Outbound,
}

impl Skip {
    pub fn reason(self) -> &'static str {
        match self {
            Self::UnknownFormat => "in no known format",
            Self::NoRequest => "with no valid HTTP request line",
            Self::BadTime => "with a time that cannot be read, or has no UTC offset",
            Self::TimeOutOfRange => "with a time outside 1970 to 2109 (a number must be seconds)",
            Self::NoTime => "of JSON with no \"time\"",
            Self::NoAddressOrPath => "with neither an address nor a path",
            Self::BadJson => "of invalid JSON",
            Self::JsonType => "of JSON with a field of the wrong type",
            Self::CutShort => "with fields missing",
            Self::TooLong => "longer than 1 MiB",
            Self::CarriageReturn => "with a carriage return inside (lines must end in LF or CRLF)",
            Self::Unfinished => "that the container runtime split, with the last part missing",
            Self::Outbound => "of a sidecar's outbound traffic, which the filter does not see",
        }
    }
}

#[derive(Default)]
pub struct Parser {
    servers: Servers,
    containers: container::Unwrapper,
}

impl Parser {
    /// Replaces `entry` with the line's fields, and gives its time. `None` is for a blank line, or
    /// a part of a line that is not yet whole.
    pub fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<Option<LogTime>, Skip> {
        // No server's format accepts a container's line, so a plain log pays nothing for them.
        self.servers.parse(line, entry).or_else(|skip| {
            let inner = self.containers.unwrap(line).ok_or(skip)??;
            self.servers.parse(inner, entry)
        })
    }

    /// How many lines still lack their last part.
    pub fn unfinished(&self) -> usize {
        self.containers.unfinished()
    }
}

#[derive(Default)]
struct Servers {
    common: common::Parser,
    json: json::Parser,
    times: rfc3339::Parser,
}

impl Servers {
    fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<Option<LogTime>, Skip> {
        entry.clear();
        let line = line.trim_ascii();
        let time = match line.first() {
            None => return Ok(None),
            Some(b'{') => self.json.parse(line, entry),
            Some(b'[') => envoy::parse(line, &mut self.times, entry),
            _ => self.common.parse(line, entry),
        };
        time.map(Some)
    }
}

fn micros_of(time: Timestamp) -> Result<LogTime, Skip> {
    within_the_clock(time.as_microsecond())
}

fn within_the_clock(micros: i64) -> Result<LogTime, Skip> {
    let micros = LogTime::try_from(micros).ok().filter(|micros| micros / 1_000 <= END_OF_TIME.0);
    micros.ok_or(Skip::TimeOutOfRange)
}
