//! Addresses, and the Envoy clusters that lead to them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Result, ensure};
use tidegate::policy::Policy;

use super::Notes;
use super::yaml::{fill, text};

#[derive(Clone)]
pub struct Endpoint {
    host: String,
    port: u16,
}

impl Endpoint {
    pub fn loopback(port: u16) -> Self {
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()
    }

    pub fn redis_service(namespace: &str) -> Self {
        Self { host: format!("redis.{namespace}.svc.cluster.local"), port: 6379 }
    }

    fn is_named(&self) -> bool {
        self.host.parse::<IpAddr>().is_err()
    }

    pub fn address(&self) -> String {
        format!("{{socket_address: {{address: {}, port_value: {}}}}}", text(&self.host), self.port)
    }

    /// `discovery` says how a host name is resolved, and `settings` are more of the cluster's fields.
    fn cluster(&self, name: &str, discovery: &str, settings: &str) -> String {
        let discovery = match self.is_named() {
            true => format!("type: {discovery}\ndns_lookup_family: V4_PREFERRED"),
            false => "type: STATIC".into(),
        };
        fill(
            include_str!("templates/cluster.yaml"),
            &[
                ("name", &text(name)),
                ("discovery", &discovery),
                ("address", &self.address()),
                ("settings", settings),
            ],
        )
    }

    pub fn http_cluster(&self, name: &str) -> String {
        self.cluster(name, "STRICT_DNS", include_str!("templates/cluster-http.yaml"))
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        let named = || {
            let (host, port) = written.rsplit_once(':')?;
            let is_name =
                host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
            (is_name && !host.is_empty())
                .then_some(Self { host: host.into(), port: port.parse().ok()? })
        };
        (written.parse::<SocketAddr>().ok().map(Self::from).or_else(named))
            .filter(|endpoint| endpoint.port != 0)
            .ok_or("write HOST:PORT with no scheme, such as api.internal:8080 or [::1]:8080")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "For a policy with `redis`")]
pub struct RedisOptions {
    /// Where Redis or Valkey listens [default: 127.0.0.1:6379 for Envoy, else the Service `redis` in the namespace]
    #[arg(long, value_name = "HOST:PORT")]
    pub redis: Option<Endpoint>,
    /// Use TLS, and check Redis's certificate against this file of the proxy's, such as /etc/ssl/certs/ca-certificates.crt
    #[arg(long, value_name = "FILE", requires = "redis")]
    pub redis_ca: Option<String>,
}

impl RedisOptions {
    /// The cluster that the policy names, if it names one.
    pub fn cluster(
        &self,
        policy: &Policy,
        usual: &Endpoint,
        notes: &mut Notes,
    ) -> Result<Option<String>> {
        let Some(redis) = &policy.redis else {
            ensure!(
                self.redis.is_none(),
                r#"--redis is given, but the policy would not use it; add "redis": {{"cluster": "redis"}} to the policy"#
            );
            return Ok(None);
        };
        let endpoint = self.redis.as_ref().unwrap_or_else(|| {
            notes.push(format!("Redis is taken to be at {usual}; say where it is with --redis"));
            usual
        });
        let tls = self.redis_ca.as_deref().map(|ca| tls(endpoint, ca)).unwrap_or_default();
        let settings = fill(include_str!("templates/cluster-redis.yaml"), &[("tls", &tls)]);
        // STRICT_DNS would spread the calls, and so the counts, over every address of the name.
        Ok(Some(endpoint.cluster(&redis.cluster, "LOGICAL_DNS", &settings)))
    }
}

fn tls(endpoint: &Endpoint, ca: &str) -> String {
    let host = text(&endpoint.host);
    let (sni, san_type) = if endpoint.is_named() { (&*host, "DNS") } else { ("", "IP_ADDRESS") };
    fill(
        include_str!("templates/cluster-tls.yaml"),
        &[("sni", sni), ("ca", &text(ca)), ("san_type", san_type), ("host", &host)],
    )
}
