//! An Istio WasmPlugin or TrafficExtension, and what goes with it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::cluster::{Endpoint, RedisOptions};
use super::kubernetes::{self, Deployment, Resources, gateway_reference};
use super::yaml::{fill, json, optional, text};
use super::{Notes, STATS_TAGS, jwt_payload, password_variable};
use crate::policy_file::PolicyFile;

/// Where Istio's `jwt_authn` puts verified claims.
const PAYLOAD: &str = "payload";

/// The contexts of an EnvoyFilter's patches. Sidecars and waypoints take the second.
const GATEWAY: &str = "GATEWAY";
const INBOUND: &str = "SIDECAR_INBOUND";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    deployment: Deployment,
    /// The namespace of the pods [default: `default` with --sidecar or --gateway, else istio-system]
    #[arg(short, long, value_parser = kubernetes::name)]
    namespace: Option<String>,
    /// Limit the requests that reach sidecars, instead of a gateway's
    #[arg(long)]
    sidecar: bool,
    /// A label of the pods; may be repeated [default: every sidecar in the namespace, or istio=ingressgateway]
    #[arg(long, value_name = "LABEL=VALUE", value_parser = label)]
    selector: Vec<(String, String)>,
    /// A Gateway API Gateway, which may be a waypoint, instead of pods by label
    #[arg(long, value_name = "NAME", value_parser = kubernetes::name, conflicts_with_all = ["sidecar", "selector"])]
    gateway: Option<String>,
    /// Write a TrafficExtension (Istio 1.30 and later) instead of a WasmPlugin
    #[arg(long)]
    traffic_extension: bool,
    /// How many proxies of yours add to X-Forwarded-For in front of these pods, which must be reachable only through them. For a sidecar or a waypoint, count the ingress gateway too
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    trusted_hops: Option<u32>,
    #[command(flatten)]
    redis: RedisOptions,
}

pub fn render(file: &PolicyFile, options: &Options, notes: &mut Notes) -> Result<String> {
    let is_ingress = !options.sidecar && options.gateway.is_none();
    let namespace =
        options.namespace.as_deref().unwrap_or(if is_ingress { "istio-system" } else { "default" });
    let resources = Resources { name: options.deployment.name(&file.policy), namespace };
    let mut documents = vec![options.extension(file, &resources, notes)?];

    let patches = options.patches(file, namespace, notes)?;
    if !patches.is_empty() {
        documents.push(resources.one(
            include_str!("templates/istio-envoy-filter.yaml"),
            &[("target", &options.target("workloadSelector:\n  labels:")), ("patches", &patches)],
        ));
    }
    // The pods that Istio makes for a Gateway take no bootstrap override.
    if options.gateway.is_none() {
        if is_ingress {
            notes.push(format!(
                "for labels on the metrics, annotate the pods with sidecar.istio.io/bootstrapOverride: {}; \
                 a gateway that istioctl installed ignores that until it has values.gateways.istio-ingressgateway.injectionTemplate=gateway",
                resources.name
            ));
        }
        documents.push(resources.one(
            include_str!("templates/istio-stats.yaml"),
            &[("name", &resources.name), ("stats_tags", STATS_TAGS)],
        ));
    }
    Ok(documents.join("\n---\n"))
}

