//! `tidegate render`: ready configuration around a policy.

pub mod cluster;
pub mod envoy;
mod envoy_gateway;
mod istio;
mod kubernetes;
pub mod yaml;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tidegate::policy::{Policy, SourceKind};

use crate::policy_file::{self, PolicyFile};
use crate::terminal;

const STATS_TAGS: &str = include_str!("../../../envoy/examples/stats-tags.yaml");

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Target {
    /// A complete Envoy bootstrap
    Envoy(With<envoy::Options>),
    /// An Istio WasmPlugin or TrafficExtension, and what goes with it
    Istio(With<istio::Options>),
    /// An Envoy Gateway EnvoyExtensionPolicy, and what goes with it
    EnvoyGateway(With<envoy_gateway::Options>),
}

#[derive(clap::Args)]
struct With<O: clap::Args> {
    /// The policy, as JSON or YAML
    policy: PathBuf,
    #[command(flatten)]
    options: O,
}

/// What the user still has to do or check. It goes to standard error, to be seen in a pipeline.
type Notes = Vec<String>;

pub fn run(args: Args) -> Result<ExitCode> {
    match args.target {
        Target::Envoy(with) => with.print(envoy::render),
        Target::Istio(with) => with.print(istio::render),
        Target::EnvoyGateway(with) => with.print(envoy_gateway::render),
    }
}

impl<O: clap::Args> With<O> {
    fn print(self, render: fn(&PolicyFile, &O, &mut Notes) -> Result<String>) -> Result<ExitCode> {
        let mut notes = Notes::new();
        let configuration = render(&policy_file::load(&self.policy)?, &self.options, &mut notes)?;
        writeln!(io::stdout(), "{configuration}")?;
        for note in notes {
            writeln!(io::stderr(), "note: {}", terminal::Text(&note))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The key in `jwt_authn`'s metadata under which the policy looks for claims, if it reads any.
fn jwt_payload(file: &PolicyFile) -> Option<&str> {
    let reads_claims =
        file.policy.sources().iter().any(|source| matches!(source.kind, SourceKind::Jwt(_)));
    reads_claims.then_some(&file.policy.jwt_payload)
}

fn password_variable(policy: &Policy) -> Option<&str> {
    policy.redis.as_ref()?.password_env.as_deref()
}
