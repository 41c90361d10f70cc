//! What the text formats have in common: fields between delimiters, and the request line.

use super::Skip;

/// The rest of a line.
pub struct Scanner<'a>(pub &'a [u8]);

impl<'a> Scanner<'a> {
    /// Takes what comes before the next `delimiter`, and the delimiter.
    #[inline]
    pub fn until(&mut self, delimiter: u8) -> Option<&'a [u8]> {
        let end = find(delimiter, self.0)?;
        let field = &self.0[..end];
        self.0 = &self.0[end + 1..];
        Some(field)
    }

    /// Takes what comes after the last `delimiter`, and the delimiter.
    #[inline]
    pub fn back_until(&mut self, delimiter: u8) -> Option<&'a [u8]> {
        let start = find_last(delimiter, self.0)?;
        let field = &self.0[start + 1..];
        self.0 = &self.0[..start];
        Some(field)
    }

    /// Takes the next run of characters other than spaces. It is empty at the end of the line.
    #[inline]
    pub fn word(&mut self) -> &'a [u8] {
        let rest = self.0.trim_ascii_start();
        let word;
        (word, self.0) = rest.split_at(find(b' ', rest).unwrap_or(rest.len()));
        word
    }

    /// Takes the last word of the line.
    #[inline]
    pub fn last_word(&mut self) -> &'a [u8] {
        let rest = self.0.trim_ascii_end();
        let word;
        (self.0, word) = rest.split_at(find_last(b' ', rest).map_or(0, |at| at + 1));
        word
    }

    /// Takes any spaces and an opening quotation mark.
    #[inline]
    pub fn open_quote(&mut self) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(b"\"")?;
        Some(())
    }

    /// Takes `"METHOD target HTTP/1.1"`, and gives the method and the target. It splits at spaces,
    /// because a target may hold a quotation mark that the server did not escape.
    pub fn request_line(&mut self) -> Result<(&'a [u8], &'a [u8]), Skip> {
        self.open_quote().ok_or(Skip::UnknownFormat)?;
        let (method, target) = (self.word(), self.0.trim_ascii_start());
        self.0 = target;
        let target = self.until(b' ').ok_or(Skip::NoRequest)?;
        let protocol = self.word();

        let is_method = method.first().is_some_and(u8::is_ascii_alphabetic)
            && method
                .iter()
                .all(|byte| matches!(byte, b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        let is_http = protocol.get(..5).is_some_and(|name| name.eq_ignore_ascii_case(b"HTTP/"))
            && protocol.ends_with(b"\"");
        if is_method && is_http { Ok((method, target)) } else { Err(Skip::NoRequest) }
    }
}

/// Fields are short, so this inlined search, a word at a time, beats a call to `memchr`.
#[inline(always)]
fn find(byte: u8, text: &[u8]) -> Option<usize> {
    let (words, rest) = text.as_chunks();
    for (index, word) in words.iter().enumerate() {
        let found = marks(byte, word);
        if found != 0 {
            return Some(8 * index + found.trailing_zeros() as usize / 8);
        }
    }
    Some(8 * words.len() + rest.iter().position(|&other| other == byte)?)
}

#[inline(always)]
fn find_last(byte: u8, text: &[u8]) -> Option<usize> {
    let (rest, words) = text.as_rchunks();
    for (index, word) in words.iter().enumerate().rev() {
        let found = marks(byte, word);
        if found != 0 {
            return Some(rest.len() + 8 * index + found.ilog2() as usize / 8);
        }
    }
    rest.iter().rposition(|&other| other == byte)
}

/// The top bit of each byte of `word` that is `byte`.
#[inline(always)]
fn marks(byte: u8, word: &[u8; 8]) -> u64 {
    const LOW_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
    let difference = u64::from_le_bytes(*word) ^ u64::from_le_bytes([byte; 8]);
    !(((difference & LOW_BITS) + LOW_BITS) | difference | LOW_BITS)
}

/// A field, unless it is the dash that stands for none.
pub fn given(field: &[u8]) -> Option<&[u8]> {
    (!matches!(field, b"" | b"-")).then_some(field)
}

/// Whether a field can be the name of a host or a container.
pub fn is_name(field: &[u8]) -> bool {
    !field.is_empty()
        && field.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(byte))
}

#[inline]
pub fn number(field: &[u8]) -> Option<u64> {
    let add_digit = |number: u64, &byte: &u8| {
        number.checked_mul(10)?.checked_add(u64::from(char::from(byte).to_digit(10)?))
    };
    given(field)?.iter().try_fold(0, add_digit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_agree_with_memchr() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let text: Vec<_> =
                (0..random.usize(..40)).map(|_| b" !\0\x1f\xa0\xffab"[random.usize(..8)]).collect();
            assert_eq!(find(b' ', &text), memchr::memchr(b' ', &text));
            assert_eq!(find_last(b' ', &text), memchr::memrchr(b' ', &text));
        }
    }
}
