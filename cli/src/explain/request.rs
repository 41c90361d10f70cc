//! A request from the command line.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use tidegate::policy::Policy;
use tidegate::request::fields::is_token;
use tidegate::request::{MemoryRequest, address, property};

#[derive(clap::Args)]
pub struct Options {
    /// Such as GET
    #[arg(value_parser = method)]
    method: String,
    /// A whole URL, or a path with its query
    url: String,
    /// A request header; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
    /// The address that Envoy sees
    #[arg(long, value_name = "ADDRESS", default_value = "203.0.113.1", value_parser = ip)]
    ip: IpAddr,
    /// The name of Envoy's route
    #[arg(long, value_name = "NAME")]
    route: Option<String>,
    /// The mTLS peer
    #[arg(long, value_name = "URI")]
    principal: Option<String>,
    /// A verified JWT claim, named as in the policy; repeat one for a list
    #[arg(long = "claim", value_name = "NAME=VALUE", value_parser = assignment)]
    claims: Vec<(String, String)>,
    /// An Envoy attribute, named as in the policy; may be repeated
    #[arg(long = "property", value_name = "A/B=VALUE", value_parser = assignment)]
    properties: Vec<(String, String)>,
}

impl Options {
    pub fn request(&self, policy: &Policy) -> Result<MemoryRequest> {
        let (authority, target) = split_url(&self.url)?;
        // Envoy turns `Host` into `:authority`.
        let (hosts, headers): (Vec<_>, Vec<_>) =
            self.headers.iter().partition(|(name, _)| name.eq_ignore_ascii_case("host"));
        let mut request = MemoryRequest::new(
            &self.method,
            hosts.last().map_or(authority, |host| &host.1),
            target,
        );
        for (name, value) in headers {
            request.add_header(name, value);
        }
        request.set_address(self.ip);
        for (path, value) in
            [(property::ROUTE_NAME, &self.route), (property::PEER_URI, &self.principal)]
        {
            if let Some(value) = value {
                request.set_property(path, value);
            }
        }
        for (family, given) in [("jwt", &self.claims), ("property", &self.properties)] {
            for (name, _) in given {
                let text = format!("{family}:{name}");
                let source = policy.sources().iter().find(|source| *source.text == text);
                let Some(path) = source.and_then(|source| source.kind.property()) else { continue };
                let items = given.iter().filter(|other| other.0 == *name);
                let items: Vec<_> = items.map(|(_, value)| (value.as_bytes(), &[][..])).collect();
                match items[..] {
                    [(value, _)] => request.set_property(path, value),
                    _ => request.set_property(path, property::encode_pairs(&items)),
                };
            }
        }
        Ok(request)
    }
}

/// The authority and the target, with the path just as it is written: a URL library would resolve
/// the very spellings that are worth asking about.
fn split_url(url: &str) -> Result<(&str, String)> {
    if url.starts_with('/') || url == "*" {
        return Ok(("", url.into()));
    }
    let rest = match url.split_once("://") {
        Some((scheme, rest)) if scheme.bytes().all(|byte| byte.is_ascii_alphabetic()) => rest,
        _ if url
            .split('/')
            .next()
            .is_some_and(|host| host.contains(['.', ':']) || host == "localhost") =>
        {
            url
        }
        _ => bail!("{url:?} is not a URL; write one such as https://example.com/login, or /login"),
    };
    let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let slash = if target.starts_with('/') { "" } else { "/" };
    Ok((authority.rsplit('@').next().unwrap_or(authority), format!("{slash}{target}")))
}

fn method(text: &str) -> Result<String> {
    ensure!(is_token(text), "give the method, such as GET, before the URL");
    Ok(text.into())
}

fn header(text: &str) -> Result<(String, String)> {
    let (name, value) = text
        .split_once(':')
        .filter(|(name, _)| is_token(name.trim()))
        .context("write 'name: value'")?;
    Ok((name.trim().into(), value.trim().into()))
}

fn assignment(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn ip(text: &str) -> Result<IpAddr> {
    address::parse(text.as_bytes()).context("write an address such as 192.0.2.1 or 2001:db8::1")
}
