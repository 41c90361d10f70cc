//! One Envoy with a listener for each filter, so that all share one process and one core.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use crate::Bench;
use crate::common::load::{Load, Pace, Traffic};
use crate::common::machine;
use crate::common::support::{Config, Envoy};

/// The listener of the `Config` itself.
pub const MAIN: &str = "main";

/// How long Tidegate's stats may lag.
pub const STATS_LAG: Duration = Duration::from_millis(1_200);

pub struct Rig {
    pub envoy: Envoy,
    listeners: Value,
}

/// One worker, which answers 200 by itself.
pub fn one_worker() -> Config {
    Config::default().workers(1)
}

impl Rig {
    /// Beside the listener of `config` is a copy of it for each filter, under that filter's name.
    pub fn start(bench: &Bench, config: Config, filters: &[Value]) -> Result<Self> {
        let rig = Self::start_unpinned(bench, config, filters)?;
        machine::pin(&machine::threads(rig.envoy.pid())?, &[bench.cores.measured])?;
        Ok(rig)
    }

    pub fn start_unpinned(bench: &Bench, config: Config, filters: &[Value]) -> Result<Self> {
        let listener = |filter: &Value| {
            let copy =
                config.clone().filter(filter.clone()).listener("name", filter["name"].clone());
            let mut listener = copy.to_bootstrap()["static_resources"]["listeners"][0].take();
            listener["@type"] = "type.googleapis.com/envoy.config.listener.v3.Listener".into();
            listener
        };
        let file = tempfile::Builder::new().suffix(".json").tempfile()?;
        fs::write(
            &file,
            json!({"resources": filters.iter().map(listener).collect::<Vec<_>>()}).to_string(),
        )?;
        let source = json!({"lds_config": {"path_config_source": {"path": file.path()}}});

        let config = config.bootstrap("dynamic_resources", source);
        // Envoy compiles modules on all the cores that it has.
        let started = bench.cores.start_on(&bench.cores.all, || Envoy::start(&config))?;
        let envoy = started.map_err(|log| anyhow!("Envoy did not start:\n{log}"))?;
        let listeners = envoy.admin("/listeners?format=json").json()["listener_statuses"].take();
        Ok(Self { envoy, listeners })
    }

    pub fn load(
        &self,
        listener: &str,
        traffic: Traffic,
        in_flight: usize,
        pace: Pace,
    ) -> Result<Load> {
        let status = self
            .listeners
            .as_array()
            .into_iter()
            .flatten()
            .find(|status| status["name"] == listener);
        let status = status
            .with_context(|| format!("Envoy refused `{listener}`:\n{:.2000}", self.envoy.log()))?;
        let port = serde_json::from_value(
            status["local_address"]["socket_address"]["port_value"].clone(),
        )?;
        Load::connect(port, traffic, in_flight, pace)
    }

    pub fn threads(&self) -> Result<Vec<u32>> {
        machine::threads(self.envoy.pid())
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        machine::resident_bytes(self.envoy.pid())
    }
}
