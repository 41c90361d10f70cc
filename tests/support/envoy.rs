//! A running Envoy.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Config, Connection, Process, Request, Response, tidegate, tool, wait_for};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| tool("get-envoy"));

/// Killed, with SIGKILL, on drop.
pub struct Envoy {
    pub port: u16,
    pub admin_port: u16,
    process: Process,
    folder: TempDir,
}

impl Envoy {
    /// Returns once the listener takes requests, or with the log of an Envoy that gave up.
    pub fn start(config: &Config) -> Result<Self, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("envoy.json"), config.to_bootstrap().to_string()).unwrap();
        for filter in &config.pushable {
            write_filter(folder.path(), filter);
        }
        let mut command = Command::new(config.program.as_ref().unwrap_or_else(|| &PROGRAM));
        command
            .current_dir(&folder)
            .envs(config.environment.iter().cloned())
            .args([
                "--config-path",
                "envoy.json",
                "--admin-address-path",
                "admin",
                "--disable-hot-restart",
            ])
            .args([
                "--log-level",
                "warn",
                "--component-log-level",
                "wasm:info",
                "--log-format",
                "[%l] %v",
            ])
            .args([
                "--file-flush-interval-msec",
                "100",
                "--concurrency",
                &config.workers.to_string(),
            ]);
        let mut process = Process::spawn(&mut command, folder.path().join("envoy.log"));

        let admin_port = wait_for("Envoy to start", || {
            if process.has_exited() {
                return Some(Err(process.log()));
            }
            let admin: SocketAddr =
                fs::read_to_string(folder.path().join("admin")).ok()?.trim().parse().ok()?;
            let stats = Request::get("/stats?filter=listener_manager.workers_started");
            let started = Connection::try_open(admin.port()).ok()?.try_send(&stats).ok()?;
            started.text().contains(": 1").then_some(Ok(admin.port()))
        })?;
        let mut envoy = Self { port: 0, admin_port, process, folder };
        if envoy
            .stats("extension_config_discovery.*update_rejected")
            .values()
            .any(|&count| count > 0)
        {
            return Err(envoy.log());
        }
        let listeners = envoy.admin("/listeners?format=json").json();
        let port =
            &listeners["listener_statuses"][0]["local_address"]["socket_address"]["port_value"];
        envoy.port = serde_json::from_value(port.clone()).expect("the listener's port");
        Ok(envoy)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Ends the process as a crash would.
    pub fn kill(&self) {
        self.process.signal(libc::SIGKILL);
    }

    /// Warnings and errors, and the filter's lines from `info` up, each as `[LEVEL] TEXT`.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// The access log, once it has at least this many lines.
    pub fn access_log(&self, lines: usize) -> Vec<String> {
        wait_for("the access log", || {
            let log = fs::read_to_string(self.folder.path().join("access.log")).ok()?;
            (log.matches('\n').count() >= lines).then(|| log.lines().map(String::from).collect())
        })
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.port)
    }

    /// Uses a new connection, so that a series of requests meets every worker.
    #[track_caller]
    pub fn send(&self, request: &Request) -> Response {
        self.connect().send(request)
    }

    pub fn admin(&self, path: &str) -> Response {
        Connection::open(self.admin_port).send(&Request::get(path))
    }

    /// The counters and gauges whose names contain a match of the regular expression.
    pub fn stats(&self, pattern: &str) -> BTreeMap<String, u64> {
        let pattern: String = form_urlencoded::byte_serialize(pattern.as_bytes()).collect();
        let text = self.admin(&format!("/stats?filter={pattern}")).text();
        let parse = |line: &str| {
            let (name, value) = line.rsplit_once(": ")?;
            Some((name.to_owned(), value.parse().ok()?))
        };
        text.lines().filter_map(parse).collect()
    }

    /// A counter or gauge by its whole name. One that does not exist yet is 0.
    pub fn stat(&self, name: &str) -> u64 {
        self.stats(name).get(name).copied().unwrap_or(0)
    }

    /// Replaces the pushable filter of the same name, and waits until every worker has it (true)
    /// or Envoy has refused it (false). Envoy ignores a filter that has not changed at all.
    #[must_use]
    pub fn push(&self, filter: &Value) -> bool {
        let name = filter["name"].as_str().unwrap();
        let count = |outcome| {
            self.stat(&format!("extension_config_discovery.http_filter.{name}.{outcome}"))
        };
        let [reloads, taken, refused] =
            ["config_reload", "update_success", "update_rejected"].map(count);
        write_filter(self.folder.path(), filter);
        wait_for("Envoy to read the new filter", || {
            if count("update_rejected") > refused {
                return Some(false);
            }
            (count("update_success") > taken && count("config_reload") > reloads).then_some(true)
        })
    }

    /// Replaces the policy of [`Config::with_policy`].
    #[track_caller]
    pub fn push_policy(&self, policy: impl Display) {
        assert!(self.push(&tidegate("tidegate", &policy)), "Envoy refused {policy}");
    }
}

fn write_filter(folder: &Path, filter: &Value) {
    let mut resource = filter.clone();
    resource["@type"] = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig".into();
    // Envoy notices only a file that is moved into place.
    let draft = folder.join("draft");
    fs::write(&draft, json!({"resources": [resource]}).to_string()).unwrap();
    fs::rename(draft, folder.join(format!("{}.filter.json", filter["name"].as_str().unwrap())))
        .unwrap();
}
