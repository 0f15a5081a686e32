//! Parents whose sequence counters are exhausted, or nearly so.

use zk_recipes::{Error, Fairness, Framework, next_sequence_number};

use crate::peers::Peer;
use crate::support::*;

/// Starts a server on which each of `paths` gives `next_number` to its next sequential child.
async fn start_with_counters(next_number: i32, paths: &[&str]) -> TestContext {
    let snapshot = tempfile::NamedTempFile::new().unwrap();
    let next_number = next_number.to_string();
    let arguments = [&[snapshot.path().to_str().unwrap(), &next_number], paths].concat();
    let mut writer = Peer::java("tests/peers/SnapshotWriter.java", &[], &arguments);
    assert_eq!(soon(writer.read_response()).await, "written");
    TestContext::with_cluster(Cluster::builder().snapshot(snapshot.path()).start().await.unwrap()).await
}

async fn get_next_number(zk: &Framework, path: &str) -> u32 {
    next_sequence_number(&zk.exists(path).await.unwrap().unwrap())
}

#[tokio::test]
async fn exhausted_lock_fails_until_empty_and_then_restarts_at_zero() {
    let paths: Vec<_> = Fairness::ALL.iter().map(|policy| format!("/{policy}")).collect();
    let context = start_with_counters(i32::MAX - 1, &Vec::from_iter(paths.iter().map(String::as_str))).await;
    let other = context.connect().await;
    for_each_policy(async |policy, path| {
        let last = context.zk.rw_lock(path, policy).unwrap().write().await.unwrap();
        assert!(context.get_contender_path(path, 0).await.ends_with("2147483646"));
        let lock = other.rw_lock(path, policy).unwrap();
        assert_matches!(soon(lock.write()).await, Err(Error::SequenceExhausted { .. }));
        let token = last.token();
        last.release().await.unwrap();

        let first = soon(lock.write()).await.unwrap();
        assert!(first.token() > token);
        assert!(context.get_contender_path(path, 0).await.ends_with("0000000000"));
        assert_eq!(context.zk.get(path).await.unwrap().data, b"kept");
    })
    .await;
}

#[tokio::test]
async fn tenant_resets_the_counter_of_a_lock_path_that_has_only_its_gate() {
    let context = start_with_counters(i32::MAX, &["/mutex"]).await;
    let guard = soon(context.zk.mutex("/mutex").unwrap().with_tenant("a").lock()).await.unwrap();
    assert!(guard.node().name().ends_with("0000000000"));
}

#[tokio::test]
async fn every_recipe_resets_the_counter_of_an_empty_parent() {
    let paths = ["/mutex", "/election", "/permits", "/permits/locks", "/permits/leases", "/jobs", "/workers"];
    let context = start_with_counters(i32::MAX, &paths).await;
    let zk = &context.zk;
    let _guard = soon(zk.mutex("/mutex").unwrap().lock()).await.unwrap();
    let _leadership = soon(zk.election("/election").unwrap().campaign("a")).await.unwrap();
    let _permits = soon(zk.semaphore("/permits", 2).unwrap().acquire_many(2)).await.unwrap();
    let _node = soon(zk.persistent_node("/workers/worker-", "").sequential()).await.unwrap();
    let queue = zk.work_queue("/jobs").unwrap();
    for message in ["first", "second"] {
        soon(queue.put(message)).await.unwrap();
    }
    assert_eq!(soon(queue.take()).await.unwrap().data(), b"first");
    for path in paths.into_iter().filter(|path| *path != "/permits") {
        assert!(get_next_number(zk, path).await < 10, "{path}");
        assert_eq!(zk.get(path).await.unwrap().data, b"kept");
    }
}

#[tokio::test]
async fn exhausted_parent_with_children_returns_sequence_exhausted() {
    let context = start_with_counters(i32::MAX - 1, &["/jobs", "/workers", "/plain"]).await;
    let zk = &context.zk;
    for path in ["/jobs/queue-", "/workers/worker-", "/plain/node-"] {
        zk.create(path).sequential().await.unwrap();
    }
    assert_matches!(zk.work_queue("/jobs").unwrap().put("job").await, Err(Error::SequenceExhausted { .. }));
    assert_matches!(
        zk.persistent_node("/workers/worker-", "").sequential().await,
        Err(Error::SequenceExhausted { .. })
    );
    assert_matches!(zk.reset_sequence("/plain").await, Err(Error::NotEmpty { .. }));
    zk.create("/plain/node-").sequential().await.unwrap();
    assert_matches!(zk.create("/plain/node-").sequential().await, Err(Error::SequenceExhausted { .. }));
}

#[tokio::test]
async fn exhausted_parent_with_masked_acl_is_not_recreated() {
    let context = start_with_counters(i32::MAX, &["/digest-lock", "/digest-jobs"]).await;
    let zk = context.builder().digest_auth("app", "secret").connect().await.unwrap();
    assert_matches!(soon(zk.mutex("/digest-lock").unwrap().lock()).await, Err(Error::SequenceExhausted { .. }));
    assert_matches!(zk.work_queue("/digest-jobs").unwrap().put("job").await, Err(Error::SequenceExhausted { .. }));
    for path in ["/digest-lock", "/digest-jobs"] {
        assert_matches!(zk.reset_sequence(path).await, Err(Error::NoAuth { .. }));
        assert_eq!(zk.get(path).await.unwrap().stat.czxid, 0);
    }
}
