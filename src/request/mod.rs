//! A request as bytes.

pub mod address;
pub mod credentials;
pub mod fields;
mod memory;
pub mod path;
pub mod preflight;
pub mod property;

pub use memory::MemoryRequest;

/// What a policy can read of a request, whether it comes from Envoy, a log or the command line.
pub trait Request {
    /// Every header in order, with names in lower case. `:method`, `:authority` and `:path` are
    /// among them.
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// An Envoy attribute as the host encodes it. A zero byte separates the parts of `path`.
    fn property(&self, path: &[u8]) -> Option<Vec<u8>>;

    /// Asked only if the policy needs no header's value, so a host may answer without reading them all.
    fn has_header(&self, name: &[u8]) -> bool {
        self.headers().any(|header| header.0 == name)
    }

    /// Whether a body follows, even though no header announces it.
    fn has_body(&self) -> bool {
        false
    }
}

/// The text before the first `separator`, and the text after it if there is one.
fn cut(text: &[u8], separator: u8) -> (&[u8], Option<&[u8]>) {
    match text.iter().position(|&byte| byte == separator) {
        Some(at) => (&text[..at], Some(&text[at + 1..])),
        None => (text, None),
    }
}
