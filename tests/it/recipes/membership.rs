//! Persistent nodes and group membership.

use std::collections::BTreeSet;

use zk_recipes::{ConnectionState, Error, Framework, Members};

use crate::cache::node_cache::wait_for_data;
use crate::interop::locks::start_curator;
use crate::support::*;

async fn get_session_id(zk: &Framework) -> i64 {
    zk.exists("/").await.unwrap();
    zk.with_client(async |client| client.session_id().0).await.unwrap()
}

#[track_caller]
fn wait_for_members(members: &Members, expected: &str) -> impl Future<Output = ()> {
    eventually(async move || {
        let all: Vec<_> = members
            .all()
            .iter()
            .map(|member| format!("{}={}", member.id(), String::from_utf8_lossy(member.data())))
            .collect();
        all.join(" ") == expected
    })
}

#[tokio::test]
async fn persistent_node_is_restored_with_latest_data() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let node = zk.persistent_node("/a/node", "1").await.unwrap();
    let cache = context.zk.node_cache("/a/node").await.unwrap();
    node.set_data("2").await.unwrap();
    assert_matches!(node.set_data(vec![0; 1 << 20]).await, Err(Error::TooLarge { .. }));
    for existing_path in ["/a/node", "/"] {
        assert_matches!(zk.persistent_node(existing_path, "3").await, Err(Error::NodeExists { .. }));
    }
    for fault in ["deleted", "overwritten", "expired"] {
        let previous_zxid = wait_for_data(&cache, Some("2")).await.stat().unwrap().mzxid;
        match fault {
            "deleted" => context.zk.delete("/a").with_children().await.unwrap(),
            "overwritten" => drop(context.zk.set("/a/node", "other").await.unwrap()),
            _ => proxy.expire_sessions().await.unwrap(),
        }
        let is_restored =
            |node: &zk_recipes::Snapshot| node.data() == Some(b"2") && node.stat().unwrap().mzxid > previous_zxid;
        let restored = soon(cache.wait_for(is_restored)).await.unwrap();
        assert_eq!(restored.stat().unwrap().ephemeral_owner, get_session_id(&zk).await);
    }
    drop(node);
    let node = zk.persistent_node("/a/node", "3").await.unwrap();
    assert_eq!(context.zk.get("/a/node").await.unwrap().data, b"3");
    node.close().await.unwrap();
    assert_eq!(context.zk.exists("/a/node").await.unwrap(), None);
}

#[tokio::test]
async fn persistent_node_is_unchanged_by_reconnect_and_moves_to_new_session() {
    let mut context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    let node = zk.persistent_node("/node", "data").await.unwrap();
    let first = context.zk.get("/node").await.unwrap();
    disconnect(&zk, &proxy).await;
    proxy.heal();
    node.set_data("data").await.unwrap();
    assert_eq!(context.zk.get("/node").await.unwrap(), first);

    context.cluster.stop(0).await.unwrap();
    wait_for_state(&zk, ConnectionState::Lost).await;
    context.cluster.restart(0).await.unwrap();
    let session_id = get_session_id(&zk).await;
    assert_ne!(session_id, first.stat.ephemeral_owner);
    eventually(async || {
        context.zk.exists("/node").await.unwrap().is_some_and(|stat| stat.ephemeral_owner == session_id)
    })
    .await;
}

#[tokio::test]
async fn cancelled_persistent_node_is_deleted_and_foreign_nodes_are_preserved() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_with_short_session().await;
    for fault in [Fault::StallRequest, Fault::StallReply, Fault::DropReply] {
        let trap = proxy.trap(fault, match_op(Op::Create));
        tokio::select! {
            node = zk.persistent_node("/node", "") => panic!("{node:?}"),
            () = trap.sprung() => proxy.heal(),
        }
        zk.exists("/").await.unwrap();
        context.wait_for_child_count("/", 1).await;
    }
    context.zk.create("/persistent").await.unwrap();
    let mut peer = start_curator(&context);
    soon(peer.run_command("register /curators")).await;
    for path in ["/persistent", "/curators"] {
        assert_matches!(soon(zk.persistent_node(path, "ours")).await, Err(Error::NodeExists { .. }));
    }
    assert_eq!(zk.get("/curators").await.unwrap().data, b"java");
    let (node, _) =
        soon(async { tokio::join!(zk.persistent_node("/curators", "ours"), peer.run_command("release")) }).await;
    assert_eq!(zk.get(node.unwrap().path()).await.unwrap().data, b"ours");
    assert!(zk.exists("/persistent").await.unwrap().is_some());
}

#[tokio::test]
async fn member_selection_covers_live_members() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let group = context.zk.group("/g").unwrap();
    let members = zk.group("/g").unwrap().members().await.unwrap();
    assert_eq!((members.round_robin(), members.random()), (None, None));
    assert_matches!(group.join("a/b", "").await, Err(Error::InvalidArgument(_)));
    let a = group.join("a", "1").await.unwrap();
    let b = group.join("b", "2").await.unwrap();
    let _c = group.join("c", "3").await.unwrap();
    wait_for_members(&members, "a=1 b=2 c=3").await;
    let mut selected_ids: Vec<_> = (0..6).map(|_| members.round_robin().unwrap().id().to_owned()).collect();
    selected_ids.sort();
    assert_eq!(selected_ids, ["a", "a", "b", "b", "c", "c"]);

    proxy.cut();
    eventually(async || members.is_stale()).await;
    drop(b);
    a.set_data("4").await.unwrap();
    assert_eq!(members.all().len(), 3);
    proxy.heal();
    wait_for_members(&members, "a=4 c=3").await;
    let random_ids: BTreeSet<_> = (0..200).map(|_| members.random().unwrap().id().to_owned()).collect();
    assert_eq!(Vec::from_iter(random_ids), ["a", "c"]);
}

