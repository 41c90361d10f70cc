//! Whatever comes back from Redis is read or refused, and never panics.

use tidegate::algorithm::{Algorithm, Align, Limit, MAX_USED, RefundToken, Window};
use tidegate::digest::Digest;
use tidegate::fleet::batching::resp::{self, Failure};
use tidegate::fleet::{Operation, Verb, wire};
use tidegate::limiter::{Charge, Counter, Role};
use tidegate::time::{Clock, END_OF_TIME, Millis, Timestamp};

use crate::proxy::{MINUTE, START};
use crate::seeds::{damage, for_seeds, pick};
use crate::test;

const REPLY: &[u8] = b"*3\r\n:1735689600000\r\n$4\r\na\r\nb\r\n$0\r\n\r\n";

#[test]
fn a_reply_is_read_whole_or_not_at_all() {
    let with_auth = [b"+OK\r\n", REPLY, b"+OK\r\n"].concat();
    for reply in [resp::parse(REPLY, false).unwrap(), resp::parse(&with_auth, true).unwrap()] {
        assert_eq!((reply.now.0, reply.answers), (Timestamp(START), vec![&b"a\r\nb"[..], b""]));
    }
    for length in 0..REPLY.len() {
        assert!(matches!(resp::parse(&REPLY[..length], false), Err(Failure::Other(_))), "{length}");
    }
}

#[test]
fn absurd_lengths_and_times_are_refused() {
    for number in ["-1", "4294967296", "4398046511104000", "18446744073709551615", "1e3", ""] {
        let replies = [format!("*{number}\r\n:1\r\n"), format!("*2\r\n:1\r\n${number}\r\n\r\n")];
        for reply in replies {
            assert!(resp::parse(reply.as_bytes(), false).is_err(), "{reply:?}");
        }
    }
    assert!(resp::parse(b"*1\r\n:18446744073709551615\r\n", false).is_err());
}

#[test]
fn a_damaged_reply_gives_a_short_printable_cause_or_a_time_in_range() {
    let originals =
        [REPLY, b"-NOSCRIPT none\r\n", b"-MOVED 1 \xff\x1b[2J\r\n", b"HTTP/1.1 400 Bad\r\n\r\n"];
    for_seeds(10_000, |rng| {
        let mut bytes = [pick(rng, &[&b""[..], b"+OK\r\n"]), pick(rng, &originals)].concat();
        (0..rng.u8(1..4)).for_each(|_| damage(rng, &mut bytes));
        match resp::parse(&bytes, rng.bool()) {
            Ok(reply) => assert!(reply.now.0 <= END_OF_TIME),
            Err(Failure::NoScript) => assert!(bytes.windows(9).any(|code| code == b"-NOSCRIPT")),
            Err(Failure::Other(cause)) => {
                let is_printable = cause.bytes().all(|byte| (b' '..=b'~').contains(&byte));
                assert!(is_printable && cause.len() < 1_000, "{cause:?}");
            }
        }
    });
}

/// A request of two clients, and a refund, which has no answer.
fn operations() -> [Operation; 2] {
    let limit =
        Limit::new(Algorithm::SlidingCounter, 9, Window::Span(Millis(MINUTE)), Align::Clock);
    let charge = |client: &[u8]| {
        let (client, clock) = (Digest::of(client), Clock::Redis);
        let counter = Counter { rule: 0, client, role: Role::Limit, limit, clock, shadow: false };
        Charge::new(counter, 1, RefundToken::default())
    };
    [
        Operation::background(Verb::Take, vec![charge(b"ann"), charge(b"bob")]),
        Operation::background(Verb::Refund, vec![charge(b"ann")]),
    ]
}

fn answer() -> Vec<u8> {
    let numbers = [START, 2, START - MINUTE, 7, START, 300, 0, 1, 5, 0];
    let mut packed = Vec::new();
    rmp::encode::write_array_len(&mut packed, numbers.len() as u32).unwrap();
    numbers.iter().for_each(|&number| _ = rmp::encode::write_uint(&mut packed, number).unwrap());
    packed
}

#[test]
fn an_answer_must_fit_its_operations_exactly() {
    let (operations, answer) = (operations(), answer());
    let (applied, results) = wire::decode(&operations, &answer).unwrap();
    assert_eq!(applied.0, Timestamp(START));
    assert_eq!(
        results[0].snapshots[0][..],
        [(Timestamp(START - MINUTE), 7), (Timestamp(START), 300)]
    );
    assert_eq!((results[0].allowed, &results[0].granted[..]), (1, &[5, 0][..]));

    for length in 0..answer.len() {
        assert!(wire::decode(&operations, &answer[..length]).is_none(), "{length}");
    }
    assert!(wire::decode(&operations, &[&answer[..], &[0]].concat()).is_none());
}

#[test]
fn a_damaged_answer_is_refused_or_stays_in_range() {
    let (operations, mut accepted) = (operations(), 0);
    for_seeds(10_000, |rng| {
        let mut bytes = answer();
        (0..rng.u8(1..3)).for_each(|_| damage(rng, &mut bytes));
        let Some((_, results)) = wire::decode(&operations, &bytes) else { return };
        accepted += 1;
        let [take, _] = &results[..] else { panic!("{results:?}") };
        assert_eq!((take.snapshots.len(), take.granted.len()), (2, 2));
        assert!(take.granted.iter().all(|&permits| permits <= MAX_USED));
        for &(time, amount) in take.snapshots.iter().flatten() {
            assert!(time <= END_OF_TIME && amount <= MAX_USED);
        }
    });
    assert!(accepted > 100, "the damage is too crude to get past the parser");
}
