//! Common and Combined Log Format, as Apache, nginx and Traefik write them:
//!
//! `[vhost] address ident user [time] "request" status bytes ["referer" "user agent"]`
//!
//! nginx's `main` format adds `"x-forwarded-for"`, and Traefik adds `count "router" "server" 12ms`.

use jiff::fmt::strtime;
use tidegate::request::address;
use tidegate::time::Millis;

use super::scan::{Scanner, given, is_name, number};
use super::{LogTime, Skip, micros_of};
use crate::replay::entry::EntryWriter;
use crate::replay::fields::Field;

#[derive(Default)]
pub struct Parser {
    /// Most lines have the time of the line before.
    last_time: Option<([u8; TIME_BYTES], LogTime)>,
    unescaped: Vec<u8>,
}

const TIME_BYTES: usize = "29/Jan/2025:00:00:13 +0000".len();

impl Parser {
    pub fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<LogTime, Skip> {
        let (start, time, mut line) = split_at_time(line).ok_or(Skip::UnknownFormat)?;
        before_time(start, entry).ok_or(Skip::UnknownFormat)?;
        let (method, target) = line.request_line()?;
        let time = self.time(time)?;
        let (status, bytes) = (line.word(), line.word());
        if bytes.is_empty() {
            return Err(Skip::CutShort);
        }

        entry.field(Field::METHOD, method);
        entry.target(self.unescape(target));
        entry.status = number(status);
        self.after_size(line, entry);
        Ok(time)
    }

    fn after_size(&mut self, mut line: Scanner, entry: &mut EntryWriter) -> Option<()> {
        for field in [Field::REFERER, Field::USER_AGENT] {
            if let Some(value) = given(quoted(&mut line)?).filter(|_| entry.wants(field)) {
                entry.field(field, self.unescape(value));
            }
        }
        if let Some(list) = quoted(&mut line) {
            // Other formats have something else here.
            address::parse(address::from_end([list].into_iter(), 1)?)?;
            if !entry.present.contains(&Field::FORWARDED_FOR) {
                entry.field(Field::FORWARDED_FOR, self.unescape(list));
            }
            entry.compare_with_forwarded(list);
        } else {
            let _count_router_and_server =
                (number(line.word())?, quoted(&mut line)?, quoted(&mut line)?);
            entry.duration = number(line.word().strip_suffix(b"ms")?).map(Millis);
        }
        Some(())
    }

    fn time(&mut self, text: &[u8]) -> Result<LogTime, Skip> {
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

/// The time is in the brackets before the request. Earlier ones are part of a user's name.
fn split_at_time(line: &[u8]) -> Option<(&[u8], &[u8], Scanner<'_>)> {
    let mut rest = Scanner(line);
    loop {
        rest.until(b']')?;
        if rest.0.trim_ascii_start().starts_with(b"\"") {
            let mut before = Scanner(&line[..line.len() - rest.0.len() - 1]);
            let time = before.back_until(b'[')?;
            return Some((before.0, time, rest));
        }
    }
}

/// Reads `[vhost] address ident user`. With anything else here, such as syslog's prefix, it is not
/// known which word is the client.
fn before_time(start: &[u8], entry: &mut EntryWriter) -> Option<()> {
    let mut rest = Scanner(start);
    let (first, second) = (word_or_list(&mut rest), word_or_list(&mut rest));
    if second == b"-" {
        // In place of an address, a server may log a host name, a socket or a dash.
        let is_client = entry.address_list(first)
            || ((is_host(first) || first == b"unix:" || first.contains(&b','))
                && is_one_word(rest));
        return is_client.then_some(());
    }
    if entry.address_list(second) {
        entry.field(Field::HOST, first);
        return (is_host(first) && (rest.word() == b"-" || is_one_word(rest))).then_some(());
    }
    (entry.address_list(first) && is_one_word(rest)).then_some(())
}

/// Takes a word, or several that have commas between them.
fn word_or_list<'a>(line: &mut Scanner<'a>) -> &'a [u8] {
    let start = line.0.trim_ascii_start();
    while line.word().ends_with(b",") {}
    &start[..start.len() - line.0.len()]
}

fn is_one_word(mut rest: Scanner) -> bool {
    !rest.word().is_empty() && rest.word().is_empty()
}

/// A name or an address, which may have a port.
fn is_host(text: &[u8]) -> bool {
    let mut host = Scanner(text.strip_prefix(b"*.").unwrap_or(text));
    let has_port_or_none = host.back_until(b':').is_none_or(|port| number(port).is_some());
    (has_port_or_none && is_name(host.0)) || address::parse(text).is_some()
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
