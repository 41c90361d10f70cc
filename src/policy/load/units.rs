//! Durations, offsets and sizes.

use bytesize::ByteSize;

use super::node::{Node, quoted};
use crate::algorithm::{MAX_WINDOW, Window};
use crate::time::{DAY, Millis, SECOND};

const MIN_MEMORY: u64 = 64 << 10;
const MAX_MEMORY: u64 = 16 << 30;

/// In minutes.
const MAX_UTC_OFFSET: i16 = 14 * 60;

/// The longest that a request may be delayed.
pub const MAX_DELAY: Millis = Millis(3_600 * SECOND.0);

impl Node<'_> {
    pub fn window(&self) -> Option<Window> {
        let word = self.json.as_str().unwrap_or_default().to_ascii_lowercase();
        if ["month", "1month", "1 month"].contains(&word.trim()) {
            return Some(Window::Month);
        }
        self.duration(Millis(1), MAX_WINDOW).map(Window::Span)
    }

    pub fn duration(&self, least: Millis, most: Millis) -> Option<Millis> {
        let millis = match (self.as_number(), self.json.as_str()) {
            (Some(seconds), _) => seconds * 1e3,
            (None, Some(text)) => self.parse_duration(text.trim())?,
            (None, None) => {
                return self.expected("a number of seconds, or a duration such as \"1m\"");
            }
        };
        if !(least.0 as f64..=most.0 as f64).contains(&millis) {
            return self.expected(&format!(
                "a duration from {} to {}",
                span_text(least),
                span_text(most)
            ));
        }
        if (millis - millis.round()).abs() > 1e-4 {
            return self.expected("a whole number of milliseconds");
        }
        Some(Millis(millis.round() as u64))
    }

    fn parse_duration(&self, text: &str) -> Option<f64> {
        let lower = text.to_ascii_lowercase();
        let has_unit = |text: &str, units: &[&str]| {
            text.split(|it: char| !it.is_ascii_alphabetic()).any(|unit| units.contains(&unit))
        };
        let fault = if has_unit(text, &["M"]) {
            "could mean minutes or months; write `m` for minutes, or \"month\" for a calendar month"
        } else if has_unit(&lower, &["month", "months", "y", "yr", "yrs", "year", "years"]) {
            "has no fixed length; write it in days, such as \"30d\" (only a window can be \"month\")"
        } else {
            let count =
                if lower.starts_with(|it: char| it.is_ascii_alphabetic()) { "1" } else { "" };
            match humantime::parse_duration(&format!("{count}{lower}")) {
                Ok(span) => return Some(span.as_secs_f64() * 1e3),
                Err(_) => {
                    "is not a duration; write one such as \"500ms\", \"10s\", \"1m\", \"1h\" or \"1d\""
                }
            }
        };
        self.refuse(&format!("{} {fault}", quoted(text)))
    }

    /// In minutes.
    pub fn utc_offset(&self) -> Option<i16> {
        let number = |tens: u8, ones: u8| i16::from(tens - b'0') * 10 + i16::from(ones - b'0');
        let minutes = match *self.json.as_str().unwrap_or_default().trim().as_bytes() {
            [
                sign @ (b'+' | b'-'),
                a @ b'0'..=b'1',
                b @ b'0'..=b'9',
                b':',
                c @ b'0'..=b'5',
                d @ b'0'..=b'9',
            ] => Some((number(a, b) * 60 + number(c, d)) * if sign == b'-' { -1 } else { 1 }),
            _ => None,
        };
        minutes.filter(|minutes| minutes.abs() <= MAX_UTC_OFFSET).or_else(|| {
            self.expected("a fixed offset from \"-14:00\" to \"+14:00\", such as \"+09:00\"")
        })
    }

    pub fn memory_size(&self) -> Option<u64> {
        let text = self.text()?;
        let text = text.trim();
        if text.ends_with(['k', 'K', 'm', 'M', 'g', 'G']) {
            return self.expected("a size with a full unit, such as \"64MiB\" or \"64MB\"");
        }
        let bytes = text.parse::<ByteSize>().ok().map(|size| size.as_u64());
        bytes
            .filter(|bytes| (MIN_MEMORY..=MAX_MEMORY).contains(bytes))
            .or_else(|| self.expected("a size from \"64KiB\" to \"16GiB\""))
    }
}

/// A span as a policy would write it, in the largest unit that divides it.
pub fn span_text(span: Millis) -> String {
    let units = [(DAY, "d"), (SECOND * 3_600, "h"), (SECOND * 60, "m"), (SECOND, "s")];
    let unit = units.into_iter().find(|&(size, _)| span >= size && span.0.is_multiple_of(size.0));
    let (size, name) = unit.unwrap_or((Millis(1), "ms"));
    format!("{}{name}", span.0 / size.0)
}
