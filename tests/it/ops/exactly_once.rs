//! Transactions and updates that are applied exactly once, even if their responses are lost.

use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use zk_recipes::{Acl, AuthId, Error, Framework, NewNode, Permission, RetryNTimes, StepResult};

use crate::support::*;

const RECEIPTS_PATH: &str = "/zk-recipes-receipts";

#[tokio::test]
async fn exactly_once_recovers_results_after_lost_request_or_response() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    zk.transaction().create("/items", "").create("/offset", "").await.unwrap();
    for (round, fault) in (1..).zip([Fault::DropReply, Fault::DropRequest].repeat(2)) {
        let trap = proxy.trap(fault, match_op(Op::Multi));
        // In rounds 3 and 4, the response that would resolve the outcome is lost too.
        let second_trap = (round > 2).then(|| proxy.trap(Fault::DropReply, match_op(Op::SetData)));
        let steps = guard.transaction().create_node(NewNode::new("/items/item-").sequential()).set("/offset", "", None);
        let results = soon(steps.exactly_once()).await.unwrap();
        soon(trap.sprung()).await;
        if let Some(trap) = second_trap {
            soon(trap.sprung()).await;
        }
        let item = format!("/items/item-{:010}", round - 1);
        let offset = context.zk.get("/offset").await.unwrap().stat;
        assert_eq!(results, [StepResult::Created(item.parse().unwrap()), StepResult::Set(offset)]);
        assert_eq!((offset.version, context.get_children("/items").await.len()), (round, round as usize));
    }
    context.wait_for_child_count(RECEIPTS_PATH, 0).await;
}

#[tokio::test]
async fn exactly_once_outlasts_retry_policy_and_ignores_later_writes() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(1, millis(1)))).await;
    zk.transaction().create("/warm", "").exactly_once().await.unwrap();
    proxy.refuse_connections();
    let connection_count = proxy.connection_count();
    let trap = proxy.trap(Fault::DropReply, match_op(Op::Multi));
    let commit =
        tokio::spawn(zk.transaction().create("/once", "").set("/warm", "ours", 0).exactly_once().into_future());
    soon(trap.sprung()).await;
    context.zk.transaction().delete("/once", None).set("/warm", "theirs", 1).await.unwrap();
    eventually(async || proxy.connection_count() > connection_count + 4).await;
    proxy.heal();
    assert_eq!(
        soon(commit).await.unwrap().unwrap(),
        [StepResult::Created("/once".parse().unwrap()), StepResult::Applied]
    );
    assert_eq!(context.zk.exists("/once").await.unwrap(), None);
}

#[tokio::test]
async fn exactly_once_outcome_is_unknown_only_after_session_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let trap = proxy.trap(Fault::StallReply, match_op(Op::Multi));
    let commit = tokio::spawn(zk.transaction().create("/a", "").exactly_once().into_future());
    soon(trap.sprung()).await;
    proxy.cut();
    proxy.expire_sessions().await.unwrap();
    proxy.heal();
    assert_matches!(soon(commit).await.unwrap(), Err(Error::OutcomeUnknown { .. }));

    let rejected = zk.transaction().create("/b", "").create("/a", "").exactly_once().await;
    assert_matches!(rejected, Err(Error::Transaction { step: 1, .. }));
    // Neither an externally deleted receipt nor a cancelled call affects the next call.
    context.zk.delete(RECEIPTS_PATH).with_children().await.unwrap();
    assert!(zk.transaction().set("/a", "", None).exactly_once().into_future().now_or_never().is_none());
    zk.transaction().create("/b", "").exactly_once().await.unwrap();
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn receipts_are_outside_namespace_unless_acl_forbids_it() {
    let context = TestContext::new().await;
    let commit = async |user: &str, namespace: &str| {
        let zk = context.builder().digest_auth(user, "secret").namespace(namespace).connect().await.unwrap();
        zk.transaction().create("/node", "").exactly_once().await.unwrap();
        zk.children("/").await.unwrap()
    };
    assert_eq!(commit("first", "a").await, ["node"]);
    assert_eq!(commit("second", "b").await, ["node"]);
    context.zk.create("/c").await.unwrap();
    context.zk.set_acl("/", [Acl::new(Permission::READ, AuthId::anyone())]).await.unwrap();
    assert_eq!(commit("third", "c").await, ["node", &RECEIPTS_PATH[1..]]);
}

