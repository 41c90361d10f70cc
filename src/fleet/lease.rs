//! Leases: permits that Redis has counted in advance, so that a busy client seldom waits for it.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::operation::LeaseRequest;
use super::{Operation, Verb};
use crate::algorithm::{Algorithm, MAX_AMOUNT};
use crate::digest::Digest;
use crate::limiter::{Charge, Role};
use crate::time::{Clock, Micros, Millis, Now, RedisTime, SteadyTime};

const MAX_CLIENTS: usize = 16_384;
const LEASE_LIFE: Micros = Micros::from_millis(1_000);
const RENEW_AFTER: Micros = Micros::from_millis(750);
const SWEEP_PERIOD: Micros = Micros::from_millis(100);

/// A lease for fewer requests than this would cost Redis more work than it saves.
const FEWEST_REQUESTS: u64 = 4;

struct Lease {
    id: u32,
    /// Their quotas are what Redis last said, less what has been spent since.
    charges: Vec<Charge>,
    permits: u64,
    granted: u64,
    asked: SteadyTime,
    ends: SteadyTime,
}

struct Client {
    /// What it has asked for since `since`.
    demand: u64,
    since: SteadyTime,
    is_asking: bool,
    lease: Option<Box<Lease>>,
}

/// The methods take the charges of one client.
pub struct Leases {
    clients: HashMap<Digest, Client, FxSeededState>,
    rng: fastrand::Rng,
    next_sweep: SteadyTime,
}

/// The fleet may hold 1% of a limit in leases, so a small limit has none.
fn can_lease(charges: &[Charge]) -> bool {
    use Algorithm::{FixedWindow, SlidingCounter, TokenBucket};
    charges.iter().all(|Charge { counter, amount, .. }| {
        let spare = counter.limit.limit.min(counter.limit.capacity()) / 100;
        counter.role == Role::Limit
            && matches!(counter.limit.algorithm(), FixedWindow | SlidingCounter | TokenBucket)
            && spare / FEWEST_REQUESTS >= *amount
    })
}

impl Client {
    /// Asks for twice the permits that the client seems to need in a lease's life.
    fn request(
        &mut self,
        client: Digest,
        rng: &mut fastrand::Rng,
        now: SteadyTime,
    ) -> LeaseRequest {
        let observed = now.since(self.since).max(LEASE_LIFE / 20);
        let wanted = (self.demand.saturating_mul(2 * LEASE_LIFE.0) / observed.0).min(MAX_AMOUNT);
        (self.demand, self.since, self.is_asking) = (0, now, true);
        LeaseRequest { client, id: rng.u32(..), wanted }
    }
}

impl Lease {
    /// The operation that refunds the permits that were not spent.
    fn end(mut self) -> Operation {
        self.charges.iter_mut().for_each(|charge| charge.amount = self.permits);
        let request =
            LeaseRequest { client: self.charges[0].counter.client, id: self.id, wanted: 0 };
        let mut operation = Operation::background(Verb::EndLease, self.charges);
        operation.leases.push(request);
        operation
    }
}

impl Leases {
    pub fn new(mut rng: fastrand::Rng) -> Self {
        let clients = HashMap::with_hasher(FxSeededState::with_seed(rng.u32(..) as usize));
        Self { clients, rng, next_sweep: SteadyTime::default() }
    }

    /// If a lease covers the charges, fills in their quotas as if it had paid for them.
    pub fn covers(&self, charges: &mut [Charge], steady: SteadyTime, now: Now) -> bool {
        let client = self.clients.get(&charges[0].counter.client);
        let Some(lease) = client.and_then(|client| client.lease.as_ref()) else { return false };
        let limits = lease.charges.iter().map(|charge| &charge.counter.limit);
        let has_same_limits = limits.eq(charges.iter().map(|charge| &charge.counter.limit));
        let covers = steady < lease.ends && lease.permits >= charges[0].amount && has_same_limits;
        for (charge, leased) in charges.iter_mut().zip(&lease.charges).filter(|_| covers) {
            charge.result.quota.remaining =
                leased.result.quota.remaining.saturating_sub(charge.amount);
            charge.result.quota.reset = leased.result.quota.reset.max(now.on(Clock::Redis));
        }
        covers
    }

