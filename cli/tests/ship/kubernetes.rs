//! `render istio` and `render envoy-gateway`. With no cluster at hand, the parts that are Envoy's
//! own configuration run in real Envoy.

use serde_json::{Value, json};

use crate::credentials::{forged, jwt_authn, signed};
use crate::harness::{hourly, hourly_in_redis, refusal, render, statuses, try_render};
use crate::support::{Config, Redis, Request, tidegate, wait_until};

fn resources(target: &str, policy: &Value, flags: &str) -> Vec<Value> {
    let flags: Vec<_> = flags.split_whitespace().collect();
    serde_saphyr::from_multiple(&render(target, policy, &flags)).unwrap()
}

fn kinds(resources: &[Value]) -> Vec<&str> {
    resources.iter().map(|resource| resource["kind"].as_str().unwrap()).collect()
}

fn by_user(limit: u64) -> Value {
    let mut policy = hourly(limit);
    policy["rules"][0]["key"] = "jwt:sub".into();
    policy
}

/// The filter that Istio's agent makes of a WasmPlugin: a StringValue with sorted keys, no `vm_id`,
/// and only the variables that the plugin lists. So a new version of the resource keeps its VM.
fn as_istio_loads(plugin: &Value) -> Value {
    let mut policy = plugin["spec"]["pluginConfig"].clone();
    policy.sort_all_objects();
    let mut filter = tidegate("plugin", policy);
    let config = &mut filter["typed_config"]["config"];
    config["failure_policy"] = plugin["spec"]["failStrategy"].clone();
    if let Some(variables) = plugin["spec"]["vmConfig"]["env"].as_array() {
        assert!(variables.iter().all(|variable| variable["valueFrom"] == "HOST"));
        let names: Vec<_> = variables.iter().map(|variable| &variable["name"]).collect();
        config["vm_config"]["environment_variables"] = json!({"host_env_keys": names});
    }
    filter
}

/// The values of the patches that Istio gives a proxy in this context.
fn patches<'a>(envoy_filter: &'a Value, context: &str, apply_to: &str) -> Vec<&'a Value> {
    let all = envoy_filter["spec"]["configPatches"].as_array().unwrap().iter();
    all.filter(|patch| patch["match"]["context"] == context && patch["applyTo"] == apply_to)
        .map(|patch| &patch["patch"]["value"])
        .collect()
}

