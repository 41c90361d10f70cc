//! A page: a format byte, then entries, oldest first, then padding, the entries' owners and a trailer.
//!
//! An entry is a tag of 8 bytes, a header of 8 bytes and the algorithm's state. From its lowest
//! bit, the header holds the state's length (14 bits), the rank (7), the clock (1) and the expiry
//! (42). Both are little-endian.
//!
//! The owners take 2 bytes each, the last entry's first. The trailer is their number and the offset
//! where the entries end, in 4 bytes each. Release 0.1.0 reads only that offset, and takes the
//! owners for padding. Its own pages have zeros there, or the format byte 1 and nothing but entries.

use std::ops::Range;

use super::{Owner, Version};
use crate::algorithm::Stored;
use crate::time::{Clock, Now, Timestamp};

const UNPADDED_FORMAT: u8 = 1;
const FORMAT: u8 = 2;
const TRAILER: usize = 8;
pub(super) const OWNER_BYTES: usize = 2;
const LARGEST_UNPADDED: usize = 64;
const ENTRY_HEAD: usize = 16;
const MAX_STATE: usize = (1 << 14) - 1;

/// Entries with a lower rank are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub(super) u8);

impl Rank {
    pub const SHADOW: Self = Self(0);
    pub const USED_UP: Self = Self(126);
    /// Bans and requests in flight.
    pub const HIGHEST: Self = Self(127);

    pub fn share(used: u64, capacity: u64) -> Self {
        if used >= capacity { Self::USED_UP } else { Self(1 + (used * 125 / capacity) as u8) }
    }
}

/// Where an entry is in its page, until the page changes.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    index: usize,
    start: usize,
    header: u64,
}

impl Entry {
    fn end(self) -> usize {
        self.start + ENTRY_HEAD + (self.header as usize & MAX_STATE)
    }

    fn range(self) -> Range<usize> {
        self.start..self.end()
    }

    pub fn size(self) -> usize {
        self.range().len()
    }

    pub(super) fn is_first(self) -> bool {
        self.index == 0
    }

    pub fn rank(self) -> Rank {
        Rank((self.header >> 14) as u8 & 0x7f)
    }

    fn expires(self) -> Timestamp {
        Timestamp(self.header >> 22)
    }

    pub fn has_expired(self, now: Now) -> bool {
        self.expires()
            <= now.on(if self.header >> 21 & 1 == 0 { Clock::Proxy } else { Clock::Redis })
    }
}

/// How the bytes that each rule holds in a page have changed.
#[derive(Clone, Debug, Default)]
pub(super) struct Growth {
    /// Most writes concern one rule, and need no allocation.
    pub latest: (Owner, i32),
    pub earlier: Vec<(Owner, i32)>,
    /// The part of it that is owners, which the size record leaves out.
    pub overhead: i32,
}

impl Growth {
    #[inline(never)]
    fn add(&mut self, owner: Owner, bytes: i32) {
        if self.latest.0 != owner && self.latest.1 != 0 {
            self.earlier.push(std::mem::take(&mut self.latest));
        }
        self.latest = (owner, self.latest.1 + bytes);
    }

    /// Counts an entry that has come (`sign` is 1) or gone (-1). The first one pays for the format byte.
    #[inline(never)]
    fn add_entry(&mut self, owner: Owner, size: usize, is_first: bool, sign: i32) {
        if owner != Owner::UNKNOWN {
            self.add(owner, sign * (size + OWNER_BYTES + usize::from(is_first)) as i32);
            self.overhead += sign * OWNER_BYTES as i32;
        }
    }
}

/// A private copy of a page, laid out as it is stored. Changes take effect when the table writes it.
#[derive(Clone, Debug)]
pub struct Page {
    pub(super) number: u16,
    pub(super) version: Version,
    pub(super) bytes: Vec<u8>,
    /// Where the entries end. It is 0 if `bytes` is empty.
    pub(super) end: usize,
    pub(super) end_when_read: usize,
    owners: usize,
    pub(super) growth: Growth,
    pub(super) changed: bool,
    /// More has changed than the contents of entries, so the padding and the trailer are out of date.
    pub(super) resized: bool,
    pub(super) damaged: bool,
}

impl Default for Page {
    fn default() -> Self {
        Self::new(0, Vec::new(), Version::ABSENT)
    }
}

