//! Times in RFC 3339. Most lines are in the minute of the line before, which is read only once.

use jiff::fmt::temporal::DateTimeParser;

use super::scan::number;
use super::{LogTime, Skip, micros_of, within_the_clock};

const MINUTE_BYTES: usize = "2025-01-29T00:00:".len();
const MICROS_PER_SECOND: u64 = 1_000_000;

#[derive(Default)]
pub struct Parser {
    last_minute: Option<([u8; MINUTE_BYTES], LogTime)>,
}

impl Parser {
    #[inline]
    pub fn parse(&mut self, text: &[u8]) -> Result<LogTime, Skip> {
        let Some((minute, past)) = split_at_minute(text) else { return parse_in_full(text) };
        if let Some((last_text, start)) = &self.last_minute
            && last_text == minute
        {
            return within_the_clock((start + past) as i64);
        }
        let time = parse_in_full(text)?;
        self.last_minute = time.checked_sub(past).map(|start| (*minute, start));
        Ok(time)
    }
}

fn parse_in_full(text: &[u8]) -> Result<LogTime, Skip> {
    static PARSER: DateTimeParser = DateTimeParser::new();
    PARSER.parse_timestamp(text).map_err(|_| Skip::BadTime).and_then(micros_of)
}

/// For a time in UTC: the text of its minute, and how far past that it is.
#[inline]
fn split_at_minute(text: &[u8]) -> Option<(&[u8; MINUTE_BYTES], u64)> {
    let (minute @ [.., b':', _, _, b':'], rest) = text.split_first_chunk::<MINUTE_BYTES>()? else {
        return None;
    };
    let (seconds, fraction) = rest.strip_suffix(b"Z")?.split_at_checked(2)?;
    let micros = match fraction {
        [] => 0,
        [b'.', digits @ ..] if digits.len() <= 9 => {
            number(digits)? * 10u64.pow(9 - digits.len() as u32) / 1_000
        }
        _ => return None,
    };
    Some((minute, number(seconds).filter(|&seconds| seconds < 60)? * MICROS_PER_SECOND + micros))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remembering_the_minute_changes_no_result() {
        let minutes =
            ["2025-01-29T00:00:", "2025-01-29 23:59:", "1969-12-31T23:59:", "2025-02-30T00:00:"];
        let endings = [
            "07Z",
            "59.9Z",
            "00.123Z",
            "13.123456789Z",
            "13.1234567891Z",
            "60Z",
            "61Z",
            "07.Z",
            "07,5Z",
            "07z",
            "07+01:00",
            "07",
            "7Z",
            "-1Z",
            "07.-Z",
            "Z",
        ];
        let mut parser = Parser::default();
        for minute in minutes {
            for ending in endings.iter().chain(endings.iter().rev()) {
                let text = format!("{minute}{ending}");
                assert_eq!(parser.parse(text.as_bytes()), parse_in_full(text.as_bytes()), "{text}");
            }
        }
    }
}
