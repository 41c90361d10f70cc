//! Giving memory back: the sweep for expired entries, and making room at the cap.
//!
//! A secret hash spreads clients over the pages, so any run of pages is a fair sample of the
//! table. Room is made from the lowest ranks of such a sample, never from within one page alone,
//! where the only candidate might be a client that is being rejected. `shares` says which
//! rules the entries may come from.

use super::page::OWNER_BYTES;
use super::shares::{PROTECTED, Priority, Shares};
use super::table::{EVICTION_CURSOR_RECORD, PAGES, SWEEP_RECORD, drop_expired, drop_long_expired};
use super::{Owner, Page, Rank, SharedData, Table, update_record};
use crate::time::{Clock, Millis, Now, Timestamp};

/// Percentages of the budget. The last few are left for growth that workers have yet to report.
const MAKE_ROOM_FROM: u64 = 92;
const MAKE_ROOM_DOWN_TO: u64 = 91;
const SPARE_THE_USED_UP_TO: u64 = 96;
const SPARE_SMALL_RULES_TO: u64 = 97;

const SAMPLE_ENTRIES: usize = 256;
const SAMPLE_BYTES: usize = 2 << 20;

/// Only ranks that reach into the lowest 1/32 of a sample's evictable bytes are evicted.
const EVICTABLE_SHARE: usize = 32;

/// At most 1/8 of a sample's entries go at once, which keeps all pages near one size.
const EVICTED_SHARE: usize = 8;

/// A higher rank is evicted only after this many samples in a row call for it, as one sample can
/// miss a few large entries.
const SAMPLES_TO_RAISE_THRESHOLD: u32 = 8;

/// Nothing live is evicted from a sample of which more than 1/64 has expired.
const EXPIRED_SHARE: usize = 64;

/// Bounds one request's work when `max_memory` has been lowered far below the table's size.
const MAX_SAMPLES_AT_ONCE: usize = 128;

/// The search for the chosen rules' entries ends after this many samples in a row without one. A
/// larger table gets more, because it grows further between reports.
const LEAST_MISSES: u64 = 16;
const MOST_MISSES: u64 = 96;

const SWEEP_PERIOD: Millis = Millis(500);
const PAGES_PER_SWEEP: u16 = 128;

struct Sampled {
    owner: Owner,
    rank: Rank,
    size: usize,
    stays: bool,
}

/// What a sample held of the rules that were chosen to give way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    Room,
    /// Little but clients that are used up, bans and requests in flight.
    Protected,
}

impl<S: SharedData> Table<S> {
    /// Reclaims a few pages that no request may be touching. Workers take turns.
    #[inline(never)]
    pub fn sweep(&mut self, now: Now) {
        if self.keep_within_budget(None, now) == 0 {
            return;
        }
        let clock = now.on(Clock::Proxy);
        // Only release 0.1.0 uses the second number. The ledger says where the sweep has got to.
        let is_our_turn =
            update_record(&self.shared, &self.key.numbered(SWEEP_RECORD), |[last_time, _]| {
                let is_due = Timestamp(*last_time).distance(clock) >= SWEEP_PERIOD;
                if is_due {
                    *last_time = clock.0;
                }
                is_due
            });
        if !is_our_turn {
            return;
        }
        let first = self.ledger.cursor;
        for number in first..PAGES.min(first + PAGES_PER_SWEEP) {
            let mut page = self.read_number(number);
            drop_long_expired(&mut page, now);
            // A page that has just been written will have its turn again.
            self.swap(&mut page);
            self.ledger.recount(&page);
        }
        self.report(PAGES_PER_SWEEP);
    }

    /// Makes room if the table is nearly full, and returns its size.
    #[inline(never)]
    pub(super) fn keep_within_budget(&mut self, just_written: Option<u16>, now: Now) -> u64 {
        let (mut size, growing) = self.report(0);
        let percent = self.max_memory / 100;
        let (mut misses, most_misses) =
            (0, (self.report_from / 32).clamp(LEAST_MISSES, MOST_MISSES));
        for _ in 0..MAX_SAMPLES_AT_ONCE {
            let last_resort = size > percent * SPARE_SMALL_RULES_TO;
            if size <= percent * MAKE_ROOM_FROM || (misses >= most_misses && !last_resort) {
                break;
            }
            let mut shares =
                Shares::new(&self.ledger, &self.rules, &growing, size, self.max_memory);
            if misses >= most_misses {
                shares.choose_every_rule();
            } else if !shares.choose_victims(last_resort) {
                break;
            }
            let (mut sample, whole_table) = self.sample(just_written);
            if let Some(measured) = whole_table.filter(|&measured| measured < size / 2) {
                // Damaged pages, or VMs that died before reporting, have left the size too high.
                size = self.change_size(|_| measured as i64);
                continue;
            }
            let bytes = |sample: &[Page]| sample.iter().map(|page| page.end).sum::<usize>();
            let before = bytes(&sample);
            sample.iter_mut().for_each(|page| drop_expired(page, now));
            let has_enough_expired = before - bytes(&sample) > before / EXPIRED_SHARE;
            let wanted = if has_enough_expired { 0 } else { size - percent * MAKE_ROOM_DOWN_TO };
            let spare_used_up = size <= percent * SPARE_THE_USED_UP_TO;
            let found = self.evict(sample, shares, wanted, spare_used_up);
            size = self.report_size();
            match found {
                Found::Protected if spare_used_up => break,
                // A sample that was another worker's, or had expired, is no sign of a wrong ledger.
                Found::Nothing if before > 0 && !has_enough_expired => misses += 1,
                _ if misses < most_misses => misses = 0,
                _ => {}
            }
        }
        size
    }

