//! Edge cases that Apache Curator's tests cover, restated for our API.

use futures::future::{join_all, try_join, try_join_all};
use zk_recipes::{Acl, AuthId, Error, GuardState, MultiLock, Permission, RetryNTimes};

use crate::support::*;

fn allow_anyone(permission: Permission) -> [Acl; 1] {
    [Acl::new(permission, AuthId::anyone())]
}

#[tokio::test]
async fn semaphore_waiter_with_deleted_lease_is_granted_and_leaves_no_nodes() {
    let context = TestContext::new().await;
    let holder = context.zk.semaphore("/s", 1).unwrap().acquire().await.unwrap();
    let semaphore = context.connect().await.semaphore("/s", 1).unwrap();
    let waiter = Waiter(tokio::spawn(async move { semaphore.acquire().await }));
    context.wait_for_child_count("/s/leases", 2).await;
    context.zk.delete(context.get_contender_path("/s/leases", 1).await).await.unwrap();
    holder.release().await.unwrap();
    waiter.wait_for_grant().await.release().await.unwrap();
    eventually(async || context.zk.exists("/s").await.unwrap().is_none()).await;
}

#[tokio::test]
async fn multi_lock_releases_other_locks_when_one_is_denied() {
    let context = TestContext::new().await;
    context.zk.create("/b").acl(allow_anyone(Permission::READ)).await.unwrap();
    let both = MultiLock::new().mutex(&context.zk.mutex("/a").unwrap()).mutex(&context.zk.mutex("/b").unwrap());
    assert_matches!(soon(both.lock()).await, Err(Error::NoAuth { .. }));
    context.wait_for_child_count("/a", 0).await;
}

#[tokio::test]
async fn waiting_candidate_leads_after_ensemble_is_wiped() {
    let mut context = TestContext::new().await;
    let empty_backup = context.cluster.back_up().unwrap();
    let leadership = context.zk.election("/e").unwrap().campaign("a").await.unwrap();
    let election = context.connect().await.election("/e").unwrap();
    let waiter = Waiter(tokio::spawn(async move { Ok(election.campaign("b").await?.into()) }));
    context.wait_for_child_count("/e", 2).await;
    context.cluster.restore(&empty_backup).await.unwrap();
    let _successor = waiter.wait_for_grant().await;
    assert_ne!(leadership.state(), GuardState::Held);
    soon(leadership.lost()).await;
}

#[tokio::test]
async fn persistent_node_without_write_permission_retains_data() {
    let context = TestContext::new().await;
    let zk = context.builder().default_acl(allow_anyone(Permission::READ)).connect().await.unwrap();
    let node = zk.persistent_node("/node", "old").await.unwrap();
    assert_matches!(soon(node.set_data("new")).await, Err(Error::NoAuth { .. }));
    assert_eq!(zk.get("/node").await.unwrap().data, b"old");
}

#[tokio::test]
async fn persistent_node_adopts_own_node_and_stores_data_set_during_outage() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(1, millis(1)))).await;
    zk.create("/node").data("existing").ephemeral().await.unwrap();
    let node = zk.persistent_node("/node", "first").await.unwrap();
    assert_eq!(zk.get("/node").await.unwrap().data, b"first");
    disconnect(&zk, &proxy).await;
    assert_matches!(soon(node.set_data("second")).await, Err(Error::ConnectionLoss { .. }));
    proxy.heal();
    eventually(async || context.zk.get("/node").await.unwrap().data == b"second").await;
}

#[tokio::test]
async fn ttl_node_restores_its_child_and_retains_external_data() {
    let context = TestContext::new().await;
    let _node = context.connect().await.persistent_node("/node", "own").ttl(millis(1_500)).await.unwrap();
    context.zk.create("/node/other").await.unwrap();
    context.zk.set("/node", "external").await.unwrap();
    for _ in 0..3 {
        context.zk.delete("/node/touch").await.unwrap();
        context.wait_for_child_count("/node", 2).await;
    }
    assert_eq!(context.zk.get("/node").await.unwrap().data, b"external");
}

#[tokio::test]
async fn protected_ephemeral_create_yields_one_node_after_lost_response_and_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/parent").await.unwrap();
    let trap = proxy.trap(Fault::StallReply, match_op(Op::Create));
    let expire = async {
        trap.sprung().await;
        proxy.expire_sessions().await.unwrap();
        proxy.heal();
    };
    let create = zk.create("/parent/node").ephemeral().protected();
    let created = soon(async { tokio::join!(create, expire) }).await.0.unwrap();
    assert_eq!(context.get_children("/parent").await, [created.path.name()]);
    assert_eq!(Some(created.stat.ephemeral_owner), zk.session_id());
}

#[tokio::test]
async fn concurrent_creates_and_recursive_deletes_of_one_tree_succeed() {
    let context = TestContext::new().await;
    let sessions = [context.connect().await, context.connect().await];
    let creates = sessions.iter().map(|zk| zk.create("/a/b/c").with_parents().or_set().into_future());
    try_join_all(creates).await.unwrap();
    assert_eq!(context.zk.get("/a/b/c").await.unwrap().stat.version, 1);

    try_join_all((0..500).map(|index| context.zk.create(format!("/a/b/{index}")).into_future())).await.unwrap();
    let [whole, part] = [(0, "/a"), (1, "/a/b")].map(|(index, path)| sessions[index].delete(path).with_children());
    try_join(whole.into_future(), part.if_exists().into_future()).await.unwrap();
    assert_eq!(context.zk.exists("/a").await.unwrap(), None);
}

#[tokio::test]
async fn tree_cache_loads_namespace_root_with_over_65536_children() {
    let context = TestContext::new().await;
    let zk = context.builder().namespace("app").connect().await.unwrap();
    for batch in 0..10 {
        let names = (0..6_554).map(|index| format!("/{batch}-{index}"));
        names.fold(zk.transaction(), |transaction, name| transaction.create(name, "")).await.unwrap();
    }
    let caches = join_all([0, 1].map(|depth| zk.tree_cache("/").max_depth(depth).into_future())).await;
    let trees: Vec<_> = caches.into_iter().map(|cache| cache.unwrap().get()).collect();
    assert_eq!((trees[0].len(), trees[1].len()), (1, 65_541));
    assert!(trees[1].get("/9-6553").is_some());
}

/// Collects the words in backticks of the first column of each table, and so the Curator names that the page maps.
fn list_mapped_names(page: &str) -> Vec<&str> {
    let first_cells = page.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let spans = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    spans
        .filter_map(|span| span.split(|character: char| !character.is_alphanumeric()).find(|word| !word.is_empty()))
        .collect()
}

#[test]
fn every_curator_name_in_the_manual_has_a_search_alias_or_an_item() {
    let mut source = String::new();
    let mut paths = vec![std::path::PathBuf::from("src"), "policies/src".into(), "testkit/src".into()];
    while let Some(path) = paths.pop() {
        match path.read_dir() {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => source += &std::fs::read_to_string(path).unwrap(),
        }
    }
    let names = list_mapped_names(include_str!("../../../docs/curator.md"));
    assert!(names.len() > 50, "{names:?}");
    let is_defined = |name: &&str| {
        let prefixes = ["alias = \"", "fn ", "struct ", "trait ", "type "];
        prefixes.iter().any(|prefix| source.contains(&format!("{prefix}{name}")))
    };
    assert_eq!(Vec::from_iter(names.into_iter().filter(|name| !is_defined(name))), [""; 0]);
}
