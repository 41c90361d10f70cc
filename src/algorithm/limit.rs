//! One limit, as the limiter enforces it.

use crate::digest::Digest;
use crate::time::{DAY, Millis};

/// The largest limit, burst or cost. Sums of a few stay exact in the doubles of a Redis script.
pub const MAX_AMOUNT: u64 = 1_000_000_000_000_000;

/// The longest window.
pub const MAX_WINDOW: Millis = Millis(366 * DAY.0);

/// The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    FixedWindow = 1,
    SlidingLog = 2,
    SlidingCounter = 3,
    TokenBucket = 4,
    LeakyBucket = 5,
    Concurrency = 6,
}

/// Where a fixed window starts. The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Align {
    Clock = 0,
    FirstRequest = 1,
    Staggered = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// From 1 ms to [`MAX_WINDOW`].
    Span(Millis),
    /// The UTC calendar month: for a fixed window on the clock only.
    Month,
    /// For concurrency, and for a limit of 0.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub limit: u64,
    /// What a bucket holds, where that is not `limit`.
    pub burst: Option<u64>,
    /// How long a bucket may delay a request.
    pub max_delay: Millis,
    /// For a fixed window on the clock: how many minutes that clock is ahead of UTC.
    pub utc_offset: i16,
    /// The response may refund the charge, so a bucket keeps what an exact refund needs.
    pub is_refundable: bool,
    algorithm: Algorithm,
    window: Window,
    align: Align,
    counter_id: u64,
}

impl Limit {
    pub fn new(algorithm: Algorithm, limit: u64, window: Window, align: Align) -> Self {
        let span = match window {
            Window::Span(span) => span.0,
            Window::Month => u64::MAX,
            Window::None => 0,
        };
        let id = Digest::default()
            .child()
            .field(algorithm as u8, &span.to_le_bytes())
            .field(align as u8, &[]);
        let burst = (algorithm == Algorithm::LeakyBucket).then_some(1);
        Self {
            limit,
            burst,
            max_delay: Millis::ZERO,
            utc_offset: 0,
            is_refundable: false,
            algorithm,
            window,
            align,
            counter_id: id.finish().low,
        }
    }

    /// The same limit on the counter of this name, which no limit of a policy can share.
    pub fn named(mut self, purpose: &str) -> Self {
        self.counter_id = Digest::of(purpose.as_bytes()).low;
        self
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn window(&self) -> Window {
        self.window
    }

    pub fn align(&self) -> Align {
        self.align
    }

    /// Equal for limits that use the same counter of a client: same algorithm, window and alignment.
    pub fn counter_id(&self) -> u64 {
        self.counter_id
    }

    /// The most that can be in use at once.
    pub fn capacity(&self) -> u64 {
        if self.limit == 0 { 0 } else { self.burst.unwrap_or(self.limit) }
    }

    /// The window's length: 31 days for a month, and 1 ms where there is none.
    pub fn span(&self) -> Millis {
        match self.window {
            Window::Span(span) => span.max(Millis(1)),
            Window::Month => DAY * 31,
            Window::None => Millis(1),
        }
    }

    /// What a request of this cost takes. Concurrency counts requests, whatever they cost.
    pub fn amount(&self, cost: u64) -> u64 {
        if self.algorithm == Algorithm::Concurrency { 1 } else { cost }
    }
}
