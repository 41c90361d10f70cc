//! A worker's operations on their way to Redis.

use std::collections::VecDeque;

use super::answers::first_deadline;
use super::post::Message;
use super::wire::{self, Operation, Receipt, Verb};
use crate::digest::Digest;
use crate::host::QueueId;
use crate::time::{Micros, Millis};

/// Small enough that a batch can be cut near its limits.
const MESSAGE_OPERATIONS: usize = 64;
const MESSAGE_ANSWER_SIZE: usize = 4 << 10;

/// The time, and the heads of the answer's array and of the string that holds it.
const ANSWER_OVERHEAD: usize = 24;

pub struct Posted {
    pub receipt: Receipt,
    pub operations: Vec<Operation>,
    /// On the steady clock.
    pub at: Micros,
    /// When the first of its requests stops waiting, on the turn clock.
    pub deadline: Option<Micros>,
    pub has_abandoned: bool,
}

pub struct Outbox {
    /// Operations that must reach Redis however long that takes.
    pub notes: Vec<Operation>,
    pub posted: VecDeque<Posted>,
    pub posted_operations: usize,
    /// Those of them that came from the backlog.
    pub posted_charges: usize,
    /// Somebody is waiting on an operation that has not been posted.
    pub is_urgent: bool,
    /// When the others are posted, if there are any.
    pub due: Option<Micros>,
    pub last_poll: Micros,
    /// When a refund was last posted between polls.
    pub last_hurried: Micros,
    /// Has the highest id and slot so far.
    last_receipt: Receipt,
    free_slots: Vec<u32>,
}

/// What all the messages of one post have in common.
pub struct Envelope {
    pub policy: Digest,
    pub reply_to: QueueId,
    pub steady: Micros,
    pub turn: Micros,
    pub redis_now: Millis,
}

fn charges(operations: &[Operation]) -> usize {
    operations.iter().filter(|operation| operation.verb == Verb::Charge).count()
}

impl Outbox {
    pub fn new(rng: &mut fastrand::Rng) -> Self {
        Self {
            notes: Vec::new(),
            posted: VecDeque::new(),
            posted_operations: 0,
            posted_charges: 0,
            is_urgent: false,
            due: None,
            last_poll: 0,
            last_hurried: 0,
            // A mailbox may get answers for its last tenant, so ids start at random. They stay exact as doubles.
            last_receipt: Receipt { worker: rng.u64(..), slot: 0, id: rng.u64(..1 << 52) },
            free_slots: Vec::new(),
        }
    }

    pub fn has_waiting_request(&self) -> bool {
        self.posted.iter().any(|posted| posted.deadline.is_some())
    }

    pub fn has_paused_request(&self) -> bool {
        let asks = self.posted.iter().filter(|posted| posted.deadline.is_some());
        asks.flat_map(|posted| &posted.operations)
            .any(|ask| ask.tickets.first().is_some_and(|ticket| ticket.tab == 0))
    }

    /// Whether any of the oldest `messages` that are posted has a request of this client.
    pub fn asks_about(&self, client: Digest, messages: usize) -> bool {
        let operations = self.posted.iter().take(messages).flat_map(|posted| &posted.operations);
        let mut asks = operations.filter(|ask| !ask.tickets.is_empty());
        asks.any(|ask| ask.lines.iter().any(|line| line.client == client))
    }

    /// Puts operations into messages for `send`, and keeps them until they are answered.
    pub fn post(
        &mut self,
        operations: Vec<Operation>,
        envelope: &Envelope,
        send: &mut dyn FnMut(&Message),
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
            let asks = operations.iter().filter(|operation| operation.verb == Verb::Take);
            let time_left = asks.map(|ask| ask.deadline.saturating_sub(envelope.turn)).max();
            send(&Message {
                id: receipt.id,
                reply_to: envelope.reply_to,
                deadline: time_left.map_or(Micros::MAX, |time_left| envelope.steady + time_left),
                first_sent: 0,
                operations: operations.len() as u64,
                answer_size: answer_size as u64,
                has_refunds: operations.iter().any(|operation| operation.verb == Verb::GiveBack),
                encoded: wire::encode(envelope.policy, receipt, &operations, envelope.redis_now),
            });
            self.posted_operations += operations.len();
            self.posted_charges += charges(&operations);
            let deadline = first_deadline(&operations);
            self.posted.push_back(Posted {
                receipt,
                operations,
                at: envelope.steady,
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

    /// The slot of a message that may yet be applied is not reused, or Redis would take it for an old one.
    pub fn remove(&mut self, index: usize, is_settled: bool) -> Option<Vec<Operation>> {
        let Posted { receipt, operations, .. } = self.posted.remove(index)?;
        self.posted_operations -= operations.len();
        self.posted_charges -= charges(&operations);
        if is_settled {
            self.free_slots.push(receipt.slot);
        }
        Some(operations)
    }
}
