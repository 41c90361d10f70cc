//! What a replay found. `--json` prints this as it is, and the text and the page are made from it.

use serde::Serialize;
use tidegate::time::{DAY, Millis, SECOND, Timestamp};

#[derive(Serialize)]
pub struct Report {
    pub policy: String,
    pub files: Vec<String>,
    /// The times of the first and the last request, in RFC 3339.
    pub from: String,
    pub to: String,
    pub requests: u64,
    pub rejected: u64,
    /// Requests that passed, and that a shadow rule would have rejected.
    pub would_reject: u64,
    pub out_of_order: u64,
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
    pub rules: Vec<RuleReport>,
    #[serde(skip)]
    pub timeline: Timeline,
}

#[derive(Serialize)]
pub struct Skipped {
    pub lines: u64,
    pub reason: &'static str,
    pub first_file: String,
    pub first_line: u64,
}

#[derive(Default, Serialize)]
pub struct RuleReport {
    pub name: String,
    pub shadow: bool,
    pub matched: u64,
    /// For a shadow rule, what it would have rejected.
    pub rejected: u64,
    /// Among those rejected.
    pub banned: u64,
    pub bad_requests: u64,
    pub delayed: u64,
    pub clients: u64,
    pub clients_rejected: u64,
    pub hit_hardest: Vec<Client>,
    pub limits: Vec<LimitReport>,
    pub warnings: Vec<String>,
    /// It held some request to a concurrency limit.
    #[serde(skip)]
    pub has_slots: bool,
    #[serde(skip)]
    pub timeline: Timeline,
}

impl RuleReport {
    pub fn count(&mut self, bar: usize, rejected: bool) {
        self.matched += 1;
        self.rejected += u64::from(rejected);
        self.timeline.count(bar, rejected);
    }
}

#[derive(Serialize)]
pub struct Client {
    pub key: String,
    pub requests: u64,
    pub rejected: u64,
}

#[derive(Serialize)]
pub struct LimitReport {
    pub limit: u64,
    /// Such as "30 per 1m (sliding_log)".
    pub description: String,
    pub clients: u64,
    /// Absent where no limit would do: the burst is too small.
    pub least_for_nobody: Option<u64>,
    pub least_for_top_percent: Option<u64>,
}

/// Requests over time.
#[derive(Clone, Default)]
pub struct Timeline {
    pub start: Timestamp,
    pub step: Millis,
    pub bars: Vec<Bar>,
}

#[derive(Clone, Copy, Default)]
pub struct Bar {
    pub requests: u64,
    pub rejected: u64,
}

/// The least round span that is at least `least` long.
pub fn round_span(least: Millis) -> Millis {
    const SECONDS: [u64; 17] =
        [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1_800, 3_600, 7_200, 10_800, 21_600, 43_200];
    let within_a_day =
        SECONDS.into_iter().map(|seconds| SECOND * seconds).find(|&span| span >= least);
    within_a_day.unwrap_or(Millis(least.0.next_multiple_of(DAY.0)))
}

impl Timeline {
    const MOST_BARS: u64 = 150;

    pub fn covering(first: Timestamp, last: Timestamp) -> Self {
        let step = round_span(Millis(last.since(first).0.div_ceil(Self::MOST_BARS)));
        let start = first - first.phase(step);
        Self {
            start,
            step,
            bars: vec![Bar::default(); (last.since(start).0 / step.0 + 1) as usize],
        }
    }

    pub fn bar_at(&self, time: Timestamp) -> usize {
        (time.since(self.start).0 / self.step.0) as usize
    }

    pub fn count(&mut self, bar: usize, rejected: bool) {
        self.bars[bar].requests += 1;
        self.bars[bar].rejected += u64::from(rejected);
    }
}
