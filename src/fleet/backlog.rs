//! What this worker has allowed by itself, until Redis can be charged for it.
//!
//! Charges to one counter are added up, so the backlog grows with the clients and not with their
//! requests.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::{Operation, Verb};
use crate::algorithm::{Algorithm, MAX_USED, RefundToken};
use crate::limiter::{Charge, Counter};
use crate::time::{Millis, ProxyTime, RedisTime, SECOND, Timestamp};

/// The most sums that a worker keeps.
const MAX_SUMS: usize = 32_768;

/// Shadow rules stop earlier, so that they cannot crowd the others out.
const MAX_SUMS_FOR_SHADOW: usize = MAX_SUMS / 8;

/// A sliding log's window is cut into this many periods. The requests of one period are added up,
/// and take the latest of their times.
const PERIODS_IN_A_LOG: u64 = 64;

/// Requests that are charged together: those of one window, period of a log, or holder of slots.
struct Sum {
    /// As the local copy gave it. For a bucket, it is that of the first request.
    token: RefundToken,
    amount: u64,
}

/// What Redis is owed on one counter.
pub struct Debt {
    /// It has the amount of the first request, and the token of the latest.
    sample: Charge,
    sums: Vec<Sum>,
}

impl Debt {
    fn find(&self, token: RefundToken) -> Option<usize> {
        let limit = &self.sample.counter.limit;
        let period = limit.span().0.div_ceil(PERIODS_IN_A_LOG);
        self.sums.iter().position(|sum| match limit.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => true,
            Algorithm::SlidingLog => sum.token.0 / period == token.0 / period,
            _ => sum.token == token,
        })
    }

    fn drop_expired(&mut self, now: Timestamp) {
        let limit = &self.sample.counter.limit;
        let full_at = || {
            let refill_time =
                limit.capacity().saturating_mul(limit.span().0).div_ceil(limit.limit.max(1));
            self.sample.record.token.time() + Millis(refill_time)
        };
        self.sums.retain(|sum| match limit.algorithm() {
            Algorithm::FixedWindow => now < sum.token.time(),
            Algorithm::SlidingLog | Algorithm::SlidingCounter => {
                now <= sum.token.time() + limit.span()
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => now <= full_at(),
            Algorithm::Concurrency => true,
        });
    }

    fn is_one_request(&self) -> bool {
        matches!(self.sums[..], [Sum { amount, .. }] if amount <= self.sample.amount)
    }

    /// `used` says what a counter holds in the local copy.
    pub fn into_operation(
        self,
        now: RedisTime,
        used: &mut dyn FnMut(&Counter) -> u64,
    ) -> Operation {
        let mut counter = self.sample.counter;
        counter.limit.is_refundable = false;
        let limit = counter.limit;
        let mut charges = Vec::with_capacity(self.sums.len());
        for Sum { token, amount } in self.sums {
            if matches!(limit.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket) {
                // Tokens that the refill cannot have replaced are certainly owed. The rest are owed
                // only as far as the local copy still lacks them.
                let refilled =
                    now.0.since(token.time()).0.saturating_mul(limit.limit) / limit.span().0;
                let mut rest = Charge::new(counter, amount.min(refilled), now.0.into());
                rest.counter.limit.burst = Some(used(&counter).min(limit.capacity()));
                charges.extend([Charge::new(counter, amount - rest.amount, now.0.into()), rest]);
            } else {
                charges.push(Charge::new(counter, amount, token));
            }
        }
        Operation::background(Verb::LateCharge, charges)
    }
}

pub struct Backlog {
    /// By the counter's tag. Each has at least one sum.
    debts: HashMap<u64, Debt, FxSeededState>,
    sums: usize,
    /// As of the last [`Self::set_clock`].
    now: Timestamp,
    /// The times in it are the proxy's, because Redis has not told the proxy its own yet.
    is_on_proxy_clock: bool,
    /// When room was last made for shadow rules, and for the others.
    last_cleared: [Timestamp; 2],
    dropped: u64,
}