impl Page {
    pub(super) fn new(number: u16, bytes: Vec<u8>, version: Version) -> Self {
        let trailer = bytes.last_chunk().map_or(0, |trailer| u64::from_le_bytes(*trailer));
        let (owners, end) = (trailer & u64::from(u32::MAX), trailer >> 32);
        let has_owners = owners > 0
            && end > 0
            && end + owners * OWNER_BYTES as u64 + TRAILER as u64 <= bytes.len() as u64
            && bytes[0] == FORMAT;
        let mut page = Self {
            number,
            version,
            bytes,
            end: end as usize,
            end_when_read: end as usize,
            owners: owners as usize,
            growth: Growth::default(),
            changed: false,
            resized: false,
            damaged: false,
        };
        if !has_owners && !page.bytes.is_empty() {
            page.add_unknown_owners();
        }
        page
    }

    /// Opens a page that was stored without owners, or is damaged.
    #[inline(never)]
    fn add_unknown_owners(&mut self) {
        let length = self.bytes.len();
        let (end, is_readable) = match self.bytes[0] {
            UNPADDED_FORMAT => (length, true),
            FORMAT if self.end > 0 && self.end <= length - size_of::<u32>() => (self.end, true),
            _ => (length, false),
        };
        (self.end, self.end_when_read) = (if is_readable { end } else { 1 }, end);
        (self.damaged, self.changed, self.resized) = (!is_readable, !is_readable, true);
        self.owners = self.entries().count();
        self.bytes.truncate(self.end);
        self.bytes.resize(self.end + self.tail(), 0);
    }

    /// The length of the owners and the trailer.
    fn tail(&self) -> usize {
        self.owners * OWNER_BYTES + TRAILER
    }

    /// Given where the whole entries end and their number, drops whatever follows them.
    fn cut_damage(&mut self, end: usize, entries: usize) {
        if end < self.end || entries != self.owners {
            self.repair(end, entries);
        }
    }

    #[cold]
    fn repair(&mut self, end: usize, entries: usize) {
        (self.end, self.owners) = (end, entries);
        self.bytes.truncate(end);
        self.bytes.resize(end + self.tail(), 0);
        (self.damaged, self.changed, self.resized) = (true, true, true);
    }

    fn entry_at(&self, index: usize, start: usize) -> Option<(u64, Entry)> {
        let head = u128::from_le_bytes(*self.bytes.get(start..)?.first_chunk()?);
        let entry = Entry { index, start, header: (head >> 64) as u64 };
        (entry.end() <= self.end).then_some((head as u64, entry))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let first = self.entry_at(0, 1);
        std::iter::successors(first, |(_, entry)| self.entry_at(entry.index + 1, entry.end()))
            .map(|(_, entry)| entry)
    }

    pub fn find(&mut self, tag: u64) -> Option<Entry> {
        let (mut index, mut start) = (0, 1);
        while let Some((found, entry)) = self.entry_at(index, start) {
            if found == tag {
                return Some(entry);
            }
            (index, start) = (index + 1, entry.end());
        }
        self.cut_damage(start, index);
        None
    }

