//! What workers say to the Redis script, and what it answers.
//!
//! A message is one MessagePack array of numbers. Its keys are its receipt, then one for each line.
//! It starts with its id and its count of keys. An operation is its verb, a count of identical
//! requests, and a count of groups. A group, one client's lines, is a lease's id, the permits
//! wanted, and a count of lines. A line is nine numbers: see `push_line`.
//!
//! The answer is another array, which starts with the time. For each `Take` or `Force` it holds each
//! line's snapshot (a count of pairs, then each time and amount), how many requests were admitted,
//! and the permits granted to each group. For a `Charge` it holds one snapshot.

use smallvec::SmallVec;

use super::{Ticket, resp};
use crate::algorithm::{Algorithm, Align, MAX_USED, Window, merge_span, window_end};
use crate::digest::Digest;
use crate::limiter::{Line, Role, same_counters};
use crate::time::{DAY, END_OF_TIME, Micros, Millis};

pub const SCRIPT: &str = include_str!("script.lua");

/// How long the script remembers that it has applied a message.
pub const RECEIPT_LIFE: Micros = 60_000_000;

/// The most bytes that MessagePack takes for a number.
const NUMBER_SIZE: usize = 9;

/// The numbers are known to the script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Charge all the lines, or none.
    Take = 1,
    /// Charge a request that has been admitted on overdraft.
    Force = 2,
    Add = 3,
    GiveBack = 4,
    /// End a lease; the lines' amount is what was not spent.
    Return = 5,
    /// Keep a holder's slots, and restore them if Redis has lost them.
    Renew = 6,
    /// Add to one counter what a proxy admitted by itself.
    Charge = 7,
}

#[derive(Clone, Copy, Debug)]
pub struct LeaseRequest {
    pub client: Digest,
    pub id: u32,
    pub wanted: u64,
}

#[derive(Debug)]
pub struct Operation {
    pub verb: Verb,
    pub lines: Vec<Line>,
    pub leases: SmallVec<LeaseRequest, 1>,
    /// How many identical requests it stands for.
    pub requests: usize,
    /// One for each request, until they stop waiting.
    pub tickets: SmallVec<Ticket, 1>,
    /// On the steady clock.
    pub made: Micros,
    /// When its requests stop waiting, on the turn clock.
    pub deadline: Micros,
    /// Its requests have been decided without it.
    pub is_abandoned: bool,
    /// Set if Redis has rejected it once already: when it may be sent again, on the turn clock.
    pub retry_at: Option<Micros>,
    /// For each line, what the proxy's copy held when this was posted.
    pub used_when_posted: SmallVec<u64, 2>,
}

impl Operation {
    pub fn new(verb: Verb, lines: Vec<Line>, made: Micros) -> Self {
        Self {
            verb,
            lines,
            leases: SmallVec::new(),
            requests: 1,
            tickets: SmallVec::new(),
            made,
            deadline: 0,
            is_abandoned: false,
            retry_at: None,
            used_when_posted: SmallVec::new(),
        }
    }

    /// The lines that the answer has a snapshot for, if they are sent.
    fn lines_with_snapshots(&self) -> &[Line] {
        match self.verb {
            Verb::Take | Verb::Force => &self.lines,
            Verb::Charge => &self.lines[..1],
            _ => &[],
        }
    }

    /// The most bytes that its answer can take.
    pub fn answer_size(&self) -> usize {
        answer_size(self.lines_with_snapshots())
    }
}

