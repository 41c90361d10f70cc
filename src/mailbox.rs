//! A queue of a worker's own: for answers from other workers, and for waking itself.
//!
//! The host cannot delete a queue, so workers rent numbered ones, and a number comes free when its
//! tenant has gone.

use crate::digest::Digest;
use crate::host::{Host, QueueId};
use crate::store::{Key, update_record};
use crate::time::Micros;

const RENT_PERIOD: Micros = 60_000_000;

pub struct Mailbox<H: Host> {
    host: H,
    /// Unique to this worker and policy, and never 0.
    tenant: u64,
    rented: Option<(u16, QueueId)>,
    woken: bool,
}

impl<H: Host> Mailbox<H> {
    pub fn new(host: H, random: u64) -> Self {
        Self { host, tenant: random | 1, rented: None, woken: false }
    }

    /// Takes or keeps a number until the given time, unless somebody else has it.
    fn rent(&self, number: u16, until: Micros) -> bool {
        let now = self.host.steady_clock();
        update_record(
            &self.host,
            &Key::new(Digest::of(b"\0mailboxes"), number),
            |[tenant, paid_until]| {
                let available = *tenant == self.tenant || *paid_until <= now;
                if available {
                    (*tenant, *paid_until) = (self.tenant, until);
                }
                available
            },
        )
    }

    pub fn queue(&mut self) -> QueueId {
        if let Some((_, queue)) = self.rented {
            return queue;
        }
        let until = self.host.steady_clock() + RENT_PERIOD;
        let number = (0..u16::MAX).find(|&number| self.rent(number, until)).unwrap_or(u16::MAX);
        let queue = self.host.register_queue(&format!("tidegate/mailbox/{number}"));
        self.rented = Some((number, queue));
        queue
    }

    /// Has the host call this worker back as soon as its event loop turns.
    pub fn wake(&mut self) {
        if !std::mem::replace(&mut self.woken, true) {
            let queue = self.queue();
            self.host.enqueue(queue, &[]);
        }
    }

    /// The next message, leaving out the empty ones that `wake` sends.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        self.woken = false;
        let (_, queue) = self.rented?;
        std::iter::from_fn(|| self.host.dequeue(queue)).find(|message| !message.is_empty())
    }

    pub fn renew(&mut self) {
        let until = self.host.steady_clock() + RENT_PERIOD;
        if self.rented.is_some_and(|(number, _)| !self.rent(number, until)) {
            self.rented = None;
        }
    }
}

impl<H: Host> Drop for Mailbox<H> {
    fn drop(&mut self) {
        if let Some((number, _)) = self.rented {
            self.rent(number, 0);
        }
    }
}
