//! `tidegate schema`

use std::io::{self, Write};
use std::process::ExitCode;

use tidegate::policy::inspect;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    writeln!(io::stdout(), "{:#}", inspect::schema())?;
    Ok(ExitCode::SUCCESS)
}
