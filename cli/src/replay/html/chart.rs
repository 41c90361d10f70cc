//! Requests and rejections over time, as stacked bars in SVG.

use std::io::{self, Write};

use tidegate::time::{DAY, Millis, Timestamp};

use crate::replay::phrases::{count, instant, span};
use crate::replay::report::{Timeline, round_span};

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 170.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 24.0;
const MOST_TIME_LABELS: u64 = 9;

pub fn write(out: &mut impl Write, timeline: &Timeline, rejected_label: &str) -> io::Result<()> {
    let peak = timeline.bars.iter().map(|bar| bar.requests).max().unwrap_or(0);
    let grid_step = round_count(peak.div_ceil(4));
    let ceiling = peak.max(1).next_multiple_of(grid_step);
    let height_of = |requests: u64| (BOTTOM - TOP) * requests as f64 / ceiling as f64;

    let caption = format!("Requests in each {}, UTC", span(timeline.step));
    writeln!(
        out,
        r#"<figure><figcaption>{caption}<i class="rest"></i>within the limits<i class="over"></i>{rejected_label}</figcaption>
<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{caption}">"#
    )?;
    for level in (0..=ceiling).step_by(grid_step as usize) {
        let (x, y, level) = (LEFT - 8.0, BOTTOM - height_of(level), count(level));
        writeln!(
            out,
            r#"<path d="M{LEFT} {y:.1}H{RIGHT}"/><text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{level}</text>"#
        )?;
    }
    write_time_axis(out, timeline)?;

    let pitch = (RIGHT - LEFT) / timeline.bars.len() as f64;
    for (index, bar) in timeline.bars.iter().enumerate().filter(|(_, bar)| bar.requests > 0) {
        let time = instant(timeline.start + timeline.step * index as u64);
        let (requests, rejected) = (count(bar.requests), count(bar.rejected));
        write!(out, "<g><title>{time}: requests {requests}, {rejected_label} {rejected}</title>")?;
        // At least one unit high, so that a single request or rejection shows.
        let whole = height_of(bar.requests).max(1.0);
        let over = if bar.rejected > 0 { height_of(bar.rejected).max(1.0) } else { 0.0 };
        let (x, width) = (LEFT + index as f64 * pitch, pitch * 0.85);
        for (class, top, height) in [("rest", whole - over, whole - over), ("over", whole, over)] {
            if height > 0.0 {
                let y = BOTTOM - top;
                write!(
                    out,
                    r#"<rect class="{class}" x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}"/>"#
                )?;
            }
        }
        writeln!(out, "</g>")?;
    }
    writeln!(out, "</svg></figure>")
}

fn write_time_axis(out: &mut impl Write, timeline: &Timeline) -> io::Result<()> {
    let length = timeline.step * timeline.bars.len() as u64;
    let step = round_span(Millis(length.0.div_ceil(MOST_TIME_LABELS)));
    let format = match step {
        Millis(..60_000) => "%H:%M:%S",
        _ if step >= DAY => "%Y-%m-%d",
        _ if length > DAY => "%b %-d %H:%M",
        _ => "%H:%M",
    };
    let first = timeline.start.0.next_multiple_of(step.0);
    for time in (first..=(timeline.start + length).0).step_by(step.0 as usize).map(Timestamp) {
        let x = LEFT + (RIGHT - LEFT) * time.since(timeline.start).0 as f64 / length.0 as f64;
        let (y, label) = (HEIGHT - 4.0, instant(time).strftime(format));
        writeln!(
            out,
            r#"<path d="M{x:.1} {BOTTOM}v5"/><text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#
        )?;
    }
    Ok(())
}

/// The least of 1, 2, 5, 10, 20 and so on that is at least `least`.
fn round_count(least: u64) -> u64 {
    let power = 10_u64.pow(least.max(1).ilog10());
    [1, 2, 5]
        .into_iter()
        .map(|digit| digit * power)
        .find(|&round| round >= least)
        .unwrap_or(10 * power)
}
