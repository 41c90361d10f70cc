//! Sources as a policy writes them, and `client_ip`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::grammar::ClientIpFields;
use super::node::{Node, name_fault, nearest, quoted};
use crate::policy::source::{ClientIp, Source, SourceId, SourceKind};
use crate::request::fields::is_token;
use crate::request::property::{JWT_METADATA, Numbers};

pub const PLAIN: [(&str, SourceKind); 7] = [
    ("ip", SourceKind::Ip),
    ("method", SourceKind::Method),
    ("host", SourceKind::Host),
    ("path", SourceKind::Path),
    ("route", SourceKind::Route),
    ("pattern", SourceKind::Pattern),
    ("principal", SourceKind::Principal),
];

pub const NAMED: [&str; 6] = ["header", "query", "cookie", "param", "jwt", "property"];

/// The sources met so far.
pub struct Sources {
    pub list: Vec<Source>,
    ids: FxHashMap<Arc<str>, SourceId>,
    jwt_payload: String,
}

impl Sources {
    pub fn new(jwt_payload: &str) -> Self {
        Self { list: Vec::new(), ids: FxHashMap::default(), jwt_payload: jwt_payload.into() }
    }

    pub fn kind(&self, id: SourceId) -> &SourceKind {
        &self.list[id].kind
    }

    /// Reads `text`, and reports any problem with it at `node`.
    pub fn parse(&mut self, text: &str, node: &Node) -> Option<SourceId> {
        if let Some(&id) = self.ids.get(text) {
            return Some(id);
        }
        let (text, kind) = self.understand(text).map_err(|fault| node.report(&fault)).ok()?;
        let text = Arc::<str>::from(text);
        Some(*self.ids.entry(text.clone()).or_insert_with(|| {
            self.list.push(Source { text, kind });
            self.list.len() - 1
        }))
    }

    /// The source's one spelling, and its kind.
    fn understand(&self, text: &str) -> Result<(String, SourceKind), String> {
        let (family, name) = split(text);
        if let Some((plain, kind)) = PLAIN.iter().find(|(plain, _)| *plain == family) {
            return match name {
                "" => Ok((family, kind.clone())),
                _ => Err(format!("the source `{plain}` takes no name; write \"{plain}\"")),
            };
        }
        if family == "response_header" {
            return Err(
                "a response header can only correct a `cost`; use a source of the request".into()
            );
        }
        if !NAMED.contains(&family.as_str()) {
            let known: Vec<_> = PLAIN.iter().map(|plain| plain.0).chain(NAMED).collect();
            return Err(unknown(text, &known));
        }
        if name.is_empty() {
            return Err(format!("the source `{family}` needs a name; write \"{family}:NAME\""));
        }
        name_fault(name).map_or(Ok(()), Err)?;
        let mut name = name.to_owned();
        let kind = match family.as_str() {
            "header" => {
                name = request_header(&name)?;
                SourceKind::Header(if name == "host" { ":authority".into() } else { name.clone() })
            }
            "cookie" if name.contains([';', '=']) => {
                return Err(format!(
                    "{} cannot be a cookie's name; give the name alone",
                    quoted(&name)
                ));
            }
            "cookie" => SourceKind::Cookie(name.clone()),
            "query" => SourceKind::Query(name.clone()),
            "param" => SourceKind::Param(name.clone()),
            "jwt" => {
                let claim = claim_path(&name)?;
                SourceKind::Jwt([JWT_METADATA, self.jwt_payload.as_bytes(), &claim].join(&0))
            }
            _ if name.split('/').next().is_some_and(is_dotted_attribute) => {
                return Err("the parts of a property are separated by slashes, as in \"property:source/port\"".into());
            }
            _ => {
                let path = joined(name.split('/'))?;
                let numbers = Numbers::at(&path);
                SourceKind::Property(path, numbers)
            }
        };
        Ok((format!("{family}:{name}"), kind))
    }
}

/// For a field that takes only the `usable` kinds of source: reports a source that does not exist.
pub fn check_family(text: &str, node: &Node, usable: &[&str]) -> Option<()> {
    let (family, _) = split(text);
    let exists = is_plain(&family) || NAMED.contains(&&*family) || family == "response_header";
    if exists { Some(()) } else { node.refuse(&unknown(text, usable)) }
}

