//! What the table needs from the host, and the keys that it uses there.

use crate::digest::Digest;

/// The token of a compare-and-swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u32);

impl Version {
    /// The version of an absent key. The host creates a key whatever the token, and a write with
    /// no token always succeeds, so only a token that matches nothing makes creation exclusive.
    pub const ABSENT: Self = Self(u32::MAX);
}

pub trait SharedData {
    /// An absent key is empty, at [`Version::ABSENT`].
    fn get(&self, key: &Key) -> (Vec<u8>, Version);

    /// Writes unless the key has changed since it was at `version`.
    #[must_use]
    fn swap(&self, key: &Key, value: &[u8], version: Version) -> bool;
}

/// `tg`, ten bytes of the owner's digest, and a number: short enough that the host's strings hold
/// it without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 14]);

impl Key {
    pub fn new(owner: Digest, number: u16) -> Self {
        let mut key = *b"tg------------";
        key[2..12].copy_from_slice(&owner.to_bytes()[..10]);
        Self(key).numbered(number)
    }

    pub fn numbered(mut self, number: u16) -> Self {
        self.0[12..].copy_from_slice(&number.to_le_bytes());
        self
    }
}

/// Changes a record of numbers atomically. An absent or damaged record is all zeros, and one that
/// `change` leaves alone is not written.
pub fn update_record<const N: usize, T>(
    shared: &impl SharedData,
    key: &Key,
    mut change: impl FnMut(&mut [u64; N]) -> T,
) -> T {
    loop {
        let (bytes, version) = shared.get(key);
        let mut before = [0; N];
        if bytes.len() == N * 8 {
            for (number, bytes) in before.iter_mut().zip(bytes.as_chunks().0) {
                *number = u64::from_le_bytes(*bytes);
            }
        }
        let mut after = before;
        let result = change(&mut after);
        if after == before || shared.swap(key, after.map(u64::to_le_bytes).as_flattened(), version)
        {
            return result;
        }
    }
}
