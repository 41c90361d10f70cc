//! Matches, and lists of them that cost little more to search than one.

mod index;
mod paths;
mod ranges;
mod values;

pub(super) use paths::Paths;
pub(super) use ranges::Ranges;
pub(super) use values::{Test, ValueSet};

use std::hash::BuildHasher;

use regex_lite::Regex;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::fetch::Address;
use super::pattern::Pattern;
use super::reader::Reader;
use super::source::{Source, SourceId};
use index::Index;

/// A list no longer than this is scanned, not indexed.
const FEW: usize = 4;

/// Positions in a list of matches or patterns.
type Ids = SmallVec<u32, 8>;

/// What a match decides. When a request is ambiguous, it is limited and not exempted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A rule's `match`: one value of a repeated source is enough.
    Limit,
    /// `exempt`, `unless` and `overrides`: every value that the client could have added must pass.
    Exemption,
}

pub(super) enum Condition {
    Path(Paths),
    PathRegex(Vec<(Regex, Pattern)>),
    Address(Ranges),
    Value(SourceId, Test),
}

impl Condition {
    /// For a regex, the prefix that all its paths have.
    pub fn patterns(&self) -> Vec<&Pattern> {
        match self {
            Self::Path(paths) => paths.patterns().iter().collect(),
            Self::PathRegex(regexes) => regexes.iter().map(|entry| &entry.1).collect(),
            Self::Address(_) | Self::Value(..) => Vec::new(),
        }
    }
}

pub(super) struct Match {
    /// The index of the rule or override that this is a match of.
    pub owner: usize,
    /// Those on the path come first, and those that cost a property read last.
    pub conditions: Box<[Condition]>,
    /// Whether `param` and `pattern` refer to the first condition.
    pub sets_pattern: bool,
}

impl Match {
    fn holds<'a>(&'a self, purpose: Purpose, reader: &mut Reader<'a>) -> bool {
        if self.conditions.is_empty() && self.sets_pattern {
            reader.set_pattern(None);
        }
        self.conditions.is_empty() || self.failing_condition(purpose, reader).is_none()
    }

    /// The first condition that does not hold.
    #[inline(never)]
    pub fn failing_condition<'a>(
        &'a self,
        purpose: Purpose,
        reader: &mut Reader<'a>,
    ) -> Option<&'a Condition> {
        let mut sets_pattern = self.sets_pattern;
        if sets_pattern {
            reader.set_pattern(None);
        }
        for condition in &self.conditions {
            let mut pattern = None;
            let holds = match condition {
                Condition::Path(paths) => {
                    pattern = paths.find(reader.path());
                    pattern.is_some()
                }
                Condition::PathRegex(regexes) if reader.has_read_too_much() => {
                    pattern = regexes.first().map(|(_, pattern)| pattern);
                    purpose == Purpose::Limit
                }
                Condition::PathRegex(regexes) => {
                    let path = reader.path();
                    let found = regexes.iter().find(|(regex, _)| values::covers(regex, path));
                    pattern = found.map(|(_, pattern)| pattern);
                    pattern.is_some() && !path.is_empty()
                }
                Condition::Address(ranges) => match reader.address() {
                    Address::Known(address) => ranges.containing(address).next().is_some(),
                    Address::Untrusted => purpose == Purpose::Limit,
                    Address::Absent => false,
                },
                Condition::Value(source, test) => test.holds(*source, purpose, reader),
            };
            if !holds {
                return Some(condition);
            }
            if std::mem::take(&mut sets_pattern) {
                reader.set_pattern(pattern);
            }
        }
        None
    }

    /// The paths that `pattern` chooses from, if this match sets it.
    pub fn patterns(&self) -> Vec<&Pattern> {
        self.conditions.first().map(Condition::patterns).unwrap_or_default()
    }
}

pub(super) struct MatchList {
    /// In the order of their owners.
    pub matches: Vec<Match>,
    pub purpose: Purpose,
    index: Option<Box<Index>>,
}

impl MatchList {
    pub fn new(matches: Vec<Match>, purpose: Purpose, sources: &[Source]) -> Self {
        let index = (matches.len() > FEW).then(|| Box::new(Index::new(&matches, sources)));
        Self { matches, purpose, index }
    }

    /// Calls `visit` once for each owner that has a match that holds, in order, until it returns false.
    pub fn search<'a>(
        &'a self,
        reader: &mut Reader<'a>,
        mut visit: impl FnMut(usize, &mut Reader<'a>) -> bool,
    ) {
        let mut ids = Ids::new();
        let mut count = self.matches.len();
        if let Some(index) = &self.index {
            index.sorted_candidates(self.purpose, reader, &mut ids);
            count = ids.len();
        }
        let mut last_owner = None;
        for position in 0..count {
            let candidate = &self.matches[ids.get(position).map_or(position, |&id| id as usize)];
            if last_owner != Some(candidate.owner) && candidate.holds(self.purpose, reader) {
                last_owner = Some(candidate.owner);
                if !visit(candidate.owner, reader) {
                    return;
                }
            }
        }
    }

    /// The first owner that has a match that holds.
    pub fn first<'a>(&'a self, reader: &mut Reader<'a>) -> Option<usize> {
        if self.matches.is_empty() { None } else { self.search_first(reader) }
    }

    #[inline(never)]
    fn search_first<'a>(&'a self, reader: &mut Reader<'a>) -> Option<usize> {
        let mut first = None;
        self.search(reader, |owner, _| {
            first = Some(owner);
            false
        });
        first
    }
}

/// Places text in an index. Clients cannot add entries, and whatever an index finds is then checked
/// in full, so a collision costs only time.
fn slot(kind: usize, text: &[u8]) -> u64 {
    FxBuildHasher.hash_one((kind, text))
}
