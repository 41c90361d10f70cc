//! An Envoy Gateway EnvoyExtensionPolicy, and what goes with it.

use anyhow::Result;

use super::cluster::{Endpoint, RedisOptions};
use super::envoy::Trust;
use super::kubernetes::{self, Deployment, Resources, gateway_reference};
use super::yaml::{fill, json, optional, text};
use super::{Notes, STATS_TAGS, jwt_payload, password_variable};
use crate::policy_file::PolicyFile;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    deployment: Deployment,
    /// The Gateway's namespace
    #[arg(short, long, default_value = "default", value_parser = kubernetes::name)]
    namespace: String,
    /// The Gateway
    #[arg(long, value_name = "NAME", default_value = "eg", value_parser = kubernetes::name)]
    gateway: String,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    redis: RedisOptions,
}

pub fn render(file: &PolicyFile, options: &Options, notes: &mut Notes) -> Result<String> {
    let Options { deployment, namespace, gateway, trust, redis } = options;
    let resources = Resources { name: deployment.name(&file.policy), namespace };
    let gateway = gateway_reference(gateway);
    let password = password_variable(&file.policy);
    notes.extend(jwt_payload(file).map(|key| {
        format!("the policy reads JWT claims, so the Gateway needs a SecurityPolicy whose JWT provider is named \"{key}\"; for another name, set the policy's jwt_payload")
    }));

    let mut documents = vec![resources.one(
        include_str!("templates/gateway-extension.yaml"),
        &[
            ("gateway", &gateway),
            ("name", &text(&file.policy.name)),
            ("url", &deployment.image_url(notes)),
            ("pull_secret", &optional("{name: ${text}}", deployment.pull_secret.as_deref())),
            ("fail_open", &(!deployment.fail_closed).to_string()),
            ("environment", &optional("{hostKeys: [${text}]}", password)),
            ("policy", &json(&file.json)),
        ],
    )];
    documents.extend(forwarded_for(trust).map(|setting| {
        resources.one(
            include_str!("templates/gateway-client-address.yaml"),
            &[("gateway", &gateway), ("setting", &setting)],
        )
    }));
    let cluster = redis.cluster(&file.policy, &Endpoint::redis_service(namespace), notes)?;
    if let (Some(cluster), Some(redis)) = (cluster, &file.policy.redis) {
        notes.push("the Redis cluster needs extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration".into());
        documents.push(resources.one(
            include_str!("templates/gateway-redis.yaml"),
            &[("gateway", &gateway), ("name", &text(&redis.cluster)), ("cluster", &cluster)],
        ));
    }
    notes.extend(password.map(|_| {
        format!("Redis's password reaches Envoy once the Gateway refers to the EnvoyProxy {}, from the key `password` of the Secret tidegate-redis beside Envoy's pods; until then Redis counts as down", resources.name)
    }));
    notes.push(format!(
        "the EnvoyProxy {} adds to the settings of the GatewayClass, but replaces its `bootstrap`; if it has one, move the tag rules there",
        resources.name
    ));
    let secret = password.map(|variable| {
        fill(include_str!("templates/gateway-password.yaml"), &[("variable", &text(variable))])
    });
    documents.push(resources.one(
        include_str!("templates/gateway-proxy.yaml"),
        &[
            ("name", &resources.name),
            ("stats_tags", STATS_TAGS),
            ("password", &secret.unwrap_or_default()),
        ],
    ));
    Ok(documents.join("\n---\n"))
}

/// With none, Envoy Gateway takes the client's address from the connection.
fn forwarded_for(trust: &Trust) -> Option<String> {
    let ranges: String =
        trust.trusted_cidr.iter().map(|range| format!("\n- \"{}\"", range.trunc())).collect();
    let by_range = (!ranges.is_empty()).then(|| format!("trustedCIDRs:{ranges}"));
    by_range.or(trust.trusted_hops.map(|hops| format!("numTrustedHops: {hops}")))
}
