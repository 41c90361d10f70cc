//! The table's size: what clients take, what bounds it, and what comes back.

use serde_json::{Value, json};

use crate::proxy::*;
use crate::store::{PAGES, Store, is_page};
use crate::test;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// What the default `max_memory` holds without dropping anything, less each page's first byte.
const DEFAULT_ROOM: u64 = 64 * MIB * 9 / 10 - PAGES as u64;

fn capped(limits: Value, max_memory: u64) -> Value {
    with(policy(limits, json!({})), json!({"max_memory": format!("{}KiB", max_memory / KIB)}))
}

/// Windows of this many seconds and up, so that one request makes many entries.
fn many_windows(shortest: u64, count: u64) -> impl Iterator<Item = Value> {
    (shortest..shortest + count)
        .map(|seconds| json!({"limit": 5, "window": seconds, "align": "first_request"}))
}

fn bytes_for_each(proxy: &Proxy, clients: u64) -> u64 {
    let pages = proxy.store.dump().iter().filter(|(key, _)| is_page(key)).count() as u64;
    (proxy.store.page_bytes() - pages).div_ceil(clients)
}

#[test]
fn a_million_fixed_windows_fit_the_default() {
    let mut proxy =
        Proxy::new(policy(limit("fixed_window", 1_000_000, "1h"), json!({"cost": 999_999})));
    assert_eq!(proxy.crowd("/", 0..2_000), 2_000);
    assert!(bytes_for_each(&proxy, 2_000) * 1_000_000 < DEFAULT_ROOM);
}

#[test]
fn a_hundred_thousand_logs_of_a_hundred_fit_the_default() {
    for (window, span) in [("1m", MINUTE), ("1d", DAY), ("366d", 366 * DAY)] {
        let mut proxy = Proxy::new(policy(limit("sliding_log", 100, window), json!({})));
        for request in 0..100 {
            assert_eq!(proxy.at(request * span / 100).crowd("/", 0..10), 10);
        }
        assert!(bytes_for_each(&proxy, 10) * 100_000 < DEFAULT_ROOM, "{window}");
    }
}

#[test]
fn a_logs_memory_follows_the_requests_and_not_the_limit() {
    let mut proxy = Proxy::new(policy(limit("sliding_log", 100_000, "1d"), json!({})));
    assert_eq!(proxy.crowd("/", 0..10_000), 10_000);
    assert!(bytes_for_each(&proxy, 10_000) <= 24);
}

#[test]
fn nothing_live_is_dropped_below_ninety_percent() {
    let mut proxy =
        Proxy::on(Store::default(), capped(limit("fixed_window", 9, "1h"), 128 * KIB), 8, 0);
    let mut clients = 0;
    while proxy.store.page_bytes() < 128 * KIB * 9 / 10 {
        clients += proxy.crowd("/", clients..clients + 1);
        assert!(clients < 128 * KIB / 8, "the table has stopped growing");
    }
    proxy.idle(130);
    assert_eq!(proxy.take_events().evicted, 0);
    assert!((0..clients).all(|user| proxy.send(&from(user)).remaining() == 7));
}

#[test]
fn a_small_table_stays_within_its_budget_on_many_workers() {
    for (workers, algorithm) in [1, 3, 16, 64].into_iter().zip(WINDOWED) {
        let policy = capped(limit(algorithm, 5, "1h"), 64 * KIB);
        let mut proxy = Proxy::on(Store::default(), policy, workers, 0);
        assert_eq!(proxy.crowd("/", 0..6_000), 6_000);
        let peak = proxy.store.take_peak();
        assert!((64 * KIB * 9 / 10..=64 * KIB).contains(&peak), "{peak} on {workers} workers");
        assert!(proxy.take_events().evicted > 2_000);
    }
}

#[test]
fn growing_logs_stay_within_the_budget() {
    let cost = json!({"cost": 1u64 << 40});
    let policy =
        with(policy(limit("sliding_log", 1 << 49, "366d"), cost), json!({"max_memory": "64KiB"}));
    let mut proxy = Proxy::new(policy);
    for day in 0..200 {
        assert_eq!(proxy.at(day * DAY).crowd("/", 0..36), 36);
    }
    assert!(proxy.store.take_peak() <= 64 * KIB);
    assert!(proxy.take_events().evicted > 0);
}