    /// The next pages that hold anything, and the table's size if that took all of them.
    ///
    /// Workers share one cursor: pages that have just lost their lowest entries are no fair sample.
    fn sample(&mut self, spared: Option<u16>) -> (Vec<Page>, Option<u64>) {
        let cursor = self.key.numbered(EVICTION_CURSOR_RECORD);
        let first = update_record(&self.shared, &cursor, |[next]| *next);
        let (mut pages, mut entries, mut bytes) = (Vec::new(), 0, 0);
        for read in 1..=u64::from(PAGES) {
            let number = first.wrapping_add(read) as u16 % PAGES;
            let page = self.read_number(number);
            bytes += page.end_when_read;
            if page.end_when_read > 0 && Some(number) != spared {
                entries += page.entries().count();
                pages.push(page);
            }
            if entries >= SAMPLE_ENTRIES || bytes >= SAMPLE_BYTES {
                // If another worker has moved the cursor, it is evicting from these very pages.
                let is_ours = update_record(&self.shared, &cursor, |[next]| {
                    let is_ours = *next == first;
                    *next = next.wrapping_add(if is_ours { read } else { 0 });
                    is_ours
                });
                return (if is_ours { pages } else { Vec::new() }, None);
            }
        }
        (pages, Some(bytes as u64))
    }

    fn update_threshold(&mut self, called_for: Priority) -> Priority {
        self.eviction_threshold = match self.eviction_threshold {
            (threshold, misses)
                if called_for > threshold && misses < SAMPLES_TO_RAISE_THRESHOLD =>
            {
                (threshold, misses + 1)
            }
            _ => (called_for, 0),
        };
        self.eviction_threshold.0
    }

    /// Drops the lowest entries of a sample, until `wanted` bytes are free or its share is gone.
    fn evict(
        &mut self,
        mut sample: Vec<Page>,
        mut shares: Shares,
        wanted: u64,
        spare_used_up: bool,
    ) -> Found {
        let mut entries = Vec::with_capacity(2 * SAMPLE_ENTRIES);
        let mut order = Vec::with_capacity(2 * SAMPLE_ENTRIES);
        let mut evictable_bytes = 0;
        for page in &sample {
            for (position, entry) in page.entries().enumerate() {
                let (owner, rank) = (page.owner(entry), entry.rank());
                let size = entry.size() + OWNER_BYTES;
                if let Some(priority) = shares.priority(owner, rank) {
                    // Within a rank, the entries that have been longest in their page go first.
                    order.push((priority, position, entries.len()));
                    evictable_bytes += size;
                }
                entries.push(Sampled { owner, rank, size, stays: true });
            }
        }
        order.sort_unstable();
        let mut below = 0;
        let lowest_share = order.iter().find(|&&(.., index)| {
            below += entries[index].size;
            below > evictable_bytes / EVICTABLE_SHARE
        });
        // A sample with nothing to evict says nothing of where the threshold belongs.
        let (found, threshold) = match lowest_share {
            None => (Found::Nothing, 0),
            Some(&(called_for, ..)) => {
                let found = if called_for >= PROTECTED { Found::Protected } else { Found::Room };
                let highest = if spare_used_up { PROTECTED - 1 } else { Priority::MAX };
                (found, self.update_threshold(called_for.min(highest)))
            }
        };

        let mut freed = 0;
        for &(priority, _, index) in order.iter().take(entries.len().div_ceil(EVICTED_SHARE)) {
            if priority > threshold || freed >= wanted {
                break;
            }
            let entry = &mut entries[index];
            // The rule may have come down to its share by now.
            if shares.priority(entry.owner, entry.rank) == Some(priority) {
                shares.subtract(entry.owner, entry.size);
                freed += entry.size as u64;
                entry.stays = false;
            }
        }

        let mut entries = entries.iter();
        for page in &mut sample {
            let mut evicted = 0;
            page.retain(|_| {
                let stays = entries.next().is_none_or(|entry| entry.stays);
                evicted += u64::from(!stays);
                stays
            });
            if self.swap(page) {
                self.events.evicted += evicted;
            }
        }
        found
    }
}
