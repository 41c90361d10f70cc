//! Permits that Redis has counted ahead of need, so that a busy client seldom waits for it.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::wire::{LeaseRequest, Operation, Verb};
use crate::algorithm::Algorithm;
use crate::digest::Digest;
use crate::limiter::{Line, Role};
use crate::time::{Clock, MICROS_PER_MILLI, Micros, Millis, Now};

const MAX_CLIENTS: usize = 16_384;
const LEASE_LIFE: Micros = 1_000_000;
const RENEW_AFTER: Micros = LEASE_LIFE / 4 * 3;
const RETURN_PERIOD: Micros = 100_000;

/// A lease of fewer requests than this would cost Redis more work than it saves.
const FEWEST_REQUESTS: u64 = 4;

struct Lease {
    id: u32,
    /// With quotas as Redis last told them, less what has been spent since.
    lines: Vec<Line>,
    permits: u64,
    granted: u64,
    asked: Micros,
    ends: Micros,
}

struct Client {
    /// What it has asked for since `since`.
    demand: u64,
    since: Micros,
    is_asking: bool,
    lease: Option<Box<Lease>>,
}

pub struct Leases {
    clients: HashMap<Digest, Client, FxSeededState>,
    rng: fastrand::Rng,
    next_return: Micros,
}

/// Whether one client's lines could be paid from a lease.
fn can_lease(lines: &[Line]) -> bool {
    lines.iter().all(|line| {
        let algorithms =
            [Algorithm::FixedWindow, Algorithm::SlidingCounter, Algorithm::TokenBucket];
        let spare = line.limit.limit.min(line.limit.capacity()) / 100;
        line.role == Role::Limit
            && algorithms.contains(&line.limit.algorithm())
            && spare / FEWEST_REQUESTS >= line.amount
    })
}

impl Client {
    /// Asks for twice the permits that the client seems to need in a lease's life.
    fn request(&mut self, client: Digest, rng: &mut fastrand::Rng, now: Micros) -> LeaseRequest {
        let observed = now.saturating_sub(self.since).max(LEASE_LIFE / 20);
        let wanted = (self.demand.saturating_mul(2 * LEASE_LIFE) / observed)
            .min(crate::algorithm::MAX_AMOUNT);
        (self.demand, self.since, self.is_asking) = (0, now, true);
        LeaseRequest { client, id: rng.u32(..), wanted }
    }
}

impl Lease {
    fn into_return(self, now: Micros) -> Operation {
        let mut operation = Operation::new(Verb::Return, self.lines, now);
        operation.lines.iter_mut().for_each(|line| line.amount = self.permits);
        operation.leases.push(LeaseRequest {
            client: operation.lines[0].client,
            id: self.id,
            wanted: 0,
        });
        operation
    }
}

impl Leases {
    pub fn new(mut rng: fastrand::Rng) -> Self {
        Self {
            clients: HashMap::with_hasher(FxSeededState::with_seed(rng.u32(..) as usize)),
            rng,
            next_return: 0,
        }
    }

    /// If a lease covers one client's lines, fills in their quotas as if it had paid for them.
    #[inline]
    pub fn covers(&self, lines: &mut [Line], steady: Micros, now: Now) -> bool {
        let Some(lease) =
            self.clients.get(&lines[0].client).and_then(|client| client.lease.as_ref())
        else {
            return false;
        };
        let same_limits =
            lease.lines.iter().map(|line| &line.limit).eq(lines.iter().map(|line| &line.limit));
        let covered = steady < lease.ends && lease.permits >= lines[0].amount && same_limits;
        for (line, leased) in lines.iter_mut().zip(&lease.lines).filter(|_| covered) {
            line.quota.remaining = leased.quota.remaining.saturating_sub(line.amount);
            line.quota.reset = leased.quota.reset.max(now.on(Clock::Redis));
        }
        covered
    }

