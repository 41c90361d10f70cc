//! Requests in flight, counted for each worker that holds some, so that the slots of a worker that has died expire.
//!
//! State: for each holder its id, its count, and how long before the expiry its own slots expire.

use smallvec::SmallVec;

use super::state::pair;
use super::{CounterState, Holder, Limit, MAX_USED, RefundToken, Stored, sum};
use crate::digest::Digest;
use crate::time::{Millis, SECOND, Timestamp};
use crate::varint;

/// How long slots last unless their holder renews them.
pub const SLOT_LIFE: Millis = Millis(25 * SECOND.0);

struct Holding {
    holder: Holder,
    count: u64,
    expiry: Timestamp,
}

pub struct Slots {
    holdings: SmallVec<Holding, 2>,
    now: Timestamp,
}

impl Slots {
    pub fn renew(&mut self, held: u64, holder: Holder) {
        let counted = self.holding(holder).map_or(0, |holding| holding.count);
        self.add(held.saturating_sub(counted), holder);
    }

    fn holding(&mut self, holder: Holder) -> Option<&mut Holding> {
        self.holdings.iter_mut().find(|holding| holding.holder == holder)
    }
}

impl CounterState<'_> for Slots {
    fn load(_limit: &Limit, stored: Option<Stored>, _client: Digest, now: Timestamp) -> Self {
        let mut holdings = SmallVec::new();
        if let Some(Stored { expires, mut state }) = stored {
            while !state.is_empty() {
                let holder = Holder(varint::take(&mut state, u64::MAX));
                let count = varint::take(&mut state, MAX_USED);
                let expiry = expires - Millis(varint::take(&mut state, expires.0));
                if expiry > now {
                    holdings.push(Holding { holder, count, expiry });
                }
            }
        }
        Self { holdings, now }
    }

    /// The pair is the time and the slots of all holders.
    fn restore(_limit: &Limit, snapshot: &[(Timestamp, u64)]) -> Self {
        let (now, count) = pair(snapshot, 0);
        let mut slots = Self { holdings: SmallVec::new(), now };
        slots.add(count, Holder::default());
        slots
    }

    fn used(&self) -> u64 {
        self.holdings.iter().fold(0, |used, holding| sum(used, holding.count))
    }

    /// Nobody knows when a request will end; a second is the least that `Retry-After` can say.
    fn falls_to(&self, _target: u64) -> Timestamp {
        self.now + SECOND
    }

    /// Adding renews all of the holder's slots.
    fn add(&mut self, amount: u64, holder: Holder) -> RefundToken {
        let expiry = self.now + SLOT_LIFE;
        match self.holding(holder) {
            Some(holding) => {
                *holding = Holding { holder, count: sum(holding.count, amount), expiry }
            }
            None => self.holdings.push(Holding { holder, count: amount, expiry }),
        }
        holder.into()
    }

    fn refund(&mut self, amount: u64, token: RefundToken) {
        if let Some(holding) = self.holding(token.holder()) {
            holding.count = holding.count.saturating_sub(amount);
        }
    }

    fn save(&self, state: &mut Vec<u8>) -> Option<Timestamp> {
        let held = || self.holdings.iter().filter(|holding| holding.count > 0);
        let expires = held().map(|holding| holding.expiry).max()?;
        for holding in held() {
            varint::push(state, holding.holder.0);
            varint::push(state, holding.count);
            varint::push(state, expires.since(holding.expiry).0);
        }
        Some(expires)
    }
}
