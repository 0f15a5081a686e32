//! The zk-recipes driver, a separate process like the peers. It mirrors benches/peers/CuratorBench.java.

mod caches;
mod locks;
mod operations;
mod recipes;
mod recorder;
mod watches;

use futures::future::{join_all, try_join_all};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::runtime::Handle;
use zk_recipes::Framework;

use crate::job::{Job, Outcome};

pub async fn serve_jobs() {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        let outcome = tokio::spawn(run_job(Job::parse(&line))).await.unwrap();
        println!("{outcome}");
    }
}

async fn run_job(job: Job) -> Outcome {
    let sessions = try_join_all((0..job.sessions).map(|_| Framework::builder(&job.servers).connect())).await.unwrap();
    let outcome = match job.workload.as_str() {
        "lock" | "queue" | "mutex" | "election" | "semaphore" | "rare-writer" | "random-modes" => {
            locks::run_contended(&job, &sessions).await
        }
        "new-keys" | "own-keys" | "random-keys" => locks::run_keyed(&job, &sessions).await,
        "add" | "put" | "multi-lock" | "permits" | "barrier" | "revoke" | "discovery" => {
            recipes::run_cycles(&job, &sessions).await
        }
        "drain" => recipes::drain_queue(&job, &sessions).await.unwrap(),
        "meet" => recipes::run_double_barrier(&job, &sessions).await.unwrap(),
        "rebalance" => recipes::rebalance_shards(&job, &sessions).await.unwrap(),
        "hold" => locks::hold_locks(&job, &sessions[0]).await,
        "create" | "get" | "set" | "exists" => operations::run_cycles(&job, &sessions[0]).await,
        name if name.starts_with("watch-") => {
            // The compiler cannot prove that a future with async closures is `Send`.
            let run = || Handle::current().block_on(watches::run(&job, &sessions[0], &sessions[1]));
            tokio::task::block_in_place(run).unwrap()
        }
        _ => caches::run(&job, &sessions[0], &sessions[sessions.len() - 1]).await,
    };
    join_all(sessions.iter().map(Framework::close)).await;
    outcome
}