#[test]
fn a_large_table_stays_within_its_budget_among_expiring_entries() {
    // Brief entries leave a few expired ones in every sample, though too few to make room.
    let limits = many_windows(3_600, 12).chain(many_windows(1, 4)).collect();
    let mut proxy = Proxy::on(Store::default(), capped(limits, 8 * MIB), 4, 0);
    for batch in 0..480 {
        proxy.at(batch * SECOND).crowd("/", batch * 100..(batch + 1) * 100);
    }
    let peak = proxy.store.take_peak();
    assert!((8 * MIB * 9 / 10..=8 * MIB).contains(&peak), "{peak}");
    assert!(proxy.take_events().evicted > 20_000);
    let with_padding: usize = proxy.store.dump().iter().map(|(_, page)| page.len()).sum();
    assert!(with_padding as u64 <= 8 * MIB * 5 / 4, "{with_padding}");
}

#[test]
fn a_lowered_budget_is_reached_without_traffic_and_then_kept() {
    let limits: Value = many_windows(3_600, 4).collect();
    let mut proxy = Proxy::new(capped(limits.clone(), MIB));
    assert_eq!(proxy.burst(&from("ann"), 5), 5);
    proxy.crowd("/", 0..6_000);
    assert!(proxy.store.page_bytes() > 400 * KIB);

    proxy.reload(capped(limits, 64 * KIB));
    proxy.idle(10);
    proxy.store.take_peak();
    assert!(proxy.store.page_bytes() >= 64 * KIB * 85 / 100, "far more was dropped than needed");
    proxy.crowd("/", 6_000..6_500);
    assert!(proxy.store.take_peak() <= 64 * KIB);
    assert_eq!(proxy.send(&from("ann")).status, 429);
}

#[test]
fn the_sweep_empties_a_table_that_nobody_touches() {
    let limits = WINDOWED.into_iter().chain(["concurrency"]).map(|it| limit(it, 2, "10s"));
    let ban = json!({"ban": {"after": 2, "within": "10s", "for": "10s"}, "count": {"status": 401}});
    let mut proxy = Proxy::new(policy(limits.collect(), ban));
    for user in 0..400 {
        for _ in 0..user % 5 {
            proxy.exchange(&from(user), Answer(401, None));
        }
    }
    proxy.tick();
    assert_eq!(proxy.take_events().size, Some(proxy.store.page_bytes()));
    assert!(proxy.store.page_bytes() > 20 * KIB);

    proxy.idle(5 * 60);
    let events = proxy.take_events();
    assert_eq!((proxy.store.page_bytes(), events.size, events.evicted), (0, Some(0), 0));
}

#[test]
fn the_hosts_keys_are_a_fixed_set() {
    let mut proxy = Proxy::new(capped(limit("fixed_window", 5, "1m"), 64 * KIB));
    for minute in 0..4 {
        proxy.reload(capped(limit("fixed_window", 5, &format!("{}m", minute + 1)), 64 * KIB));
        proxy.at(minute * MINUTE).crowd("/", minute * 2_000..(minute + 1) * 2_000);
    }
    let stored = proxy.store.dump();
    // With one prefix, only the page number is left to vary.
    assert!(stored.iter().all(|(key, _)| key.0[..12] == stored[0].0.0[..12]));
    let records: Vec<_> = stored.iter().filter(|(key, _)| !is_page(key)).collect();
    assert!(
        records.len() <= 8 && records.iter().all(|(_, value)| value.len() <= 64),
        "{records:?}"
    );
}

#[test]
fn requests_that_are_not_counted_store_nothing() {
    let rules = [rule("open", limit("sliding_log", 5, "1m")), rule("shut", json!({"limit": 0}))];
    let mut proxy = Proxy::new(json!({"rules": rules}));
    assert_eq!(proxy.crowd("/", 0..200), 0);
    assert_eq!(proxy.store.take_peak(), 0);
}
