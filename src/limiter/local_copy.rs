//! The proxy's local copy of the counters that Redis keeps. Overdraft and decisions without Redis
//! are based on it.
//!
//! Each request that the proxy allows is added to the copy once. Redis's snapshots then raise the
//! copy by what other proxies have allowed. A snapshot may also include requests of this proxy whose
//! answers have not been read yet, and which will be added when they are. So the proxy counts each
//! client's unread requests, and leaves them out when it raises the copy.

use smallvec::SmallVec;

use super::counters::{Counters, used};
use super::{Change, Charge, Counter, RedisCounters, Role};
use crate::algorithm::{Algorithm, Limit, Mode};
use crate::store::{Page, SharedData, Table};
use crate::time::{Clock, Now, RedisTime, Timestamp};

/// What the copy held in each of one client's counters.
pub type UsedCounts = SmallVec<u64, 2>;

/// Unless they say otherwise, the methods take the charges of one client.
pub struct LocalCopy<'a, S> {
    table: &'a mut Table<S>,
    counters: &'a mut Counters,
    unread_limit: Limit,
}

/// What an answer from Redis says about one client.
pub struct CopyUpdate<'a> {
    /// The charges of one request, as they were sent.
    pub charges: &'a [Charge],
    pub redis: RedisCounters,
    /// How many requests were marked as unread for this answer.
    pub read: usize,
    /// How many requests Redis has allowed that the copy does not hold yet.
    pub allowed: usize,
    /// Whether the request was allowed on overdraft.
    pub ends_overdraft: bool,
    /// What the copy held when the requests were sent, if Redis then knew all of that.
    pub known_to_redis: Option<&'a UsedCounts>,
}

impl<'a, S: SharedData> LocalCopy<'a, S> {
    pub(super) fn new(
        table: &'a mut Table<S>,
        counters: &'a mut Counters,
        unread_limit: Limit,
    ) -> Self {
        Self { table, counters, unread_limit }
    }

    pub fn used(&mut self, counter: &Counter, now: RedisTime) -> u64 {
        used(&mut self.table.read(counter.client), counter, now.0)
    }

    /// Whether the copy holds more than Redis does in any counter.
    pub fn is_ahead_of(&mut self, redis: &mut RedisCounters, charges: &[Charge]) -> bool {
        let (mut page, time) =
            (self.table.read(charges[0].counter.client), redis.taken.on(Clock::Redis));
        charges
            .iter()
            .any(|it| used(&mut page, &it.counter, time) > used(&mut redis.page, &it.counter, time))
    }

    /// Whether a counter would be over its capacity if all of its unread requests were added.
    pub fn is_oversubscribed(&mut self, charge: &Charge, now: RedisTime) -> bool {
        self.unread_charge(std::slice::from_ref(charge), 0).is_some_and(|unread| {
            let mut page = self.table.read(charge.counter.client);
            let [used, unread] = [charge, &unread].map(|it| used(&mut page, &it.counter, now.0));
            unread > 0 && used + unread > charge.counter.limit.capacity()
        })
    }

    /// Notes that this many identical requests are on their way to Redis.
    pub fn mark_unread(&mut self, charges: &[Charge], requests: usize, now: Now) -> UsedCounts {
        let Some(unread) = self.unread_charge(charges, requests).filter(|it| it.amount > 0) else {
            return UsedCounts::new();
        };
        let time = now.on(Clock::Redis);
        self.table.update(unread.counter.client, now, |page| {
            self.counters.change(page, &unread, Change::Add(unread.amount), time);
            charges.iter().map(|charge| used(page, &charge.counter, time)).collect()
        })
    }

    /// Undoes [`Self::mark_unread`] when no answer will update the copy.
    pub fn clear_unread(&mut self, charges: &[Charge], requests: usize, now: Now) {
        if let Some(unread) = self.unread_charge(charges, requests).filter(|it| it.amount > 0) {
            self.table.update(unread.counter.client, now, |page| {
                self.counters.change(
                    page,
                    &unread,
                    Change::Refund(unread.amount),
                    now.on(Clock::Redis),
                )
            });
        }
    }

