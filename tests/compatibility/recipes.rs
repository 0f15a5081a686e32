//! Receipts, queue items and their locks, and shard plans, shared with the release that introduced them.

use std::collections::BTreeSet;

use crate::peers::Peer;
use crate::released_peer::{SHARD_COUNT, join_shards};
use crate::support::*;
use crate::{RECIPES_RELEASE, build_released_command};

fn start_released_peer(context: &TestContext) -> Peer {
    Peer::spawn(&mut build_released_command(RECIPES_RELEASE, "released_peer", context))
}

#[tokio::test]
async fn both_builds_add_exactly_once_with_receipts_in_one_container() {
    let context = TestContext::new().await;
    let mut peer = start_released_peer(&context);
    let (zk, proxy) = context.connect_via_proxy().await;
    let counter = zk.atomic_i64("/counter").unwrap();
    peer.send_command("add /counter 1000");
    eventually(async || counter.get().await.unwrap() > 0).await;
    for fault in [Fault::DropReply, Fault::DropRequest].repeat(10) {
        let trap = proxy.trap(fault, match_op(Op::Multi));
        soon(counter.add(1)).await.unwrap();
        soon(trap.sprung()).await;
    }
    assert_eq!(soon(peer.read_response()).await, "done");
    assert_eq!(counter.get().await.unwrap(), 1_020);
    let receipts = take_requests(&proxy).into_iter().filter(|request| request.op == Op::Multi);
    assert!(receipts.into_iter().all(|request| request.path.starts_with("/zk-recipes-receipts/")));
    context.wait_for_child_count("/zk-recipes-receipts", 0).await;
    context.wait_for_child_count("/counter", 0).await;
}

#[tokio::test]
async fn both_builds_order_each_others_items_and_respect_each_others_item_locks() {
    let context = TestContext::new().await;
    let mut peer = start_released_peer(&context);
    let queue = context.zk.work_queue("/jobs").unwrap();
    for arguments in ["delayed -9 3600", "fourth 1 0", "first -1 0"] {
        assert_eq!(soon(peer.run_command(&format!("put /jobs {arguments}"))).await, "done");
    }
    queue.put("second").await.unwrap();
    queue.put("third").priority(0).await.unwrap();

    let our_task = soon(queue.take()).await.unwrap();
    assert_eq!(our_task.data(), b"first");
    assert_eq!(soon(peer.run_command("take /jobs")).await, "second");
    for expected in ["third", "fourth"] {
        let task = soon(queue.take()).await.unwrap();
        assert_eq!(task.data(), expected.as_bytes());
        task.ack().await.unwrap();
    }

    // Each build receives the item that the other drops.
    assert_eq!(soon(peer.run_command("drop-task")).await, "done");
    let redelivered = soon(queue.take()).await.unwrap();
    assert_eq!(redelivered.data(), b"second");
    redelivered.ack().await.unwrap();
    drop(our_task);
    assert_eq!(soon(peer.run_command("take /jobs")).await, "first");
    assert_eq!(soon(peer.run_command("ack")).await, "done");
    assert_eq!(queue.count().await.unwrap(), 1);
    // Our dispatcher deletes the attempt record that the earlier release does not know.
    eventually(async || context.get_children("/jobs-locks").await.iter().all(|name| !name.contains("queue-"))).await;
    drop(queue);
    context.wait_for_child_count("/jobs-locks", 0).await;
}

#[tokio::test]
async fn both_builds_follow_each_others_shard_plans() {
    let context = TestContext::new().await;
    // The member with the smallest id writes the plan first.
    for (path, released_id, our_id) in [("/released-plans", "a", "b"), ("/we-plan", "b", "a")] {
        let mut peer = start_released_peer(&context);
        let all_shards = BTreeSet::from_iter(0..SHARD_COUNT);
        assert_eq!(soon(peer.run_command(&format!("join-shards {path} {released_id}"))).await, "done");
        eventually(async || peer.run_command("list-shards").await == format!("{all_shards:?}")).await;

        let our_shards = join_shards(&context.zk, path, our_id).await.unwrap();
        eventually(async || our_shards.lock().unwrap().len() == SHARD_COUNT / 2).await;
        let expected = &all_shards - &*our_shards.lock().unwrap();
        assert_eq!(soon(peer.run_command("list-shards")).await, format!("{expected:?}"));

        let shards = context.zk.shards(path, SHARD_COUNT).unwrap();
        let weighted_join = shards.clone().with_weight(2).join("weighted").await.map(drop);
        for outcome in [weighted_join, shards.resize(2 * SHARD_COUNT).await, shards.drain(our_id).await] {
            assert!(outcome.unwrap_err().to_string().contains("is of the previous release"));
        }
    }
}
