//! The charges of one request, grouped into transactions.

use super::{Charge, Role};
use crate::algorithm::Verdict;
use crate::policy::BadRequest;
use crate::time::Millis;

/// Everything that the policy decides about one request.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub enforced: Transaction,
    /// These are committed only if `enforced` is allowed, and never affect the request.
    pub shadows: Vec<Transaction>,
}

/// Picks one of a decision's transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionId {
    Enforced,
    Shadow(usize),
}

impl Decision {
    /// Empties it, and keeps its buffers.
    pub fn clear(&mut self) {
        let Transaction { charges, rules, outcome, bad_request, awaits_response, holds_slots } =
            &mut self.enforced;
        charges.clear();
        rules.clear();
        (*outcome, *bad_request, *awaits_response, *holds_slots) = Default::default();
        if !self.shadows.is_empty() {
            self.shadows.clear();
        }
    }

    pub fn transactions(&self) -> impl Iterator<Item = &Transaction> {
        std::iter::once(&self.enforced).chain(&self.shadows)
    }

    pub fn transactions_mut(&mut self) -> impl Iterator<Item = &mut Transaction> {
        std::iter::once(&mut self.enforced).chain(&mut self.shadows)
    }

    pub fn get_mut(&mut self, id: TransactionId) -> &mut Transaction {
        match id {
            TransactionId::Enforced => &mut self.enforced,
            TransactionId::Shadow(index) => &mut self.shadows[index],
        }
    }
}

/// Charges that are either all made, or none.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    /// Those of one rule and client are together. Those of proxy rules come before those of fleet rules.
    pub charges: Vec<Charge>,
    /// The rules that apply, in order, including any that leave this client unlimited.
    pub rules: Vec<usize>,
    pub outcome: Outcome,
    pub bad_request: Option<BadRequest>,
    /// The response may change what is charged.
    pub awaits_response: bool,
    pub holds_slots: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    Undecided,
    Allowed,
    Rejected,
    /// Redis had to decide and could not, and `on_error` is `reject`.
    Unavailable,
}

impl Transaction {
    pub(super) fn push(&mut self, charge: Charge) {
        self.holds_slots |= charge.counter.has_slots();
        self.charges.push(charge);
    }

    pub fn is_allowed(&self) -> bool {
        self.outcome == Outcome::Allowed
    }

    /// Whether the end of the request has slots to release or a charge to report.
    pub fn needs_finish(&self) -> bool {
        self.holds_slots || self.awaits_response
    }

    /// The charge that the response describes.
    pub fn deciding_charge(&self) -> Option<&Charge> {
        self.charges
            .iter()
            .filter(|charge| matches!(charge.counter.role, Role::Limit | Role::Ban))
            .min_by_key(|charge| charge.precedence())
    }

    /// The rule that rejected the request.
    pub fn rejecting_rule(&self) -> Option<usize> {
        match &self.bad_request {
            Some(bad_request) => Some(bad_request.rule),
            None => self.deciding_charge().filter(|it| it.is_rejected()).map(|it| it.counter.rule),
        }
    }

    /// In seconds.
    pub fn retry_after(&self) -> Option<u64> {
        self.deciding_charge()?.result.verdict.retry_after()
    }

    /// How long an allowed request must be delayed, and the index of the charge that says so.
    pub fn delay(&self) -> Option<(Millis, usize)> {
        let delay = |(index, charge): (usize, &Charge)| match charge.result.verdict {
            Verdict::Delay(duration) => Some((duration, index)),
            _ => None,
        };
        self.charges.iter().enumerate().filter_map(delay).max()
    }

    /// Whether this rule rejected the request because the client was already banned.
    pub fn is_banned_by(&self, rule: usize) -> bool {
        self.charges.iter().any(|charge| charge.counter.rule == rule && charge.is_banned())
    }
}
