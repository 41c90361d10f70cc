//! What this worker has admitted by itself, until Redis can be charged for it.
//!
//! Charges to one counter are summed, so the backlog grows with the clients and not with their requests.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::wire::{Operation, Verb};
use crate::algorithm::{Algorithm, MAX_USED, Mark};
use crate::limiter::Line;
use crate::time::{Millis, SECOND};

/// The most charges that a worker keeps.
const MAX_CHARGES: usize = 32_768;

/// Shadow rules give way early, so that they cannot crowd the others out.
const MAX_CHARGES_FOR_SHADOW: usize = MAX_CHARGES / 8;

/// A log's requests are summed within stretches of this share of its window, and take the latest time.
const STRETCHES_IN_A_LOG: u64 = 64;

/// Requests that are charged together: those of one window, stretch of a log, or holder of slots.
struct Charge {
    /// As the proxy's own counter gave it. For a bucket, that of the first request.
    mark: Mark,
    amount: u64,
}

pub struct Debt {
    /// Its amount is that of the first request, and its mark that of the latest.
    line: Line,
    charges: Vec<Charge>,
}

impl Debt {
    fn find(&self, mark: Mark) -> Option<usize> {
        let stretch = self.line.limit.span().div_ceil(STRETCHES_IN_A_LOG);
        self.charges.iter().position(|charge| match self.line.limit.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => true,
            Algorithm::SlidingLog => charge.mark / stretch == mark / stretch,
            _ => charge.mark == mark,
        })
    }

    fn drop_expired(&mut self, now: Millis) {
        let limit = &self.line.limit;
        let full_at = || {
            let refill_time =
                limit.capacity().saturating_mul(limit.span()).div_ceil(limit.limit.max(1));
            self.line.mark.saturating_add(refill_time)
        };
        self.charges.retain(|charge| match limit.algorithm() {
            Algorithm::FixedWindow => now < charge.mark,
            Algorithm::SlidingLog | Algorithm::SlidingCounter => now <= charge.mark + limit.span(),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => now <= full_at(),
            Algorithm::Concurrency => true,
        });
    }

    fn is_one_request(&self) -> bool {
        matches!(self.charges[..], [Charge { amount, .. }] if amount <= self.line.amount)
    }

    /// `used` says what a counter holds in the proxy's own copy.
    pub fn into_operation(self, now: Millis, used: &mut dyn FnMut(&Line) -> u64) -> Operation {
        let mut lines = Vec::with_capacity(self.charges.len());
        for Charge { mark, amount } in self.charges {
            let mut line = Line { mark, amount, ..self.line.clone() };
            line.limit.is_refundable = false;
            if matches!(line.limit.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket) {
                // Tokens that the refill cannot have replaced are certainly owed. The rest are owed as far
                // as the proxy's own bucket still lacks them.
                let refilled =
                    now.saturating_sub(mark).saturating_mul(line.limit.limit) / line.limit.span();
                // The script drops the charge if the bucket has had time to fill up since this.
                line.mark = now;
                let mut rest = Line { amount: amount.min(refilled), ..line.clone() };
                rest.limit.burst = Some(used(&line).min(line.limit.capacity()));
                line.amount -= rest.amount;
                lines.extend([line, rest]);
            } else {
                lines.push(line);
            }
        }
        Operation::new(Verb::Charge, lines, 0)
    }
}

pub struct Backlog {
    /// By the counter's tag. Each has at least one charge.
    debts: HashMap<u64, Debt, FxSeededState>,
    charges: usize,
    /// For shadow rules, and for the others.
    last_cleared: [Millis; 2],
    /// How many charges have found no room, for the metric.
    pub dropped: u64,
}

