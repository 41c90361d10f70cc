//! The command-line tool.

mod check;
mod demo;
mod explain;
mod module;
mod policy_file;
mod render;
mod replay;
mod schema;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Checks, explains, replays and ships Tidegate rate-limit policies.
#[derive(Parser)]
#[command(name = "tidegate", version)]
enum Command {
    /// Validate policies, alone or inside Envoy, Istio or Envoy Gateway files
    Check(check::Args),
    /// Say which rules apply to a request, and why the others do not
    Explain(explain::Args),
    /// Run access logs through a policy, and report who would have been rejected
    Replay(replay::Args),
    /// Print ready configuration around a policy
    Render(render::Args),
    /// Write the wasm module of this version to a file
    Module(module::Args),
    /// Print the policy's JSON Schema
    Schema(schema::Args),
    /// Start and stop the demos of the Makefile
    #[command(hide = true)]
    Demo(demo::Args),
}

/// What a shell reports for a program that SIGPIPE ended. The work was cut short, so this is not
/// success: `check` may not have reached the file that is wrong.
const CLOSED_PIPE: u8 = 141;

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Render(args) => render::run(args),
        Command::Module(args) => module::run(args),
        Command::Schema(args) => schema::run(args),
        Command::Demo(args) => demo::run(args),
    };
    result.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::from(CLOSED_PIPE);
        }
        for line in format!("{error:#}").lines() {
            // With standard error gone too, the exit code is all that is left to say it.
            let _ = writeln!(io::stderr(), "error: {}", terminal::Text(line));
        }
        ExitCode::FAILURE
    })
}

/// Whether the reader of our output has left, as `head` does. Commands write with `writeln!` so
/// that this arrives as an error: `println!` would panic.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let kind = cause.downcast_ref().map(io::Error::kind);
        kind.or_else(|| cause.downcast_ref().and_then(serde_json::Error::io_error_kind))
            == Some(io::ErrorKind::BrokenPipe)
    })
}
