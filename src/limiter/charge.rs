//! One request's charge to one counter.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::algorithm::{Algorithm, Limit, MAX_USED, Quota, RefundToken, Verdict};
use crate::digest::Digest;
use crate::time::{Clock, Now, Timestamp};

/// Identifies one client's counter under one limit.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    /// An index into the policy's rules.
    pub rule: usize,
    /// The hash of the policy's name, the rule's name and the client's key.
    pub client: Digest,
    pub role: Role,
    pub limit: Limit,
    /// [`Clock::Redis`] if the rule's scope is the fleet.
    pub clock: Clock,
    pub shadow: bool,
}

/// What a counter is for. The Redis script knows the first four numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A limit of the policy.
    Limit = 0,
    /// Full while the client is banned.
    Ban = 1,
    /// The rejections that lead to a ban.
    Strikes = 2,
    /// The cost of requests that may still be refunded. A rejection that only they cause is no strike.
    Unsettled = 3,
    /// The requests that a proxy has allowed before Redis has confirmed them.
    Overdraft = 4,
    /// The requests that a proxy has sent to Redis, and whose answers it has not read yet.
    Unread = 5,
}

/// The input is `counter`, `amount` and `cost_header`. The limiter fills in the rest.
#[derive(Clone, Debug)]
pub struct Charge {
    pub counter: Counter,
    pub amount: u64,
    /// The response header that gives the final amount.
    pub cost_header: Option<Arc<str>>,
    pub result: ChargeResult,
    pub record: ChargeRecord,
}

/// What the counter said to a charge.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChargeResult {
    pub verdict: Verdict,
    /// What is left after this request.
    pub quota: Quota,
    /// True if the request was rejected but the entry's eviction rank is still low. That happens
    /// when a limit has been lowered, or when the cost is more than what is left.
    pub needs_rank_update: bool,
}

/// What is needed to refund or correct a charge later.
#[derive(Clone, Copy, Debug)]
pub struct ChargeRecord {
    /// Until the charge is made, this names the worker that would hold its slot.
    pub token: RefundToken,
    pub redis: RedisStatus,
}

/// Whether Redis has counted a charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RedisStatus {
    /// It has not, and it does not need to.
    NotCounted,
    /// It has, or it is about to, so it must be told of any refund.
    Counted,
    /// The proxy allowed the request by itself, and will tell Redis when the amount is final.
    Owed,
}

impl Counter {
    /// Names the counter within its page. It includes the clock, because times on one clock mean
    /// nothing on the other.
    pub fn tag(&self) -> u64 {
        self.client.low ^ self.limit.counter_id() ^ u64::from(self.clock == Clock::Redis)
    }

    /// Whether it counts requests in flight, which are released when they end.
    pub fn has_slots(&self) -> bool {
        self.limit.algorithm() == Algorithm::Concurrency
    }

    /// Whether it is a limit of the policy that counts over time.
    pub fn is_rate_limit(&self) -> bool {
        self.role == Role::Limit && !self.has_slots()
    }

    /// Whether allowing a request adds to it.
    pub fn counts_requests(&self) -> bool {
        !matches!(self.role, Role::Ban | Role::Strikes)
    }
}

impl Charge {
    pub fn new(counter: Counter, amount: u64, token: RefundToken) -> Self {
        let record = ChargeRecord { token, redis: RedisStatus::NotCounted };
        Self { counter, amount, cost_header: None, result: ChargeResult::default(), record }
    }

    pub fn with_amount(&self, amount: u64) -> Self {
        Self { amount, ..self.clone() }
    }

    /// The charge of this many identical requests.
    pub fn times(&self, requests: usize) -> Self {
        self.with_amount(self.amount.saturating_mul(requests as u64).min(MAX_USED))
    }

    pub fn is_rejected(&self) -> bool {
        self.result.verdict.rejects()
    }

    /// Whether it was rejected because its client is banned.
    pub fn is_banned(&self) -> bool {
        self.counter.role == Role::Ban && self.is_rejected()
    }

    /// Sorts first the charge that matters most to the client: the one with the longest wait, or
    /// else with the least remaining. Among equals, the first rule by name wins.
    pub fn precedence(&self) -> impl Ord + use<> {
        let ChargeResult { verdict, quota, .. } = self.result;
        let (verdict, remaining) =
            if verdict.rejects() { (verdict, 0) } else { (Verdict::Pass, quota.remaining) };
        let Counter { role, rule, .. } = self.counter;
        (Reverse(verdict), role != Role::Limit, remaining, rule, Reverse(quota.reset))
    }
}

/// Whether two charges belong to the same rule and client, and so to the same page.
pub fn same_client(a: &Charge, b: &Charge) -> bool {
    a.counter.client == b.counter.client
}

/// Reports each of one client's limits as used up until its ban ends.
pub(super) fn apply_ban(charges: &mut [Charge], ends: Timestamp, now: Now) {
    for Charge { counter, result, .. } in charges {
        if counter.role == Role::Limit {
            let reset = if result.verdict.rejects() { result.quota.reset.max(ends) } else { ends };
            result.quota = Quota { remaining: 0, reset };
            result.verdict = result.verdict.max(Verdict::Wait(ends.since(now.on(counter.clock))));
        }
    }
}
