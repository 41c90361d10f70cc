//! Metrics and the access log.

use crate::bans::ban_after;
use crate::examples::example;
use crate::prelude::*;

/// Sends, in order: one that passes, two rejections, one under a ban, a 400, one that a shadow rule
/// would reject, and one that is held.
fn every_outcome(config: impl FnOnce(Config) -> Config) -> Envoy {
    let rules = [
        rule("api.v1", hourly(1)).with(ban_after(2)),
        rule("keyed", hourly(1)).with(json!({"on_missing_key": "reject"})),
        rule("trial", json!({"limit": 0})).with(json!({"mode": "shadow"})),
        rule("slow", hourly(1)).with(json!({"jitter": {"fraction": 1, "max_delay": "50ms"}})),
    ];
    // One worker writes the access log in order.
    let envoy = config(Config::with_policy(policy(rules)).workers(1)).start();
    let api = || call("api.v1", "secret-key");
    let requests =
        [api(), api(), api(), api(), Request::get("/keyed"), call("trial", "a"), call("slow", "a")];
    assert_eq!(
        requests.map(|request| envoy.send(&request).status),
        [200, 429, 429, 429, 400, 200, 200]
    );
    envoy
}

#[test]
fn prometheus_gets_policy_and_rule_as_labels() {
    let tags = example("stats-tags.yaml")["stats_config"].clone();
    let envoy = every_outcome(|config| config.bootstrap("stats_config", tags));
    envoy.expect_metric("rule.slow.allowed", 1);
    wait_until("memory to be reported", || envoy.metric("memory_bytes") > 0);
    let page = envoy.admin("/stats/prometheus?filter=tidegate").text();
    for line in [
        r#"tidegate_allowed{policy="test",rule="api_v1"} 1"#,
        r#"tidegate_rejected{policy="test",rule="api_v1"} 3"#,
        r#"tidegate_banned{policy="test",rule="api_v1"} 1"#,
        r#"tidegate_rejected{policy="test",rule="keyed"} 1"#,
        r#"tidegate_would_reject{policy="test",rule="trial"} 1"#,
        r#"tidegate_delayed{policy="test",rule="slow"} 1"#,
        r#"tidegate_evicted{policy="test"} 0"#,
        r#"tidegate_damaged_pages{policy="test"} 0"#,
        r#"tidegate_memory_limit_bytes{policy="test"} 67108864"#,
        "# TYPE tidegate_memory_bytes gauge",
        "# TYPE tidegate_cas_retries counter",
    ] {
        assert!(page.lines().any(|other| other == line), "no {line} in\n{page}");
    }
}

#[test]
fn the_access_log_names_the_deciding_rule() {
    let format = "%RESPONSE_CODE_DETAILS% %FILTER_STATE(wasm.tidegate_would_reject:PLAIN)% \
                  %FILTER_STATE(wasm.tidegate_delayed:PLAIN)%";
    let expected = [
        "direct_response - -",
        "tidegate_rate_limited[api.v1] - -",
        "tidegate_rate_limited[api.v1] - -",
        "tidegate_banned[api.v1] - -",
        "tidegate_bad_request[keyed] - -",
        "direct_response trial -",
        "direct_response - slow",
    ];
    assert_eq!(every_outcome(|config| config.access_log(format)).access_log(7), expected);
}

#[test]
fn a_rejection_counts_for_each_rule_that_had_no_room_and_for_no_other() {
    let envoy = serve(
        [("a", 2), ("b", 2), ("c", 9)]
            .map(|(name, limit)| rule("r", hourly(limit)).with(json!({"name": name}))),
    );
    assert_eq!(envoy.passes(&call("r", "u"), 5), 2);
    for (name, rejected) in [("a", 3), ("b", 3), ("c", 0)] {
        envoy.expect_metric(&format!("rule.{name}.rejected"), rejected);
        envoy.expect_metric(&format!("rule.{name}.allowed"), 2);
    }
}

#[test]
fn traffic_adds_no_log_line_and_no_metric() {
    let envoy = every_outcome(|config| config);
    envoy.expect_metric("rule.slow.allowed", 1);
    let (log, stats) = (envoy.log(), envoy.stats("wasmcustom").len());
    let requests = (0..500).map(|request| call("api.v1", request / 5));
    assert_eq!(passed(&in_turn(envoy.connect(), requests)), 100);
    assert_eq!((envoy.log(), envoy.stats("wasmcustom").len()), (log, stats));
    assert!(!envoy.log().contains("secret-key"));
}
