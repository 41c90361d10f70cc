//! Runs the tool, the Makefile's demos, and an Envoy on what the tool prints.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Connection, Process, Request, free_port, module, root, tool, wait_until};

pub const TOOL: &str = env!("CARGO_BIN_EXE_tidegate");

/// One rule whose window cannot end during a test.
pub fn hourly(limit: u64) -> Value {
    json!({"name": "shop", "rules": [
        {"name": "all", "limits": [{"limit": limit, "window": "1h", "algorithm": "sliding_log"}]},
    ]})
}

/// The same in Redis, with a timeout that a busy machine can meet.
pub fn hourly_in_redis(limit: u64) -> Value {
    let mut policy = hourly(limit);
    policy["redis"] = json!({"cluster": "counters", "password_env": "SECRET", "timeout": "10s", "on_error": "reject"});
    policy
}

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn refusal(output: Output) -> String {
    assert!(!output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    String::from_utf8(output.stderr).unwrap()
}

pub fn run(command: &mut Command) -> String {
    stdout(command.output().unwrap())
}

pub fn try_render(target: &str, policy: &Value, flags: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    // The tool reads JSON as YAML, which has this character only as an escape.
    fs::write(&file, policy.to_string().replace('\u{7f}', r"\u007f")).unwrap();
    Command::new(TOOL).args(["render", target]).arg(file.path()).args(flags).output().unwrap()
}

/// What `render` prints, once `check` has found no error in it.
pub fn render(target: &str, policy: &Value, flags: &[&str]) -> String {
    let rendered = stdout(try_render(target, policy, flags));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &rendered).unwrap();
    let check = Command::new(TOOL).arg("check").arg(file.path()).output().unwrap();
    assert!(check.status.success(), "{check:?}\n{rendered}");
    rendered
}

pub fn statuses(port: u16, request: &Request, count: usize) -> Vec<u16> {
    (0..count).map(|_| Connection::open(port).send(request).status).collect()
}

pub fn listens(port: u16) -> bool {
    Connection::try_open(port).is_ok()
}

/// An Envoy on a rendered bootstrap.
pub struct Rendered {
    pub port: u16,
    pub admin_port: u16,
    pub process: Process,
    _folder: TempDir,
}

impl Rendered {
    pub fn start(policy: &Value, flags: &[&str]) -> Self {
        let module = module();
        Self::start_with(|ports| {
            render(
                "envoy",
                policy,
                &[ports, &["--module", module.to_str().unwrap()], flags].concat(),
            )
        })
    }

    /// `bootstrap` is given the flags that set free ports.
    pub fn start_with(bootstrap: impl FnOnce(&[&str]) -> String) -> Self {
        let (port, admin_port, folder) = (free_port(), free_port(), tempfile::tempdir().unwrap());
        let [listen, admin] = [port, admin_port].map(|port| format!("127.0.0.1:{port}"));
        fs::write(
            folder.path().join("envoy.yaml"),
            bootstrap(&["--listen", &listen, "--admin", &admin]),
        )
        .unwrap();
        let mut command = Command::new(tool("get-envoy"));
        command.current_dir(&folder).env("SECRET", "sesame");
        command.args("-c envoy.yaml -l warn --concurrency 2 --disable-hot-restart --file-flush-interval-msec 100".split(' '));
        let mut process = Process::spawn(&mut command, folder.path().join("envoy.log"));
        wait_until("Envoy to listen", || {
            assert!(!process.has_exited(), "Envoy did not start");
            listens(port)
        });
        Self { port, admin_port, process, _folder: folder }
    }
}

/// `make envoy-up` or `make fleet-up`, on free ports and in a folder of its own. Stopped on drop.
pub struct Demo {
    name: &'static str,
    pub ports: [u16; 2],
    pub admin_ports: [u16; 2],
    pub redis_port: u16,
    folder: TempDir,
}

impl Demo {
    pub fn new(name: &'static str) -> Self {
        let folder = tempfile::Builder::new().prefix("a demo ").tempdir().unwrap();
        let pair = || [free_port(), free_port()];
        Self { name, ports: pair(), admin_ports: pair(), redis_port: free_port(), folder }
    }

    fn policy(&self) -> PathBuf {
        self.folder.path().join("my policy.yaml")
    }

    /// Until this is called, the demo has its own policy.
    pub fn save_policy(&self, policy: impl ToString) {
        fs::write(self.policy(), policy.to_string()).unwrap();
    }

    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(self.name).join(name)
    }

    pub fn make(&self, action: &str) -> Output {
        let ([port, other_port], [admin, other_admin]) = (self.ports, self.admin_ports);
        let mut make = Command::new("make");
        // The module and the tool are built already, and other tests are using them.
        make.current_dir(root())
            .env_remove("MAKEFLAGS")
            .env_remove("POLICY")
            .args(["-o", "build", "-o", "tool"]);
        make.args(self.policy().exists().then(|| format!("POLICY={}", self.policy().display())));
        make.args([
            format!("{}-{action}", self.name),
            format!("TOOL={TOOL}"),
            format!("DEMOS={}", self.folder.path().display()),
            format!("PORT={port}"),
            format!("ADMIN_PORT={admin}"),
            format!("FLEET_PORTS={port},{other_port}"),
            format!("FLEET_ADMIN_PORTS={admin},{other_admin}"),
            format!("REDIS_PORT={}", self.redis_port),
        ]);
        make.output().unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        self.make("down");
    }
}
