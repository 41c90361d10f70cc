//! Clients that this worker has just rejected, so that a flood from one of them reads no page.

use std::collections::HashMap;

use rustc_hash::FxSeededState;

use super::{Line, Role};
use crate::algorithm::Verdict;
use crate::digest::Digest;
use crate::policy::Rule;
use crate::time::{Clock, Millis, Now};

const MAX_CLIENTS: usize = 8_192;

struct Refusal {
    lines: Vec<Line>,
    clock: Clock,
    at: Millis,
    lasts: Millis,
}

impl Refusal {
    /// `None` once it is too old, or if the clock has stepped back.
    fn age(&self, now: Now) -> Option<Millis> {
        now.on(self.clock).checked_sub(self.at).filter(|&age| age < self.lasts)
    }
}

pub struct Refusals {
    by_client: HashMap<Digest, Refusal, FxSeededState>,
    /// A part of the digest of each of the last few clients to be rejected.
    recent: [u16; 128],
}

impl Refusals {
    pub(super) fn new(seed: usize) -> Self {
        Self { by_client: HashMap::with_hasher(FxSeededState::with_seed(seed)), recent: [0; 128] }
    }

    /// Notes a rejection, and says whether this client had one a moment ago. Remembering costs more
    /// than reading a page, so it pays only for such clients.
    #[inline(always)]
    pub(super) fn is_repeat(&mut self, client: Digest) -> bool {
        let place = &mut self.recent[client.high as usize % 128];
        std::mem::replace(place, client.low as u16) == client.low as u16
    }

    /// Remembers one client's rejection for up to `at_most`, unless something other than time could
    /// end it, or the next rejection has to be counted towards a ban.
    #[inline(never)]
    pub fn remember(&mut self, rule: &Rule, lines: &[Line], now: Now, at_most: Millis) {
        let Some(first) = lines.first() else { return };
        let banned = lines.iter().any(|line| line.role == Role::Ban && line.verdict.rejects());
        let may_be_given_back =
            rule.count.is_some() || first.cost_header.is_some() || lines.iter().any(Line::is_slot);
        if !banned && (may_be_given_back || rule.ban.is_some()) {
            return;
        }
        // One that still stands is not extended: its lines may be the ones that it filled in.
        let is_full = self.by_client.len() >= MAX_CLIENTS;
        if self.by_client.get(&first.client).map_or(is_full, |refusal| refusal.age(now).is_some()) {
            return;
        }
        let wait =
            |line: &Line| if let Verdict::Wait(wait) = line.verdict { wait } else { at_most };
        let lasts = lines.iter().map(wait).fold(at_most, Millis::min);
        let refusal =
            Refusal { lines: lines.to_vec(), clock: first.clock, at: now.on(first.clock), lasts };
        self.by_client.insert(first.client, refusal);
    }

    /// Fills in one client's lines from its last rejection, if that still stands.
    #[inline(always)]
    pub fn recall(&self, lines: &mut [Line], now: Now) -> bool {
        !self.by_client.is_empty() && self.look_up(lines, now)
    }

    #[inline(never)]
    fn look_up(&self, lines: &mut [Line], now: Now) -> bool {
        let Some(refusal) = lines.first().and_then(|line| self.by_client.get(&line.client)) else {
            return false;
        };
        let Some(age) = refusal.age(now) else { return false };
        let alike = |(old, new): (&Line, &Line)| old.limit == new.limit && old.amount == new.amount;
        if refusal.lines.len() != lines.len() || !refusal.lines.iter().zip(&*lines).all(alike) {
            return false;
        }
        for (old, new) in refusal.lines.iter().zip(lines) {
            new.quota = old.quota;
            new.verdict = if let Verdict::Wait(wait) = old.verdict {
                Verdict::Wait(wait - age)
            } else {
                old.verdict
            };
        }
        true
    }

    /// A cheaper request has been admitted, so the wait may have grown.
    pub fn forget(&mut self, client: Digest) {
        self.by_client.remove(&client);
    }

    pub(super) fn forget_old(&mut self, now: Now) {
        self.by_client.retain(|_, refusal| refusal.age(now).is_some());
    }
}
