//! Runs the requests through the proxy in time order, and counts what happens to them.

use std::rc::Rc;

use anyhow::Result;
use indicatif::ProgressBar;
use tidegate::limiter::{Decision, Role, Standing, Tab};
use tidegate::policy::Policy;
use tidegate::time::Millis;

use super::clients::Ledger;
use super::entry::{Entry, Place};
use super::least::Use;
use super::progress::Counter;
use super::proxy::Proxy;
use super::report::{RuleReport, Timeline};
use super::sorter::Location;
use super::traffic::Traffic;

pub struct Outcome {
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
    policy: &Rc<Policy>,
    traffic: &mut Traffic,
    ledger: Option<Ledger>,
    progress: &ProgressBar,
    mut on_decision: impl FnMut(Place, &Decision) -> Result<()>,
) -> Result<Outcome> {
    let Traffic { entries, fields, totals, is_sidecar, .. } = traffic;
    let timeline = Timeline::covering(totals.earliest / 1_000, totals.latest / 1_000);
    let rules = policy.rules.iter().map(|rule| RuleReport {
        name: rule.name.clone(),
        shadow: rule.shadow,
        timeline: timeline.clone(),
        ..RuleReport::default()
    });
    let rules = rules.collect();
    let mut outcome = Outcome {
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
        let (entry, time) = (Entry::decode(record, fields), micros / 1_000);
        if entry.is_outbound && is_sidecar[entry.place.file] {
            return Ok(());
        }
        counter.step();
        proxy.decide(&entry, time);
        on_decision(entry.place, &proxy.decision)?;
        outcome.count(&proxy, time);
        outcome.enter_charges(policy, &proxy, &entry, time, location)?;
        proxy.send_on(&entry, record, time);
        Ok(())
    })?;
    (outcome.evicted, outcome.ended_early) = (proxy.take_evicted(), proxy.ended_early);
    Ok(outcome)
}

fn tabs(decision: &Decision) -> impl Iterator<Item = &Tab> {
    std::iter::once(&decision.enforced).chain(&decision.shadows)
}

impl Outcome {
    fn count(&mut self, Proxy { plan, decision, .. }: &Proxy, time: Millis) {
        let bar = self.timeline.bar_at(time);
        let is_rejected = |tab: &Tab| tab.standing == Standing::Rejected;
        let rejected = is_rejected(&decision.enforced);
        self.rejected += u64::from(rejected);
        self.would_reject += u64::from(!rejected && decision.shadows.iter().any(is_rejected));
        self.timeline.count(bar, rejected);

        let is_bad_request = |rule| plan.bad_requests.iter().any(|bad| bad.rule == rule);
        for tab in tabs(decision) {
            for &index in tab.rules.iter().filter(|&&rule| !is_bad_request(rule)) {
                let rule = &mut self.rules[index];
                let had_no_room =
                    tab.lines.iter().any(|line| line.rule == index && line.verdict.rejects());
                rule.count(bar, had_no_room);
                rule.has_slots |= tab.holds_slots
                    && tab.lines.iter().any(|line| {
                        line.rule == index && line.is_slot() && line.role == Role::Limit
                    });
                rule.banned += u64::from(had_no_room && tab.is_banned_by(index));
            }
            if let Some((_, line)) = tab.hold().filter(|_| tab.standing == Standing::Admitted) {
                self.rules[tab.lines[line].rule].delayed += 1;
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
        time: Millis,
        location: Location,
    ) -> Result<()> {
        let Some(ledger) = &mut self.ledger else { return Ok(()) };
        for charge in &proxy.plan.charges {
            let mut usage = Use { time, cost: charge.cost, settled_cost: charge.cost, duration: 0 };
            let mut rejected = false;
            let lines = tabs(&proxy.decision).flat_map(|tab| &tab.lines);
            for line in lines.filter(|line| line.client == charge.client) {
                rejected |= line.verdict.rejects();
                if line.role == Role::Limit && !line.is_slot() {
                    usage.settled_cost = line.settled_amount(&policy.rules[charge.rule], entry);
                }
                if line.is_slot() || usage.settled_cost != usage.cost {
                    usage.duration = entry.duration;
                }
            }
            ledger.add(charge, usage, rejected, location)?;
        }
        Ok(())
    }
}