    /// Pays for lines that are covered. When the next lease is due, returns a request for it, and
    /// whether this one is nearly spent.
    #[inline]
    pub fn spend(&mut self, lines: &[Line], now: Micros) -> Option<(Operation, bool)> {
        let client = self.clients.get_mut(&lines[0].client)?;
        let lease = client.lease.as_mut()?;
        lease.permits -= lines[0].amount;
        lease.lines.iter_mut().zip(lines).for_each(|(leased, line)| leased.quota = line.quota);
        client.demand = client.demand.saturating_add(lines[0].amount);

        let is_nearly_spent = lease.permits <= lease.granted / 4;
        let is_due = is_nearly_spent || now >= lease.asked + RENEW_AFTER;
        if client.is_asking || !is_due || client.demand / FEWEST_REQUESTS < lines[0].amount {
            return None;
        }
        let mut renewal = Operation::new(Verb::Take, lines.to_vec(), now);
        renewal.lines.iter_mut().for_each(|line| line.amount = 0);
        renewal.leases.push(client.request(lines[0].client, &mut self.rng, now));
        Some((renewal, is_nearly_spent))
    }

    /// Notes a request that is going to Redis, and asks for a lease if its client is busy.
    pub fn note_demand(&mut self, lines: &[Line], now: Micros) -> Option<LeaseRequest> {
        let (id, amount) = (lines[0].client, lines[0].amount);
        if !can_lease(lines) || self.clients.len() >= MAX_CLIENTS && !self.clients.contains_key(&id)
        {
            return None;
        }
        let client = self.clients.entry(id).or_insert(Client {
            demand: 0,
            since: now,
            is_asking: false,
            lease: None,
        });
        client.demand = client.demand.saturating_add(amount);
        (!client.is_asking && client.demand > amount)
            .then(|| client.request(id, &mut self.rng, now))
    }

    /// Takes Redis's answer to a request made at `asked`. Returns the end of any lease that it replaces.
    pub fn grant(
        &mut self,
        request: &LeaseRequest,
        lines: &[Line],
        granted: u64,
        asked: Micros,
        redis_now: Millis,
    ) -> Option<Operation> {
        let client = self.clients.get_mut(&request.client)?;
        client.is_asking = false;
        if granted == 0 {
            return None;
        }
        // Timed from the asking, which was before Redis read its clock, a lease cannot outlast its window.
        let windows = lines.iter().filter(|line| line.limit.algorithm() != Algorithm::TokenBucket);
        let life = windows
            .map(|line| line.mark.saturating_sub(redis_now + 1) * MICROS_PER_MILLI)
            .fold(LEASE_LIFE, Micros::min);
        let permits = granted.min(request.wanted);
        let lease = Lease {
            id: request.id,
            lines: lines.to_vec(),
            permits,
            granted,
            asked,
            ends: asked + life,
        };
        client.lease.replace(Box::new(lease)).map(|old| old.into_return(asked))
    }

    /// Stops a client's lease from being spent. Its permits go back with the next returns.
    pub fn end(&mut self, client: Digest) {
        if let Some(lease) = self.clients.get_mut(&client).and_then(|client| client.lease.as_mut())
        {
            lease.ends = 0;
        }
    }

    pub fn next_return(&self) -> Option<Micros> {
        (!self.clients.is_empty()).then_some(self.next_return)
    }

    /// Returns the leases that have ended by `now`, and forgets clients that have gone quiet.
    pub fn return_ended(&mut self, now: Micros, returns: &mut Vec<Operation>) {
        if now < self.next_return {
            return;
        }
        self.next_return = now.saturating_add(RETURN_PERIOD);
        self.clients.retain(|_, client| {
            let ended = client.lease.take_if(|lease| lease.ends <= now || lease.permits == 0);
            returns.extend(ended.map(|lease| lease.into_return(now)));
            client.lease.is_some()
                || client.is_asking
                || now.saturating_sub(client.since) < LEASE_LIFE
        });
    }
}
