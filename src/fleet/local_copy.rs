//! The proxy's own copy of the counts, which overdraft and decisions without Redis are based on.
//!
//! Each request that the proxy admits is added to the copy once. Redis's snapshots then raise it by
//! what other proxies have admitted. A snapshot may also hold requests of this proxy whose answers
//! have not been read yet, and which will be added later. So the proxy counts those unread
//! requests for each client, and leaves them out when it raises the copy.

use smallvec::SmallVec;

use super::Fleet;
use super::answers::times;
use super::mirror::Mirror;
use super::wire::{Operation, Verb};
use crate::algorithm::{Algorithm, Limit, Mode};
use crate::host::Host;
use crate::limiter::{Counters, Limiter, Line, Role, same_counters};
use crate::store::Page;
use crate::time::{Clock, Millis, Now};

/// What the copy has to learn from an answer about one client.
pub struct Update<'a> {
    pub operation: &'a Operation,
    /// Where the client's lines start among the operation's.
    pub start: usize,
    pub lines: &'a [Line],
    pub mirror: Mirror,
    /// How many requests Redis has admitted that the copy does not hold yet.
    pub admitted: usize,
}

/// How one counter of the copy follows Redis's.
struct Correction {
    added: u64,
    unread: u64,
    /// The copy is lowered to Redis's count if it holds no more than this. Anything more was added
    /// after the request was posted, perhaps from a newer answer.
    lower_from: Option<u64>,
    ends_overdraft: bool,
}

impl<H: Host> Fleet<H> {
    /// Call it before an operation is posted.
    pub(super) fn note_posted(&self, limiter: &mut Limiter<H>, ask: &mut Operation, now: Now) {
        let requests = unread_requests(ask);
        let (counters, time) = (&mut limiter.counters, now.on(Clock::Redis));
        let mut used_when_posted = SmallVec::new();
        for lines in ask.lines.chunk_by(same_counters) {
            let start = used_when_posted.len();
            if let Some(unread) =
                unread_line(self.unread, lines, requests).filter(|line| line.amount > 0)
            {
                limiter.table.update(unread.client, now, |copy| {
                    counters.add(copy, &unread, unread.amount, time);
                    used_when_posted.truncate(start);
                    used_when_posted
                        .extend(lines.iter().map(|line| counters.used(copy, line, time)));
                });
            }
            used_when_posted.resize(start + lines.len(), 0);
        }
        ask.used_when_posted = used_when_posted;
    }

    /// Undoes [`Self::note_posted`] for an operation whose answer will not update the copy.
    pub(super) fn forget_posted(&self, limiter: &mut Limiter<H>, ask: &Operation, now: Now) {
        let lines = ask
            .lines
            .chunk_by(same_counters)
            .filter_map(|it| unread_line(self.unread, it, unread_requests(ask)));
        for unread in lines.filter(|line| line.amount > 0) {
            limiter.table.update(unread.client, now, |copy| {
                limiter.counters.give_back(copy, &unread, unread.amount, now.on(Clock::Redis))
            });
        }
    }

    /// Returns how many of the admitted requests stay admitted. That is fewer if the proxy has
    /// given their room to other requests while it decided without Redis.
    pub(super) fn update_copy(
        &mut self,
        limiter: &mut Limiter<H>,
        mut update: Update,
        now: Now,
    ) -> usize {
        let Update { operation, start, lines, admitted, .. } = update;
        let unread = unread_line(
            self.unread,
            &operation.lines[start..][..lines.len()],
            unread_requests(operation),
        );
        let time = now.on(Clock::Redis).max(update.mirror.redis_now);
        let counters = &mut limiter.counters;
        limiter.table.update(lines[0].client, now, |copy| {
            let still_unread = unread.as_ref().map_or(0, |line| {
                counters.give_back(copy, line, line.amount, time);
                counters.used(copy, line, time)
            });
            let fitting = count_fitting(counters, copy, lines, admitted, time);
            if fitting < admitted {
                // The worker that filled the copy may have announced that only a moment ago.
                self.caller.read_link();
            }
            let is_trusted = self.trusts_copy(lines, operation.made);
            let kept = if is_trusted { fitting } else { admitted };
            let is_in_step = operation.verb == Verb::Take && !self.is_behind(operation.made);
            for (index, line) in lines.iter().enumerate() {
                let added = if line.is_charged() { times(line, kept).amount } else { 0 };
                if line.role == Role::Overdraft {
                    counters.give_back(copy, line, line.amount, time);
                } else if !line.is_slot() {
                    // A lower count is believed only if Redis has room that the copy lacks, or if
                    // other proxies' refunds can explain it.
                    let may_lower = is_in_step && (fitting < admitted || line.limit.is_refundable);
                    let correction = Correction {
                        added,
                        unread: if line.is_charged() { still_unread } else { 0 },
                        lower_from: operation
                            .used_when_posted
                            .get(start + index)
                            .copied()
                            .filter(|_| may_lower),
                        ends_overdraft: operation.verb == Verb::Force,
                    };
                    correction.apply(counters, copy, &mut update.mirror, line, time);
                } else if added > 0 {
                    // Other proxies' slots are left out: their release would never be heard of.
                    counters.add(copy, line, added, update.mirror.redis_now);
                }
            }
            kept
        })
    }
}