    /// Adds the requests that Redis has allowed, and follows its counts. Returns how many requests
    /// were added. That is fewer if the copy has no room for all, and `is_trusted` says that the copy
    /// overrules Redis.
    pub fn update(
        &mut self,
        mut update: CopyUpdate,
        now: Now,
        is_trusted: &mut dyn FnMut() -> bool,
    ) -> usize {
        let CopyUpdate { charges, allowed, ends_overdraft, .. } = update;
        let unread = self.unread_charge(charges, update.read);
        let taken = update.redis.taken.on(Clock::Redis);
        // At this time, a late snapshot of a window that has ended counts as empty.
        let time = now.on(Clock::Redis).max(taken);
        let counters = &mut *self.counters;
        self.table.update(charges[0].counter.client, now, |page| {
            let still_unread = unread.as_ref().map_or(0, |unread| {
                counters.change(page, unread, Change::Refund(unread.amount), time);
                used(page, &unread.counter, time)
            });
            let fitting =
                count_fitting(counters, page, charges, allowed, now.with_redis(RedisTime(time)));
            let overrules = fitting < allowed && is_trusted();
            let kept = if overrules { fitting } else { allowed };
            for (index, charge) in charges.iter().enumerate() {
                let counter = &charge.counter;
                let [added, unread] = match counter.counts_requests() {
                    true => [charge.times(kept).amount, still_unread],
                    false => [0, 0],
                };
                if counter.role == Role::Overdraft {
                    counters.change(page, charge, Change::Refund(charge.amount), time);
                } else if !counter.has_slots() {
                    // A lower count is believed only if Redis has room that the copy lacks, or if
                    // other proxies' refunds can explain it.
                    let may_lower =
                        !overrules && (fitting < allowed || counter.limit.is_refundable);
                    let known = update.known_to_redis.filter(|_| may_lower);
                    let lower_from = known.and_then(|counts| counts.get(index).copied());
                    let correction = Correction { added, unread, lower_from, ends_overdraft };
                    correction.apply(counters, page, &mut update.redis, charge, time);
                } else if added > 0 {
                    // Other proxies' slots are left out, because this proxy would not see their release.
                    counters.change(page, charge, Change::Add(added), taken);
                }
            }
            kept
        })
    }

    /// The copy follows Redis only for rate limits, so a client that has none needs no unread count.
    fn unread_charge(&self, charges: &[Charge], requests: usize) -> Option<Charge> {
        let mut unread = charges.iter().find(|it| it.counter.is_rate_limit())?.times(requests);
        let mut limit = self.unread_limit;
        limit.limit = unread.counter.limit.capacity();
        unread.counter = Counter { role: Role::Unread, limit, ..unread.counter };
        Some(unread)
    }
}

/// How many of these identical requests the page has room for.
fn count_fitting(
    counters: &mut Counters,
    page: &Page,
    charges: &[Charge],
    requests: usize,
    now: Now,
) -> usize {
    if requests == 0 {
        return 0;
    }
    let (mut page, mut charges) = (page.clone(), charges.to_vec());
    (0..requests)
        .take_while(|_| counters.charge(&mut page, &mut charges, now, Mode::IfRoom))
        .count()
}

/// How one counter of the copy follows Redis's.
struct Correction {
    added: u64,
    unread: u64,
    /// The copy is lowered to Redis's count if it holds no more than this. Anything more was added
    /// after the request was sent, perhaps from a newer answer.
    lower_from: Option<u64>,
    ends_overdraft: bool,
}

impl Correction {
    fn apply(
        &self,
        counters: &mut Counters,
        page: &mut Page,
        redis: &mut RedisCounters,
        charge: &Charge,
        now: Timestamp,
    ) {
        let counter = &charge.counter;
        let (ours, theirs) = (used(page, counter, now), used(&mut redis.page, counter, now));
        let least = ours + self.added;
        let target = match self.lower_from {
            Some(most) if least > theirs && ours <= most => theirs,
            // The fleet is past the limit, so there must be no room for more overdraft.
            _ if self.ends_overdraft && theirs > counter.limit.capacity() => least.max(theirs),
            _ => least.max(theirs.saturating_sub(self.unread)),
        };
        // A snapshot has few of a log's times and none of a bucket's low-water marks.
        let has_more_detail = match counter.limit.algorithm() {
            Algorithm::SlidingLog => ours > 0 || target < theirs,
            Algorithm::TokenBucket => counter.limit.is_refundable && least == theirs,
            _ => false,
        };
        if target <= theirs && (target < least || !has_more_detail) {
            counters.copy(&mut redis.page, page, counter);
            counters.remove_latest(page, counter, theirs - target, now);
        } else if target > ours {
            counters.change(page, charge, Change::Add(target - ours), redis.taken.on(Clock::Redis));
        }
    }
}
