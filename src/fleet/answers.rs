//! What a worker does with Redis's answers, and when none comes.

use super::mirror::{self, Report};
use super::outbox::Posted;
use super::post::Fate;
use super::wire::{self, Operation, Reading, Verb};
use super::{Answer, Fleet, Outcome};
use crate::algorithm::Verdict;
use crate::host::Host;
use crate::limiter::{Change, Limiter, Role, same_counters};
use crate::time::{Clock, Micros, Millis, Now, SECOND};

/// How long past the timeout an answer is looked for. The worker that had the message may have died.
const LOST_AFTER: Micros = 5_000_000;

const REPEAT_REFUSAL_FOR: Millis = SECOND;

impl<H: Host> Fleet<H> {
    /// Ends the wait of requests that Redis will not answer in time.
    pub(super) fn expire(&mut self, limiter: &mut Limiter<H>, steady: Micros, now: Now) {
        let is_down = self.caller.link.is_down();
        for posted in self.outbox.posted.iter_mut().filter(|posted| posted.has_tickets) {
            if is_down || steady >= posted.made + self.timeout {
                posted.has_tickets = false;
                for operation in &mut posted.operations {
                    let answer = operation.ticket.take().map(|ticket| Answer {
                        ticket,
                        asked: operation.made,
                        outcome: Outcome::Unanswered,
                    });
                    self.answers.extend(answer);
                }
            }
        }
        while self
            .outbox
            .posted
            .front()
            .is_some_and(|posted| steady >= posted.made + self.timeout + LOST_AFTER)
        {
            self.close(limiter, 0, Fate::Unknown, now);
        }
    }

    pub(super) fn close(&mut self, limiter: &mut Limiter<H>, index: usize, fate: Fate, now: Now) {
        let Some(Posted { operations, .. }) = self.outbox.posted.remove(index) else { return };
        self.outbox.posted_operations -= operations.len();
        if let Fate::Answered(answer, redis_now) = fate
            && let Some(readings) = wire::decode(&operations, answer)
        {
            for (operation, reading) in operations.into_iter().zip(&readings) {
                self.absorb(limiter, operation, reading, redis_now, now);
            }
            return;
        }
        if !matches!(fate, Fate::NeverSent) {
            // A slot may have been taken, or not freed. Under a holder that is given up, it lapses.
            limiter.holder = self.rng.u32(..);
        }
        for operation in operations {
            self.give_up(limiter, operation, now);
        }
    }

    /// An operation with no answer is never sent again, and nothing is refunded for it.
    pub(super) fn give_up(&mut self, limiter: &mut Limiter<H>, mut operation: Operation, now: Now) {
        for request in &operation.leases {
            self.leases.grant(request, &[], 0, 0, 0);
        }
        for line in operation.lines.iter_mut().filter(|line| line.role == Role::Overdraft) {
            limiter.adjust(line, Change::GiveBack(1), now);
        }
        self.answers.extend(operation.ticket.map(|ticket| Answer {
            ticket,
            asked: operation.made,
            outcome: Outcome::Unanswered,
        }));
    }

    fn absorb(
        &mut self,
        limiter: &mut Limiter<H>,
        operation: Operation,
        reading: &Reading,
        redis_now: Millis,
        now: Now,
    ) {
        let Operation { verb, mut lines, leases, ticket, made } = operation;
        let mut snapshots = reading.snapshots.as_slice();
        for (group, &granted) in lines.chunk_by_mut(same_counters).zip(&reading.granted) {
            let own;
            (own, snapshots) = snapshots.split_at(group.len());
            mirror::absorb(
                limiter,
                group,
                &Report { snapshots: own, admitted: reading.admitted, granted, redis_now },
                now,
            );
            if let Some(request) = leases.iter().find(|request| request.client == group[0].client) {
                let limits = group.iter().take_while(|line| line.role == Role::Limit).count();
                self.outbox.notes.extend(self.leases.grant(
                    request,
                    &group[..limits],
                    granted,
                    made,
                    redis_now,
                ));
            }
            if reading.admitted {
                limiter.refusals.forget(group[0].client);
            } else if group.iter().any(|line| line.verdict.rejects()) {
                let seen = Now::from(redis_now.min(now.on(Clock::Redis)));
                limiter.refusals.remember(
                    &limiter.policy.rules[group[0].rule],
                    group,
                    seen,
                    REPEAT_REFUSAL_FOR,
                );
            }
        }
        match ticket {
            Some(ticket) => {
                if !reading.admitted && !lines.iter().any(|line| line.verdict.rejects()) {
                    lines[0].verdict = Verdict::Wait(1);
                }
                self.answers.push_back(Answer {
                    ticket,
                    asked: made,
                    outcome: Outcome::Decided(lines, reading.admitted),
                });
            }
            // Its request stopped waiting, so it was not admitted on this charge.
            None if verb == Verb::Take && reading.admitted => limiter.undo(&mut lines, now),
            None => {}
        }
    }
}
