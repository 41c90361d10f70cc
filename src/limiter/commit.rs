//! Makes a request's charges, all or none.
//!
//! Each client's counters are in one page. The limiter first charges a private copy of every page.
//! If all have room, it writes them one by one with compare-and-swap. If another worker fills a
//! page meanwhile, the pages that were already written are refunded.

use super::ban::strike;
use super::{Change, Charge, Limiter, Outcome, Role, Transaction, same_client};
use crate::algorithm::{Mode, Verdict};
use crate::store::{Rank, SharedData};
use crate::time::{Millis, Now};

/// How long a rejection is cached. It is short, because the count that caused it may have included
/// a charge that another worker was about to refund.
const CACHE_REJECTION_FOR: Millis = Millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    HasRoom,
    Rejected,
    /// Every client that has no room was found in the rejection cache.
    RejectedFromCache,
}

impl<S: SharedData> Limiter<S> {
    /// Decides a transaction from the proxy's own table.
    pub fn commit(&mut self, transaction: &mut Transaction, now: Now) {
        if transaction.outcome == Outcome::Undecided {
            let allowed = self.charge_or_reject(&mut transaction.charges, now);
            self.set_outcome(transaction, allowed);
        }
    }

    /// Ends the deciding of a transaction whose charges have their results.
    pub fn set_outcome(&mut self, transaction: &mut Transaction, allowed: bool) {
        transaction.outcome = if allowed { Outcome::Allowed } else { Outcome::Rejected };
        if !allowed {
            // The quotas were worked out as if the request had been counted.
            for Charge { counter, amount, result, .. } in &mut transaction.charges {
                if result.verdict == Verdict::Pass {
                    result.quota.remaining =
                        (result.quota.remaining + *amount).min(counter.limit.capacity());
                }
            }
        } else if transaction.holds_slots {
            let slots = transaction.charges.iter().filter(|charge| charge.counter.has_slots());
            slots.for_each(|charge| self.held_slots.add(charge));
        }
    }

    /// Makes all of the charges, or records that they were rejected.
    pub fn charge_or_reject(&mut self, charges: &mut [Charge], now: Now) -> bool {
        let check = self.check(charges, now, true);
        if check == Check::Rejected {
            self.record_rejection(charges, now);
        }
        check == Check::HasRoom
    }

    /// Makes all of the charges, or changes nothing.
    pub fn try_charge(&mut self, charges: &mut [Charge], now: Now) -> bool {
        self.check(charges, now, true) == Check::HasRoom
    }

    /// Fills in the results that the charges would have, without making them.
    pub fn has_room(&mut self, charges: &mut [Charge], now: Now) -> bool {
        self.check(charges, now, false) == Check::HasRoom
    }

    #[inline(never)]
    fn check(&mut self, charges: &mut [Charge], now: Now, writes: bool) -> Check {
        self.pages.clear();
        let mut check = Check::HasRoom;
        for group in charges.chunk_by_mut(same_client) {
            if self.rejections.look_up(group, now) {
                if check == Check::HasRoom {
                    check = Check::RejectedFromCache;
                }
                continue;
            }
            let mut page = self.table.read(group[0].counter.client);
            if !self.counters.charge(&mut page, group, now, Mode::IfRoom) {
                check = Check::Rejected;
            }
            self.pages.push(page);
        }
        if check == Check::HasRoom && writes && !self.write_pages(charges, now) {
            return Check::Rejected;
        }
        check
    }

    fn write_pages(&mut self, charges: &mut [Charge], now: Now) -> bool {
        let mut written = 0;
        'groups: for (group, page) in charges.chunk_by_mut(same_client).zip(&mut self.pages) {
            while !self.table.write(page, now) {
                *page = self.table.read(group[0].counter.client);
                if !self.counters.charge(page, group, now, Mode::IfRoom) {
                    break 'groups;
                }
            }
            written += group.len();
        }
        if written < charges.len() {
            self.refund(&charges[..written], now);
        }
        written == charges.len()
    }

    /// Refunds the charges in full.
    #[inline(never)]
    pub fn refund(&mut self, charges: &[Charge], now: Now) {
        for charge in charges.iter().filter(|charge| charge.counter.counts_requests()) {
            self.adjust(&mut charge.clone(), Change::Refund(charge.amount), now);
        }
    }

    /// For each client that had no room: counts a strike, protects its entry from eviction, and
    /// caches the rejection.
    pub fn record_rejection(&mut self, charges: &mut [Charge], now: Now) {
        for group in charges.chunk_by_mut(same_client) {
            if !group.iter().any(Charge::is_rejected) {
                continue;
            }
            if group
                .iter()
                .any(|it| it.result.needs_rank_update || it.counter.role == Role::Strikes)
            {
                self.write_rejection(group, now);
            }
            // If costs vary, a cheaper request could be allowed meanwhile and make the wait longer.
            let counter = &group[0].counter;
            if !self.policy.rules[counter.rule].varies && self.rejections.is_repeat(counter.client)
            {
                self.rejections.insert(group, now, CACHE_REJECTION_FOR);
            }
        }
    }

    #[inline(never)]
    fn write_rejection(&mut self, charges: &mut [Charge], now: Now) {
        self.table.update(charges[0].counter.client, now, |page| {
            for charge in charges.iter().filter(|charge| charge.result.needs_rank_update) {
                if let Some(entry) = page.find(charge.counter.tag()) {
                    page.set_rank(entry, Rank::USED_UP);
                }
            }
            strike(&mut self.counters, page, charges, now);
        });
    }
}
