//! Follows a request from one stream to the next when Envoy redirects it internally.
//!
//! The old stream leaves a note in filter state, which neither the client nor the upstream can set.
//! The note holds a random id for the request, and the client's address. The address is needed
//! because, on the new stream, Envoy gives the balancer's address in place of the one that it took
//! from `X-Forwarded-For`.

use super::abi;
use super::headers::EnvoyRequest;
use crate::engine::RedirectId;
use crate::request::property::SOURCE_ADDRESS;

const NOTE: &str = "tidegate_redirect";

/// Call it from a root context.
pub fn declare_note() {
    abi::declare_request_property(NOTE);
}

/// Whether the current stream is ending because it was redirected.
pub fn has_happened() -> bool {
    abi::property(b"response\0code_details").is_some_and(|details| details == b"internal_redirect")
}

/// All the legs of a request, and all the policies in a filter chain, share one note.
pub fn leave_note() -> RedirectId {
    if let Some((id, _)) = read_note() {
        return id;
    }
    let (id, address) = (super::random(), abi::property(SOURCE_ADDRESS).unwrap_or_default());
    abi::set_property(NOTE, &[&id.to_le_bytes()[..], &address].concat());
    id
}

/// If this request was redirected, gives it back its client's address and returns its id.
#[inline(never)]
pub fn follow(request: &mut EnvoyRequest) -> Option<RedirectId> {
    let (id, address) = read_note()?;
    request.source_address = Some(address);
    Some(id)
}

fn read_note() -> Option<(RedirectId, Vec<u8>)> {
    let note = abi::property(NOTE.as_bytes())?;
    let (id, address) = note.split_first_chunk()?;
    Some((u64::from_le_bytes(*id), address.to_vec()))
}
