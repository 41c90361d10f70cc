//! The demos behind `make envoy-up` and `make fleet-up`.

mod daemon;
mod examples;
mod up;
mod watch;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Where the demo keeps its configuration, its logs and its process ids
    #[arg(long)]
    folder: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start the demo in the background, in place of the one that runs from the folder
    Up(up::Options),
    /// Stop it
    Down,
    /// Hand each saved edit of the policy to its Envoys
    Watch(watch::Sources),
}

pub fn run(args: Args) -> Result<ExitCode> {
    let folder = std::path::absolute(args.folder)?;
    match args.action {
        Action::Up(options) => up::run(&folder, &options)?,
        Action::Down => match daemon::stop_all(&folder)? {
            0 => writeln!(io::stdout(), "The demo is not running.")?,
            _ => writeln!(io::stdout(), "Stopped the demo.")?,
        },
        Action::Watch(sources) => watch::run(&folder, &sources)?,
    }
    Ok(ExitCode::SUCCESS)
}
