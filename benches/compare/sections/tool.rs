//! Each command of `dist/tidegate`, on one core.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::machine;
use crate::common::support::root;
use crate::figure::{Estimate, Figure, Target};
use crate::logs::{self, Format};
use crate::policies::{many_overrides, many_ranges, many_rules};
use crate::{Bench, Row};

const LINES: u64 = 1_000_000;

pub fn rows() -> Vec<Row> {
    let formats = [
        ("Common", Format::Common),
        ("Combined", Format::Combined),
        ("Envoy", Format::Envoy),
        ("Istio", Format::Istio),
        ("JSON Lines", Format::JsonLines),
    ];
    let mut rows = Vec::from(formats.map(|(name, format)| {
        Row::new(&format!("replay, {name}"), move |bench| replay(bench, format, false))
    }));
    rows.push(Row::new("replay, Combined in gzip", |bench| replay(bench, Format::Combined, true)));
    rows.push(Row::new("replay of 10,000,000 lines", long_replay));
    rows.push(Row::new("schema", |bench| {
        Ok(vec![Folder::new(&site())?.time(bench, &["schema"])?])
    }));
    let policies: [(_, fn() -> Value); 7] = [
        ("3 rules", site),
        ("1,000 rules", || many_rules(1_000)),
        ("10,000 rules", || many_rules(10_000)),
        ("10,000 CIDR ranges", || many_ranges(10_000)),
        ("100,000 CIDR ranges", || many_ranges(100_000)),
        ("10,000 overrides", || many_overrides(10_000)),
        ("100,000 overrides", || many_overrides(100_000)),
    ];
    rows.extend(policies.map(|(name, policy)| {
        Row::new(&format!("policy of {name}"), move |bench| commands(bench, &policy()))
    }));
    rows
}

fn site() -> Value {
    json!({"rules": [
        {"name": "address", "limits": {"limit": 300, "window": "1m"}},
        {
            "name": "login",
            "match": {"method": "POST", "path": "/login"},
            "limits": {"limit": 5, "window": "1m", "algorithm": "sliding_log"},
        },
        {
            "name": "api",
            "match": {"path_prefix": "/api"},
            "limits": {"limit": 10, "window": "1s", "algorithm": "token_bucket"},
        },
    ]})
}

fn replay(bench: &Bench, format: Format, gzip: bool) -> Result<Vec<Figure>> {
    let folder = Folder::new(&site())?;
    let log = File::create(folder.path().join("log"))?;
    if gzip {
        logs::write(format, LINES, GzEncoder::new(log, Compression::fast()))?;
    } else {
        logs::write(format, LINES, log)?;
    }
    let one_rule = json!({"rules": site()["rules"][0]});
    let speeds = [("one rule", one_rule), ("three rules", site())].map(|(name, policy)| {
        fs::write(folder.path().join("policy.json"), policy.to_string())?;
        let seconds = folder.median_seconds(bench, &["replay", "policy.json", "log", "--json"])?;
        folder.check_report(LINES)?;
        let speed = Figure::new(name, LINES as f64 / seconds, "lines/s");
        Ok(speed.target((!gzip).then_some(Target::AtLeast(1e6))))
    });
    speeds.into_iter().collect()
}

fn long_replay(bench: &Bench) -> Result<Vec<Figure>> {
    let folder = Folder::new(&site())?;
    let mut child = folder.spawn(bench, &["replay", "policy.json", "-", "--json"])?;
    let input = child.stdin.take().context("no standard input")?;
    let writer = thread::spawn(|| logs::write(Format::Combined, 10 * LINES, input));
    let mut peak = 0.0;
    // Linux keeps the peak, but only while the process lives.
    while let Ok(bytes) = machine::peak_resident_bytes(child.id()) {
        peak = bytes;
        thread::sleep(Duration::from_millis(5));
    }
    folder.wait(child)?;
    writer.join().ok().context("the log's writer panicked")??;
    folder.check_report(10 * LINES)?;
    Ok(vec![Figure::new("peak memory", peak / 1e6, "MB").target(Target::AtMost(512.0))])
}

fn commands(bench: &Bench, policy: &Value) -> Result<Vec<Figure>> {
    let folder = Folder::new(policy)?;
    let url = "https://shop.example/service7/items";
    let explain =
        ["explain", "policy.json", "GET", url, "-H", "x-api-key: key-7", "--ip", "10.0.0.1"];
    let commands: [&[&str]; 3] =
        [&["check", "policy.json"], &explain, &["render", "envoy", "policy.json"]];
    commands.into_iter().map(|arguments| folder.time(bench, arguments)).collect()
}

/// Where the tool runs. It holds `policy.json`, and the tool's `output` and `errors`.
struct Folder(TempDir);

impl Folder {
    fn new(policy: &Value) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("policy.json"), policy.to_string())?;
        Ok(Self(folder))
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn spawn(&self, bench: &Bench, arguments: &[&str]) -> Result<Child> {
        let mut command = Command::new(root().join("dist/tidegate"));
        command.args(arguments).current_dir(self.path()).stdin(Stdio::piped());
        command
            .stdout(File::create(self.path().join("output"))?)
            .stderr(File::create(self.path().join("errors"))?);
        bench
            .cores
            .start_on(&[bench.cores.measured], || command.spawn())?
            .context("cannot run dist/tidegate: run `make cli`")
    }

    fn wait(&self, mut child: Child) -> Result<()> {
        let status = child.wait()?;
        ensure!(
            status.success(),
            "{status}: {:.2000}",
            fs::read_to_string(self.path().join("errors"))?
        );
        Ok(())
    }

    fn median_seconds(&self, bench: &Bench, arguments: &[&str]) -> Result<f64> {
        let once = |_| {
            let start = Instant::now();
            self.wait(self.spawn(bench, arguments)?)?;
            Ok(start.elapsed().as_secs_f64())
        };
        Ok(Estimate::of((0..bench.rounds.div_ceil(27)).map(once).collect::<Result<Vec<_>>>()?)
            .median)
    }

    fn time(&self, bench: &Bench, arguments: &[&str]) -> Result<Figure> {
        Ok(Figure::new(arguments[0], self.median_seconds(bench, arguments)? * 1e3, "ms"))
    }

    fn check_report(&self, lines: u64) -> Result<()> {
        let report: Value = serde_json::from_slice(&fs::read(self.path().join("output"))?)?;
        ensure!(
            report["requests"] == lines,
            "replay found {} requests in {lines} lines",
            report["requests"]
        );
        let rules = report["rules"].as_array().context("the report has no rules")?;
        let worked = |rule: &Value| {
            rule["rejected"].as_u64() > Some(0) && rule["clients"].as_u64() > Some(1_000)
        };
        ensure!(rules.iter().all(worked), "a rule rejected nobody, or saw few clients");
        Ok(())
    }
}
