//! In a fleet, Redis's clock decides.

use super::Clock;
use crate::fleet::Setup;
use crate::prelude::*;

#[test]
fn proxies_whose_clocks_are_days_apart_agree() {
    let names = algorithms();
    let rules =
        names.map(|name| rule(name, json!({"limit": 12, "window": "1d", "algorithm": name})));
    let clocks = [-200_000, 0, 200_000].map(Clock::skewed);
    let mut fleet = Setup::new(rules).proxies(0).start();
    fleet.proxies = clocks.iter().map(|clock| clock.drive(fleet.config.clone()).start()).collect();
    for name in names {
        assert_eq!(fleet.passes(&call(name, "a"), 30), 12, "{name}");
        let waits =
            [0, 1, 2].map(|index| fleet.nth(index).send(&call(name, "a")).number("retry-after"));
        assert!(waits.iter().all(|wait| wait.abs_diff(waits[1]) < 30), "{name}: {waits:?}");
    }
}
