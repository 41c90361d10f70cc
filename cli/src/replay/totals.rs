//! Counts of what the logs hold.

use super::entry::{EntryWriter, Signs};
use super::fields::Fields;
use super::format::LogTime;

pub struct Totals {
    pub requests: u64,
    pub with_status: u64,
    pub with_duration: u64,
    pub with_unused_forwarded: u64,
    /// For each of the [`Fields`].
    pub with_field: Vec<u64>,
    /// Requests that are earlier than the one before them in their file.
    pub out_of_order: u64,
    pub earliest: LogTime,
    pub latest: LogTime,
    pub signs: Signs,
}

impl Totals {
    pub fn new(fields: &Fields) -> Self {
        Self {
            requests: 0,
            with_status: 0,
            with_duration: 0,
            with_unused_forwarded: 0,
            with_field: vec![0; fields.0.len()],
            out_of_order: 0,
            earliest: LogTime::MAX,
            latest: 0,
            signs: Signs::default(),
        }
    }

    #[inline]
    pub fn count(&mut self, entry: &EntryWriter, time: LogTime, previous: LogTime) {
        self.requests += 1;
        self.with_status += u64::from(entry.status.is_some());
        self.with_duration += u64::from(entry.duration.is_some());
        self.with_unused_forwarded += u64::from(entry.has_unused_forwarded);
        entry.present.iter().for_each(|field| self.with_field[field.0] += 1);
        self.out_of_order += u64::from(time < previous);
        self.earliest = self.earliest.min(time);
        self.latest = self.latest.max(time);
        self.signs.add(entry.signs);
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.with_status += other.with_status;
        self.with_duration += other.with_duration;
        self.with_unused_forwarded += other.with_unused_forwarded;
        self.with_field.iter_mut().zip(&other.with_field).for_each(|(sum, more)| *sum += more);
        self.out_of_order += other.out_of_order;
        self.earliest = self.earliest.min(other.earliest);
        self.latest = self.latest.max(other.latest);
        self.signs.add(other.signs);
    }
}
