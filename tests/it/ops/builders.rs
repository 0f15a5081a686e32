//! The operation builders.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use zk_recipes::{
    Acl, AuthId, ConnectionState, Error, EventKind, Framework, NewNode, Permission, RetryNTimes, StepResult,
};

use crate::support::*;

#[tokio::test]
async fn create_get_set_and_delete_check_existence_and_versions() {
    let TestContext { zk, cluster: _cluster } = TestContext::new().await;
    assert_matches!(zk.create("/a/b/c").await, Err(Error::NoNode { path }) if path == "/a/b");
    let created = zk.create("/a/b/c").data([0, 255]).with_parents().await.unwrap();
    assert_matches!(zk.create("/a/b/c").await, Err(Error::NodeExists { path }) if path == "/a/b/c");
    let node = zk.get(&created.path).await.unwrap();
    assert_eq!((node.data, Some(node.stat)), (vec![0, 255], zk.exists("/a/b/c").await.unwrap()));
    assert_eq!(zk.set("/a/b/c", "1").version(0).await.unwrap().version, 1);
    assert_matches!(zk.set("/a/b/c", "2").version(0).await, Err(Error::BadVersion { .. }));
    assert_eq!(zk.create("/a/b/c").data("3").or_set().await.unwrap().stat.version, 2);
    assert_eq!(zk.create("/a/a").data("3").or_set().await.unwrap().stat.version, 0);
    assert_eq!(zk.children("/a").await.unwrap(), ["a", "b"]);

    assert_matches!(zk.delete("/a").await, Err(Error::NotEmpty { .. }));
    assert_matches!(zk.delete("/a/b/c").version(0).await, Err(Error::BadVersion { .. }));
    assert_matches!(zk.delete("/a").version(9).with_children().await, Err(Error::BadVersion { .. }));
    zk.delete("/a/b/c").version(2).await.unwrap();
    zk.delete("/a").version(0).with_children().await.unwrap();
    for outcome in [zk.delete("/a").await, zk.delete("/a").with_children().await, zk.get("/a").await.map(drop)] {
        assert_matches!(outcome, Err(Error::NoNode { path }) if path == "/a");
    }
    zk.delete("/a").if_exists().await.unwrap();
    assert_matches!(zk.delete("/").await, Err(Error::InvalidArgument(_)));
    assert_matches!(zk.get("/a/").await, Err(Error::InvalidPath(_)));
}

#[tokio::test]
async fn create_supports_every_node_mode() {
    let context = TestContext::new().await;
    let zk = context.connect().await;
    assert_eq!(zk.create("/q/n-").sequential().with_parents().await.unwrap().path, "/q/n-0000000000");
    assert_eq!(zk.create("/q/").sequential().ephemeral().await.unwrap().path, "/q/0000000001");
    let protected = zk.create("/q/").sequential().ephemeral().protected().await.unwrap().path;
    assert!(protected.name().starts_with("_c_") && protected.name().ends_with("-0000000002"), "{protected}");
    assert_eq!(protected.name().len(), 50);

    zk.create("/ttl").ttl(millis(50)).await.unwrap();
    zk.create("/container").container().await.unwrap();
    zk.create("/container/child").ephemeral().await.unwrap();
    zk.create("/parents/child").ephemeral().with_container_parents().await.unwrap();
    for invalid_create in [
        zk.create("/x").ttl(Duration::from_micros(10)),
        zk.create("/x").ttl(millis(50)).ephemeral(),
        zk.create("/x").container().sequential(),
        zk.create("/x").acl([]),
    ] {
        assert_matches!(invalid_create.await, Err(Error::InvalidArgument(_)));
    }
    zk.close().await.unwrap();
    assert_eq!(context.get_children("/q").await, ["n-0000000000"]);
    eventually(async || context.get_children("/").await == ["q", "zookeeper"]).await;
}

