//! All or nothing: check every client's page, then commit each, and give back if one has filled up.

use super::{Change, Limiter, Line, Role, Standing, Tab, same_counters, strike};
use crate::algorithm::{Mode, Verdict};
use crate::aside::aside;
use crate::store::{Rank, SharedData};
use crate::time::{Millis, Now};

/// How long a rejection is repeated without reading the page. It bounds the harm of having seen a
/// count that another worker was about to give back.
const REPEAT_REFUSAL_FOR: Millis = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Fits,
    Rejected,
    /// Only clients that had been rejected a moment ago have no room.
    RejectedAgain,
}

impl<S: SharedData> Limiter<S> {
    /// Decides a tab from the table alone.
    #[inline(always)]
    pub fn take(&mut self, tab: &mut Tab, now: Now) {
        if tab.standing == Standing::Undecided {
            let admitted = self.take_lines(&mut tab.lines, now);
            self.conclude(tab, admitted);
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self, tab: &mut Tab, admitted: bool) {
        tab.standing = if admitted { Standing::Admitted } else { Standing::Rejected };
        if !admitted {
            // Quotas were worked out as if the request had been counted.
            for line in tab.lines.iter_mut().filter(|line| line.verdict == Verdict::Pass) {
                line.quota.remaining =
                    (line.quota.remaining + line.amount).min(line.limit.capacity());
            }
        } else if tab.holds_slots {
            let slots = tab.lines.iter().filter(|line| line.is_slot());
            aside(|| slots.for_each(|line| self.in_flight.enter(line)));
        }
    }

    /// Charges the lines, or records their rejection.
    #[inline(always)]
    pub fn take_lines(&mut self, lines: &mut [Line], now: Now) -> bool {
        let check = self.check(lines, now, true);
        if check == Check::Rejected {
            self.record_rejection(lines, now);
        }
        check == Check::Fits
    }

    /// Charges the lines, or leaves no trace.
    pub fn try_lines(&mut self, lines: &mut [Line], now: Now) -> bool {
        self.check(lines, now, true) == Check::Fits
    }

    /// Fills in the lines as if they were charged, and says whether they would fit.
    pub fn peek(&mut self, lines: &mut [Line], now: Now) -> bool {
        self.check(lines, now, false) == Check::Fits
    }

    /// Charges a copy of each client's page and, if all have room, may write them.
    #[inline(never)]
    fn check(&mut self, lines: &mut [Line], now: Now, and_commit: bool) -> Check {
        self.pages.clear();
        let mut check = Check::Fits;
        for group in lines.chunk_by_mut(same_counters) {
            if self.refusals.recall(group, now) {
                if check == Check::Fits {
                    check = Check::RejectedAgain;
                }
                continue;
            }
            let mut page = self.table.read(group[0].client);
            if !self.counters.charge(&mut page, group, now, Mode::IfThereIsRoom) {
                check = Check::Rejected;
            }
            self.pages.push(page);
        }
        if check == Check::Fits && and_commit && !self.commit(lines, now) {
            return Check::Rejected;
        }
        check
    }

    #[inline(always)]
    fn commit(&mut self, lines: &mut [Line], now: Now) -> bool {
        let mut committed = 0;
        'groups: for (group, page) in lines.chunk_by_mut(same_counters).zip(&mut self.pages) {
            while !self.table.write(page, now) {
                aside(|| *page = self.table.read(group[0].client));
                if !self.counters.charge(page, group, now, Mode::IfThereIsRoom) {
                    break 'groups;
                }
            }
            committed += group.len();
        }
        if committed < lines.len() {
            self.undo(&mut lines[..committed], now);
        }
        committed == lines.len()
    }

    /// Gives back all that the lines were charged.
    #[inline(never)]
    pub fn undo(&mut self, lines: &mut [Line], now: Now) {
        for line in lines.iter().filter(|line| line.is_charged()) {
            self.adjust(&mut line.clone(), Change::GiveBack(line.amount), now);
        }
    }

    /// Counts strikes, and keeps each client that had no room from being evicted or read again.
    #[inline(always)]
    pub fn record_rejection(&mut self, lines: &mut [Line], now: Now) {
        for group in lines.chunk_by_mut(same_counters) {
            if !group.iter().any(|line| line.verdict.rejects()) {
                continue;
            }
            if group.iter().any(|line| line.underrated || line.role == Role::Strikes) {
                aside(|| self.mark_page(group, now));
            }
            let rule = &self.policy.rules[group[0].rule];
            // Where charges vary, a cheaper request could lengthen the wait meanwhile.
            if !rule.varies && self.refusals.is_repeat(group[0].client) {
                self.refusals.remember(rule, group, now, REPEAT_REFUSAL_FOR);
            }
        }
    }

    fn mark_page(&mut self, lines: &mut [Line], now: Now) {
        self.table.update(lines[0].client, now, |page| {
            for line in lines.iter().filter(|line| line.underrated) {
                page.find(line.tag())
                    .into_iter()
                    .for_each(|entry| page.set_rank(entry, Rank::USED_UP));
            }
            strike(&mut self.counters, page, lines, now);
        });
    }
}
