//! Reads the logs into one sequence of requests in time order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

use super::entry::{EntryWriter, Place};
use super::fields::Fields;
use super::format::{FORMATS, Micros, Parser, Skip};
use super::input::{Lines, is_standard_input};
use super::sorter::{Sorted, Sorter};

pub struct Traffic {
    /// Entries, by their time.
    pub entries: Sorted,
    pub fields: Fields,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Totals {
    pub requests: u64,
    pub with_status: u64,
    pub with_duration: u64,
    /// Requests that are earlier than the one before them in their file.
    pub out_of_order: u64,
    pub earliest: Micros,
    pub latest: Micros,
    /// How many lines for each reason, and the first of them.
    pub skipped: BTreeMap<Skip, (u64, Place)>,
}

pub fn name_of(path: &Path) -> String {
    if is_standard_input(path) { "standard input".into() } else { path.display().to_string() }
}

pub fn read(paths: &[PathBuf], fields: Fields, progress: &ProgressBar) -> Result<Traffic> {
    let mut reader = Reader {
        sorter: Sorter::new(),
        entry: EntryWriter::new(fields),
        totals: Totals { earliest: Micros::MAX, ..Totals::default() },
    };
    for (file, path) in paths.iter().enumerate() {
        let lines = Lines::open(path, progress).map_err(Into::into);
        lines.and_then(|lines| reader.read_file(file, lines)).with_context(|| name_of(path))?;
    }
    let Reader { sorter, entry, totals } = reader;
    Ok(Traffic { entries: sorter.finish()?, fields: entry.into_fields(), totals })
}

struct Reader {
    sorter: Sorter,
    entry: EntryWriter,
    totals: Totals,
}

impl Reader {
    fn read_file(&mut self, file: usize, mut lines: Lines) -> Result<()> {
        let Self { sorter, entry, totals } = self;
        let (mut parser, mut record) = (Parser::default(), Vec::new());
        let (mut previous, mut first_skip) = (None, None);
        let mut place = Place { file, line: 0 };
        while let Some(line) =
            lines.next().with_context(|| format!("cannot read line {}", place.line + 1))?
        {
            place.line += 1;
            if line.is_ok_and(<[u8]>::is_empty) {
                continue;
            }
            entry.clear();
            match line.and_then(|line| parser.parse(line, entry)) {
                Ok(time) => {
                    entry.finish(place, &mut record);
                    sorter.push(time, &record)?;
                    totals.requests += 1;
                    totals.with_status += u64::from(entry.status.is_some());
                    totals.with_duration += u64::from(entry.duration.is_some());
                    totals.out_of_order += u64::from(Some(time) < previous);
                    totals.earliest = totals.earliest.min(time);
                    totals.latest = totals.latest.max(time);
                    previous = Some(time);
                }
                Err(skip) => {
                    totals.skipped.entry(skip).or_insert((0, place)).0 += 1;
                    first_skip.get_or_insert((place.line, skip.reason()));
                }
            }
        }
        match (previous, first_skip) {
            (Some(_), _) => Ok(()),
            (None, None) => bail!("is empty; replay reads {FORMATS}"),
            (None, Some((line, reason))) => {
                bail!("holds no request: line {line} is a line {reason}; replay reads {FORMATS}")
            }
        }
    }
}
