//! The parts of a request that a policy can name.

use std::sync::Arc;

use crate::request::property::{self, Numbers};

/// An index into the policy's sources, each of which is listed once.
pub(super) type SourceId = usize;

#[derive(Clone, Debug)]
pub struct Source {
    /// As a policy writes it, such as `header:x-api-key`.
    pub text: Arc<str>,
    pub kind: SourceKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceKind {
    Ip,
    Method,
    Host,
    Path,
    Route,
    Pattern,
    Principal,
    /// The name is in lower case.
    Header(String),
    Query(String),
    Cookie(String),
    Param(String),
    /// The path of the property that holds the claim.
    Jwt(Vec<u8>),
    Property(Vec<u8>, Numbers),
}

impl SourceKind {
    /// The header that holds this source.
    pub fn header(&self) -> Option<&[u8]> {
        match self {
            Self::Method => Some(b":method"),
            Self::Host => Some(b":authority"),
            Self::Path | Self::Query(_) | Self::Param(_) | Self::Pattern => Some(b":path"),
            Self::Header(name) => Some(name.as_bytes()),
            Self::Cookie(_) => Some(b"cookie"),
            _ => None,
        }
    }

    /// The Envoy attribute that holds this source, or the first that is tried.
    pub fn property(&self) -> Option<&[u8]> {
        match self {
            Self::Ip => Some(property::SOURCE_ADDRESS),
            Self::Route => Some(property::ROUTE_NAME),
            Self::Principal => Some(property::PEER_URI),
            Self::Jwt(path) | Self::Property(path, _) => Some(path),
            _ => None,
        }
    }

    /// Whether this is a claim that Envoy has verified, to which the client cannot add.
    pub(super) fn is_verified_claim(&self) -> bool {
        matches!(self, Self::Jwt(path) | Self::Property(path, _) if path.starts_with(property::JWT_METADATA))
    }

    pub(super) fn is_authorization(&self) -> bool {
        matches!(self, Self::Header(name) if name == "authorization")
    }

    pub(super) fn is_in_path(&self) -> bool {
        matches!(self, Self::Path | Self::Param(_) | Self::Pattern)
    }

    /// Whether the value depends on which of a rule's paths matched.
    pub(super) fn needs_pattern(&self) -> bool {
        matches!(self, Self::Param(_) | Self::Pattern)
    }
}

/// Where the client's address comes from, and how much of it is the key.
#[derive(Clone, Debug)]
pub struct ClientIp {
    /// In lower case. `None` takes Envoy's address.
    pub header: Option<String>,
    pub hops: usize,
    pub ipv4_prefix: u32,
    pub ipv6_prefix: u32,
}

impl Default for ClientIp {
    fn default() -> Self {
        Self { header: None, hops: 1, ipv4_prefix: 32, ipv6_prefix: 64 }
    }
}
