//! Sliding logs at and above the largest limit that is kept exactly.

use std::collections::VecDeque;

use serde_json::json;
use tidegate::algorithm::{Algorithm, Align, Limit, Window};
use tidegate::time;

use super::counter::Counter;
use crate::proxy::*;
use crate::seeds::{for_seeds, pick};
use crate::test;

#[test]
fn a_merged_log_is_never_early_and_at_most_a_thousandth_late() {
    for_seeds(8, |rng| {
        let span = pick(rng, &[999, 1_001, 2_999, MINUTE, DAY]);
        let most = pick(rng, &[1_001, 2_500, 1 << 40]);
        let limit =
            Limit::new(Algorithm::SlidingLog, most, Window::Span(time::Millis(span)), Align::Clock);
        let (mut counter, mut now) = (Counter::default(), START);
        let mut log = VecDeque::new();
        let (mut rejected, late) = (0, span / 1_000);
        for _ in 0..4_000 {
            now += rng.u64(..=span.div_ceil(600));
            while log.front().is_some_and(|&(at, _, _)| at + span + late < now) {
                log.pop_front();
            }
            let cost = rng.u64(1..=most / 300);
            let lingering = log.iter().take_while(|&&(at, _, _)| at + span < now);
            let lingering: u64 = lingering.map(|&(_, cost, _)| cost).sum();
            let at_most: u64 = log.iter().map(|&(_, cost, _)| cost).sum();

            let used = counter.meter(&limit, now).used();
            assert!((at_most - lingering..=at_most).contains(&used), "{used} of {limit:?}");
            let rejects = counter.meter(&limit, now).verdict(cost).rejects();
            assert_eq!(rejects, used + cost > most);
            if rejects {
                rejected += 1;
            } else {
                log.push_back((now, cost, counter.add(&limit, cost, now)));
            }
            if rng.u8(..50) == 0
                && let Some((_, cost, token)) = log.remove(log.len().saturating_sub(3))
            {
                counter.refund(&limit, cost, token, now);
            }
        }
        assert!(rejected > 0, "the limit was never reached");
    });
}

#[test]
fn a_log_of_a_thousand_is_exact_to_the_millisecond() {
    let mut proxy = Proxy::new(policy(limit("sliding_log", 1_000, "1d"), json!({})));
    let times = || (0..1_000).map(|request| request * 3);
    assert!(times().all(|time| proxy.at(time).burst(&from("ann"), 1) == 1));
    for time in times() {
        assert_eq!(proxy.at(DAY + time).burst(&from("ann"), 1), 0);
        assert_eq!(proxy.at(DAY + time + 1).burst(&from("ann"), 1), 1);
    }
}

#[test]
fn a_log_of_a_million_stays_small() {
    let mut proxy = Proxy::new(policy(limit("sliding_log", 1_000_000, "1h"), json!({})));
    for request in 0..12_000 {
        assert_eq!(proxy.at(request * 500).burst(&from("ann"), 1), 1);
    }
    assert!(proxy.store.take_peak() < 5_000);
}

#[test]
fn a_full_log_survives_a_large_correction_to_every_request() {
    let cost = json!({"cost": {"from": "response_header:x-cost", "default": 1}});
    let overrides =
        json!([{"match": {"path": "/big"}, "limits": limit("sliding_log", 1 << 49, "30d")}]);
    let settings = with(cost, json!({"overrides": overrides}));
    let mut proxy = Proxy::new(policy(limit("sliding_log", 1_000, "30d"), settings));
    let open: Vec<_> = (1..=1_000).map(|n| proxy.at(n * 10 * MINUTE).open(&from("ann"))).collect();
    for exchange in open {
        proxy.now += 10 * MINUTE;
        proxy.close(exchange, Answer(200, Some("500000000000")));
    }
    let reply = proxy.exchange(&to("/big", "ann"), OK);
    assert_eq!(reply.remaining(), (1 << 49) - 1_000 * 500_000_000_000 - 1);
    proxy.assert_retry_after_is_least(&from("ann"));
    assert_eq!(proxy.take_events().damaged_pages, 0);
}