#[tokio::test]
async fn group_interoperates_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let group = context.zk.group("/g").unwrap();
    let member = group.join("rust", "crab").await.unwrap();
    let members = group.members().await.unwrap();
    soon(peer.run_command("join /g")).await;
    wait_for_members(&members, "curator=java rust=crab").await;
    eventually(async || peer.run_command("members").await == "curator=java rust=crab").await;
    drop(member);
    eventually(async || peer.run_command("members").await == "curator=java").await;
    soon(peer.run_command("release")).await;
    wait_for_members(&members, "").await;
}

#[tokio::test]
async fn sequential_persistent_node_is_created_once_and_retains_its_name() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let _first = zk.persistent_node("/workers/w-", "").sequential().await.unwrap();
    let trap = proxy.trap(Fault::DropReply, match_op(Op::Multi));
    let node = soon(zk.persistent_node("/workers/w-", "data").sequential()).await.unwrap();
    soon(trap.sprung()).await;
    assert_eq!(node.path(), "/workers/w-0000000001");
    assert!(futures::FutureExt::now_or_never(zk.persistent_node("/workers/w-", "").sequential()).is_none());

    proxy.expire_sessions().await.unwrap();
    node.set_data("back").await.unwrap();
    eventually(async || context.get_children("/workers").await == ["w-0000000000", "w-0000000001"]).await;
}

#[tokio::test]
async fn ttl_node_survives_session_expiry_until_refreshes_stop() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let node = zk.persistent_node("/leases/a", "one").ttl(millis(3_000)).await.unwrap();
    let initial_stat = context.zk.get("/leases/a").await.unwrap().stat;
    proxy.expire_sessions().await.unwrap();
    eventually(async || context.zk.get("/leases/a/touch").await.unwrap().stat.mtime > initial_stat.ctime + 3_000).await;
    assert_eq!(context.zk.get("/leases/a").await.unwrap().stat, initial_stat);
    node.set_data("two").await.unwrap();
    zk.close().await.unwrap();

    let successor = context.connect().await;
    let _node = successor.persistent_node("/leases/a", "three").ttl(millis(3_000)).await.unwrap();
    let found = context.zk.get("/leases/a").await.unwrap();
    assert_eq!((found.data.as_slice(), found.stat.czxid), (&b"three"[..], initial_stat.czxid));
    successor.close().await.unwrap();
    context.wait_for_child_count("/leases", 0).await;

    context.zk.persistent_node("/closed", "").ttl(millis(60_000)).await.unwrap().close().await.unwrap();
    context.zk.create("/closed").data("not a TTL node").await.unwrap();
    context.zk.transaction().create("/once", "").create("/once/child", "").delete("/once/child", None).await.unwrap();
    let (short_session, _proxy) =
        context.connect_via_proxy_with(|builder| builder.session_timeout(millis(1_000))).await;
    let rejected = soon(short_session.persistent_node("/once", "ours").ttl(millis(60_000))).await;
    assert_matches!(rejected, Err(zk_recipes::Error::NodeExists { .. }));
    assert_eq!(context.zk.get("/once").await.unwrap().data, b"");
    let rejected = short_session.persistent_node("/closed", "").ttl(millis(60_000)).await;
    assert_matches!(rejected, Err(zk_recipes::Error::NodeExists { .. }));
    assert_eq!(context.zk.get("/closed").await.unwrap().stat.version, 0);
}

#[tokio::test]
async fn dropped_ttl_node_remains_until_ttl_expires() {
    let context = TestContext::new().await;
    let node = context.zk.persistent_node("/node", "data").ttl(millis(2_000)).await.unwrap();
    let touched_at = context.zk.get("/node/touch").await.unwrap().stat.mtime;
    drop(node);
    eventually(async || context.zk.exists("/node").await.unwrap().is_none()).await;
    let removed_at = context.zk.create("/clock").await.unwrap().stat.ctime;
    assert!(removed_at >= touched_at + 2_000, "removed after {} ms", removed_at - touched_at);
}

#[tokio::test]
async fn ttl_node_takes_over_each_state_left_by_curator() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    zk.create("/touched").data("old").container().await.unwrap();
    zk.create("/touched/touch").ttl(millis(60_000)).await.unwrap();
    // Curator creates the child some time after the container.
    zk.create("/untouched").data("old").container().await.unwrap();
    zk.create("/untouched-with-equal-data").data("new").container().await.unwrap();
    for path in ["/touched", "/untouched", "/untouched-with-equal-data"] {
        let _node = soon(zk.persistent_node(path, "new").ttl(millis(60_000))).await.unwrap();
        assert_eq!(zk.get(path).await.unwrap().data, b"new");
        assert_eq!(context.get_children(path).await, ["touch"]);
    }
}

#[tokio::test]
async fn ttl_node_close_deletes_after_lost_response_and_preserves_successor() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let node = zk.persistent_node("/node", "old").ttl(millis(60_000)).await.unwrap();
    let trap = proxy.trap(Fault::DropReply, match_op(Op::SetData));
    node.set_data("new").await.unwrap();
    soon(trap.sprung()).await;
    node.close().await.unwrap();
    assert_eq!(zk.exists("/node").await.unwrap(), None);

    let predecessor = zk.persistent_node("/node", "data").ttl(millis(60_000)).await.unwrap();
    let _successor = context.zk.persistent_node("/node", "data").ttl(millis(60_000)).await.unwrap();
    predecessor.close().await.unwrap();
    assert_eq!(context.get_children("/node").await, ["touch"]);
}
