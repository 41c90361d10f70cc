//! `tidegate module`: writes out the wasm module that the tool carries.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tidegate.wasm"));

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, such as tidegate.wasm, or - for standard output
    file: PathBuf,
}

pub fn run(Args { file }: Args) -> Result<ExitCode> {
    if file.as_os_str() == "-" {
        let mut out = io::stdout();
        out.write_all(MODULE)?;
        out.flush()?;
    } else {
        fs::write(&file, MODULE).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
