//! Writes a wasm module to a file: `build-module filter|floor FILE`.

use std::{env, fs};

use anyhow::{Context, Result, bail};
use tidegate_tools::Module;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (module, file) = match arguments.as_slice() {
        [name, file] if name == "filter" => (Module::Filter, file),
        [name, file] if name == "floor" => (Module::Floor, file),
        _ => bail!("usage: build-module filter|floor FILE"),
    };
    let target_dir = env::var_os("TIDEGATE_MODULE_TARGET_DIR").context("run it with cargo run")?;
    let bytes = tidegate_tools::build(module, target_dir.as_ref())?;
    fs::write(file, bytes).with_context(|| format!("cannot write {file}"))
}
