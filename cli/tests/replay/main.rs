//! `tidegate replay`, run as its users run it.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod containers;
mod escaping;
mod files;
mod formats;
mod forwarded;
mod fuzz;
mod least_limits;
mod mesh;
mod report;
mod run;
mod same_as_envoy;
