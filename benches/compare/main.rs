//! Runs zk-recipes and its peers alternately against one real server, and prints a table. See docs/performance.md.

mod cases;
mod chart;
mod driver;
mod job;
#[path = "../../tests/peers/mod.rs"]
mod peers;
mod rebalance;
mod runner;
mod soak;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

use cases::Network;
use runner::Runner;

#[derive(Parser)]
struct Options {
    /// Run only the cases whose network and name together contain all of these words
    filter: Vec<String>,
    /// One short run of each loopback case
    #[arg(long)]
    quick: bool,
    /// In addition to each case's baseline, run only these sides
    #[arg(long, value_delimiter = ',')]
    sides: Vec<String>,
    /// Runs per row
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Also draw the lock shapes into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Run a soak test instead: lock new paths for MINUTES and report the resident set size
    #[arg(long, value_name = "MINUTES")]
    soak: Option<u32>,
    /// Measure leaves and joins with 10,000 shards and 100 members instead
    #[arg(long)]
    rebalance: bool,
    #[arg(long, hide = true)]
    driver: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() {
    let options = Options::parse();
    if options.driver {
        return driver::serve_jobs().await;
    }
    if options.rebalance {
        return rebalance::run().await;
    }
    if let Some(minutes) = options.soak {
        return soak::run(minutes).await;
    }
    let (runs, run_millis) = if options.quick { (1, 500) } else { (options.runs.max(1), 1_500) };
    let mut results = Vec::new();
    table::print_header();
    for network in [Network::Loopback, Network::Delayed, Network::Ensemble] {
        let matches_filter = |name: &str| options.filter.iter().all(|word| format!("{network} {name}").contains(word));
        let cases: Vec<_> = cases::build_cases(network).into_iter().filter(|case| matches_filter(&case.name)).collect();
        if cases.is_empty() || (options.quick && network != Network::Loopback) {
            continue;
        }
        let mut runner = Runner::start(network, runs, Duration::from_millis(run_millis)).await;
        for mut case in cases {
            let baseline = case.sides[0].label.clone();
            case.sides.retain(|side| {
                options.sides.is_empty() || side.label == baseline || options.sides.contains(&side.label)
            });
            let result = runner.measure(case).await;
            table::print_rows(&result);
            results.push(result);
        }
    }
    table::print_means(&results);
    if let Some(file) = options.chart {
        std::fs::write(file, chart::render_svg(&results)).unwrap();
    }
}
