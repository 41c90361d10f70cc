//! The policies in `envoy/examples/` do what their README says.

use crate::credentials::{forged, jwt_authn, signed};
use crate::prelude::*;

pub fn example(file: &str) -> Value {
    serde_saphyr::from_str(
        &std::fs::read_to_string(root().join("envoy/examples").join(file)).unwrap(),
    )
    .unwrap()
}

/// Behind `jwt_authn` and one trusted hop, so that a test can be any user at any address.
fn run(file: &str) -> (Envoy, Backend) {
    let backend = Backend::start();
    let config =
        Config::default().filter(jwt_authn("payload")).filter(tidegate("tidegate", example(file)));
    (config.manager("xff_num_trusted_hops", 1).backend(&backend).start(), backend)
}

fn from(host: u8, request: Request) -> Request {
    request.header("x-forwarded-for", format!("192.0.2.{host}"))
}

#[test]
fn login_protection() {
    let (envoy, _backend) = run("login-protection.json");
    let login = |host| from(host, Request::post("/login"));
    assert_eq!(envoy.passes(&login(1), 20), 20);
    let guesses = [0; 14].map(|_| envoy.send(&login(1).header("x-status", "401")));
    assert_eq!(with_status(&guesses, 401), 5);
    assert_rejected(&guesses[13], "failed-logins", 1..=301);
    assert_rejected(&envoy.send(&login(1)), "failed-logins", nearly(3600));
    assert_eq!(envoy.passes(&login(2), 1), 1);
    assert_eq!(envoy.passes(&from(1, Request::post("/password-reset")), 5), 3);
}

#[test]
fn api_plans() {
    let (envoy, _backend) = run("api-plans.json");
    let on = |plan: &str| json!({"sub": plan, "plan": plan});
    assert_eq!(envoy.passes(&signed("/api/x", on("free")), 70), 60);
    assert_eq!(envoy.passes(&signed("/api/health", on("free")), 1), 1);
    assert_eq!(quota(&envoy.send(&signed("/api/x", on("pro")))), (600, 599));
    assert_eq!(
        quota(&envoy.send(&signed("/api/x", on("enterprise").with(json!({"per_minute": 900}))))),
        (900, 899)
    );
    assert_eq!(envoy.passes(&signed("/api/x", on("internal")), 70), 70);
    assert_eq!(quota(&envoy.send(&forged("/api/x", on("internal")))), (60, 59));
}

#[test]
fn llm_token_budget() {
    let (envoy, _backend) = run("llm-token-budget.json");
    let complete = |tokens| {
        let request = signed("/v1/completions", json!({"sub": "a"})).method("POST");
        envoy.send(&request.header("x-reply-x-tokens-used", tokens))
    };
    let response = complete("250");
    let remaining = ["requests", "tokens"]
        .map(|what| response.number(&format!("x-ratelimit-remaining-{what}")));
    assert_eq!(remaining, [59, 99_750]);
    assert_eq!(complete("99000").status, 200);
    assert_rejected(&complete("1"), "tokens", nearly(3600));
}

#[test]
fn slow_backend() {
    let (envoy, backend) = run("slow-backend.json");
    let report = |host| from(host, Request::get("/reports/1").header("x-hold", "1"));
    let start = Instant::now();
    let mut held = envoy.begin(&report(1), 4);
    backend.wait_for(4);
    crate::held::assert_paced(&backend, start, 50);
    assert_rejected(&envoy.send(&report(1)), "each-client", 1..=1);

    held.extend([2, 3].into_iter().flat_map(|host| envoy.begin(&report(host), 3)));
    backend.wait_for(10);
    let refused = envoy.send(&report(4));
    assert_eq!((refused.status, refused.number("retry-after")), (503, 1));
    backend.release();
    assert_eq!(passed(&finish(held)), 10);
}

#[test]
fn shadow_rollout() {
    let (envoy, _backend) = run("shadow-rollout.json");
    assert_eq!(envoy.passes(&Request::get("/"), 300), 300);
    wait_until("the metric", || {
        envoy.stat("wasmcustom.tidegate.policy.site.rule.proposed.would_reject") == 200
    });
    assert_rejected(&envoy.send(&Request::get("/")), "current", 1..=301);
}

#[test]
fn before_and_after_authentication() {
    let mut strict = jwt_authn("payload");
    strict["typed_config"]["rules"][0]["requires"] = json!({"provider_name": "test"});
    let envoy = Config::default()
        .filter(tidegate("before", example("before-authentication.json")))
        .filter(strict)
        .filter(tidegate("after", example("after-authentication.json")))
        .manager("xff_num_trusted_hops", 1)
        .start();
    let user = |host, name| from(host, signed("/", json!({"sub": name})));
    assert_eq!(quota(&envoy.send(&user(1, "a"))), (60, 59));
    assert_eq!(envoy.passes(&user(2, "a"), 70), 59);
    assert_eq!(envoy.passes(&user(2, "b"), 1), 1);

    let guesses = envoy.at_once(&from(3, forged("/", json!({"sub": "b"}))), 320);
    assert_eq!([401, 429].map(|status| with_status(&guesses, status)), [300, 20]);
    assert_eq!(quota(&envoy.send(&user(1, "b"))), (60, 58));
}
