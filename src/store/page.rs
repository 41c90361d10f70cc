//! A page: a format byte, then entries, oldest first.
//!
//! An entry is a tag of 8 bytes, a header of 8 bytes and the algorithm's state. From its lowest
//! bit, the header holds the state's length (14 bits), the rank (7), the clock (1) and the expiry
//! (42). Both are little-endian. A padded page ends with 4 bytes that give its length without padding.

use std::ops::Range;

use super::Version;
use crate::algorithm::Stored;
use crate::time::{Clock, Millis, Now};

const FORMAT: u8 = 1;
const PADDED_FORMAT: u8 = 2;
const TRAILER: usize = 4;
const LARGEST_UNPADDED: usize = 64;
const ENTRY_HEAD: usize = 16;
const MAX_STATE: usize = (1 << 14) - 1;

/// How much an entry deserves to stay when room is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(u8);

impl Rank {
    pub const SHADOW: Self = Self(0);
    pub const NEARLY_USED_UP: Self = Self(125);
    pub const USED_UP: Self = Self(126);
    /// Bans and requests in flight.
    pub const LAST_TO_GO: Self = Self(127);

    #[inline(always)]
    pub fn share(used: u64, capacity: u64) -> Self {
        if used >= capacity { Self::USED_UP } else { Self(1 + (used * 125 / capacity) as u8) }
    }
}

/// Where an entry is in its page, until the page changes.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    start: usize,
    header: u64,
}

impl Entry {
    #[inline]
    fn end(self) -> usize {
        self.start + ENTRY_HEAD + (self.header as usize & MAX_STATE)
    }

    fn range(self) -> Range<usize> {
        self.start..self.end()
    }

    pub fn size(self) -> usize {
        self.range().len()
    }

    pub fn rank(self) -> Rank {
        Rank((self.header >> 14) as u8 & 0x7f)
    }

    #[inline]
    fn expires(self) -> Millis {
        self.header >> 22
    }

    #[inline]
    pub fn has_expired(self, now: Now) -> bool {
        self.expires()
            <= now.on(if self.header >> 21 & 1 == 0 { Clock::Proxy } else { Clock::Redis })
    }
}

/// A private copy of a page. Changes take effect when the table writes it.
#[derive(Clone, Debug)]
pub struct Page {
    pub(super) number: u16,
    pub(super) version: Version,
    pub(super) bytes: Vec<u8>,
    pub(super) size_when_read: usize,
    pub(super) changed: bool,
    pub(super) damaged: bool,
}

impl Default for Page {
    fn default() -> Self {
        Self::new(0, Vec::new(), Version::ABSENT)
    }
}

impl Page {
    #[inline(always)]
    pub(super) fn new(number: u16, bytes: Vec<u8>, version: Version) -> Self {
        let size_when_read = bytes.len();
        let mut page =
            Self { number, version, size_when_read, bytes, changed: false, damaged: false };
        if page.bytes.first().is_some_and(|&format| format != FORMAT) {
            page.remove_padding();
        }
        page
    }

    #[inline(never)]
    fn remove_padding(&mut self) {
        let length = self.bytes.last_chunk().map(|trailer| u32::from_le_bytes(*trailer) as usize);
        match length.filter(|&length| length > 0 && length <= self.bytes.len() - TRAILER) {
            Some(length) if self.bytes[0] == PADDED_FORMAT => {
                self.bytes.truncate(length);
                (self.bytes[0], self.size_when_read) = (FORMAT, length);
            }
            _ => self.cut_damage(0),
        }
    }

    /// Drops everything from `start` on, if there is anything: it is not a whole entry.
    #[inline(always)]
    fn cut_damage(&mut self, start: usize) {
        if start < self.bytes.len() {
            self.bytes.truncate(start);
            (self.damaged, self.changed) = (true, true);
        }
    }

    #[inline(always)]
    fn entry_at(&self, start: usize) -> Option<(u64, Entry)> {
        let head = u128::from_le_bytes(*self.bytes.get(start..)?.first_chunk()?);
        let entry = Entry { start, header: (head >> 64) as u64 };
        (entry.end() <= self.bytes.len()).then_some((head as u64, entry))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let first = self.entry_at(1);
        std::iter::successors(first, |(_, entry)| self.entry_at(entry.end()))
            .map(|(_, entry)| entry)
    }

