//! Watches over `node_count` nodes. Each workload repeats one step, and counts the items that it handles.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::try_join_all;
use zk_recipes::{Framework, Result, ServiceInstance, Snapshot, Watch};

use crate::job::{Job, Outcome};

const DATA: [u8; 16] = [0; 16];
const GETS_PER_STEP: usize = 100_000;
const WRITES_PER_TRANSACTION: usize = 1_000;

/// `zk` writes, and `observer` watches.
pub async fn run(job: &Job, zk: &Framework, observer: &Framework) -> Result<Outcome> {
    let root = &job.path;
    let node_count = job.node_count;
    let paths: Vec<_> = (0..node_count).map(|index| format!("{root}/{}/{}", index / 1_000, index % 1_000)).collect();
    match job.workload.as_str() {
        "watch-stats" | "watch-filtered" => {
            // Opens the connection of the tree caches, as Curator's is open before the measurement.
            let _first_cache = observer.tree_cache("/absent").await?;
            repeat_step(job, node_count, async |_| {
                let builder = observer.tree_cache(root);
                let builder = match job.workload.as_str() {
                    "watch-stats" => builder.without_data(),
                    _ => builder.filter(|path| path.as_str().matches('/').count() < 3 || path.name().ends_with('0')),
                };
                assert!(builder.await?.get().len() > node_count / 10);
                Ok(())
            })
            .await
        }
        "watch-events" => {
            let mut events = observer.persistent_watch(root).recursive().await?;
            repeat_step(job, node_count, async |_| {
                write_nodes(zk, &paths, &DATA).await?;
                assert_eq!(events.by_ref().take(node_count).count().await, node_count);
                Ok(())
            })
            .await
        }
        "watch-layers" => {
            write_nodes(zk, &paths, br#"{"threads": 4, "database": {"host": "db", "port": 5432}}"#).await?;
            let layers = observer.multi_node_cache(&paths).await?;
            let config = layers.merge_json::<serde_json::Value>().last_good()?;
            repeat_step(job, 1, async |step_number| {
                zk.set(&paths[0], format!(r#"{{"step": {step_number}}}"#)).await?;
                config.wait_for(|config| config["step"] == step_number).await.map(drop)
            })
            .await
        }
        "watch-views" => {
            let tree = observer.tree_cache(root).await?;
            let views: Vec<_> = paths.iter().map(|path| tree.node(path)).collect();
            let mut receiver = views[0].to_tokio_watch();
            repeat_step(job, 1, async |_| {
                zk.set(&paths[0], DATA).await?;
                receiver.changed().await.unwrap();
                Ok(())
            })
            .await
        }
        "watch-sync-tree" => {
            let tree = observer.tree_cache(root).await?;
            repeat_step(job, 1, async |_| tree.sync().await).await
        }
        "watch-sync-nodes" => {
            let caches = try_join_all(paths.iter().map(|path| observer.node_cache(path))).await?;
            let combined = Watch::combine_all(&caches);
            repeat_step(job, 1, async |_| combined.sync().await).await
        }
        "watch-discover" => follow_instances(job, zk, observer).await,
        "watch-gzip" => {
            let data: String = (0..node_count).map(|index| format!("{index} ")).collect();
            repeat_step(job, 1, async |_| {
                zk.set(root, &data).compressed().await?;
                zk.get(root).decompressed().await.map(drop)
            })
            .await
        }
        _ => {
            let mut pipeline = observer.node_cache(root).await?;
            for _ in 0..node_count {
                pipeline = pipeline.map(|node: Snapshot| node);
            }
            let pipeline = pipeline.map(Arc::new);
            repeat_step(job, GETS_PER_STEP, async |_| {
                for _ in 0..GETS_PER_STEP {
                    black_box(pipeline.get());
                }
                Ok(())
            })
            .await
        }
    }
}

/// Measures the time from the update of one instance among `node_count` until a balancer would have it.
async fn follow_instances(job: &Job, zk: &Framework, observer: &Framework) -> Result<Outcome> {
    let encode_instance = |id: usize, port: usize| {
        let instance = ServiceInstance::new("web", "host", port as u16).with_id(id.to_string());
        serde_json::to_vec(&instance).unwrap()
    };
    let get_path = |id: usize| format!("{}/web/{id}", job.path);
    let create_instance = |id| zk.create(get_path(id)).data(encode_instance(id, 0)).with_parents().into_future();
    try_join_all((0..job.node_count).map(create_instance)).await?;
    let service = observer.discovery(&job.path)?.service("web").await?;
    let mut changes = service.discover(|instance| instance.port);
    changes.by_ref().take(job.node_count).count().await;
    repeat_step(job, 1, async |step_number| {
        zk.set(get_path(0), encode_instance(0, step_number + 1)).await?;
        assert!(changes.next().await.is_some());
        Ok(())
    })
    .await
}

async fn write_nodes(zk: &Framework, paths: &[String], data: &[u8]) -> Result<()> {
    for batch in paths.chunks(WRITES_PER_TRANSACTION) {
        batch.iter().fold(zk.transaction(), |transaction, path| transaction.set(path, data, None)).await?;
    }
    Ok(())
}

/// Calls `step` with 0, 1, and so on, for at least the job's duration. Each call handles `item_count` items.
async fn repeat_step(job: &Job, item_count: usize, mut step: impl AsyncFnMut(usize) -> Result<()>) -> Result<Outcome> {
    let start_time = Instant::now();
    let mut step_count = 0;
    while start_time.elapsed() < Duration::from_millis(job.run_millis) {
        step(step_count).await?;
        step_count += 1;
    }
    let cycles = (step_count * item_count) as f64;
    Ok(Outcome { per_second: cycles / start_time.elapsed().as_secs_f64(), p50_micros: 0.0, p99_micros: 0.0, cycles })
}
