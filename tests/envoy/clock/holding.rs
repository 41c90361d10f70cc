//! Held requests stay held while the clock stands still, so they can be counted.

use super::Clock;
use crate::http2::{Streams, many_streams};
use crate::prelude::*;

fn one_worker(rules: impl IntoIterator<Item = Value>) -> (Clock, Envoy, Streams) {
    let clock = Clock::stopped();
    let envoy = many_streams(clock.drive(Config::with_policy(policy(rules)))).workers(1).start();
    let streams = Streams::open(&envoy);
    (clock, envoy, streams)
}

fn drip(limit: u64, window: &str, max_delay: &str) -> Value {
    json!({"limit": limit, "window": window, "algorithm": "leaky_bucket", "max_delay": max_delay})
}

#[test]
fn a_bucket_holds_what_fits_in_max_delay_and_says_when_the_rest_would() {
    let bucket = drip(1, "10s", "25s").with(json!({"algorithm": "token_bucket", "burst": 3}));
    for (limit, at_once) in [(drip(1, "10s", "25s"), 1), (bucket, 3)] {
        let (clock, envoy, mut streams) = one_worker([rule("r", limit)]);
        streams.begin("r", "a", 10);
        assert_eq!(passed(&streams.finish(8)), at_once);
        assert_rejected(&envoy.send(&call("r", "a")), "r", 5..=5);
        clock.set(4);
        assert_rejected(&envoy.send(&call("r", "a")), "r", 1..=1);
        clock.set(5);
        streams.begin("r", "a", 1);
        wait_until("it to be held too", || envoy.stat("http.main.downstream_rq_active") == 3);
        clock.set(30);
        assert_eq!(passed(&streams.finish(3)), 3);
        envoy.expect_metric("rule.r.delayed", 3);
    }
}

#[track_caller]
fn expect_overflow(streams: &mut Streams, passing: usize, rejected: usize) {
    let responses = streams.finish(passing + rejected);
    assert_eq!(passed(&responses), passing);
    assert!(
        responses
            .iter()
            .all(|response| response.status == 200 || response.number("retry-after") >= 1)
    );
}

#[test]
fn a_worker_holds_a_thousand_requests_of_one_client_and_ten_thousand_in_all() {
    let (clock, envoy, mut streams) =
        one_worker([rule("r", json!([drip(100, "1s", "30s"), hourly(2000)]))]);
    streams.begin("r", 0, 1101);
    expect_overflow(&mut streams, 1, 100);
    (1..10).for_each(|user| streams.begin("r", user, 1001));
    expect_overflow(&mut streams, 9, 0);
    streams.begin("r", "late", 51);
    expect_overflow(&mut streams, 1, 50);

    clock.set(60);
    assert_eq!(passed(&streams.finish(10_000)), 10_000);
    envoy.push_policy(policy([rule("r", hourly(2000))]));
    assert_eq!(quota(&envoy.send(&call("r", 0))), (2000, 998), "those turned away used up nothing");
}

#[test]
fn clients_that_leave_make_room_for_others_to_be_held() {
    let jitter = json!({"jitter": {"fraction": 1, "max_delay": "30s"}});
    let (clock, envoy, mut streams) = one_worker([rule("r", hourly(5000)).with(jitter)]);
    let expect_active =
        |count| wait_until("the streams", || envoy.stat("http.main.downstream_rq_active") == count);
    streams.begin("r", "a", 1050);
    streams.finish(50);
    drop(streams);
    expect_active(0);

    let mut streams = Streams::open(&envoy);
    streams.begin("r", "a", 1001);
    streams.finish(1);
    clock.set(31);
    assert!(passed(&streams.finish(1000)) >= 999);
}
