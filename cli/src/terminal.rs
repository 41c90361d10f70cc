//! Users' text, made safe to print.

use std::fmt::{self, Write as _};
use std::io::{self, Write};

/// Whether a character could steer a terminal, or reorder or hide what it shows.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
        )
}

/// Displays text with an escape for each unsafe character.
pub struct Text<'a>(pub &'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| {
            if is_unsafe(character) {
                write!(out, "{}", character.escape_default())
            } else {
                out.write_char(character)
            }
        })
    }
}

/// Writes JSON and a line end, escaping the unsafe characters that JSON lets stand.
pub fn write_json(out: &mut impl Write, json: &[u8]) -> io::Result<()> {
    if json.iter().max() < Some(&0x7f) {
        out.write_all(json)?;
    } else {
        for character in String::from_utf8_lossy(json).chars() {
            if character != '\n' && is_unsafe(character) {
                write!(out, "\\u{:04x}", u32::from(character))?;
            } else {
                write!(out, "{character}")?;
            }
        }
    }
    out.write_all(b"\n")
}
