//! `response` as a policy writes it.

use super::grammar;
use super::node::{Node, nearest};
use super::sources::header_name;
use crate::policy::{Piece, Response, Template};
use crate::request::fields::is_token;
use crate::time::DAY;

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_HEADER_BYTES: usize = 4_096;
const MAX_HEADERS: usize = 32;

const PLACEHOLDERS: [&str; 3] = ["rule", "limit", "retry_after"];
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
        retry_jitter: 0,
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
    let [
        status,
        body,
        content_type,
        headers,
        quota_headers,
        suffix,
        reset,
        retry_after,
        retry_jitter,
    ] = node.fields(&grammar::RESPONSE);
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
            node.items().iter().filter_map(|it| it.choice(grammar::QUOTA_HEADERS)).collect();
        (response.x_ratelimit_headers, response.ietf_headers) =
            (chosen.contains(&0), chosen.contains(&1));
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
        response.reset_as_seconds = node.choice(grammar::RESETS) == Some(1);
    }
    if let Some(node) = retry_after {
        response.retry_after_as_date = node.choice(grammar::RETRY_AFTERS) == Some(1);
    }
    if let Some(jitter) = retry_jitter.and_then(|node| node.duration(0, DAY)) {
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

/// Braces that hold no placeholder are text, as those of JSON and CSS are.
fn template(text: &str, node: &Node) -> Template {
    let mut pieces = Template::new();
    let mut start = 0;
    for (open, _) in text.match_indices('{') {
        let inside = &text[open + 1..];
        let length = inside.find(|it: char| !it.is_ascii_alphabetic() && !"_-".contains(it));
        let Some((word, _)) =
            length.map(|at| inside.split_at(at)).filter(|it| it.1.starts_with('}'))
        else {
            continue;
        };
        match PLACEHOLDERS.iter().position(|known| *known == word) {
            Some(at) => {
                pieces.push(Piece::Text(text[start..open].into()));
                pieces.push([Piece::Rule, Piece::Limit, Piece::RetryAfter][at].clone());
                start = open + word.len() + 2;
            }
            None => {
                if let Some(known) = nearest(word, &PLACEHOLDERS) {
                    node.report(&format!(
                        "unknown placeholder {{{word}}}; did you mean {{{known}}}?"
                    ));
                }
            }
        }
    }
    pieces.push(Piece::Text(text[start..].into()));
    pieces.retain(|piece| !matches!(piece, Piece::Text(text) if text.is_empty()));
    pieces
}