    pub fn stored(&self, entry: Entry) -> Stored<'_> {
        let state = self.bytes.get(entry.start + ENTRY_HEAD..entry.end()).unwrap_or_default();
        Stored { expires: entry.expires(), state }
    }

    /// Where an entry's owner is. Only a damaged page has fewer owners than entries.
    fn owner_offset(&self, index: usize) -> Option<usize> {
        (index < self.owners).then(|| self.bytes.len() - TRAILER - (index + 1) * OWNER_BYTES)
    }

    pub(super) fn owner(&self, entry: Entry) -> Owner {
        let bytes = self.owner_offset(entry.index).and_then(|at| self.bytes[at..].first_chunk());
        bytes.map_or(Owner::UNKNOWN, |bytes| Owner(u16::from_le_bytes(*bytes)))
    }

    #[inline(never)]
    fn set_owner(&mut self, index: usize, owner: Owner) {
        if let Some(at) = self.owner_offset(index) {
            self.bytes[at..at + OWNER_BYTES].copy_from_slice(&owner.0.to_le_bytes());
        }
    }

    /// Writes an entry over `old`, or after the others.
    pub fn put(
        &mut self,
        old: Option<Entry>,
        tag: u64,
        owner: Owner,
        stored: Stored,
        clock: Clock,
        rank: Rank,
    ) {
        let state = &stored.state[..stored.state.len().min(MAX_STATE)];
        let size = ENTRY_HEAD + state.len();
        let start = match old {
            Some(old) if old.size() == size && self.owner(old) == owner => old.start,
            _ => self.make_room(old, owner, size),
        };
        let on_redis = u64::from(clock == Clock::Redis);
        let header =
            stored.expires.0 << 22 | on_redis << 21 | u64::from(rank.0) << 14 | state.len() as u64;
        let (head, body) = self.bytes[start..start + size].split_at_mut(ENTRY_HEAD);
        head[..8].copy_from_slice(&tag.to_le_bytes());
        head[8..].copy_from_slice(&header.to_le_bytes());
        body.copy_from_slice(state);
        self.changed = true;
    }

    /// Gives an entry a new size and owner, or adds one, and returns where it starts.
    #[inline(never)]
    fn make_room(&mut self, old: Option<Entry>, owner: Owner, size: usize) -> usize {
        if self.bytes.is_empty() {
            self.end = 1;
            self.bytes.resize(1 + size + OWNER_BYTES + TRAILER, 0);
        }
        let (index, range) =
            old.map_or((self.owners, self.end..self.end), |old| (old.index, old.range()));
        let end = self.end - range.len() + size;
        let needed = end + self.tail() + if old.is_none() { OWNER_BYTES } else { 0 };
        if needed > self.bytes.len() {
            self.resize(needed);
        }
        match old {
            Some(old) => self.growth.add_entry(self.owner(old), old.size(), index == 0, -1),
            None => self.owners += 1,
        }
        self.growth.add_entry(owner, size, index == 0, 1);
        self.bytes.copy_within(range.end..self.end, range.start + size);
        self.set_owner(index, owner);
        (self.end, self.resized) = (end, true);
        range.start
    }

    /// Changes the amount of padding.
    #[inline(never)]
    fn resize(&mut self, length: usize) {
        let (old_length, tail) = (self.bytes.len(), self.tail());
        self.bytes.resize(old_length.max(length), 0);
        self.bytes.copy_within(old_length - tail..old_length, length - tail);
        self.bytes.truncate(length);
    }

    pub fn set_rank(&mut self, entry: Entry, rank: Rank) {
        let header = entry.header & !(0x7f << 14) | u64::from(rank.0) << 14;
        self.bytes[entry.start + 8..entry.start + ENTRY_HEAD]
            .copy_from_slice(&header.to_le_bytes());
        self.changed = true;
    }

    #[inline(never)]
    pub fn remove(&mut self, entry: Entry) {
        let owner = self.owner(entry);
        self.growth.add_entry(owner, entry.size(), entry.is_first(), -1);
        if let Some((_, next)) = self.entry_at(1, entry.end()).filter(|_| entry.is_first()) {
            self.growth.add(self.owner(next), 1);
        }
        self.bytes.copy_within(entry.end()..self.end, entry.start);
        self.end -= entry.size();
        if let Some(at) = self.owner_offset(entry.index) {
            let last = self.bytes.len() - self.tail();
            self.bytes.copy_within(last..at, last + OWNER_BYTES);
            self.owners -= 1;
        }
        (self.changed, self.resized) = (true, true);
    }

    /// Keeps the entries that `keep` accepts. It sees each one where it was before the call.
    pub fn retain(&mut self, mut keep: impl FnMut(Entry) -> bool) {
        let (mut index, mut read) = (0, 1);
        let (mut kept, mut written) = (0, 1);
        while let Some((_, entry)) = self.entry_at(index, read) {
            if !keep(entry) {
                self.growth.add_entry(self.owner(entry), entry.size(), entry.is_first(), -1);
            } else {
                if written != read {
                    self.move_entry(entry, kept, written);
                }
                (kept, written) = (kept + 1, written + entry.size());
            }
            (index, read) = (index + 1, entry.end());
        }
        self.cut_damage(read, index);
        if written != read {
            (self.end, self.owners) = (written, kept);
            (self.changed, self.resized) = (true, true);
        }
    }

    #[inline(never)]
    fn move_entry(&mut self, entry: Entry, index: usize, start: usize) {
        let owner = self.owner(entry);
        self.bytes.copy_within(entry.range(), start);
        self.set_owner(index, owner);
        if index == 0 {
            self.growth.add(owner, 1);
        }
    }

    /// Makes a resized page ready to store.
    ///
    /// All pages grow together, and Envoy's allocator strands megabytes in each size class that
    /// they pass through. So they pass through few: `full_size`, 3/8 of that, and so on down.
    #[inline(never)]
    pub(super) fn seal(&mut self, full_size: usize) {
        if self.end <= 1 {
            (self.end, self.owners) = (0, 0);
            return self.bytes.clear();
        }
        let needed = self.end + self.tail();
        let mut size = if needed > LARGEST_UNPADDED { full_size.max(needed) } else { needed };
        while size * 3 / 8 >= needed {
            size = size * 3 / 8;
        }
        if size != self.bytes.len() {
            self.resize(size);
        }
        let (padding, trailer) = (self.end..size - self.tail(), size - TRAILER..);
        self.bytes[0] = FORMAT;
        self.bytes[padding].fill(0);
        self.bytes[trailer]
            .copy_from_slice(&((self.end as u64) << 32 | self.owners as u64).to_le_bytes());
    }
}