#[tokio::test]
async fn acls_are_set_read_and_enforced() {
    let TestContext { zk, cluster: _cluster } = TestContext::new().await;
    let allow_anyone = |permission| [Acl::new(permission, AuthId::anyone())];
    zk.create("/node").acl(allow_anyone(Permission::READ | Permission::ADMIN)).await.unwrap();
    assert_matches!(zk.set("/node", "x").await, Err(Error::NoAuth { path }) if path == "/node");
    assert_matches!(zk.create("/node/a/b").with_parents().await, Err(Error::NoAuth { .. }));
    assert_matches!(zk.set_acl("/node", allow_anyone(Permission::ALL)).version(5).await, Err(Error::BadVersion { .. }));
    zk.set_acl("/node", allow_anyone(Permission::ALL)).version(0).await.unwrap();
    assert_eq!(zk.get_acl("/node").await.unwrap().0, allow_anyone(Permission::ALL));

    // An existing parent requires no permission to create it.
    zk.create("/node/open").await.unwrap();
    zk.set_acl("/node", allow_anyone(Permission::READ)).await.unwrap();
    zk.create("/node/open/a/b").with_parents().await.unwrap();
}

#[tokio::test]
async fn transactions_are_atomic_and_name_the_failed_step() {
    let context = TestContext::new().await;
    let zk = context.zk.namespace("app").unwrap();
    assert_eq!(zk.transaction().await.unwrap(), []);
    let sequential = NewNode::new("/a/n-").sequential().ephemeral();
    let results =
        zk.transaction().create("/a", "1").create_node(sequential).set("/a", "2", 0).check("/a", 1).await.unwrap();
    assert_matches!(
        &results[..],
        [StepResult::Created(a), StepResult::Created(n), StepResult::Set(stat), StepResult::Checked]
            if *a == "/a" && *n == "/a/n-0000000000" && stat.version == 1
    );
    let failed = zk.transaction().set("/a", "3", None).delete("/missing", None).await.unwrap_err();
    assert_eq!(failed.to_string(), "step 1 of the transaction failed: no node at /missing");
    assert_matches!(
        zk.transaction().set("/a", "3", None).check("bad", None).await,
        Err(Error::Transaction { step: 1, .. })
    );
    assert_eq!(zk.get("/a").await.unwrap().data, b"2");
}

#[tokio::test]
async fn namespaces_nest_and_confine_paths() {
    let context = TestContext::new().await;
    let servers = format!(" {0} , {0}/chroot ", context.cluster.connect_string());
    let outer = Framework::builder(servers).namespace("/app").connect().await.unwrap();
    let inner = outer.namespace("team/").unwrap();
    assert_eq!(*inner.root(), "/chroot/app/team");
    assert_eq!(inner.children("/").await.unwrap(), [""; 0]);
    assert_eq!(context.get_children("/").await, ["zookeeper"]);

    let (_, watcher) = inner.children("/").watch().await.unwrap();
    let node = inner.create("/node").ephemeral().await.unwrap();
    assert_eq!((watcher.await.unwrap().path.as_str(), node.path.as_str()), ("/", "/node"));
    let sibling = outer.create("/node").ephemeral().await.unwrap();
    assert_eq!(node.stat.ephemeral_owner, sibling.stat.ephemeral_owner);
    assert_eq!(context.get_children("/chroot/app").await, ["node", "team"]);
    assert_matches!(inner.get("/../node").await, Err(Error::InvalidPath(_)));
    assert_matches!(inner.namespace(".."), Err(Error::InvalidPath(_)));
    assert_eq!(inner.get("/other").await.unwrap_err().to_string(), "no node at /other");
    assert_eq!(inner.with_client(async |client| client.list_children("/").await).await.unwrap().unwrap(), ["node"]);

    outer.namespace("fresh").unwrap().set("/", "root data").await.unwrap();
    assert_eq!(outer.get("/fresh").await.unwrap().data, b"root data");
    inner.delete("/").with_children().await.unwrap();
    assert_eq!(outer.children("/team").await.unwrap(), [""; 0]);
    context.zk.delete("/").with_children().await.unwrap();
    assert_eq!(context.get_children("/zookeeper").await, ["config", "quota"]);
    assert_eq!(context.get_children("/").await, ["zookeeper"]);
}

