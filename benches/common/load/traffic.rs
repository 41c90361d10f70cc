//! What a run sends: one request, filled in for one client after another.

use std::io::Write;
use std::net::Ipv4Addr;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
    Grpc,
}

/// In the path and in header values, `{client}` is the client's number and `{address}` its address.
#[derive(Clone)]
pub struct Traffic {
    pub protocol: Protocol,
    pub path: String,
    pub headers: Vec<(&'static str, String)>,
    at_once: u64,
    requests_each: u64,
    sent: u64,
}

impl Traffic {
    /// Clients that take turns for ever, each with its own `x-api-key`.
    pub fn clients(count: u64) -> Self {
        Self {
            protocol: Protocol::Http1,
            path: "/api/items".into(),
            headers: vec![("x-api-key", "key-{client}".into())],
            at_once: count,
            requests_each: u64::MAX,
            sent: 0,
        }
    }

    /// Clients that are each seen once.
    pub fn new_clients() -> Self {
        Self::clients(1).replaced_after(1)
    }

    /// New clients take over when each has sent this many requests.
    pub fn replaced_after(self, requests_each: u64) -> Self {
        Self { requests_each, ..self }
    }

    pub fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    pub fn path(self, path: &str) -> Self {
        Self { path: path.into(), ..self }
    }

    /// Sets a header, in place of any of that name.
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.retain(|(existing, _)| *existing != name);
        self.headers.push((name, value.into()));
        self
    }

    pub fn clients_at_once(&self) -> u64 {
        self.at_once
    }

    pub(super) fn next_client(&mut self) -> u64 {
        let generation = self.sent / self.at_once.saturating_mul(self.requests_each);
        let client = generation * self.at_once + self.sent % self.at_once;
        self.sent += 1;
        client
    }
}

/// The first address of a /28 in 10.0.0.0/8. An odd multiplier gives 2²⁰ clients one each, out of order.
pub fn client_address(client: u64) -> Ipv4Addr {
    Ipv4Addr::from(10 << 24 | ((client as u32).wrapping_mul(648_055) & 0xf_ffff) << 4)
}

/// Appends `template`, filled in for `client`.
pub(super) fn fill(template: &str, client: u64, output: &mut Vec<u8>) {
    let mut parts = template.split('{');
    output.extend(parts.next().unwrap_or_default().as_bytes());
    for part in parts {
        let rest = if let Some(rest) = part.strip_prefix("client}") {
            output.extend(itoa::Buffer::new().format(client).as_bytes());
            rest
        } else if let Some(rest) = part.strip_prefix("address}") {
            write!(output, "{}", client_address(client)).expect("a Vec takes every write");
            rest
        } else {
            panic!("unknown placeholder in {template}");
        };
        output.extend(rest.as_bytes());
    }
}
