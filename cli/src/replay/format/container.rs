//! What container runtimes and their tools put around a server's lines:
//!
//! | Writer | Line |
//! | --- | --- |
//! | Docker's `json-file` | `{"log": "LINE\n", "stream": "stdout", "time": …}` |
//! | containerd and CRI-O | `TIME stdout F LINE`, with `P` for a part that more will follow |
//! | `kubectl logs` | `[pod/NAME/CONTAINER] TIME LINE`, where either prefix may be absent |
//! | `docker compose logs` | `NAME  \| TIME LINE`, where the time may be absent |

use std::borrow::Cow;

use serde::Deserialize;

use super::scan::{Scanner, is_name};
use super::{Skip, rfc3339};
use crate::replay::input::MAX_LINE_BYTES;

#[derive(Default)]
pub struct Unwrapper {
    times: rfc3339::Parser,
    /// For each [`Stream`], because the parts of their lines may alternate.
    parts: [Vec<u8>; 2],
    joined: Vec<u8>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stream {
    Stdout,
    Stderr,
}

#[derive(Deserialize)]
struct DockerRecord<'a> {
    #[serde(borrow)]
    log: Cow<'a, str>,
    stream: Stream,
}

impl Unwrapper {
    /// The server's own line, which is empty until its last part has come. `None` if `line` is in
    /// no container's format.
    pub fn unwrap<'a>(&'a mut self, line: &'a [u8]) -> Option<Result<&'a [u8], Skip>> {
        if line.starts_with(b"{") {
            let DockerRecord { log, stream } = serde_json::from_slice(line).ok()?;
            return Some(self.join(stream, log.as_bytes(), log.ends_with('\n')));
        }
        let after_name = after_pod(line).or_else(|| after_service(line));
        let Some(after_time) = self.after_time(after_name.unwrap_or(line)) else {
            return after_name.map(Ok);
        };
        Some(match cri_part(after_time) {
            Some((stream, part, is_last)) => self.join(stream, part, is_last),
            None => Ok(after_time),
        })
    }

    /// How many lines still lack their last part.
    pub fn unfinished(&self) -> usize {
        self.parts.iter().filter(|parts| !parts.is_empty()).count()
    }

    fn after_time<'a>(&mut self, line: &'a [u8]) -> Option<&'a [u8]> {
        let mut line = Scanner(line);
        self.times.parse(line.word()).ok()?;
        Some(after_space(line.0))
    }

    fn join(&mut self, stream: Stream, part: &[u8], is_last: bool) -> Result<&[u8], Skip> {
        let parts = &mut self.parts[stream as usize];
        if parts.len() <= MAX_LINE_BYTES {
            parts.extend_from_slice(part);
        }
        if !is_last {
            return Ok(&[]);
        }
        std::mem::swap(parts, &mut self.joined);
        parts.clear();
        if self.joined.len() > MAX_LINE_BYTES { Err(Skip::TooLong) } else { Ok(&self.joined) }
    }
}

fn after_pod(line: &[u8]) -> Option<&[u8]> {
    let mut line = Scanner(line.strip_prefix(b"[pod/")?);
    line.until(b']')?;
    Some(after_space(line.0))
}

fn after_service(line: &[u8]) -> Option<&[u8]> {
    let mut line = Scanner(line);
    (is_name(line.word()) && line.word() == b"|").then(|| after_space(line.0))
}

/// The stream, the text, and whether that ends a line.
fn cri_part(after_time: &[u8]) -> Option<(Stream, &[u8], bool)> {
    let mut line = Scanner(after_time);
    let stream = match line.word() {
        b"stdout" => Stream::Stdout,
        b"stderr" => Stream::Stderr,
        _ => return None,
    };
    let is_last = match line.word() {
        b"F" => true,
        b"P" => false,
        _ => return None,
    };
    Some((stream, after_space(line.0), is_last))
}

/// Only one space is the prefix's. A part may start with more of its own.
fn after_space(text: &[u8]) -> &[u8] {
    text.strip_prefix(b" ").unwrap_or(text)
}
