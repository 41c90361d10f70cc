//! Conditions on the values of a source.

use regex_lite::Regex;
use rustc_hash::FxHashSet;

use super::{FEW, Purpose};

/// DNS allows no longer name.
const MAX_HOST: usize = 255;

pub(in crate::policy) enum Test {
    Present(bool),
    OneOf(ValueSet),
    /// `*.example.com` is held as `.example.com`.
    Host(ValueSet),
    /// With the distinct lengths of the prefixes.
    Prefix(ValueSet, Box<[usize]>),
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

    #[inline]
    pub fn holds<'a>(
        &self,
        mut values: impl ExactSizeIterator<Item = &'a [u8]>,
        purpose: Purpose,
    ) -> bool {
        match (self, purpose) {
            (Self::Present(wanted), _) => (values.len() > 0) == *wanted,
            (_, Purpose::Limit) => values.any(|value| self.accepts(value)),
            (_, Purpose::Favour) => values.len() > 0 && values.all(|value| self.accepts(value)),
        }
    }

    pub fn accepts(&self, value: &[u8]) -> bool {
        match self {
            Self::Present(wanted) => *wanted,
            Self::OneOf(set) => set.contains(value),
            Self::Host(set) => set.contains(value) || domains(value).any(|name| set.contains(name)),
            Self::Prefix(set, lengths) => {
                lengths.iter().filter_map(|&length| value.get(..length)).any(|it| set.contains(it))
            }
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

/// Bytes that are not UTF-8 stand as U+FFFD, which `.` and every negated class match.
pub(super) fn covers(regex: &Regex, value: &[u8]) -> bool {
    regex.is_match(&String::from_utf8_lossy(value))
}
