//! The tool's `check`, `explain`, `module` and `schema`, as users run them.

mod module;
mod policies;
mod set_ups;

use std::process::Command;

use serde_json::{Value, json};

/// Runs a command in which the word `FILE` is a file that holds `contents`. Returns whether it
/// succeeded, its output and its errors.
fn run(command: &str, contents: impl ToString) -> (bool, String, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("FILE"), contents.to_string()).unwrap();
    let mut tool = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    let output = tool.current_dir(&folder).args(command.split(' ')).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.success(), out, errors)
}

fn assert_warns(contents: impl ToString, expected: &str) {
    let (passed, _, errors) = run("check FILE", contents);
    assert!(
        passed && errors.lines().count() == 1 && errors.contains(expected),
        "{expected}: {errors}"
    );
}

fn fleet_policy() -> Value {
    json!({
        "name": "shop",
        "redis": {"cluster": "redis", "password_env": "SECRET"},
        "rules": [{"name": "user", "key": "jwt:sub", "limits": {"limit": 5, "window": "1d"}}],
    })
}

const ENVOY: &str = "envoy --jwks keys.json --jwt-issuer me";

fn render(target: &str) -> String {
    let (passed, out, errors) = run(&format!("render {target} FILE"), fleet_policy());
    assert!(passed, "{errors}");
    out
}

#[test]
fn every_error_has_its_file_and_place() {
    let (passed, _, errors) = run("check FILE", "mode: loud\nrules:\n- name: a\n  limts: []\n");
    assert!(!passed && errors.lines().count() == 2, "{errors}");
    assert!(errors.contains("error: FILE: rules[0].limts: unknown field; did you mean `limits`?"));
    assert!(run("check FILE", "kind: Service").2.contains("holds no Tidegate policy"));
    let (passed, _, errors) = run("check FILE", render(ENVOY).replace("StringValue", "Struct"));
    assert!(
        !passed && errors.contains("http_filters[1].typed_config.config.configuration: @type"),
        "{errors}"
    );
}

#[test]
fn what_render_prints_is_clean() {
    let by_range = format!("{ENVOY} --trusted-cidr 10.0.0.0/8");
    for target in [
        ENVOY,
        &by_range,
        "istio",
        "istio --sidecar --traffic-extension",
        "istio --gateway g",
        "envoy-gateway",
    ] {
        let (passed, out, errors) = run("check --strict FILE", render(target));
        assert!(passed && out.contains("policy \"shop\" is valid"), "{target}: {errors}");
    }
}

#[test]
fn a_set_up_that_defeats_the_policy_draws_a_warning() {
    for (target, good, bad, expected) in [
        (ENVOY, "use_remote_address: true", "use_remote_address: false", "cannot be trusted"),
        (ENVOY, "upstreams.http.tcp", "upstreams.http.http", "would speak HTTP"),
        (ENVOY, "jwt_authn", "other", "before any token is verified"),
        (
            ENVOY,
            "payload_in_metadata: ",
            "payload_in_metadata: claims #",
            "\"jwt_payload\": \"claims\"",
        ),
        (ENVOY, "environment_variables", "#", "cannot see Redis's password"),
        ("istio", "phase: AUTHZ", "phase: AUTHN", "phase: AUTHZ"),
        ("istio --sidecar", "- mode: SERVER", "- ports: []", "outgoing calls"),
    ] {
        assert_warns(render(target).replace(good, bad), expected);
    }
}

#[test]
fn a_doubtful_rule_draws_a_warning() {
    for (fields, expected) in [
        ("key: 'header:k'", "chosen by the client"),
        ("match: {path: /up/a}", "exempt[0] covers"),
        ("match: {path: /a, path_prefix: /b}", "exclude each other"),
        (
            "match: {method: get}, overrides: {match: {method: put}, cost: 0}",
            "excludes this method",
        ),
        (
            "overrides: [{match: {host: '*.a'}, cost: 0}, {match: {host: b.a}, cost: 1}]",
            "overrides[1]: can never apply",
        ),
        ("overrides: {match: {path: /a}, limits: {limit: 9, window: month}}", "add `redis`"),
        ("match: {values: {'header:a': {regex: ^curl}}}", "anchored at one end"),
    ] {
        let rule = format!("{{name: a, limits: {{limit: 1, window: 1}}, {fields}}}");
        assert_warns(format!("exempt: {{path_prefix: /up}}\nrules: {rule}"), expected);
    }
}

#[test]
fn explain_gives_keys_limits_and_reasons() {
    let policy = "rules:
- {name: login, match: {method: POST}, limits: {limit: 5, window: 1m}}
- name: api
  match: {path_prefix: /api}
  key: [header:k, ip]
  limits: {limit: 1, window: 1s}
  overrides: {match: {values: {'jwt:plan': pro}}, limits: {limit: 9, window: 1h}}";
    let command =
        "explain FILE get https://a.example/api/x -H K:a\x1b --ip 192.0.2.7 --claim plan=pro";
    let expected = r#"api: applies
  overrides[0] matches
  key    header:k=a\u{1b}, ip=192.0.2.7
  limit  9 per 1h (fixed_window)

login: does not apply
  method is "GET", and must be "POST"
"#;
    assert_eq!(run(command, policy).1, expected);
}

#[test]
fn the_schema_describes_the_fields() {
    let schema: Value = serde_json::from_str(&run("schema", "").1).unwrap();
    assert_eq!(schema["$defs"]["rule"]["required"], json!(["name", "limits"]));
    assert_eq!(schema["$defs"]["limit"]["properties"]["algorithm"]["enum"][1], "sliding_log");
    assert!(schema["properties"]["exempt"]["description"].is_string());
}