fn is_plain(family: &str) -> bool {
    PLAIN.iter().any(|plain| plain.0 == family)
}

fn unknown(text: &str, usable: &[&str]) -> String {
    let mut message = format!("unknown source {}; ", quoted(text));
    if let Some(name) = nearest(&split(text).0, usable) {
        message += &format!("did you mean `{name}`? Otherwise ");
    }
    message += "use one of";
    for (position, family) in usable.iter().enumerate() {
        let comma = if position > 0 { "," } else { "" };
        message += &format!("{comma} `{family}{}`", if is_plain(family) { "" } else { ":NAME" });
    }
    message
}

/// The part before the colon, in lower case, and the part after it.
pub fn split(source: &str) -> (String, &str) {
    let (family, name) = source.split_once(':').unwrap_or((source, ""));
    (family.trim().to_ascii_lowercase(), name.trim())
}

pub fn header_name(name: &str) -> Result<String, String> {
    if is_token(name) {
        Ok(name.to_ascii_lowercase())
    } else {
        Err(format!("{} is not a valid header name; use letters, digits and `-`", quoted(name)))
    }
}

fn request_header(name: &str) -> Result<String, String> {
    let pseudo = [":authority", ":method", ":path", ":scheme", ":protocol"];
    let found = pseudo.into_iter().find(|known| known.eq_ignore_ascii_case(name));
    found.map_or_else(|| header_name(name), |known| Ok(known.into()))
}

/// Envoy's docs write `source.port`. Other first parts with a dot may name filter state.
fn is_dotted_attribute(first_part: &str) -> bool {
    let roots = [
        "request",
        "response",
        "connection",
        "source",
        "destination",
        "upstream",
        "xds",
        "metadata",
    ];
    first_part.split_once('.').is_some_and(|(root, _)| roots.contains(&root))
}

/// Dots nest, except in a URL. `[a.b][c]` gives each name as it is.
fn claim_path(claim: &str) -> Result<Vec<u8>, String> {
    match claim.strip_prefix('[').and_then(|claim| claim.strip_suffix(']')) {
        Some(names) => joined(names.replace("][", "\0").split('\0')),
        None if claim.contains("://") => Ok(claim.into()),
        None => joined(claim.split('.')),
    }
}

fn joined(parts: std::str::Split<char>) -> Result<Vec<u8>, String> {
    let parts: Vec<_> = parts.map(str::as_bytes).collect();
    if parts.iter().any(|part| part.is_empty()) {
        return Err("a part of this name is empty; remove the extra separator".into());
    }
    Ok(parts.join(&0))
}

pub fn client_ip(node: &Node) -> ClientIp {
    let ClientIpFields { from, hops, ipv4_prefix, ipv6_prefix } = ClientIpFields::read(node);
    let default = ClientIp::default();
    let before = node.problem_count();
    let header = from.and_then(|from| match split(&from.text()?) {
        (family, "") if family == "envoy" => None,
        (family, name) if family == "header" && name.eq_ignore_ascii_case("forwarded") => from
            .refuse("`Forwarded` is not a list of addresses; use a header such as X-Forwarded-For"),
        (family, name) if family == "header" => {
            header_name(name).map_err(|fault| from.report(&fault)).ok()
        }
        _ => from.expected("\"envoy\" or \"header:NAME\""),
    });
    if let Some(hops) = hops.filter(|_| header.is_none() && node.problem_count() == before) {
        hops.report("applies only with \"from\": \"header:NAME\"; for Envoy's address, set its xff_num_trusted_hops");
    }
    let prefix = |node: Option<Node>, most| Some(node?.integer(0, most)? as u32);
    ClientIp {
        header,
        hops: hops.and_then(|hops| hops.integer(1, 100)).map_or(default.hops, |hops| hops as usize),
        ipv4_prefix: prefix(ipv4_prefix, 32).unwrap_or(default.ipv4_prefix),
        ipv6_prefix: prefix(ipv6_prefix, 128).unwrap_or(default.ipv6_prefix),
    }
}
