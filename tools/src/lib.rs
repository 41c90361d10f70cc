//! Builds the wasm module, for `make build` and for the tool that carries it.

mod trim;

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const TARGET: &str = "wasm32-wasip1";

/// Unrolled loops and padded indexes only make the module larger.
const SIZE_FLAGS: [&str; 3] = [
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-max-count=1",
    "-Clink-arg=--compress-relocations",
];

/// Cargo sets these for a build script. They describe the native build, and do not suit this one.
const NATIVE_SETTINGS: [&str; 3] =
    ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"];

#[derive(Clone, Copy)]
pub enum Module {
    Filter,
    /// The benchmarks' filter that only makes host calls.
    Floor,
}

/// The root of the workspace.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Compiles a module and returns it trimmed. `target_dir` must not be that of a running Cargo,
/// which holds a lock on it.
pub fn build(module: Module, target_dir: &Path) -> Result<Vec<u8>> {
    check_target()?;
    let mut cargo = Command::new(program("CARGO", "cargo"));
    cargo.current_dir(root()).args(["rustc", "--locked", "--release", "--no-default-features"]);
    cargo.args(["--package", "tidegate", "--target", TARGET, "--target-dir"]).arg(target_dir);
    cargo.env("CARGO_BUILD_BUILD_DIR", target_dir);
    NATIVE_SETTINGS.iter().for_each(|name| _ = cargo.env_remove(name));
    let file = match module {
        Module::Filter => {
            cargo.args(["--lib", "--crate-type", "cdylib", "--"]).args(SIZE_FLAGS);
            "tidegate.wasm"
        }
        Module::Floor => {
            cargo.args(["--example", "floor"]);
            "examples/floor.wasm"
        }
    };
    ensure!(cargo.status().context("cannot run cargo")?.success(), "{file} did not compile");
    let path = target_dir.join(TARGET).join("release").join(file);
    trim::trim(&fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)
}

fn check_target() -> Result<()> {
    let mut rustc = Command::new(program("RUSTC", "rustc"));
    rustc.args(["--print", "target-libdir", "--target", TARGET]);
    let folder = String::from_utf8(rustc.output().context("cannot run rustc")?.stdout)?;
    ensure!(
        Path::new(folder.trim_end()).is_dir(),
        "Tidegate's filter needs Rust's {TARGET} target. Install it with: rustup target add {TARGET}"
    );
    Ok(())
}

fn program(variable: &str, default: &str) -> OsString {
    env::var_os(variable).unwrap_or_else(|| default.into())
}