#[tokio::test]
async fn one_shot_watches_fire_across_disconnects_and_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
    let writer = context.zk.namespace("app").unwrap();
    for fault in ["none", "cut", "expiry", "earlier cut"] {
        let check =
            async |watcher: zk_recipes::Watcher, change: &dyn Fn() -> zk_recipes::Transaction<'static>, kind| {
                let watcher = tokio::spawn(watcher);
                if fault != "none" {
                    disconnect(&zk, &proxy).await;
                }
                if fault == "expiry" {
                    proxy.expire_sessions().await.unwrap();
                } else if fault == "earlier cut" {
                    proxy.heal();
                    zk.exists("/").await.unwrap();
                    context.wait_for_watch_count(1).await;
                }
                assert!(!watcher.is_finished());
                change().await.unwrap();
                proxy.heal();
                let event = soon(watcher).await.unwrap().unwrap();
                assert_eq!((event.kind, event.path.as_str()), (kind, "/node"), "{fault}");
            };
        let watcher = zk.exists("/node").watch().await.unwrap().1;
        check(watcher, &|| writer.transaction().create("/node", ""), EventKind::Created).await;
        let watcher = zk.get("/node").watch().await.unwrap().1;
        check(watcher, &|| writer.transaction().set("/node", "1", None), EventKind::DataChanged).await;
        let watcher = zk.children("/node").watch().await.unwrap().1;
        check(
            watcher,
            &|| writer.transaction().create("/node/x", "").delete("/node/x", None),
            EventKind::ChildrenChanged,
        )
        .await;
        let watcher = zk.get("/node").watch().await.unwrap().1;
        check(watcher, &|| writer.transaction().delete("/node", None), EventKind::Deleted).await;
    }
    drop(zk.exists("/node").watch().await.unwrap());
    context.wait_for_watch_count(0).await;
}

pub async fn create_tree(zk: &Framework, root: &str, parent_count: usize, leaf_count: usize) {
    zk.create(root).await.unwrap();
    let create_parent = |parent| {
        let start = zk.transaction().create(format!("{root}/{parent}"), "");
        (0..leaf_count)
            .fold(start, |transaction, leaf| transaction.create(format!("{root}/{parent}/{leaf}"), "leaf"))
            .into_future()
    };
    try_join_all((0..parent_count).map(create_parent)).await.unwrap();
}

#[tokio::test]
async fn recursive_delete_of_100_000_nodes_takes_few_requests() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    create_tree(&context.zk, "/big", 100, 999).await;
    zk.create("/big/0/0/very/deep/indeed").with_parents().await.unwrap();
    let deleted_count = Arc::new(AtomicUsize::new(0));
    let progress = deleted_count.clone();
    zk.delete("/big").with_children().on_progress(move |count| progress.store(count, Ordering::SeqCst)).await.unwrap();
    assert_eq!((deleted_count.load(Ordering::SeqCst), zk.exists("/big").await.unwrap()), (100_004, None));
    assert!(take_requests(&proxy).len() < 2_000);

    context.zk.create("/chain".repeat(200)).with_parents().await.unwrap();
    zk.delete("/chain").with_children().await.unwrap();
    assert!(take_requests(&proxy).len() < 200 * 6);
}

#[tokio::test]
async fn recursive_delete_succeeds_despite_concurrent_creates() {
    let context = TestContext::new().await;
    create_tree(&context.zk, "/tree", 10, 500).await;
    let creator = context.connect().await;
    let create = async |parent: &str| {
        for _ in 0..2_000 {
            match creator.create(format!("{parent}/late-")).sequential().await {
                Err(Error::NoNode { .. }) => break,
                created => drop(created.unwrap()),
            }
        }
    };
    let race = async {
        tokio::join!(
            context.zk.delete("/tree").with_children(),
            create("/tree"),
            create("/tree/3"),
            create("/tree/9/7")
        )
    };
    soon(race).await.0.unwrap();
    assert_eq!(context.zk.exists("/tree").await.unwrap(), None);
}

