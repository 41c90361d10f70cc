//! LEB128 numbers, which keep stored state small.

pub fn push(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Takes a number off the front of `bytes`. Damaged bytes give some number up to `most`, and no
/// bytes give 0, so that arithmetic on stored state needs no further checks.
pub fn take(bytes: &mut &[u8], most: u64) -> u64 {
    let mut number = 0;
    let mut shift = 0u32;
    while let Some((&byte, rest)) = bytes.split_first() {
        *bytes = rest;
        number |= u64::from(byte & 0x7f).wrapping_shl(shift);
        if byte < 0x80 {
            break;
        }
        shift = shift.wrapping_add(7);
    }
    number.min(most)
}
