//! One client's counter, saved and loaded around every change as the table does.

use tidegate::algorithm::{Holder, Limit, Meter, RefundToken, Stored};
use tidegate::digest::Digest;
use tidegate::time::Timestamp;

use crate::proxy::Millis;

#[derive(Default)]
pub struct Counter {
    expires: Option<Timestamp>,
    pub state: Vec<u8>,
}

impl Counter {
    pub fn meter<'a>(&'a self, limit: &'a Limit, now: Millis) -> Meter<'a> {
        let stored = self.expires.map(|expires| Stored { expires, state: &self.state });
        Meter::load(limit, stored, Digest::default(), Timestamp(now))
    }

    fn change<T>(&mut self, limit: &Limit, now: Millis, act: impl FnOnce(&mut Meter) -> T) -> T {
        let (mut meter, mut state) = (self.meter(limit, now), Vec::new());
        let result = act(&mut meter);
        let expires = meter.save(&mut state);
        drop(meter);
        *self = Self { expires, state };
        result
    }

    pub fn add(&mut self, limit: &Limit, amount: u64, now: Millis) -> RefundToken {
        self.change(limit, now, |meter| meter.add(amount, Holder::default()))
    }

    pub fn refund(&mut self, limit: &Limit, amount: u64, token: RefundToken, now: Millis) {
        self.change(limit, now, |meter| meter.refund(amount, token));
    }

    /// Adds the amount if there is room for it.
    pub fn admit(&mut self, limit: &Limit, amount: u64, now: Millis) -> bool {
        let fits = !self.meter(limit, now).verdict(amount).rejects();
        if fits {
            self.add(limit, amount, now);
        }
        fits
    }
}
