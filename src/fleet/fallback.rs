//! Deciding a request that Redis cannot decide, and noting what Redis is owed for it.

use super::{Fleet, first_fleet_line};
use crate::algorithm::Verdict;
use crate::host::{Counter, Host};
use crate::limiter::{Limiter, Line, Standing, Tab};
use crate::policy::OnError;
use crate::time::{Micros, Now};

/// How long a proxy counts as behind after one of its workers last had charges to send. The worker
/// extends it when half is left, so this allows for a worker that a flood or a large policy stalls.
const BEHIND_FOR: Micros = 10_000_000;

/// The same for requests that await their responses. It is shorter, because meanwhile the proxy may
/// reject a client that other proxies have refunded.
const UNSETTLED_STEP: Micros = 1_000_000;

/// The longest that a request which awaits its response keeps its proxy behind.
const UNSETTLED_FOR: Micros = 60_000_000;

impl<H: Host> Fleet<H> {
    /// The first `taken` lines have been charged already.
    pub(super) fn fall_back(
        &mut self,
        limiter: &mut Limiter<H>,
        tab: &mut Tab,
        taken: usize,
        now: Now,
    ) {
        let split = first_fleet_line(tab);
        let (is_down, is_shadow) = (self.caller.link.is_down(), tab.lines[split].shadow);
        if !is_down && !is_shadow {
            self.host.count(Counter::RedisOverloaded, 1);
        }
        for line in tab.lines[split..].iter_mut().filter(|line| line.is_slot()) {
            line.mark = self.fallback_holder.into();
        }
        let may_admit = match self.on_error {
            _ if is_shadow => false,
            OnError::Reject => false,
            OnError::Allow if is_down => true,
            _ => limiter.peek(&mut tab.lines[split..].to_vec(), now),
        };
        if may_admit {
            self.announce_fallback(&tab.lines[split..]);
        }
        let admitted = match self.on_error {
            OnError::Reject if !is_shadow => {
                limiter.undo(&mut tab.lines[..taken], now);
                tab.standing = Standing::Unavailable;
                return;
            }
            // Only while Redis is down, or overloading it would be a way around a limit.
            OnError::Allow if is_down && !is_shadow => {
                let admitted = limiter.take_lines(&mut tab.lines[taken..split], now);
                tab.lines[split..]
                    .iter_mut()
                    .filter(|_| admitted)
                    .for_each(|line| count_without_limiting(limiter, line, now));
                admitted
            }
            _ => limiter.take_lines(&mut tab.lines[taken..], now),
        };
        if !admitted {
            limiter.undo(&mut tab.lines[..taken], now);
        }
        for line in tab.lines[split..].iter_mut().filter(|line| admitted && line.is_charged()) {
            // Redis charges only up to a counter's capacity, so a later refund could free too much.
            line.is_owed = line.limit.is_refundable && !line.is_slot() && tab.awaits_response;
            line.in_redis = !line.is_owed;
            if line.in_redis {
                self.owe(line);
            } else if !line.shadow {
                (self.unsettled, self.last_unsettled) =
                    (self.unsettled + 1, self.host.steady_clock());
            }
        }
        limiter.conclude(tab, admitted);
    }

    pub(super) fn owe(&mut self, line: &Line) {
        self.align_backlog();
        self.is_backlog_on_wall_clock = self.redis_clock().is_none();
        self.backlog.add(line, self.redis_now());
        self.owes_enforced |= !line.shadow;
        self.note_behind(self.host.steady_clock());
    }

    /// Moves the backlog to Redis's clock, once that is known.
    pub(super) fn align_backlog(&mut self) {
        if self.is_backlog_on_wall_clock
            && let Some(redis_now) = self.redis_clock()
        {
            self.backlog.shift_marks(redis_now as i64 - self.host.wall_clock() as i64);
            self.is_backlog_on_wall_clock = false;
        }
    }

    /// Whether this proxy's copy of the counts may have held requests that Redis had yet to hear of,
    /// at any time from `since` on.
    pub(super) fn is_behind(&self, since: Micros) -> bool {
        since < self.caller.link.behind_until.max(self.caller.link.unsettled_until)
    }

    /// Whether a request that was made at `since` needs room in the copy, whatever Redis says.
    /// The copy misses other proxies' refunds, so it is trusted with those only if it must be.
    pub(super) fn trusts_copy(&self, lines: &[Line], since: Micros) -> bool {
        since < self.caller.link.unsettled_until
            || self.is_behind(since) && lines.iter().all(|line| !line.limit.is_refundable)
    }

    /// Comes before the copy is charged, so that a worker which finds the copy full can learn why.
    fn announce_fallback(&mut self, lines: &[Line]) {
        let steady = self.host.steady_clock();
        if lines.iter().any(|line| line.limit.is_refundable && !line.is_slot()) {
            self.extend_unsettled(steady);
        } else {
            self.extend_behind(steady);
        }
    }

    pub(super) fn note_unsettled(&mut self, steady: Micros) {
        if self.unsettled > 0 && steady < self.last_unsettled + UNSETTLED_FOR {
            self.extend_unsettled(steady);
        }
    }

    fn extend_unsettled(&mut self, steady: Micros) {
        if self.caller.link.unsettled_until < steady + 2 * UNSETTLED_STEP {
            self.caller.update_link(|link| link.unsettled_until = steady + 3 * UNSETTLED_STEP);
        }
    }

    pub(super) fn note_behind(&mut self, steady: Micros) {
        if self.owes_enforced {
            self.extend_behind(steady);
        }
    }

    fn extend_behind(&mut self, steady: Micros) {
        if !self.is_behind(steady + BEHIND_FOR / 2) {
            self.caller.update_link(|link| link.behind_until = steady + BEHIND_FOR);
        }
    }
}

/// Charges the proxy's copy if it has room. If not, it is at its capacity, and nothing more is owed.
fn count_without_limiting<H: Host>(limiter: &mut Limiter<H>, line: &mut Line, now: Now) {
    if line.is_charged() && !limiter.try_lines(std::slice::from_mut(line), now) {
        line.amount = 0;
    }
    line.verdict = Verdict::Pass;
}
