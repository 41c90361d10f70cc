//! What a worker does with Redis's answers, and when none comes.

use super::local_copy::{Update, is_copy_ahead};
use super::mirror::Mirror;
use super::post::Fate;
use super::wire::{self, Operation, RECEIPT_LIFE, Reading, Verb};
use super::{Answer, Fleet, Outcome};
use crate::algorithm::{MAX_USED, Verdict};
use crate::host::Host;
use crate::limiter::{Change, Limiter, Line, Role, same_counters};
use crate::policy::OnError;
use crate::time::{Clock, Micros, Millis, Now, SECOND};

const REPEAT_REFUSAL_FOR: Millis = SECOND;

/// What holds for all the operations of an answered message.
#[derive(Clone, Copy)]
struct Reply {
    /// When Redis ran it.
    applied: Millis,
    may_have_overtaken: bool,
    /// How many of this worker's earlier messages have no answer yet.
    earlier_unanswered: usize,
}

impl<H: Host> Fleet<H> {
    /// Ends the wait of requests that Redis has not answered by `turn`, on the turn clock.
    pub(super) fn expire(&mut self, turn: Micros) {
        for posted in self
            .outbox
            .posted
            .iter_mut()
            .filter(|posted| posted.deadline.is_some_and(|at| at <= turn))
        {
            for ask in posted.operations.iter_mut().filter(|ask| ask.deadline <= turn) {
                posted.has_abandoned |= !ask.tickets.is_empty();
                abandon(ask, &mut self.answers);
            }
            posted.deadline = first_deadline(&posted.operations);
        }
    }

    /// Decides all waiting requests without Redis.
    pub fn stop_waiting(&mut self) {
        self.expire(Micros::MAX);
        for mut ask in std::mem::take(&mut self.asks.ready) {
            self.asks.close(&ask);
            self.give_up(&mut ask);
        }
        std::mem::take(&mut self.asks.held).iter_mut().for_each(|ask| self.give_up(ask));
    }

    /// Lets held operations go on, as far as their clients' earlier ones have been answered.
    pub(super) fn review_held(&mut self, limiter: &mut Limiter<H>, turn: Micros, now: Now) {
        for mut ask in std::mem::take(&mut self.asks.held) {
            let is_full = self.is_full(false);
            if ask
                .lines
                .chunk_by_mut(same_counters)
                .any(|lines| limiter.refusals.recall(lines, now))
            {
                limiter.peek(&mut ask.lines, now);
                for ticket in std::mem::take(&mut ask.tickets) {
                    let outcome = Outcome::Decided(ask.lines.clone(), false);
                    self.answers.push_back(Answer { ticket, asked: ask.made, outcome });
                }
                self.give_up(&mut ask);
            } else if ask.deadline <= turn {
                self.give_up(&mut ask);
            } else if is_full
                || ask.retry_at > Some(turn)
                || self.asks.must_hold(&ask.lines, &limiter.policy, false)
            {
                self.asks.hold(ask, turn);
            } else {
                // With a distant Redis, its wait so far has left too little time for a call.
                if ask.retry_at.is_none() {
                    ask.deadline = turn + self.caller.pace.timeout;
                }
                self.asks.open(ask);
                self.outbox.is_urgent = true;
            }
        }
    }

    /// Forgets messages that no answer will come for, because the worker that had them has died.
    pub(super) fn forget_lost(&mut self, limiter: &mut Limiter<H>, steady: Micros, now: Now) {
        let lifetime = self.caller.pace.timeout + RECEIPT_LIFE;
        while self.outbox.posted.front().is_some_and(|posted| steady >= posted.at + lifetime) {
            self.close(limiter, 0, Fate::Lost, now);
        }
    }

    pub(super) fn close(&mut self, limiter: &mut Limiter<H>, index: usize, fate: Fate, now: Now) {
        let Some(operations) = self.outbox.remove(index, !matches!(fate, Fate::Lost)) else {
            return;
        };
        operations.iter().filter(|ask| ask.verb == Verb::Take).for_each(|ask| self.asks.close(ask));
        if let Fate::Answered { answer, may_have_overtaken } = fate
            && let Some((applied, readings)) = wire::decode(&operations, answer)
        {
            let reply = Reply { applied, may_have_overtaken, earlier_unanswered: index };
            for (operation, reading) in operations.into_iter().zip(&readings) {
                self.absorb(limiter, operation, reading, reply, now);
            }
            return;
        }
        let turn = self.caller.clock.at(self.host.steady_clock());
        for mut operation in operations {
            self.forget_posted(limiter, &operation, now);
            if !matches!(fate, Fate::NeverSent) {
                // A slot may have been taken, or not freed. Under a holder that is given up, it lapses.
                limiter.holder = self.rng.u32(..);
                self.assume_applied(&operation);
            } else if !operation.tickets.is_empty()
                && turn + self.caller.link.time_needed(self.caller.pace) < operation.deadline
            {
                // It was this worker that was slow, and Redis can still answer in time.
                self.asks.open(operation);
                self.outbox.is_urgent = true;
                continue;
            }
            for line in operation.lines.iter_mut().filter(|line| line.role == Role::Overdraft) {
                limiter.adjust(line, Change::GiveBack(1), now);
            }
            self.give_up(&mut operation);
        }
    }

