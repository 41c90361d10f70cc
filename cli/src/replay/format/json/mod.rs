//! JSON Lines, with replay's own names for the fields or with a known server's.

mod names;
mod values;

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use self::names::{Dialect, Key, Text};
use self::values::{Each, Name, QuantityVisitor};
use super::mesh::Hop;
use super::scan::given;
use tidegate::time::{Micros, Millis};

use super::{LogTime, Skip, rfc3339};
use crate::replay::entry::EntryWriter;
use crate::replay::fields::{Field, Side};

#[derive(Default)]
pub struct Parser {
    times: rfc3339::Parser,
    found: Found,
    texts: [Vec<u8>; Text::COUNT],
    forwarded_for: Vec<u8>,
}

#[derive(Default)]
struct Found {
    time: Option<Result<LogTime, Skip>>,
    start_time: Option<Result<LogTime, Skip>>,
    time_is_end: bool,
    duration: Option<Micros>,
    /// The line has a place for a method, and none in it, as for a TCP connection.
    lacks_method: bool,
}

impl Parser {
    pub fn parse(&mut self, line: &[u8], entry: &mut EntryWriter) -> Result<LogTime, Skip> {
        // Checked once for the line, which is quicker than once for each string.
        let line = str::from_utf8(line).map_err(|_| Skip::BadJson)?;
        self.parse_as(Dialect::Standard, line, entry).or_else(|skip| {
            let dialect = Dialect::of(line).ok_or(skip)?;
            entry.clear();
            self.parse_as(dialect, line, entry)
        })
    }

    fn parse_as(
        &mut self,
        dialect: Dialect,
        line: &str,
        entry: &mut EntryWriter,
    ) -> Result<LogTime, Skip> {
        self.found = Found::default();
        self.texts.iter_mut().for_each(Vec::clear);
        self.forwarded_for.clear();
        let mut json = serde_json::Deserializer::from_str(line);
        json.deserialize_map(Object { dialect, parser: self, entry })
            .and_then(|()| json.end())
            .map_err(|error| if error.is_data() { Skip::JsonType } else { Skip::BadJson })?;
        // Caddy's error log repeats the requests that failed.
        let is_access_log = self.text(Text::Logger).starts_with(b"http.log.access");
        if matches!(dialect, Dialect::Caddy) && !is_access_log {
            return Err(Skip::NoAddressOrPath);
        }
        let time = self.start_time()?;
        self.write_texts(entry)?;
        entry.duration = self.found.duration.map(|micros| Millis(micros.0 / 1_000));
        Ok(time)
    }

    fn start_time(&self) -> Result<LogTime, Skip> {
        let Found { time, start_time, time_is_end, duration, .. } = self.found;
        let time =
            start_time.filter(Result::is_ok).or(time).or(start_time).ok_or(Skip::NoTime)??;
        Ok(time.saturating_sub(duration.filter(|_| time_is_end).unwrap_or_default().0))
    }

    fn write_texts(&self, entry: &mut EntryWriter) -> Result<(), Skip> {
        let path = given(self.text(Text::OriginalPath)).or(given(self.text(Text::Path)));
        if path.is_none() && self.found.lacks_method {
            return Err(Skip::NoRequest);
        }
        let has_address =
            entry.address_list(self.text(Text::Client)) || entry.address(self.text(Text::Address));
        match path {
            Some(path) => entry.target(path),
            None if has_address => {}
            None => return Err(Skip::NoAddressOrPath),
        }
        entry.compare_with_forwarded(&self.forwarded_for);
        entry.signs.envoy_gateway_path =
            !self.text(Text::OriginalPath).is_empty() && self.text(Text::Path).is_empty();
        let hop = Hop {
            cluster: self.text(Text::Cluster),
            upstream_local: self.text(Text::UpstreamLocal),
            downstream_local: self.text(Text::DownstreamLocal),
            downstream_remote: self.text(Text::Address),
        };
        entry.direction = hop.direction()?;
        Ok(())
    }

    fn text(&self, text: Text) -> &[u8] {
        &self.texts[text as usize]
    }

    #[inline]
    fn write_field(&mut self, field: Field, value: &[u8], entry: &mut EntryWriter) {
        // Caddy and Traefik write this for a secret. As a key, it would make one client of all.
        if value == b"REDACTED" {
            return;
        }
        if field == Field::FORWARDED_FOR {
            self.forwarded_for.push(b',');
            self.forwarded_for.extend_from_slice(value);
        }
        entry.field(field, value);
    }
}

/// A line, or an object within it that has more of the request's fields.
struct Object<'a> {
    dialect: Dialect,
    parser: &'a mut Parser,
    entry: &'a mut EntryWriter,
}

impl<'de> DeserializeSeed<'de> for Object<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a request")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self { dialect, parser, entry } = self;
        while let Some(key) =
            map.next_key_seed(Name(|name: &str| dialect.key(name, entry.fields())))?
        {
            let (found, quantity) = (&mut parser.found, QuantityVisitor(&mut parser.times));
            match key {
                Some(key @ (Key::Time | Key::EndTime)) => {
                    found.time = Some(map.next_value_seed(quantity)?.time());
                    found.time_is_end = matches!(key, Key::EndTime);
                }
                Some(Key::StartTime) => {
                    found.start_time = Some(map.next_value_seed(quantity)?.time())
                }
                Some(Key::Status) => {
                    entry.status = map.next_value_seed(quantity)?.number().map(|it| it as u64)
                }
                Some(Key::Duration(unit)) => {
                    let number = map.next_value_seed(quantity)?.number();
                    found.duration = number.map(|it| Micros((it * unit + 0.5) as u64));
                }
                Some(Key::ServiceTime) => map.next_value_seed(&mut Each(|value: &[u8]| {
                    entry.signs.envoy_headers = given(value).is_some();
                }))?,
                Some(Key::Text(text)) => map.next_value_seed(&mut Each(|value: &[u8]| {
                    let kept = &mut parser.texts[text as usize];
                    if kept.is_empty() {
                        kept.extend_from_slice(given(value).unwrap_or_default());
                    }
                }))?,
                Some(Key::Field(field)) => {
                    let mut is_given = false;
                    map.next_value_seed(&mut Each(|value: &[u8]| {
                        if let Some(value) = given(value) {
                            is_given = true;
                            parser.write_field(field, value, entry);
                        }
                    }))?;
                    parser.found.lacks_method |= field == Field::METHOD && !is_given;
                }
                Some(Key::Headers(side)) => map.next_value_seed(Headers { side, parser, entry })?,
                Some(Key::Object(dialect)) => {
                    map.next_value_seed(Object { dialect, parser, entry })?
                }
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// An object of headers, or null.
struct Headers<'a> {
    side: Side,
    parser: &'a mut Parser,
    entry: &'a mut EntryWriter,
}

impl<'de> DeserializeSeed<'de> for Headers<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Headers<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("headers")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self { side, parser, entry } = self;
        while let Some(field) =
            map.next_key_seed(Name(|name: &str| entry.fields().header(side, name.as_bytes())))?
        {
            match field {
                Some(field) => map.next_value_seed(&mut Each(|value: &[u8]| {
                    parser.write_field(field, value, entry)
                }))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
