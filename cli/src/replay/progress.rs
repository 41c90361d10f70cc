//! The progress bar. It shows only when standard error is a terminal.

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::input::is_standard_input;

/// A bar over the bytes of the logs, or a running count where their size is not known.
pub fn for_reading(logs: &[PathBuf]) -> ProgressBar {
    let size = |path: &PathBuf| {
        let file = path.metadata().ok().filter(|file| file.is_file() && !is_standard_input(path));
        file.map(|file| file.len())
    };
    let total: Option<u64> = logs.iter().map(size).sum();
    let template = if total.is_some() { BAR } else { "{msg:13} {bytes}" };
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style(template)).with_message("Reading").with_finish(ProgressFinish::AndClear)
}

const BAR: &str = "{msg:13} {wide_bar} {percent:>3}%";

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

/// Counts records, and moves the bar only now and then, because that reads the clock.
pub struct Counter<'a> {
    bar: &'a ProgressBar,
    count: u64,
}

impl<'a> Counter<'a> {
    pub fn start(bar: &'a ProgressBar, stage: &'static str, total: u64) -> Self {
        bar.set_position(0);
        bar.set_length(total);
        bar.set_style(style(BAR));
        bar.set_message(stage);
        Self { bar, count: 0 }
    }

    #[inline]
    pub fn step(&mut self) {
        self.count += 1;
        if self.count.is_multiple_of(8_192) {
            self.bar.set_position(self.count);
        }
    }
}
