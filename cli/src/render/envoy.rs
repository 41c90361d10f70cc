//! A complete Envoy bootstrap.

use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::json;
use tidegate::policy::Policy;

use super::cluster::{Endpoint, RedisOptions};
use super::yaml::{fill, json, optional, text};
use super::{Notes, STATS_TAGS, jwt_payload, password_variable};
use crate::policy_file::PolicyFile;

const UPSTREAM: &str = "tidegate_upstream";

#[derive(clap::Args)]
pub struct Options {
    /// Where Envoy finds the module [default: tidegate.wasm beside this tool]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    #[command(flatten)]
    proxy: Proxy,
    #[command(flatten)]
    jwt: Jwt,
}

/// The part of a bootstrap that is around the filters.
#[derive(clap::Args)]
pub struct Proxy {
    /// Where Envoy takes requests
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:10000")]
    pub listen: SocketAddr,
    /// Where Envoy serves its metrics and its admin pages
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9901")]
    pub admin: SocketAddr,
    /// The service to protect [default: Envoy answers 200 by itself]
    #[arg(long, value_name = "HOST:PORT")]
    pub upstream: Option<Endpoint>,
    #[command(flatten)]
    pub trust: Trust,
    #[command(flatten)]
    pub redis: RedisOptions,
}

/// Who may say what the client's address is.
#[derive(clap::Args, Default)]
#[group(multiple = false)]
pub struct Trust {
    /// How many balancers of yours add to X-Forwarded-For in front of the proxy, which must be reachable only through them
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub trusted_hops: Option<u32>,
    /// Believe X-Forwarded-For from this range of balancers; may be repeated
    #[arg(long, value_name = "CIDR")]
    pub trusted_cidr: Vec<IpNet>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For a policy that reads JWT claims")]
struct Jwt {
    /// Verify tokens with the keys in this JSON Web Key Set, a file of the proxy's
    #[arg(long, value_name = "FILE", requires = "jwt_issuer")]
    jwks: Option<String>,
    /// The `iss` that a token must have
    #[arg(long, value_name = "ISSUER", requires = "jwks")]
    jwt_issuer: Option<String>,
    /// An `aud` that a token may have; may be repeated [default: any]
    #[arg(long, value_name = "AUDIENCE", requires = "jwks")]
    jwt_audience: Vec<String>,
}

pub fn render(file: &PolicyFile, options: &Options, notes: &mut Notes) -> Result<String> {
    let module = match &options.module {
        Some(module) => module.clone(),
        None => std::env::current_exe()?.with_file_name("tidegate.wasm"),
    };
    if options.module.is_none() && !module.is_file() {
        notes.push(format!(
            "there is no {}; run `tidegate module tidegate.wasm` to write the module, and add --module tidegate.wasm",
            module.display()
        ));
    }
    if let Some(variable) = password_variable(&file.policy) {
        notes.push(format!(
            "start Envoy with Redis's password in the variable {variable}, or Redis counts as down"
        ));
    }
    let filters = [options.jwt.filter(file, notes)?, filter(file, &module)?].concat();
    options.proxy.bootstrap(&file.policy, &filters, "", notes)
}

/// The HTTP filter, as an item of a list.
pub fn filter(file: &PolicyFile, module: &Path) -> Result<String> {
    let module = path::absolute(module)?;
    let module = module.to_str().with_context(|| format!("{} is not UTF-8", module.display()))?;
    let environment =
        optional(include_str!("templates/envoy-password.yaml"), password_variable(&file.policy));
    Ok(fill(
        include_str!("templates/envoy-filter.yaml"),
        &[
            ("name", &text(&file.policy.name)),
            ("module", &text(module)),
            ("environment", &environment),
            ("policy", &json(&file.json)),
        ],
    ))
}

impl Proxy {
    /// `filters` and `more_listeners` are items of lists.
    pub fn bootstrap(
        &self,
        policy: &Policy,
        filters: &str,
        more_listeners: &str,
        notes: &mut Notes,
    ) -> Result<String> {
        let upstream = self.upstream.as_ref().map(|upstream| upstream.http_cluster(UPSTREAM));
        let action = match upstream {
            Some(_) => fill(include_str!("templates/envoy-route.yaml"), &[("cluster", UPSTREAM)]),
            None => r#"direct_response: {status: 200, body: {inline_string: "ok\n"}}"#.into(),
        };
        let redis = self.redis.cluster(policy, &Endpoint::loopback(6379), notes)?;
        let clusters: String = (upstream.iter().chain(&redis))
            .map(|cluster| format!("\n- {}", cluster.replace('\n', "\n  ")))
            .collect();
        let clusters = if clusters.is_empty() { clusters } else { format!("clusters:{clusters}") };
        Ok(fill(
            include_str!("templates/envoy.yaml"),
            &[
                ("admin", &Endpoint::from(self.admin).address()),
                ("stats_tags", STATS_TAGS),
                ("listen", &Endpoint::from(self.listen).address()),
                ("client_address", &self.trust.client_address()),
                ("action", &action),
                ("filters", filters),
                ("more_listeners", more_listeners),
                ("clusters", &clusters),
            ],
        ))
    }
}

impl Trust {
    fn client_address(&self) -> String {
        if self.trusted_cidr.is_empty() {
            let hops = self.trusted_hops.unwrap_or(0).to_string();
            return fill(include_str!("templates/envoy-hops.yaml"), &[("hops", &hops)]);
        }
        let range = |range: &IpNet| {
            format!(
                "- {{address_prefix: \"{}\", prefix_len: {}}}\n",
                range.network(),
                range.prefix_len()
            )
        };
        let ranges: String = self.trusted_cidr.iter().map(range).collect();
        fill(include_str!("templates/envoy-ranges.yaml"), &[("ranges", &ranges)])
    }
}

impl Jwt {
    fn filter(&self, file: &PolicyFile, notes: &mut Notes) -> Result<String> {
        let payload = jwt_payload(file);
        let (Some(jwks), Some(issuer)) = (&self.jwks, &self.jwt_issuer) else {
            notes.extend(payload.map(|_| {
                "the policy reads JWT claims, and will find none until --jwks and --jwt-issuer say how to verify tokens".into()
            }));
            return Ok(String::new());
        };
        ensure!(payload.is_some(), "--jwks is given, but the policy has no jwt: source");
        let filter = fill(
            include_str!("templates/envoy-jwt.yaml"),
            &[
                ("issuer", &text(issuer)),
                ("audiences", &json(&json!(self.jwt_audience))),
                ("jwks", &text(jwks)),
                ("payload", &text(payload.unwrap_or_default())),
            ],
        );
        Ok(filter + "\n")
    }
}
