//! Workers racing over shared data, under schedules that shuttle chooses and can replay.

#![cfg(not(target_family = "wasm"))]

mod host;
mod race;

mod counting;
mod housekeeping;