/// The line that counts one client's unread requests. The copy follows Redis only for limits
/// other than slots, so a client that has no such limit needs none.
fn unread_line(mut limit: Limit, lines: &[Line], requests: usize) -> Option<Line> {
    let line = lines.iter().find(|line| line.role == Role::Limit && !line.is_slot())?;
    limit.limit = line.limit.capacity();
    Some(Line { role: Role::Unread, limit, ..times(line, requests) })
}

/// Whether Redis could be too full for a late charge because of requests that this proxy is about
/// to withdraw. The charge would be lost, so it has to wait.
pub fn may_withdraw<H: Host>(
    limiter: &mut Limiter<H>,
    unread: Limit,
    line: &Line,
    now: Millis,
) -> bool {
    unread_line(unread, std::slice::from_ref(line), 0).is_some_and(|unread| {
        let mut copy = limiter.table.read(line.client);
        let [used, unread] = [line, &unread].map(|it| limiter.counters.used(&mut copy, it, now));
        unread > 0 && used + unread > line.limit.capacity()
    })
}

/// Whether the copy holds more than Redis does in any of one client's counters.
pub fn is_copy_ahead<H: Host>(
    limiter: &mut Limiter<H>,
    mirror: &mut Mirror,
    lines: &[Line],
) -> bool {
    let mut copy = limiter.table.read(lines[0].client);
    lines.iter().any(|line| {
        let used = |page| limiter.counters.used(page, line, mirror.redis_now);
        used(&mut copy) > used(&mut mirror.page)
    })
}

/// For how many requests Redis may hold a charge that the copy lacks, until this is answered.
fn unread_requests(operation: &Operation) -> usize {
    if matches!(operation.verb, Verb::Take | Verb::GiveBack) { operation.requests } else { 0 }
}

/// How many of so many identical requests the page has room for.
fn count_fitting(
    counters: &mut Counters,
    page: &Page,
    lines: &[Line],
    requests: usize,
    now: Millis,
) -> usize {
    if requests == 0 {
        return 0;
    }
    let (mut page, mut lines) = (page.clone(), lines.to_vec());
    (0..requests)
        .take_while(|_| counters.charge(&mut page, &mut lines, now.into(), Mode::IfThereIsRoom))
        .count()
}

impl Correction {
    fn apply(
        &self,
        counters: &mut Counters,
        copy: &mut Page,
        mirror: &mut Mirror,
        line: &Line,
        now: Millis,
    ) {
        let ours = counters.used(copy, line, now);
        let theirs = counters.used(&mut mirror.page, line, now);
        let least = ours + self.added;
        let target = match self.lower_from {
            Some(most) if least > theirs && ours <= most => theirs,
            // The fleet is past the limit, so there must be no room for more overdraft.
            _ if self.ends_overdraft && theirs > line.limit.capacity() => least.max(theirs),
            _ => least.max(theirs.saturating_sub(self.unread)),
        };
        // A snapshot has few of a log's times and none of a bucket's low-water marks.
        let has_more_detail = match line.limit.algorithm() {
            Algorithm::SlidingLog => ours > 0 || target < theirs,
            Algorithm::TokenBucket => line.limit.is_refundable && least == theirs,
            _ => false,
        };
        if target <= theirs && (target < least || !has_more_detail) {
            counters.copy(&mut mirror.page, copy, line);
            counters.remove_latest(copy, line, theirs - target, now);
        } else if target > ours {
            counters.add(copy, line, target - ours, mirror.redis_now);
        }
    }
}
