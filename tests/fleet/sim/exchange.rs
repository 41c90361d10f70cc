//! A request, what the upstream would do with it, and what its client saw.

use crate::sim::Micros;
use tidegate::limiter::Upstream;
use tidegate::request::MemoryRequest;
use tidegate::response::Headers;

/// Policies read the client from `x-key`, a cost from `x-cost`, and a corrected cost from `x-used`.
#[derive(Clone, Debug)]
pub struct Request {
    pub client: String,
    pub path: &'static str,
    pub cost: Option<u64>,
    pub used: Option<u64>,
    pub status: u16,
    /// How long the upstream takes.
    pub lasts: Micros,
    /// How long the client waits before it goes away.
    pub leaves_after: Option<Micros>,
}

pub fn from(client: impl ToString) -> Request {
    Request {
        client: client.to_string(),
        path: "/",
        cost: None,
        used: None,
        status: 200,
        lasts: 0,
        leaves_after: None,
    }
}

impl Request {
    pub fn to(self, path: &'static str) -> Self {
        Self { path, ..self }
    }

    pub fn costing(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    pub fn using(self, used: u64) -> Self {
        Self { used: Some(used), ..self }
    }

    pub fn answered(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn lasting(self, lasts: Micros) -> Self {
        Self { lasts, ..self }
    }

    pub fn leaving_after(self, wait: Micros) -> Self {
        Self { leaves_after: Some(wait), ..self }
    }

    pub(super) fn headers(&self) -> MemoryRequest {
        let mut request = MemoryRequest::new("GET", "example.com", self.path);
        request.add_header("x-key", &self.client);
        if let Some(cost) = self.cost {
            request.add_header("x-cost", cost.to_string());
        }
        request
    }
}

impl Upstream for Request {
    fn status(&self) -> Option<u16> {
        Some(self.status)
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        self.used.filter(|_| name == "x-used").map(|used| used.to_string().into_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Undecided,
    Admitted,
    Limited,
    Banned,
    Unavailable,
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub request: Request,
    pub outcome: Outcome,
    pub retry_after: Option<u64>,
    pub remaining: Option<u64>,
    pub arrived: Micros,
    /// When it went on to the upstream or was rejected.
    pub decided: Micros,
    pub ended: Option<Micros>,
}

impl Exchange {
    pub fn wait(&self) -> Micros {
        self.decided - self.arrived
    }
}

impl Headers for Exchange {
    fn set(&mut self, name: &str, value: &[u8]) {
        let field = match name {
            "retry-after" => &mut self.retry_after,
            "x-ratelimit-remaining" => &mut self.remaining,
            _ => return,
        };
        *field = Some(str::from_utf8(value).unwrap().parse().unwrap());
    }
}
