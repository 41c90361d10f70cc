//! Who makes room at the cap. A table of 64 KiB holds about 3,000 fixed windows.

use std::ops::Range;

use serde_json::{Value, json};
use tidegate::limiter::{CopyUpdate, Decision, Limiter, Outcome, RedisCounters};
use tidegate::policy::Policy;
use tidegate::time::{Now, ProxyTime, RedisTime, Timestamp};

use crate::proxy::*;
use crate::store::{Store, is_page};
use crate::test;

/// One request to `/light` uses a hundredth of its limit, one to `/half` a half, and so on.
fn small_table(light_limit: u64) -> Value {
    let hourly = |most| limit("fixed_window", most, "1h");
    let ban = json!({"ban": {"after": 1, "within": "1s", "for": "1h"}});
    json!({"max_memory": "64KiB", "rules": [
        on_path("shadow", hourly(1), json!({"mode": "shadow"})),
        on_path("light", hourly(light_limit), json!({})),
        on_path("half", hourly(2), json!({})),
        on_path("full", hourly(1), json!({})),
        on_path("slot", limit("concurrency", 2, ""), json!({})),
        on_path("ban", limit("fixed_window", 1, "1s"), ban),
    ]})
}

/// The paths `/light`, `/half` and `/full` of [`small_table`], all in one rule.
fn one_rule() -> Value {
    let on = |path: &str, most, window| json!({"match": {"path": path}, "limits": limit("fixed_window", most, window)});
    let overrides = json!({"overrides": [on("/half", 2, "2h"), on("/full", 1, "3h")]});
    with(policy(limit("fixed_window", 100, "1h"), overrides), json!({"max_memory": "64KiB"}))
}

fn crowded_proxy() -> Proxy {
    Proxy::on(Store::default(), small_table(100), 4, 0)
}

/// How many of these clients have lost their one request.
fn forgotten(proxy: &mut Proxy, path: &str, users: Range<u64>) -> usize {
    let is_new = |reply: Reply| reply.status == 200 && reply.remaining() + 1 == reply.quota().0;
    users.filter(|user| is_new(proxy.send(&to(path, user)))).count()
}

#[test]
fn a_flood_frees_no_rejected_client_and_memory_stops_growing() {
    for algorithm in WINDOWED {
        let policy =
            with(policy(limit(algorithm, 3, "1h"), json!({})), json!({"max_memory": "64KiB"}));
        let mut proxy = Proxy::new(policy);
        assert_eq!(proxy.burst(&from("ann"), 3), 3);
        proxy.crowd("/", 0..9_000);
        assert_eq!(proxy.at(SECOND).send(&from("ann")).status, 429, "{algorithm}");
        assert!(proxy.store.take_peak() <= 64 << 10);
    }
}

#[test]
fn shadow_entries_go_before_the_lightest_enforced_ones() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/light", 0..2_700);
    proxy.crowd("/shadow", 0..6_000);
    assert_eq!(forgotten(&mut proxy, "/light", 0..2_700), 0);
}

#[test]
fn a_few_large_entries_make_room_before_many_small_ones_of_a_higher_rank() {
    for (mode, small) in [("shadow", "/light"), ("enforce", "/full")] {
        let mut policy = with(small_table(100), json!({"max_memory": "256KiB"}));
        let settings = json!({"mode": mode, "cost": 1u64 << 36});
        let logs = on_path("logs", limit("sliding_log", 1 << 49, "1h"), settings);
        policy["rules"].as_array_mut().unwrap().push(logs);
        let mut proxy = Proxy::new(policy);
        proxy.crowd(small, 0..9_000);
        for round in 0..130 {
            proxy.at(round * 4 * SECOND).crowd("/logs", 0..100);
        }
        assert!(proxy.take_events().evicted > 0);
        assert_eq!(forgotten(&mut proxy, small, 0..9_000), 0, "{mode}");
    }
}

#[test]
fn those_that_have_used_the_least_share_go_first() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/half", 0..1_000);
    proxy.crowd("/full", 0..1_000);
    proxy.crowd("/light", 0..6_000);
    assert_eq!(forgotten(&mut proxy, "/half", 0..1_000), 0);
    assert_eq!(forgotten(&mut proxy, "/full", 0..1_000), 0);
}

#[test]
fn a_flood_frees_nobody_from_a_table_that_is_mostly_used_up_clients() {
    let mut proxy = Proxy::on(Store::default(), one_rule(), 4, 0);
    proxy.crowd("/full", 0..2_900);
    assert!(proxy.store.page_bytes() < (64 << 10) * 9 / 10);
    proxy.crowd("/light", 0..3_000);
    assert_eq!(forgotten(&mut proxy, "/full", 0..2_900), 0);
}

