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

pub use fixed_window::window_end;
pub use limit::{Algorithm, Align, Limit, MAX_AMOUNT, MAX_WINDOW, Window};
pub use meter::{Meter, Quota, Verdict};
pub use sliding_log::merge_span;
pub use slots::SLOT_LIFE;

use crate::time::Millis;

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

/// One counter at one instant.
trait Tally {
    fn used(&self) -> u64;

    /// The first instant at which no more than `target` is in use, given that more is now.
    fn falls_to(&self, target: u64) -> Millis;

    /// Adds without asking whether there is room. Only slots care who the `holder` is.
    fn add(&mut self, amount: u64, holder: u64) -> Mark;

    fn give_back(&mut self, amount: u64, mark: Mark);

    /// Writes the state and returns its expiry, or `None` if there is nothing to remember.
    fn save(&self, state: &mut Vec<u8>) -> Option<Millis>;
}

fn sum(used: u64, amount: u64) -> u64 {
    used.saturating_add(amount).min(MAX_USED)
}

/// Wasm has no 128-bit division, and the numbers seldom need it.
#[inline]
fn divide(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor)).unwrap_or(u64::MAX),
    }
}

#[inline]
fn divide_up(dividend: u128, divisor: u64) -> u64 {
    divide(dividend + u128::from(divisor - 1), divisor)
}

#[inline]
fn product(a: u64, b: u64) -> u128 {
    if (a | b) >> 32 == 0 { u128::from(a * b) } else { u128::from(a) * u128::from(b) }
}
