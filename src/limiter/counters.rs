//! Reads and changes the counters in a page.

use super::charge::apply_ban;
use super::{Charge, ChargeResult, Counter, Role};
use crate::algorithm::{Attempt, Meter, Mode, Quota, Stored, Verdict};
use crate::store::{Entry, Owner, Page, Rank};
use crate::time::{Now, Timestamp};

/// A change that is made to a counter whether or not it has room.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Add(u64),
    Refund(u64),
    /// Keeps this many slots of a holder from expiring.
    Renew(u64),
}

#[derive(Default)]
pub(super) struct Counters {
    /// Holds a counter's encoded state on its way to the page.
    buffer: Vec<u8>,
    /// One for each rule of the policy.
    owners: Vec<Owner>,
}

impl Counters {
    pub fn new(owners: Vec<Owner>) -> Self {
        Self { buffer: Vec::new(), owners }
    }

    fn owner(&self, counter: &Counter) -> Owner {
        self.owners.get(counter.rule).copied().unwrap_or(Owner::UNKNOWN)
    }

    /// Makes one client's charges in its page, and fills in their results. If it returns false, some
    /// counter has no room, and the page must be thrown away.
    #[inline(never)]
    pub fn charge(
        &mut self,
        page: &mut Page,
        charges: &mut [Charge],
        now: Now,
        mode: Mode,
    ) -> bool {
        let mut has_room = true;
        for Charge { counter, amount, result, record, .. } in charges.iter_mut() {
            let mode = match counter.role {
                Role::Strikes => continue,
                Role::Ban if mode == Mode::Force => continue,
                Role::Ban => Mode::CheckOnly,
                Role::Unsettled | Role::Unread => Mode::Force,
                Role::Limit | Role::Overdraft => mode,
            };
            let entry = page.find(counter.tag());
            let attempt = Attempt {
                limit: &counter.limit,
                stored: entry.map(|entry| page.stored(entry)),
                client: counter.client,
                now: now.on(counter.clock),
                amount: *amount,
                holder: record.token.holder(),
                mode,
            };
            let attempt = attempt.run(&mut self.buffer);
            let needs_rank_update = matches!(attempt.verdict, Verdict::Wait(_))
                && !counter.shadow
                && entry.is_some_and(|entry| entry.rank() < Rank::USED_UP);
            *result =
                ChargeResult { verdict: attempt.verdict, quota: attempt.quota, needs_rank_update };
            has_room &= !attempt.verdict.rejects();
            if let Some((token, expires)) = attempt.added {
                record.token = token;
                self.store(page, entry, counter, attempt.quota, expires);
            }
        }
        if !has_room && let Some(ban) = charges.iter().find(|charge| charge.is_banned()) {
            let ends = ban.result.quota.reset;
            apply_ban(charges, ends, now);
        }
        has_room
    }

    /// Changes a charge's counter, and returns the quota that is then left.
    #[inline(never)]
    pub fn change(
        &mut self,
        page: &mut Page,
        charge: &Charge,
        change: Change,
        now: Timestamp,
    ) -> Quota {
        let (entry, mut meter) = meter(page, &charge.counter, now);
        let token = charge.record.token;
        match change {
            Change::Add(amount) => _ = meter.add(amount, token.holder()),
            Change::Refund(amount) => meter.refund(amount, token),
            Change::Renew(held) => meter.renew(held, token.holder()),
        }
        let (quota, expires) = (meter.quota(), meter.save(&mut self.buffer));
        drop(meter);
        self.store(page, entry, &charge.counter, quota, expires);
        quota
    }

    /// Takes an amount off what was added last. It does not suit a sliding log.
    pub fn remove_latest(
        &mut self,
        page: &mut Page,
        counter: &Counter,
        amount: u64,
        now: Timestamp,
    ) {
        if amount > 0 {
            let token = meter(page, counter, now).1.add(0, Default::default());
            self.change(page, &Charge::new(*counter, amount, token), Change::Refund(amount), now);
        }
    }

    /// Adds a counter to a page that does not have it.
    pub fn insert(&mut self, page: &mut Page, counter: &Counter, meter: &Meter) {
        let expires = meter.save(&mut self.buffer);
        self.store(page, None, counter, meter.quota(), expires);
    }

    /// Replaces a counter in one page with the same counter of another.
    pub fn copy(&self, from: &mut Page, to: &mut Page, counter: &Counter) {
        let (tag, owner) = (counter.tag(), self.owner(counter));
        match (from.find(tag), to.find(tag)) {
            (Some(new), old) => {
                to.put(old, tag, owner, from.stored(new), counter.clock, new.rank())
            }
            (None, Some(old)) => to.remove(old),
            (None, None) => {}
        }
    }

    /// Puts the state that is in the buffer in place of `entry`.
    fn store(
        &self,
        page: &mut Page,
        entry: Option<Entry>,
        counter: &Counter,
        quota: Quota,
        expires: Option<Timestamp>,
    ) {
        let Some(expires) = expires else {
            return entry.into_iter().for_each(|entry| page.remove(entry));
        };
        let capacity = counter.limit.capacity();
        let rank = match counter.role {
            _ if counter.shadow => Rank::SHADOW,
            Role::Ban => Rank::HIGHEST,
            // A flood of new keys makes many unread counts, and they must not evict anything of value.
            role if counter.has_slots() && role != Role::Unread => Rank::HIGHEST,
            _ => Rank::share(capacity - quota.remaining, capacity),
        };
        let stored = Stored { expires, state: &self.buffer };
        page.put(entry, counter.tag(), self.owner(counter), stored, counter.clock, rank);
    }
}

/// Loads a counter from a page.
#[inline(never)]
pub(super) fn meter<'a>(
    page: &'a mut Page,
    counter: &'a Counter,
    now: Timestamp,
) -> (Option<Entry>, Meter<'a>) {
    let entry = page.find(counter.tag());
    (entry, Meter::load(&counter.limit, entry.map(|entry| page.stored(entry)), counter.client, now))
}

pub(super) fn used(page: &mut Page, counter: &Counter, now: Timestamp) -> u64 {
    meter(page, counter, now).1.used()
}
