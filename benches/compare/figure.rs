//! One line of a table: what was measured, what it is set against, and whether that meets its target.

pub const TABLE_HEAD: &str = "| Row | Measured | Against | Ratio (95% interval) | Target | Result |\n| --- | --- | --- | --- | --- | --- |";

/// The median of some rounds, and the interval that holds the true median 95% of the time.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub median: f64,
    low: f64,
    high: f64,
}

impl Estimate {
    pub fn of(rounds: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = rounds.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let count = values.len();
        // How many rounds fall below the true median is binomial, with a deviation of √count / 2.
        let outside = (count as f64 / 2.0 - 0.98 * (count as f64).sqrt() - 0.5).max(0.0) as usize;
        let median = (values[(count - 1) / 2] + values[count / 2]) / 2.0;
        Self { median, low: values[outside], high: values[count - 1 - outside] }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    fn is_met_by(self, value: f64) -> bool {
        match self {
            Target::AtMost(bound) => value <= bound,
            Target::AtLeast(bound) => value >= bound,
        }
    }
}

pub struct Figure {
    detail: String,
    value: f64,
    unit: &'static str,
    reference: Option<(String, f64, Estimate)>,
    target: Option<Target>,
}

impl Figure {
    /// `detail` tells the figures of one row apart, and may be empty.
    pub fn new(detail: &str, value: f64, unit: &'static str) -> Self {
        Self { detail: detail.into(), value, unit, reference: None, target: None }
    }

    /// One series of rounds against another, by the ratio within each round.
    pub fn paired(
        detail: &str,
        rounds: &[f64],
        unit: &'static str,
        label: &str,
        reference: &[f64],
    ) -> Self {
        let median = |series: &[f64]| Estimate::of(series.iter().copied()).median;
        let ratio =
            Estimate::of(rounds.iter().zip(reference).map(|(value, reference)| value / reference));
        Self {
            reference: Some((label.into(), median(reference), ratio)),
            ..Self::new(detail, median(rounds), unit)
        }
    }

    pub fn against(self, label: &str, reference: f64) -> Self {
        Self::paired(&self.detail, &[self.value], self.unit, label, &[reference])
    }

    /// For the ratio if there is one, and otherwise for the value.
    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    pub fn met(&self) -> Option<bool> {
        Some(self.target?.is_met_by(self.judged().median))
    }

    fn judged(&self) -> Estimate {
        self.reference.as_ref().map_or(Estimate::of([self.value]), |(_, _, ratio)| *ratio)
    }

    pub fn line(&self, row: &str) -> String {
        let name =
            if self.detail.is_empty() { row.into() } else { format!("{row}: {}", self.detail) };
        let amount = |value| format!("{} {}", number(value), self.unit);
        let Estimate { median, low, high } = self.judged();
        let (against, ratio) = match &self.reference {
            None => Default::default(),
            Some((label, value, _)) => {
                let interval =
                    if low < high { format!(" ({low:.3} to {high:.3})") } else { String::new() };
                (format!("{label}: {}", amount(*value)), format!("{median:.3}{interval}"))
            }
        };
        let bound =
            |value: f64| if self.reference.is_some() { value.to_string() } else { amount(value) };
        let target = match self.target {
            None => String::new(),
            Some(Target::AtMost(value)) => format!("≤ {}", bound(value)),
            Some(Target::AtLeast(value)) => format!("≥ {}", bound(value)),
        };
        let result = self.met().map_or("", |met| if met { "met" } else { "**missed**" });
        let close =
            self.target.is_some_and(|target| target.is_met_by(low) != target.is_met_by(high));
        let doubt = if close { ", within noise" } else { "" };
        format!(
            "| {name} | {} | {against} | {ratio} | {target} | {result}{doubt} |",
            amount(self.value)
        )
    }
}

/// The medians of several runs of one row. A ratio's interval is then that between the runs.
pub fn merge(mut runs: Vec<Vec<Figure>>) -> Vec<Figure> {
    let mut merged = runs.remove(0);
    for (index, figure) in merged.iter_mut().enumerate().filter(|_| !runs.is_empty()) {
        let over_runs = |part: fn(&Figure) -> f64| {
            Estimate::of(runs.iter().map(|run| part(&run[index])).chain([part(figure)]))
        };
        let value = over_runs(|figure| figure.value).median;
        let against =
            over_runs(|figure| figure.reference.as_ref().map_or(0.0, |(_, value, _)| *value))
                .median;
        let ratio = over_runs(|figure| figure.judged().median);
        figure.value = value;
        figure.reference = figure.reference.take().map(|(label, ..)| (label, against, ratio));
    }
    merged
}

/// Two decimals for a small fraction, and otherwise a whole number in groups of three digits.
pub fn number(value: f64) -> String {
    if value.abs() < 100.0 && value.fract() != 0.0 {
        return format!("{value:.2}");
    }
    let digits = format!("{:.0}", value.abs());
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.join(","))
}
