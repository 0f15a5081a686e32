//! Plain operations, through the builders or the bare client.

use std::sync::Arc;

use tokio::task::JoinSet;
use zk_recipes::Framework;
use zk_recipes::client::{Acls, Client, CreateMode};

use super::recorder::Recorder;
use crate::job::{Job, Outcome};

const DATA: [u8; 16] = [0; 16];

pub async fn run_cycles(job: &Job, zk: &Framework) -> Outcome {
    let recorder = Arc::new(Recorder::new(job));
    let mut tasks = JoinSet::new();
    let bare_client = if job.variant == "bare" { Some(Client::connect(&job.servers).await.unwrap()) } else { None };
    // Flow control is stricter while a lease is required.
    let mutex = zk.mutex(format!("{}-lock", job.path)).unwrap();
    let _guard = if job.variant == "with-lock" { Some(mutex.lock().await.unwrap()) } else { None };
    recorder.start();
    for task in 0..job.tasks {
        let job = job.clone();
        let zk = zk.clone();
        let bare_client = bare_client.clone();
        let recorder = recorder.clone();
        tasks.spawn(async move {
            for (number, start) in std::iter::from_fn(|| recorder.start_cycle()).enumerate() {
                let path = if job.workload == "create" { &format!("{}/{task}-{number}", job.path) } else { &job.path };
                match &bare_client {
                    Some(client) => call_client(client, &job.workload, path).await,
                    None => call_framework(&zk, &job.workload, path).await,
                }
                recorder.record(start, true);
            }
        });
    }
    tasks.join_all().await;
    recorder.compute_outcome()
}

async fn call_client(client: &Client, workload: &str, path: &str) {
    match workload {
        "create" => client.create(path, &DATA, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.map(drop),
        "get" => client.get_data(path).await.map(drop),
        "set" => client.set_data(path, &DATA, None).await.map(drop),
        _ => client.check_stat(path).await.map(drop),
    }
    .unwrap();
}

async fn call_framework(zk: &Framework, workload: &str, path: &str) {
    match workload {
        "create" => zk.create(path).data(DATA).await.map(drop),
        "get" => zk.get(path).await.map(drop),
        "set" => zk.set(path, DATA).await.map(drop),
        _ => zk.exists(path).await.map(drop),
    }
    .unwrap();
}
