//! Clients that ask for more than their limit, and count what they get.

use std::collections::BTreeMap;

use crate::common::support::{Envoy, Request};
use crate::policy::{ALGORITHMS, WITNESS_LIMIT};
use crate::stress::FloodPause;

#[derive(Default)]
pub struct Witnesses {
    pub statuses: BTreeMap<u16, u64>,
    admitted: BTreeMap<String, u64>,
    pub exceeded: Vec<String>,
}

impl Witnesses {
    /// For each algorithm, this cycle's client sends twice its limit at once, over every worker.
    pub fn press(&mut self, envoy: &Envoy, pause: &FloodPause, cycle: usize, scope: &str) {
        for algorithm in ALGORITHMS {
            let rule = format!("witness-{scope}-{algorithm}");
            // A slow answer keeps the slots taken until all the requests have arrived, unless a
            // flood keeps a worker from reading some of them.
            let in_flight = algorithm == "concurrency";
            let _calm = in_flight.then(|| pause.lock());
            let request =
                Request::get(if in_flight { "/slow" } else { "/" }).header("x-rule", &rule);
            let request = request.header("x-api-key", format!("witness-{cycle}")).to_bytes();

            let mut connections: Vec<_> = (0..2 * WITNESS_LIMIT).map(|_| envoy.connect()).collect();
            for connection in &mut connections {
                connection.write(&request).expect("Envoy takes a request");
            }
            let mut admitted = 0;
            for connection in &mut connections {
                let status = connection.read().expect("Envoy answers").status;
                *self.statuses.entry(status).or_default() += 1;
                admitted += u64::from(status == 200);
            }
            // Slots come back, so each press stands alone.
            let press =
                if in_flight { format!(" press {}", self.admitted.len()) } else { String::new() };
            let client = format!("{rule} cycle {cycle}{press}");
            let total = self.admitted.entry(client.clone()).or_default();
            *total += admitted;
            if admitted > 0 && *total > WITNESS_LIMIT {
                self.exceeded.push(format!("{client}: {total}"));
            }
        }
    }

    pub fn count(&self) -> usize {
        self.admitted.len()
    }

    pub fn starved(&self) -> Vec<(&String, &u64)> {
        self.admitted.iter().filter(|(_, admitted)| **admitted < WITNESS_LIMIT).collect()
    }
}
