//! The virtual clock, what is due on it, and the one source of chance.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;

use crate::sim::Micros;

use super::{MS, START};

/// Something that happens to a worker, or to one of its calls. Numbers name exchanges and tokens.
pub enum Event {
    Tick(u64),
    QueueReady,
    UpstreamResponse(usize),
    ClientLeaves(usize),
    CallArrives(u64, Vec<u8>),
    CallResponse(u64, Option<Vec<u8>>),
}

pub struct Agenda {
    pub timer_lateness: Cell<Micros>,
    pub wake_lateness: Cell<Micros>,
    now: Cell<Micros>,
    events: RefCell<BTreeMap<(Micros, u64), (usize, Event)>>,
    serial: Cell<u64>,
    rng: RefCell<fastrand::Rng>,
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        Self {
            timer_lateness: Cell::new(4 * MS),
            wake_lateness: Cell::new(100),
            now: Cell::new(START),
            events: RefCell::default(),
            serial: Cell::new(0),
            rng: RefCell::new(fastrand::Rng::with_seed(seed)),
        }
    }

    /// Since the Unix epoch.
    pub fn now(&self) -> Micros {
        self.now.get()
    }

    pub fn rng(&self) -> RefMut<'_, fastrand::Rng> {
        self.rng.borrow_mut()
    }

    pub fn new_token(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn after(&self, delay: Micros, worker: usize, event: Event) {
        self.events.borrow_mut().insert((self.now() + delay, self.new_token()), (worker, event));
    }

    /// Moves the clock to the next event, if one is due by `end`.
    pub fn next_by(&self, end: Micros) -> Option<(usize, Event)> {
        let mut events = self.events.borrow_mut();
        let first = events.first_entry().filter(|first| first.key().0 <= end)?;
        self.move_to(first.key().0);
        Some(first.remove())
    }

    pub fn move_to(&self, time: Micros) {
        self.now.set(self.now().max(time));
    }
}