    pub(super) fn give_up(&mut self, operation: &mut Operation) {
        for request in &operation.leases {
            self.leases.grant(request, &[], 0, 0, 0);
        }
        abandon(operation, &mut self.answers);
    }

    /// For an operation whose answer will never be seen. If its requests were decided without it, the
    /// backlog must not charge them a second time.
    pub(super) fn assume_applied(&mut self, operation: &Operation) {
        for line in operation.lines.iter().filter(|line| operation.is_abandoned && !line.is_slot())
        {
            self.backlog.cancel(&times(line, operation.requests), None);
        }
    }

    fn absorb(
        &mut self,
        limiter: &mut Limiter<H>,
        mut operation: Operation,
        reading: &Reading,
        reply: Reply,
        now: Now,
    ) {
        match operation.verb {
            Verb::Take | Verb::Force => {}
            Verb::Charge => {
                let lines = &operation.lines[..1];
                let mirror =
                    Mirror::new(&mut limiter.counters, lines, &reading.snapshots, reply.applied);
                let update = Update { operation: &operation, start: 0, lines, mirror, admitted: 0 };
                self.update_copy(limiter, update, now);
                return;
            }
            _ => return self.forget_posted(limiter, &operation, now),
        }
        let mut requests = vec![operation.lines.clone(); operation.requests];
        let kept = self.replay(limiter, &operation, &mut requests, reading, reply, now);
        if operation.is_abandoned {
            self.forget_posted(limiter, &operation, now);
        }
        self.withdraw(limiter, &requests[0], reading.admitted - kept, now);
        let is_doubtful = |lines: &Vec<Line>| {
            let mut rejecting = lines.iter().filter(|line| line.verdict.rejects());
            rejecting.all(|line| {
                line.role == Role::Limit && (line.is_slot() || line.limit.is_refundable)
            })
        };
        if reply.may_have_overtaken
            && operation.retry_at.is_none()
            && reading.admitted < operation.tickets.len()
            && requests.last().is_some_and(is_doubtful)
        {
            self.retry(limiter, &mut operation, &requests[reading.admitted], reading.admitted);
        }
        for (index, (&ticket, mut lines)) in operation.tickets.iter().zip(requests).enumerate() {
            let admitted = index < reading.admitted;
            if !admitted && !lines.iter().any(|line| line.verdict.rejects()) {
                lines[0].verdict = Verdict::Wait(1);
            }
            let is_withdrawn = admitted && index >= kept;
            let outcome =
                if is_withdrawn { Outcome::Unanswered } else { Outcome::Decided(lines, admitted) };
            self.answers.push_back(Answer { ticket, asked: operation.made, outcome });
        }
    }

