//! Conditions on the values of a source.

use std::ops::Range;

use regex_lite::Regex;
use rustc_hash::FxHashSet;

use super::{FEW, Purpose};
use crate::policy::reader::Reader;
use crate::policy::source::{SourceId, SourceKind};
use crate::request::credentials::split_scheme;

/// DNS allows no longer name.
const MAX_HOST: usize = 255;

/// No scheme in use is half as long.
const MAX_SCHEME: usize = 64;

pub(in crate::policy) enum Test {
    Present(bool),
    OneOf(ValueSet),
    /// `*.example.com` is held as `.example.com`.
    Host(ValueSet),
    /// With the distinct lengths of the prefixes.
    Prefix(ValueSet, Box<[usize]>),
    /// One item of a list, or one word of a string.
    Contains(ValueSet),
    Regex(Vec<Regex>),
}

impl Test {
    pub fn prefix(prefixes: Vec<Box<[u8]>>) -> Self {
        let mut lengths = Vec::new();
        for prefix in &prefixes {
            if let Err(at) = lengths.binary_search(&prefix.len()) {
                lengths.insert(at, prefix.len());
            }
        }
        Self::Prefix(ValueSet::new(prefixes), lengths.into())
    }

    pub fn holds(&self, source: SourceId, purpose: Purpose, reader: &mut Reader) -> bool {
        match (self, &reader.policy.sources[source].kind) {
            (Self::Regex(_), SourceKind::Path | SourceKind::Param(_))
                if reader.has_read_too_much() =>
            {
                purpose == Purpose::Limit
            }
            (Self::Regex(_), kind) if !kind.is_in_path() => reader
                .remember(std::ptr::from_ref(self).addr(), |reader| {
                    self.run(source, purpose, reader)
                }),
            _ => self.run(source, purpose, reader),
        }
    }

    fn run(&self, source: SourceId, purpose: Purpose, reader: &mut Reader) -> bool {
        let found = reader.find(source);
        if let Self::Present(wanted) = self {
            return found.is_empty() != *wanted;
        }
        let kind = &reader.policy.sources[source].kind;
        let one_is_enough =
            purpose == Purpose::Limit || (found.len() > 1 && kind.is_verified_claim());
        let is_list = matches!(self, Self::Contains(_)) && reader.is_list(source);
        let spellings = match self {
            Self::Regex(_) if kind.is_authorization() => reader.authorization_as_sent(),
            _ => Vec::new(),
        };
        let accepts = |position: usize| match (self, reader.value(position)) {
            (Self::Contains(set), item) if is_list => set.contains(item),
            (_, value) if self.accepts(value) => true,
            (Self::Regex(regexes), value)
                if let Some(&sent) = spellings.get(position.wrapping_sub(found.start)) =>
            {
                regexes.iter().any(|regex| {
                    (sent != value && covers(regex, sent)) || covers_respelled(regex, value)
                })
            }
            _ => false,
        };
        // A policy may write a cookie with its escapes, and then holds for it when it is decoded too.
        for (position, as_sent) in found.clone().zip(reader.as_sent(source, found.clone())) {
            let passes = accepts(position) || (as_sent != position && accepts(as_sent));
            if passes == (one_is_enough || is_list) {
                return passes;
            }
        }
        !(one_is_enough || is_list || found.is_empty())
    }

    pub fn accepts(&self, value: &[u8]) -> bool {
        match self {
            Self::Present(wanted) => *wanted,
            Self::OneOf(set) => set.contains(value),
            Self::Host(set) => set.contains(value) || domains(value).any(|name| set.contains(name)),
            Self::Prefix(set, lengths) => {
                lengths.iter().filter_map(|&length| value.get(..length)).any(|it| set.contains(it))
            }
            Self::Contains(set) => words(value).any(|word| set.contains(word)),
            Self::Regex(regexes) => regexes.iter().any(|regex| covers(regex, value)),
        }
    }
}

pub(in crate::policy) enum ValueSet {
    Few(Box<[Box<[u8]>]>),
    Many(FxHashSet<Box<[u8]>>),
}

impl ValueSet {
    pub fn new(values: Vec<Box<[u8]>>) -> Self {
        if values.len() > FEW {
            Self::Many(values.into_iter().collect())
        } else {
            Self::Few(values.into())
        }
    }

    pub fn members(&self) -> Vec<&[u8]> {
        match self {
            Self::Few(values) => values.iter().map(|value| &**value).collect(),
            Self::Many(values) => values.iter().map(|value| &**value).collect(),
        }
    }

    fn contains(&self, value: &[u8]) -> bool {
        match self {
            Self::Few(values) => values.iter().any(|member| **member == *value),
            Self::Many(values) => values.contains(value),
        }
    }
}

/// Each end of a host that starts at a dot.
pub(super) fn domains(host: &[u8]) -> impl Iterator<Item = &[u8]> {
    let starts = host.len().saturating_sub(MAX_HOST)..host.len();
    starts.filter(|&at| host[at] == b'.').map(|at| &host[at..])
}

/// The whole value, then each of its words.
pub(super) fn words(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    [value].into_iter().chain(value.split(|&byte| byte == b' '))
}

/// Whether the regex covers an `Authorization` value with its scheme in some other letter case: lower,
/// upper, or as the regex itself writes it.
#[inline(never)]
fn covers_respelled(regex: &Regex, value: &[u8]) -> bool {
    let Some((scheme @ [_, ..], _)) = split_scheme(value) else { return false };
    let written = as_written(scheme, regex.as_str().as_bytes());
    let (lower, upper) = (scheme.to_ascii_lowercase(), scheme.to_ascii_uppercase());
    [written, lower, upper]
        .iter()
        .any(|other| other != scheme && covers(regex, &[other, &value[scheme.len()..]].concat()))
}

/// A scheme in the letter case that a regex gives its pieces, as `SharedKey(Lite)?` does.
fn as_written(scheme: &[u8], mut regex: &[u8]) -> Vec<u8> {
    let mut written = Vec::new();
    while written.len() < scheme.len().min(MAX_SCHEME) {
        let rest = &scheme[written.len()..];
        let piece_at = |at: usize| {
            let pairs = regex[at..].iter().zip(rest);
            at..at + pairs.take_while(|(one, other)| one.eq_ignore_ascii_case(other)).count()
        };
        let longest = (0..regex.len()).rev().map(piece_at).max_by_key(Range::len);
        let Some(piece) = longest.filter(|piece| !piece.is_empty()) else { break };
        written.extend_from_slice(&regex[piece.clone()]);
        regex = &regex[piece.end..];
    }
    written.extend_from_slice(&scheme[written.len()..]);
    written
}

/// Bytes that are not UTF-8 stand as U+FFFD, which `.` and every negated class match.
pub(super) fn covers(regex: &Regex, value: &[u8]) -> bool {
    regex.is_match(&String::from_utf8_lossy(value))
}
