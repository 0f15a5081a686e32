//! Prints the results as a Markdown table.

use crate::cases::{FIFO, FIFO_BY_DROP, Metric, SHAPE_PREFIX};
use crate::runner::{CaseResult, Run};

fn compute_median(runs: &[Run], value: impl Fn(&Run) -> f64) -> f64 {
    let mut values: Vec<_> = runs.iter().map(value).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl CaseResult {
    fn get_metric(&self, run: &Run) -> f64 {
        match self.case.metric {
            Metric::Rate => run.outcome.per_second,
            Metric::P99 => run.outcome.p99_micros,
            Metric::Utilization => run.outcome.per_second * self.case.sides[0].job.hold_micros as f64 / 1e4,
            Metric::Memory => run.megabytes,
        }
    }

    /// Returns the ratio of side `label` to the baseline. Above 1, the side is better.
    pub fn compute_ratio(&self, label: &str) -> Option<f64> {
        let side = self.case.sides.iter().position(|side| side.label == label)?;
        let ratio = compute_median(&self.runs[side], |run| self.get_metric(run))
            / compute_median(&self.runs[0], |run| self.get_metric(run));
        Some(if matches!(self.case.metric, Metric::Rate | Metric::Utilization) { ratio } else { ratio.recip() })
    }
}

pub fn print_header() {
    println!("| network | case | side | median | spread | ratio | p50 ms | p99 ms | requests |");
    println!("|---|---|---|--:|--:|--:|--:|--:|--:|");
}

pub fn print_rows(result: &CaseResult) {
    for (side, runs) in result.case.sides.iter().zip(&result.runs) {
        let values = runs.iter().map(|run| result.get_metric(run));
        let median = compute_median(runs, |run| result.get_metric(run));
        let max = values.clone().fold(0.0, f64::max);
        let min = values.fold(f64::MAX, f64::min);
        let spread = (max - min) / median.max(1.0) * 100.0;
        let formatted_median = match result.case.metric {
            Metric::Rate => format!("{median:.0}/s"),
            Metric::P99 => format!("{:.1} ms", median / 1e3),
            Metric::Utilization => format!("{median:.0}% in use"),
            Metric::Memory => format!("{median:.0} MB"),
        };
        let format_millis = |micros: f64| if micros > 0.0 { format!("{:.2}", micros / 1e3) } else { String::new() };
        println!(
            "| {} | {} | {} | {formatted_median} | {spread:.0}% | {:.2} | {} | {} | {:.3} |",
            result.network,
            result.case.name,
            side.label,
            result.compute_ratio(&side.label).unwrap_or(f64::NAN),
            format_millis(compute_median(runs, |run| run.outcome.p50_micros)),
            format_millis(compute_median(runs, |run| run.outcome.p99_micros)),
            compute_median(runs, |run| run.requests_per_cycle),
        );
    }
}

pub fn print_means(results: &[CaseResult]) {
    println!();
    let shapes: Vec<_> = results.iter().filter(|result| result.case.name.starts_with(SHAPE_PREFIX)).collect();
    for shapes in shapes.chunk_by(|a, b| a.network == b.network) {
        for label in [FIFO, FIFO_BY_DROP].into_iter().filter(|label| shapes[0].compute_ratio(label).is_some()) {
            let log_mean = shapes.iter().filter_map(|shape| shape.compute_ratio(label)).map(f64::ln).sum::<f64>()
                / shapes.len() as f64;
            println!(
                "{}, {label}: geometric mean {:.2} over {} shapes",
                shapes[0].network,
                log_mean.exp(),
                shapes.len()
            );
        }
    }
}
