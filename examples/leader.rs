//! Three hosts share a periodic job. Each shuts down after it has run the job twice, and the next takes over.

use std::time::Duration;

use zk_recipes::{BoxError, CancellationToken, Error, Framework};
use zk_recipes_testkit::Cluster;

async fn run_host(servers: String, id: &'static str) -> Result<(), Error> {
    let zk = Framework::builder(servers).connect().await?;
    let election = zk.election("/leader")?;
    let shutdown = CancellationToken::new();
    let mut run_count = 0;
    let run = election.run_periodic(id, Duration::from_millis(100), shutdown.clone(), |leadership, _cancelled| {
        run_count += 1;
        if run_count == 2 {
            shutdown.cancel(); // A service does this on SIGTERM. The run still finishes.
        }
        async move {
            println!("{id} runs the job, with token {}", leadership.token());
            leadership.transaction().set_or_create("/last-report", id).await?;
            Ok(())
        }
    });
    run.await?;
    zk.close().await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    futures::future::try_join_all(["host-1", "host-2", "host-3"].map(|id| run_host(server.connect_string(), id)))
        .await?;
    Ok(())
}
