//! Ordinary Python clients, unchanged.

use std::process::Command;

use crate::prelude::*;

/// Runs a script of `clients/` against the Envoy, and returns the JSON that it prints.
fn run(script: &str, envoy: &Envoy) -> Value {
    let output = Command::new("python3")
        .arg(root().join("tests/envoy/clients").join(script))
        .arg(envoy.port.to_string())
        .env("PYTHONPATH", tool("get-python-clients"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn urllib3_waits_as_told_and_passes_on_its_first_retry() {
    let limit = json!({"limit": 1, "window": "3s", "algorithm": "sliding_log"});
    let date = json!({"response": {"retry_after": "date"}});
    let envoy = serve([
        rule("seconds", limit.clone()),
        rule("date", limit).with(date),
        rule("never", json!({"limit": 0})),
    ]);
    let retried = json!({"status": 200, "retried_after": [429]});
    let expected =
        json!({"seconds": retried, "date": retried, "never": {"status": 429, "retried_after": []}});
    assert_eq!(run("urllib3_retry.py", &envoy), expected);
}

#[test]
fn a_grpc_call_over_the_limit_gets_resource_exhausted() {
    let rules = [
        rule("plain", hourly(1)),
        rule("custom", hourly(1)).with(json!({"response": {"status": 503}})),
    ];
    let calls = run("grpc_calls.py", &serve(rules));
    for service in ["plain", "custom"] {
        let (first, second) = (&calls[service][0], &calls[service][1]);
        assert_ne!(first["code"], "RESOURCE_EXHAUSTED", "{calls}");
        assert_eq!(second["code"], "RESOURCE_EXHAUSTED", "{calls}");
        let wait = second["metadata"]["retry-after"].as_str().and_then(|wait| wait.parse().ok());
        assert!(wait.is_some_and(|wait| nearly(3600).contains(&wait)), "{calls}");
    }
}
