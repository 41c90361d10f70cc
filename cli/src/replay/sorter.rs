//! A stable sort of more records than memory holds: sorted runs in a temporary file, then a merge.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

/// Small enough that a run is sorted and copied mostly within the processor's cache.
const RUN_BYTES: usize = 4 << 20;
const READ_BYTES: usize = 32 << 10;
/// In the file, a record follows its key and its length.
const HEADER_BYTES: usize = 12;

pub struct Sorter {
    run_bytes: usize,
    /// The records of the run being gathered, each behind its header.
    pending: Vec<u8>,
    /// The key of each, and where it starts.
    index: Vec<(u64, u32)>,
    sorted: Sorted,
}

pub struct Sorted {
    file: SpooledTempFile,
    runs: Vec<Range<u64>>,
}

/// Where a record is, to read it again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location(pub u64);

impl Sorter {
    pub fn new() -> Self {
        Self::with_runs_of(RUN_BYTES)
    }

    fn with_runs_of(run_bytes: usize) -> Self {
        let sorted = Sorted { file: SpooledTempFile::new(run_bytes), runs: Vec::new() };
        Self { run_bytes, pending: Vec::new(), index: Vec::new(), sorted }
    }

    #[inline(always)]
    pub fn push(&mut self, key: u64, record: &[u8]) -> Result<()> {
        self.index.push((key, self.pending.len() as u32));
        self.pending.extend_from_slice(&key.to_le_bytes());
        self.pending.extend_from_slice(&(record.len() as u32).to_le_bytes());
        self.pending.extend_from_slice(record);
        if self.pending.len() >= self.run_bytes {
            self.write_run().with_context(file_trouble)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted> {
        self.write_run().with_context(file_trouble)?;
        Ok(self.sorted)
    }

    #[inline(never)]
    fn write_run(&mut self) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(256 << 10, &mut self.sorted.file);
        if self.index.is_sorted() {
            file.write_all(&self.pending)?;
        } else {
            self.index.sort_by_key(|&(key, _)| key);
            for &(_, start) in &self.index {
                let framed = &self.pending[start as usize..];
                file.write_all(&framed[..framed_length(framed)])?;
            }
        }
        file.flush()?;
        self.index.clear();
        let start = self.sorted.runs.last().map_or(0, |run| run.end);
        self.sorted.runs.push(start..start + self.pending.len() as u64);
        self.pending.clear();
        Ok(())
    }
}

impl Sorted {
    /// Visits every record by rising key, and those of one key as they were pushed.
    pub fn for_each(
        &mut self,
        mut visit: impl FnMut(u64, &[u8], Location) -> Result<()>,
    ) -> Result<()> {
        let mut readers: Vec<_> = self.runs.iter().cloned().map(RunReader::new).collect();
        let mut heads = BinaryHeap::new();
        for (run, reader) in readers.iter_mut().enumerate() {
            heads.extend(reader.advance(&mut self.file)?.map(|key| Reverse(head(key, run))));
        }
        while let Some(mut least) = heads.peek_mut() {
            let (key, run) = ((least.0 >> 64) as u64, least.0 as u64 as usize);
            let reader = &mut readers[run];
            visit(key, reader.record(), reader.location())?;
            match reader.advance(&mut self.file)? {
                Some(key) => least.0 = head(key, run),
                None => drop(PeekMut::pop(least)),
            }
        }
        Ok(())
    }

    pub fn record_at(&mut self, location: Location) -> Result<Vec<u8>> {
        let mut reader = RunReader::new(location.0..self.runs.last().map_or(0, |run| run.end));
        reader.advance(&mut self.file)?;
        Ok(reader.record().to_vec())
    }
}

/// One number, because the merge spends its time comparing them.
fn head(key: u64, run: usize) -> u128 {
    u128::from(key) << 64 | run as u128
}

struct RunReader {
    /// The part of the file that is not yet in the buffer.
    unread: Range<u64>,
    buffer: Vec<u8>,
    /// The current record in the buffer, with its header.
    current: Range<usize>,
}

impl RunReader {
    fn new(unread: Range<u64>) -> Self {
        Self { unread, buffer: Vec::new(), current: 0..0 }
    }

    /// Moves to the next record, and gives its key.
    #[inline]
    fn advance(&mut self, file: &mut SpooledTempFile) -> Result<Option<u64>> {
        loop {
            let rest = &self.buffer[self.current.end..];
            if let Some(key) = rest.first_chunk()
                && rest.len() >= HEADER_BYTES
                && rest.len() >= framed_length(rest)
            {
                self.current = self.current.end..self.current.end + framed_length(rest);
                return Ok(Some(u64::from_le_bytes(*key)));
            }
            if self.unread.is_empty() {
                return Ok(None);
            }
            self.refill(file).with_context(file_trouble)?;
        }
    }

    fn refill(&mut self, file: &mut SpooledTempFile) -> io::Result<()> {
        self.buffer.drain(..self.current.end);
        self.current = 0..0;
        let kept = self.buffer.len();
        let more = (self.unread.end - self.unread.start).min(READ_BYTES as u64);
        self.buffer.resize(kept + more as usize, 0);
        file.seek(SeekFrom::Start(self.unread.start))?;
        self.unread.start += more;
        file.read_exact(&mut self.buffer[kept..])
    }

    fn record(&self) -> &[u8] {
        &self.buffer[self.current.start + HEADER_BYTES..self.current.end]
    }

    fn location(&self) -> Location {
        Location(self.unread.start - (self.buffer.len() - self.current.start) as u64)
    }
}

fn framed_length(framed: &[u8]) -> usize {
    HEADER_BYTES + u32::from_le_bytes([framed[8], framed[9], framed[10], framed[11]]) as usize
}

fn file_trouble() -> String {
    let folder = std::env::temp_dir();
    format!("cannot sort in {}; set TMPDIR to a folder with room", folder.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_stable_sort_in_memory_and_finds_each_record_again() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, run_bytes) in [(0, 100), (1, 1), (500, 1), (3_000, 100_000), (3_000, RUN_BYTES)]
        {
            let mut records: Vec<(u64, Vec<u8>)> = (0..count)
                .map(|_| {
                    let longest = if random.u8(..) == 0 { 3 * READ_BYTES } else { 60 };
                    (random.u64(..50) << 58, vec![random.u8(..); random.usize(..longest)])
                })
                .collect();
            let mut sorter = Sorter::with_runs_of(run_bytes);
            records.iter().for_each(|(key, record)| sorter.push(*key, record).unwrap());
            let mut sorted = sorter.finish().unwrap();

            let (mut seen, mut locations) = (Vec::new(), Vec::new());
            let visit = |key, record: &[u8], location| {
                seen.push((key, record.to_vec()));
                locations.push(location);
                Ok(())
            };
            sorted.for_each(visit).unwrap();

            records.sort_by_key(|(key, _)| *key);
            assert!(seen == records, "{count} records in runs of {run_bytes} bytes");
            for ((_, record), location) in records.iter().zip(locations) {
                assert!(sorted.record_at(location).unwrap() == *record);
            }
        }
    }
}
