//! The algorithms, as pure functions of a stored state and the time.
//!
//! An algorithm only says how much is in use and when that falls. [`Meter`] turns those two facts
//! into verdicts and quotas, the same way for all of them.

mod bucket;
mod fixed_window;
mod limit;
mod meter;
mod sliding_counter;
mod sliding_log;
mod slots;
mod tally;

pub use fixed_window::window_end;
pub use limit::{Algorithm, Align, Limit, MAX_AMOUNT, MAX_WINDOW, Window};
pub use meter::{Attempt, Meter, Mode, Outcome, Quota, Verdict};
pub use sliding_log::merge_span;
pub use slots::SLOT_LIFE;

use crate::aside::aside;
use crate::time::Millis;
use tally::Tally;

/// Where a count stops growing, however deep in debt it is.
pub const MAX_USED: u64 = 4 * MAX_AMOUNT;

/// A counter as it was saved.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    /// From this instant on, the counter is as good as absent.
    pub expires: Millis,
    pub state: &'a [u8],
}

/// Says where an amount was added, so that giving it back never frees another request's share.
pub type Mark = u64;

#[inline(always)]
fn sum(used: u64, amount: u64) -> u64 {
    used.saturating_add(amount).min(MAX_USED)
}

/// Wasm has no 128-bit division, and the numbers seldom need it.
#[inline(always)]
fn divide(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend / divisor,
        Err(_) => aside(|| u64::try_from(dividend / u128::from(divisor)).unwrap_or(u64::MAX)),
    }
}

#[inline(always)]
fn divide_up(dividend: u128, divisor: u64) -> u64 {
    divide(dividend + u128::from(divisor - 1), divisor)
}

#[inline(always)]
fn product(a: u64, b: u64) -> u128 {
    if a.leading_zeros() + b.leading_zeros() >= 64 {
        u128::from(a * b)
    } else {
        aside(|| u128::from(a) * u128::from(b))
    }
}
