//! Each algorithm, allowed and rejected.

use serde_json::json;

use crate::Row;
use crate::common::load::{Reply, Traffic};
use crate::contest::Turn;
use crate::cost::Cost;
use crate::policies::{AMPLE, TIGHT, daily, one_limit, with};

pub fn rows() -> Vec<Row> {
    let ample = |changes| Cost::allowed(one_limit(with(daily(AMPLE), changes))).at_most(1.2);
    let tight = |algorithm| {
        Cost::rejected(one_limit(with(daily(TIGHT), json!({"algorithm": algorithm})))).at_most(1.2)
    };
    let each_second = |limit, changes| {
        let policy = one_limit(with(json!({"limit": limit, "window": "1s"}), changes));
        Cost::allowed(policy).reply(Reply::allowed(limit))
    };
    let log = |limit| each_second(limit, json!({"algorithm": "sliding_log"}));
    vec![
        ample(json!({"align": "first_request"})).row("fixed_window, first_request"),
        ample(json!({"align": "staggered"})).row("fixed_window, staggered"),
        ample(json!({"window": "month"})).row("fixed_window, month"),
        log(500).traffic(Traffic::clients(1_000)).at_most(1.2).row("sliding_log, 1,000 clients"),
        // A whole window of traffic first, so that the log is at its longest.
        Cost { long_turn: Some(Turn::milliseconds(1_000, 50)), ..log(1_000_000) }
            .at_most(1.5)
            .row("sliding_log of 1,000,000"),
        tight("sliding_log").at_most(0.95).row("sliding_log, rejected, one client"),
        tight("sliding_log")
            .traffic(Traffic::clients(10_000))
            .row("sliding_log, rejected, 10,000 clients"),
        ample(json!({"algorithm": "sliding_counter"})).row("sliding_counter"),
        ample(json!({"algorithm": "token_bucket"})).row("token_bucket"),
        each_second(1_000, json!({"algorithm": "leaky_bucket", "max_delay": "1s"}))
            .traffic(Traffic::clients(1_000))
            .at_most(1.2)
            .row("leaky_bucket, 1,000 clients"),
        Cost::allowed(one_limit(json!({"algorithm": "concurrency", "limit": 1_000})))
            .reply(Reply::allowed(1_000))
            .at_most(1.5)
            .row("concurrency"),
    ]
}
