//! The log formats. Each line is recognised by itself, so one file may mix them.

mod common;
mod envoy;
mod json;
mod rfc3339;
mod scan;

use jiff::Timestamp;
use tidegate::time::END_OF_TIME;

use super::entry::EntryWriter;

pub const FORMATS: &str = "Common or Combined Log Format, Envoy's or Istio's default format, or \
                           JSON Lines with a \"time\", as UTF-8 text or gzip";

/// Microseconds since the Unix epoch: finer than the limiter's clock, so as to keep the order.
pub type Micros = u64;

/// Why a line is not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    UnknownFormat,
    NoRequest,
    BadTime,
    TimeOutOfRange,
    NoTime,
    BadJson,
    JsonType,
    CutShort,
    TooLong,
    CarriageReturn,
}

impl Skip {
    pub fn reason(self) -> &'static str {
        match self {
            Self::UnknownFormat => "in no known format",
            Self::NoRequest => "with no valid HTTP request line",
            Self::BadTime => "with a time that cannot be read, or has no UTC offset",
            Self::TimeOutOfRange => "with a time outside 1970 to 2109 (a number must be seconds)",
            Self::NoTime => "of JSON with no \"time\"",
            Self::BadJson => "of invalid JSON",
            Self::JsonType => "of JSON with a field of the wrong type",
            Self::CutShort => "with fields missing",
            Self::TooLong => "longer than 1 MiB",
            Self::CarriageReturn => "with a carriage return inside (lines must end in LF or CRLF)",
        }
    }
}

#[derive(Default)]
pub struct Parser {
    common: common::Parser,
    times: rfc3339::Parser,
}

impl Parser {
    /// Writes the line's fields to `entry`, and gives its time.
    pub fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<Micros, Skip> {
        match line.first() {
            Some(b'{') => json::parse(line, &mut self.times, entry),
            Some(b'[') => envoy::parse(line, &mut self.times, entry),
            _ => self.common.parse(line, entry),
        }
    }
}

fn micros_of(time: Timestamp) -> Result<Micros, Skip> {
    within_the_clock(time.as_microsecond())
}

fn within_the_clock(micros: i64) -> Result<Micros, Skip> {
    let micros = Micros::try_from(micros).ok().filter(|micros| micros / 1_000 <= END_OF_TIME);
    micros.ok_or(Skip::TimeOutOfRange)
}