#[test]
fn bans_and_requests_in_flight_outlast_used_up_clients() {
    let mut proxy = crowded_proxy();
    for _ in 0..2 {
        proxy.crowd("/ban", 0..300);
    }
    proxy.crowd("/slot", 0..300);
    proxy.at(5 * SECOND).crowd("/full", 0..7_000);
    assert_eq!(proxy.crowd("/ban", 0..300), 0);
    assert_eq!(forgotten(&mut proxy, "/slot", 0..300), 0);
}

#[test]
fn a_client_rejected_under_a_lowered_limit_survives_a_flood() {
    let mut proxy = crowded_proxy();
    for _ in 0..3 {
        proxy.crowd("/light", 0..50);
    }
    proxy.reload(small_table(3));
    assert_eq!(proxy.crowd("/light", 0..50), 0);
    proxy.crowd("/half", 0..7_000);
    assert_eq!(proxy.at(SECOND).crowd("/light", 0..50), 0);
}

#[test]
fn a_new_client_is_counted_in_a_table_full_of_higher_ranks() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/full", 0..4_000);
    for user in 0..300 {
        assert_eq!(proxy.burst(&to("/half", user), 3), 2, "client {user}");
    }
}

#[test]
fn expired_entries_make_room_before_live_ones() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/full", 0..2_900);
    proxy.at(HOUR).crowd("/light", 0..2_500);
    assert_eq!(forgotten(&mut proxy, "/light", 0..2_500), 0);
    assert_eq!(proxy.take_events().evicted, 0);
}

/// A monthly `quota` of which one request uses very little, and further rules with these limits.
fn quota_and(max_memory: &str, others: impl IntoIterator<Item = (String, Value)>) -> Value {
    let quota = ("quota".to_owned(), limit("fixed_window", 1_000, "month"));
    let rules = [quota].into_iter().chain(others);
    let rules = rules.map(|(name, limits)| on_path(&name, limits, json!({})));
    json!({"max_memory": max_memory, "rules": Vec::from_iter(rules)})
}

/// The rules `r0`, `r1` and so on, whose entries outrank those of the quota.
fn numbered(count: u64, most: u64) -> impl Iterator<Item = (String, Value)> {
    (0..count).map(move |number| (format!("r{number}"), limit("fixed_window", most, "1h")))
}

/// Fails unless the table has been full, and never over its budget.
#[track_caller]
fn assert_was_full(proxy: &mut Proxy, kib: u64) {
    assert!(proxy.take_events().evicted > 0, "nothing was evicted");
    let peak = proxy.store.take_peak();
    assert!(peak <= kib << 10, "{peak} bytes");
}

#[test]
fn a_flood_on_any_algorithm_evicts_no_counter_of_a_small_rule() {
    let leaky = with(limit("leaky_bucket", 3, "1h"), json!({"max_delay": "1h"}));
    let floods = WINDOWED.into_iter().flat_map(|name| [1, 3].map(|most| limit(name, most, "1h")));
    for (seed, flood) in (0..).zip(floods.chain([leaky, limit("concurrency", 3, "")])) {
        let policy = quota_and("64KiB", [("flood".to_owned(), flood.clone())]);
        let mut proxy = Proxy::on(Store::default(), policy, 1 + 2 * seed as usize, seed);
        proxy.crowd("/quota", 0..500);
        proxy.crowd("/flood", 0..6_000);
        assert_was_full(&mut proxy, 64);
        assert_eq!(forgotten(&mut proxy, "/quota", 0..500), 0, "{flood}");
    }
}

#[test]
fn a_flood_of_bans_evicts_no_counter_of_a_small_rule() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/light", 0..500);
    (0..5_000).for_each(|user| assert_eq!(proxy.burst(&to("/ban", user), 2), 1));
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/light", 0..500), 0);
}

#[test]
fn large_logs_and_small_counters_are_weighed_by_their_bytes() {
    let mut policy = quota_and("64KiB", []);
    let logs = on_path("logs", limit("sliding_log", 200 << 36, "1h"), json!({"cost": 1u64 << 36}));
    policy["rules"].as_array_mut().unwrap().push(logs);
    let fill_logs = |proxy: &mut Proxy, clients| {
        (0..130).for_each(|round| _ = proxy.at(round * 4 * SECOND).crowd("/logs", 0..clients));
    };

    let mut proxy = Proxy::new(policy.clone());
    proxy.crowd("/quota", 0..1_400);
    fill_logs(&mut proxy, 100);
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..1_400), 0);

    policy["rules"][0]["limits"]["limit"] = 1.into();
    let mut proxy = Proxy::new(policy);
    fill_logs(&mut proxy, 20);
    assert!((16 << 10..32 << 10).contains(&proxy.store.page_bytes()));
    proxy.crowd("/quota", 0..6_000);
    assert_was_full(&mut proxy, 64);
    assert!((0..20).all(|user| proxy.send(&to("/logs", user)).remaining() == 69 << 36));
}

