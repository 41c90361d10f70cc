//! Reading and writing pages, and keeping count of the bytes that they take.

use super::ledger::Ledger;
use super::shares::Priority;
use super::{Key, Owner, Owners, Page, SharedData, update_record};
use crate::digest::Digest;
use crate::time::{Millis, Now, SECOND};

/// The same for every `max_memory`, so that changing that moves no entry.
pub(super) const PAGES: u16 = 16_384;

const SEED_RECORD: u16 = 0xffff;
const SIZE_RECORD: u16 = 0xfffe;
pub(super) const SWEEP_RECORD: u16 = 0xfffd;
pub(super) const EVICTION_CURSOR_RECORD: u16 = 0xfffc;
const LEDGER_RECORD: u16 = 0xfffb;

/// A rule's growth counts as recent until the rules have grown by about 1/64 of the budget.
const GROWTH_HORIZON: u64 = 64;

/// Far more than any table holds, and small enough to compute with.
const MAX_SIZE: u64 = 1 << 50;

/// An expired entry stays this long, for a worker that read the clock just before it expired.
const GRACE: Millis = SECOND;

/// What has happened since the last [`Table::take_events`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableEvents {
    pub evicted: u64,
    pub cas_retries: u64,
    pub damaged_pages: u64,
    /// The size of the whole table, if it was seen.
    pub size: Option<u64>,
}

/// One worker's handle on a policy's counters.
pub struct Table<S> {
    pub(super) shared: S,
    pub(super) key: Key,
    pub(super) max_memory: u64,
    pub(super) rules: Owners,
    pub(super) ledger: Ledger,
    /// The highest priority that this worker evicts, and how many samples in a row have called for a higher one.
    pub(super) eviction_threshold: (Priority, u32),
    pub(super) events: TableEvents,
    /// Growth that the shared size does not include yet.
    unreported: i64,
    pub(super) report_from: u64,
    /// A page's share of the budget, less what the host adds to a value.
    full_page: usize,
    seed: Option<[u64; 2]>,
    proposed_seed: [u64; 2],
}

impl<S: SharedData> Table<S> {
    /// Touches no shared data: a policy is also configured in a VM that is thrown away.
    pub fn new(
        shared: S,
        policy: Digest,
        rules: Owners,
        max_memory: u64,
        random: [u64; 2],
    ) -> Self {
        Self {
            shared,
            key: Key::new(policy, 0),
            max_memory,
            rules,
            ledger: Ledger::default(),
            eviction_threshold: (0, 0),
            events: TableEvents::default(),
            unreported: 0,
            report_from: (max_memory / 2_048).min(4_096),
            full_page: ((max_memory / u64::from(PAGES)) as usize).saturating_sub(16),
            seed: None,
            proposed_seed: [random[0], random[1] | 1],
        }
    }

    /// The secret that keeps clients from crowding one page. The first worker to ask chooses it.
    #[inline(never)]
    fn agree_on_seed(&mut self) -> [u64; 2] {
        let seed = update_record(&self.shared, &self.key.numbered(SEED_RECORD), |seed| {
            if *seed == [0, 0] {
                *seed = self.proposed_seed;
            }
            *seed
        });
        *self.seed.insert(seed)
    }

    /// The page that holds all of this client's counters.
    pub fn read(&mut self, client: Digest) -> Page {
        let [mask, multiplier] = self.seed.unwrap_or_else(|| self.agree_on_seed());
        // The digest is already a hash, so a universal multiply-shift is enough to hide its page.
        let mixed = (client.high ^ mask).wrapping_mul(multiplier | 1);
        self.read_number((mixed >> (64 - PAGES.ilog2())) as u16)
    }

    pub(super) fn read_number(&self, number: u16) -> Page {
        let (bytes, version) = self.shared.get(&self.key.numbered(number));
        Page::new(number, bytes, version)
    }

    /// Stores a page's changes, unless another worker has changed it since it was read.
    #[must_use]
    pub fn write(&mut self, page: &mut Page, now: Now) -> bool {
        if page.end > page.end_when_read {
            drop_long_expired(page, now);
        }
        let written = self.swap(page);
        if self.unreported.unsigned_abs() >= self.report_from {
            self.keep_within_budget(Some(page.number), now);
        }
        written
    }

    /// Applies `change` to a client's page. A failed write is another worker's success, so trying
    /// again until it works cannot stall the proxy.
    pub fn update<T>(
        &mut self,
        client: Digest,
        now: Now,
        mut change: impl FnMut(&mut Page) -> T,
    ) -> T {
        loop {
            let mut page = self.read(client);
            let result = change(&mut page);
            if self.write(&mut page, now) {
                return result;
            }
        }
    }

    pub(super) fn swap(&mut self, page: &mut Page) -> bool {
        if !page.changed {
            return true;
        }
        if page.resized {
            page.seal(self.full_page);
        }
        if !self.shared.swap(&self.key.numbered(page.number), &page.bytes, page.version) {
            self.events.cas_retries += 1;
            return false;
        }
        if page.resized {
            self.count_growth(page);
        }
        true
    }

    #[inline(never)]
    fn count_growth(&mut self, page: &Page) {
        let growth = &page.growth;
        self.unreported += page.end as i64 - page.end_when_read as i64;
        self.events.damaged_pages += u64::from(page.damaged);
        let last = [growth.latest, (Owner::OVERHEAD, growth.overhead)];
        for &(owner, bytes) in growth.earlier.iter().chain(&last) {
            self.ledger.add(page.number, owner, bytes);
        }
    }

    /// Adds this worker's growth to the shared size, and returns that.
    #[inline(never)]
    pub fn report_size(&mut self) -> u64 {
        self.report(0).0
    }

    /// Returns the table's size and the rules that are growing. `swept` pages have been recounted.
    #[inline(never)]
    pub(super) fn report(&mut self, swept: u16) -> (u64, Vec<Owner>) {
        let (key, horizon) = (self.key.numbered(LEDGER_RECORD), self.max_memory / GROWTH_HORIZON);
        let growing = self.ledger.report(&self.shared, &key, swept, horizon as i64);
        let growth = std::mem::take(&mut self.unreported);
        (self.change_size(|size| size.saturating_add(growth)), growing)
    }

    /// The record is signed: one worker may report freeing what another has not yet reported. It
    /// leaves out the owners, so that it stays right when release 0.1.0 drops them from a page.
    pub(super) fn change_size(&mut self, change: impl Fn(i64) -> i64) -> u64 {
        let size = update_record(&self.shared, &self.key.numbered(SIZE_RECORD), |[size]| {
            *size = change(*size as i64) as u64;
            (*size as i64).max(0) as u64
        });
        // An owner is at most 1/8 of its entry, whatever a damaged ledger says.
        let overhead = self.ledger.overhead().min(size / 8);
        *self.events.size.insert((size + overhead).min(MAX_SIZE))
    }

    pub fn take_events(&mut self) -> TableEvents {
        std::mem::take(&mut self.events)
    }
}

pub(super) fn drop_long_expired(page: &mut Page, now: Now) {
    drop_expired(page, now.earlier_by(GRACE));
}

#[inline(never)]
pub(super) fn drop_expired(page: &mut Page, now: Now) {
    page.retain(|entry| !entry.has_expired(now));
}
