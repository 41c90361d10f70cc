//! The compact encoding of the records that replay sorts.

use tidegate::varint;
pub use tidegate::varint::push as put_number;

#[inline]
pub fn put_bytes(record: &mut Vec<u8>, bytes: &[u8]) {
    put_number(record, bytes.len() as u64);
    record.extend_from_slice(bytes);
}

/// The rest of a record. Only this process writes records, so they are well formed.
#[derive(Clone, Copy)]
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub fn number(&mut self) -> u64 {
        varint::take(&mut self.0, u64::MAX)
    }

    #[inline]
    pub fn bytes(&mut self) -> &'a [u8] {
        let length = self.number() as usize;
        let (bytes, rest) = self.0.split_at(length);
        self.0 = rest;
        bytes
    }
}