#[test]
fn a_rule_just_under_an_even_split_loses_nothing_even_if_it_grows_during_the_flood() {
    for (seed, workers, most) in [(0, 1, 3), (1, 2, 1), (2, 4, 3), (3, 7, 1), (4, 16, 3)] {
        let mut proxy =
            Proxy::on(Store::default(), quota_and("64KiB", numbered(1, most)), workers, seed);
        proxy.crowd("/quota", 0..1_400);
        for step in 0..220 {
            proxy.crowd("/r0", step * 29..(step + 1) * 29);
            proxy.crowd("/quota", 1_400 + step..1_401 + step);
            proxy.idle(u64::from(step % 10 == 0));
        }
        assert_was_full(&mut proxy, 64);
        // At 20 bytes each, these take 49.4% of the budget.
        assert_eq!(forgotten(&mut proxy, "/quota", 0..1_620), 0, "{workers} workers");
    }
}

#[test]
fn a_small_rule_can_grow_after_a_flood_has_filled_the_table() {
    for most in [1, 3] {
        let mut proxy = Proxy::new(quota_and("64KiB", numbered(1, most)));
        proxy.crowd("/r0", 0..5_000);
        proxy.crowd("/quota", 0..1_200);
        assert_was_full(&mut proxy, 64);
        assert_eq!(forgotten(&mut proxy, "/quota", 0..1_200), 0, "limit {most}");
    }
}

#[test]
fn a_flood_that_moves_from_rule_to_rule_evicts_no_counter_of_a_small_rule() {
    for (rules, most, customers) in [(3, 3, 790), (3, 1, 790), (11, 3, 260), (11, 1, 260)] {
        let mut proxy =
            Proxy::on(Store::default(), quota_and("64KiB", numbered(rules, most)), 4, 0);
        proxy.crowd("/quota", 0..customers);
        for turn in 0..14 {
            proxy.crowd(&format!("/r{}", turn % rules), turn * 1_000..(turn + 1) * 1_000);
            proxy.idle(7);
        }
        assert_was_full(&mut proxy, 64);
        assert_eq!(forgotten(&mut proxy, "/quota", 0..customers), 0, "{rules} rules of {most}");
    }
}

#[test]
fn a_flood_on_several_rules_at_once_evicts_no_counter_of_a_small_rule() {
    let mut proxy = Proxy::on(Store::default(), quota_and("64KiB", numbered(3, 3)), 4, 0);
    proxy.crowd("/quota", 0..800);
    for user in 0..2_500 {
        ["/r0", "/r1", "/r2"].iter().for_each(|path| _ = proxy.burst(&to(path, user), 1));
    }
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..800), 0);
}

#[test]
fn each_of_a_thousand_rules_keeps_its_share() {
    let flood = ("flood".to_owned(), limit("fixed_window", 3, "1h"));
    let policy = quota_and("256KiB", numbered(998, 100).chain([flood]));
    let mut proxy = Proxy::on(Store::default(), policy, 3, 0);
    let paths = Vec::from_iter((0..998).map(|number| format!("/r{number}")));
    paths.iter().for_each(|path| _ = proxy.crowd(path, 0..11));
    proxy.crowd("/flood", 0..5_000);
    assert_was_full(&mut proxy, 256);
    // A client that comes back adds nothing, so this evicts nobody itself.
    assert_eq!(paths.iter().map(|path| forgotten(&mut proxy, path, 0..11)).sum::<usize>(), 0);
}

#[test]
fn memory_stays_bounded_when_every_rule_is_within_its_share() {
    let mut proxy = Proxy::on(Store::default(), quota_and("64KiB", numbered(299, 1)), 4, 0);
    for user in 0..20 {
        (0..299).for_each(|number| _ = proxy.burst(&to(&format!("/r{number}"), user), 1));
    }
    assert_was_full(&mut proxy, 64);
}

#[test]
fn a_removed_rule_gives_way_to_those_that_remain() {
    let mut proxy = Proxy::new(quota_and("64KiB", numbered(1, 1)));
    proxy.crowd("/r0", 0..5_000);
    proxy.crowd("/quota", 0..100);
    proxy.reload(quota_and("64KiB", []));
    proxy.crowd("/quota", 100..2_800);
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..2_800), 0);
}

#[test]
fn a_rule_keeps_its_counters_when_a_push_adds_rules_before_it() {
    let mut proxy = Proxy::new(quota_and("64KiB", []));
    proxy.crowd("/quota", 0..1_000);
    let earlier = ["a", "b"].map(|name| (name.to_owned(), limit("fixed_window", 3, "1h")));
    proxy.reload(quota_and("64KiB", earlier));
    proxy.crowd("/a", 0..6_000);
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..1_000), 0);
}

