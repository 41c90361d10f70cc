//! `check` on where addresses come from, and on what two filters share.

use serde_json::{Value, json};

use crate::{assert_warns, fleet_policy, render, run};

fn render_policy(target: &str, policy: &Value) -> String {
    let (passed, out, errors) = run(&format!("render {target} FILE"), policy);
    assert!(passed, "{errors}");
    out
}

#[track_caller]
fn assert_clean(contents: impl ToString) {
    let (passed, _, errors) = run("check --strict FILE", contents);
    assert!(passed, "{errors}");
}

fn by_address(name: &str, limit: u64) -> Value {
    json!({"name": name, "rules": {"name": "all", "limits": {"limit": limit, "window": "1m"}}})
}

const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";

fn bootstrap(policy: &Value) -> Value {
    serde_saphyr::from_str(&render_policy("envoy", policy)).unwrap()
}

/// Each target with Envoy's address taken from `CF-Connecting-IP`.
fn with_custom_header(policy: &Value) -> [String; 3] {
    let detectors = json!([{"name": "custom", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.http.original_ip_detection.custom_header.v3.CustomHeaderConfig",
        "header_name": "CF-Connecting-IP",
    }}]);
    let mut envoy = bootstrap(policy);
    let manager = envoy.pointer_mut(MANAGER).unwrap();
    manager["use_remote_address"] = false.into();
    manager["original_ip_detection_extensions"] = detectors.clone();
    let patch = format!("original_ip_detection_extensions: {detectors}");
    [
        envoy.to_string(),
        render_policy("istio --trusted-hops 1", policy).replace("xff_num_trusted_hops: 1", &patch),
        render_policy("envoy-gateway --trusted-hops 1", policy)
            .replace("xForwardedFor", "customHeader")
            .replace("numTrustedHops: 1", "name: CF-Connecting-IP"),
    ]
}

#[test]
fn an_address_from_a_custom_header_draws_the_client_ip_setting() {
    let mut policy = by_address("shop", 1);
    for contents in with_custom_header(&policy) {
        assert_warns(contents, r#""client_ip": {"from": "header:cf-connecting-ip"}"#);
    }
    policy["client_ip"] = json!({"from": "header:cf-connecting-ip"});
    with_custom_header(&policy).into_iter().for_each(assert_clean);
}

#[test]
fn a_trusted_address_that_ends_forwarded_for_draws_a_warning() {
    let policy = by_address("shop", 1);
    for (target, good, bad, expected) in [
        ("istio --sidecar", "skip_xff_append: false", "", "skip_xff_append: false"),
        (
            "envoy-gateway",
            "numTrustedHops: 1",
            "{numTrustedHops: 1, disableXForwardedForAppend: true}",
            "disableXForwardedForAppend",
        ),
    ] {
        let rendered = render_policy(&format!("{target} --trusted-hops 1"), &policy);
        assert_clean(&rendered);
        assert_warns(rendered.replace(good, bad), expected);
    }
}

/// One Envoy with two filters, in the same chain or in a listener each.
fn two_filters(first: &Value, second: &Value, in_one_chain: bool) -> Value {
    let (mut envoy, other) = (bootstrap(first), bootstrap(second));
    let list = match in_one_chain {
        true => format!("{MANAGER}/http_filters"),
        false => "/static_resources/listeners".into(),
    };
    let added = other.pointer(&list).unwrap()[0].clone();
    envoy.pointer_mut(&list).unwrap().as_array_mut().unwrap().insert(0, added);
    envoy
}

fn two_plugins(first: (&str, &Value), second: (&str, &Value)) -> String {
    [first, second].map(|(target, policy)| render_policy(target, policy)).join("---\n")
}

#[test]
fn filters_that_share_counters_by_accident_draw_a_warning() {
    let (five, nine) = (by_address("shop", 5), by_address("shop", 9));
    let differ = "although the rules differ; give one policy another `name`";
    assert_warns(two_filters(&five, &nine, false), differ);
    assert_warns(two_filters(&five, &five, true), "counted twice");
    assert_warns(two_plugins(("istio --name a", &five), ("istio --name b", &nine)), differ);

    let [fleet_five, fleet_nine] = [five, nine].map(|mut policy| {
        policy["redis"] = json!({"cluster": "redis"});
        policy
    });
    assert_warns(two_plugins(("istio", &fleet_five), ("envoy-gateway", &fleet_nine)), differ);
}

#[test]
fn filters_that_share_counters_on_purpose_or_not_at_all_are_clean() {
    let (five, nine) = (by_address("shop", 5), by_address("shop", 9));
    assert_clean(two_filters(&five, &five, false));
    assert_clean(two_filters(&five, &by_address("other", 9), true));
    assert_clean(two_filters(&five, &nine, true).to_string().replacen(
        "\"vm_id\":\"",
        "\"vm_id\":\"x",
        1,
    ));
    for (first, second) in [
        ("envoy", "envoy"),
        ("istio", "istio"),
        ("istio --sidecar -n a", "istio --sidecar -n b"),
        ("istio --name a --selector app=a", "istio --name b --selector app=b"),
        ("envoy-gateway --name a --gateway a", "envoy-gateway --name b --gateway b"),
    ] {
        assert_clean(two_plugins((first, &five), (second, &nine)));
    }
}

#[test]
fn a_password_that_istio_would_hide_draws_a_warning() {
    let both = two_plugins(("istio", &by_address("early", 1)), ("istio", &fleet_policy()));
    assert_warns(both, "list SECRET in vmConfig.env here too");
    let mut late = by_address("late", 1);
    late["redis"] = fleet_policy()["redis"].take();
    assert_clean(two_filters(&late, &by_address("early", 1), true));

    let inline = render("istio").replace("SECRET", "ISTIO_META_SECRET");
    assert_warns(inline.replace("valueFrom: HOST", "value: sesame"), "Istio removes");
}
