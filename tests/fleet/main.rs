//! Fleet mode on virtual time: simulated proxies run the real engine, and call the real script in a
//! real Redis over a link that delays and loses. Every run follows from its seed.

#![cfg(not(target_family = "wasm"))]

#[path = "../support/mod.rs"]
mod support;

mod sim;

mod backlog;
mod bounds;
mod calls;
mod distance;
mod floods;
mod holds;
mod lateness;
mod limits;
mod outages;
mod parity;
mod scopes;
mod slots;
mod stored;
