//! What the comparison and the soak share.

// Each of the two uses a part.
#![allow(dead_code, unused_imports)]

pub mod load;
pub mod machine;
pub mod servers;
#[path = "../../tests/support/mod.rs"]
pub mod support;

use std::env;

use anyhow::{Context, Result, ensure};

/// The arguments, or `None` under `cargo test`, which runs a benchmark without `--bench`.
pub fn arguments() -> Option<Vec<String>> {
    let (flags, arguments): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|argument| argument == "--bench");
    (!flags.is_empty()).then_some(arguments)
}

/// The value of an environment variable that holds a count.
pub fn count_variable(name: &str) -> Result<Option<u64>> {
    let Some(text) = env::var(name).ok().filter(|text| !text.is_empty()) else { return Ok(None) };
    let problem = || format!("{name} must be a whole number above 0, not `{text}`");
    let count = text.parse().with_context(problem)?;
    ensure!(count > 0, problem());
    Ok(Some(count))
}

/// The sum of Tidegate's stats that end in `name`, over every policy and rule.
pub fn tidegate_stat(envoy: &support::Envoy, name: &str) -> u64 {
    envoy.stats(&format!(r"^wasmcustom\.tidegate\..*\.{name}$")).values().sum()
}
