//! The limits and cost of a rule or override, some of which are read from the request.

use std::sync::Arc;

use super::reader::Reader;
use super::source::SourceId;
use crate::algorithm::{Limit, MAX_AMOUNT};

#[derive(Clone)]
pub(super) struct Terms {
    pub limits: Limits,
    pub cost: Cost,
}

impl Terms {
    /// Fails with the cost's source if one of its values is not a number, unless nothing is limited.
    pub fn resolve_cost(&self, reader: &mut Reader) -> Result<u64, SourceId> {
        match self.cost.source.filter(|_| !self.limits.written.is_empty()) {
            Some(source) => self.cost.read(source, reader).ok_or(source),
            None => Ok(self.cost.amount),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Limits {
    /// With the default of each limit that is read from a source.
    pub written: Arc<[Limit]>,
    /// The position of each such limit, and its source.
    pub sourced: Vec<(usize, SourceId)>,
}

impl Limits {
    pub fn resolve(&self, reader: &mut Reader) -> Arc<[Limit]> {
        if self.sourced.is_empty() { self.written.clone() } else { self.read(reader) }
    }

    #[inline(never)]
    fn read(&self, reader: &mut Reader) -> Arc<[Limit]> {
        let mut limits = self.written.clone();
        for &(position, source) in &self.sourced {
            let default = self.written[position].limit;
            let amounts = reader.values(source).map(|text| amount(text).unwrap_or(default));
            let limit = amounts.min().unwrap_or(default);
            if limits[position].limit != limit {
                Arc::make_mut(&mut limits)[position].limit = limit;
            }
        }
        limits
    }
}

#[derive(Clone)]
pub(super) struct Cost {
    /// The fixed cost, or the default.
    pub amount: u64,
    pub source: Option<SourceId>,
    pub response_header: Option<Arc<str>>,
}

impl Cost {
    pub fn fixed(amount: u64) -> Self {
        Self { amount, source: None, response_header: None }
    }

    pub fn is_fixed(&self) -> bool {
        self.source.is_none() && self.response_header.is_none()
    }

    #[inline(never)]
    fn read(&self, source: SourceId, reader: &mut Reader) -> Option<u64> {
        let mut values = reader.values(source);
        if values.len() == 0 {
            return Some(self.amount);
        }
        values.try_fold(1, |most, value| Some(plain_decimal(value)?.max(most)))
    }
}

/// Digits, with or without a fraction, rounded up. Servers disagree about every other way to write a
/// number: `0x384`, `0_900` and `9e2` are each 0, 9 or 900 to some.
fn plain_decimal(text: &[u8]) -> Option<u64> {
    let is_digits = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    let (whole, fraction) = match text.iter().position(|&byte| byte == b'.') {
        Some(point) => (&text[..point], &text[point + 1..]),
        None => (text, &b"0"[..]),
    };
    let round_up = u64::from(fraction.iter().any(|&digit| digit != b'0'));
    (is_digits(whole) && is_digits(fraction))
        .then(|| (leading_number(whole).0 + round_up).min(MAX_AMOUNT))
}

/// A number that is not negative, rounded down, up to [`MAX_AMOUNT`].
fn amount(text: &[u8]) -> Option<u64> {
    match leading_number(text) {
        (_, 0) if !text.trim_ascii().starts_with(b".") => None,
        (number, digits) if digits == text.len() => Some(number),
        _ => {
            let number: f64 = str::from_utf8(text.trim_ascii()).ok()?.parse().ok()?;
            Some((number as u64).min(MAX_AMOUNT))
        }
    }
}

/// The number that `text` starts with, up to [`MAX_AMOUNT`], and how many digits it has.
fn leading_number(text: &[u8]) -> (u64, usize) {
    let text = text.trim_ascii();
    let digits =
        text.strip_prefix(b"+").unwrap_or(text).iter().take_while(|it| it.is_ascii_digit());
    digits.fold((0, 0), |(number, count), digit| {
        ((number * 10 + u64::from(digit - b'0')).min(MAX_AMOUNT), count + 1)
    })
}
