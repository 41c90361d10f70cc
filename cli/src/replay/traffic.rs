//! Reads the logs into one sequence of requests in time order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

use super::entry::{Direction, EntryWriter, Place};
use super::fields::{Fields, Side};
use super::format::{FORMATS, Parser, Skip};
use super::input::{Lines, is_standard_input};
use super::sorter::{Sorted, Sorter};
use super::totals::Totals;

pub struct Traffic {
    /// Entries, by their time.
    pub entries: Sorted,
    pub fields: Fields,
    pub totals: Totals,
    /// How many lines for each reason, and the first of them.
    pub skipped: BTreeMap<Skip, (u64, Place)>,
    /// For each file, whether it is a sidecar's log. The outbound entries of such a file are not
    /// in `totals`, and must be passed over: that is known only after they have been sorted.
    pub is_sidecar: Vec<bool>,
}

impl Traffic {
    /// How many requests had this header or property.
    pub fn seen(&self, (side, name): (Side, &[u8])) -> u64 {
        self.fields.position(side, name).map_or(0, |index| self.totals.with_field[index])
    }
}

pub fn name_of(path: &Path) -> String {
    if is_standard_input(path) { "standard input".into() } else { path.display().to_string() }
}

pub fn read(paths: &[PathBuf], fields: Fields, progress: &ProgressBar) -> Result<Traffic> {
    let mut reader = Reader {
        sorter: Sorter::new(),
        totals: Totals::new(&fields),
        entry: EntryWriter::new(fields),
        skipped: BTreeMap::new(),
        is_sidecar: Vec::new(),
    };
    for (file, path) in paths.iter().enumerate() {
        let lines = Lines::open(path, progress).map_err(Into::into);
        lines.and_then(|lines| reader.read_file(file, lines)).with_context(|| name_of(path))?;
    }
    let Reader { sorter, entry, totals, skipped, is_sidecar } = reader;
    Ok(Traffic {
        entries: sorter.finish()?,
        fields: entry.into_fields(),
        totals,
        skipped,
        is_sidecar,
    })
}

struct Reader {
    sorter: Sorter,
    entry: EntryWriter,
    totals: Totals,
    skipped: BTreeMap<Skip, (u64, Place)>,
    is_sidecar: Vec<bool>,
}

impl Reader {
    fn read_file(&mut self, file: usize, mut lines: Lines) -> Result<()> {
        let Self { sorter, entry, totals, skipped, .. } = self;
        let mut first_skip = None;
        let mut skip = |reason: Skip, lines: u64, place: Place| {
            let (count, first) = skipped.entry(reason).or_insert((0, place));
            *count += lines;
            if first.file == file {
                first.line = first.line.min(place.line);
            }
            // A proxy's own messages come first, and say least about why no request follows.
            if first_skip.is_none_or(|(_, first)| first == Skip::UnknownFormat && reason != first) {
                first_skip = Some((place.line, reason));
            }
        };
        let (mut parser, mut record) = (Parser::default(), Vec::new());
        let (mut outbound, mut first_outbound) = (Totals::new(entry.fields()), None);
        let (mut previous, mut is_sidecar) = (None, false);
        let mut place = Place { file, line: 0 };
        while let Some(line) =
            lines.next().with_context(|| format!("cannot read line {}", place.line + 1))?
        {
            place.line += 1;
            match line.and_then(|line| parser.parse(line, entry)) {
                Ok(Some(time)) => {
                    entry.finish(place, &mut record);
                    sorter.push(time, &record)?;
                    is_sidecar |= entry.direction == Direction::Inbound;
                    let totals = if entry.direction == Direction::Outbound {
                        first_outbound.get_or_insert(place);
                        &mut outbound
                    } else {
                        &mut *totals
                    };
                    totals.count(entry, time, previous.replace(time).unwrap_or(0));
                }
                Ok(None) => {}
                Err(reason) => skip(reason, 1, place),
            }
        }
        (0..parser.unfinished()).for_each(|_| skip(Skip::Unfinished, 1, place));
        match first_outbound {
            Some(first) if is_sidecar => skip(Skip::Outbound, outbound.requests, first),
            _ => totals.add(&outbound),
        }
        self.is_sidecar.push(is_sidecar);
        match (previous, first_skip) {
            (Some(_), _) => Ok(()),
            (None, None) => bail!("is empty; replay reads {FORMATS}"),
            (None, Some((line, skip))) => bail!(
                "holds no request: line {line} is a line {}; replay reads {FORMATS}",
                skip.reason()
            ),
        }
    }
}
