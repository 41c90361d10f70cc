//! One thing that a worker asks Redis to do.

use smallvec::SmallVec;

use crate::digest::Digest;
use crate::limiter::{Charge, TransactionId, UsedCounts};
use crate::time::{LoopTime, SteadyTime};

/// Identifies a transaction that is waiting for Redis.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// The engine's number for the request.
    pub request: usize,
    pub transaction: TransactionId,
}

/// The Redis script knows these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Make all of the charges, or none.
    Take = 1,
    /// Make the charges of a request that has been allowed on overdraft.
    Force = 2,
    /// Add to a charge whose cost has turned out higher.
    Add = 3,
    /// Refund a charge, or release a slot.
    Refund = 4,
    /// End a lease. The amount of the charges is what was not spent.
    EndLease = 5,
    /// Keep a holder's slots, and restore them if Redis has lost them.
    Renew = 6,
    /// Add to one counter what the proxy has allowed by itself.
    LateCharge = 7,
}

#[derive(Clone, Copy, Debug)]
pub struct LeaseRequest {
    pub client: Digest,
    pub id: u32,
    pub wanted: u64,
}

#[derive(Debug)]
pub struct Operation {
    pub verb: Verb,
    pub charges: Vec<Charge>,
    pub leases: SmallVec<LeaseRequest, 1>,
    /// How many identical requests it stands for.
    pub requests: usize,
    /// One for each request, until they stop waiting.
    pub tickets: SmallVec<Ticket, 1>,
    pub made: SteadyTime,
    /// When its requests stop waiting.
    pub deadline: LoopTime,
    /// Its requests have been decided without it.
    pub is_abandoned: bool,
    /// If Redis has rejected it once already, this is when it may be sent again.
    pub retry_at: Option<LoopTime>,
    /// For each client, what the local copy held when the operation was sent.
    pub used_when_sent: SmallVec<UsedCounts, 1>,
}

impl Operation {
    pub fn new(verb: Verb, charges: Vec<Charge>, made: SteadyTime) -> Self {
        Self {
            verb,
            charges,
            leases: SmallVec::new(),
            requests: 1,
            tickets: SmallVec::new(),
            made,
            deadline: LoopTime::default(),
            is_abandoned: false,
            retry_at: None,
            used_when_sent: SmallVec::new(),
        }
    }

    /// An operation that no request waits for.
    pub fn background(verb: Verb, charges: Vec<Charge>) -> Self {
        Self::new(verb, charges, SteadyTime::default())
    }

    /// For how many requests Redis may hold a charge that the local copy lacks, until this
    /// operation is answered.
    pub fn unread_requests(&self) -> usize {
        if matches!(self.verb, Verb::Take | Verb::Refund) { self.requests } else { 0 }
    }
}
