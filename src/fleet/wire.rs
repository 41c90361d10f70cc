//! What workers say to the Redis script, and what it answers.
//!
//! A message is one MessagePack array of numbers, with a key for each line. An operation is its
//! verb and a count of groups. A group, one client's lines, is a lease's id, the permits wanted, and
//! a count of lines. A line is eight numbers: see `push_line`.
//!
//! The answer is another array. For each `Take` or `Force` it holds each line's snapshot (a count of
//! pairs, then each time and amount), whether the request was admitted, and the permits granted to
//! each group.

use smallvec::SmallVec;

use super::{Ticket, resp};
use crate::algorithm::{Algorithm, Align, MAX_USED, Window, merge_span, window_end};
use crate::digest::Digest;
use crate::limiter::{Line, Role, same_counters};
use crate::time::{DAY, END_OF_TIME, Micros, Millis, next_month};

pub const SCRIPT: &str = include_str!("script.lua");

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
    pub leases: SmallVec<[LeaseRequest; 1]>,
    /// The request that is waiting for the answer.
    pub ticket: Option<Ticket>,
    pub made: Micros,
}

impl Operation {
    pub fn new(verb: Verb, lines: Vec<Line>, made: Micros) -> Self {
        Self { verb, lines, leases: SmallVec::new(), ticket: None, made }
    }
}

/// Overdraft is each proxy's own business.
fn is_sent(line: &&Line) -> bool {
    line.role != Role::Overdraft
}

/// Operations as the script reads them.
#[derive(Debug, Default)]
pub struct Encoded {
    pub key_count: usize,
    /// As RESP bulk strings.
    pub keys: Vec<u8>,
    pub numbers: Vec<u8>,
}

/// `now` need only be within ten days of Redis's clock.
pub fn encode(policy: Digest, operations: &[Operation], now: Millis) -> Encoded {
    let mut numbers = Vec::with_capacity(operations.len() * 13);
    let mut encoded =
        Encoded { keys: Vec::with_capacity(operations.len() * 54), ..Encoded::default() };
    for operation in operations {
        numbers.extend([
            operation.verb as u64,
            operation.lines.chunk_by(same_counters).count() as u64,
        ]);
        for group in operation.lines.chunk_by(same_counters) {
            let lease = operation.leases.iter().find(|lease| lease.client == group[0].client);
            let (id, wanted) = lease.map_or((0, 0), |lease| (lease.id.into(), lease.wanted));
            numbers.extend([id, wanted, group.iter().filter(is_sent).count() as u64]);
            for line in group.iter().filter(is_sent) {
                push_line(&mut numbers, line, now);
                resp::push_bulk(&mut encoded.keys, &key(policy, line));
                encoded.key_count += 1;
            }
        }
    }
    let mut packed = rmp::encode::ByteBuf::with_capacity(numbers.len() * 3);
    _ = rmp::encode::write_array_len(&mut packed, numbers.len() as u32);
    numbers.iter().for_each(|&number| _ = rmp::encode::write_uint(&mut packed, number));
    Encoded { numbers: packed.into_vec(), ..encoded }
}

/// The 1 is the version of what the key holds. The braces keep a policy in one hash slot.
fn key(policy: Digest, line: &Line) -> [u8; 47] {
    let mut key = *b"tg1:{--------}:--------------------------------";
    let mut write_hex = |end: usize, digits: usize, number: u64| {
        for digit in 0..digits {
            key[end - 1 - digit] = b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15];
        }
    };
    write_hex(13, 8, policy.low);
    write_hex(31, 16, line.client.high);
    write_hex(47, 16, line.tag());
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
            let boundary = next_month(now.saturating_sub(14 * DAY));
            let span = next_month(boundary) - boundary;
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
    ]));
}

/// Amounts that, added at these times, would rebuild a counter as it was before an operation.
pub type Snapshot = SmallVec<[(Millis, u64); 3]>;

/// What the script said of one `Take` or `Force`.
#[derive(Debug, Default)]
pub struct Reading {
    /// One for each line; empty for those that were not sent.
    pub snapshots: SmallVec<[Snapshot; 2]>,
    pub admitted: bool,
    /// For each group.
    pub granted: SmallVec<[u64; 2]>,
}

/// A reading for each operation, or `None` if the answer does not fit them.
pub fn decode(operations: &[Operation], mut answer: &[u8]) -> Option<Vec<Reading>> {
    rmp::decode::read_array_len(&mut answer).ok()?;
    let mut next = |most: u64| {
        rmp::decode::read_int::<u64, _>(&mut answer).ok().filter(|&number| number <= most)
    };
    let mut readings = Vec::with_capacity(operations.len());
    for operation in operations {
        let mut reading = Reading::default();
        if matches!(operation.verb, Verb::Take | Verb::Force) {
            for line in &operation.lines {
                let pairs = if is_sent(&line) { next(3)? } else { 0 };
                let snapshot = (0..pairs).map(|_| Some((next(END_OF_TIME)?, next(MAX_USED + 1)?)));
                reading.snapshots.push(snapshot.collect::<Option<_>>()?);
            }
            reading.admitted = next(1)? == 1;
            reading.granted = operation
                .lines
                .chunk_by(same_counters)
                .map(|_| next(MAX_USED))
                .collect::<Option<_>>()?;
        }
        readings.push(reading);
    }
    answer.is_empty().then_some(readings)
}
