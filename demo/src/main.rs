//! Runs one scenario under each fairness policy and with a cached lock, on a temporary server, and prints timelines.
//! Then shows how priorities and tenants order the waiters of a mutex.

mod grant_order;
mod report;
mod scenario;

use zk_recipes::{BoxError, Fairness};
use zk_recipes_testkit::Cluster;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    report::print_introduction();
    let mut results = Vec::new();
    let uncached_variants = Fairness::ALL.iter().map(|policy| (*policy, false));
    for (policy, is_cached) in uncached_variants.chain([(Fairness::StrictFifo, true)]) {
        let label = if is_cached { format!("{policy}, cached") } else { policy.to_string() };
        let acquisitions = scenario::run(&server.connect_string(), policy, is_cached).await?;
        report::print_timeline(&label, &acquisitions);
        results.push((label, acquisitions));
    }
    report::print_summary(&results);
    grant_order::print_grant_orders(&server.connect_string()).await
}
