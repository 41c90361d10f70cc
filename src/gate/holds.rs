//! The requests that a worker is holding back, and the bounds on them.

use std::collections::{BTreeSet, HashMap};

use super::VisitId;
use crate::digest::Digest;
use crate::time::Micros;

const MAX_FOR_ONE_CLIENT: u32 = 1_000;
const MAX_IN_ALL: usize = 10_000;

#[derive(Clone, Copy)]
pub struct Hold {
    client: Digest,
    until: Micros,
}

#[derive(Default)]
pub struct Holds {
    by_time: BTreeSet<(Micros, VisitId)>,
    by_client: HashMap<Digest, u32>,
}

impl Holds {
    /// `None` if either bound has been reached.
    pub fn add(&mut self, id: VisitId, client: Digest, until: Micros) -> Option<Hold> {
        if self.by_time.len() >= MAX_IN_ALL {
            return None;
        }
        let held = Some(self.by_client.entry(client).or_default())
            .filter(|held| **held < MAX_FOR_ONE_CLIENT)?;
        *held += 1;
        self.by_time.insert((until, id));
        Some(Hold { client, until })
    }

    pub fn remove(&mut self, id: VisitId, hold: Hold) {
        self.by_time.remove(&(hold.until, id));
        match self.by_client.get_mut(&hold.client) {
            Some(held) if *held > 1 => *held -= 1,
            _ => _ = self.by_client.remove(&hold.client),
        }
    }

    pub fn next_release(&self) -> Option<Micros> {
        self.by_time.first().map(|(until, _)| *until)
    }

    /// It stays held until it is removed.
    pub fn next_due(&self, now: Micros) -> Option<VisitId> {
        self.by_time.first().filter(|(until, _)| *until <= now).map(|(_, id)| *id)
    }
}
