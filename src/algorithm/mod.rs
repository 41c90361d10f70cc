//! The algorithms, as pure functions of a stored state and the time.

mod limit;

pub use limit::{Algorithm, Align, Limit, MAX_AMOUNT, MAX_WINDOW, Window};
