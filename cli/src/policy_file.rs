//! Reads policies, and the files that hold them, from JSON or YAML.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tidegate::policy::{OnMissingKey, Policy, SourceKind};

const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct PolicyFile {
    /// The policy as written.
    pub json: Value,
    pub policy: Policy,
}

/// Reads a file that is one policy. The error has a line for each problem.
pub fn load(path: &Path) -> Result<PolicyFile> {
    let name = path.display();
    let json = match <[Value; 1]>::try_from(documents(path)?) {
        Ok([json]) => json,
        Err(all) => bail!("{name}: holds {} YAML documents, and a policy is one", all.len()),
    };
    let policy = Policy::from_value(&json, None).map_err(|problems| {
        let lines: Vec<_> = problems.iter().map(|problem| format!("{name}: {problem}")).collect();
        anyhow!(lines.join("\n"))
    })?;
    Ok(PolicyFile { json, policy })
}

/// Whether the policy reads the client's address, by name or in place of a missing key.
pub fn reads_address(policy: &Policy) -> bool {
    let may_fall_back =
        |rule| policy.on_missing_key(rule) == OnMissingKey::Ip && !policy.rules[rule].is_global;
    policy.sources().iter().any(|source| source.kind == SourceKind::Ip)
        || (0..policy.rules.len()).any(may_fall_back)
}

/// Every document in a file, of which there is at least one. The path `-` is standard input.
pub fn documents(path: &Path) -> Result<Vec<Value>> {
    read(path).and_then(|text| parse(&text)).with_context(|| path.display().to_string())
}

fn read(path: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "is larger than {} MiB", MAX_FILE_BYTES >> 20);
    String::from_utf8(bytes).context("is not UTF-8 text; save it as UTF-8")
}

/// JSON is YAML, so one parser reads both, and refuses a key that is given twice.
fn parse(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // A country code of NO, or a header value of "on", is text.
        strict_booleans: true,
        budget: serde_saphyr::budget! {
            max_nodes: MAX_FILE_BYTES as usize,
            max_events: MAX_FILE_BYTES as usize,
        },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
        })?;
    ensure!(!documents.is_empty(), "is empty");
    Ok(documents)
}
