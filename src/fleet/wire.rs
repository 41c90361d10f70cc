//! The encoding of what workers send to the Redis script, and of its answers.
//!
//! A message is one MessagePack array of numbers, and a list of Redis keys: first its receipt, then
//! one for each charge. The array starts with the message's id and its number of keys, and the
//! operations follow. An operation is its verb, its number of identical requests, its number of
//! groups, and the groups. A group holds one client's charges: a lease's id, the permits wanted, the
//! number of charges, and nine numbers for each charge (see `push_charge`).
//!
//! The answer is another array, which starts with the time. For each `Take` or `Force`, it holds a
//! snapshot for each charge, how many requests were allowed, and the permits granted to each group.
//! For a `LateCharge`, it holds one snapshot. A snapshot is a number of pairs, and then each pair's
//! time and amount.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::batching::resp;
use super::{Operation, Verb};
use crate::algorithm::{
    Algorithm, Align, MAX_USED, SLOT_LIFE, Snapshot, Window, merge_span, window_end,
};
use crate::digest::Digest;
use crate::limiter::{Charge, Role, same_client};
use crate::time::{DAY, END_OF_TIME, Millis, RedisTime, Timestamp};

/// The script, after a line that gives it the constants that it shares with this crate.
pub static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    format!(
        "local SLOT_LIFE, RECEIPT_LIFE, MAX_USED, END_OF_TIME = {}, {}, {MAX_USED}, {}\n{}",
        SLOT_LIFE.0,
        RECEIPT_LIFE.0,
        END_OF_TIME.0,
        include_str!("script.lua")
    )
});

/// How long the script remembers that it has applied a message.
pub const RECEIPT_LIFE: Millis = Millis(60_000);

/// The most bytes that MessagePack takes for a number.
const NUMBER_SIZE: usize = 9;

impl Operation {
    /// The charges that the answer has a snapshot for, if they are sent.
    fn charges_with_snapshots(&self) -> &[Charge] {
        match self.verb {
            Verb::Take | Verb::Force => &self.charges,
            Verb::LateCharge => &self.charges[..1],
            _ => &[],
        }
    }

    /// The most bytes that its answer can take.
    pub fn answer_size(&self) -> usize {
        answer_size(self.charges_with_snapshots())
    }
}

/// The most bytes that the answer to a request with these charges can take.
pub fn answer_size(charges: &[Charge]) -> usize {
    let pairs = |charge: &Charge| match charge.counter.limit.algorithm() {
        Algorithm::FixedWindow | Algorithm::Concurrency => 1,
        Algorithm::SlidingLog => 3,
        _ => 2,
    };
    let snapshots: usize = charges.iter().map(|charge| 1 + 2 * NUMBER_SIZE * pairs(charge)).sum();
    snapshots + 3 + NUMBER_SIZE * charges.chunk_by(same_client).count()
}

/// Where the script notes that it has applied a message. A worker reuses a slot once its message has
/// been answered, so it needs only as many keys as it has messages under way.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub worker: u64,
    pub slot: u32,
    /// The message's id, which is higher than those of the worker's earlier ones.
    pub id: u64,
}

/// Each proxy counts its overdraft by itself.
fn is_sent(charge: &&Charge) -> bool {
    charge.counter.role != Role::Overdraft
}

/// Operations as the script reads them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Encoded {
    pub key_count: usize,
    /// As RESP bulk strings.
    #[serde(with = "serde_bytes")]
    pub keys: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub numbers: Vec<u8>,
}

/// `now` need only be within ten days of Redis's clock.
pub fn encode(
    policy: Digest,
    receipt: Receipt,
    operations: &[Operation],
    now: RedisTime,
) -> Encoded {
    let mut numbers = Vec::with_capacity(2 + operations.len() * 15);
    numbers.extend([receipt.id, 0]);
    let mut encoded = Encoded {
        key_count: 1,
        keys: Vec::with_capacity((1 + operations.len()) * 54),
        numbers: Vec::new(),
    };
    let mut receipt_key = key(policy, receipt.slot.into(), receipt.worker);
    receipt_key[15..23].copy_from_slice(b"receipt:");
    resp::push_bulk(&mut encoded.keys, &receipt_key);
    for operation in operations {
        numbers.extend([
            operation.verb as u64,
            operation.requests as u64,
            operation.charges.chunk_by(same_client).count() as u64,
        ]);
        for group in operation.charges.chunk_by(same_client) {
            let lease =
                operation.leases.iter().find(|lease| lease.client == group[0].counter.client);
            let (id, wanted) = lease.map_or((0, 0), |lease| (lease.id.into(), lease.wanted));
            numbers.extend([id, wanted, group.iter().filter(is_sent).count() as u64]);
            for charge in group.iter().filter(is_sent) {
                push_charge(&mut numbers, charge, now.0);
                resp::push_bulk(
                    &mut encoded.keys,
                    &key(policy, charge.counter.client.high, charge.counter.tag()),
                );
                encoded.key_count += 1;
            }
        }
    }
    numbers[1] = encoded.key_count as u64;
    let mut packed = rmp::encode::ByteBuf::with_capacity(numbers.len() * 3);
    _ = rmp::encode::write_array_len(&mut packed, numbers.len() as u32);
    numbers.iter().for_each(|&number| _ = rmp::encode::write_uint(&mut packed, number));
    Encoded { numbers: packed.into_vec(), ..encoded }
}

