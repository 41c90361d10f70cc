//! Giving memory back: the sweep for expired entries, and making room at the cap.
//!
//! A secret hash spreads clients over the pages, so any run of pages is a fair sample of the
//! table. Room is made from the lowest ranks of such a sample, never from within one page alone,
//! where the only candidate might be a client that is being rejected.

use super::table::{HAND_RECORD, PAGES, SWEEP_RECORD, drop_expired};
use super::{Page, Rank, SharedData, Table, update_record};
use crate::time::{Clock, Millis, Now, SECOND};

/// Percentages of the budget. The last few are left for growth that workers have yet to report.
const MAKE_ROOM_FROM: u64 = 92;
const MAKE_ROOM_DOWN_TO: u64 = 91;
const SPARE_THE_USED_UP_TO: u64 = 96;

const SAMPLE_ENTRIES: usize = 256;
const SAMPLE_BYTES: usize = 2 << 20;

/// Only ranks that reach into the lowest 1/32 of a sample's bytes are evicted.
const EVICTABLE_SHARE: usize = 32;

/// At most 1/8 of a sample's entries go at once, which keeps all pages near one size.
const EVICTED_SHARE: usize = 8;

/// A higher rank is evicted only after this many samples running call for it, as one sample can
/// miss a few large entries.
const SAMPLES_TO_RAISE_BAR: u32 = 8;

/// Nothing live is evicted from a sample of which more than 1/64 has expired.
const EXPIRED_SHARE: usize = 64;

/// Bounds one request's work when `max_memory` has been lowered far below the table's size.
const MAX_SAMPLES_AT_ONCE: usize = 128;

const SWEEP_PERIOD: Millis = SECOND / 2;
const PAGES_PER_SWEEP: u16 = 128;

impl<S: SharedData> Table<S> {
    /// Reclaims a few pages that no request may be touching. Workers take turns.
    #[inline(never)]
    pub fn sweep(&mut self, now: Now) {
        if self.keep_within_budget(None, now) == 0 {
            return;
        }
        let clock = now.on(Clock::Proxy);
        let turn = update_record(
            &self.shared,
            &self.key.numbered(SWEEP_RECORD),
            |[last_time, next_page]| {
                let first = *next_page as u16 % PAGES;
                (last_time.abs_diff(clock) >= SWEEP_PERIOD).then(|| {
                    (*last_time, *next_page) = (clock, u64::from(first + PAGES_PER_SWEEP));
                    first
                })
            },
        );
        for number in turn.into_iter().flat_map(|first| first..first + PAGES_PER_SWEEP) {
            let mut page = self.read_number(number % PAGES);
            drop_expired(&mut page, now);
            // A page that has just been written will have its turn again.
            self.swap(&mut page);
        }
    }

    /// Makes room if the table is nearly full, and returns its size.
    #[inline(never)]
    pub(super) fn keep_within_budget(&mut self, just_written: Option<u16>, now: Now) -> u64 {
        let mut size = self.report_size();
        for _ in 0..MAX_SAMPLES_AT_ONCE {
            if size <= self.max_memory / 100 * MAKE_ROOM_FROM {
                break;
            }
            let (mut sample, whole_table) = self.sample(just_written);
            if let Some(measured) = whole_table.filter(|&measured| measured < size / 2) {
                // Damaged pages, or VMs that died before reporting, have left the size too high.
                size = self.change_size(|_| measured as i64);
                continue;
            }
            let bytes = |sample: &[Page]| sample.iter().map(|page| page.bytes.len()).sum::<usize>();
            let before = bytes(&sample);
            sample.iter_mut().for_each(|page| page.retain(|entry| !entry.has_expired(now)));
            let has_enough_expired = before - bytes(&sample) > before / EXPIRED_SHARE;
            let excess = size - self.max_memory / 100 * MAKE_ROOM_DOWN_TO;
            let spare_used_up = size <= self.max_memory / 100 * SPARE_THE_USED_UP_TO;
            let has_little_else =
                self.evict(sample, if has_enough_expired { 0 } else { excess }, spare_used_up);
            size = self.report_size();
            if has_little_else && spare_used_up {
                break;
            }
        }
        size
    }