impl Backlog {
    pub fn new(seed: usize) -> Self {
        Self {
            debts: HashMap::with_hasher(FxSeededState::with_seed(seed)),
            sums: 0,
            now: Timestamp::EPOCH,
            is_on_proxy_clock: false,
            last_cleared: [Timestamp::EPOCH; 2],
            dropped: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.debts.is_empty()
    }

    pub fn contains(&self, charge: &Charge) -> bool {
        self.debts
            .get(&charge.counter.tag())
            .is_some_and(|debt| debt.find(charge.record.token).is_some())
    }

    /// How many charges of enforced rules have found no room since this was last called.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Call it before [`Self::add`] and [`Self::take`]. When Redis's clock first becomes known, it
    /// moves the backlog's times to that clock.
    pub fn set_clock(&mut self, proxy: ProxyTime, redis: Option<RedisTime>) {
        self.now = redis.map_or(proxy.0, |redis| redis.0);
        if std::mem::replace(&mut self.is_on_proxy_clock, redis.is_none()) && redis.is_some() {
            let skew = self.now.0 as i64 - proxy.0.0 as i64;
            for debt in self.debts.values_mut().filter(|debt| !debt.sample.counter.has_slots()) {
                let tokens = debt.sums.iter_mut().map(|sum| &mut sum.token);
                for token in tokens.chain([&mut debt.sample.record.token]) {
                    *token = token.time().shifted(skew).into();
                }
            }
        }
    }

    pub fn add(&mut self, charge: &Charge) {
        let (counter, token) = (&charge.counter, charge.record.token);
        let most = if counter.shadow { MAX_SUMS_FOR_SHADOW } else { MAX_SUMS };
        if charge.amount == 0 {
            return;
        }
        if self.sums >= most && !self.contains(charge) {
            self.make_room(!counter.shadow);
            if self.sums >= most {
                self.dropped += u64::from(!counter.shadow);
                return;
            }
        }
        let debt = self.debts.entry(counter.tag());
        let debt =
            debt.or_insert_with(|| Debt { sample: charge.clone(), sums: Vec::with_capacity(1) });
        debt.sample.counter.limit = counter.limit;
        debt.sample.record.token = token.max(debt.sample.record.token);
        if let Some(index) = debt.find(token) {
            let sum = &mut debt.sums[index];
            sum.amount = (sum.amount + charge.amount).min(MAX_USED);
            if counter.limit.algorithm() == Algorithm::SlidingLog {
                sum.token = sum.token.max(token);
            }
        } else {
            self.sums -= debt.sums.len();
            debt.drop_expired(self.now);
            debt.sums.push(Sum { token, amount: charge.amount });
            self.sums += debt.sums.len();
        }
    }

    /// Drops what has expired. If that is little, it also drops the clients that sent only one
    /// request. A flood of new keys consists of those, and each of them matters least.
    fn make_room(&mut self, may_drop_singles: bool) {
        let last_cleared = &mut self.last_cleared[usize::from(may_drop_singles)];
        if last_cleared.distance(self.now) < SECOND {
            return;
        }
        *last_cleared = self.now;
        for drops_singles in [false, true] {
            self.debts.retain(|_, debt| {
                self.sums -= debt.sums.len();
                debt.drop_expired(self.now);
                if drops_singles && debt.is_one_request() {
                    self.dropped += u64::from(!debt.sample.counter.shadow);
                    return false;
                }
                self.sums += debt.sums.len();
                !debt.sums.is_empty()
            });
            if !may_drop_singles || self.sums < MAX_SUMS / 4 * 3 {
                break;
            }
        }
    }

    /// Takes up to the charge's amount off what is owed, and returns how much that was. With no
    /// `token`, it is taken off the oldest sum.
    pub fn cancel(&mut self, charge: &Charge, token: Option<RefundToken>) -> u64 {
        let tag = charge.counter.tag();
        let Some(debt) = self.debts.get_mut(&tag) else { return 0 };
        let Some(index) = token.map_or(Some(0), |token| debt.find(token)) else { return 0 };
        let cancelled = charge.amount.min(debt.sums[index].amount);
        debt.sums[index].amount -= cancelled;
        if debt.sums[index].amount == 0 {
            debt.sums.remove(index);
            self.sums -= 1;
            if debt.sums.is_empty() {
                self.debts.remove(&tag);
            }
        }
        cancelled
    }

    /// Takes out the debts of up to `most` counters for which `is_ready` holds.
    pub fn take(&mut self, most: usize, is_ready: &mut dyn FnMut(&Charge) -> bool) -> Vec<Debt> {
        let mut debts = Vec::new();
        for (_, mut debt) in self.debts.extract_if(|_, debt| is_ready(&debt.sample)).take(most) {
            self.sums -= debt.sums.len();
            debt.drop_expired(self.now);
            if !debt.sums.is_empty() {
                debts.push(debt);
            }
        }
        debts
    }
}
