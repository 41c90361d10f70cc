//! The compact encoding of the records that replay sorts.

use tidegate::varint;
pub use tidegate::varint::push as put_number;

#[inline]
pub fn put_bytes(record: &mut Vec<u8>, bytes: &[u8]) {
    put_number(record, bytes.len() as u64);
    record.extend_from_slice(bytes);
}

/// For a number that is always large, such as a time or a hash.
#[inline]
pub fn put_word(record: &mut Vec<u8>, word: u64) {
    record.extend_from_slice(&word.to_le_bytes());
}

/// The rest of a record. Only this process writes records, so they are well formed.
#[derive(Clone, Copy)]
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline(always)]
    pub fn number(&mut self) -> u64 {
        if let [small @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return u64::from(*small);
        }
        varint::take(&mut self.0, u64::MAX)
    }

    #[inline]
    pub fn word(&mut self) -> u64 {
        let (word, rest) = self.0.split_first_chunk().unwrap_or((&[0; 8], &[]));
        self.0 = rest;
        u64::from_le_bytes(*word)
    }

    #[inline]
    pub fn bytes(&mut self) -> &'a [u8] {
        let length = self.number() as usize;
        let (bytes, rest) = self.0.split_at(length);
        self.0 = rest;
        bytes
    }
}
