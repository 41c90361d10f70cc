//! Real Envoy on a wall clock that the test sets, so that times are exact and a month takes no longer
//! than a second.

mod skew;
mod windows;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::prelude::*;

/// 31 January 2031, 12:00:00 UTC, in Unix seconds.
const START: u64 = 1_927_627_200;

static PRELOAD: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let scratch = TempDir::new_in(folder).unwrap();
    let (built, library) = (scratch.path().join("clock.so"), folder.join("clock.so"));
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Dwarnings", "-O", "-o"]).arg(&built);
    assert!(rustc.arg(root().join("tests/envoy/clock/preload.rs")).status().unwrap().success());
    std::fs::rename(built, &library).unwrap();
    library
});

struct Clock(TempDir);

impl Clock {
    /// Stands still at [`START`].
    fn stopped() -> Self {
        let clock = Self(TempDir::new().unwrap());
        clock.set(0.0);
        clock
    }

    /// Runs so many seconds ahead of the real one.
    fn skewed(seconds: i64) -> Self {
        let clock = Self(TempDir::new().unwrap());
        clock.write(true, seconds * 1000);
        clock
    }

    /// Stops the clock so many seconds after [`START`].
    fn set(&self, seconds: impl Into<f64>) {
        self.write(false, START as i64 * 1000 + (seconds.into() * 1000.0).round() as i64);
    }

    fn write(&self, running: bool, millis: i64) {
        let draft = self.0.path().join("draft");
        std::fs::write(&draft, [running.into(), millis].map(i64::to_ne_bytes).concat()).unwrap();
        std::fs::rename(draft, self.0.path().join("time")).unwrap();
    }

    fn drive(&self, config: Config) -> Config {
        config
            .env("LD_PRELOAD", PRELOAD.to_str().unwrap())
            .env("TEST_CLOCK", self.0.path().join("time").to_str().unwrap())
    }
}

fn serve_stopped(rules: impl IntoIterator<Item = Value>) -> (Clock, Envoy) {
    let clock = Clock::stopped();
    let envoy = clock.drive(Config::with_policy(policy(rules))).start();
    (clock, envoy)
}
