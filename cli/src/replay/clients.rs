//! Each client's requests, taken together. They are sorted by client rather than kept in a table,
//! so that memory does not grow with the number of clients.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::Result;
use indicatif::ProgressBar;
use rustc_hash::FxHashMap;
use tidegate::algorithm::Limit;
use tidegate::digest::Digest;
use tidegate::policy::RuleCharge;
use tidegate::time::{Millis, Timestamp};

use super::codec::{Decoder, put_number, put_word};
use super::least::{Trial, Use};
use super::limits::{Demand, LimitList, LimitLists, identity};
use super::progress::Counter;
use super::report::LimitReport;
use super::sorter::{Location, Sorter};

/// Every charge of every request.
pub struct Ledger {
    charges: Sorter,
    count: u64,
    lists: LimitLists,
    record: Vec<u8>,
}

/// The clients of one rule.
#[derive(Default)]
pub struct Clients {
    pub count: u64,
    pub rejected: u64,
    pub limits: Vec<LimitReport>,
    hit_hardest: BinaryHeap<Reverse<Hit>>,
}

/// Greatest for the most rejected, then the busiest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    pub rejected: u64,
    pub requests: u64,
    pub client: Digest,
    /// One of its requests, from which to read its key.
    pub example: Location,
}

impl Clients {
    /// From the hardest hit down.
    pub fn take_hit_hardest(&mut self) -> impl Iterator<Item = Hit> + use<> {
        std::mem::take(&mut self.hit_hardest).into_sorted_vec().into_iter().map(|hit| hit.0)
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self { charges: Sorter::new(), count: 0, lists: LimitLists::default(), record: Vec::new() }
    }

    pub fn add(
        &mut self,
        charge: &RuleCharge,
        usage: Use,
        rejected: bool,
        at: Location,
    ) -> Result<()> {
        let record = &mut self.record;
        record.clear();
        put_word(record, charge.client.high);
        put_word(record, at.0 << 1 | u64::from(rejected));
        put_number(record, self.lists.number(charge) as u64);
        put_word(record, usage.time.0);
        put_number(record, usage.cost);
        put_number(record, usage.settled_cost);
        put_number(record, usage.duration.0);
        self.count += 1;
        self.charges.push(charge.client.low, record)
    }

    /// For each rule, its clients, with the `top` that were rejected most.
    pub fn by_rule(self, rules: usize, top: usize, progress: &ProgressBar) -> Result<Vec<Clients>> {
        let mut census = Census::new(self.lists.lists, rules, top);
        let mut counter = Counter::start(progress, "Sizing limits", self.count);
        self.charges.finish()?.for_each(|low, record, _| {
            counter.step();
            let mut record = Decoder(record);
            census.add(Digest { low, high: record.word() }, record);
            Ok(())
        })?;
        Ok(census.finish())
    }
}

struct Census {
    lists: Vec<LimitList>,
    /// For each list, its limits as indices into `demands`.
    demands_of_list: Vec<Vec<usize>>,
    demands: Vec<Demand>,
    rules: Vec<Clients>,
    top: usize,
    trial: Trial,
    /// The client being read: its totals, its uses as they were encoded, and the lists in them.
    current: Hit,
    history: Vec<u8>,
    current_lists: Vec<usize>,
    current_demands: Vec<usize>,
}

impl Census {
    fn new(lists: Vec<LimitList>, rules: usize, top: usize) -> Self {
        let (mut demands, mut indices) = (Vec::new(), FxHashMap::default());
        let mut index_of = |rule, limit: &Limit| {
            *indices.entry((rule, identity(limit))).or_insert_with(|| {
                demands.push(Demand::new(rule, *limit)?);
                Some(demands.len() - 1)
            })
        };
        let demands_of_list = lists
            .iter()
            .map(|list| list.limits.iter().filter_map(|limit| index_of(list.rule, limit)).collect())
            .collect();
        Self {
            lists,
            demands_of_list,
            demands,
            rules: std::iter::repeat_with(Clients::default).take(rules).collect(),
            top,
            trial: Trial::default(),
            current: Hit::default(),
            history: Vec::new(),
            current_lists: Vec::new(),
            current_demands: Vec::new(),
        }
    }

    fn add(&mut self, client: Digest, mut record: Decoder) {
        let location_and_verdict = record.word();
        if client != self.current.client {
            self.close_client();
            self.current =
                Hit { client, example: Location(location_and_verdict >> 1), ..Hit::default() };
        }
        self.current.requests += 1;
        self.current.rejected += location_and_verdict & 1;
        self.history.extend_from_slice(record.0);
        let list = record.number() as usize;
        if !self.current_lists.contains(&list) {
            self.current_lists.push(list);
        }
    }

    fn close_client(&mut self) {
        let Some(&list) = self.current_lists.first() else { return };
        let clients = &mut self.rules[self.lists[list].rule];
        clients.count += 1;
        if self.current.rejected > 0 {
            clients.rejected += 1;
            clients.hit_hardest.push(Reverse(self.current));
            if clients.hit_hardest.len() > self.top {
                clients.hit_hardest.pop();
            }
        }

        let is_on_one_list = self.current_lists.len() == 1;
        self.current_demands
            .extend(self.current_lists.drain(..).flat_map(|list| &self.demands_of_list[list]));
        self.current_demands.sort_unstable();
        self.current_demands.dedup();
        for index in self.current_demands.drain(..) {
            let demand = &mut self.demands[index];
            // A rule's overrides share its counters, so their requests use up this limit too.
            let shares_counter = |limit: &Limit| limit.counter_id() == demand.limit.counter_id();
            let uses = uses(&self.history).filter_map(|(list, usage)| {
                (is_on_one_list || self.lists[list].limits.iter().any(shares_counter))
                    .then_some(usage)
            });
            let least = self.trial.least_limit(&demand.limit, self.current.client, uses);
            demand.add_client(least);
        }
        self.history.clear();
    }

    fn finish(mut self) -> Vec<Clients> {
        self.close_client();
        self.demands.sort_by_key(|Demand { limit, .. }| (limit.span(), limit.limit));
        for demand in &self.demands {
            self.rules[demand.rule].limits.push(demand.report());
        }
        self.rules
    }
}

fn uses(history: &[u8]) -> impl Iterator<Item = (usize, Use)> + Clone {
    let mut rest = Decoder(history);
    std::iter::from_fn(move || {
        (!rest.0.is_empty()).then(|| {
            let (list, time) = (rest.number() as usize, rest.word());
            let (cost, settled_cost, duration) = (rest.number(), rest.number(), rest.number());
            (list, Use { time: Timestamp(time), cost, settled_cost, duration: Millis(duration) })
        })
    })
}
