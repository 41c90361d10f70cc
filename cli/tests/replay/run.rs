//! Runs the tool in a folder of its own.

use std::fmt::Display;
use std::fs::{self, File};
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// 2025-01-29T00:00:00Z, in seconds.
pub const MIDNIGHT: u64 = 1_738_108_800;

/// A policy of one rule named `r`: these fields, over a limit of one request a minute.
pub fn one_rule(fields: Value) -> Value {
    let mut rule = json!({"name": "r", "limits": [{"limit": 1, "window": "1m"}]});
    rule.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!({"rules": [rule]})
}

/// A JSON Lines request at this many milliseconds past [`MIDNIGHT`].
pub fn request(millis: u64, ip: &str, mut fields: Value) -> String {
    fields["time"] = (MIDNIGHT as f64 + millis as f64 / 1e3).into();
    fields["ip"] = ip.into();
    format!("{fields}\n")
}

/// A folder with the files `policy` and `log`.
pub struct Replay(pub TempDir);

impl Replay {
    pub fn new(policy: impl Display, log: impl AsRef<[u8]>) -> Self {
        Self(tempfile::tempdir().unwrap()).file("policy", policy.to_string()).file("log", log)
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), contents).unwrap();
        self
    }

    /// Standard input is the file `log`.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        command.current_dir(&self.0).args(["replay", "policy"]).args(arguments);
        command.stdin(Stdio::from(File::open(self.0.path().join("log")).unwrap()));
        command
    }

    #[track_caller]
    pub fn stdout(&self, arguments: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn error(&self, arguments: &[&str]) -> String {
        let Output { status, stderr, .. } = self.command(arguments).output().unwrap();
        assert_eq!(status.code(), Some(1));
        String::from_utf8(stderr).unwrap()
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_str(&self.stdout(&["log", "--json"])).unwrap()
    }

    #[track_caller]
    pub fn decisions_for(&self, logs: &[&str]) -> Vec<Value> {
        let lines = self.stdout(&[logs, &["--decisions"]].concat());
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn decisions(&self) -> Vec<Value> {
        self.decisions_for(&["log"])
    }

    #[track_caller]
    pub fn page(&self) -> String {
        self.stdout(&["log", "--html", "page.html"]);
        fs::read_to_string(self.0.path().join("page.html")).unwrap()
    }
}

/// One field of each item.
pub fn column<'a>(items: impl IntoIterator<Item = &'a Value>, field: &str) -> Value {
    items.into_iter().map(|item| item[field].clone()).collect()
}
