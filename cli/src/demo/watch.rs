//! Hands the policy to the demo's Envoys, in a file that they watch (ECDS).

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::policy_file::{self, PolicyFile};
use crate::render::envoy;
use crate::terminal;

const POLL: Duration = Duration::from_millis(150);
const IN_FORCE: &str = "policy-in-force.json";

#[derive(clap::Args)]
pub struct Sources {
    /// The policy, as JSON or YAML
    pub policy: PathBuf,
    /// The built filter
    #[arg(long, value_name = "FILE")]
    pub module: PathBuf,
}

pub fn publish(folder: &Path, file: &PolicyFile, module: &Path) -> Result<()> {
    let filter = envoy::filter(file, module)?;
    let kind = r#""@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig"#;
    // Envoy notices only a file that is moved into place.
    let draft = folder.join("filter.draft");
    fs::write(&draft, format!("resources:\n{filter}\n  {kind}\n"))?;
    fs::rename(draft, folder.join("filter.yaml"))?;
    Ok(fs::write(folder.join(IN_FORCE), file.json.to_string())?)
}

/// Runs for as long as the folder exists.
pub fn run(folder: &Path, sources: &Sources) -> Result<()> {
    let mut in_force = policy_file::load(&folder.join(IN_FORCE))?;
    let (mut seen, mut handled) = (None, None);
    while folder.is_dir() {
        thread::sleep(POLL);
        let contents = Some(fs::read(&sources.policy).ok());
        // An editor may save in several steps, so a file has to rest first.
        if contents != seen {
            seen = contents;
        } else if contents != handled {
            let is_first = std::mem::replace(&mut handled, contents).is_none();
            match reload(folder, sources, &in_force) {
                Ok(file) if is_first && file.json == in_force.json => {}
                Ok(file) => {
                    say(&format!("{} is in force", sources.policy.display()));
                    in_force = file;
                }
                Err(error) => {
                    say(&format!("the edit is refused, and the old policy stays:\n{error:#}"))
                }
            }
        }
    }
    Ok(())
}

fn reload(folder: &Path, sources: &Sources, in_force: &PolicyFile) -> Result<PolicyFile> {
    let connection = |file: &PolicyFile| {
        file.policy.redis.clone().map(|redis| (redis.cluster, redis.username, redis.password_env))
    };
    let file = policy_file::load(&sources.policy)?;
    ensure!(
        connection(&file) == connection(in_force),
        "redis: whether and how the demo connects is fixed when it starts; start it again"
    );
    if file.json != in_force.json {
        publish(folder, &file, &sources.module)?;
    }
    Ok(file)
}

/// Standard output is the terminal that started the demo, which may be closed by now, and
/// standard error is the log.
fn say(message: &str) {
    let lines: String =
        message.lines().map(|line| format!("tidegate: {}\n", terminal::Text(line))).collect();
    let _ = io::stdout().write_all(lines.as_bytes());
    let _ = io::stderr().write_all(lines.as_bytes());
}
