//! What each server calls the fields of a request.

use crate::replay::fields::{Field, Fields, Side};

#[derive(Clone, Copy)]
pub enum Dialect {
    /// Replay's own names, and those of Istio and Envoy Gateway.
    Standard,
    Traefik,
    Caddy,
    /// The object `request` in a line of Caddy's.
    CaddyRequest,
}

pub enum Key {
    Time,
    /// It holds over `Time`, which may be when the line was written.
    StartTime,
    /// When the response ended.
    EndTime,
    Status,
    /// With the microseconds in its unit.
    Duration(f64),
    Text(Text),
    Field(Field),
    Headers(Side),
    Object(Dialect),
    /// Envoy Gateway logs this only while it keeps the original path too.
    ServiceTime,
}

/// A value whose meaning depends on other fields, so that it is kept until the line ends.
#[derive(Clone, Copy)]
pub enum Text {
    Address,
    /// One address, or a list as in `X-Forwarded-For`. It holds over `Address`.
    Client,
    Path,
    /// The path before a route rewrote it. It holds over `Path`.
    OriginalPath,
    Cluster,
    UpstreamLocal,
    DownstreamLocal,
    Logger,
}

impl Text {
    pub const COUNT: usize = Self::Logger as usize + 1;
}

impl Dialect {
    /// The other server that wrote a line which is no request by the standard names.
    pub fn of(line: &str) -> Option<Self> {
        let has_any = |names: &[&str]| names.iter().any(|name| line.contains(name));
        if has_any(&["\"RequestPath\"", "\"ClientAddr\"", "\"ClientHost\""]) {
            Some(Self::Traefik)
        } else {
            has_any(&["\"http.log.access"]).then_some(Self::Caddy)
        }
    }

    #[inline]
    pub fn key(self, name: &str, fields: &Fields) -> Option<Key> {
        match self {
            Self::Standard => standard(name),
            Self::Traefik => traefik(name, fields),
            Self::Caddy => caddy(name),
            Self::CaddyRequest => caddy_request(name),
        }
    }
}

fn standard(name: &str) -> Option<Key> {
    Some(match name {
        "time" => Key::Time,
        "start_time" => Key::StartTime,
        "ip" | "downstream_remote_address" => Key::Text(Text::Address),
        "path" => Key::Text(Text::Path),
        "x-envoy-origin-path" | "x-envoy-original-path" => Key::Text(Text::OriginalPath),
        "status" | "response_code" => Key::Status,
        "duration" => Key::Duration(1e3),
        "method" => Key::Field(Field::METHOD),
        "host" | "authority" | ":authority" => Key::Field(Field::HOST),
        "route" | "route_name" => Key::Field(Field::ROUTE),
        "user_agent" | "user-agent" => Key::Field(Field::USER_AGENT),
        "x_forwarded_for" | "x-forwarded-for" => Key::Field(Field::FORWARDED_FOR),
        "request_id" | "x-request-id" => Key::Field(Field::REQUEST_ID),
        "headers" => Key::Headers(Side::Request),
        "response_headers" => Key::Headers(Side::Response),
        "upstream_cluster" => Key::Text(Text::Cluster),
        "upstream_local_address" => Key::Text(Text::UpstreamLocal),
        "downstream_local_address" => Key::Text(Text::DownstreamLocal),
        "x-envoy-upstream-service-time" => Key::ServiceTime,
        _ if name.bytes().any(|byte| byte.is_ascii_uppercase()) => {
            return standard(&name.to_ascii_lowercase());
        }
        _ => return None,
    })
}

fn traefik(name: &str, fields: &Fields) -> Option<Key> {
    Some(match name {
        "time" => Key::Time,
        "StartUTC" | "StartLocal" => Key::StartTime,
        "ClientAddr" => Key::Text(Text::Address),
        "ClientHost" => Key::Text(Text::Client),
        "RequestPath" => Key::Text(Text::Path),
        "DownstreamStatus" => Key::Status,
        "Duration" => Key::Duration(1e-3),
        "RequestMethod" => Key::Field(Field::METHOD),
        "RequestHost" => Key::Field(Field::HOST),
        _ => {
            let (side, header) = match name.split_once('_')? {
                ("request", header) => (Side::Request, header),
                ("downstream", header) => (Side::Response, header),
                _ => return None,
            };
            Key::Field(fields.header(side, header.as_bytes())?)
        }
    })
}

fn caddy(name: &str) -> Option<Key> {
    Some(match name {
        "ts" => Key::EndTime,
        "logger" => Key::Text(Text::Logger),
        "request" => Key::Object(Dialect::CaddyRequest),
        "status" => Key::Status,
        "duration" => Key::Duration(1e6),
        "resp_headers" => Key::Headers(Side::Response),
        _ => return None,
    })
}

fn caddy_request(name: &str) -> Option<Key> {
    Some(match name {
        "remote_ip" | "remote_addr" => Key::Text(Text::Address),
        "client_ip" => Key::Text(Text::Client),
        "uri" => Key::Text(Text::Path),
        "method" => Key::Field(Field::METHOD),
        "host" => Key::Field(Field::HOST),
        "headers" => Key::Headers(Side::Request),
        _ => return None,
    })
}
