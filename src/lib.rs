//! Tidegate, a rate limiter for Envoy and Istio.
//!
//! Start at [`engine`], which takes a request from its headers to its end. `docs/design.md` follows
//! one request through the code.
//!
//! Each module uses only those that are declared above it. Only `filter` talks to Envoy. Everything
//! else does no I/O, and runs on any target.

// A panic kills the worker's VM, and every later request on it gets 503.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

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

pub mod engine;

pub mod offline;

#[cfg(target_os = "wasi")]
mod filter;
