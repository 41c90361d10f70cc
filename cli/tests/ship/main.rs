//! What lies between the built filter and its users: rendered configuration, demos, packages and monitoring.

#[allow(dead_code)]
#[path = "../../../tests/envoy/credentials.rs"]
mod credentials;
#[allow(dead_code)]
#[path = "../../../tests/envoy/policies.rs"]
mod policies;
#[path = "../../../tests/support/mod.rs"]
mod support;

mod bootstrap;
mod demo;
mod harness;
mod kubernetes;
mod monitoring;
mod package;

/// What the two modules of tests/envoy expect.
mod prelude {
    pub use serde_json::{Value, json};

    pub use crate::policies::*;
    pub use crate::support::*;
}
