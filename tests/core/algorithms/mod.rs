//! The algorithms against plain models of their definitions.

mod counter;
mod model;

mod drift;
mod large_log;
mod policies;
mod properties;
