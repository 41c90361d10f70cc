//! Applying lines to a page.

use super::{Line, Role, ban};
use crate::algorithm::{Attempt, Meter, Mode, Quota, Stored, Verdict};
use crate::aside::aside;
use crate::store::{Entry, Owner, Page, Rank};
use crate::time::{Millis, Now};

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Add(u64),
    GiveBack(u64),
    /// For slots: how many the holder knows that it has.
    Renew(u64),
}

/// Holds the buffer that states are saved through.
#[derive(Default)]
pub struct Counters {
    state: Vec<u8>,
    /// One for each rule of the policy.
    owners: Vec<Owner>,
}

impl Counters {
    pub(super) fn new(owners: Vec<Owner>) -> Self {
        Self { state: Vec::new(), owners }
    }

    #[inline(always)]
    fn owner(&self, line: &Line) -> Owner {
        self.owners.get(line.rule).copied().unwrap_or(Owner::UNKNOWN)
    }

    pub fn used(&self, page: &mut Page, line: &Line, now: Millis) -> u64 {
        meter(page, line, now).1.used()
    }

    pub fn add(&mut self, page: &mut Page, line: &Line, amount: u64, now: Millis) -> Quota {
        self.change(page, line, Change::Add(amount), now)
    }

    pub fn give_back(&mut self, page: &mut Page, line: &Line, amount: u64, now: Millis) -> Quota {
        self.change(page, line, Change::GiveBack(amount), now)
    }

    /// Takes an amount off what was added last. It does not suit a log.
    pub fn remove_latest(&mut self, page: &mut Page, line: &Line, amount: u64, now: Millis) {
        if amount > 0 {
            let mark = meter(page, line, now).1.add(0, line.mark);
            self.give_back(page, &Line { mark, ..line.clone() }, amount, now);
        }
    }

    /// Replaces a line's counter in one page with that in another.
    pub fn copy(&self, from: &mut Page, to: &mut Page, line: &Line) {
        match (from.find(line.tag()), to.find(line.tag())) {
            (Some(entry), old) => to.put(
                old,
                line.tag(),
                self.owner(line),
                from.stored(entry),
                line.clock,
                entry.rank(),
            ),
            (None, old) => old.into_iter().for_each(|old| to.remove(old)),
        }
    }

    /// Charges one client's lines to its page and fills in their verdicts. If it returns false,
    /// some line has no room, and the page must be thrown away.
    #[inline(never)]
    pub fn charge(&mut self, page: &mut Page, lines: &mut [Line], now: Now, mode: Mode) -> bool {
        let mut fits = true;
        for line in lines.iter_mut() {
            let mode = match line.role {
                Role::Strikes => continue,
                Role::Ban if mode == Mode::Regardless => continue,
                Role::Ban => Mode::CheckOnly,
                Role::Unsettled | Role::Unread => Mode::Regardless,
                Role::Limit | Role::Overdraft => mode,
            };
            let entry = page.find(line.tag());
            let attempt = Attempt {
                limit: &line.limit,
                stored: entry.map(|entry| page.stored(entry)),
                client: line.client,
                now: now.on(line.clock),
                amount: line.amount,
                holder: line.mark,
                mode,
            };
            let outcome = attempt.run(&mut self.state);
            (line.verdict, line.quota) = (outcome.verdict, outcome.quota);
            fits &= !outcome.verdict.rejects();
            line.underrated = matches!(outcome.verdict, Verdict::Wait(_))
                && !line.shadow
                && entry.is_some_and(|entry| entry.rank() < Rank::USED_UP);
            if let Some((mark, expires)) = outcome.added {
                line.mark = mark;
                self.store(page, entry, line, line.quota, expires);
            }
        }
        if !fits && lines.len() > 1 {
            aside(|| ban::extend_waits(lines, now));
        }
        fits
    }

    /// Changes a counter whether or not it has room, and returns its quota after that.
    #[inline(never)]
    pub fn change(&mut self, page: &mut Page, line: &Line, change: Change, now: Millis) -> Quota {
        let (entry, mut meter) = meter(page, line, now);
        match change {
            Change::Add(amount) => _ = meter.add(amount, line.mark),
            Change::GiveBack(amount) => meter.give_back(amount, line.mark),
            Change::Renew(held) => meter.renew(held, line.mark),
        }
        let (quota, expires) = (meter.quota(), meter.save(&mut self.state));
        drop(meter);
        self.store(page, entry, line, quota, expires);
        quota
    }

    /// Puts the state that has just been saved in place of `entry`.
    #[inline(always)]
    fn store(
        &self,
        page: &mut Page,
        entry: Option<Entry>,
        line: &Line,
        quota: Quota,
        expires: Option<Millis>,
    ) {
        let Some(expires) = expires else {
            return entry.into_iter().for_each(|entry| page.remove(entry));
        };
        let rank = match line.role {
            _ if line.shadow => Rank::SHADOW,
            Role::Ban => Rank::LAST_TO_GO,
            _ if line.is_slot() && line.role != Role::Unread => Rank::LAST_TO_GO,
            _ => Rank::share(line.limit.capacity() - quota.remaining, line.limit.capacity()),
        };
        let stored = Stored { expires, state: &self.state };
        page.put(entry, line.tag(), self.owner(line), stored, line.clock, rank);
    }
}

/// A line's counter as the page has it.
#[inline(never)]
pub(super) fn meter<'a>(
    page: &'a mut Page,
    line: &'a Line,
    now: Millis,
) -> (Option<Entry>, Meter<'a>) {
    let entry = page.find(line.tag());
    (entry, Meter::load(&line.limit, entry.map(|entry| page.stored(entry)), line.client, now))
}