    /// Pays for charges that are covered. When the next lease is due, returns an operation that asks
    /// for it, and whether this lease is nearly spent.
    pub fn spend(&mut self, charges: &[Charge], now: SteadyTime) -> Option<(Operation, bool)> {
        let (id, amount) = (charges[0].counter.client, charges[0].amount);
        let client = self.clients.get_mut(&id)?;
        let lease = client.lease.as_mut()?;
        lease.permits -= amount;
        for (leased, charge) in lease.charges.iter_mut().zip(charges) {
            leased.result.quota = charge.result.quota;
        }
        client.demand = client.demand.saturating_add(amount);

        let is_nearly_spent = lease.permits <= lease.granted / 4;
        let is_due = is_nearly_spent || now >= lease.asked + RENEW_AFTER;
        if client.is_asking || !is_due || client.demand / FEWEST_REQUESTS < amount {
            return None;
        }
        let charges = charges.iter().map(|charge| charge.with_amount(0)).collect();
        let mut renewal = Operation::new(Verb::Take, charges, now);
        renewal.leases.push(client.request(id, &mut self.rng, now));
        Some((renewal, is_nearly_spent))
    }

    /// Notes a request that is going to Redis, and asks for a lease if its client is busy.
    pub fn note_demand(&mut self, charges: &[Charge], now: SteadyTime) -> Option<LeaseRequest> {
        let (id, amount) = (charges[0].counter.client, charges[0].amount);
        if !can_lease(charges)
            || self.clients.len() >= MAX_CLIENTS && !self.clients.contains_key(&id)
        {
            return None;
        }
        let new = Client { demand: 0, since: now, is_asking: false, lease: None };
        let client = self.clients.entry(id).or_insert(new);
        client.demand = client.demand.saturating_add(amount);
        (!client.is_asking && client.demand > amount)
            .then(|| client.request(id, &mut self.rng, now))
    }

    /// For a request that Redis will not answer.
    pub fn cancel_request(&mut self, request: &LeaseRequest) {
        if let Some(client) = self.clients.get_mut(&request.client) {
            client.is_asking = false;
        }
    }

    /// Takes Redis's answer to a request that was made at `asked`. If the new lease replaces an old
    /// one, returns the operation that ends the old one.
    pub fn grant(
        &mut self,
        request: &LeaseRequest,
        charges: &[Charge],
        granted: u64,
        asked: SteadyTime,
        applied: RedisTime,
    ) -> Option<Operation> {
        let client = self.clients.get_mut(&request.client)?;
        client.is_asking = false;
        if granted == 0 {
            return None;
        }
        // A lease must end with its window. Its life is counted from the asking, which was before
        // Redis read its clock.
        let windows =
            charges.iter().filter(|it| it.counter.limit.algorithm() != Algorithm::TokenBucket);
        let life = windows
            .map(|charge| charge.record.token.time().since(applied.0 + Millis(1)).into())
            .fold(LEASE_LIFE, Micros::min);
        let permits = granted.min(request.wanted);
        let lease = Lease {
            id: request.id,
            charges: charges.to_vec(),
            permits,
            granted,
            asked,
            ends: asked + life,
        };
        client.lease.replace(Box::new(lease)).map(|old| old.end())
    }

    /// Stops a client's lease from being spent. The next sweep refunds its permits.
    pub fn revoke(&mut self, client: Digest) {
        if let Some(lease) = self.clients.get_mut(&client).and_then(|client| client.lease.as_mut())
        {
            lease.ends = SteadyTime::default();
        }
    }

    pub fn next_sweep(&self) -> Option<SteadyTime> {
        (!self.clients.is_empty()).then_some(self.next_sweep)
    }

    /// Ends the leases that are spent or have run out by `now`, and forgets clients that are quiet.
    pub fn sweep(&mut self, now: SteadyTime, operations: &mut Vec<Operation>) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_PERIOD;
        self.clients.retain(|_, client| {
            let ended = client.lease.take_if(|lease| lease.ends <= now || lease.permits == 0);
            operations.extend(ended.map(|lease| lease.end()));
            client.lease.is_some() || client.is_asking || now.since(client.since) < LEASE_LIFE
        });
    }
}
