//! Finding programs, running them and waiting for them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take on a busy machine before it counts as never happening.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The root of the workspace. The tool's tests include this module too.
pub fn root() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("Cargo.lock").is_file()).unwrap()
}

/// `TIDEGATE_MODULE` names another build, such as a released one that a test should fail on.
pub fn module() -> PathBuf {
    let other = std::env::var_os("TIDEGATE_MODULE");
    let path = other.map_or_else(|| root().join("dist/tidegate.wasm"), PathBuf::from);
    assert!(path.is_file(), "{} is missing: run `make build`", path.display());
    path
}

/// The module of release 0.1.0, for tests of the upgrade.
pub fn released_module() -> PathBuf {
    tool("get-released-module")
}

/// Runs one of the `tools/get-*` scripts and returns the path that it prints.
pub fn tool(script: &str) -> PathBuf {
    let output = Command::new(root().join("tools").join(script)).output().expect(script);
    assert!(output.status.success(), "tools/{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A child that is killed on drop. Its output goes to a file, whose end a failing test shows.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: `kill` takes no pointers, and the id stays our child's until it is waited for.
        assert_eq!(unsafe { libc::kill(self.pid() as libc::pid_t, signal) }, 0);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = &lines[lines.len().saturating_sub(20)..];
            eprintln!("--- {}\n{}", self.log.display(), end.join("\n"));
        }
    }
}
