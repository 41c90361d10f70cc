//! Reads JSON names and values without copying them.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};

use crate::replay::format::{LogTime, Skip, rfc3339, within_the_clock};

/// Looks up the name of a field, with no copy of it.
pub struct Name<F>(pub F);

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

/// Calls a function with the text of a value, or of each value in a list.
pub struct Each<F>(pub F);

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
pub enum Quantity {
    Number(f64),
    Time(Result<LogTime, Skip>),
}

impl Quantity {
    pub fn number(self) -> Option<f64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    pub fn time(self) -> Result<LogTime, Skip> {
        match self {
            // Rounded, because the double nearest to 13.123 may lie just below it.
            Self::Number(seconds) => within_the_clock((seconds * 1e6 + 0.5) as i64),
            Self::Time(time) => time,
        }
    }
}

pub struct QuantityVisitor<'a>(pub &'a mut rfc3339::Parser);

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