#[test]
fn a_lowered_budget_takes_nothing_from_a_rule_within_its_new_share() {
    let mut proxy = Proxy::on(Store::default(), quota_and("1MiB", numbered(1, 3)), 4, 0);
    proxy.crowd("/quota", 0..1_500);
    proxy.crowd("/r0", 0..12_000);
    proxy.reload(quota_and("64KiB", numbered(1, 3)));
    proxy.idle(10);
    assert!(proxy.store.page_bytes() <= 64 << 10);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..1_500), 0);
}

#[test]
fn a_shadow_rule_goes_first_only_when_it_is_over_its_share() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/shadow", 0..1_200);
    proxy.crowd("/light", 0..2_300);
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/light", 0..2_300), 0);

    let mut proxy = crowded_proxy();
    proxy.crowd("/shadow", 0..500);
    proxy.crowd("/light", 0..6_000);
    for user in 0..500 {
        let shadows = proxy.open(&to("/shadow", user)).decision.shadows;
        assert_eq!(shadows[0].outcome, Outcome::Rejected, "client {user}");
    }
}

#[test]
fn a_flood_that_has_its_share_frees_no_client_of_a_larger_rule() {
    let mut proxy = crowded_proxy();
    proxy.crowd("/full", 0..2_200);
    proxy.crowd("/light", 0..6_000);
    assert_was_full(&mut proxy, 64);
    assert_eq!(forgotten(&mut proxy, "/full", 0..2_200), 0);
}

#[test]
fn the_copy_of_a_fleet_counter_belongs_to_its_rule() {
    let policy = with(
        quota_and("64KiB", numbered(1, 3)),
        json!({"name": "shop", "redis": {"cluster": "redis"}}),
    );
    let mut proxy = Proxy::new(policy.clone());
    let policy = Policy::from_json(policy.to_string().as_bytes(), None).unwrap();
    let mut limiter = Limiter::new(policy.into(), proxy.store.clone(), [1, 2]);
    let time = Timestamp(proxy.now);
    let now = Now::new(ProxyTime(time), None);
    // As when Redis answers: the count is worked out apart from the table, and then copied in.
    for (path, users) in [("/r0", 0..4_000), ("/quota", 0..1_000), ("/r0", 4_000..8_000)] {
        for user in users {
            let mut decision = Decision::default();
            limiter.prepare(&proxy.plan(&to(path, user)), &mut decision);
            let charges = &mut decision.enforced.charges;
            let mut redis = RedisCounters::new(charges, &[], RedisTime(time));
            redis.replay(charges, true);
            let update = CopyUpdate {
                charges,
                redis,
                read: 0,
                allowed: 1,
                ends_overdraft: false,
                known_to_redis: None,
            };
            limiter.local_copy().update(update, now, &mut || false);
        }
    }
    assert!(limiter.run_housekeeping(now).evicted > 0);
    assert_eq!(forgotten(&mut proxy, "/quota", 0..1_000), 0);
}

/// Rewrites every page as release 0.1.0 does, which leaves the records alone.
fn drop_owners(proxy: &Proxy) {
    for (key, mut page) in proxy.store.dump().into_iter().filter(|(key, _)| is_page(key)) {
        if let Some(&end) = page.last_chunk() {
            page.truncate(u32::from_le_bytes(end) as usize);
            page[0] = 1;
            proxy.store.overwrite(&key, &page);
        }
    }
}

#[test]
fn entries_without_an_owner_make_room_and_the_size_comes_right_again() {
    for seconds in [0, 300] {
        let mut proxy = Proxy::new(quota_and("64KiB", numbered(1, 1)));
        proxy.crowd("/r0", 0..4_000);
        proxy.tick();
        drop_owners(&proxy);
        proxy.idle(seconds);
        proxy.take_events();
        proxy.crowd("/quota", 0..1_200);
        assert_was_full(&mut proxy, 64);
        if seconds > 0 {
            assert_eq!(forgotten(&mut proxy, "/quota", 0..1_200), 0);
        }
        proxy.idle(300);
        assert_eq!(proxy.take_events().size, Some(proxy.store.page_bytes()));
    }
}

#[test]
fn an_entry_without_an_owner_joins_its_rule_when_it_is_next_written() {
    let mut proxy = Proxy::new(quota_and("64KiB", numbered(2, 3)));
    proxy.crowd("/quota", 0..1_000);
    proxy.crowd("/r0", 0..1_900);
    proxy.tick();
    drop_owners(&proxy);
    proxy.idle(300);
    proxy.crowd("/quota", 0..1_000);
    proxy.crowd("/r1", 0..6_000);
    assert_was_full(&mut proxy, 64);
    assert!((0..1_000).all(|user| proxy.send(&to("/quota", user)).remaining() == 997));
}
