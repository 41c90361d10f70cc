//! Starts a demo: its Envoys, a Redis for a fleet, and the policy's watcher.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tidegate::policy::Policy;

use super::daemon::{self, Daemon};
use super::{examples, watch};
use crate::policy_file::{self, PolicyFile};
use crate::render::cluster::{Endpoint, RedisOptions};
use crate::render::envoy::{Proxy, Trust};
use crate::render::yaml::fill;
use crate::terminal;

/// The demo's Redis is its own, so a policy that sends a password needs no real secret.
const PASSWORD: &str = "demo";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    sources: watch::Sources,
    /// The Envoy program
    #[arg(long, value_name = "FILE")]
    envoy: PathBuf,
    /// A port for each Envoy
    #[arg(long, required = true, value_delimiter = ',', value_parser = port())]
    ports: Vec<u16>,
    /// An admin port for each Envoy
    #[arg(long, required = true, value_delimiter = ',', value_parser = port())]
    admin_ports: Vec<u16>,
    /// A service of yours, in place of the demo's backend
    #[arg(long, value_name = "HOST:PORT")]
    upstream: Option<Endpoint>,
    /// The Redis or Valkey program, for a fleet
    #[arg(long, value_name = "FILE", requires = "redis_port")]
    redis_server: Option<PathBuf>,
    #[arg(long, requires = "redis_server", value_parser = port())]
    redis_port: Option<u16>,
}

fn port() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..)
}

pub fn run(folder: &Path, options: &Options) -> Result<()> {
    let file = policy_file::load(&options.sources.policy)?;
    match (&file.policy.redis, &options.redis_server) {
        (Some(_), None) => {
            bail!("this policy keeps its counters in Redis; run it with `make fleet-up`")
        }
        (None, Some(_)) => {
            bail!(r#"a fleet's policy needs a name and "redis": {{"cluster": "redis"}}"#)
        }
        _ => {}
    }
    ensure!(options.ports.len() == options.admin_ports.len(), "give as many admin ports as ports");
    daemon::stop_all(folder)?;
    check_ports(options)?;
    fs::create_dir_all(folder)?;
    if let Err(error) = start(folder, options, &file) {
        daemon::stop_all(folder)?;
        return Err(error);
    }
    announce(folder, options, &file)
}

/// Envoy would share a port with another Envoy in silence, so its own failure cannot be relied on.
fn check_ports(options: &Options) -> Result<()> {
    let (port, admin) = match options.redis_server {
        Some(_) => ("FLEET_PORTS", "FLEET_ADMIN_PORTS"),
        None => ("PORT", "ADMIN_PORT"),
    };
    let settings = [
        (port, &*options.ports),
        (admin, &options.admin_ports),
        ("REDIS_PORT", options.redis_port.as_slice()),
    ];
    let mut held = Vec::new();
    for (variable, ports) in settings {
        for &port in ports {
            held.push(match TcpListener::bind(loopback(port)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    bail!("port {port} is taken; stop what uses it, or give make another as {variable}=")
                }
                bound => bound.with_context(|| format!("cannot listen on port {port}"))?,
            });
        }
    }
    Ok(())
}

fn start(folder: &Path, options: &Options, file: &PolicyFile) -> Result<()> {
    watch::publish(folder, file, &options.sources.module)?;
    if let (Some(program), Some(port)) = (&options.redis_server, options.redis_port) {
        start_redis(folder, program, port, &file.policy)?;
    }
    let mut envoys = Vec::new();
    for (&port, &admin_port) in options.ports.iter().zip(&options.admin_ports) {
        envoys.push(start_envoy(folder, options, &file.policy, port, admin_port)?);
    }
    for (envoy, &admin_port) in envoys.iter_mut().zip(&options.admin_ports) {
        envoy.wait_until_ready(|| is_one(admin_port, "listener_manager.workers_started"))?;
        if !is_one(admin_port, "http_filter.tidegate.config_reload") {
            return Err(envoy.failure("did not load the filter"));
        }
    }

    let mut watcher = Command::new(std::env::current_exe()?);
    watcher
        .args(["demo", "--folder"])
        .arg(folder)
        .arg("watch")
        .arg(path::absolute(&options.sources.policy)?);
    watcher.arg("--module").arg(path::absolute(&options.sources.module)?);
    // Whoever reads a pipe would wait for the watcher to close it.
    let terminal = if io::stdout().is_terminal() { Stdio::inherit() } else { Stdio::null() };
    Daemon::start(folder, "policy", &mut watcher, terminal).map(drop)
}

