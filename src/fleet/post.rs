//! What workers send each other: messages for Redis on one shared queue, and answers to mailboxes.

use super::wire::Encoded;
use crate::host::QueueId;
use crate::time::{Micros, Millis};
use crate::varint;

/// Some of one worker's operations.
#[derive(Debug)]
pub struct Message {
    pub id: u64,
    pub reply_to: QueueId,
    /// After this nobody is waiting for it, and it is not to be sent.
    pub deadline: Micros,
    pub operations: u64,
    pub encoded: Encoded,
}

impl Message {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Encoded { key_count, keys, numbers } = &self.encoded;
        let mut bytes = Vec::with_capacity(48 + keys.len() + numbers.len());
        let head = [
            self.id,
            self.reply_to.into(),
            self.deadline,
            self.operations,
            *key_count as u64,
            keys.len() as u64,
        ];
        head.into_iter().for_each(|number| varint::push(&mut bytes, number));
        bytes.extend_from_slice(keys);
        bytes.extend_from_slice(numbers);
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let [id, reply_to, deadline, operations, key_count, keys] =
            [(); 6].map(|()| varint::take(&mut bytes, u64::MAX));
        let (keys, numbers) = bytes.split_at_checked(keys as usize)?;
        let encoded = Encoded {
            key_count: key_count as usize,
            keys: keys.to_vec(),
            numbers: numbers.to_vec(),
        };
        Some(Self { id, reply_to: reply_to as QueueId, deadline, operations, encoded })
    }
}

/// What became of a message.
#[derive(Clone, Copy, Debug)]
pub enum Fate<'a> {
    /// The script's answer, and Redis's clock.
    Answered(&'a [u8], Millis),
    /// Its deadline passed in the queue.
    NeverSent,
    /// It may or may not have been applied.
    Unknown,
}

impl<'a> Fate<'a> {
    pub fn to_bytes(self, id: u64) -> Vec<u8> {
        let (kind, now, answer): (_, _, &[u8]) = match self {
            Self::Answered(answer, now) => (0, now, answer),
            Self::NeverSent => (1, 0, &[]),
            Self::Unknown => (2, 0, &[]),
        };
        let mut bytes = Vec::with_capacity(24 + answer.len());
        [id, kind, now].into_iter().for_each(|number| varint::push(&mut bytes, number));
        bytes.extend_from_slice(answer);
        bytes
    }

    pub fn from_bytes(mut bytes: &'a [u8]) -> (u64, Self) {
        match [(); 3].map(|()| varint::take(&mut bytes, u64::MAX)) {
            [id, 0, now] => (id, Self::Answered(bytes, now)),
            [id, 1, _] => (id, Self::NeverSent),
            [id, ..] => (id, Self::Unknown),
        }
    }
}