#[test]
fn a_plugin_loaded_as_istio_does_reads_claims_and_keeps_counters_across_versions() {
    let first = resources("istio", &by_user(1), "");
    assert_eq!(first[0]["spec"]["phase"], "AUTHZ");
    let bootstrap: Value =
        serde_saphyr::from_str(first[1]["data"]["custom_bootstrap.json"].as_str().unwrap())
            .unwrap();
    let envoy = Config::default()
        .bootstrap("stats_config", bootstrap["stats_config"].clone())
        .filter(jwt_authn("payload"))
        .pushable_filter(as_istio_loads(&first[0]))
        .start();
    let user = |name| signed("/", json!({"sub": name}));
    assert_eq!(statuses(envoy.port, &user("a"), 2), [200, 429]);
    assert_eq!(statuses(envoy.port, &user("b"), 2), [200, 429]);
    let forgeries = ["c", "d"].map(|name| envoy.send(&forged("/", json!({"sub": name}))).status);
    assert_eq!(forgeries, [200, 429]);

    assert!(envoy.push(&as_istio_loads(&resources("istio", &by_user(3), "")[0])));
    assert_eq!(statuses(envoy.port, &user("a"), 3), [200, 200, 429]);
    wait_until("the labelled metric", || {
        envoy
            .admin("/stats/prometheus")
            .text()
            .contains(r#"tidegate_allowed{policy="shop",rule="all"}"#)
    });
}

#[test]
fn the_patched_clusters_reach_one_redis_with_the_password() {
    let redis = Redis::start_with(&["--requirepass", "sesame"]);
    let (policy, flags) = (hourly_in_redis(3), format!("--redis 127.0.0.1:{}", redis.port));
    let (istio, gateway) =
        (resources("istio", &policy, &flags), resources("envoy-gateway", &policy, &flags));
    assert_eq!(kinds(&istio), ["WasmPlugin", "EnvoyFilter", "ConfigMap"]);
    assert_eq!(kinds(&gateway), ["EnvoyExtensionPolicy", "EnvoyPatchPolicy", "EnvoyProxy"]);
    assert_eq!(gateway[0]["spec"]["wasm"][0]["env"], json!({"hostKeys": ["SECRET"]}));

    let clusters = [
        &istio[1]["spec"]["configPatches"][0]["patch"]["value"],
        &gateway[1]["spec"]["jsonPatches"][0]["operation"]["value"],
    ];
    let answers = clusters.map(|cluster| {
        let config = Config::default().env("SECRET", "sesame").cluster(cluster.clone());
        let envoy = config.pushable_filter(as_istio_loads(&istio[0])).start();
        statuses(envoy.port, &Request::get("/"), 2)
    });
    assert_eq!(answers, [[200, 200], [200, 429]]);
}

#[test]
fn each_kind_of_istio_proxy_gets_the_redis_cluster_once() {
    // A waypoint takes new clusters only from the inbound context, and a sidecar from both of its own.
    for (flags, contexts) in [
        ("", &["GATEWAY"][..]),
        ("--gateway edge", &["GATEWAY"]),
        ("--gateway waypoint", &["SIDECAR_INBOUND"]),
        ("--sidecar", &["SIDECAR_INBOUND", "SIDECAR_OUTBOUND"]),
    ] {
        let envoy_filter = &resources("istio", &hourly_in_redis(1), flags)[1];
        let clusters =
            contexts.iter().flat_map(|context| patches(envoy_filter, context, "CLUSTER"));
        assert_eq!(clusters.map(|it| &it["name"]).collect::<Vec<_>>(), ["counters"], "{flags}");
    }
}

#[test]
fn trusted_hops_name_the_same_entry_on_every_kind_of_istio_proxy() {
    for (flags, context) in [
        ("--gateway edge", "GATEWAY"),
        ("--gateway waypoint", "SIDECAR_INBOUND"),
        ("--sidecar", "SIDECAR_INBOUND"),
    ] {
        for (hops, balancers) in [(1, ""), (2, ", 10.0.0.5")] {
            let rendered =
                resources("istio", &hourly(1), &format!("{flags} --trusted-hops {hops}"));
            let mut config = Config::default()
                .workers(1)
                .manager("use_remote_address", context == "GATEWAY")
                .filter(as_istio_loads(&rendered[0]));
            for patch in patches(&rendered[1], context, "NETWORK_FILTER") {
                for (field, value) in patch["typed_config"].as_object().unwrap() {
                    config = config.manager(field, value.clone());
                }
            }
            let envoy = config.start();
            let answers = ["192.0.2.1", "192.0.2.2", "203.0.113.9, 192.0.2.1"].map(|client| {
                let chain = format!("{client}{balancers}");
                envoy.send(&Request::get("/").header("x-forwarded-for", chain)).status
            });
            assert_eq!(answers, [200, 200, 429], "{flags} with {hops} hops");
        }
    }
}

#[test]
fn the_notes_say_what_the_default_gateway_needs_for_labelled_metrics() {
    let notes = String::from_utf8(try_render("istio", &hourly(1), &[]).stderr).unwrap();
    assert!(notes.contains("bootstrapOverride: tidegate-shop"), "{notes}");
    assert!(notes.contains("injectionTemplate=gateway"), "{notes}");
}

#[test]
fn the_envoy_proxy_adds_to_the_users_and_lets_pods_start_without_the_secret() {
    let proxy = &resources("envoy-gateway", &hourly_in_redis(1), "")[2]["spec"];
    assert_eq!(proxy["mergeType"], "StrategicMerge");
    let variable = &proxy["provider"]["kubernetes"]["envoyDeployment"]["container"]["env"][0];
    assert_eq!(variable["valueFrom"]["secretKeyRef"]["optional"], true);
}

#[test]
fn istio_flags_choose_the_proxies() {
    let ingress = &resources("istio", &hourly(1), "--image r.example/t:1")[0];
    assert_eq!(ingress["metadata"], json!({"name": "tidegate-shop", "namespace": "istio-system"}));
    assert_eq!(ingress["spec"]["selector"], json!({"matchLabels": {"istio": "ingressgateway"}}));
    assert_eq!(ingress["spec"]["phase"], "AUTHN");
    assert_eq!(ingress["spec"]["url"], "oci://r.example/t:1");

    let sidecar = resources(
        "istio",
        &hourly_in_redis(1),
        "--sidecar -n 123 --selector on=true --traffic-extension",
    );
    assert_eq!(kinds(&sidecar)[0], "TrafficExtension");
    assert_eq!(sidecar[0]["metadata"]["namespace"], "123");
    assert_eq!(sidecar[0]["spec"]["match"], json!([{"mode": "SERVER"}]));
    assert_eq!(sidecar[0]["spec"]["wasm"]["pluginConfig"], hourly_in_redis(1));
    assert_eq!(sidecar[1]["spec"]["workloadSelector"], json!({"labels": {"on": "true"}}));

    let gateway = resources("istio", &hourly(1), "--gateway edge --trusted-hops 2");
    assert_eq!(kinds(&gateway), ["WasmPlugin", "EnvoyFilter"]);
    assert!(gateway.iter().all(|resource| resource["spec"]["targetRefs"][0]["name"] == "edge"));
    assert_eq!(
        gateway[1]["spec"]["configPatches"][0]["patch"]["value"]["typed_config"]["xff_num_trusted_hops"],
        2
    );
}

#[test]
fn envoy_gateway_trusts_only_the_balancers_that_it_is_told_of() {
    assert_eq!(
        kinds(&resources("envoy-gateway", &hourly(1), "")),
        ["EnvoyExtensionPolicy", "EnvoyProxy"]
    );
    for (flags, setting) in [
        ("--trusted-hops 2", json!({"numTrustedHops": 2})),
        ("--trusted-cidr 10.1.2.3/8", json!({"trustedCIDRs": ["10.0.0.0/8"]})),
    ] {
        let traffic = &resources("envoy-gateway", &hourly(1), flags)[1];
        assert_eq!(traffic["spec"]["clientIPDetection"]["xForwardedFor"], setting);
    }
}

#[test]
fn text_in_the_policy_stays_text() {
    let mut policy = hourly(1);
    policy["rules"][0]["match"] =
        json!({"values": {"query:q": ["no", "1e3", "${metadata}", "\n---\nkind: x\u{85}"]}});
    assert_eq!(resources("istio", &policy, "")[0]["spec"]["pluginConfig"], policy);
    assert_eq!(resources("envoy-gateway", &policy, "")[0]["spec"]["wasm"][0]["config"], policy);
}

#[test]
fn what_istio_cannot_do_is_refused() {
    let mut policy = by_user(1);
    policy["jwt_payload"] = "mine".into();
    assert!(refusal(try_render("istio", &policy, &[])).contains("jwt_payload"));
    assert!(
        refusal(try_render("istio", &hourly(1), &["--name", "a\nb"])).contains("a Kubernetes name")
    );
    assert!(
        refusal(try_render("istio", &hourly(1), &["--image", "https://a/b"]))
            .contains("an image's name")
    );
}

#[test]
fn policies_whose_names_kubernetes_cannot_take_get_resources_of_their_own() {
    let names = ["a-b", "a_b", "A B"].map(|name| {
        let mut policy = hourly(1);
        policy["name"] = name.into();
        resources("istio", &policy, "")[0]["metadata"]["name"].as_str().unwrap().to_owned()
    });
    assert!(names.iter().all(|name| name.starts_with("tidegate-a-b")), "{names:?}");
    assert_eq!(std::collections::BTreeSet::from(names).len(), 3);
}
