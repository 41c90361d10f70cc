//! Random traffic through whole policies. Every reply must be what the models add up to.

use fastrand::Rng;
use serde_json::{Value, json};
use tidegate::algorithm::{Algorithm, Align, Limit, Quota, Verdict, Window};
use tidegate::time;

use super::model::Model;
use crate::proxy::*;
use crate::seeds::{for_seeds, index, pick};
use crate::test;

const USERS: usize = 3;

/// One limit of a rule, with a model for each client.
struct Modelled {
    written: Value,
    models: Vec<Model>,
    /// Whether only a 401 stays counted.
    counts_failures: bool,
}

impl Modelled {
    fn any(rng: &mut Rng, windows: &[Millis], clients: usize, counts_failures: bool) -> Self {
        use Algorithm::*;
        let choice = index(rng, WINDOWED.len());
        let algorithm = [FixedWindow, SlidingLog, SlidingCounter, TokenBucket][choice];
        let (most, span) = (rng.u64(4..14), pick(rng, windows));
        let modelled = Limit::new(algorithm, most, Window::Span(time::Millis(span)), Align::Clock);
        Self {
            written: limit(WINDOWED[choice], most, &format!("{span}ms")),
            models: (0..clients).map(|_| Model::new(modelled)).collect(),
            counts_failures,
        }
    }

    fn of(&mut self, user: usize) -> &mut Model {
        let client = user % self.models.len();
        &mut self.models[client]
    }
}

/// The reply's headers must describe one of these limits, whichever way a tie is broken.
fn assert_describes(reply: &Reply, candidates: impl Iterator<Item = (u64, Quota)>) {
    let expected: Vec<_> = candidates
        .map(|(limit, quota)| (limit, quota.remaining, (quota.reset.0 - START).div_ceil(SECOND)))
        .collect();
    assert!(expected.contains(&reply.quota()), "{:?} is not in {expected:?}", reply.quota());
}

#[test]
fn replies_agree_with_the_models_of_all_their_limits() {
    for_seeds(60, |rng| {
        let (counts_failures, costs_vary) = (rng.bool(), rng.bool());
        let mut limits = [
            Modelled::any(rng, &[300, SECOND], USERS, counts_failures),
            Modelled::any(rng, &[2_500, 10 * SECOND], USERS, counts_failures),
            Modelled::any(rng, &[700, 3 * SECOND], 1, false),
        ];
        let mut each = rule("each", json!([limits[0].written, limits[1].written]));
        let mut all = with(rule("all", limits[2].written.clone()), json!({"key": []}));
        if counts_failures {
            each["count"] = json!({"status": 401});
        }
        if costs_vary {
            each["cost"] = json!({"from": "header:x-cost", "default": 1});
            all["cost"] = each["cost"].clone();
        }
        let mut proxy = Proxy::new(json!({"rules": [each, all]}));

        for _ in 0..150 {
            proxy.now += pick(rng, &[0, 0, 1, 20, 99, 100, 250, 700]);
            if rng.u8(..8) == 0 {
                proxy.tick();
            }
            let (user, now) = (index(rng, USERS), proxy.now);
            let cost = if costs_vary { rng.u64(1..5) } else { 1 };
            let status = pick(rng, &[200, 401]);
            let reply = proxy.exchange(&costing(cost, &user.to_string()), Answer(status, None));

            let verdicts = limits.each_mut().map(|limit| limit.of(user).verdict(cost, now));
            let worst = verdicts.into_iter().max().unwrap();
            if worst == Verdict::Pass {
                for limit in &mut limits {
                    let id = limit.of(user).add(cost, now);
                    if limit.counts_failures && status != 401 {
                        limit.of(user).refund(id, cost, now);
                    }
                }
            }
            let quotas =
                limits.each_mut().map(|it| (it.of(user).capacity(), it.of(user).quota(now)));
            if let Verdict::Wait(wait) = worst {
                assert_eq!((reply.status, reply.retry_after()), (429, wait.0.div_ceil(SECOND)));
                let longest = quotas.into_iter().zip(verdicts).filter(|(_, it)| *it == worst);
                assert_describes(&reply, longest.map(|(quota, _)| quota));
            } else {
                assert_eq!(reply.status, status);
                let least = quotas.iter().map(|(_, quota)| quota.remaining).min();
                assert_describes(
                    &reply,
                    quotas.into_iter().filter(|(_, it)| Some(it.remaining) == least),
                );
            }
        }
    });
}
