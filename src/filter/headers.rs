//! Envoy's requests and responses, in the shapes that the core reads and writes.
//!
//! The ABI encodes headers as a count, two sizes for each, then each name and value with a zero
//! byte after it. Numbers are 32 bits, little-endian.

use std::cell::OnceCell;

use super::abi;
use super::loaded::has_several_policies;
use crate::limiter::Upstream;
use crate::request::Request;
use crate::request::property::SOURCE_ADDRESS;
use crate::response::Headers;

/// Reads all the headers in one call, which costs no more than reading one, and only if asked.
#[derive(Default)]
pub struct EnvoyRequest {
    headers: OnceCell<Vec<u8>>,
    /// Stands in for Envoy's own, after an internal redirect.
    pub source_address: Option<Vec<u8>>,
    pub has_body: bool,
}

impl Request for EnvoyRequest {
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // `get_or_init` would put the call in a function of its own, which it takes to be cold.
        if self.headers.get().is_none() {
            _ = self.headers.set(abi::request_headers());
        }
        let encoded = self.headers.get().map_or(&[][..], Vec::as_slice);
        let (count, rest) = encoded.split_first_chunk().unwrap_or((&[0; 4], &[]));
        let (sizes, mut text) =
            rest.split_at_checked(u32::from_le_bytes(*count) as usize * 8).unwrap_or_default();
        sizes.as_chunks::<8>().0.iter().map_while(move |sizes| {
            let sizes = u64::from_le_bytes(*sizes);
            let (name, rest) = text.split_at_checked(sizes as u32 as usize)?;
            let (value, rest) = rest.get(1..)?.split_at_checked((sizes >> 32) as usize)?;
            text = rest.get(1..)?;
            Some((name, value))
        })
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        match &self.source_address {
            Some(address) if path == SOURCE_ADDRESS => Some(address.clone()),
            _ => abi::property(path),
        }
    }

    fn has_header(&self, name: &[u8]) -> bool {
        abi::has_request_header(name)
    }

    fn has_body(&self) -> bool {
        self.has_body
    }
}

/// The response that is passing through the filter.
pub struct EnvoyResponse;

impl Upstream for EnvoyResponse {
    fn status(&self) -> Option<u16> {
        std::str::from_utf8(&self.header(":status")?).ok()?.parse().ok()
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        abi::response_header(name)
    }
}

impl Headers for EnvoyResponse {
    fn set(&mut self, name: &str, value: &[u8]) {
        abi::set_response_header(name, value);
    }

    fn add(&mut self, name: &str, value: &[u8]) {
        abi::add_response_header(name, value);
    }

    fn claimed(&self, name: &str) -> Option<u64> {
        read_claim(name)
    }

    fn claim(&mut self, name: &str, urgency: u64) {
        write_claim(name, urgency);
    }

    fn upstream_header(&self, name: &str) -> Option<Vec<u8>> {
        abi::response_header(name)
    }
}

/// The policies of a filter chain agree on which of them writes the quota headers through filter
/// state, which neither the client nor the upstream can set.
fn read_claim(name: &str) -> Option<u64> {
    let bytes = has_several_policies().then(|| abi::property(filter_state(name).as_bytes()))??;
    Some(u64::from_le_bytes(bytes.try_into().ok()?))
}

fn write_claim(name: &str, urgency: u64) {
    if has_several_policies() {
        abi::set_property(&filter_state(name), &urgency.to_le_bytes());
    }
}

#[cold]
fn filter_state(name: &str) -> String {
    ["tidegate_", name].concat()
}

/// The headers of a local reply. One is reused, to keep its buffers.
#[derive(Default)]
pub struct ReplyHeaders {
    sizes: Vec<u8>,
    text: Vec<u8>,
}

impl ReplyHeaders {
    pub fn clear(&mut self) {
        self.sizes.clear();
        self.sizes.extend_from_slice(&[0; 4]);
        self.text.clear();
    }

    pub fn encode(&mut self) -> &[u8] {
        let count = (self.sizes.len() / 8) as u32;
        self.sizes[..4].copy_from_slice(&count.to_le_bytes());
        self.sizes.extend_from_slice(&self.text);
        &self.sizes
    }
}

impl Headers for ReplyHeaders {
    /// The responder sets no name twice, so there is nothing to replace.
    #[inline(never)]
    fn set(&mut self, name: &str, value: &[u8]) {
        self.sizes
            .extend_from_slice(&((value.len() as u64) << 32 | name.len() as u64).to_le_bytes());
        for part in [name.as_bytes(), value] {
            self.text.extend_from_slice(part);
            self.text.push(0);
        }
    }

    fn claimed(&self, name: &str) -> Option<u64> {
        read_claim(name)
    }

    fn claim(&mut self, name: &str, urgency: u64) {
        write_claim(name, urgency);
    }
}