impl Options {
    fn extension(
        &self,
        file: &PolicyFile,
        resources: &Resources,
        notes: &mut Notes,
    ) -> Result<String> {
        let payload = jwt_payload(file);
        ensure!(
            payload.is_none_or(|key| key == PAYLOAD),
            "jwt_payload: Istio puts verified claims under \"{PAYLOAD}\"; remove this setting from the policy"
        );
        notes.extend(payload.map(|_| {
            "the policy reads JWT claims, so these pods need a RequestAuthentication".into()
        }));
        let phase = match payload {
            Some(_) => "AUTHZ # after authentication, because the policy reads JWT claims",
            None => "AUTHN # before authentication, so that a flood costs little",
        };
        let password = password_variable(&file.policy);
        if let Some(variable) = password {
            notes.push(format!(
                "give the istio-proxy container Redis's password in the variable {variable}, or Redis counts as down"
            ));
            notes.push(format!(
                "before Envoy 1.39, plugins of one image share the environment of the first; list {variable} in the vmConfig.env of every Tidegate plugin on these pods, and restart them"
            ));
        }
        let module = fill(
            include_str!("templates/istio-module.yaml"),
            &[
                ("url", &self.deployment.image_url(notes)),
                ("pull_secret", &optional("${text}", self.deployment.pull_secret.as_deref())),
                (
                    "fail_strategy",
                    if self.deployment.fail_closed { "FAIL_RELOAD" } else { "FAIL_OPEN" },
                ),
                (
                    "environment",
                    &optional("vmConfig:\n  env:\n  - {name: ${text}, valueFrom: HOST}", password),
                ),
                ("policy", &json(&file.json)),
            ],
        );
        let (kind, module) = match self.traffic_extension {
            true => ("TrafficExtension", fill("wasm:\n  ${module}", &[("module", &module)])),
            false => ("WasmPlugin", module),
        };
        let inbound_only =
            "match:\n- mode: SERVER # or the pod's own calls to others would be limited too";
        Ok(resources.one(
            include_str!("templates/istio-extension.yaml"),
            &[
                ("kind", kind),
                ("target", &self.target("selector:\n  matchLabels:")),
                ("direction", if self.sidecar { inbound_only } else { "" }),
                ("phase", phase),
                ("module", &module),
            ],
        ))
    }

    fn patches(&self, file: &PolicyFile, namespace: &str, notes: &mut Notes) -> Result<String> {
        let mut patches = Vec::new();
        let usual = Endpoint::redis_service(namespace);
        if let Some(cluster) = self.redis.cluster(&file.policy, &usual, notes)? {
            patches.extend(self.contexts().iter().map(|context| {
                fill(
                    include_str!("templates/istio-patch-cluster.yaml"),
                    &[("context", context), ("cluster", &cluster)],
                )
            }));
        }
        if let Some(hops) = self.trusted_hops {
            if self.sidecar {
                notes.push(format!(
                    "the client is entry {hops} from the end of X-Forwarded-For; if requests come through an ingress gateway, --trusted-hops must count it too"
                ));
            }
            patches.extend(self.contexts().iter().map(|context| {
                fill(
                    include_str!("templates/istio-patch-hops.yaml"),
                    &[("context", context), ("setting", &trusted_hops(context, hops))],
                )
            }));
        }
        Ok(patches.join("\n"))
    }

    /// A Gateway may be an ingress or a waypoint. Each takes the patches of only one context.
    fn contexts(&self) -> &'static [&'static str] {
        match (self.sidecar, &self.gateway) {
            (true, _) => &[INBOUND],
            (false, Some(_)) => &[GATEWAY, INBOUND],
            (false, None) => &[GATEWAY],
        }
    }

    /// Chooses the proxies. Each kind of resource has its own `fields` above the labels.
    fn target(&self, fields: &str) -> String {
        let labels: BTreeMap<&str, &str> = match (&self.gateway, self.selector.is_empty()) {
            (Some(gateway), _) => return format!("targetRefs:\n- {}", gateway_reference(gateway)),
            (None, true) if self.sidecar => return String::new(),
            (None, true) => [("istio", "ingressgateway")].into(),
            (None, false) => {
                self.selector.iter().map(|(label, value)| (&**label, &**value)).collect()
            }
        };
        let line = |(label, value)| format!("\n    {}: {}", text(label), text(value));
        fields.to_owned() + &labels.into_iter().map(line).collect::<String>()
    }
}

/// Makes the client the entry of `X-Forwarded-For` that is `hops` from its end.
fn trusted_hops(context: &str, hops: u32) -> String {
    match (context, hops) {
        (GATEWAY, _) => format!("xff_num_trusted_hops: {hops}"),
        // Inbound listeners have `use_remote_address: false`, with which Envoy counts from 0.
        (_, 1) => include_str!("templates/istio-one-hop.yaml").into(),
        _ => format!("xff_num_trusted_hops: {}", hops - 1),
    }
}

fn label(written: &str) -> Result<(String, String)> {
    let is_plain = |part: &str| {
        part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/".contains(&byte))
    };
    let (label, value) = (written.split_once('='))
        .filter(|(label, value)| !label.is_empty() && is_plain(label) && is_plain(value))
        .context("write one LABEL=VALUE, such as app=shop, and repeat the flag for more")?;
    Ok((label.into(), value.into()))
}