    /// The next pages that hold anything, and the table's size if that took all of them.
    ///
    /// Workers share one hand: pages that have just lost their lowest entries are no fair sample.
    fn sample(&mut self, spared: Option<u16>) -> (Vec<Page>, Option<u64>) {
        let hand = self.key.numbered(HAND_RECORD);
        let first = update_record(&self.shared, &hand, |[next]| *next);
        let (mut pages, mut entries, mut bytes) = (Vec::new(), 0, 0);
        for read in 1..=u64::from(PAGES) {
            let number = first.wrapping_add(read) as u16 % PAGES;
            let page = self.read_number(number);
            bytes += page.size_when_read;
            if page.size_when_read > 0 && Some(number) != spared {
                entries += page.entries().count();
                pages.push(page);
            }
            if entries >= SAMPLE_ENTRIES || bytes >= SAMPLE_BYTES {
                // If another worker has moved the hand, it is evicting from these very pages.
                let is_ours = update_record(&self.shared, &hand, |[next]| {
                    let is_ours = *next == first;
                    *next = next.wrapping_add(if is_ours { read } else { 0 });
                    is_ours
                });
                return (if is_ours { pages } else { Vec::new() }, None);
            }
        }
        (pages, Some(bytes as u64))
    }

    fn move_bar(&mut self, called_for: Rank) -> Rank {
        self.bar = match self.bar {
            (bar, misses) if called_for > bar && misses < SAMPLES_TO_RAISE_BAR => (bar, misses + 1),
            _ => (called_for, 0),
        };
        self.bar.0
    }

    /// Drops the lowest entries of a sample, until `wanted` bytes are free or its share is gone.
    /// Returns whether the sample had little but clients that are used up.
    fn evict(&mut self, mut sample: Vec<Page>, wanted: u64, spare_used_up: bool) -> bool {
        // Within a rank, the entries that have been longest in their page go first.
        let mut candidates = Vec::with_capacity(2 * SAMPLE_ENTRIES);
        for (page_index, page) in sample.iter().enumerate() {
            let entries = page.entries().enumerate();
            candidates.extend(
                entries.map(|(position, entry)| (entry.rank(), position, page_index, entry.size())),
            );
        }
        candidates.sort_unstable();
        let share = candidates.iter().map(|&(.., size)| size).sum::<usize>() / EVICTABLE_SHARE;
        let mut below = 0;
        let lowest_share = candidates.iter().find(|&&(.., size)| {
            below += size;
            below > share
        });
        // A sample that was another worker's, or had all expired, says nothing of where the bar belongs.
        let Some(&(called_for, ..)) = lowest_share else {
            sample.iter_mut().for_each(|page| _ = self.swap(page));
            return false;
        };
        let highest_rank = self.move_bar(match spare_used_up {
            true => called_for.min(Rank::NEARLY_USED_UP),
            false => called_for,
        });

        let mut last_victim = None;
        let mut freed = 0;
        for &(rank, position, page_index, size) in
            &candidates[..candidates.len().div_ceil(EVICTED_SHARE)]
        {
            if rank > highest_rank || freed >= wanted {
                break;
            }
            last_victim = Some((rank, position, page_index));
            freed += size as u64;
        }

        for (page_index, page) in sample.iter_mut().enumerate() {
            let (mut position, mut evicted) = (0, 0);
            page.retain(|entry| {
                let stays = Some((entry.rank(), position, page_index)) > last_victim;
                position += 1;
                evicted += u64::from(!stays);
                stays
            });
            if self.swap(page) {
                self.events.evicted += evicted;
            }
        }
        called_for >= Rank::USED_UP
    }
}