    #[inline(always)]
    pub fn find(&mut self, tag: u64) -> Option<Entry> {
        let mut start = 1;
        while let Some((found, entry)) = self.entry_at(start) {
            if found == tag {
                return Some(entry);
            }
            start = entry.end();
        }
        self.cut_damage(start);
        None
    }

    #[inline(always)]
    pub fn stored(&self, entry: Entry) -> Stored<'_> {
        let state = self.bytes.get(entry.start + ENTRY_HEAD..entry.end()).unwrap_or_default();
        Stored { expires: entry.expires(), state }
    }

    /// Writes an entry over `old`, or after the others.
    #[inline(always)]
    pub fn put(&mut self, old: Option<Entry>, tag: u64, stored: Stored, clock: Clock, rank: Rank) {
        let state = &stored.state[..stored.state.len().min(MAX_STATE)];
        if self.bytes.is_empty() {
            self.bytes.push(FORMAT);
        }
        let old = old.map_or(self.bytes.len()..self.bytes.len(), Entry::range);
        let new = old.start..old.start + ENTRY_HEAD + state.len();
        if new.end != old.end {
            self.move_tail(old.end, new.end);
        }
        let on_redis = u64::from(clock == Clock::Redis);
        let header =
            stored.expires << 22 | on_redis << 21 | u64::from(rank.0) << 14 | state.len() as u64;
        let (head, body) = self.bytes[new].split_at_mut(ENTRY_HEAD);
        head[..8].copy_from_slice(&tag.to_le_bytes());
        head[8..].copy_from_slice(&header.to_le_bytes());
        body.copy_from_slice(state);
        self.changed = true;
    }

    pub fn set_rank(&mut self, entry: Entry, rank: Rank) {
        let header = entry.header & !(0x7f << 14) | u64::from(rank.0) << 14;
        self.bytes[entry.start + 8..entry.start + ENTRY_HEAD]
            .copy_from_slice(&header.to_le_bytes());
        self.changed = true;
    }

    #[inline(never)]
    pub fn remove(&mut self, entry: Entry) {
        self.move_tail(entry.end(), entry.start);
        self.changed = true;
    }

    #[inline(never)]
    fn move_tail(&mut self, from: usize, to: usize) {
        let length = self.bytes.len();
        let new_length = length - from + to;
        self.bytes.resize(length.max(new_length), 0);
        if from < length {
            self.bytes.copy_within(from..length, to);
        }
        self.bytes.truncate(new_length);
    }

    /// Keeps the entries that `keep` accepts. It sees each one where it was before the call.
    pub fn retain(&mut self, mut keep: impl FnMut(Entry) -> bool) {
        let (mut read, mut written) = (1, 1);
        while let Some((_, entry)) = self.entry_at(read) {
            if keep(entry) {
                if written != read {
                    self.bytes.copy_within(entry.range(), written);
                }
                written += entry.size();
            }
            read = entry.end();
        }
        self.cut_damage(read);
        if written != read {
            self.bytes.truncate(written);
            self.changed = true;
        }
    }

    /// Makes the page ready to store, and returns its size without padding. It is not used again.
    #[inline(always)]
    pub(super) fn seal(&mut self, full_size: usize) -> usize {
        if self.bytes.len() == 1 {
            self.bytes.clear();
        }
        let length = self.bytes.len();
        if length > LARGEST_UNPADDED && length + TRAILER <= full_size {
            self.pad(full_size);
        }
        length
    }

    /// All pages grow together, and Envoy's allocator strands megabytes in each size class that
    /// they pass through. So they pass through few: `full_size`, 5/16 of that, and so on down.
    #[inline(never)]
    fn pad(&mut self, full_size: usize) {
        let length = self.bytes.len();
        let mut size = full_size;
        while size * 5 / 16 >= length + TRAILER {
            size = size * 5 / 16;
        }
        self.bytes.resize(size - TRAILER, 0);
        self.bytes.extend_from_slice(&(length as u32).to_le_bytes());
        self.bytes[0] = PADDED_FORMAT;
    }
}
