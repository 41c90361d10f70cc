//! Operations that requests are waiting for, until they are sent. No one client can fill this queue.
//!
//! Identical requests share an operation, so a flood from one client costs Redis little. If a client
//! has too many different operations, further ones are deferred until some are answered.

use std::collections::HashMap;

use super::Operation;
use crate::digest::Digest;
use crate::limiter::{Charge, Counter, same_client};
use crate::policy::Policy;
use crate::time::LoopTime;

const MAX_REQUESTS_IN_ONE: usize = 1_024;
const MAX_OPEN_FOR_ONE_CLIENT: u32 = 256;
const MAX_DEFERRED: usize = 16_384;

/// How many of the latest operations a new request is compared with.
const LOOK_BACK: usize = 8;

#[derive(Default)]
pub struct Awaited {
    /// To be sent at the next flush.
    pub ready: Vec<Operation>,
    /// Waiting behind their client's earlier operations, or for their `retry_at`.
    pub deferred: Vec<Operation>,
    /// When the first deferred operation times out or may be retried.
    pub next_due: LoopTime,
    /// How many of each client's operations are ready or sent.
    open: HashMap<Digest, u32>,
}

fn is_identical(a: &Charge, b: &Charge) -> bool {
    (a.counter.client, a.amount, a.record.token) == (b.counter.client, b.amount, b.record.token)
        && a.counter.limit == b.counter.limit
        && a.cost_header == b.cost_header
}

/// One counter of each client.
fn clients(charges: &[Charge]) -> impl Iterator<Item = &Counter> {
    charges.chunk_by(same_client).map(|group| &group[0].counter)
}

impl Awaited {
    /// Finds a ready operation that a request with these charges can join.
    pub fn find_identical(&self, charges: &[Charge]) -> Option<usize> {
        (0..self.ready.len()).rev().take(LOOK_BACK).find(|&index| {
            let operation = &self.ready[index];
            (1..MAX_REQUESTS_IN_ONE).contains(&operation.tickets.len())
                && operation.retry_at.is_none()
                && operation.charges.len() == charges.len()
                && operation.charges.iter().zip(charges).all(|(a, b)| is_identical(a, b))
        })
    }

    /// `index` is from [`Self::find_identical`].
    pub fn join(&mut self, index: usize, operation: Operation) {
        let joined = &mut self.ready[index];
        joined.requests += operation.requests;
        joined.tickets.extend(operation.tickets);
        joined.leases.extend(operation.leases);
    }

    pub fn is_open(&self, client: Digest) -> bool {
        self.open.contains_key(&client)
    }

    /// Whether an operation with these charges has to wait for its client's earlier ones. When the
    /// queue is full, one earlier operation is enough, because its answer may settle this one too.
    pub fn must_defer(&self, charges: &[Charge], policy: &Policy, is_queue_full: bool) -> bool {
        let most = if is_queue_full { 1 } else { MAX_OPEN_FOR_ONE_CLIENT };
        clients(charges)
            .filter(|counter| !policy.rules[counter.rule].is_global)
            .any(|counter| self.open.get(&counter.client).is_some_and(|&open| open >= most))
    }

    pub fn can_defer(&self) -> bool {
        self.deferred.len() < MAX_DEFERRED
    }

    pub fn defer(&mut self, operation: Operation, now: LoopTime) {
        let due =
            operation.retry_at.filter(|&retry_at| retry_at > now).unwrap_or(operation.deadline);
        self.next_due = if self.deferred.is_empty() { due } else { self.next_due.min(due) };
        self.deferred.push(operation);
    }

    /// Makes an operation ready. Call [`Self::close`] when it has been answered or given up.
    pub fn open(&mut self, operation: Operation) {
        clients(&operation.charges).for_each(|it| *self.open.entry(it.client).or_default() += 1);
        self.ready.push(operation);
    }

    pub fn close(&mut self, operation: &Operation) {
        for Counter { client, .. } in clients(&operation.charges) {
            match self.open.get_mut(client) {
                Some(open) if *open > 1 => *open -= 1,
                _ => _ = self.open.remove(client),
            }
        }
    }
}
