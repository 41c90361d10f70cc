//! A request that is held in memory, for everything that runs outside Envoy.

use std::net::{IpAddr, SocketAddr};

use super::{Request, property};

/// It keeps its buffers when cleared, so one value can serve a whole log.
#[derive(Clone, Debug, Default)]
pub struct MemoryRequest {
    headers: Pairs,
    properties: Pairs,
}

impl MemoryRequest {
    /// `target` is the path with its query.
    pub fn new(method: impl AsRef<[u8]>, host: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Self {
        let mut request = Self::default();
        request.add_header(":method", method).add_header(":authority", host);
        request.add_header(":path", target);
        request
    }

    pub fn clear(&mut self) {
        for pairs in [&mut self.headers, &mut self.properties] {
            pairs.bytes.clear();
            pairs.bounds.clear();
        }
    }

    /// The name may be in any letter case.
    pub fn add_header(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.headers.push(name.as_ref(), value.as_ref()).make_ascii_lowercase();
        self
    }

    /// Takes both as [`Request::property`] has them. Plain text is a valid value.
    pub fn set_property(&mut self, path: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.properties.push(path.as_ref(), value.as_ref());
        self
    }

    /// Makes this the address of the connection, which is always trusted.
    pub fn set_address(&mut self, address: IpAddr) -> &mut Self {
        self.set_property(property::SOURCE_ADDRESS, SocketAddr::new(address, 1).to_string())
    }
}

impl Request for MemoryRequest {
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers.iter()
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.properties.iter().rfind(|(name, _)| *name == path).map(|(_, value)| value.to_vec())
    }
}

#[derive(Clone, Debug, Default)]
struct Pairs {
    bytes: Vec<u8>,
    /// Where each name starts, where its value starts, and where that ends.
    bounds: Vec<[usize; 3]>,
}

impl Pairs {
    /// Returns the stored name.
    fn push(&mut self, name: &[u8], value: &[u8]) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value);
        self.bounds.push([start, start + name.len(), self.bytes.len()]);
        &mut self.bytes[start..start + name.len()]
    }

    fn iter(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> {
        let bytes = &self.bytes;
        self.bounds.iter().map(|&[name, value, end]| (&bytes[name..value], &bytes[value..end]))
    }
}
