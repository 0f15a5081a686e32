//! A soak test: reports whether our memory and the server's node count stay constant while new keys are locked at full
//! rate.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::task::JoinSet;
use zk_recipes::{Fairness, Framework, KeyedRwLock};
use zk_recipes_testkit::Cluster;

use crate::runner::read_resident_megabytes;

const TASK_COUNT: usize = 1_000;
/// One key in this many is locked by both sessions at once.
const CONTENDED_KEY_INTERVAL: u64 = 100;

pub async fn run(minutes: u32) {
    let cluster = Cluster::builder().production().start().await.unwrap();
    let sessions =
        try_join_all([(); 2].map(|()| Framework::builder(cluster.connect_string()).connect())).await.unwrap();
    let key_count = Arc::<AtomicU64>::default();
    let mut tasks = JoinSet::new();
    for (task, policy) in Fairness::ALL.iter().cycle().take(TASK_COUNT).enumerate() {
        let locks = [task, task + 1].map(|index| sessions[index % 2].keyed_rw_lock("/soak", *policy).unwrap());
        tasks.spawn(lock_new_keys(locks, key_count.clone()));
    }
    for minute in 1..=minutes {
        tokio::select! {
            () = tokio::time::sleep(Duration::from_secs(60)) => {}
            result = tasks.join_next() => panic!("a task exited: {result:?}"),
        }
        let keys = key_count.load(Ordering::Relaxed);
        let resident = read_resident_megabytes(std::process::id(), "VmRSS");
        let nodes = cluster.metric("zk_znode_count").await.unwrap()[0];
        let watches = cluster.watch_count().await.unwrap();
        println!("minute {minute}: {keys} keys, {resident:.1} MB resident, {nodes} znodes, {watches} watches");
    }
}

async fn lock_new_keys([locks, other_locks]: [KeyedRwLock; 2], key_count: Arc<AtomicU64>) {
    loop {
        let number = key_count.fetch_add(1, Ordering::Relaxed);
        let key = number.to_string();
        let write = async { locks.write(&key).await.unwrap().release().await.unwrap() };
        if number.is_multiple_of(CONTENDED_KEY_INTERVAL) {
            tokio::join!(write, async { drop(other_locks.read(&key).await.unwrap()) });
        } else {
            write.await;
        }
    }
}