impl Backlog {
    pub fn new(seed: usize) -> Self {
        let debts = HashMap::with_hasher(FxSeededState::with_seed(seed));
        Self { debts, charges: 0, last_cleared: [0; 2], dropped: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.debts.is_empty()
    }

    pub fn has(&self, line: &Line) -> bool {
        self.debts.get(&line.tag()).is_some_and(|debt| debt.find(line.mark).is_some())
    }

    /// Adds the line's amount at its mark. `now` is on the line's clock.
    pub fn add(&mut self, line: &Line, now: Millis) {
        let most = if line.shadow { MAX_CHARGES_FOR_SHADOW } else { MAX_CHARGES };
        if line.amount == 0 {
            return;
        }
        if self.charges >= most && !self.has(line) {
            self.make_room(now, !line.shadow);
            if self.charges >= most {
                self.dropped += u64::from(!line.shadow);
                return;
            }
        }
        let debt = self.debts.entry(line.tag());
        let debt =
            debt.or_insert_with(|| Debt { line: line.clone(), charges: Vec::with_capacity(1) });
        (debt.line.limit, debt.line.mark) = (line.limit, line.mark.max(debt.line.mark));
        if let Some(index) = debt.find(line.mark) {
            let charge = &mut debt.charges[index];
            charge.amount = (charge.amount + line.amount).min(MAX_USED);
            if line.limit.algorithm() == Algorithm::SlidingLog {
                charge.mark = charge.mark.max(line.mark);
            }
        } else {
            self.charges -= debt.charges.len();
            debt.drop_expired(now);
            debt.charges.push(Charge { mark: line.mark, amount: line.amount });
            self.charges += debt.charges.len();
        }
    }

    /// Drops what has expired. If that is little, the clients that were seen only once go too: a
    /// flood of new keys is made of those, and each of them loses the least.
    fn make_room(&mut self, now: Millis, may_drop_singles: bool) {
        let last_cleared = &mut self.last_cleared[usize::from(may_drop_singles)];
        if last_cleared.abs_diff(now) < SECOND {
            return;
        }
        *last_cleared = now;
        for drops_singles in [false, true] {
            self.debts.retain(|_, debt| {
                self.charges -= debt.charges.len();
                debt.drop_expired(now);
                if drops_singles && debt.is_one_request() {
                    self.dropped += u64::from(!debt.line.shadow);
                    return false;
                }
                self.charges += debt.charges.len();
                !debt.charges.is_empty()
            });
            if !may_drop_singles || self.charges < MAX_CHARGES / 4 * 3 {
                break;
            }
        }
    }

    /// Takes up to the line's amount off what is owed at `mark`, or else at the oldest mark, and
    /// returns how much that was.
    pub fn cancel(&mut self, line: &Line, mark: Option<Mark>) -> u64 {
        let Some(debt) = self.debts.get_mut(&line.tag()) else { return 0 };
        let Some(index) = mark.map_or(Some(0), |mark| debt.find(mark)) else { return 0 };
        let cancelled = line.amount.min(debt.charges[index].amount);
        debt.charges[index].amount -= cancelled;
        if debt.charges[index].amount == 0 {
            debt.charges.remove(index);
            self.charges -= 1;
            if debt.charges.is_empty() {
                self.debts.remove(&line.tag());
            }
        }
        cancelled
    }

    /// For marks that were made on the wall clock, before Redis had told this proxy its time.
    pub fn shift_marks(&mut self, by: i64) {
        for debt in self.debts.values_mut().filter(|debt| !debt.line.is_slot()) {
            let marks = debt.charges.iter_mut().map(|charge| &mut charge.mark);
            marks
                .chain([&mut debt.line.mark])
                .for_each(|mark| *mark = mark.saturating_add_signed(by));
        }
    }

    /// Takes out the debts of up to `most` counters for which `is_ready` holds.
    pub fn take(
        &mut self,
        most: usize,
        now: Millis,
        is_ready: &mut dyn FnMut(&Line) -> bool,
    ) -> Vec<Debt> {
        let mut debts = Vec::new();
        for (_, mut debt) in self.debts.extract_if(|_, debt| is_ready(&debt.line)).take(most) {
            self.charges -= debt.charges.len();
            debt.drop_expired(now);
            if !debt.charges.is_empty() {
                debts.push(debt);
            }
        }
        debts
    }
}
