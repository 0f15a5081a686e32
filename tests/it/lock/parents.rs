//! The deletion of lock paths that a lock has created.

use futures::future::try_join_all;
use zk_recipes::{Acl, AuthId, Fairness, Framework, Mode, Permission};

use crate::support::*;

async fn exists(zk: &Framework, path: &str) -> bool {
    zk.exists(path).await.unwrap().is_some()
}

/// Starts a server that deletes no container during the test.
async fn start_without_sweep() -> TestContext {
    let builder = Cluster::builder().stock().jvm_option("-Dznode.container.checkIntervalMs=3600000");
    TestContext::with_cluster(builder.start().await.unwrap()).await
}

#[tokio::test]
async fn lock_path_is_deleted_by_the_last_release() {
    let context = start_without_sweep().await;
    let zk = &context.zk;
    zk.mutex("/keys/first").unwrap().lock().await.unwrap().release().await.unwrap();
    assert!(!exists(zk, "/keys/first").await);
    let lock_once =
        async |key: usize| zk.rw_lock(format!("/keys/{key}"), Fairness::PhaseFair)?.read().await?.release().await;
    soon(try_join_all((0..2_000).map(lock_once))).await.unwrap();
    assert_eq!(context.get_children("/keys").await, [""; 0]);
}

#[tokio::test]
async fn contended_and_reused_lock_paths_and_their_ancestors_are_deleted() {
    let context = start_without_sweep().await;
    let other = context.connect().await;
    context.zk.create("/keys").await.unwrap();
    let holder = context.zk.rw_lock("/keys/contended", Fairness::default()).unwrap().write().await.unwrap();
    let other_lock = other.rw_lock("/keys/contended", Fairness::default()).unwrap();
    let waiter = context.enqueue("/keys/contended", &other_lock, Mode::Write).await;
    holder.release().await.unwrap();
    waiter.wait_for_grant().await.release().await.unwrap();
    for _ in 0..3 {
        context.zk.mutex("/keys/reused").unwrap().lock().await.unwrap().release().await.unwrap();
    }
    context.wait_for_child_count("/keys", 0).await;

    drop(context.zk.mutex("/keys/nested/lock").unwrap().lock().await.unwrap());
    context.wait_for_child_count("/keys", 0).await;
}

#[tokio::test]
async fn lock_path_that_another_client_created_or_wrote_is_retained() {
    let context = start_without_sweep().await;
    let other = context.connect().await;
    let locks = context.zk.keyed_mutex("/keys").unwrap();
    other.create("/keys/existing").with_parents().await.unwrap();
    let guards = try_join_all(["existing", "written", "parent", "recreated"].map(|key| locks.lock(key))).await.unwrap();
    other.set("/keys/written", "data").await.unwrap();
    other.create("/keys/parent/child").await.unwrap();
    other.delete("/keys/recreated").with_children().await.unwrap();
    other.create("/keys/recreated").await.unwrap();
    soon(guards[3].lost()).await;
    drop(guards);

    // This path is deleted in the background, after the checks of the others.
    for _ in 0..2 {
        locks.lock("reused").await.unwrap().release().await.unwrap();
    }
    eventually(async || !exists(&other, "/keys/reused").await).await;
    assert_eq!(context.get_children("/keys").await, ["existing", "parent", "recreated", "written"]);
}

#[tokio::test]
async fn release_succeeds_without_permission_to_delete_the_lock_path() {
    let context = TestContext::new().await;
    let acl = Acl::new(Permission::CREATE | Permission::READ, AuthId::anyone());
    context.zk.create("/keys").acl([acl]).await.unwrap();
    let locks = context.zk.keyed_mutex("/keys").unwrap();
    let lock_once = async |key: usize| locks.lock(key.to_string()).await?.release().await;
    soon(try_join_all((0..50).map(lock_once))).await.unwrap();
    assert_eq!(context.cluster.ephemeral_count().await.unwrap(), 0);
}

#[tokio::test]
async fn root_of_a_namespace_is_retained() {
    let context = start_without_sweep().await;
    context.zk.namespace("/app").unwrap().mutex("/").unwrap().lock().await.unwrap().release().await.unwrap();
    assert!(exists(&context.zk, "/app").await);
}
