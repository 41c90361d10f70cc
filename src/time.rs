//! Durations and instants. Each clock has its own type, so that they cannot be mixed up.
//!
//! Limits count whole milliseconds since the Unix epoch, on the proxy's wall clock or on Redis's.
//! Waits are timed in microseconds, on clocks that never step.

use std::ops::{Add, Div, Mul, Sub};

use serde::{Deserialize, Serialize};

macro_rules! time_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u64);
    };
}

macro_rules! duration {
    ($(#[$doc:meta])* $name:ident) => {
        time_type!($(#[$doc])* $name);

        impl $name {
            pub const ZERO: Self = Self(0);
        }

        impl Add for $name {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        /// Stops at zero.
        impl Sub for $name {
            type Output = Self;

            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl Mul<u64> for $name {
            type Output = Self;

            fn mul(self, factor: u64) -> Self {
                Self(self.0 * factor)
            }
        }

        impl Div<u64> for $name {
            type Output = Self;

            fn div(self, divisor: u64) -> Self {
                Self(self.0 / divisor)
            }
        }
    };
}

macro_rules! instant {
    ($(#[$doc:meta])* $name:ident in $duration:ident) => {
        time_type!($(#[$doc])* $name);

        impl $name {
            pub const NEVER: Self = Self(u64::MAX);

            /// The time from `earlier` to this, or zero if `earlier` is in fact later.
            pub fn since(self, earlier: Self) -> $duration {
                $duration(self.0.saturating_sub(earlier.0))
            }

            /// The time between the two, in either order. A wall clock can step back.
            pub fn distance(self, other: Self) -> $duration {
                $duration(self.0.abs_diff(other.0))
            }
        }

        /// Stops at `NEVER`.
        impl Add<$duration> for $name {
            type Output = Self;

            fn add(self, duration: $duration) -> Self {
                Self(self.0.saturating_add(duration.0))
            }
        }

        /// Stops at the clock's zero.
        impl Sub<$duration> for $name {
            type Output = Self;

            fn sub(self, duration: $duration) -> Self {
                Self(self.0.saturating_sub(duration.0))
            }
        }
    };
}

duration! {
    /// A duration in milliseconds, such as a limit's window.
    Millis
}

duration! {
    /// A duration in microseconds, such as a wait for Redis.
    Micros
}

instant! {
    /// Milliseconds since the Unix epoch, on whichever [`Clock`] a counter runs on.
    Timestamp in Millis
}

instant! {
    /// An instant on the monotonic clock that all of a proxy's workers share.
    SteadyTime in Micros
}

instant! {
    /// An instant on one worker's event-loop clock, which pauses while the worker is too busy to
    /// read its sockets. Redis's timeouts run on it.
    LoopTime in Micros
}

pub const SECOND: Millis = Millis(1_000);
pub const DAY: Millis = Millis(86_400_000);

/// The last instant that a stored entry can name, in the year 2109. Clocks are clamped to it.
pub const END_OF_TIME: Timestamp = Timestamp((1 << 42) - 1);

impl Millis {
    /// Rounded up.
    pub fn seconds(self) -> u64 {
        self.0.div_ceil(SECOND.0)
    }
}

impl Micros {
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000)
    }

    /// Rounded up.
    pub fn to_millis(self) -> Millis {
        Millis(self.0.div_ceil(1_000))
    }
}

impl From<Millis> for Micros {
    fn from(duration: Millis) -> Self {
        Self::from_millis(duration.0)
    }
}

impl Timestamp {
    pub const EPOCH: Self = Self(0);

    /// How far this is into its period, if periods of that length start at the epoch.
    pub fn phase(self, period: Millis) -> Millis {
        Millis(self.0 % period.0)
    }

    /// Moves it by a number of milliseconds that may be negative.
    pub fn shifted(self, millis: i64) -> Self {
        Self(self.0.saturating_add_signed(millis))
    }
}

/// Which clock a counter runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Proxy,
    Redis,
}

/// A reading of the proxy's wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProxyTime(pub Timestamp);

/// A reading of Redis's clock, or an estimate of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RedisTime(pub Timestamp);

/// The current instant on both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    proxy: Timestamp,
    redis: Timestamp,
}

impl Now {
    /// The proxy's clock stands in for Redis's while that is unknown.
    pub fn new(proxy: ProxyTime, redis: Option<RedisTime>) -> Self {
        let redis = redis.map_or(proxy.0, |redis| redis.0);
        Self { proxy: proxy.0.min(END_OF_TIME), redis: redis.min(END_OF_TIME) }
    }

    /// The same instant with another time on Redis's clock.
    pub fn with_redis(self, redis: RedisTime) -> Self {
        Self::new(ProxyTime(self.proxy), Some(redis))
    }

    pub fn on(self, clock: Clock) -> Timestamp {
        match clock {
            Clock::Proxy => self.proxy,
            Clock::Redis => self.redis,
        }
    }

    pub fn earlier_by(self, duration: Millis) -> Self {
        Self { proxy: self.proxy - duration, redis: self.redis - duration }
    }
}

/// The start of the UTC calendar month after the one that holds `instant`.
pub fn next_month(instant: Timestamp) -> Timestamp {
    // Counted from 1 March 1968, a leap day is the last of every 1,461 days, until 2100.
    const DAYS_BEFORE_EPOCH: u64 = 671;
    const MARCH_2100: u64 = 47_541;
    const MONTHS_FROM_MARCH: [u64; 11] = [31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31];

    let today = instant.0 / DAY.0;
    let day_of_cycle = (today + DAYS_BEFORE_EPOCH + u64::from(today >= MARCH_2100)) % 1_461;
    let year_of_cycle = (day_of_cycle / 365).min(3);
    let day_of_year = day_of_cycle - year_of_cycle * 365;
    let is_leap = year_of_cycle == 3 && !(MARCH_2100 - 365..MARCH_2100).contains(&today);

    let mut month_end = 0;
    for days in MONTHS_FROM_MARCH {
        month_end += days;
        if day_of_year < month_end {
            return Timestamp((today + month_end - day_of_year) * DAY.0);
        }
    }
    Timestamp((today + 365 + u64::from(is_leap) - day_of_year) * DAY.0)
}

#[cfg(all(test, not(target_family = "wasm")))]
mod tests {
    use super::*;

    #[test]
    fn months_agree_with_a_calendar_library_on_every_day() {
        let mut date = jiff::civil::date(1970, 1, 1);
        for day in 0..END_OF_TIME.0 / DAY.0 {
            let days_left = (date.days_in_month() - date.day() + 1) as u64;
            for instant in [day * DAY.0, (day + 1) * DAY.0 - 1].map(Timestamp) {
                assert_eq!(next_month(instant), Timestamp((day + days_left) * DAY.0), "{date}");
            }
            date = date.tomorrow().unwrap();
        }
    }
}
