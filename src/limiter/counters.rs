//! Applying lines to a page.

use super::{Line, Role, ban};
use crate::algorithm::{Meter, Quota, Stored, Verdict};
use crate::store::{Page, Rank};
use crate::time::{Millis, Now};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    IfThereIsRoom,
    /// Redis has admitted the request, whatever this page says.
    Regardless,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Add(u64),
    GiveBack(u64),
    /// For slots: how many the holder knows that it has.
    Renew(u64),
}

/// Holds the buffer that states are saved through.
#[derive(Default)]
pub struct Counters {
    state: Vec<u8>,
}

impl Counters {
    /// Runs `act` on a line's counter, and saves the counter if it returns true.
    #[inline]
    pub fn with_meter(
        &mut self,
        page: &mut Page,
        line: &Line,
        now: Millis,
        act: impl FnOnce(&mut Meter) -> bool,
    ) {
        let entry = page.find(line.tag());
        let mut meter =
            Meter::load(&line.limit, entry.map(|entry| page.stored(entry)), line.client, now);
        if !act(&mut meter) {
            return;
        }
        let rank = match line.role {
            _ if line.shadow => Rank::SHADOW,
            Role::Ban => Rank::LAST_TO_GO,
            _ if line.is_slot() => Rank::LAST_TO_GO,
            _ => Rank::share(meter.used(), line.limit.capacity()),
        };
        let expires = meter.save(&mut self.state);
        drop(meter);
        match (expires, entry) {
            (Some(expires), _) => page.put(
                entry,
                line.tag(),
                Stored { expires, state: &self.state },
                line.clock,
                rank,
            ),
            (None, Some(entry)) => page.remove(entry),
            (None, None) => {}
        }
    }

    pub fn used(&mut self, page: &mut Page, line: &Line, now: Millis) -> u64 {
        let mut used = 0;
        self.with_meter(page, line, now, |meter| {
            used = meter.used();
            false
        });
        used
    }

    pub fn add(&mut self, page: &mut Page, line: &Line, amount: u64, now: Millis) -> Quota {
        self.change(page, line, Change::Add(amount), now)
    }

    pub fn give_back(&mut self, page: &mut Page, line: &Line, amount: u64, now: Millis) -> Quota {
        self.change(page, line, Change::GiveBack(amount), now)
    }

    /// Charges one client's lines to its page and fills in their verdicts. If it returns false,
    /// some line has no room, and the page must be thrown away.
    #[inline]
    pub fn charge(&mut self, page: &mut Page, lines: &mut [Line], now: Now, mode: Mode) -> bool {
        let mut fits = true;
        for line in lines.iter_mut().filter(|line| line.role != Role::Strikes) {
            let (mut verdict, mut mark, mut quota) = (Verdict::Pass, line.mark, line.quota);
            self.with_meter(page, line, now.on(line.clock), |meter| {
                verdict = meter.verdict(line.amount);
                if verdict.rejects() && (mode == Mode::Regardless || line.role == Role::Unsettled) {
                    verdict = if line.limit.max_delay > 0 {
                        Verdict::Hold(line.limit.max_delay)
                    } else {
                        Verdict::Pass
                    };
                }
                let charged = line.is_charged() && !verdict.rejects();
                if charged {
                    mark = meter.add(line.amount, mark);
                }
                quota = meter.quota();
                charged
            });
            (line.verdict, line.mark, line.quota) = (verdict, mark, quota);
            fits &= !verdict.rejects();
        }
        if !fits {
            ban::extend_waits(lines, now);
        }
        fits
    }

    /// Changes a counter whether or not it has room, and returns its quota after that.
    pub fn change(&mut self, page: &mut Page, line: &Line, change: Change, now: Millis) -> Quota {
        let mut quota = line.quota;
        self.with_meter(page, line, now, |meter| {
            match change {
                Change::Add(amount) => _ = meter.add(amount, line.mark),
                Change::GiveBack(amount) => meter.give_back(amount, line.mark),
                Change::Renew(held) => meter.renew(held, line.mark),
            }
            quota = meter.quota();
            true
        });
        quota
    }
}
