//! Replay decides as the filter does in real Envoy, from the logs that Envoy itself writes.

use serde_json::{Value, json};

use crate::run::Replay;
use crate::support::{Backend, Config, Request, Response};

const REQUESTS: usize = 400;

const ISTIO_FORMAT: &str = concat!(
    r#"[%START_TIME%] "%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%" %RESPONSE_CODE% "#,
    r#"%RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS% %CONNECTION_TERMINATION_DETAILS% "#,
    r#""%UPSTREAM_TRANSPORT_FAILURE_REASON%" %BYTES_RECEIVED% %BYTES_SENT% %DURATION% "#,
    r#"%RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" "%REQ(USER-AGENT)%" "#,
    r#""%REQ(X-REQUEST-ID)%" "%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%" %UPSTREAM_CLUSTER_RAW% "#,
    r#"%UPSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_REMOTE_ADDRESS% "#,
    r#"%REQUESTED_SERVER_NAME% %ROUTE_NAME%"#,
);

/// No window ends while the test runs, so no decision hangs on a millisecond.
fn policy() -> Value {
    let limit = |limit: u64, algorithm: &str| json!({"limit": limit, "window": "300d", "algorithm": algorithm});
    json!({
        "name": "both",
        "exempt": {"path": "/healthz"},
        "rules": [
            {"name": "address", "limits": {"limit": 35, "window": "200d", "align": "first_request"}},
            {
                "name": "login",
                "match": {"method": "POST", "path": "/login"},
                "limits": limit(2, "sliding_log"),
                "count": {"status": 401},
                "ban": {"after": 3, "within": "1d", "for": "301d"},
            },
            {
                "name": "api",
                "match": {"path_prefix": "/api"},
                "key": ["header:user-agent", "query:tenant"],
                "on_missing_key": "reject",
                "cost": {"from": "query:cost", "default": 1},
                "limits": limit(20, "token_bucket"),
                "overrides": {"match": {"host": "pro.example"}, "limits": limit(30, "token_bucket")},
            },
            {"name": "trial", "mode": "shadow", "limits": limit(3, "sliding_log")},
        ],
    })
}

fn random_request(random: &mut fastrand::Rng) -> Request {
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let target = pick(&[
        "/",
        "/healthz",
        "/login",
        "//LOGIN/",
        "/a/../login?x",
        "/api",
        "/api/x?tenant=a",
        "/api/x?tenant=%61&cost=3",
        "/api/\"y?tenant=a&tenant=b",
    ]);
    Request::new(pick(&["GET", "POST", "POST"]), target)
        .host(pick(&["shop.example", "PRO.example:8080"]))
        .header("user-agent", pick(&["one", "two \" \"2\""]))
        .header("x-status", pick(&["200", "401"]))
        .header(
            "x-forwarded-for",
            pick(&[
                "198.51.100.1",
                "198.51.100.2",
                "::ffff:198.51.100.2",
                "198.51.100.3",
                "198.51.100.4",
                "2001:db8::1",
                "2001:db8::2",
            ]),
        )
}

fn assert_same_decisions(policy: &Value, set_up: impl FnOnce(Config) -> Config) {
    let backend = Backend::start();
    // One worker, so that the log is in the order of the requests.
    let envoy = set_up(Config::with_policy(policy).workers(1).backend(&backend)).start();
    let mut random = fastrand::Rng::with_seed(5);
    let responses: Vec<Response> =
        (0..REQUESTS).map(|_| envoy.send(&random_request(&mut random))).collect();

    let log = envoy.access_log(REQUESTS);
    let decisions = Replay::new(policy, log.join("\n")).decisions();
    assert_eq!(decisions.len(), REQUESTS);
    for ((decision, response), line) in decisions.iter().zip(&responses).zip(&log) {
        let context = format!("{line}\n{decision}\n{response:?}");
        let number = |name| response.header(name).map(|_| response.number(name));
        assert_eq!(decision["allowed"], ![400, 429].contains(&response.status), "{context}");
        assert_eq!(decision["bad_request"].is_string(), response.status == 400, "{context}");
        assert_eq!(decision["remaining"].as_u64(), number("x-ratelimit-remaining"), "{context}");
        if response.status == 429 {
            assert_eq!(decision["rule"], response.json()["rule"], "{context}");
            // The log has the time at which the request began, a moment before the filter ran.
            let wait = decision["retry_after"].as_u64().unwrap();
            assert!(wait.abs_diff(response.number("retry-after")) <= 5, "{context}");
        }
    }
    for rule in ["address", "login", "api"] {
        let rejects =
            |decision: &Value| decision["rule"] == rule && decision["retry_after"].is_u64();
        assert!(decisions.iter().any(rejects), "{rule} never rejected");
    }
}

#[test]
fn from_envoys_default_log() {
    let log = json!({"@type": "type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog", "path": "./access.log"});
    let mut policy = policy();
    policy["client_ip"] = json!({"from": "header:x-forwarded-for"});
    assert_same_decisions(&policy, |config| {
        config
            .manager("skip_xff_append", true)
            .manager("access_log", json!([{"name": "file", "typed_config": log}]))
    });
}

#[test]
fn from_istios_default_log() {
    assert_same_decisions(&policy(), |config| {
        config.manager("xff_num_trusted_hops", 1).access_log(ISTIO_FORMAT)
    });
}
