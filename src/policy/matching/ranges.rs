//! Address ranges, searched by bisection.

use std::net::IpAddr;

use ipnet::IpNet;

/// Two CIDR ranges are either nested or apart. So the ranges that hold an address all enclose the
/// last range that starts at or before it.
#[derive(Default)]
pub(in crate::policy) struct Ranges {
    /// IPv4, then IPv6.
    families: [Family; 2],
}

#[derive(Default)]
struct Family {
    /// Kept apart from the rest so that a search touches little memory.
    starts: Vec<u128>,
    ranges: Vec<Range>,
}

struct Range {
    net: IpNet,
    id: u32,
    enclosing: Option<u32>,
}

impl Ranges {
    pub fn new(mut nets: Vec<(IpNet, u32)>) -> Self {
        nets.sort_unstable_by_key(|(net, _)| (bits(net.network()), net.prefix_len()));
        let mut families = <[Family; 2]>::default();
        for (net, id) in nets {
            let family = &mut families[usize::from(net.addr().is_ipv6())];
            let enclosing = family.innermost(family.ranges.len(), net.network());
            family.starts.push(bits(net.network()));
            family.ranges.push(Range { net, id, enclosing });
        }
        Self { families }
    }

    /// The ranges that hold `address`, with their ids.
    pub fn containing(&self, address: IpAddr) -> impl Iterator<Item = (IpNet, u32)> {
        let family = &self.families[usize::from(address.is_ipv6())];
        let wanted = bits(address);
        let innermost =
            family.innermost(family.starts.partition_point(|&start| start <= wanted), address);
        std::iter::successors(innermost, |&at| family.ranges[at as usize].enclosing)
            .map(|at| &family.ranges[at as usize])
            .map(|range| (range.net, range.id))
    }

    pub fn all(&self) -> impl Iterator<Item = (IpNet, u32)> {
        self.families.iter().flat_map(|family| &family.ranges).map(|range| (range.net, range.id))
    }
}

impl Family {
    /// The smallest of the first `count` ranges that holds `address`, none of which starts after it.
    fn innermost(&self, count: usize, address: IpAddr) -> Option<u32> {
        let mut at = count.checked_sub(1)? as u32;
        while !self.ranges[at as usize].net.contains(&address) {
            at = self.ranges[at as usize].enclosing?;
        }
        Some(at)
    }
}

pub(super) fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
