//! The limiter through its public interface, on virtual time. These tests run natively and on
//! wasm32-unknown-unknown, so they use none of the native-only test crates.

mod proxy;
mod seeds;
mod store;

mod algorithms;
mod bans;
mod concurrency;
mod costs;
mod damage;
mod eviction;
mod format;
mod redis_replies;
mod reloads;
mod reply;
mod rules;
mod shadow;
mod table;
mod windows;

// Each file imports `test` from here: the built-in attribute registers nothing in Node.
#[cfg(not(target_family = "wasm"))]
use std::prelude::v1::test;

#[cfg(target_family = "wasm")]
use wasm_bindgen_test::wasm_bindgen_test as test;
