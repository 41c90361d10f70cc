//! A request as bytes.

/// What a policy can read of a request, whether it comes from Envoy, a log or the command line.
pub trait Request {
    /// Every header in order, with names in lower case. `:method`, `:authority` and `:path` are
    /// among them.
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// An Envoy attribute as the host encodes it. A zero byte separates the parts of `path`.
    fn property(&self, path: &[u8]) -> Option<Vec<u8>>;
}
