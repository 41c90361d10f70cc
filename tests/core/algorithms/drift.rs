//! A bucket that is kept from filling hands out exactly its rate.

use tidegate::algorithm::{Algorithm, Align, Limit, Window};
use tidegate::time;

use super::counter::Counter;
use crate::proxy::{DAY, SECOND, START};
use crate::seeds::for_seeds;
use crate::test;

fn drain_for_a_day(per_second: u64) {
    for_seeds(1, |rng| {
        let limit = Limit::new(
            Algorithm::TokenBucket,
            per_second,
            Window::Span(time::Millis(SECOND)),
            Align::Clock,
        );
        let (mut counter, mut taken, mut elapsed) = (Counter::default(), 0, 0);
        while elapsed <= DAY {
            let due = per_second + elapsed * per_second / SECOND - taken;
            assert!(!counter.admit(&limit, due + 1, START + elapsed), "ahead at {elapsed} ms");
            assert!(counter.admit(&limit, due, START + elapsed), "behind at {elapsed} ms");
            taken += due;
            elapsed += rng.u64(500..850);
        }
    });
}

#[test]
fn seven_a_second() {
    drain_for_a_day(7);
}

#[test]
fn a_million_a_second() {
    drain_for_a_day(1_000_000);
}
