//! Tidegate, a rate limiter for Envoy and Istio.
//!
//! Each module uses only those declared above it. Only `filter` talks to the host; everything else
//! takes the time as an argument and runs on any target.

// A panic kills the worker's VM, and every later request on it gets 503.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod aside;

pub mod time;

pub mod digest;

pub mod varint;

pub mod request;

pub mod algorithm;

pub mod policy;

pub mod store;

pub mod limiter;

pub mod response;

pub mod host;

mod mailbox;

pub mod fleet;

pub mod gate;

#[cfg(target_os = "wasi")]
mod filter;
