//! Formats the results as Markdown tables.

use std::fmt;

#[derive(Default)]
pub struct ResultTable {
    measurement_rows: Vec<String>,
    command_rows: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Measurement {
    value: f64,
    unit: &'static str,
}

impl Measurement {
    pub fn from_millis(value: f64) -> Self {
        Self { value, unit: "ms" }
    }

    pub fn from_mebibytes(value: f64) -> Self {
        Self { value, unit: "MiB" }
    }

    pub fn from_count(count: usize) -> Self {
        Self { value: u32::try_from(count).unwrap().into(), unit: "" }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precision = match self.unit {
            "MiB" => 2,
            "ms" if self.value < 100.0 => 1,
            _ => 0,
        };
        formatter.write_str(format!("{:.precision$} {}", self.value, self.unit).trim_end())
    }
}

pub fn compute_median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// Returns the median of `samples` as a named baseline, or `None` if the implementation was skipped.
pub fn compute_baseline<'a>(
    name: &'a str,
    samples: &[f64],
    to_measurement: fn(f64) -> Measurement,
) -> Option<(&'a str, Measurement)> {
    if samples.is_empty() { None } else { Some((name, to_measurement(compute_median(samples)))) }
}

/// The duration of one command on one input.
pub struct CommandTiming {
    pub command: &'static str,
    pub input_description: String,
    pub duration_millis: f64,
    /// The name and the duration in milliseconds of the closest equivalent command of another tool.
    pub baseline: Option<(&'static str, f64)>,
    /// The goal: the highest acceptable ratio of `duration_millis` to `baseline`.
    pub max_ratio: Option<f64>,
}

/// Formats the cells of the columns Baseline, Ratio and Goal.
fn format_comparison(result: Measurement, baseline: Option<(&str, Measurement)>, max_ratio: Option<f64>) -> String {
    let Some((name, baseline)) = baseline else {
        return format!(" |  | {}", max_ratio.map_or_default(|max_ratio| format!("{max_ratio}: not measured")));
    };
    let ratio = result.value / baseline.value;
    let goal = match max_ratio {
        Some(max_ratio) if ratio <= max_ratio => format!("{max_ratio}: met"),
        Some(max_ratio) => format!("{max_ratio}: MISSED"),
        None => String::new(),
    };
    format!("{baseline}, {name} | {ratio:.2} | {goal}")
}

impl ResultTable {
    /// Adds a row. The goal is met if the ratio of `result` to `baseline` is at most `max_ratio`.
    pub fn add_comparison(
        &mut self,
        title: &str,
        result: Measurement,
        baseline: Option<(&str, Measurement)>,
        max_ratio: Option<f64>,
    ) {
        let row = format!("| {title} | {result} | {} |", format_comparison(result, baseline, max_ratio));
        eprintln!("{row}");
        self.measurement_rows.push(row);
    }

    /// Adds one row per command, from its timings on a small and on a ten times larger input.
    pub fn add_scaling_rows(&mut self, [small_timings, large_timings]: [Vec<CommandTiming>; 2]) {
        for (small, large) in small_timings.into_iter().zip(large_timings) {
            let result = Measurement::from_millis(large.duration_millis);
            let baseline = large.baseline.map(|(name, millis)| (name, Measurement::from_millis(millis)));
            let row = format!(
                "| `{}` | {} | {result} | {} | {} | {:.1} |",
                large.command,
                large.input_description,
                format_comparison(result, baseline, large.max_ratio),
                Measurement::from_millis(small.duration_millis),
                large.duration_millis / small.duration_millis,
            );
            eprintln!("{row}");
            self.command_rows.push(row);
        }
    }
}

impl fmt::Display for ResultTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "| Measurement | Result | Baseline | Ratio | Goal |\n|---|---:|---|---:|---|")?;
        writeln!(formatter, "{}\n", self.measurement_rows.join("\n"))?;
        writeln!(formatter, "| Command | Input | Result | Baseline | Ratio | Goal | A tenth of the input | Growth |")?;
        writeln!(formatter, "|---|---|---:|---|---:|---|---:|---:|\n{}", self.command_rows.join("\n"))
    }
}
