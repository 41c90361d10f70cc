//! The algorithms, as pure functions of a stored state and the time.
//!
//! Each algorithm implements `CounterState`, which says how much is in use and when that will
//! fall. [`Meter`] turns those two facts into verdicts and quotas, in the same way for all of them.

mod bucket;
mod fixed_window;
mod limit;
mod meter;
mod sliding_counter;
mod sliding_log;
mod slots;
mod state;

pub use fixed_window::window_end;
pub use limit::{Algorithm, Align, Limit, MAX_AMOUNT, MAX_WINDOW, Window};
pub use meter::{Attempt, AttemptResult, Meter, Mode, Quota, Verdict};
pub use sliding_log::merge_span;
pub use slots::SLOT_LIFE;

use smallvec::SmallVec;

use crate::time::Timestamp;
use state::CounterState;

/// Where a count stops growing, however deep in debt it is.
pub const MAX_USED: u64 = 4 * MAX_AMOUNT;

/// A counter as it was saved.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    /// From this instant on, the counter counts as absent.
    pub expires: Timestamp,
    pub state: &'a [u8],
}

/// Identifies the worker that holds a concurrency slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Holder(pub u64);

/// Says where in a counter an amount was added, so that a refund frees that amount and no other
/// request's. Only the algorithm that made a token knows what it holds: the end of a window, the
/// time of the charge, or the holder of a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RefundToken(pub u64);

impl RefundToken {
    pub fn time(self) -> Timestamp {
        Timestamp(self.0)
    }

    pub fn holder(self) -> Holder {
        Holder(self.0)
    }
}

impl From<Timestamp> for RefundToken {
    fn from(time: Timestamp) -> Self {
        Self(time.0)
    }
}

impl From<Holder> for RefundToken {
    fn from(holder: Holder) -> Self {
        Self(holder.0)
    }
}

/// A counter as Redis reports it: up to three pairs of a time and an amount. Each algorithm's
/// `restore` says what its pairs mean.
pub type Snapshot = SmallVec<(Timestamp, u64), 3>;

fn sum(used: u64, amount: u64) -> u64 {
    used.saturating_add(amount).min(MAX_USED)
}

/// Wasm has no 128-bit division, and the numbers seldom need it.
fn divide(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor)).unwrap_or(u64::MAX),
    }
}

fn divide_up(dividend: u128, divisor: u64) -> u64 {
    divide(dividend + u128::from(divisor - 1), divisor)
}

fn product(a: u64, b: u64) -> u128 {
    if a.leading_zeros() + b.leading_zeros() >= 64 {
        u128::from(a * b)
    } else {
        u128::from(a) * u128::from(b)
    }
}
