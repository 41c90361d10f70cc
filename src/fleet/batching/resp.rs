//! The small part of RESP, Redis's protocol, that a batch needs.

use crate::time::{END_OF_TIME, RedisTime, Timestamp};

pub fn push_array_head(out: &mut Vec<u8>, length: usize) {
    push_head(out, b'*', length);
}

pub fn push_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    push_head(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

pub fn push_command(out: &mut Vec<u8>, parts: &[&str]) {
    push_array_head(out, parts.len());
    parts.iter().for_each(|part| push_bulk(out, part.as_bytes()));
}

fn push_head(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

#[derive(Debug, PartialEq, Eq)]
pub struct ScriptReply<'a> {
    pub now: RedisTime,
    /// One for each message.
    pub answers: Vec<&'a [u8]>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was run, so the batch can be sent again with the script's text.
    NoScript,
    /// The cause, fit for a log line.
    Other(String),
}

/// Reads the replies to an optional `AUTH` and one script call.
pub fn parse(bytes: &[u8], has_auth: bool) -> Result<ScriptReply<'_>, Failure> {
    let mut rest = bytes;
    if has_auth && let Some((b'-', error)) = line(&mut rest) {
        return Err(explain_auth(error));
    }
    if bytes.is_empty() {
        let cause = "it closed the connection without a reply; if it wants TLS, give the cluster a transport_socket";
        return Err(Failure::Other(cause.into()));
    }
    let unexpected = || {
        Failure::Other(format!(
            "the reply is not from Redis, or is cut short; does the cluster use the TCP upstream? It begins \"{}\"",
            printable(bytes)
        ))
    };
    match line(&mut rest) {
        Some((b'*', length)) => script_reply(length, rest).ok_or_else(unexpected),
        Some((b'-', error)) => Err(explain(error)),
        _ => Err(unexpected()),
    }
}

fn script_reply<'a>(length: &[u8], mut rest: &'a [u8]) -> Option<ScriptReply<'a>> {
    let Some((b':', now)) = line(&mut rest) else { return None };
    let answers = (1..number(length)?).map(|_| {
        let Some((b'$', size)) = line(&mut rest) else { return None };
        let (answer, after) = rest.split_at_checked(number(size)?.try_into().ok()?)?;
        rest = after.strip_prefix(b"\r\n")?;
        Some(answer)
    });
    Some(ScriptReply {
        now: RedisTime(number(now).map(Timestamp).filter(|&now| now <= END_OF_TIME)?),
        answers: answers.collect::<Option<_>>()?,
    })
}

fn explain_auth(error: &[u8]) -> Failure {
    // These greet a connection, before any command has been read.
    if error.starts_with(b"ERR max number of clients") || error.starts_with(b"DENIED") {
        return explain(error);
    }
    // Only the code is shown, as some servers repeat a command's arguments in their errors.
    let code = error.split(|&byte| byte == b' ').next().unwrap_or_default();
    Failure::Other(format!("it refused the username or password ({})", printable(code)))
}

fn explain(error: &[u8]) -> Failure {
    let says = |code: &str| memchr::memmem::find(error, code.as_bytes()).is_some();
    let cause = match () {
        _ if error.starts_with(b"NOSCRIPT") => return Failure::NoScript,
        _ if says("READONLY") => "it is a read-only replica; point the cluster at the primary",
        _ if says("OOM ") => "it is out of memory; raise its maxmemory",
        _ if says("MOVED ") || says("ASK ") || says("CLUSTERDOWN") => {
            "it is part of a Redis Cluster and sent a redirect, which is not followed; use a single primary"
        }
        _ if says("MASTERDOWN") => {
            "it is a replica that has lost its primary; point the cluster at the primary"
        }
        _ if says("NOAUTH") => "it wants a password; set redis.password_env",
        _ => "it answered with an error",
    };
    Failure::Other(format!("{cause} ({})", printable(error)))
}

/// Takes a line off the front: its first byte, and the rest.
fn line<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (line, rest) = bytes.split_at(memchr::memchr(b'\r', bytes)?);
    *bytes = rest.strip_prefix(b"\r\n")?;
    line.split_first().map(|(&kind, text)| (kind, text))
}

fn number(digits: &[u8]) -> Option<u64> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

pub fn printable(bytes: &[u8]) -> impl std::fmt::Display {
    bytes[..bytes.len().min(160)].escape_ascii()
}
