//! The queue on which a proxy's workers leave their messages for the next call.

use serde::{Deserialize, Serialize};

use crate::fleet::shared_record::to_bytes;
use crate::fleet::transport::{Delivery, MAX_ANSWER_SIZE, Message};
use crate::fleet::wire::RECEIPT_LIFE;
use crate::host::{QueueId, Queues};
use crate::time::{Micros, SteadyTime};

/// A message is sent again only while Redis would still have its receipt.
const RESEND_FOR: Micros = Micros::from_millis(RECEIPT_LIFE.0 - 5_000);

/// The most that is kept through an outage. Each policy push leaves its workers' messages here.
const MAX_OPERATIONS: u64 = 65_536;

#[derive(Serialize, Deserialize)]
pub struct Queued {
    pub message: Message,
    /// The mailbox of the worker that sent it.
    pub reply_to: QueueId,
    /// When it was first in a call that Redis may have run.
    pub first_sent: Option<SteadyTime>,
}

/// The messages of one call.
#[derive(Default)]
pub struct Batch {
    pub messages: Vec<Queued>,
    pub operations: u64,
    /// Messages may have been left for the next call.
    pub is_full: bool,
}

pub struct SharedQueue<Q> {
    queues: Q,
    name: String,
    id: Option<QueueId>,
}

impl<Q: Queues> SharedQueue<Q> {
    pub fn new(queues: Q, name: String) -> Self {
        Self { queues, name, id: None }
    }

    fn id(&mut self) -> QueueId {
        *self.id.get_or_insert_with(|| self.queues.register_queue(&self.name))
    }

    /// The shared state must then be told that there are messages.
    pub fn push(&mut self, queued: &Queued) {
        let (id, encoded) = (self.id(), &queued.message.encoded);
        self.queues.enqueue(id, &to_bytes(queued, 32 + encoded.keys.len() + encoded.numbers.len()));
    }

    /// The next message that is still worth sending in a call that will end at `answered`.
    fn pop(&mut self, answered: SteadyTime) -> Option<Queued> {
        let id = self.id();
        loop {
            let Ok(queued) = postcard::from_bytes::<Queued>(&self.queues.dequeue(id)?) else {
                continue;
            };
            match queued.first_sent {
                None if queued.message.deadline < answered => {
                    self.deliver(&queued, &Delivery::NeverSent)
                }
                Some(sent) if sent + RESEND_FOR < answered => {
                    self.deliver(&queued, &Delivery::Lost)
                }
                _ => return Some(queued),
            }
        }
    }

    /// Takes about `operations` operations for a call that will end at `answered`.
    ///
    /// Envoy half-closes the connection when it has sent a call. Redis then drops whatever it cannot
    /// write at once, which is everything past about 80 KB. So the size of the reply is limited too.
    pub fn take_batch(&mut self, operations: u64, answered: SteadyTime) -> Batch {
        let (mut batch, mut answer_size) = (Batch::default(), 0);
        while !batch.is_full
            && let Some(queued) = self.pop(answered)
        {
            batch.operations += queued.message.operations;
            answer_size += queued.message.answer_size;
            batch.messages.push(queued);
            batch.is_full = batch.operations >= operations || answer_size >= MAX_ANSWER_SIZE as u64;
        }
        batch
    }

    /// During an outage, drops the messages that are out of date or past the bound. It also moves
    /// those of failed calls back to the front, because a slot must be taken before it is released.
    pub fn tidy(&mut self, now: SteadyTime) {
        let (mut sent, mut unsent) = (Vec::new(), Vec::new());
        while let Some(queued) = self.pop(now) {
            if queued.first_sent.is_some() { &mut sent } else { &mut unsent }.push(queued);
        }
        let mut operations = 0;
        for queued in sent.iter().chain(&unsent) {
            operations += queued.message.operations;
            if operations <= MAX_OPERATIONS {
                self.push(queued);
            } else {
                self.deliver(queued, &Delivery::Lost);
            }
        }
    }

    /// Tells the worker that sent a message what became of it.
    pub fn deliver(&self, queued: &Queued, delivery: &Delivery) {
        let size = queued.message.answer_size as usize;
        self.queues.enqueue(queued.reply_to, &to_bytes(&(queued.message.id, delivery), size));
    }
}
