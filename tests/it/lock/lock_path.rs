//! The lock path, and children of it that are not this library's contenders.

use zk_recipes::{Error, Mode};

use crate::support::*;

#[tokio::test]
async fn parents_are_containers_and_tokens_increase_across_their_deletion() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let lock = context.zk.rw_lock(format!("{path}/deep/lock"), policy).unwrap();
        let first = lock.write().await.unwrap().token();
        eventually(async || context.zk.exists(path).await.unwrap().is_none()).await;
        assert!(lock.write().await.unwrap().token() > first);
    })
    .await;
}

#[tokio::test]
async fn lock_tolerates_concurrent_deletion_of_lock_path() {
    let context = TestContext::new().await;
    let deleter = context.connect().await;
    for_each_policy(async |policy, path| {
        let lock_path = format!("{path}/lock");
        let lock = context.zk.rw_lock(&lock_path, policy).unwrap();
        let delete_parents = async {
            loop {
                let _ = tokio::join!(deleter.delete(&lock_path), deleter.delete(path));
            }
        };
        let cycle = async {
            for _ in 0..200 {
                lock.write().await.unwrap().release().await.unwrap();
            }
        };
        tokio::select! { () = soon(cycle) => {}, () = delete_parents => {} }
    })
    .await;
}

#[tokio::test]
async fn expected_sequence_number_under_recreated_lock_path_is_not_granted() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let (zk, proxy) = context.connect_via_proxy().await;
        context.zk.create(path).await.unwrap();
        let lock = zk.rw_lock(path, policy).unwrap();
        for _ in 0..2 {
            lock.write().await.unwrap().release().await.unwrap();
        }
        proxy.stall(Direction::Requests);
        let recreate_lock_path = async {
            context
                .zk
                .transaction()
                .delete(path, None)
                .create(path, "")
                .create(format!("{path}/other"), "")
                .await
                .unwrap();
            let holder = context.zk.rw_lock(path, policy).unwrap().write().await.unwrap();
            assert!(context.get_contender_path(path, 0).await.ends_with("0000000001"));
            proxy.heal();
            holder
        };
        let (attempt, _holder) = soon(async { tokio::join!(lock.try_write(), recreate_lock_path) }).await;
        assert!(attempt.unwrap().is_none());
    })
    .await;
}

#[tokio::test]
async fn unrelated_children_are_ignored_and_preserved() {
    let context = TestContext::new().await;
    let unrelated_names = ["-x", "0", "0000000000", "config", "x__WRIT__", "ключ"];
    for_each_policy(async |policy, path| {
        for name in unrelated_names {
            context.zk.create(format!("{path}/{name}")).with_parents().await.unwrap();
        }
        let lock = context.zk.rw_lock(path, policy).unwrap();
        let guard = soon(lock.write()).await.unwrap();
        assert_eq!(lock.participants().await.unwrap().len(), 1);
        guard.release().await.unwrap();
        assert_eq!(context.get_children(path).await, unrelated_names);
    })
    .await;
}

#[tokio::test]
async fn contenders_are_ordered_by_sequence_number() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let holder = context.zk.create(format!("{path}/zzz-__WRIT__")).sequential().with_parents().await.unwrap();
        let lock = context.zk.rw_lock(path, policy).unwrap();
        assert!(lock.try_read().await.unwrap().is_none());
        context.wait_for_child_count(path, 1).await;
        let waiter = context.enqueue(path, &lock, Mode::Write).await;
        context.zk.delete(holder.path).await.unwrap();
        drop(waiter.wait_for_grant().await);
    })
    .await;
}

/// Simulates the downgrade of Curator 5.5 and later. Debian's Curator version downgrades unsafely.
#[tokio::test]
async fn peer_that_downgrades_in_place_still_blocks_writer() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let writer = context.zk.create(format!("{path}/a-__WRIT__")).sequential().with_parents().await.unwrap();
        let (zk, proxy) = context.connect_with_short_session().await;
        let waiter = context.enqueue(path, &zk.rw_lock(path, policy).unwrap(), Mode::Write).await;
        wait_for_heartbeats(&proxy, 2).await;
        let reader = context.zk.create(writer.path.as_str().replace("a-__WRIT__", "b-__READ__")).await.unwrap();
        context.zk.delete(writer.path).await.unwrap();
        wait_for_heartbeats(&proxy, 2).await;
        assert!(waiter.is_waiting());
        context.zk.delete(reader.path).await.unwrap();
        drop(waiter.wait_for_grant().await);
    })
    .await;
}

#[tokio::test]
async fn overflowed_sequence_numbers_return_sequence_exhausted() {
    let context = TestContext::new().await;
    for_each_policy(async |policy, path| {
        let names = [
            "a__WRIT__2147483646",
            "b__WRIT__2147483647",
            "c__WRIT__2147483647",
            "d__WRIT__-2147483648",
            "e__WRIT__-2147483647",
        ];
        for name in names {
            context.zk.create(format!("{path}/{name}")).with_parents().await.unwrap();
        }
        let lock = context.zk.rw_lock(path, policy).unwrap();
        for name in names {
            assert_matches!(soon(lock.write()).await, Err(Error::SequenceExhausted { .. }));
            context.zk.delete(format!("{path}/{name}")).await.unwrap();
        }
        drop(soon(lock.write()).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn persistent_child_with_contender_suffix_is_ignored() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    for path in ["/mutex/block-0000000001", "/election/unlatch-0000000001", "/permits/leases/release-0000000001"] {
        zk.create(path).with_parents().await.unwrap();
    }
    let _guard = soon(zk.mutex("/mutex").unwrap().lock()).await.unwrap();
    let _leadership = soon(zk.election("/election").unwrap().campaign("a")).await.unwrap();
    let _permit = soon(zk.semaphore("/permits", 1).unwrap().acquire()).await.unwrap();
    assert_eq!(zk.participants("/mutex").await.unwrap().len(), 1);
    assert_eq!(zk.election("/election").unwrap().candidates().await.unwrap(), ["a"]);
    assert!(context.connect().await.mutex("/mutex").unwrap().try_lock().await.unwrap().is_none());
}
