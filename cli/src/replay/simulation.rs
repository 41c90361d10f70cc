//! Runs the requests through the proxy in time order, and counts what happens to them.

use std::sync::Arc;

use anyhow::Result;
use indicatif::ProgressBar;
use tidegate::limiter::{Outcome, Role, Transaction};
use tidegate::policy::Policy;
use tidegate::time::{Millis, Timestamp};

use super::clients::Ledger;
use super::entry::Entry;
use super::format::timestamp;
use super::least::Use;
use super::progress::Counter;
use super::proxy::Proxy;
use super::report::{RuleReport, Timeline};
use super::sorter::Location;
use super::traffic::Traffic;

pub struct Summary {
    pub rejected: u64,
    pub would_reject: u64,
    pub evicted: u64,
    pub ended_early: u64,
    pub timeline: Timeline,
    /// With the counts of requests filled in.
    pub rules: Vec<RuleReport>,
    /// Absent when no report needs it.
    pub ledger: Option<Ledger>,
}

pub fn run(
    policy: &Arc<Policy>,
    traffic: &mut Traffic,
    ledger: Option<Ledger>,
    progress: &ProgressBar,
    mut on_decision: impl FnMut(&Entry, &Proxy) -> Result<()>,
) -> Result<Summary> {
    let Traffic { entries, fields, totals, is_sidecar, .. } = traffic;
    let timeline = Timeline::covering(timestamp(totals.earliest), timestamp(totals.latest));
    let rules = policy.rules.iter().map(|rule| RuleReport {
        name: rule.name.clone(),
        shadow: rule.shadow,
        timeline: timeline.clone(),
        ..RuleReport::default()
    });
    let rules = rules.collect();
    let mut summary = Summary {
        rejected: 0,
        would_reject: 0,
        evicted: 0,
        ended_early: 0,
        timeline,
        rules,
        ledger,
    };

    let mut proxy = Proxy::new(policy.clone(), fields);
    let mut counter = Counter::start(progress, "Replaying", totals.requests);
    entries.for_each(|micros, record, location| {
        let (entry, time) = (Entry::decode(record, fields), timestamp(micros));
        if entry.is_outbound && is_sidecar[entry.place.file] {
            return Ok(());
        }
        counter.step();
        proxy.decide(&entry, time);
        on_decision(&entry, &proxy)?;
        summary.count(&proxy, time);
        summary.enter_charges(policy, &proxy, &entry, time, location)?;
        proxy.send_on(&entry, record, time);
        Ok(())
    })?;
    (summary.evicted, summary.ended_early) = (proxy.take_evicted(), proxy.ended_early);
    Ok(summary)
}

impl Summary {
    fn count(&mut self, proxy: &Proxy, time: Timestamp) {
        let (plan, decision) = (proxy.plan(), proxy.decision());
        let bar = self.timeline.bar_at(time);
        let is_rejected = |transaction: &Transaction| transaction.outcome == Outcome::Rejected;
        let rejected = is_rejected(&decision.enforced);
        self.rejected += u64::from(rejected);
        self.would_reject += u64::from(!rejected && decision.shadows.iter().any(is_rejected));
        self.timeline.count(bar, rejected);

        let is_bad_request = |rule| plan.bad_requests.iter().any(|bad| bad.rule == rule);
        for transaction in decision.transactions() {
            for &index in transaction.rules.iter().filter(|&&rule| !is_bad_request(rule)) {
                let rule = &mut self.rules[index];
                let had_no_room = transaction
                    .charges
                    .iter()
                    .any(|charge| charge.counter.rule == index && charge.is_rejected());
                rule.count(bar, had_no_room);
                rule.has_slots |= transaction.holds_slots
                    && transaction.charges.iter().any(|charge| {
                        charge.counter.rule == index
                            && charge.counter.has_slots()
                            && charge.counter.role == Role::Limit
                    });
                rule.banned += u64::from(had_no_room && transaction.is_banned_by(index));
            }
            if let Some((_, charge)) =
                transaction.delay().filter(|_| transaction.outcome == Outcome::Allowed)
            {
                self.rules[transaction.charges[charge].counter.rule].delayed += 1;
            }
        }
        for bad_request in &plan.bad_requests {
            let rule = &mut self.rules[bad_request.rule];
            // A shadow rule is not asked about a request that is rejected anyway.
            let counts = !(rule.shadow && rejected);
            rule.count(bar, counts);
            rule.bad_requests += u64::from(counts);
        }
    }

    fn enter_charges(
        &mut self,
        policy: &Policy,
        proxy: &Proxy,
        entry: &Entry,
        time: Timestamp,
        location: Location,
    ) -> Result<()> {
        let Some(ledger) = &mut self.ledger else { return Ok(()) };
        for planned in &proxy.plan().charges {
            let mut usage = Use {
                time,
                cost: planned.cost,
                settled_cost: planned.cost,
                duration: Millis::ZERO,
            };
            let mut rejected = false;
            let charges =
                proxy.decision().transactions().flat_map(|transaction| &transaction.charges);
            for charge in charges.filter(|charge| charge.counter.client == planned.client) {
                rejected |= charge.is_rejected();
                if charge.counter.is_rate_limit() {
                    usage.settled_cost = charge.settled_amount(&policy.rules[planned.rule], entry);
                }
                if charge.counter.has_slots() || usage.settled_cost != usage.cost {
                    usage.duration = entry.duration;
                }
            }
            ledger.add(planned, usage, rejected, location)?;
        }
        Ok(())
    }
}
