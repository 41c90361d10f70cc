//! Asks a request for its headers and properties, each at most once and only when needed.

use std::net::IpAddr;

use smallvec::SmallVec;

use super::source::{ClientIp, Source};
use crate::request::preflight::{REQUEST_METHOD, has_preflight_headers};
use crate::request::{Request, address, property};

const FORWARDED_FOR: &[u8] = b"x-forwarded-for";

type Headers<'a> = SmallVec<(&'a [u8], &'a [u8]), 12>;
type Properties<'a> = SmallVec<(&'a [u8], Option<Vec<u8>>), 4>;

/// The lengths of the header names that a policy reads: a cheap way to pass over most others.
#[derive(Clone, Copy, Debug)]
pub(super) struct NameLengths(u64);

impl NameLengths {
    pub fn of(sources: &[Source], client_ip: &ClientIp) -> Self {
        let names = sources.iter().filter_map(|source| source.kind.header());
        let for_address = client_ip.header.iter().map(String::as_bytes).chain([FORWARDED_FOR]);
        Self(
            names
                .chain(for_address)
                .chain([REQUEST_METHOD])
                .fold(0, |bits, name| bits | Self::bit(name)),
        )
    }

    fn bit(name: &[u8]) -> u64 {
        1 << (name.len() % 64)
    }
}

/// `Request` as a trait object, so that the planner is compiled once.
pub(super) trait AnyRequest {
    fn collect_headers<'a>(&'a self, wanted: NameLengths, out: &mut Headers<'a>);
    fn read_property(&self, path: &[u8]) -> Option<Vec<u8>>;
    fn has_header(&self, name: &[u8]) -> bool;
    fn has_body(&self) -> bool;
}

impl<R: Request> AnyRequest for R {
    fn collect_headers<'a>(&'a self, wanted: NameLengths, out: &mut Headers<'a>) {
        for header in self.headers() {
            if wanted.0 & NameLengths::bit(header.0) != 0 {
                out.push(header);
            }
        }
    }

    fn read_property(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.property(path)
    }

    fn has_header(&self, name: &[u8]) -> bool {
        Request::has_header(self, name)
    }

    fn has_body(&self) -> bool {
        Request::has_body(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Known(IpAddr),
    /// The caller chose it.
    Untrusted,
    /// As over a Unix socket.
    Absent,
}

pub(super) struct Fetcher<'a> {
    request: &'a dyn AnyRequest,
    /// `None` once the headers have been collected.
    wanted: Option<NameLengths>,
    headers: Headers<'a>,
    properties: Properties<'a>,
}

impl<'a> Fetcher<'a> {
    pub fn new(request: &'a dyn AnyRequest, wanted: NameLengths) -> Self {
        Self { request, wanted: Some(wanted), headers: Headers::new(), properties: SmallVec::new() }
    }

    pub fn header(&mut self, name: &[u8]) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        if let Some(wanted) = self.wanted.take() {
            self.request.collect_headers(wanted, &mut self.headers);
        }
        self.headers.iter().filter(move |header| header.0 == name).map(|header| header.1)
    }

    /// `needs_headers` says that they are about to be collected in any case.
    pub fn is_preflight(&mut self, needs_headers: bool) -> bool {
        let may_be = match needs_headers || self.wanted.is_none() {
            true => self.header(REQUEST_METHOD).next().is_some(),
            false => self.request.has_header(REQUEST_METHOD),
        };
        may_be && self.has_all_signs_of_preflight()
    }

    #[cold]
    #[inline(never)]
    fn has_all_signs_of_preflight(&self) -> bool {
        let mut headers = Headers::new();
        self.request.collect_headers(NameLengths(u64::MAX), &mut headers);
        has_preflight_headers(&headers) && !self.request.has_body()
    }

    pub fn property(&mut self, path: &'a [u8]) -> Option<&[u8]> {
        let at = self.properties.iter().position(|known| known.0 == path).unwrap_or_else(|| {
            self.properties.push((path, self.request.read_property(path)));
            self.properties.len() - 1
        });
        self.properties[at].1.as_deref()
    }

    /// The mTLS peer: its URI, else its DNS name, else its subject.
    pub fn principal(&mut self) -> Option<&[u8]> {
        use property::{PEER_DNS_NAME, PEER_SUBJECT, PEER_URI, WAYPOINT_PEER};
        let path = [PEER_URI, WAYPOINT_PEER, PEER_DNS_NAME, PEER_SUBJECT]
            .into_iter()
            .find(|path| self.property(path).is_some_and(|name| !name.is_empty()))?;
        self.property(path)
    }

    pub fn address(&mut self, settings: &ClientIp) -> Address {
        if let Some(name) = &settings.header
            && let Some(entry) = address::from_end(self.header(name.as_bytes()), settings.hops)
            && let Some(address) = address::parse(entry)
        {
            return Address::Known(address);
        }
        let text = self.property(property::SOURCE_ADDRESS).unwrap_or_default();
        let address = address::parse(text);
        // Only an address that Envoy took from a header has port 0.
        if text.ends_with(b":0") && self.may_end_forwarded_for(address) && !self.is_mesh_peer() {
            return Address::Untrusted;
        }
        address.map_or(Address::Absent, Address::Known)
    }

    /// An entry that cannot be read here may still be one that Envoy could read.
    fn may_end_forwarded_for(&mut self, address: Option<IpAddr>) -> bool {
        let Some(entry) = address::from_end(self.header(FORWARDED_FOR), 1) else { return false };
        address::parse(entry).zip(address).is_none_or(|(last, address)| last == address)
    }

    fn is_mesh_peer(&mut self) -> bool {
        [property::PEER_URI, property::WAYPOINT_PEER]
            .into_iter()
            .any(|path| self.property(path).is_some_and(|peer| peer.starts_with(b"spiffe://")))
    }
}
