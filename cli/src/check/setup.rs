//! Ways in which the proxy around a valid policy defeats it.

use serde_json::Value;
use tidegate::policy::{Policy, SourceKind};

use super::address;
use super::plugin::{Host, Plugin};
use super::tree::{descendants, field, items, mentions};

/// `everything` is each document of each file that is being checked.
pub fn warnings(plugin: &Plugin, policy: &Policy, everything: &[&Value]) -> Vec<String> {
    let reads_claims =
        policy.sources().iter().any(|source| matches!(source.kind, SourceKind::Jwt(_)));
    let warnings = [
        reads_claims.then(|| claims(plugin.host, &policy.jwt_payload, everything)).flatten(),
        address::warning(plugin.host, policy, everything),
        direction(plugin.host).map(String::from),
        redis_cluster(plugin.host, policy, everything),
        password(plugin, policy),
    ];
    warnings.into_iter().flatten().collect()
}

fn claims(host: Host, payload: &str, everything: &[&Value]) -> Option<String> {
    const TOO_EARLY: &str =
        "the policy reads JWT claims before any token is verified, so it finds none";
    let keys: Vec<&str> = match host {
        Host::Envoy(chain) => {
            let (manager, position) = chain?;
            let earlier = &items(field(manager, "http_filters"))[..position];
            let verifiers: Vec<_> =
                earlier.iter().filter(|filter| mentions(filter, "jwt_authn")).collect();
            if verifiers.is_empty() {
                return Some(format!(
                    "{TOO_EARLY}; put envoy.filters.http.jwt_authn before this filter"
                ));
            }
            // Its providers are not in this file.
            if verifiers.iter().any(|filter| !field(filter, "config_discovery").is_null()) {
                return None;
            }
            let parts = verifiers.into_iter().flat_map(descendants);
            parts.filter_map(|part| field(part, "payload_in_metadata").as_str()).collect()
        }
        Host::Istio(spec) if spec["phase"] == "AUTHN" => {
            return Some(format!("{TOO_EARLY}; use `phase: AUTHZ`"));
        }
        Host::Istio(_) => vec!["payload"],
        Host::EnvoyGateway => {
            let policies =
                everything.iter().filter(|document| document["kind"] == "SecurityPolicy");
            let providers =
                policies.flat_map(|document| items(&document["spec"]["jwt"]["providers"]));
            let names: Vec<_> =
                providers.filter_map(|provider| provider["name"].as_str()).collect();
            Some(names).filter(|names| !names.is_empty())?
        }
    };
    match keys.first() {
        _ if keys.contains(&payload) => None,
        Some(key) => Some(format!(
            "the policy looks for JWT claims under \"{payload}\", but they are under \"{key}\"; set \"jwt_payload\": \"{key}\""
        )),
        None => Some(format!(
            "jwt_authn passes no claims on; give its provider `payload_in_metadata: {payload}`"
        )),
    }
}

/// A selector may choose gateways, which have no inbound side. With none, sidecars are chosen too.
fn direction(host: Host) -> Option<&'static str> {
    let Host::Istio(spec) = host else { return None };
    let is_aimed = ["selector", "targetRef", "targetRefs"].iter().any(|name| !spec[name].is_null());
    (!is_aimed && items(&spec["match"]).iter().all(|item| item["mode"].is_null())).then_some(
        "sidecars will limit their pods' own outgoing calls too; add `match: [{mode: SERVER}]`",
    )
}

fn redis_cluster(host: Host, policy: &Policy, everything: &[&Value]) -> Option<String> {
    let name =
        &policy.redis.as_ref().filter(|_| policy.rules.iter().any(|rule| rule.fleet))?.cluster;
    let parts: Vec<_> = everything.iter().flat_map(|document| descendants(document)).collect();
    let is_cluster = |part: &Value| {
        let signs = ["load_assignment", "eds_cluster_config", "connect_timeout", "upstream_config"];
        part["name"] == **name && signs.iter().any(|sign| !field(part, sign).is_null())
    };
    // Istio names its own clusters, such as outbound|6379||redis.default.svc.cluster.local.
    let patches_it = |part: &Value| {
        let target = &part["match"]["cluster"];
        target["name"] == **name
            || target["service"].as_str().is_some_and(|it| name.ends_with(&format!("|{it}")))
    };
    let mut definitions =
        parts.iter().filter(|part| is_cluster(part) || patches_it(part)).peekable();
    if definitions.peek().is_none() {
        let may_be_discovered = matches!(host, Host::Envoy(None))
            || parts.iter().any(|it| !field(it, "cds_config").is_null());
        return (!may_be_discovered).then(|| {
            format!("no cluster \"{name}\" with the TCP upstream is in these files, and Redis needs one; `tidegate render` prints it")
        });
    }
    (!definitions.any(|it| mentions(it, "upstreams.http.tcp"))).then(|| {
        format!("the cluster \"{name}\" would speak HTTP to Redis; give it the `upstream_config` envoy.upstreams.http.tcp, as `tidegate render` does")
    })
}

fn password(plugin: &Plugin, policy: &Policy) -> Option<String> {
    let variable = policy.redis.as_ref()?.password_env.as_ref()?;
    let (environment, place) = plugin.environment();
    let is_stripped = |entry: &Value| {
        variable.starts_with("ISTIO_META_")
            && entry["name"] == **variable
            && entry["valueFrom"] != "HOST"
    };
    let fix = if !plugin.lists_variable(variable) {
        format!("list it in {place}")
    } else if items(environment).iter().any(is_stripped) {
        "Istio removes the inline variables whose names start with ISTIO_META_, so rename it".into()
    } else {
        return None;
    };
    Some(format!(
        "the filter cannot see Redis's password in {variable}, so Redis counts as down; {fix}"
    ))
}
