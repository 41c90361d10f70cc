//! `response` as a policy writes it.

use super::grammar::ResponseFields;
use super::grammar::{self, QuotaHeaders};
use super::node::{Node, nearest};
use super::sources::header_name;
use crate::policy::{Piece, Response, Template};
use crate::request::fields::is_token;
use crate::time::{DAY, Millis};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_HEADER_BYTES: usize = 4_096;
const MAX_HEADERS: usize = 32;

const PLACEHOLDERS: [&str; 5] = ["rule", "limit", "retry_after", "remaining", "reset"];
const PIECES: [Piece; 5] =
    [Piece::Rule, Piece::Limit, Piece::RetryAfter, Piece::Remaining, Piece::Reset];
/// A near miss of the first few is an error. For the rest it is only a warning, so that a policy
/// that has `{reset_at}` or `{preset}` as text goes on loading.
const STRICTLY_SPELLED: usize = 3;

const PROBLEM_JSON: &str = "application/problem+json";

/// A response whose content type is still open: empty, unless the policy gave one.
pub fn unset() -> Response {
    Response {
        status: 429,
        body: None,
        content_type: String::new(),
        headers: Vec::new(),
        x_ratelimit_headers: true,
        ietf_headers: false,
        header_suffix: String::new(),
        reset_as_seconds: false,
        retry_after_as_date: false,
        retry_jitter: Millis::ZERO,
    }
}

/// Gives a body that plainly is not JSON a type to match.
pub fn settle_content_type(response: &mut Response) {
    let is_json = response.body.as_ref().is_none_or(|body| {
        matches!(body.first(), Some(Piece::Text(text)) if text.trim_start().starts_with(['{', '[']))
    });
    if response.content_type.is_empty() {
        response.content_type =
            if is_json { PROBLEM_JSON } else { "text/plain; charset=utf-8" }.into();
    }
}

/// Replaces the fields of `response` that `node` gives.
pub fn apply(node: &Node, response: &mut Response) {
    let ResponseFields {
        status,
        body,
        content_type,
        headers,
        quota_headers,
        header_suffix: suffix,
        reset,
        retry_after,
        retry_jitter,
    } = ResponseFields::read(node);
    if let Some(status) = status.and_then(|node| node.integer(400, 599)) {
        response.status = status as u16;
    }
    if let Some(node) = body {
        response.body = match node.text() {
            Some(text) if text.len() > MAX_BODY_BYTES => node.expected("a body of at most 64KiB"),
            text => text.map(|text| template(&text, &node)),
        };
    }
    if let Some(node) = content_type {
        let text = header_value(&node).map(|text| match text.contains('/') {
            true => Some(text),
            false => node.expected("a media type such as \"text/plain\""),
        });
        response.content_type = text.flatten().unwrap_or_default();
    }
    if let Some(node) = headers {
        response.headers = extra_headers(&node);
    }
    if let Some(node) = quota_headers {
        let chosen: Vec<_> =
            node.items().iter().filter_map(|it| it.choice(&grammar::QUOTA_HEADERS)).collect();
        (response.x_ratelimit_headers, response.ietf_headers) =
            (chosen.contains(&QuotaHeaders::XRateLimit), chosen.contains(&QuotaHeaders::Ietf));
    }
    if let Some(node) = suffix
        && let Some(text) = node.text()
    {
        if !text.is_empty() && (!is_token(&text) || text.len() > 64) {
            node.expected::<()>(
                "the end of a header's name, such as \"-Tokens\", of at most 64 bytes",
            );
        }
        response.header_suffix = text.to_ascii_lowercase();
    }
    if let Some(node) = reset {
        response.reset_as_seconds = node.choice(&grammar::RESET_IS_SECONDS).unwrap_or(false);
    }
    if let Some(node) = retry_after {
        response.retry_after_as_date = node.choice(&grammar::RETRY_AFTER_IS_DATE).unwrap_or(false);
    }
    if let Some(jitter) = retry_jitter.and_then(|node| node.duration(Millis::ZERO, DAY)) {
        response.retry_jitter = jitter;
    }
}