#[tokio::test]
async fn set_or_create_and_if_absent_accept_existing_and_absent_nodes() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
    let write_all = |count, data| {
        (0..count).fold(zk.transaction(), |transaction, index| transaction.set_or_create(format!("/{index}"), data))
    };
    assert_matches!(&write_all(20, "old").await.unwrap()[19], StepResult::Created(_));
    take_requests(&proxy);
    let results = write_all(40, "new").set_or_create("/39", "newer").await.unwrap();
    assert_matches!(&results[19..=20], [StepResult::Set(_), StepResult::Created(_)]);
    assert_eq!(take_requests(&proxy).into_iter().filter(match_op(Op::Multi)).count(), 3);
    assert_eq!(zk.get("/39").await.unwrap().data, b"newer");
    assert_matches!(zk.transaction().set_or_create("/no/parent", "").await, Err(Error::Transaction { step: 0, .. }));

    assert_eq!(zk.create("/0").data("other").if_absent().await.unwrap().stat.version, 1);
    let _trap = proxy.trap(Fault::DropReply, match_op(Op::Create));
    assert_eq!(zk.create("/fresh").data("ours").if_absent().await.unwrap().stat.data_length, 4);
}

#[tokio::test]
async fn concurrent_updates_are_each_applied_once() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let _traps =
        [Fault::DropReply, Fault::DropRequest, Fault::DropReply].map(|fault| proxy.trap(fault, match_op(Op::Multi)));
    let append = |old: Option<&[u8]>| Ok([old.unwrap_or_default(), b"x"].concat());
    soon(try_join_all([&zk, &context.zk].repeat(15).into_iter().map(|zk| zk.update("/deep/log", append))))
        .await
        .unwrap();
    assert_eq!(context.zk.get("/deep/log").await.unwrap().data.len(), 30);

    let aborted = zk.update("/deep/log", |_| Err::<Vec<u8>, _>("no".into())).await;
    assert_matches!(aborted, Err(Error::Aborted { source, .. }) if source.to_string() == "no");
    let root = zk.namespace("unmade").unwrap();
    assert_eq!((root.update("/", append).await.unwrap().len(), root.update("/", append).await.unwrap().len()), (1, 2));
}

#[cfg(feature = "json")]
#[tokio::test]
async fn update_json_accepts_byte_order_mark_and_preserves_malformed_data() {
    let context = TestContext::new().await;
    let push = |old: Option<Vec<u8>>| Ok([old.unwrap_or_default(), vec![7]].concat());
    assert_eq!(context.zk.update_json("/list", push).await.unwrap(), [7]);
    context.zk.set("/list", "\u{feff}[1]\r\n").await.unwrap();
    assert_eq!(context.zk.update_json("/list", push).await.unwrap(), [1, 7]);
    context.zk.set("/list", "[1,").await.unwrap();
    assert_matches!(context.zk.update_json("/list", push).await, Err(Error::Malformed { .. }));
    assert_eq!(context.zk.get("/list").await.unwrap().data, b"[1,");
}

#[tokio::test]
async fn runtime_shutdown_during_write_returns_outcome_unknown() {
    let context = TestContext::new().await;
    context.zk.create("/jobs").await.unwrap();
    type Write = fn(Framework) -> BoxFuture<'static, Result<(), Error>>;
    let writes: [Write; 3] = [
        |zk| async move { zk.transaction().create("/once", "").exactly_once().await.map(drop) }.boxed(),
        |zk| async move { zk.atomic_i64("/counter")?.add(1).await.map(drop) }.boxed(),
        |zk| async move { zk.work_queue("/jobs")?.put("job").await.map(drop) }.boxed(),
    ];
    for write in writes {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let proxy = context.cluster.proxy().unwrap();
        let zk = runtime.spawn(Framework::builder(proxy.connect_string()).connect()).await.unwrap().unwrap();
        let trap = proxy.trap(Fault::StallReply, match_op(Op::Multi));
        let outcome = tokio::spawn(write(zk));
        soon(trap.sprung()).await;
        runtime.shutdown_background();
        assert_matches!(soon(outcome).await.unwrap(), Err(Error::OutcomeUnknown { .. }));
    }
}