/// The 1 is the version of what the key holds. The braces keep a policy in one hash slot.
fn key(policy: Digest, high: u64, low: u64) -> [u8; 47] {
    let mut key = *b"tg1:{--------}:--------------------------------";
    let mut write_hex = |end: usize, digits: usize, number: u64| {
        for digit in 0..digits {
            key[end - 1 - digit] = b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15];
        }
    };
    write_hex(13, 8, policy.low);
    write_hex(31, 16, high);
    write_hex(47, 16, low);
    key
}

fn push_charge(numbers: &mut Vec<u64>, charge: &Charge, now: Timestamp) {
    let (limit, client) = (&charge.counter.limit, charge.counter.client);
    let phase = |span: Millis, boundary: Timestamp| (span - boundary.phase(span)).0 % span.0;
    // The script subtracts 1 from the setting, so that 0 can stand for a window that has no phase.
    let (span, setting) = match (limit.algorithm(), limit.window()) {
        (Algorithm::FixedWindow, _) if limit.align() == Align::FirstRequest => (limit.span(), 0),
        // The script knows no calendar. Around the nearest boundary, it can treat months as windows
        // that are as long as the month after that boundary.
        (Algorithm::FixedWindow, Window::Month) => {
            let boundary = window_end(limit, client, now - DAY * 14);
            let span = window_end(limit, client, boundary).since(boundary);
            (span, phase(span, boundary) + 1)
        }
        (Algorithm::FixedWindow, _) => {
            (limit.span(), phase(limit.span(), window_end(limit, client, now)) + 1)
        }
        (Algorithm::SlidingLog, _) => (limit.span(), merge_span(limit).0 + 1),
        _ => (limit.span(), limit.max_delay.0 + 1),
    };
    numbers.extend([
        limit.algorithm() as u64,
        charge.counter.role as u64,
        limit.limit,
        limit.capacity(),
        span.0,
        setting,
        charge.amount,
        charge.record.token.0,
        limit.is_refundable.into(),
    ]);
}

/// What the script said of one operation.
#[derive(Debug, Default)]
pub struct OperationResult {
    /// Empty for charges that were not sent.
    pub snapshots: SmallVec<Snapshot, 2>,
    /// How many of its requests were allowed. They are the first ones.
    pub allowed: usize,
    /// For each group.
    pub granted: SmallVec<u64, 2>,
}

/// When the message was applied and a result for each operation, or `None` if the answer does not
/// fit them.
pub fn decode(
    operations: &[Operation],
    mut answer: &[u8],
) -> Option<(RedisTime, Vec<OperationResult>)> {
    rmp::decode::read_array_len(&mut answer).ok()?;
    let mut next = |most: u64| {
        rmp::decode::read_int::<u64, _>(&mut answer).ok().filter(|&number| number <= most)
    };
    let applied = RedisTime(Timestamp(next(END_OF_TIME.0)?));
    let mut results = Vec::with_capacity(operations.len());
    for operation in operations {
        let mut result = OperationResult::default();
        for charge in operation.charges_with_snapshots() {
            let mut snapshot = Snapshot::new();
            for _ in 0..if is_sent(&charge) { next(3)? } else { 0 } {
                snapshot.push((Timestamp(next(END_OF_TIME.0)?), next(MAX_USED)?));
            }
            result.snapshots.push(snapshot);
        }
        if matches!(operation.verb, Verb::Take | Verb::Force) {
            result.allowed = next(operation.requests as u64)? as usize;
            for _ in operation.charges.chunk_by(same_client) {
                result.granted.push(next(MAX_USED)?);
            }
        }
        results.push(result);
    }
    answer.is_empty().then_some((applied, results))
}
