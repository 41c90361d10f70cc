//! From a rule's key to the digests of its clients.
//!
//! What is hashed here names stored counters, in the proxy and in Redis, so it must not change.

use std::net::IpAddr;

use smallvec::SmallVec;

use super::BadRequestCause;
use super::fetch::Address;
use super::reader::Reader;
use super::source::{ClientIp, Source, SourceId, SourceKind};
use crate::digest::Digest;
use crate::request::address::embedded_v4;

/// The most counters of one rule that repeated values can put a request under.
pub const MAX_KEY_VALUES: usize = 4;

/// The same over all the readings of a request. Only a path made to confuse comes near it.
pub const MAX_COUNTERS: usize = 16;

#[derive(Clone, Copy)]
enum Field {
    RuleName = 1,
    SourceName = 2,
    Value = 3,
    Address = 4,
    UntrustedAddress = 5,
    AbsentAddress = 6,
    MissingKey = 7,
    Preflight = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMissingKey {
    Ip,
    Shared,
    Skip,
    Reject,
}

pub(super) struct Key {
    pub sources: Vec<SourceId>,
    pub on_missing: OnMissingKey,
    /// Some source is in a header.
    pub reads_headers: bool,
    /// The policy's name, the rule's name and the names of the sources.
    parent: Digest,
}

/// The outcome when a request is not simply counted under its key.
pub(super) enum NoKey {
    Skipped(#[cfg_attr(not(feature = "inspect"), allow(dead_code))] SourceId),
    Bad(SourceId, BadRequestCause),
}

/// What one source gives to a key.
pub(super) enum Part<'a> {
    Value(&'a [u8]),
    /// For `ip`, and in place of a source that is absent.
    Address(Address),
}

/// The positions of a source's distinct values.
type Distinct = SmallVec<usize, { MAX_KEY_VALUES + 1 }>;

impl Key {
    pub fn new(
        policy: Digest,
        rule: &str,
        sources: Vec<SourceId>,
        on_missing: OnMissingKey,
        all_sources: &[Source],
    ) -> Self {
        let named = policy.child().field(Field::RuleName as u8, rule.as_bytes());
        let parent = sources.iter().fold(named, |digest, &source| {
            digest.field(Field::SourceName as u8, all_sources[source].text.as_bytes())
        });
        let reads_headers =
            sources.iter().any(|&source| all_sources[source].kind.header().is_some());
        Self { sources, on_missing, reads_headers, parent: parent.finish() }
    }

    /// Calls `charge` with each client, and whether clients share that counter by fallback.
    pub fn clients(
        &self,
        reader: &mut Reader,
        mut charge: impl FnMut(Digest, bool, &mut Reader),
    ) -> Result<(), NoKey> {
        let mut combinations = 1;
        let mut crowded = None;
        let mut is_keyless = false;
        for &source in &self.sources {
            let count = match reader.policy.sources[source].kind {
                SourceKind::Ip => usize::from(reader.address() != Address::Absent),
                _ => match reader.find(source).len() {
                    count @ (0 | 1) => count,
                    _ => distinct(source, reader).len(),
                },
            };
            match (count, self.on_missing) {
                (0, OnMissingKey::Skip) => return Err(NoKey::Skipped(source)),
                (0, OnMissingKey::Reject) => {
                    return Err(NoKey::Bad(source, BadRequestCause::Missing));
                }
                (0, OnMissingKey::Shared) => {
                    (is_keyless, combinations, crowded) = (true, 1, None);
                    break;
                }
                _ if combinations * count > MAX_KEY_VALUES => crowded = crowded.or(Some(source)),
                _ => combinations *= count.max(1),
            }
        }
        if let Some(source) = crowded {
            return Err(NoKey::Bad(source, BadRequestCause::TooManyValues));
        }
        for combination in 0..combinations {
            let (client, is_shared) = match is_keyless {
                true => (self.keyless_client(), true),
                false => self.client(combination, reader),
            };
            charge(client, is_shared, reader);
        }
        Ok(())
    }

