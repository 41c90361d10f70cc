//! Paths and templates as a policy writes them.

use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use regex_lite::Regex;

use super::node::{Node, quoted};
use super::regexes::regex;
use crate::policy::pattern::{Pattern, Segment};
use crate::request::path::{Readings, segments};

const MAX_PATH_BYTES: usize = 2_048;

/// What a segment takes in a pattern and in an index, besides its text.
const SEGMENT_BYTES: usize = 64;

/// What clients escape in a path, besides all that is not ASCII.
const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>').add(b'?').add(b'`');

/// Each spelling under which a path in the policy must be known: its normal form, that form as a
/// client would send it, and what servers make of the path as written. With the first alone, an
/// exemption for `/status/` would never hold for the path as sent.
pub fn spellings(node: &Node, is_prefix: bool) -> Option<Vec<Pattern>> {
    let text: Arc<str> = node.text()?.into();
    if let Some(fault) = path_fault(&text) {
        return node.refuse(&format!("{} {fault}", quoted(&text)));
    }
    // Each parameter goes through the readings as its position between braces, which keeps its name's case.
    let mut names = Vec::<&str>::new();
    let mut marked = String::new();
    for segment in text.split('/').skip(1) {
        marked.push('/');
        match segment.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
            Some(name) if is_param_name(name) && !names.contains(&name) => {
                marked += &format!("{{{}}}", names.len());
                names.push(name);
            }
            _ if segment.contains(['{', '}']) => {
                return node.refuse(
                    "a parameter is a whole segment with a name of its own, as in \"/users/{id}\"; \
                     for anything else, use `path_regex`",
                );
            }
            _ => marked += segment,
        }
    }

    let mut paths = Readings::of_pattern(marked.as_bytes());
    let escaped = percent_encode(paths.first()?, ESCAPED).to_string().to_ascii_lowercase();
    paths.insert(1, escaped.into_bytes());
    let mut patterns = Vec::with_capacity(1);
    for path in paths {
        let mut parts: Vec<_> = segments(&path)?.map(|part| segment(part, &names)).collect();
        if is_prefix && path.ends_with(b"/") {
            parts.pop();
        }
        let pattern = Pattern { text: text.clone(), segments: parts.into(), is_prefix };
        if !patterns.contains(&pattern) {
            node.reserve(path.len() + pattern.segments.len() * SEGMENT_BYTES)?;
            patterns.push(pattern);
        }
    }
    Some(patterns)
}

fn segment(text: &[u8], names: &[&str]) -> Segment {
    let position = text.strip_prefix(b"{").and_then(|text| text.strip_suffix(b"}"));
    let name = position.and_then(|it| names.get(str::from_utf8(it).ok()?.parse::<usize>().ok()?));
    name.map_or_else(|| Segment::Literal(text.into()), |&name| Segment::Param(name.into()))
}

fn is_param_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-.".contains(&it))
}

fn path_fault(path: &str) -> Option<&'static str> {
    Some(if path.len() > MAX_PATH_BYTES {
        "is longer than 2048 bytes; use a prefix of it"
    } else if !path.starts_with('/') {
        "matches nothing, since a path starts with a slash; add one, and leave out any host"
    } else if path.contains(['?', '#']) {
        "matches nothing, since paths compare without their query; use \"values\": {\"query:NAME\": …}"
    } else if path.contains('*') {
        "has a `*`, which is no wildcard here; use `path_prefix`, a template such as \"/users/{id}\", or %2A for a real star"
    } else if path.contains("/:") {
        "would match only a real colon; write a parameter as \"/users/{id}\", or a real colon as %3A"
    } else if path.contains(char::is_control) || path.ends_with(' ') {
        "has a control character or ends in a space; remove it"
    } else {
        return None;
    })
}

/// The regex, and a prefix that every path that it matches has.
pub fn path_regex(node: &Node) -> Option<(Regex, Pattern)> {
    let regex = regex(node, true)?;
    let text = node.text()?;
    let body = text.strip_prefix('^').unwrap_or(&text);
    let is_literal = |it: char| it.is_ascii_alphanumeric() || "/_-~".contains(it);
    let (literal, rest) = body.split_at(body.find(|it| !is_literal(it)).unwrap_or(body.len()));
    // A quantifier may take away the last character, and an alternative all of them.
    let optional = usize::from(rest.starts_with(['?', '*', '{']));
    let certain =
        if rest.contains('|') { "" } else { &literal[..literal.len().saturating_sub(optional)] };
    if !certain.is_empty() && !certain.starts_with('/') {
        return node.refuse(
            "matches nothing, since it must cover the whole path; start it with `/` or `.*`",
        );
    }
    let whole_segments = &certain[..certain.rfind('/').unwrap_or(0)];
    let segments = whole_segments.split('/').skip(1);
    let segments =
        segments.map(|it| Segment::Literal(it.to_ascii_lowercase().into_bytes().into())).collect();
    Some((regex, Pattern { text: text.into(), segments, is_prefix: true }))
}
