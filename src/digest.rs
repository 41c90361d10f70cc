//! The fixed 128-bit hash that names policies, rules, clients and counters.
//!
//! Stored state depends on it, so it must stay the same in every release and on every target.

use std::hash::Hasher;

use siphasher::sip128::{Hasher128, SipHasher13};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest {
    pub low: u64,
    pub high: u64,
}

impl Digest {
    /// The digest of a name with no parent.
    pub fn of(name: &[u8]) -> Self {
        Self::default().child().field(0, name).finish()
    }

    /// Starts a digest that is unrelated to those of every other parent.
    pub fn child(self) -> DigestBuilder {
        DigestBuilder(SipHasher13::new_with_keys(self.low, self.high))
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.high) << 64 | u128::from(self.low)).to_le_bytes()
    }
}

#[derive(Clone, Copy)]
pub struct DigestBuilder(SipHasher13);

impl DigestBuilder {
    /// Adds a field. Its kind and length go in too, so that no two lists of fields hash alike.
    pub fn field(mut self, kind: u8, bytes: &[u8]) -> Self {
        self.0.write(&((bytes.len() as u64) << 8 | u64::from(kind)).to_le_bytes());
        self.0.write(bytes);
        self
    }

    pub fn finish(self) -> Digest {
        let hash = self.0.finish128();
        Digest { low: hash.h1, high: hash.h2 }
    }
}
