//! Envoy's default format, and Istio's, which adds the fields in braces:
//!
//! `[time] "request" status flags {details termination "failure"} received sent duration upstream_time
//! "x-forwarded-for" "user-agent" "x-request-id" "authority" "upstream"
//! {cluster upstream_local downstream_local downstream_remote server_name route}`

use tidegate::request::address;
use tidegate::time::Millis;

use super::mesh::Hop;
use super::scan::{Scanner, given, number};
use super::{LogTime, Skip, rfc3339};
use crate::replay::entry::EntryWriter;
use crate::replay::fields::Field;

pub fn parse(
    line: &[u8],
    times: &mut rfc3339::Parser,
    entry: &mut EntryWriter,
) -> Result<LogTime, Skip> {
    let mut line = Scanner(&line[1..]);
    let time = line.until(b']').ok_or(Skip::UnknownFormat)?;
    let (method, target) = line.request_line()?;
    let time = times.parse(time)?;
    entry.field(Field::METHOD, method);
    if let Some(target) = given(target) {
        entry.target(target);
    }
    entry.status = number(line.word());
    entry.direction = after_status(line, entry).ok_or(Skip::CutShort)?.direction()?;
    if given(target).is_none() && !entry.has_address() {
        return Err(Skip::NoAddressOrPath);
    }
    Ok(time)
}

/// Envoy escapes nothing, so the user agent is whatever lies between the fields that are read from
/// the left and those that are read from the right.
fn after_status<'a>(mut line: Scanner<'a>, entry: &mut EntryWriter) -> Option<Hop<'a>> {
    let mut numbers = Scanner(line.until(b'"')?);
    if !has_sizes_after_flags(numbers.0) {
        let _failure = until_closing_quote(&mut line)?;
        numbers = Scanner(line.until(b'"')?);
    }
    let _upstream_time = numbers.last_word();
    entry.duration = number(numbers.last_word()).map(Millis);
    let forwarded_for = until_closing_quote(&mut line)?;
    line.open_quote()?;

    let mut istio_fields = Scanner(line.back_until(b'"')?);
    let _upstream = last_quoted(&mut line)?;
    let (host, request_id) = (last_quoted(&mut line)?, last_quoted(&mut line)?);

    let (route, _server_name) = (istio_fields.last_word(), istio_fields.last_word());
    let remote = istio_fields.last_word();
    if !entry.address(remote) {
        // At the edge, Envoy adds its peer's address to the end.
        entry.address(address::from_end([forwarded_for].into_iter(), 1).unwrap_or_default());
    }
    let fields = [
        (Field::FORWARDED_FOR, forwarded_for),
        (Field::USER_AGENT, line.0),
        (Field::REQUEST_ID, request_id),
        (Field::HOST, host),
        (Field::ROUTE, if remote.is_empty() { b"" } else { route }),
    ];
    for (field, value) in fields {
        if let Some(value) = given(value) {
            entry.field(field, value);
        }
    }
    let (downstream_local, upstream_local) = (istio_fields.last_word(), istio_fields.last_word());
    let cluster = istio_fields.0.trim_ascii_start();
    Some(Hop { cluster, upstream_local, downstream_local, downstream_remote: remote })
}

/// Whether these are Envoy's `flags received sent duration upstream_time`.
fn has_sizes_after_flags(fields: &[u8]) -> bool {
    let mut fields = Scanner(fields);
    let _flags = fields.word();
    number(fields.word()).is_some() && number(fields.word()).is_some()
}

/// Takes the rest of a quoted field, which ends at a quotation mark before a space.
#[inline]
fn until_closing_quote<'a>(line: &mut Scanner<'a>) -> Option<&'a [u8]> {
    let rest = line.0;
    loop {
        line.until(b'"')?;
        if line.0.starts_with(b" ") {
            return Some(&rest[..rest.len() - line.0.len() - 1]);
        }
    }
}

/// Takes `" "field` off the end.
#[inline]
fn last_quoted<'a>(line: &mut Scanner<'a>) -> Option<&'a [u8]> {
    let rest = line.0;
    loop {
        line.back_until(b'"')?;
        if let Some(before) = line.0.strip_suffix(b"\" ") {
            line.0 = before;
            return Some(&rest[before.len() + 3..]);
        }
    }
}
