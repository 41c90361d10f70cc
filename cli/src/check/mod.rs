//! `tidegate check`

mod address;
mod plugin;
mod setup;
mod sharing;
mod tree;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use serde_json::Value;
use tidegate::policy::{Policy, Problem};

use self::sharing::Loaded;
use crate::policy_file;
use crate::terminal::Text;

#[derive(clap::Args)]
pub struct Args {
    /// Policies, or Envoy, Istio or Envoy Gateway files that hold some; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = Report::default();
    let mut files = Vec::new();
    for path in &args.files {
        match policy_file::documents(path) {
            Ok(documents) => files.push((path, documents)),
            Err(error) => report.error(&format!("{error:#}"))?,
        }
    }
    // A cluster or a JWT provider may be in another file than the policy that needs it.
    let everything: Vec<_> = files.iter().flat_map(|(_, documents)| documents).collect();
    let (mut loaded, mut without_policy) = (Vec::new(), Vec::new());
    for (path, documents) in &files {
        let before = report.policies;
        for (index, document) in documents.iter().enumerate() {
            let origin = match documents.len() {
                1 => path.display().to_string(),
                _ => format!("{}: document {}", path.display(), index + 1),
            };
            if plugin::is_proxy_configuration(document) {
                loaded.extend(check_plugins(&origin, document, &everything, &mut report)?);
            } else {
                report.policy(&origin, compile(path, document))?;
            }
        }
        if report.policies == before {
            without_policy.push(path.display());
        }
    }
    sharing::warnings(&loaded).iter().try_for_each(|warning| report.warning(warning))?;
    for path in without_policy {
        match report.policies {
            0 => report.error(&format!(
                "{path}: holds no Tidegate policy; expected one in a wasm filter, WasmPlugin, TrafficExtension or EnvoyExtensionPolicy"
            ))?,
            _ => writeln!(io::stdout(), "{}: holds no policy", Text(&path.to_string()))?,
        }
    }
    Ok(ExitCode::from(u8::from(report.has_errors || (args.strict && report.has_warnings))))
}

/// A `.json` file may be given to the filter as it is, so it must pass as JSON, not only as YAML.
fn compile(path: &Path, document: &Value) -> Result<Policy, Vec<Problem>> {
    let is_json =
        path.is_file() && path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
    match is_json.then(|| std::fs::read(path)) {
        Some(Ok(bytes)) => Policy::from_json(&bytes, None),
        _ => Policy::from_value(document, None),
    }
}

/// Returns the plugins whose policies are valid.
fn check_plugins<'a>(
    origin: &str,
    document: &'a Value,
    everything: &[&Value],
    report: &mut Report,
) -> Result<Vec<Loaded<'a>>> {
    let mut loaded = Vec::new();
    for plugin in plugin::find(document) {
        let origin = format!("{origin}: {}", plugin.place);
        if let Some(policy) = report.policy(&origin, plugin.compile())? {
            for warning in setup::warnings(&plugin, &policy, everything) {
                report.warning(&format!("{origin}: {warning}"))?;
            }
            loaded.push(Loaded::new(origin, document, plugin, policy));
        }
    }
    Ok(loaded)
}

#[derive(Default)]
struct Report {
    policies: usize,
    has_errors: bool,
    has_warnings: bool,
}

impl Report {
    fn policy(
        &mut self,
        origin: &str,
        result: Result<Policy, Vec<Problem>>,
    ) -> Result<Option<Policy>> {
        self.policies += 1;
        match &result {
            Err(problems) => {
                problems.iter().try_for_each(|it| self.error(&format!("{origin}: {it}")))?
            }
            Ok(policy) => {
                let (count, plural) =
                    (policy.rules.len(), if policy.rules.len() == 1 { "" } else { "s" });
                let line = format!(
                    "{origin}: policy \"{}\" is valid, with {count} rule{plural}",
                    policy.name
                );
                writeln!(io::stdout(), "{}", Text(&line))?;
                policy
                    .warnings()
                    .iter()
                    .try_for_each(|it| self.warning(&format!("{origin}: {it}")))?;
            }
        }
        Ok(result.ok())
    }

    fn error(&mut self, message: &str) -> Result<()> {
        self.has_errors = true;
        Ok(writeln!(io::stderr(), "error: {}", Text(message))?)
    }

    fn warning(&mut self, message: &str) -> Result<()> {
        self.has_warnings = true;
        Ok(writeln!(io::stderr(), "warning: {}", Text(message))?)
    }
}