fn start_redis(folder: &Path, program: &Path, port: u16, policy: &Policy) -> Result<()> {
    let mut command = Command::new(path::absolute(program)?);
    command.args([
        "--bind",
        "127.0.0.1",
        "--port",
        &port.to_string(),
        "--save",
        "",
        "--logfile",
        "redis.log",
    ]);
    if let Some(redis) = policy.redis.as_ref().filter(|redis| redis.password_env.is_some()) {
        let user = redis.username.as_deref().unwrap_or("default");
        command.args(["--user", user, "on", &format!(">{PASSWORD}"), "~*", "+@all"]);
    }
    Daemon::start(folder, "redis", &mut command, Stdio::null())?
        .wait_until_ready(|| TcpStream::connect(loopback(port)).is_ok())
}

fn start_envoy(
    folder: &Path,
    options: &Options,
    policy: &Policy,
    port: u16,
    admin_port: u16,
) -> Result<Daemon> {
    let (upstream, backend) = match &options.upstream {
        Some(upstream) => (upstream.clone(), String::new()),
        None => {
            let free = Endpoint::from(TcpListener::bind(loopback(0))?.local_addr()?);
            let backend = fill(include_str!("backend.yaml"), &[("address", &free.address())]);
            (free, backend)
        }
    };
    let proxy = Proxy {
        listen: loopback(port),
        admin: loopback(admin_port),
        upstream: Some(upstream),
        trust: Trust::default(),
        redis: RedisOptions { redis: options.redis_port.map(Endpoint::loopback), redis_ca: None },
    };
    let name = format!("envoy-{port}");
    let bootstrap = proxy.bootstrap(
        policy,
        include_str!("discovered-filter.yaml"),
        &backend,
        &mut Vec::new(),
    )?;
    fs::write(folder.join(format!("{name}.yaml")), bootstrap)?;

    let mut command = Command::new(path::absolute(&options.envoy)?);
    command.args([
        "--config-path",
        &format!("{name}.yaml"),
        "--service-node",
        &name,
        "--service-cluster",
        "demo",
    ]);
    command.args([
        "--concurrency",
        "2",
        "--disable-hot-restart",
        "--file-flush-interval-msec",
        "200",
    ]);
    command.args(["--log-level", "warn", "--component-log-level", "wasm:info"]);
    command.envs(
        policy
            .redis
            .iter()
            .flat_map(|redis| &redis.password_env)
            .map(|variable| (variable, PASSWORD)),
    );
    let access_log = File::create(folder.join(format!("access-{port}.log")))?;
    Daemon::start(folder, &name, &mut command, access_log.into())
}

/// Asks the admin port, because a request to the demo itself would be counted.
fn is_one(admin_port: u16, stat: &str) -> bool {
    let ask = || -> io::Result<String> {
        let mut stream = TcpStream::connect(loopback(admin_port))?;
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        write!(
            stream,
            "GET /stats?filter={stat} HTTP/1.1\r\nhost: admin\r\nconnection: close\r\n\r\n"
        )?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    ask().is_ok_and(|answer| answer.contains(&format!("{stat}: 1")))
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn announce(folder: &Path, options: &Options, file: &PolicyFile) -> Result<()> {
    let shown = |path: &Path| terminal::Text(&path.to_string_lossy()).to_string();
    let mut out = io::stdout().lock();
    writeln!(out)?;
    for (port, admin_port) in options.ports.iter().zip(&options.admin_ports) {
        let metrics = format!("http://127.0.0.1:{admin_port}/stats/prometheus?filter=wasmcustom");
        writeln!(out, "Tidegate is up on http://127.0.0.1:{port}, with metrics at {metrics}")?;
    }
    if let Some(port) = options.redis_port {
        writeln!(out, "Redis is on 127.0.0.1:{port}")?;
    }
    writeln!(out, "\n{}", examples::describe(file, &options.ports))?;
    writeln!(
        out,
        "Edit {} and save: it takes effect at once, and counters are kept.",
        shown(&options.sources.policy)
    )?;
    writeln!(out, "Logs are in {}; policy.log says why an edit is refused.", shown(folder))?;
    Ok(())
}
