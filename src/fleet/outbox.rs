//! Packs a worker's operations into messages, and keeps them until they are answered.

use std::collections::VecDeque;

use super::transport::{Demand, Message, Moment, Transport};
use super::wire::{self, Receipt};
use super::{Operation, Verb};
use crate::digest::Digest;
use crate::limiter::TransactionId;
use crate::time::{LoopTime, RedisTime, SteadyTime};

/// Messages are small, so that a transport can fill a call almost to its limits.
const MESSAGE_OPERATIONS: usize = 64;
const MESSAGE_ANSWER_SIZE: usize = 4 << 10;

/// The time, and the heads of the answer's array and of the string that holds it.
const ANSWER_OVERHEAD: usize = 24;

/// A message that has been handed to the transport.
pub struct Sent {
    pub receipt: Receipt,
    pub operations: Vec<Operation>,
    pub at: SteadyTime,
    /// When the first of its requests stops waiting.
    pub deadline: Option<LoopTime>,
    pub has_abandoned: bool,
}

pub struct Outbox {
    /// Operations that no request waits for. They must reach Redis however long that takes.
    pub background: Vec<Operation>,
    pub sent: VecDeque<Sent>,
    pub sent_operations: usize,
    /// Those of them that came from the backlog.
    pub sent_late_charges: usize,
    /// There is an operation that should be sent at once.
    pub is_urgent: bool,
    /// When the other operations are sent, if there are any.
    pub due: Option<SteadyTime>,
    pub last_poll: SteadyTime,
    /// When a refund was last sent between polls.
    pub last_hurried: SteadyTime,
    /// It has the highest id and slot so far.
    last_receipt: Receipt,
    free_slots: Vec<u32>,
}

fn late_charges(operations: &[Operation]) -> usize {
    operations.iter().filter(|operation| operation.verb == Verb::LateCharge).count()
}

pub fn first_deadline(operations: &[Operation]) -> Option<LoopTime> {
    operations.iter().filter(|it| !it.tickets.is_empty()).map(|it| it.deadline).min()
}

impl Outbox {
    pub fn new(rng: &mut fastrand::Rng) -> Self {
        Self {
            background: Vec::new(),
            sent: VecDeque::new(),
            sent_operations: 0,
            sent_late_charges: 0,
            is_urgent: false,
            due: None,
            last_poll: SteadyTime::default(),
            last_hurried: SteadyTime::default(),
            // Ids start at random, because a new worker may get answers that were meant for an old
            // one. They stay small enough to be exact in the script's doubles.
            last_receipt: Receipt { worker: rng.u64(..), slot: 0, id: rng.u64(..1 << 52) },
            free_slots: Vec::new(),
        }
    }

    pub fn has_waiting_request(&self) -> bool {
        self.sent.iter().any(|sent| sent.deadline.is_some())
    }

    pub fn demand(&self) -> Demand {
        let awaited = self.sent.iter().filter(|sent| sent.deadline.is_some());
        let mut tickets =
            awaited.flat_map(|sent| &sent.operations).filter_map(|it| it.tickets.first());
        if tickets.any(|ticket| ticket.transaction == TransactionId::Enforced) {
            Demand::PausedRequest
        } else if self.sent.is_empty() {
            Demand::Nothing
        } else {
            Demand::Answers
        }
    }

    /// Whether a request of this client is waiting for one of the oldest `messages` messages.
    pub fn has_request_of(&self, client: Digest, messages: usize) -> bool {
        let operations = self.sent.iter().take(messages).flat_map(|sent| &sent.operations);
        let mut awaited = operations.filter(|operation| !operation.tickets.is_empty());
        awaited.any(|operation| operation.charges.iter().any(|it| it.counter.client == client))
    }

    pub fn send(
        &mut self,
        operations: Vec<Operation>,
        transport: &mut dyn Transport,
        policy: Digest,
        now: Moment,
        redis_now: RedisTime,
    ) {
        let mut rest = operations.into_iter().peekable();
        while rest.peek().is_some() {
            let (mut operations, mut answer_size) = (Vec::new(), ANSWER_OVERHEAD);
            while let Some(operation) = rest.next_if(|next| {
                operations.is_empty()
                    || operations.len() < MESSAGE_OPERATIONS
                        && answer_size + next.answer_size() <= MESSAGE_ANSWER_SIZE
            }) {
                answer_size += operation.answer_size();
                operations.push(operation);
            }
            let receipt = self.next_receipt();
            let takes = operations.iter().filter(|operation| operation.verb == Verb::Take);
            let time_left = takes.map(|operation| operation.deadline.since(now.loop_time)).max();
            transport.send(Message {
                id: receipt.id,
                deadline: time_left.map_or(SteadyTime::NEVER, |time_left| now.steady + time_left),
                operations: operations.len() as u64,
                answer_size: answer_size as u64,
                has_refunds: operations.iter().any(|operation| operation.verb == Verb::Refund),
                encoded: wire::encode(policy, receipt, &operations, redis_now),
            });
            self.sent_operations += operations.len();
            self.sent_late_charges += late_charges(&operations);
            let deadline = first_deadline(&operations);
            self.sent.push_back(Sent {
                receipt,
                operations,
                at: now.steady,
                deadline,
                has_abandoned: false,
            });
        }
    }

    fn next_receipt(&mut self) -> Receipt {
        self.last_receipt.id += 1;
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.last_receipt.slot = self.last_receipt.slot.wrapping_add(1);
            self.last_receipt.slot
        });
        Receipt { slot, ..self.last_receipt }
    }

    /// If the message `may_still_run`, its slot is not reused. Redis would find a newer receipt
    /// there, and skip the message.
    pub fn remove(&mut self, index: usize, may_still_run: bool) -> Option<Vec<Operation>> {
        let Sent { receipt, operations, .. } = self.sent.remove(index)?;
        self.sent_operations -= operations.len();
        self.sent_late_charges -= late_charges(&operations);
        if !may_still_run {
            self.free_slots.push(receipt.slot);
        }
        Some(operations)
    }
}
