//! Measures the cost of a leave and of a join in a large set of shards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinHandle;
use zk_recipes::{CancellationToken, Framework};
use zk_recipes_testkit::Cluster;

const SHARD_COUNT: usize = 10_000;
const MEMBER_COUNT: usize = 100;
/// Longer than the last member waits before it checks the plan.
const SETTLING_TIME: Duration = Duration::from_secs(4);

/// The number of shards that each member holds.
type ShareSizes = Arc<watch::Sender<Vec<usize>>>;

struct Member {
    shutdown: CancellationToken,
    run: JoinHandle<()>,
}

pub async fn run() {
    let cluster = Cluster::builder().production().setting("maxClientCnxns", 0).start().await.unwrap();
    let sizes = Arc::new(watch::Sender::new(vec![0; MEMBER_COUNT]));
    let wait_for_balance = async || {
        let is_balanced = |sizes: &Vec<usize>| sizes.iter().all(|size| *size == SHARD_COUNT / MEMBER_COUNT);
        drop(sizes.subscribe().wait_for(is_balanced).await.unwrap());
    };
    let count_requests = async || cluster.metric("zk_packets_received").await.unwrap()[0];
    let start_time = Instant::now();
    let mut members = Vec::new();
    for index in 0..MEMBER_COUNT {
        members.push(spawn_member(&cluster, index, &sizes).await);
    }
    wait_for_balance().await;
    println!("{MEMBER_COUNT} members have started and hold {SHARD_COUNT} shards after {:.1?}", start_time.elapsed());

    for index in [0, 1, 50, 98, 99] {
        tokio::time::sleep(SETTLING_TIME).await;
        let leave_time = Instant::now();
        members[index].shutdown.cancel();
        (&mut members[index].run).await.unwrap();
        drop(sizes.subscribe().wait_for(|sizes| sizes.iter().sum::<usize>() == SHARD_COUNT).await.unwrap());
        let unowned_time = leave_time.elapsed();
        tokio::time::sleep(SETTLING_TIME).await;

        let initial_count = count_requests().await;
        let join_time = Instant::now();
        members[index] = spawn_member(&cluster, index, &sizes).await;
        wait_for_balance().await;
        let balance_time = join_time.elapsed();
        let request_count = count_requests().await - initial_count;
        println!(
            "member {index}: its shards have no owner for {unowned_time:.0?} after it leaves; \
             its join takes {balance_time:.0?} and {request_count} requests of all members"
        );
    }
}

async fn spawn_member(cluster: &Cluster, index: usize, sizes: &ShareSizes) -> Member {
    let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
    let shutdown = CancellationToken::new();
    let sizes = sizes.clone();
    let hold_shard = move |_, cancelled: CancellationToken| {
        let sizes = sizes.clone();
        async move {
            sizes.send_modify(|sizes| sizes[index] += 1);
            cancelled.cancelled().await;
            sizes.send_modify(|sizes| sizes[index] -= 1);
            Ok(())
        }
    };
    let token = shutdown.clone();
    let run = tokio::spawn(async move {
        let shards = zk.shards("/shards", SHARD_COUNT).unwrap();
        shards.run(format!("member-{index:03}"), token, hold_shard).await.unwrap();
        zk.close().await.unwrap();
    });
    Member { shutdown, run }
}
