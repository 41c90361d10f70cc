//! JSON Lines: replay's own fields, and the names that Istio and Envoy Gateway give them.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::scan::given;
use super::{Micros, Skip, rfc3339, within_the_clock};
use crate::replay::entry::EntryWriter;
use crate::replay::fields::{Field, Side};

pub fn parse(
    line: &[u8],
    times: &mut rfc3339::Parser,
    entry: &mut EntryWriter,
) -> Result<Micros, Skip> {
    // Checked once for the line, which is quicker than once for each string.
    let line = str::from_utf8(line).map_err(|_| Skip::BadJson)?;
    let mut json = serde_json::Deserializer::from_str(line);
    let time = json.deserialize_map(Line(entry, times)).and_then(|time| json.end().map(|()| time));
    time.map_err(|error| if error.is_data() { Skip::JsonType } else { Skip::BadJson })?
}

enum Key {
    Time,
    Address,
    Path,
    Status,
    Duration,
    Field(Field),
    Headers(Side),
}

fn key_named(name: &str) -> Option<Key> {
    Some(match name {
        "time" | "start_time" => Key::Time,
        "ip" | "downstream_remote_address" => Key::Address,
        "path" | "x-envoy-origin-path" => Key::Path,
        "status" | "response_code" => Key::Status,
        "duration" => Key::Duration,
        "method" => Key::Field(Field::METHOD),
        "host" | "authority" | ":authority" => Key::Field(Field::HOST),
        "route" | "route_name" => Key::Field(Field::ROUTE),
        "user_agent" | "user-agent" => Key::Field(Field::USER_AGENT),
        "x_forwarded_for" | "x-forwarded-for" => Key::Field(Field::FORWARDED_FOR),
        "request_id" | "x-request-id" => Key::Field(Field::REQUEST_ID),
        "headers" => Key::Headers(Side::Request),
        "response_headers" => Key::Headers(Side::Response),
        _ if name.bytes().any(|byte| byte.is_ascii_uppercase()) => {
            return key_named(&name.to_ascii_lowercase());
        }
        _ => return None,
    })
}

struct Line<'a>(&'a mut EntryWriter, &'a mut rfc3339::Parser);

impl<'de> Visitor<'de> for Line<'_> {
    type Value = Result<Micros, Skip>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a request")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (Self(entry, times), mut time) = (self, Err(Skip::NoTime));
        while let Some(key) = map.next_key_seed(Name(key_named))? {
            match key {
                Some(Key::Time) => time = map.next_value_seed(QuantityVisitor(times))?.time(),
                Some(Key::Status) => {
                    entry.status = map.next_value_seed(QuantityVisitor(times))?.whole_number()
                }
                Some(Key::Duration) => {
                    entry.duration = map.next_value_seed(QuantityVisitor(times))?.whole_number()
                }
                Some(Key::Address) => {
                    map.next_value_seed(&mut Each(|ip: &[u8]| _ = entry.address(ip)))?
                }
                Some(Key::Path) => map.next_value_seed(&mut Each(|path: &[u8]| {
                    given(path).into_iter().for_each(|path| entry.target(path));
                }))?,
                Some(Key::Field(field)) => map.next_value_seed(&mut Each(|value: &[u8]| {
                    given(value).into_iter().for_each(|value| entry.field(field, value));
                }))?,
                Some(Key::Headers(side)) => map.next_value_seed(Headers(entry, side))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(time)
    }
}

/// Looks up the name of a field, with no copy of it.
struct Name<F>(F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for Name<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<T, D::Error> {
        json.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> T> Visitor<'_> for Name<F> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<T, E> {
        Ok(self.0(name))
    }
}

/// An object of headers, or null.
struct Headers<'a>(&'a mut EntryWriter, Side);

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
        let Self(entry, side) = self;
        while let Some(field) =
            map.next_key_seed(Name(|name: &str| entry.fields().header(side, name.as_bytes())))?
        {
            match field {
                Some(field) => {
                    map.next_value_seed(&mut Each(|value: &[u8]| entry.field(field, value)))?
                }
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// Calls a function with the text of a value, or of each value in a list.
struct Each<F>(F);

impl<'de, F: FnMut(&[u8])> DeserializeSeed<'de> for &mut Each<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de, F: FnMut(&[u8])> Visitor<'de> for &mut Each<F> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("text or a number")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0(text.as_bytes().trim_ascii());
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.visit_str(if value { "true" } else { "false" })
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.visit_str(itoa::Buffer::new().format(number))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_str(itoa::Buffer::new().format(number))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }
}

/// A number, which may be in quotes, or a time in RFC 3339.
enum Quantity {
    Number(f64),
    Time(Result<Micros, Skip>),
}

impl Quantity {
    fn whole_number(self) -> Option<u64> {
        if let Self::Number(number) = self { Some(number as u64) } else { None }
    }

    fn time(self) -> Result<Micros, Skip> {
        match self {
            // Rounded, because the double nearest to 13.123 may lie just below it.
            Self::Number(seconds) => within_the_clock((seconds * 1e6 + 0.5) as i64),
            Self::Time(time) => time,
        }
    }
}

struct QuantityVisitor<'a>(&'a mut rfc3339::Parser);

impl<'de> DeserializeSeed<'de> for QuantityVisitor<'_> {
    type Value = Quantity;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Quantity, D::Error> {
        json.deserialize_any(self)
    }
}

impl Visitor<'_> for QuantityVisitor<'_> {
    type Value = Quantity;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a number or a time")
    }

    fn visit_str<E>(self, text: &str) -> Result<Quantity, E> {
        let text = text.trim_ascii();
        let number = text.parse().ok().filter(|number: &f64| number.is_finite());
        Ok(number.map_or_else(|| Quantity::Time(self.0.parse(text.as_bytes())), Quantity::Number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Quantity, E> {
        Ok(Quantity::Number(number as f64))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Quantity, E> {
        Ok(Quantity::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Quantity, E> {
        Ok(Quantity::Number(number))
    }

    fn visit_unit<E>(self) -> Result<Quantity, E> {
        Ok(Quantity::Time(Err(Skip::NoTime)))
    }
}
