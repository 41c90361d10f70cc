//! Instants and spans. Limits count in whole milliseconds.

/// An instant since the Unix epoch, or a span.
pub type Millis = u64;

/// An instant on the proxy's steady clock, which never steps, or a span. It times waits, not limits.
pub type Micros = u64;

pub const MICROS_PER_MILLI: Micros = 1_000;

pub const SECOND: Millis = 1_000;
pub const DAY: Millis = 86_400 * SECOND;

/// The last instant that a stored entry can name, in the year 2109. Clocks are clamped to it, so
/// that adding a window to the time cannot overflow.
pub const END_OF_TIME: Millis = (1 << 42) - 1;

/// Which clock a counter runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Proxy,
    Redis,
}

/// One instant, as both clocks tell it.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    proxy: Millis,
    redis: Millis,
}

impl Now {
    pub fn new(proxy: Millis, redis: Millis) -> Self {
        Self { proxy: proxy.min(END_OF_TIME), redis: redis.min(END_OF_TIME) }
    }

    #[inline]
    pub fn on(self, clock: Clock) -> Millis {
        match clock {
            Clock::Proxy => self.proxy,
            Clock::Redis => self.redis,
        }
    }

    pub fn earlier_by(self, span: Millis) -> Self {
        Self { proxy: self.proxy.saturating_sub(span), redis: self.redis.saturating_sub(span) }
    }
}

impl From<Millis> for Now {
    fn from(instant: Millis) -> Self {
        Self::new(instant, instant)
    }
}

/// The start of the UTC calendar month after the one that holds `instant`.
pub fn next_month(instant: Millis) -> Millis {
    // Counted from 1 March 1968, a leap day is the last of every 1,461 days, until 2100.
    const DAYS_BEFORE_EPOCH: u64 = 671;
    const MARCH_2100: u64 = 47_541;
    const MONTHS_FROM_MARCH: [u64; 11] = [31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31];

    let today = instant / DAY;
    let day_of_cycle = (today + DAYS_BEFORE_EPOCH + u64::from(today >= MARCH_2100)) % 1_461;
    let year_of_cycle = (day_of_cycle / 365).min(3);
    let day_of_year = day_of_cycle - year_of_cycle * 365;
    let is_leap = year_of_cycle == 3 && !(MARCH_2100 - 365..MARCH_2100).contains(&today);

    let mut month_end = 0;
    for days in MONTHS_FROM_MARCH {
        month_end += days;
        if day_of_year < month_end {
            return (today + month_end - day_of_year) * DAY;
        }
    }
    (today + 365 + u64::from(is_leap) - day_of_year) * DAY
}

#[cfg(all(test, not(target_family = "wasm")))]
mod tests {
    use super::*;

    #[test]
    fn months_agree_with_a_calendar_library_on_every_day() {
        let mut date = jiff::civil::date(1970, 1, 1);
        for day in 0..END_OF_TIME / DAY {
            let days_left = (date.days_in_month() - date.day() + 1) as u64;
            for instant in [day * DAY, (day + 1) * DAY - 1] {
                assert_eq!(next_month(instant), (day + days_left) * DAY, "{date}");
            }
            date = date.tomorrow().unwrap();
        }
    }
}
