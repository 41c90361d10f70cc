//! Programs that outlive the command that starts them.
//!
//! Each has `NAME.pid` open, and locked, as its standard input. The lock ends with the program, so
//! an id that has passed to some other process is never signalled.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Daemon {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Its standard error goes to `NAME.log`.
    pub fn start(folder: &Path, name: &str, command: &mut Command, stdout: Stdio) -> Result<Self> {
        let log = folder.join(format!("{name}.log"));
        let mut pid_file = File::create(folder.join(format!("{name}.pid")))?;
        pid_file.lock()?;
        command.stdin(pid_file.try_clone()?).stdout(stdout).stderr(File::create(&log)?);
        // In a group of its own, a later Ctrl-C in the same terminal does not reach it.
        let child = (command.current_dir(folder).process_group(0).spawn())
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        write!(pid_file, "{}", child.id())?;
        // The command holds a copy of the lock too.
        command.stdin(Stdio::null());
        Ok(Self { name: name.into(), child, log })
    }

    pub fn wait_until_ready(&mut self, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let ready = wait_until(|| Ok(self.child.try_wait()?.is_some() || is_ready()))?;
        if !ready || self.child.try_wait()?.is_some() {
            return Err(self.failure("did not start"));
        }
        Ok(())
    }

    pub fn failure(&self, what: &str) -> anyhow::Error {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(10)..].join("\n");
        anyhow::anyhow!("{} {what}; the end of {}:\n{end}", self.name, self.log.display())
    }
}

/// Returns how many were running.
pub fn stop_all(folder: &Path) -> Result<usize> {
    if !folder.is_dir() {
        return Ok(0);
    }
    let mut stopped = 0;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "pid") {
            stopped += usize::from(stop(&path).with_context(|| path.display().to_string())?);
        }
    }
    Ok(stopped)
}

fn stop(pid_file: &Path) -> Result<bool> {
    let was_running = is_running(pid_file)?;
    if was_running {
        let group: u32 = fs::read_to_string(pid_file)?.parse()?;
        // A demo has nothing to save. The shell's `kill` exists where the program may not.
        Command::new("sh").args(["-c", &format!("kill -s KILL -- -{group}")]).output()?;
        ensure!(wait_until(|| Ok(!is_running(pid_file)?))?, "process {group} does not stop");
    }
    fs::remove_file(pid_file)?;
    Ok(was_running)
}

fn is_running(pid_file: &Path) -> Result<bool> {
    match File::open(pid_file)?.try_lock() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => bail!(error),
    }
}

/// Whether it came to hold in time.
fn wait_until(mut holds: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !holds()? {
        if start.elapsed() > PATIENCE {
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Ok(true)
}
