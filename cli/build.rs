//! Builds the wasm module that the tool carries.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use tidegate_tools::Module;

fn main() {
    for input in ["../src", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if let Err(error) = build_module() {
        println!("cargo::error={error:#}");
    }
}

fn build_module() -> Result<()> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("OUT_DIR is not set")?);
    // The variable is set in a checkout, and not under `cargo install --git`.
    let target_dir = env::var_os("TIDEGATE_MODULE_TARGET_DIR");
    let target_dir = target_dir.map_or_else(|| out_dir.join("target"), PathBuf::from);
    let module = tidegate_tools::build(Module::Filter, &target_dir)?;
    Ok(fs::write(out_dir.join("tidegate.wasm"), module)?)
}
