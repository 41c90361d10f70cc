//! The dashboard, the alerts and the relabelling, in a real Prometheus.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Demo, hourly, hourly_in_redis, statuses, stdout};
use crate::support::{
    Config, Connection, Process, Request, free_port, root, tool, wait_for, wait_until,
};

struct Prometheus {
    port: u16,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// Scrapes an Envoy with a job that has these settings too.
    fn start(admin_port: u16, mut job: Value) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        job["job_name"] = "envoy".into();
        job["metrics_path"] = "/stats/prometheus".into();
        job["static_configs"] = json!([{"targets": [format!("127.0.0.1:{admin_port}")]}]);
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [root().join("envoy/prometheus-alerts.yaml")],
            "scrape_configs": [job],
        });
        fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = Command::new(tool("get-prometheus"));
        command
            .current_dir(&folder)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let process = Process::spawn(&mut command, folder.path().join("log"));
        wait_for("Prometheus to start", || {
            let ready =
                Connection::try_open(port).ok()?.try_send(&Request::get("/-/ready")).ok()?;
            (ready.status == 200).then_some(())
        });
        Self { port, _process: process, _folder: folder }
    }

    fn wait_for_series(&self, query: &str) {
        let query_string =
            form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        wait_until(query, || {
            let answer = Connection::open(self.port)
                .send(&Request::get(format!("/api/v1/query?{query_string}")));
            assert_eq!(answer.status, 200, "{query}: {answer:?}");
            answer.json()["data"]["result"][0].is_object()
        });
    }
}

fn read(name: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(root().join("envoy").join(name)).unwrap()).unwrap()
}

fn queries(groups: &Value, items: &str) -> Vec<String> {
    let items =
        groups.as_array().unwrap().iter().flat_map(|group| group[items].as_array().unwrap());
    items.map(|item| item["expr"].as_str().unwrap().into()).collect()
}

#[test]
fn every_query_finds_the_demos_series_and_an_outage_raises_its_alert() {
    let demo = Demo::new("fleet");
    demo.save_policy(hourly_in_redis(1));
    stdout(demo.make("up"));
    let prometheus = Prometheus::start(demo.admin_ports[0], json!({}));
    assert_eq!(statuses(demo.ports[0], &Request::get("/"), 2), [200, 429]);

    let panels = queries(&read("grafana-dashboard.json")["panels"], "targets");
    let alerts = queries(&read("prometheus-alerts.yaml")["groups"], "rules");
    assert!(!panels.is_empty() && !alerts.is_empty());
    for query in panels {
        prometheus
            .wait_for_series(&query.replace("$policy", "shop").replace("$__rate_interval", "5m"));
    }
    for query in alerts {
        // With `bool` a comparison gives a series whether it holds or not, provided that its metrics exist.
        prometheus.wait_for_series(&query.replace("> ", "> bool "));
    }

    let redis =
        redis::Client::open(format!("redis://:demo@127.0.0.1:{}", demo.redis_port)).unwrap();
    // The server leaves without an answer.
    let _ = redis::cmd("SHUTDOWN").exec(&mut redis.get_connection().unwrap());
    wait_until("the outage to show", || statuses(demo.ports[0], &Request::get("/"), 1) == [503]);
    prometheus.wait_for_series(r#"ALERTS{alertname="TidegateRedisFallback", policy="shop"}"#);
}

#[test]
fn relabelling_stands_in_for_the_tag_rules() {
    let envoy = Config::with_policy(hourly(1)).start();
    assert_eq!(statuses(envoy.port, &Request::get("/"), 3), [200, 429, 429]);
    let prometheus = Prometheus::start(envoy.admin_port, read("prometheus-relabel.yaml"));
    prometheus.wait_for_series(r#"tidegate_rejected{policy="shop", rule="all"} == 2"#);
    prometheus.wait_for_series(r#"tidegate_memory_limit_bytes{policy="shop"} == 64 * 1024 * 1024"#);
}