fn extra_headers(node: &Node) -> Vec<(String, Template)> {
    let entries = node.entries();
    if entries.len() > MAX_HEADERS {
        return node
            .refuse(&format!("the most headers allowed is {MAX_HEADERS}"))
            .unwrap_or_default();
    }
    let mut headers = Vec::<(String, Template)>::new();
    for (name, node) in &entries {
        let value = template(&header_value(node).unwrap_or_default(), node);
        match header_name(name).as_deref() {
            Err(fault) => node.report(fault),
            Ok("content-type") => node.report("set this with `content_type`"),
            Ok(
                "retry-after" | "content-length" | "transfer-encoding" | "connection"
                | "grpc-status",
            ) => {
                node.report("the proxy sets this header itself; remove it");
            }
            Ok(name) if headers.iter().any(|other| other.0 == name) => {
                node.report("is given twice; keep one")
            }
            Ok(name) => headers.push((name.into(), value)),
        }
    }
    headers
}

fn header_value(node: &Node) -> Option<String> {
    let text = node.text()?;
    let text = text.trim_ascii();
    if text.len() > MAX_HEADER_BYTES || text.contains(|it: char| it.is_control() && it != '\t') {
        return node.expected(
            "a header value: one line of at most 4096 bytes, with no control characters",
        );
    }
    Some(text.into())
}

/// Each `{word}`, with the place of its opening brace.
fn words_in_braces(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices('{').filter_map(|(open, _)| {
        let inside = &text[open + 1..];
        let length = inside.find(|it: char| !it.is_ascii_alphabetic() && !"_-".contains(it))?;
        let (word, rest) = inside.split_at(length);
        (length > 0 && rest.starts_with('}')).then_some((open, word))
    })
}

/// Braces that hold no placeholder are text, as those of JSON and CSS are.
fn template(text: &str, node: &Node) -> Template {
    let mut pieces = Template::new();
    let mut start = 0;
    for (open, word) in words_in_braces(text) {
        if let Some(at) = PLACEHOLDERS.iter().position(|known| *known == word) {
            pieces.push(Piece::Text(text[start..open].into()));
            pieces.push(PIECES[at].clone());
            start = open + word.len() + 2;
        } else if let Some(known) = nearest(word, &PLACEHOLDERS[..STRICTLY_SPELLED]) {
            node.report(&format!("unknown placeholder {{{word}}}; did you mean {{{known}}}?"));
        }
    }
    pieces.push(Piece::Text(text[start..].into()));
    pieces.retain(|piece| !matches!(piece, Piece::Text(text) if text.is_empty()));
    pieces
}

#[cfg(feature = "inspect")]
impl Response {
    /// A warning, with its fix, for each `{word}` that will be sent as it is written.
    pub fn unknown_placeholders(&self) -> Vec<String> {
        let body = self.body.iter().map(|body| ("the response's body".to_owned(), body));
        let headers =
            self.headers.iter().map(|(name, value)| (format!("the response header {name}"), value));
        let mut warnings = Vec::new();
        for (place, template) in body.chain(headers) {
            let mut seen = std::collections::HashSet::new();
            let words = template.iter().flat_map(|piece| {
                words_in_braces(if let Piece::Text(text) = piece { text } else { "" })
            });
            for (_, word) in words.filter(|(_, word)| seen.insert(*word)) {
                let fix = match nearest(word, &PLACEHOLDERS) {
                    Some(known) => format!("did you mean {{{known}}}?"),
                    None => format!("use one of {{{}}}, or remove it", PLACEHOLDERS.join("}, {")),
                };
                warnings.push(format!(
                    "{{{word}}} in {place} is not a placeholder, so it is sent as written; {fix}"
                ));
            }
        }
        warnings
    }
}
