//! `render envoy`, in real Envoy.

use std::fs;

use serde_json::{Value, json};

use crate::credentials::{forged, jwt_authn, signed};
use crate::harness::{Rendered, hourly, hourly_in_redis, refusal, statuses, try_render};
use crate::support::{Backend, Connection, Redis, Request, wait_for, wait_until};

fn forwarded(envoy: &Rendered, chains: &[&str]) -> Vec<u16> {
    let send = |chain| statuses(envoy.port, &Request::get("/").header("x-forwarded-for", chain), 1);
    chains.iter().flat_map(send).collect()
}

#[test]
fn it_limits_a_named_upstream_and_reports_in_the_log_and_the_metrics() {
    let backend = Backend::start();
    let envoy =
        Rendered::start(&hourly(2), &["--upstream", &format!("localhost:{}", backend.port)]);
    assert_eq!(statuses(envoy.port, &Request::get("/"), 3), [200, 200, 429]);
    assert_eq!(backend.received().len(), 2);

    let line: Value = wait_for("the rejection's log line", || {
        serde_json::from_str(
            envoy.process.log().lines().find(|line| line.contains("\"status\":429"))?,
        )
        .ok()
    });
    assert_eq!(
        (&line["details"], &line["ip"]),
        (&json!("tidegate_rate_limited[all]"), &json!("127.0.0.1"))
    );
    wait_until("the labelled metric", || {
        let metrics = Connection::open(envoy.admin_port).send(&Request::get("/stats/prometheus"));
        metrics.text().contains(r#"tidegate_rejected{policy="shop",rule="all"} 1"#)
    });
}

#[test]
fn a_caller_cannot_choose_its_address() {
    for flags in [&[][..], &["--trusted-cidr", "198.51.100.0/24"]] {
        let envoy = Rendered::start(&hourly(1), flags);
        assert_eq!(forwarded(&envoy, &["192.0.2.1", "192.0.2.2"]), [200, 429], "{flags:?}");
    }
}

#[test]
fn a_trusted_balancer_can_name_the_client_and_no_more() {
    for flags in [["--trusted-hops", "1"], ["--trusted-cidr", "127.0.0.0/8"]] {
        let envoy = Rendered::start(&hourly(1), &flags);
        let chains = ["192.0.2.1", "192.0.2.2", "203.0.113.9, 192.0.2.1"];
        assert_eq!(forwarded(&envoy, &chains), [200, 200, 429], "{flags:?}");
    }
}

#[test]
fn text_in_the_policy_reaches_the_filter_unchanged() {
    let body = "a: b\n---\n# $ \"'\\ %REQ(x)% é\u{85}\u{2028}\u{7f}\u{feff}😀";
    let mut policy = hourly(0);
    policy["response"] = json!({"body": body, "content_type": "text/plain"});
    let envoy = Rendered::start(&policy, &[]);
    assert_eq!(Connection::open(envoy.port).send(&Request::get("/")).text(), body);
}

#[test]
fn verified_claims_reach_the_policy_under_its_own_key() {
    let provider = &jwt_authn("unused")["typed_config"]["providers"]["test"];
    let jwks = tempfile::NamedTempFile::new().unwrap();
    fs::write(&jwks, provider["local_jwks"]["inline_string"].as_str().unwrap()).unwrap();
    let mut policy = hourly(1);
    policy["jwt_payload"] = "claims".into();
    policy["rules"][0]["key"] = "jwt:sub".into();
    let flags = [
        "--jwks",
        jwks.path().to_str().unwrap(),
        "--jwt-issuer",
        provider["issuer"].as_str().unwrap(),
    ];
    let envoy = Rendered::start(&policy, &flags);
    for user in ["a", "b"] {
        assert_eq!(statuses(envoy.port, &signed("/", json!({"sub": user})), 2), [200, 429]);
    }
    assert_eq!(statuses(envoy.port, &forged("/", json!({"sub": "c"})), 1), [401]);
    assert_eq!(statuses(envoy.port, &Request::get("/"), 2), [200, 429]);
}

#[test]
fn proxies_share_a_limit_over_tls_and_refuse_a_certificate_for_another_name() {
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["certificate", "key"].map(|name| folder.path().join(name).display().to_string());
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(&certificate, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let settings: Vec<_> =
        "--port 0 --tls-port PORT --tls-auth-clients no --requirepass sesame".split(' ').collect();
    let redis = Redis::start_with(
        &[&settings[..], &["--tls-cert-file", &certificate, "--tls-key-file", &key]].concat(),
    );

    let proxies = ["127.0.0.1", "localhost", "localhost"].map(|host| {
        let address = format!("{host}:{}", redis.port);
        Rendered::start(&hourly_in_redis(3), &["--redis", &address, "--redis-ca", &certificate])
    });
    let answers = proxies.each_ref().map(|envoy| statuses(envoy.port, &Request::get("/"), 2));
    assert_eq!(answers, [[503, 503], [200, 200], [200, 429]]);
}

#[test]
fn flags_that_would_do_nothing_or_cannot_be_read_are_refused() {
    for (flags, cause) in [
        (&["--redis", "cache:6379"][..], "the policy would not use it"),
        (&["--jwks", "keys.json", "--jwt-issuer", "me"], "no jwt: source"),
        (&["--upstream", "http://api:80"], "HOST:PORT with no scheme"),
        (&["--trusted-hops", "1", "--trusted-cidr", "10.0.0.0/8"], "cannot be used with"),
    ] {
        let message = refusal(try_render("envoy", &hourly(1), flags));
        assert!(message.contains(cause), "{message}");
    }
}
