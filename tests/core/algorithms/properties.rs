//! Random histories of one counter. Every verdict and quota must equal the model's.

use fastrand::Rng;
use tidegate::algorithm::{Algorithm, Align, Limit, MAX_AMOUNT, MAX_USED, MAX_WINDOW};
use tidegate::algorithm::{RefundToken, Window};
use tidegate::time;

use super::counter::Counter;
use super::model::Model;
use crate::proxy::{DAY, MINUTE, Millis, SECOND, START};
use crate::seeds::{for_seeds, index, pick};
use crate::test;

struct Receipt {
    id: usize,
    token: RefundToken,
    amount: u64,
}

struct History<'a> {
    rng: &'a mut Rng,
    counter: Counter,
    model: Model,
    receipts: Vec<Receipt>,
    now: Millis,
}

impl History<'_> {
    fn any_amount(&mut self) -> u64 {
        let capacity = self.model.capacity();
        let (small, any) = (self.rng.u64(1..=capacity.div_ceil(5)), self.rng.u64(1..=capacity));
        pick(self.rng, &[1, 1, small, small, small, any, capacity, capacity + 1]).min(MAX_AMOUNT)
    }

    /// Counts saturate, which the model leaves out.
    fn add(&mut self, amount: u64) {
        if self.model.used(self.now) + amount <= MAX_USED / 2 {
            let token = self.counter.add(&self.model.limit, amount, self.now);
            self.receipts.push(Receipt { id: self.model.add(amount, self.now), token, amount });
        }
    }

    fn request(&mut self) {
        let cost = self.any_amount();
        let verdict = self.counter.meter(&self.model.limit, self.now).verdict(cost);
        assert_eq!(verdict, self.model.verdict(cost, self.now), "{:?}", self.model.limit);
        if !verdict.rejects() {
            self.add(cost);
        }
    }

    fn refund(&mut self) {
        let recent = index(self.rng, self.receipts.len().min(6));
        let Receipt { id, token, amount } = self.receipts.remove(self.receipts.len() - 1 - recent);
        let amount = if self.rng.bool() { amount } else { self.rng.u64(1..=amount) };
        self.counter.refund(&self.model.limit, amount, token, self.now);
        self.model.refund(id, amount, self.now);
    }

    /// Mostly to the edges, where the faults are.
    fn step_forward(&mut self) {
        let span = self.model.limit.span().0;
        let to_reset = self.model.quota(self.now).reset.0 - self.now;
        let (short, long) = (self.rng.u64(..=span / 8), self.rng.u64(..=2 * span));
        let edge = pick(self.rng, &[span, span - self.now % span, to_reset.clamp(1, 2 * span)]);
        let step = pick(self.rng, &[1, short, short, short, long, edge - 1, edge, edge + 1]);
        // Long windows would otherwise run into the end of time.
        self.now += step * u64::from(self.now < START + 50 * 365 * DAY);
    }

    fn step_back(&mut self) {
        // Once its time comes round again, nothing can tell a lapsed charge from a new one.
        self.receipts.retain(|receipt| self.model.remembers(receipt.id, self.now));
        let reach = pick(self.rng, &[2, self.model.limit.span().0, 2 * self.model.limit.span().0]);
        self.now = (self.now - self.rng.u64(..=reach)).max(START / 2);
    }

    fn change_limit(&mut self) {
        let old = self.model.limit;
        self.model.limit.limit = any_limit(self.rng, old.algorithm());
        if self.model.is_bucket() {
            // A bucket learns its new rate when it is written, so write it on both sides.
            let new = std::mem::replace(&mut self.model.limit, old);
            self.counter.add(&old, 0, self.now);
            self.model.advance(self.now);
            self.counter.add(&new, 0, self.now);
            self.model.limit = new;
            self.receipts.clear();
        }
    }
}

fn any_limit(rng: &mut Rng, algorithm: Algorithm) -> u64 {
    let huge = if algorithm == Algorithm::SlidingLog { 1_000 } else { MAX_AMOUNT };
    let most = pick(rng, &[3, 10, 10, 100, huge.min(1 << 33), huge]);
    rng.u64(most / 3..=most)
}

fn agrees_with_the_model(algorithm: Algorithm, align: Align) {
    for_seeds(120, |rng| {
        let span = pick(rng, &[1, 7, 500, SECOND, MINUTE, DAY, (1 << 32) + 1, MAX_WINDOW.0]);
        let mut limit = Limit::new(
            algorithm,
            any_limit(rng, algorithm),
            Window::Span(time::Millis(span)),
            align,
        );
        if algorithm == Algorithm::TokenBucket && rng.bool() {
            limit.burst = Some(rng.u64(1..=2 * limit.limit).min(MAX_AMOUNT));
        }
        if algorithm == Algorithm::LeakyBucket || algorithm == Algorithm::TokenBucket && rng.bool()
        {
            limit.max_delay = time::Millis(rng.u64(1..=span));
        }
        limit.is_refundable = true;
        let (now, model) = (START + rng.u64(..span), Model::new(limit));
        let mut it = History { rng, counter: Counter::default(), model, receipts: Vec::new(), now };
        for step in 0..150 {
            match it.rng.u8(..40) {
                0 => it.change_limit(),
                1..3 => it.step_back(),
                3..5 => {
                    let debt = it.any_amount();
                    it.add(debt);
                }
                5..11 if !it.receipts.is_empty() => it.refund(),
                11..20 => it.step_forward(),
                _ => it.request(),
            }
            let quota = it.counter.meter(&it.model.limit, it.now).quota();
            assert_eq!(quota, it.model.quota(it.now), "step {step} of {:?}", it.model.limit);
        }
    });
}

#[test]
fn fixed_window_on_the_clock() {
    agrees_with_the_model(Algorithm::FixedWindow, Align::Clock);
}

#[test]
fn fixed_window_from_the_first_request() {
    agrees_with_the_model(Algorithm::FixedWindow, Align::FirstRequest);
}

#[test]
fn sliding_log() {
    agrees_with_the_model(Algorithm::SlidingLog, Align::Clock);
}

#[test]
fn sliding_counter() {
    agrees_with_the_model(Algorithm::SlidingCounter, Align::Clock);
}

#[test]
fn token_bucket() {
    agrees_with_the_model(Algorithm::TokenBucket, Align::Clock);
}

#[test]
fn leaky_bucket() {
    agrees_with_the_model(Algorithm::LeakyBucket, Align::Clock);
}
