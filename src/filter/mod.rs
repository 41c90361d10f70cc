//! The proxy-wasm filter: the engine's host inside Envoy.

mod abi;
mod allocator;
mod envoy;
mod headers;
mod loaded;
mod redirect;
mod redis;
mod root;
mod stream;
mod worker;

use std::hash::{BuildHasher, RandomState};

use proxy_wasm::types::LogLevel;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(root::Root::new(id)));
}}

/// The standard library seeds its hasher from the host's source of randomness.
fn random() -> u64 {
    RandomState::new().hash_one(0)
}
