//! Which way a request went through an Istio proxy.

use tidegate::request::address;

use super::Skip;
use crate::replay::entry::Direction;

/// The fields of a line that tell. One that the line lacks is empty.
pub struct Hop<'a> {
    pub cluster: &'a [u8],
    pub upstream_local: &'a [u8],
    pub downstream_local: &'a [u8],
    pub downstream_remote: &'a [u8],
}

impl Hop<'_> {
    pub fn direction(&self) -> Result<Direction, Skip> {
        let is_any = |names: &[&[u8]]| names.iter().any(|name| self.cluster.starts_with(name));
        if is_any(&[b"inbound|", b"InboundPassthroughCluster"]) {
            Ok(Direction::Inbound)
        } else if !is_any(&[b"outbound|", b"PassthroughCluster", b"BlackHoleCluster"]) {
            Ok(Direction::Unknown)
        } else if self.is_from_own_pod() {
            Err(Skip::Outbound)
        } else {
            Ok(Direction::Outbound)
        }
    }

    /// The proxy connects upstream from its pod's address. The caller had that address too, and
    /// called another one.
    fn is_from_own_pod(&self) -> bool {
        let pod = without_port(self.upstream_local);
        pod == without_port(self.downstream_remote)
            && pod != without_port(self.downstream_local)
            && address::parse(pod).is_some()
    }
}

fn without_port(address: &[u8]) -> &[u8] {
    &address[..address.iter().rposition(|&byte| byte == b':').unwrap_or(address.len())]
}
