//! Slots for requests in flight.

use serde_json::json;

use crate::proxy::*;
use crate::seeds::{for_seeds, index};
use crate::test;

fn slots(most: u64, workers: usize) -> Proxy {
    Proxy::on(Default::default(), policy(limit("concurrency", most, ""), json!({})), workers, 0)
}

#[test]
fn a_slot_comes_back_however_its_request_ends() {
    let mut proxy = slots(2, 2);
    let [aborted, reset, rejected] = [(); 3].map(|()| proxy.open(&from("ann")));
    let reply = proxy.close(rejected, OK);
    assert_eq!((reply.status, reply.retry_after(), reply.remaining()), (429, 1, 0));
    assert_eq!(proxy.burst(&from("ann"), 2), 0);

    proxy.abort(aborted);
    assert_eq!(proxy.burst(&from("ann"), 2), 1);
    proxy.close(reset, Answer(503, None));
    assert_eq!(proxy.burst(&from("ann"), 2), 1);
}

#[test]
fn a_dead_workers_slot_lapses_within_thirty_seconds_and_a_live_ones_does_not() {
    for age in [0, 7, 8, 9, 100] {
        let mut proxy = slots(2, 2);
        let [doomed, _alive] = [(); 2].map(|()| proxy.open(&from("ann")));
        proxy.idle(age);
        proxy.kill(doomed.worker);
        assert_eq!(proxy.burst(&from("ann"), 2), 0);
        proxy.idle(30);
        assert_eq!(proxy.burst(&from("ann"), 2), 1, "killed after {age} s");
    }
}

#[test]
fn a_busy_client_does_not_keep_a_dead_workers_slot_alive() {
    let mut proxy = slots(2, 1);
    proxy.open(&from("ann"));
    proxy.kill(0);
    for _ in 0..30 {
        assert_eq!(proxy.send(&from("ann")).status, 200);
        proxy.idle(1);
    }
    assert_eq!(proxy.burst(&from("ann"), 3), 2);
}

#[test]
fn live_requests_keep_their_slots_when_the_clock_steps() {
    for stepped_to in [0, 2 * HOUR] {
        let mut proxy = slots(2, 2);
        assert_eq!(proxy.at(HOUR).burst(&from("ann"), 2), 2);
        proxy.idle(1);
        proxy.at(stepped_to).idle(40);
        assert_eq!(proxy.burst(&from("ann"), 2), 0, "stepped to {stepped_to}");
    }
}

#[test]
fn a_request_takes_one_slot_whatever_it_costs() {
    let limits = json!([limit("concurrency", 2, ""), limit("fixed_window", 100, "1m")]);
    let mut proxy = Proxy::new(policy(limits, json!({"cost": 10})));
    assert_eq!(proxy.burst(&from("ann"), 3), 2);
}

#[test]
fn slots_agree_with_a_list_of_open_requests() {
    for_seeds(12, |rng| {
        let most = rng.u64(1..6);
        let mut proxy = slots(most, 3);
        let mut open: Vec<(u8, Exchange)> = Vec::new();
        for _ in 0..300 {
            match rng.u8(..20) {
                0 => proxy.idle(rng.u64(..20)),
                1 => proxy.now -= rng.u64(..2 * SECOND),
                2..9 if !open.is_empty() => proxy.abort(open.remove(index(rng, open.len())).1),
                _ => {
                    let user = rng.u8(..2);
                    let in_flight = open.iter().filter(|(other, _)| *other == user).count() as u64;
                    let exchange = proxy.open(&from(user));
                    assert_eq!(exchange.admitted(), in_flight < most);
                    if exchange.admitted() && rng.bool() {
                        open.push((user, exchange));
                    } else {
                        let remaining = most.saturating_sub(in_flight + 1);
                        assert_eq!(proxy.close(exchange, OK).remaining(), remaining);
                    }
                }
            }
        }
        open.into_iter().for_each(|(_, exchange)| proxy.abort(exchange));
        proxy.idle(30);
        assert_eq!(proxy.store.page_bytes(), 0);
    });
}