#[tokio::test]
async fn recursive_delete_fails_with_not_empty_under_continuous_creates() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(0, millis(1)))).await;
    context.zk.create("/tree/busy/first").with_parents().await.unwrap();
    let mut delete = tokio::spawn(zk.delete("/tree").with_children().into_future());
    let outcome = loop {
        // Create a new child after each listing.
        let listing_trap = proxy.trap(Fault::StallReply, match_op(Op::MultiRead));
        proxy.heal();
        tokio::select! {
            outcome = &mut delete => break outcome.unwrap(),
            () = listing_trap.sprung() => drop(context.zk.create("/tree/busy/late-").sequential().await.unwrap()),
        }
    };
    assert_matches!(outcome, Err(Error::NotEmpty { path }) if path == "/tree");
}

#[tokio::test]
async fn packet_limit_is_exact_and_preserves_connection() {
    let context = TestContext::new().await;
    let zk = context.zk.namespace("app").unwrap();
    zk.create("/set").await.unwrap();
    let write = async |case_index: usize, data: Vec<u8>| match case_index {
        0 => zk.set("/set", data).await.map(drop),
        1 => zk.create("/create").data(data).ttl(millis(60_000)).await.map(drop),
        _ => zk.transaction().check("/set", None).create("/multi", data).set("/set", "x", None).await.map(drop),
    };
    for case_index in 0..3 {
        let Err(Error::TooLarge { size, limit, .. }) = write(case_index, vec![7; 2 << 20]).await else { panic!() };
        let max_data_size = (2 << 20) - (size - limit);
        assert_matches!(
            write(case_index, vec![7; max_data_size + 1]).await,
            Err(Error::TooLarge { size: 1_048_576, limit: 1_048_575, .. })
        );
        write(case_index, vec![7; max_data_size]).await.unwrap();
    }
    assert_matches!(zk.get(format!("/{}", "x".repeat(2 << 20))).await.map(drop), Err(Error::TooLarge { .. }));
    assert_eq!(zk.state(), ConnectionState::Connected);
    let strict = context.builder().packet_limit(100).connect().await.unwrap();
    assert_eq!(
        strict.set("/a", [0; 99]).await.unwrap_err().to_string(),
        "the request for /a is 121 bytes, over the limit of 100"
    );
}

#[tokio::test]
async fn failed_transaction_names_cause_in_message_and_source() {
    let context = TestContext::new().await;
    context.zk.create("/ephemeral").ephemeral().await.unwrap();
    let error = context.zk.transaction().create("/ephemeral/child", "").await.unwrap_err();
    assert!(error.to_string().contains("its parent is ephemeral"), "{error}");
    let source = std::error::Error::source(&error).unwrap();
    assert_eq!(source.downcast_ref(), Some(&zk_recipes::client::Error::NoChildrenForEphemerals));
}

#[tokio::test]
async fn if_absent_and_or_set_accept_root_and_node_under_read_only_parent() {
    let context = TestContext::new().await;
    for zk in [context.zk.clone(), context.builder().namespace("app").connect().await.unwrap()] {
        zk.create("/").data("first").or_set().await.unwrap();
        zk.create("/").data("second").if_absent().await.unwrap();
        assert_eq!(zk.get("/").await.unwrap().data, b"first");
    }
    let zk = &context.zk;
    zk.set_acl("/", [zk_recipes::Acl::new(zk_recipes::Permission::READ, zk_recipes::AuthId::anyone())]).await.unwrap();
    assert_eq!(zk.create("/app").if_absent().await.unwrap().stat.version, 1);
    assert_eq!(zk.create("/app").or_set().await.unwrap().stat.version, 2);
    assert_matches!(zk.create("/other").if_absent().await, Err(Error::NoAuth { .. }));
}
