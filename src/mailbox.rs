//! A queue that only one worker reads.
//!
//! The host cannot delete a queue, so a new one for each policy push would leak. Instead, queues are
//! numbered. A worker reserves a free number, and frees it when the worker ends.

use crate::digest::Digest;
use crate::host::{Host, QueueId, Queues};
use crate::store::{Key, update_record};
use crate::time::{Micros, SteadyTime};

/// A reservation expires after this long, in case its worker has died.
const RESERVE_FOR: Micros = Micros::from_millis(60_000);
const RENEW_EVERY: Micros = Micros::from_millis(10_000);

pub struct Mailbox<H: Host + Queues> {
    host: H,
    /// Unique to this mailbox, and never 0.
    owner: u64,
    reserved: Option<(u16, QueueId)>,
    renewed: SteadyTime,
}

impl<H: Host + Queues> Mailbox<H> {
    pub fn new(host: H, random: u64) -> Self {
        Self { host, owner: random | 1, reserved: None, renewed: SteadyTime::default() }
    }

    /// Reserves a number for this long, unless another mailbox has it.
    fn reserve(&self, number: u16, duration: Micros) -> bool {
        let (key, now) = (Key::new(Digest::of(b"\0mailboxes"), number), self.host.steady_clock());
        update_record(&self.host, &key, |[owner, expires]| {
            let is_available = *owner == self.owner || SteadyTime(*expires) <= now;
            if is_available {
                (*owner, *expires) = (self.owner, (now + duration).0);
            }
            is_available
        })
    }

    /// Where to send messages for this worker.
    pub fn queue(&mut self) -> QueueId {
        if let Some((_, queue)) = self.reserved {
            return queue;
        }
        let number = (0..u16::MAX).find(|&number| self.reserve(number, RESERVE_FOR));
        let number = number.unwrap_or(u16::MAX);
        let queue = self.host.register_queue(&format!("tidegate/mailbox/{number}"));
        self.reserved = Some((number, queue));
        queue
    }

    pub fn receive(&mut self) -> Option<Vec<u8>> {
        self.host.dequeue(self.reserved?.1)
    }

    /// Keeps the reservation alive. Call it at least every few seconds.
    pub fn renew(&mut self) {
        let Some((number, _)) = self.reserved else { return };
        let now = self.host.steady_clock();
        if now >= self.renewed + RENEW_EVERY {
            self.renewed = now;
            self.reserved = self.reserved.filter(|_| self.reserve(number, RESERVE_FOR));
        }
    }
}

impl<H: Host + Queues> Drop for Mailbox<H> {
    fn drop(&mut self) {
        if let Some((number, _)) = self.reserved {
            self.reserve(number, Micros::ZERO);
        }
    }
}
