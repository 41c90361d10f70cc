//! The clock that times a worker's waits for Redis.
//!
//! A call needs a few turns of the worker's event loop, and in a flood one turn can take longer than
//! the whole timeout. That delay is not Redis's fault, and giving up on Redis would not shorten it.
//! So this clock runs only during the first few milliseconds of each turn.

use crate::time::{LoopTime, Micros, SteadyTime};

const FEWEST_TURNS_TO_TIME_OUT: u64 = 6;

/// Envoy's timers can be this late even on an idle worker.
const SHORTEST_SLOW_TURN: Micros = Micros::from_millis(10);

pub struct LoopClock {
    longest_turn: Micros,
    /// When the current turn began, on this clock and on the steady clock.
    turn_began: (LoopTime, SteadyTime),
}

impl LoopClock {
    pub fn new(timeout: Micros) -> Self {
        let longest_turn = (timeout / FEWEST_TURNS_TO_TIME_OUT).max(SHORTEST_SLOW_TURN);
        Self { longest_turn, turn_began: Default::default() }
    }

    pub fn at(&self, steady: SteadyTime) -> LoopTime {
        self.turn_began.0 + steady.since(self.turn_began.1).min(self.longest_turn)
    }

    /// Only a timer proves that the event loop has turned and has read its sockets. Wakes from a
    /// queue can follow each other within one turn.
    pub fn begin_turn(&mut self, steady: SteadyTime) {
        self.turn_began = (self.at(steady), steady);
    }
}
