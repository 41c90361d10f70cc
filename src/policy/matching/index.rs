//! Narrows a long list of matches to the few that a request could satisfy.
//!
//! Each match is filed under one of its conditions: the one that it shares with the fewest others.

use rustc_hash::FxHashMap;

use super::paths::PathTree;
use super::ranges::{Ranges, bits};
use super::values::{domains, words};
use super::{Condition, Ids, Match, Purpose, Test, slot};
use crate::policy::fetch::Address;
use crate::policy::pattern::Segment;
use crate::policy::reader::Reader;
use crate::policy::source::{Source, SourceId};

/// About how many matches can be checked in the time that a property takes to read.
const PROPERTY_COST: u32 = 32;

#[derive(Default)]
pub(super) struct Index {
    /// Matches with no condition to file them under.
    unfiled: Vec<u32>,
    paths: PathTree,
    ranges: Ranges,
    /// Every match that is in `ranges`.
    by_address: Vec<u32>,
    probes: Vec<(SourceId, Part)>,
    /// From a source and a part of its value to one of `buckets`.
    values: FxHashMap<u64, u32>,
    buckets: Vec<Vec<u32>>,
}

/// What to look up of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Whole,
    Domains,
    Words,
    First(usize),
}

impl Index {
    pub fn new(matches: &[Match], sources: &[Source]) -> Self {
        let mut sharers = FxHashMap::<u64, u32>::default();
        for condition in matches.iter().flat_map(|it| &it.conditions) {
            slots(condition).into_iter().for_each(|slot| *sharers.entry(slot).or_insert(0) += 1);
        }
        let cost = |candidate: &Match, condition: &Condition| {
            let reads_property = match condition {
                Condition::Value(source, _) => {
                    let kind = &sources[*source].kind;
                    if candidate.sets_pattern && kind.needs_pattern() {
                        return None;
                    }
                    kind.property().is_some()
                }
                other => matches!(other, Condition::Address(_)),
            };
            let crowd = slots(condition).iter().filter_map(|slot| sharers.get(slot)).max().copied();
            Some(crowd? + if reads_property { PROPERTY_COST } else { 0 })
        };

        let mut index = Self::default();
        let mut nets = Vec::new();
        for (candidate, id) in matches.iter().zip(0..) {
            let costs =
                candidate.conditions.iter().filter_map(|it| Some((cost(candidate, it)?, it)));
            match costs.min_by_key(|(cost, _)| *cost).map(|(_, condition)| condition) {
                None => index.unfiled.push(id),
                Some(paths @ (Condition::Path(_) | Condition::PathRegex(_))) => {
                    paths.patterns().iter().for_each(|pattern| index.paths.insert(pattern, id));
                }
                Some(Condition::Address(ranges)) => {
                    nets.extend(ranges.all().map(|(net, _)| (net, id)));
                    index.by_address.push(id);
                }
                Some(Condition::Value(source, test)) => index.file_value(*source, test, id),
            }
        }
        index.ranges = Ranges::new(nets);
        index
    }

    fn file_value(&mut self, source: SourceId, test: &Test, id: u32) {
        for (part, text) in lookups(test) {
            if !self.probes.contains(&(source, part)) {
                self.probes.push((source, part));
            }
            let fresh = self.buckets.len() as u32;
            let bucket = *self.values.entry(slot(source, text)).or_insert(fresh);
            if bucket == fresh {
                self.buckets.push(Vec::new());
            }
            self.buckets[bucket as usize].push(id);
        }
    }

    /// Lists the ids of all the matches that hold, and perhaps of others.
    #[inline(never)]
    pub fn sorted_candidates(&self, purpose: Purpose, reader: &mut Reader, out: &mut Ids) {
        self.candidates(purpose, reader, out);
        if out.len() > 1 {
            out.sort_unstable();
            out.dedup();
        }
    }

    fn candidates(&self, purpose: Purpose, reader: &mut Reader, out: &mut Ids) {
        self.unfiled.iter().for_each(|&id| out.push(id));
        if !self.paths.is_empty() {
            self.paths.candidates(reader.path(), out);
        }
        if !self.by_address.is_empty() {
            match reader.address() {
                Address::Known(address) => {
                    out.extend(self.ranges.containing(address).map(|(_, id)| id))
                }
                Address::Untrusted if purpose == Purpose::Limit => out.extend(&self.by_address),
                Address::Untrusted | Address::Absent => {}
            }
        }
        for &(source, part) in &self.probes {
            // A client that repeats a value must not multiply the candidates.
            let mut seen = Ids::new();
            let mut look_up = |text: &[u8]| {
                if let Some(&bucket) = self.values.get(&slot(source, text))
                    && !seen.contains(&bucket)
                {
                    seen.push(bucket);
                    self.buckets[bucket as usize].iter().for_each(|&id| out.push(id));
                }
            };
            let found = reader.find(source);
            for position in reader.as_sent(source, found.clone()).start..found.end {
                let value = reader.value(position);
                match part {
                    Part::Whole => look_up(value),
                    Part::Domains => domains(value).for_each(&mut look_up),
                    Part::Words => words(value).for_each(&mut look_up),
                    Part::First(length) => value.get(..length).into_iter().for_each(&mut look_up),
                }
            }
        }
    }
}

/// The texts under which a test is filed: none if it cannot be.
fn lookups(test: &Test) -> Vec<(Part, &[u8])> {
    let (set, part): (_, fn(&[u8]) -> Part) = match test {
        Test::Present(true) => return vec![(Part::First(0), b"")],
        Test::Present(false) | Test::Regex(_) => return Vec::new(),
        Test::OneOf(set) => (set, |_| Part::Whole),
        Test::Host(set) => {
            (set, |host| if host.starts_with(b".") { Part::Domains } else { Part::Whole })
        }
        Test::Contains(set) => (set, |_| Part::Words),
        Test::Prefix(set, _) => (set, |prefix| Part::First(prefix.len())),
    };
    set.members().into_iter().map(|text| (part(text), text)).collect()
}

/// A number for each place where a condition would be filed.
fn slots(condition: &Condition) -> Vec<u64> {
    let of_path = |segments: &[Segment]| {
        segments.iter().fold(1, |parent, segment| match segment {
            Segment::Literal(text) => slot(parent as usize, text),
            Segment::Param(_) => slot(parent as usize, b"/"),
        })
    };
    match condition {
        Condition::Path(_) | Condition::PathRegex(_) => {
            condition.patterns().iter().map(|it| of_path(&it.segments)).collect()
        }
        Condition::Address(ranges) => {
            let starts = ranges.all().map(|(net, _)| (net.prefix_len(), bits(net.network())));
            starts.map(|(length, start)| slot(length.into(), &start.to_le_bytes())).collect()
        }
        Condition::Value(source, test) => {
            lookups(test).into_iter().map(|(_, text)| slot(*source, text)).collect()
        }
    }
}