    /// Fills in the lines of each of an operation's requests, and keeps what the answer says of each
    /// client. Returns for how many requests Redis's admission stands.
    fn replay(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: &Operation,
        requests: &mut [Vec<Line>],
        reading: &Reading,
        reply: Reply,
        now: Now,
    ) -> usize {
        let applied = reply.applied;
        let mut kept = if operation.is_abandoned { 0 } else { reading.admitted };
        let mut start = 0;
        for &granted in &reading.granted {
            let size = requests[0][start..].chunk_by(same_counters).next().map_or(0, <[Line]>::len);
            let group = start..start + size;
            start = group.end;
            let snapshots = &reading.snapshots[group.clone()];
            let mut mirror =
                Mirror::new(&mut limiter.counters, &requests[0][group.clone()], snapshots, applied);
            for (index, lines) in requests.iter_mut().enumerate() {
                mirror.replay(
                    &mut limiter.counters,
                    &mut lines[group.clone()],
                    index < reading.admitted,
                );
            }

            let last = &requests[requests.len() - 1][group.clone()];
            if let Some(request) =
                operation.leases.iter().find(|request| request.client == last[0].client)
            {
                mirror.add_lease(&mut limiter.counters, last, granted);
                let replaced = self.leases.grant(request, last, granted, operation.made, applied);
                self.outbox.notes.extend(replaced);
                // Permits are spent without a look at the copy, so Redis must know all that it holds.
                if self.is_behind(operation.made) && is_copy_ahead(limiter, &mut mirror, last) {
                    self.leases.end(request.client);
                }
            }
            if operation.is_abandoned {
                continue;
            }
            // The copy was charged for a request on overdraft when it was admitted.
            let admitted = if operation.verb == Verb::Take { kept } else { 0 };
            let update = Update { operation, start: group.start, lines: last, mirror, admitted };
            let withdrawn = admitted - self.update_copy(limiter, update, now);
            if withdrawn > 0 {
                kept -= withdrawn;
                let earlier = requests[0][..group.start].iter();
                let mut earlier: Vec<_> = earlier
                    .map(|line| Line { in_redis: false, ..times(line, withdrawn) })
                    .collect();
                limiter.undo(&mut earlier, now);
            }
            if reading.admitted > 0 {
                limiter.refusals.forget(last[0].client);
            }
            // An earlier request may be what filled the counter. If that one times out, it must not
            // be rejected on account of its own charge.
            if last.iter().any(|line| line.verdict.rejects())
                && !self.outbox.asks_about(last[0].client, reply.earlier_unanswered)
            {
                let seen = Now::from(applied.min(now.on(Clock::Redis)));
                limiter.refusals.remember(
                    &limiter.policy.rules[last[0].rule],
                    last,
                    seen,
                    REPEAT_REFUSAL_FOR,
                );
            }
        }
        kept
    }

    /// Takes back what Redis charged for requests that were decided without its answer. Those that
    /// the proxy admitted are in the backlog, so the two cancel out.
    fn withdraw(&mut self, limiter: &mut Limiter<H>, lines: &[Line], admitted: usize, now: Now) {
        for line in lines.iter().filter(|line| admitted > 0 && line.is_charged()) {
            let mut line = times(line, admitted);
            line.amount -= self.backlog.cancel(&line, Some(line.mark));
            // If the client is used up here, the charge stands for requests that another worker
            // admitted, whose own charges may have found the counter full.
            let is_final = !line.is_slot() && !line.limit.is_refundable;
            let is_used_up = self.on_error != OnError::Reject && is_final && {
                let mut copy = limiter.table.read(line.client);
                limiter.counters.used(&mut copy, &line, now.on(line.clock)) >= line.limit.capacity()
            };
            if line.amount > 0 && !is_used_up {
                self.outbox.notes.push(Operation::new(Verb::GiveBack, vec![line], 0));
                self.outbox.is_urgent = true;
            }
        }
    }

    /// Asks once more for the requests from `admitted` on: a refund that was on its way may have made room.
    fn retry(
        &mut self,
        limiter: &Limiter<H>,
        operation: &mut Operation,
        lines: &[Line],
        admitted: usize,
    ) {
        // One rejection is one strike.
        let mut lines: Vec<_> =
            lines.iter().filter(|line| line.role != Role::Strikes).cloned().collect();
        lines
            .iter_mut()
            .filter(|line| line.is_slot())
            .for_each(|line| line.mark = limiter.holder.into());
        let mut retry = Operation::new(Verb::Take, lines, operation.made);
        retry.tickets.extend(operation.tickets.drain(admitted..));
        retry.requests = retry.tickets.len();
        let (turn, pace) = (self.caller.clock.at(self.host.steady_clock()), self.caller.pace);
        let retry_at = turn + pace.overlap_after;
        (retry.retry_at, retry.deadline) = (Some(retry_at), retry_at + pace.timeout);
        self.asks.hold(retry, turn);
    }
}

/// The line of so many identical requests.
pub(super) fn times(line: &Line, requests: usize) -> Line {
    Line { amount: line.amount.saturating_mul(requests as u64).min(MAX_USED), ..line.clone() }
}

pub(super) fn first_deadline(operations: &[Operation]) -> Option<Micros> {
    operations.iter().filter(|ask| !ask.tickets.is_empty()).map(|ask| ask.deadline).min()
}

fn abandon(ask: &mut Operation, answers: &mut std::collections::VecDeque<Answer>) {
    for ticket in std::mem::take(&mut ask.tickets) {
        ask.is_abandoned = true;
        answers.push_back(Answer { ticket, asked: ask.made, outcome: Outcome::Unanswered });
    }
}
