//! What a request is charged, line by line, and how that went.

use std::cmp::Reverse;
use std::rc::Rc;

use crate::algorithm::{Algorithm, Limit, Mark, Quota, Verdict};
use crate::digest::Digest;
use crate::policy::{BadRequest, Charge, Rule};
use crate::time::{Clock, Millis};

#[derive(Debug, Default)]
pub struct Decision {
    pub enforced: Tab,
    /// Taken only if `enforced` is admitted.
    pub shadows: Vec<Tab>,
}

impl Decision {
    pub fn tabs_mut(&mut self) -> impl Iterator<Item = &mut Tab> {
        std::iter::once(&mut self.enforced).chain(&mut self.shadows)
    }
}

/// Lines that are all charged, or none.
#[derive(Debug, Default)]
pub struct Tab {
    /// Those of one rule and client are together. The proxy's come before the fleet's.
    pub lines: Vec<Line>,
    /// The rules that apply, in order, including any that leave this client unlimited.
    pub rules: Vec<usize>,
    pub standing: Standing,
    pub bad_request: Option<BadRequest>,
    /// The response may change what is charged.
    pub awaits_response: bool,
    pub holds_slots: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Undecided,
    Admitted,
    Rejected,
    /// Redis had to decide, and could not.
    Unavailable,
}

impl Tab {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.lines.clear();
        self.rules.clear();
        self.standing = Standing::Undecided;
        self.bad_request = None;
        (self.awaits_response, self.holds_slots) = (false, false);
    }

    #[inline(always)]
    pub(super) fn push(&mut self, line: Line) {
        self.holds_slots |= line.is_slot();
        self.lines.push(line);
    }

    /// Whether the request's end has something to free or to report.
    #[inline(always)]
    pub fn needs_finish(&self) -> bool {
        self.holds_slots || self.awaits_response
    }

    /// The line that says most about this request.
    #[inline(always)]
    pub fn deciding_line(&self) -> Option<&Line> {
        self.lines
            .iter()
            .filter(|line| matches!(line.role, Role::Limit | Role::Ban))
            .min_by_key(|line| line.precedence())
    }

    /// The rule that rejected the request.
    pub fn rejecting_rule(&self) -> Option<usize> {
        let over_limit =
            || self.deciding_line().filter(|line| line.verdict.rejects()).map(|line| line.rule);
        self.bad_request.as_ref().map(|bad_request| bad_request.rule).or_else(over_limit)
    }

    pub fn retry_after(&self) -> Option<u64> {
        self.deciding_line()?.verdict.retry_after()
    }

    /// How long an admitted request must be held, and the index of the line that says so.
    #[inline(always)]
    pub fn hold(&self) -> Option<(Millis, usize)> {
        let holds = self.lines.iter().enumerate().filter_map(|(index, line)| match line.verdict {
            Verdict::Hold(span) => Some((span, index)),
            _ => None,
        });
        holds.max()
    }

    /// Whether this rule rejected the request under a ban that it had set before.
    #[inline(always)]
    pub fn is_banned_by(&self, rule: usize) -> bool {
        self.lines
            .iter()
            .any(|line| line.rule == rule && line.role == Role::Ban && line.verdict.rejects())
    }
}

/// What a counter is for. The numbers are known to the Redis script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A limit of the policy.
    Limit = 0,
    /// Checked by every request, and set by the last strike.
    Ban = 1,
    /// The rejections that lead to a ban.
    Strikes = 2,
    /// What requests have taken and may yet give back, which earns no strike.
    Unsettled = 3,
    /// The requests that a proxy has admitted ahead of Redis.
    Overdraft = 4,
    /// The requests that a proxy has sent to Redis, and whose answers it has yet to read.
    Unread = 5,
}

/// One counter of one client, and this request's dealings with it.
#[derive(Clone, Debug)]
pub struct Line {
    pub rule: usize,
    pub client: Digest,
    pub role: Role,
    pub limit: Limit,
    pub amount: u64,
    pub cost_header: Option<Rc<str>>,
    pub clock: Clock,
    pub shadow: bool,
    /// Where the amount was added. For a slot that is its holder, known from the start.
    pub mark: Mark,
    pub verdict: Verdict,
    /// After this request.
    pub quota: Quota,
    /// Redis has counted the amount, so it must hear of any change to it.
    pub in_redis: bool,
    /// The proxy admitted the request by itself, and will tell Redis once the cost is final.
    pub is_owed: bool,
    /// It has no room, but its entry does not rank as used up: its limit has been lowered, or the
    /// cost is more than it has left.
    pub underrated: bool,
}

impl Line {
    #[inline(always)]
    pub(super) fn new(
        charge: &Charge,
        rule: &Rule,
        role: Role,
        limit: &Limit,
        amount: u64,
        holder: u32,
    ) -> Self {
        let mut limit = *limit;
        limit.is_refundable = rule.count.is_some() || charge.cost_header.is_some();
        Self {
            rule: charge.rule,
            client: charge.client,
            role,
            limit,
            amount,
            cost_header: charge.cost_header.clone(),
            clock: if rule.fleet { Clock::Redis } else { Clock::Proxy },
            shadow: rule.shadow,
            mark: holder.into(),
            verdict: Verdict::Pass,
            quota: Quota::default(),
            in_redis: false,
            is_owed: false,
            underrated: false,
        }
    }

    /// A line that belongs to no request.
    pub fn in_fleet(client: Digest, limit: Limit, amount: u64) -> Self {
        Self {
            rule: 0,
            client,
            role: Role::Limit,
            limit,
            amount,
            cost_header: None,
            clock: Clock::Redis,
            shadow: false,
            mark: 0,
            verdict: Verdict::Pass,
            quota: Quota::default(),
            in_redis: false,
            is_owed: false,
            underrated: false,
        }
    }

    /// Names the counter within its page. The clock is in it because times on one clock mean
    /// nothing on the other.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.client.low ^ self.limit.counter_id() ^ u64::from(self.clock == Clock::Redis)
    }

    #[inline]
    pub fn is_slot(&self) -> bool {
        self.limit.algorithm() == Algorithm::Concurrency
    }

    /// Whether admitting a request adds to this counter.
    #[inline]
    pub fn is_charged(&self) -> bool {
        !matches!(self.role, Role::Ban | Role::Strikes)
    }

    /// Least for the line with the longest wait, or else with the least remaining, and among equals
    /// for the first rule by name.
    #[inline]
    pub fn precedence(&self) -> impl Ord + use<> {
        let rejects = self.verdict.rejects();
        let verdict = if rejects { self.verdict } else { Verdict::Pass };
        let remaining = if rejects { 0 } else { self.quota.remaining };
        (
            Reverse(verdict),
            self.role != Role::Limit,
            remaining,
            self.rule,
            Reverse(self.quota.reset),
        )
    }
}

/// Whether two lines belong to the same rule and client, and so to the same page.
#[inline]
pub fn same_counters(a: &Line, b: &Line) -> bool {
    a.client == b.client
}