/// The most bytes that the answer to a request with these lines can take.
pub fn answer_size(lines: &[Line]) -> usize {
    let pairs = |line: &Line| match line.limit.algorithm() {
        Algorithm::FixedWindow | Algorithm::Concurrency => 1,
        Algorithm::SlidingLog => 3,
        _ => 2,
    };
    let snapshots: usize = lines.iter().map(|line| 1 + 2 * NUMBER_SIZE * pairs(line)).sum();
    snapshots + 3 + NUMBER_SIZE * lines.chunk_by(same_counters).count()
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

/// Overdraft is each proxy's own business.
fn is_sent(line: &&Line) -> bool {
    line.role != Role::Overdraft
}

/// Operations as the script reads them.
#[derive(Debug)]
pub struct Encoded {
    pub key_count: usize,
    /// As RESP bulk strings.
    pub keys: Vec<u8>,
    pub numbers: Vec<u8>,
}

/// `now` need only be within ten days of Redis's clock.
pub fn encode(policy: Digest, receipt: Receipt, operations: &[Operation], now: Millis) -> Encoded {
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
            operation.lines.chunk_by(same_counters).count() as u64,
        ]);
        for group in operation.lines.chunk_by(same_counters) {
            let lease = operation.leases.iter().find(|lease| lease.client == group[0].client);
            let (id, wanted) = lease.map_or((0, 0), |lease| (lease.id.into(), lease.wanted));
            numbers.extend([id, wanted, group.iter().filter(is_sent).count() as u64]);
            for line in group.iter().filter(is_sent) {
                push_line(&mut numbers, line, now);
                resp::push_bulk(&mut encoded.keys, &key(policy, line.client.high, line.tag()));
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

fn push_line(numbers: &mut Vec<u64>, line: &Line, now: Millis) {
    let limit = &line.limit;
    let phase = |span: Millis, boundary: Millis| (span - boundary % span) % span;
    // The script takes 1 from a setting, which lets 0 stand for a window with no phase.
    let (span, setting) = match (limit.algorithm(), limit.window()) {
        (Algorithm::FixedWindow, _) if limit.align() == Align::FirstRequest => (limit.span(), 0),
        // Near one boundary, months look like windows as long as the month after it.
        (Algorithm::FixedWindow, Window::Month) => {
            let boundary = window_end(limit, line.client, now.saturating_sub(14 * DAY));
            let span = window_end(limit, line.client, boundary) - boundary;
            (span, phase(span, boundary) + 1)
        }
        (Algorithm::FixedWindow, _) => {
            (limit.span(), phase(limit.span(), window_end(limit, line.client, now)) + 1)
        }
        (Algorithm::SlidingLog, _) => (limit.span(), merge_span(limit) + 1),
        _ => (limit.span(), limit.max_delay + 1),
    };
    let kind = [limit.algorithm() as u64, line.role as u64];
    numbers.extend(kind.into_iter().chain([
        limit.limit,
        limit.capacity(),
        span,
        setting,
        line.amount,
        line.mark,
        limit.is_refundable.into(),
    ]));
}

/// Amounts that, added at these times, would rebuild a counter as it was before an operation.
pub type Snapshot = SmallVec<(Millis, u64), 3>;

/// What the script said of one operation.
#[derive(Debug, Default)]
pub struct Reading {
    /// Empty for lines that were not sent.
    pub snapshots: SmallVec<Snapshot, 2>,
    /// How many of its requests were admitted. They are the first ones.
    pub admitted: usize,
    /// For each group.
    pub granted: SmallVec<u64, 2>,
}

/// When the message was applied and a reading for each operation, or `None` if the answer does not
/// fit them.
pub fn decode(operations: &[Operation], mut answer: &[u8]) -> Option<(Millis, Vec<Reading>)> {
    rmp::decode::read_array_len(&mut answer).ok()?;
    let mut next = |most: u64| {
        rmp::decode::read_int::<u64, _>(&mut answer).ok().filter(|&number| number <= most)
    };
    let applied = next(END_OF_TIME)?;
    let mut readings = Vec::with_capacity(operations.len());
    for operation in operations {
        let mut reading = Reading::default();
        for line in operation.lines_with_snapshots() {
            let mut snapshot = Snapshot::new();
            for _ in 0..if is_sent(&line) { next(3)? } else { 0 } {
                snapshot.push((next(END_OF_TIME)?, next(MAX_USED)?));
            }
            reading.snapshots.push(snapshot);
        }
        if matches!(operation.verb, Verb::Take | Verb::Force) {
            reading.admitted = next(operation.requests as u64)? as usize;
            for _ in operation.lines.chunk_by(same_counters) {
                reading.granted.push(next(MAX_USED)?);
            }
        }
        readings.push(reading);
    }
    answer.is_empty().then_some((applied, readings))
}
