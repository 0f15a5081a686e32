//! Worker processes distribute eight shards and checkpoint an offset for each. One is killed, and then the servers are
//! restarted one by one. No offset is skipped or counted twice.

use std::process::{Command, Stdio};
use std::time::Duration;

use zk_recipes::{BoxError, CancellationToken, Framework, Shard};
use zk_recipes_testkit::{Cluster, Tethered, eventually};

const SHARD_COUNT: usize = 8;

async fn run_worker(servers: &str, id: &str) -> Result<(), BoxError> {
    let zk = Framework::builder(servers).session_timeout(Duration::from_secs(3)).connect().await?;
    let shards = zk.shards("/indexer", SHARD_COUNT)?;
    let shutdown = CancellationToken::new();
    Ok(shards.run(id, shutdown, |shard, cancelled| process_shard(zk.clone(), shard, cancelled)).await?)
}

/// After an error, the shard is acquired again and resumes from its checkpoint.
async fn process_shard(zk: Framework, shard: Shard, cancelled: CancellationToken) -> Result<(), BoxError> {
    let path = format!("/offsets/{}", shard.index());
    let mut offset: u64 = String::from_utf8_lossy(&zk.get(&path).await?.data).parse().unwrap_or(0);
    while !cancelled.is_cancelled() {
        tokio::time::sleep(Duration::from_millis(20)).await; // Simulates the work.
        offset += 1;
        // Commits only while this worker owns the shard, and exactly once even if its response is lost.
        shard.transaction().set(&path, offset.to_string(), None).exactly_once().await?;
    }
    Ok(())
}

/// Waits until every shard has advanced, and checks that each checkpoint was exactly one more than the last.
async fn check_progress(zk: &Framework, phase: &str) -> Result<(), BoxError> {
    let mut checkpoint_count = 0;
    for path in (0..SHARD_COUNT).map(|shard| format!("/offsets/{shard}")) {
        let initial_version = zk.get(&path).await?.stat.version;
        eventually(async || zk.get(&path).await.is_ok_and(|node| node.stat.version > initial_version + 1)).await;
        let node = zk.get(&path).await?;
        assert_eq!(node.data, node.stat.version.to_string().as_bytes());
        checkpoint_count += node.stat.version;
    }
    println!("{phase}: all shards advance, {checkpoint_count} checkpoints so far");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let [_, servers, id] = &std::env::args().collect::<Vec<_>>()[..] {
        return run_worker(servers, id).await;
    }
    let mut cluster = Cluster::ensemble().await?;
    let servers = cluster.connect_string();
    let program = std::env::current_exe()?;
    let zk = Framework::builder(&servers).connect().await?;
    for shard in 0..SHARD_COUNT {
        zk.create(format!("/offsets/{shard}")).with_parents().await?;
    }
    let spawn_worker = |id: &str| Tethered::spawn(Command::new(&program).arg(&servers).arg(id).stdin(Stdio::null()));
    let mut workers = [spawn_worker("a")?, spawn_worker("b")?, spawn_worker("c")?];
    eventually(async || zk.children("/indexer/members").await.is_ok_and(|members| members.len() == 3)).await;
    check_progress(&zk, "three workers").await?;

    workers[0].child().kill()?;
    check_progress(&zk, "after kill -9 of one").await?;
    for member in 0..3 {
        cluster.restart(member).await?;
        check_progress(&zk, &format!("after a restart of server {member}")).await?;
    }
    Ok(zk.close().await?)
}
