//! The sweep and eviction, racing with requests and with each other.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::host::Switching::AtRecordsAnd;
use crate::race::{Proxy, explore};

const HOURLY_LIMIT: u64 = 6;

/// Each client has two entries in one page: an hourly one, and a slight one of this window.
fn two_entries_each(slight_window: &str, max_memory: &str) -> Value {
    let limits = json!([
        {"limit": HOURLY_LIMIT, "window": "1h"},
        {"limit": 1_000, "window": slight_window},
    ]);
    json!({"max_memory": max_memory, "rules": [{"name": "api", "key": "query:user", "limits": limits}]})
}

fn target(user: u64) -> String {
    format!("/?user={user}")
}

/// Gives each client one request.
fn filled(policy: &Value, clients: u64) -> Proxy {
    let proxy = Proxy::new(policy);
    let mut worker = proxy.worker();
    (0..clients).for_each(|user| assert_eq!(worker.send(&target(user), 1), 1));
    drop(worker);
    proxy
}

/// Races housekeeping with the requests of a client whose page it rewrites.
fn assert_no_request_is_lost_to_a_tick(proxy: Proxy, clients: u64) {
    let trial = proxy.copy();
    let rewritten = trial.host.written_by(|| _ = trial.worker().tick());
    let mut worker = trial.worker();
    let pages = (0..clients)
        .map(|user| (user, trial.host.written_by(|| _ = worker.send(&target(user), 1))));
    let (user, page) = { pages }.find(|(_, page)| !page.is_disjoint(&rewritten)).unwrap();
    let page = Arc::new(page);

    explore(60, move || {
        let proxy = proxy.copy();
        proxy.race(3, AtRecordsAnd(page.clone()), move |number, worker| match number {
            0 => worker.tick(),
            _ => worker.send(&target(user), 2),
        });
        assert_eq!(proxy.worker().send(&target(user), HOURLY_LIMIT), HOURLY_LIMIT - 5);
    });
}

#[test]
fn the_sweep_loses_no_request() {
    let mut proxy = filled(&two_entries_each("1s", "1MiB"), 600);
    proxy.now += 10_000;
    assert_no_request_is_lost_to_a_tick(proxy, 600);
}

#[test]
fn eviction_loses_no_request() {
    let mut proxy = filled(&two_entries_each("1d", "1MiB"), 1_820);
    proxy.policy = two_entries_each("1d", "64KiB").to_string();
    assert!(proxy.copy().worker().tick() > 0, "the table is not full");
    assert_no_request_is_lost_to_a_tick(proxy, 1_820);
}

#[test]
fn workers_that_make_room_together_spare_the_used_up() {
    const CLIENTS: u64 = 3_560;
    let policy = |max_memory| {
        let slight =
            json!({"match": {"path": "/slight"}, "limits": {"limit": 100, "window": "1h"}});
        let limits = json!({"limit": 1, "window": "1h"});
        let rule =
            json!({"name": "api", "key": "query:user", "limits": limits, "overrides": slight});
        json!({"max_memory": max_memory, "rules": [rule]})
    };
    let used_up = CLIENTS * 3 / 4;
    let mut proxy = filled(&policy("1MiB"), used_up);
    let mut worker = proxy.worker();
    (used_up..CLIENTS).for_each(|user| _ = worker.send(&format!("/slight?user={user}"), 1));
    drop(worker);
    proxy.policy = policy("64KiB").to_string();

    explore(12, move || {
        let proxy = proxy.copy();
        let evicted = proxy.race(3, AtRecordsAnd(Arc::default()), |_, worker| worker.tick());
        assert!(evicted.iter().sum::<u64>() > 0, "the table is not full");
        assert!(proxy.host.page_bytes() <= 64 << 10);
        let mut later = proxy.worker();
        assert_eq!((0..used_up).map(|user| later.send(&target(user), 1)).sum::<u64>(), 0);
    });
}
