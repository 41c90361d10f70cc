//! The requests that a worker is delaying, and the bounds on their number.

use std::collections::{BTreeSet, HashMap};

use super::RequestId;
use crate::digest::Digest;
use crate::time::SteadyTime;

const MAX_FOR_ONE_CLIENT: u32 = 1_000;
const MAX_IN_ALL: usize = 10_000;

#[derive(Clone, Copy)]
pub struct Delay {
    client: Digest,
    until: SteadyTime,
}

#[derive(Default)]
pub struct Delays {
    by_time: BTreeSet<(SteadyTime, RequestId)>,
    by_client: HashMap<Digest, u32>,
}

impl Delays {
    /// Returns `None` if either bound has been reached.
    pub fn add(&mut self, id: RequestId, client: Digest, until: SteadyTime) -> Option<Delay> {
        if self.by_time.len() >= MAX_IN_ALL {
            return None;
        }
        let delayed = self.by_client.entry(client).or_default();
        if *delayed >= MAX_FOR_ONE_CLIENT {
            return None;
        }
        *delayed += 1;
        self.by_time.insert((until, id));
        Some(Delay { client, until })
    }

    pub fn remove(&mut self, id: RequestId, delay: Delay) {
        self.by_time.remove(&(delay.until, id));
        match self.by_client.get_mut(&delay.client) {
            Some(delayed) if *delayed > 1 => *delayed -= 1,
            _ => _ = self.by_client.remove(&delay.client),
        }
    }

    pub fn next_end(&self) -> Option<SteadyTime> {
        self.by_time.first().map(|(until, _)| *until)
    }

    /// A request whose delay is over. It is returned again until it is removed.
    pub fn next_due(&self, now: SteadyTime) -> Option<RequestId> {
        self.by_time.first().filter(|(until, _)| *until <= now).map(|(_, id)| *id)
    }
}
