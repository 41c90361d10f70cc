//! Common and Combined Log Format, as Apache and nginx write them:
//!
//! `[vhost] address ident user [time] "request" status bytes ["referer" "user agent"]`

use jiff::fmt::strtime;

use super::scan::{Scanner, given, number};
use super::{Micros, Skip, micros_of};
use crate::replay::entry::EntryWriter;
use crate::replay::fields::Field;

#[derive(Default)]
pub struct Parser {
    /// Most lines have the time of the line before.
    last_time: Option<([u8; TIME_BYTES], Micros)>,
    unescaped: Vec<u8>,
}

const TIME_BYTES: usize = "29/Jan/2025:00:00:13 +0000".len();

impl Parser {
    pub fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<Micros, Skip> {
        let mut line = Scanner(line);
        let (first, second) = (line.word(), line.word());
        let time = time_field(&mut line).ok_or(Skip::UnknownFormat)?;
        let (method, target) = line.request_line()?;
        let time = self.time(time)?;
        let (status, bytes) = (line.word(), line.word());
        if bytes.is_empty() {
            return Err(Skip::CutShort);
        }

        if given(second).is_some() && entry.address(second) {
            entry.field(Field::HOST, first);
        } else {
            entry.address(first);
        }
        entry.field(Field::METHOD, method);
        entry.target(self.unescape(target));
        entry.status = number(status);
        if entry.wants(Field::REFERER) || entry.wants(Field::USER_AGENT) {
            for field in [Field::REFERER, Field::USER_AGENT] {
                if let Some(value) = quoted(&mut line).and_then(given) {
                    entry.field(field, self.unescape(value));
                }
            }
        }
        Ok(time)
    }

    fn time(&mut self, text: &[u8]) -> Result<Micros, Skip> {
        if let Some((last_text, time)) = self.last_time
            && last_text == text
        {
            return Ok(time);
        }
        let time =
            strtime::parse("%d/%b/%Y:%H:%M:%S %z", text).and_then(|time| time.to_timestamp());
        let time = micros_of(time.map_err(|_| Skip::BadTime)?)?;
        self.last_time = text.try_into().ok().map(|text| (text, time));
        Ok(time)
    }

    /// Undoes the server's `\"`, `\\`, `\t` and `\xhh`.
    fn unescape<'a>(&'a mut self, mut field: &'a [u8]) -> &'a [u8] {
        if memchr::memchr(b'\\', field).is_none() {
            return field;
        }
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        self.unescaped.clear();
        loop {
            let (byte, length) = match field {
                [] => return &self.unescaped,
                [b'\\', b'x', high, low, ..] => match digit(high).zip(digit(low)) {
                    Some((high, low)) => ((high << 4 | low) as u8, 4),
                    None => (b'\\', 1),
                },
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', byte @ (b'"' | b'\\'), ..] => (*byte, 2),
                [byte, ..] => (*byte, 1),
            };
            self.unescaped.push(byte);
            field = &field[length..];
        }
    }
}

/// The brackets before the request. Earlier ones are part of a user's name.
fn time_field<'a>(line: &mut Scanner<'a>) -> Option<&'a [u8]> {
    loop {
        let before = line.until(b']')?;
        if line.0.trim_ascii_start().starts_with(b"\"") {
            return Some(&before[memchr::memrchr(b'[', before)? + 1..]);
        }
    }
}

fn quoted<'a>(line: &mut Scanner<'a>) -> Option<&'a [u8]> {
    line.open_quote()?;
    let (rest, mut end) = (line.0, 0);
    loop {
        end += memchr::memchr2(b'"', b'\\', rest.get(end..)?)?;
        if rest[end] == b'"' {
            line.0 = &rest[end + 1..];
            return Some(&rest[..end]);
        }
        end += 2;
    }
}
