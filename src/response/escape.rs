//! Making text safe for the place that it goes.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};

/// For the inside of a JSON string.
pub fn json(text: &str) -> String {
    let quoted = serde_json::to_string(text).unwrap_or_default();
    quoted.get(1..quoted.len().saturating_sub(1)).unwrap_or_default().to_owned()
}

pub fn header(text: &str) -> String {
    utf8_percent_encode(text, CONTROLS).collect()
}

/// For HTML and XML, attributes included.
pub fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities
        .iter()
        .fold(text.to_owned(), |text, (character, entity)| text.replace(*character, entity))
}

/// For the trailer `grpc-message`.
pub fn grpc_message(text: &[u8]) -> String {
    const UNPRINTABLE_OR_PERCENT: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(text, UNPRINTABLE_OR_PERCENT).collect()
}
