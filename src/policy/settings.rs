//! The compiled settings that the limiter and the reply read, with every default filled in.

use std::ops::RangeInclusive;

use crate::time::Millis;

pub struct Rule {
    pub name: String,
    pub shadow: bool,
    /// Counted in Redis.
    pub fleet: bool,
    /// The key is `[]`, so all clients share one counter.
    pub is_global: bool,
    /// Some charge of this rule may differ from another to the same client: it has overrides, a
    /// limit from a claim, or a cost that is not a fixed number.
    pub varies: bool,
    /// The statuses that stay counted. `None` counts every request.
    pub count: Option<Vec<RangeInclusive<u16>>>,
    pub ban: Option<Ban>,
    pub jitter: Option<Jitter>,
    pub response: Response,
}

#[derive(Clone, Copy, Debug)]
pub struct Ban {
    /// From 1 to 1,000.
    pub after: u64,
    pub within: Millis,
    pub duration: Millis,
}

#[derive(Clone, Copy, Debug)]
pub struct Jitter {
    pub fraction: f64,
    pub max_delay: Millis,
}

/// The rule's `response` over the policy's.
#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    /// `None` is the problem+json document.
    pub body: Option<Template>,
    pub content_type: String,
    /// Names in lower case.
    pub headers: Vec<(String, Template)>,
    pub x_ratelimit_headers: bool,
    pub ietf_headers: bool,
    /// In lower case, and empty by default.
    pub header_suffix: String,
    pub reset_as_seconds: bool,
    pub retry_after_as_date: bool,
    pub retry_jitter: Millis,
}

pub type Template = Vec<Piece>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Rule,
    Limit,
    Remaining,
    Reset,
    RetryAfter,
}

#[derive(Clone, Debug)]
pub struct Redis {
    pub cluster: String,
    pub username: Option<String>,
    pub password_env: Option<String>,
    pub database: u32,
    pub timeout: Millis,
    pub max_calls: u64,
    pub on_error: OnError,
    pub overdraft: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnError {
    Local,
    Allow,
    Reject,
}
