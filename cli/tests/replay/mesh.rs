//! The logs of Istio and Envoy Gateway hold more, and less, than the filter sees.

use serde_json::{Value, json};

use crate::run::{Replay, column, one_rule};

/// The upstream cluster, then the upstream local, downstream local and downstream remote addresses.
type Hop = [&'static str; 4];

const CART: &str = "outbound|80||cart.shop.svc.cluster.local";
const INBOUND: Hop = ["inbound|8080||", "127.0.0.6:5000", "10.4.0.7:8080", "192.0.2.1:0"];
const OWN_CALL: Hop = [CART, "10.4.0.7:5001", "10.96.0.3:80", "10.4.0.7:5002"];
const OWN_CALL_FOR_A_CLIENT: Hop = [CART, "10.4.0.7:5001", "10.96.0.3:80", "192.0.2.1:0"];
const OWN_FAILED_CALL: Hop = ["PassthroughCluster", "-", "203.0.113.5:80", "10.4.0.7:5002"];
const GATEWAY: Hop = [CART, "10.4.0.2:5001", "10.4.0.2:8080", "192.0.2.1:5002"];

fn in_both_encodings(hops: &[Hop]) -> [String; 2] {
    let text = |hop: &Hop| {
        let start =
            r#"[2025-01-29T00:00:13.000Z] "GET / HTTP/1.1" 200 - via_upstream - "-" 0 1 2 2"#;
        format!(
            "{start} \"-\" \"curl\" \"id\" \"cart\" \"10.4.0.9:80\" {} - default\n",
            hop.join(" ")
        )
    };
    let json = |[cluster, upstream, local, remote]: &Hop| {
        let line = json!({
            "start_time": "2025-01-29T00:00:13Z", "path": "/", "upstream_cluster": cluster,
            "upstream_local_address": upstream, "downstream_local_address": local, "downstream_remote_address": remote,
        });
        format!("{line}\n")
    };
    [hops.iter().map(text).collect(), hops.iter().map(json).collect()]
}

#[test]
fn a_sidecars_outbound_lines_are_left_out_and_a_gateways_are_kept() {
    let sidecar = in_both_encodings(&[OWN_CALL_FOR_A_CLIENT, OWN_CALL, INBOUND, OWN_FAILED_CALL]);
    for (sidecar, gateway) in sidecar.iter().zip(in_both_encodings(&[GATEWAY, GATEWAY])) {
        let replay = Replay::new(one_rule(json!({})), sidecar).file("gateway", gateway);
        let report = replay.report();
        let skipped = &report["skipped"][0];
        assert_eq!([&report["requests"], &skipped["lines"], &skipped["first_line"]], [1, 3, 1]);
        assert!(skipped["reason"].as_str().unwrap().contains("outbound"));
        assert_eq!(report["rules"][0]["matched"], 1);
        assert_eq!(column(&replay.decisions_for(&["-", "gateway"]), "line"), json!([3, 1, 2]));
    }
}

#[test]
fn a_log_of_only_a_pods_own_calls_is_an_error() {
    for log in in_both_encodings(&[OWN_CALL]) {
        assert!(Replay::new(one_rule(json!({})), log).error(&["log"]).contains("outbound"));
    }
}

fn login_report(log: &str) -> Value {
    Replay::new(one_rule(json!({"match": {"path": "/api/login"}})), log).report()
}

#[test]
fn the_original_path_holds_over_the_rewritten_one() {
    for (fields, matched) in [
        (r#""path": "/login", "x-envoy-origin-path": "/api/login""#, 1),
        (r#""x-envoy-original-path": "/api/login", "path": "/login""#, 1),
        (r#""x-envoy-origin-path": "-", "path": "/api/login""#, 1),
        (r#""path": "/api/login", "x-envoy-origin-path": "/v1/login""#, 0),
    ] {
        let report = login_report(&format!("{{\"start_time\": 1, {fields}}}"));
        assert_eq!(report["rules"][0]["matched"], matched, "{fields}");
    }
}

#[test]
fn a_note_says_when_envoy_gateway_may_not_have_logged_the_original_path() {
    let notes = |service_time: Value| {
        let line = json!({"start_time": 1, "x-envoy-origin-path": "/login", "x-envoy-upstream-service-time": service_time});
        login_report(&line.to_string())["warnings"].to_string()
    };
    assert!(notes(Value::Null).contains("enableEnvoyHeaders"));
    assert_eq!(notes("4".into()), "[]");
}