    fn client(&self, combination: usize, reader: &mut Reader) -> (Digest, bool) {
        let settings = &reader.policy.client_ip;
        let mut digest = self.parent.child();
        let mut is_shared = false;
        self.parts(combination, reader, |_, part| {
            let mut octets = [0; 16];
            let (field, bytes) = match part {
                Part::Value(value) => (Field::Value, value),
                Part::Address(address) => {
                    is_shared |= !matches!(address, Address::Known(_));
                    address_field(address, settings, &mut octets)
                }
            };
            digest = digest.field(field as u8, bytes);
        });
        (digest.finish(), is_shared)
    }

    /// `combination` picks a value of each source, as the digits of a number do.
    pub fn parts(
        &self,
        mut combination: usize,
        reader: &mut Reader,
        mut visit: impl FnMut(SourceId, Part),
    ) {
        for &source in &self.sources {
            let found = reader.find(source);
            let mut position = found.start;
            if combination > 0 && !found.is_empty() {
                let choices = distinct(source, reader);
                position = choices[combination % choices.len()];
                combination /= choices.len();
            }
            let part = match found.is_empty() {
                true => Part::Address(reader.address()),
                false => Part::Value(reader.value(position)),
            };
            visit(source, part);
        }
    }

    /// The client of a preflight, apart from every real one. The address stands in for a source that
    /// is absent, and for the whole key if a source has several values, since any could be the real one.
    pub fn preflight_client(&self, reader: &mut Reader) -> Digest {
        if self.sources.iter().any(|&source| distinct(source, reader).len() > 1) {
            return self.preflight_client_by_address(reader);
        }
        self.client(0, reader).0.child().field(Field::Preflight as u8, &[]).finish()
    }

    pub fn preflight_client_by_address(&self, reader: &mut Reader) -> Digest {
        let mut octets = [0; 16];
        let (field, bytes) = address_field(reader.address(), &reader.policy.client_ip, &mut octets);
        self.parent.child().field(Field::Preflight as u8, &[]).field(field as u8, bytes).finish()
    }

    /// The client of all requests that lack a source, under `on_missing_key: shared`.
    #[cold]
    pub fn keyless_client(&self) -> Digest {
        self.parent.child().field(Field::MissingKey as u8, &[]).finish()
    }
}

/// Stops at one more than a key may have.
#[inline(never)]
fn distinct(source: SourceId, reader: &mut Reader) -> Distinct {
    let mut positions = Distinct::new();
    for position in reader.find(source) {
        if positions.len() <= MAX_KEY_VALUES
            && positions.iter().all(|&other| reader.value(other) != reader.value(position))
        {
            positions.push(position);
        }
    }
    positions
}

fn address_field<'a>(
    address: Address,
    settings: &ClientIp,
    octets: &'a mut [u8; 16],
) -> (Field, &'a [u8]) {
    match address {
        Address::Known(address) => match settings.network(address) {
            IpAddr::V4(network) => {
                octets[..4].copy_from_slice(&network.octets());
                (Field::Address, &octets[..4])
            }
            IpAddr::V6(network) => {
                *octets = network.octets();
                (Field::Address, octets)
            }
        },
        Address::Untrusted => (Field::UntrustedAddress, &[]),
        Address::Absent => (Field::AbsentAddress, &[]),
    }
}

impl ClientIp {
    /// The part of an address that is the key.
    pub fn network(&self, address: IpAddr) -> IpAddr {
        let embedded = if let IpAddr::V6(address) = address { embedded_v4(address) } else { None };
        match embedded.map_or(address, IpAddr::V4) {
            IpAddr::V4(address) => {
                let host = u32::MAX.checked_shr(self.ipv4_prefix).unwrap_or(0);
                IpAddr::V4((address.to_bits() & !host).into())
            }
            IpAddr::V6(address) => {
                let host = u128::MAX.checked_shr(self.ipv6_prefix).unwrap_or(0);
                IpAddr::V6((address.to_bits() & !host).into())
            }
        }
    }
}
