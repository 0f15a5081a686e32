//! Writes whose outcome is unknown because a request or a response is lost.

use zk_recipes::{Acl, AuthId, Error, Framework, Permission, RetryNTimes};

use crate::support::*;

#[tokio::test]
async fn write_is_resent_after_lost_request() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let drop_request = |op| proxy.trap(Fault::DropRequest, match_op(op));
    let traps = [Op::Create, Op::SetData, Op::GetData, Op::Delete].map(drop_request);
    zk.create("/node").await.unwrap();
    assert_eq!(zk.set("/node", "1").version(0).await.unwrap().version, 1);
    assert_eq!(zk.get("/node").await.unwrap().data, b"1");
    let _trap = drop_request(Op::SetData);
    assert_eq!(zk.set("/node", "2").await.unwrap().version, 2);
    zk.delete("/node").await.unwrap();
    futures::future::join_all(traps.map(|trap| soon(trap.sprung()))).await;
}

#[tokio::test]
async fn retry_never_reports_conflict_with_its_own_write() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.namespace("app")).await;
    zk.create("/queue").await.unwrap();
    let drop_response = |op| drop(proxy.trap(Fault::DropReply, match_op(op)));
    let assert_outcome_unknown =
        |outcome: Result<(), Error>| assert_matches!(outcome, Err(Error::OutcomeUnknown { .. }));

    drop_response(Op::Create);
    assert_outcome_unknown(zk.create("/node").data("0").await.map(drop));
    drop_response(Op::SetData);
    assert_outcome_unknown(zk.set("/node", "1").version(0).await.map(drop));
    drop_response(Op::SetData);
    assert_eq!(zk.set("/node", "2").await.unwrap().version, 2);
    drop_response(Op::Multi);
    assert_outcome_unknown(zk.transaction().set("/node", "3", None).await.map(drop));
    assert_eq!(zk.get("/node").await.unwrap().stat.version, 3);
    drop_response(Op::Delete);
    assert_outcome_unknown(zk.delete("/node").await);
    drop_response(Op::Create);
    zk.create("/node").or_set().await.unwrap();
    drop_response(Op::Delete);
    zk.delete("/node").if_exists().await.unwrap();

    drop_response(Op::Create);
    assert_outcome_unknown(zk.create("/queue/plain-").sequential().await.map(drop));
    for fault in [Fault::DropReply, Fault::DropRequest] {
        let trap = proxy.trap(fault, match_op(Op::Create));
        let created = zk.create("/queue/safe-").sequential().ephemeral().protected().await.unwrap();
        soon(trap.sprung()).await;
        assert_eq!(zk.exists(&created.path).await.unwrap(), Some(created.stat));
    }
    assert_eq!(zk.children("/queue").await.unwrap().len(), 3);
    drop_response(Op::Delete);
    zk.delete("/queue").with_children().await.unwrap();
    assert_eq!(zk.children("/").await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn real_conflict_is_reported_after_lost_response() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/node").data("theirs").await.unwrap();
    let _trap = proxy.trap(Fault::DropReply, match_op(Op::Create));
    assert_matches!(zk.create("/node").data("ours").await, Err(Error::NodeExists { .. }));
    context.zk.set("/node", "still theirs").await.unwrap();
    for stale_version in [0, 7] {
        let _trap = proxy.trap(Fault::DropReply, match_op(Op::SetData));
        assert_matches!(zk.set("/node", "ours").version(stale_version).await, Err(Error::BadVersion { .. }));
    }
    let _trap = proxy.trap(Fault::DropReply, match_op(Op::Delete));
    assert_matches!(zk.delete("/node").version(0).await, Err(Error::BadVersion { .. }));
}

#[tokio::test]
async fn retry_preserves_writes_made_after_first_attempt() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    context.zk.create("/node").data("first").await.unwrap();
    for (case_index, op) in [Op::SetData, Op::SetData, Op::Delete, Op::Create].into_iter().enumerate() {
        let version = context.zk.get("/node").await.unwrap().stat.version;
        if op == Op::Create {
            context.zk.delete("/node").await.unwrap();
        }
        let response_trap = proxy.trap(Fault::StallReply, match_op(op));
        let our_write = async {
            match case_index {
                0 => zk.set("/node", "ours").await.map(drop),
                1 => zk.set("/node", "ours").version(version).await.map(drop),
                2 => zk.delete("/node").await,
                _ => zk.create("/node").data("ours").await.map(drop),
            }
        };
        let concurrent_write = async {
            response_trap.sprung().await;
            if case_index > 0 {
                context.zk.delete("/node").if_exists().await.unwrap();
            }
            context.zk.create("/node").data("theirs").or_set().await.unwrap();
            proxy.cut();
            proxy.heal();
        };
        assert_matches!(tokio::join!(our_write, concurrent_write).0, Err(Error::OutcomeUnknown { .. }));
        assert_eq!(context.zk.get("/node").await.unwrap().data, b"theirs", "{case_index}");
    }
}

#[tokio::test]
async fn exhausted_retries_return_outcome_unknown_and_cleanup_continues() {
    let context = TestContext::new().await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.retry_policy(RetryNTimes::new(1, millis(10)))).await;
    context.zk.create("/to-delete").await.unwrap();
    let trap = proxy.trap(Fault::StallReply, match_op(Op::Create));
    let (created, ()) = tokio::join!(zk.create("/protected-").sequential().protected(), async {
        trap.sprung().await;
        proxy.cut();
    });
    assert_matches!(created, Err(Error::OutcomeUnknown { .. }));
    assert_matches!(zk.delete("/to-delete").guaranteed().await, Err(Error::OutcomeUnknown { .. }));
    assert_eq!(context.get_children("/").await.len(), 3);
    proxy.heal();
    eventually(async || context.get_children("/").await == ["zookeeper"]).await;
}

/// Waits until `our_write` is applied, runs `concurrent_write`, and then drops the response to `our_write`.
async fn lose_response_after<T>(
    proxy: &Proxy,
    op: Op,
    our_write: impl IntoFuture<Output = T>,
    concurrent_write: impl Future<Output = ()>,
) -> T {
    let response_trap = proxy.trap(Fault::StallReply, match_op(op));
    let interfere = async {
        response_trap.sprung().await;
        concurrent_write.await;
        proxy.cut();
        proxy.heal();
    };
    soon(async { tokio::join!(our_write.into_future(), interfere).0 }).await
}

#[tokio::test]
async fn outcome_is_unknown_if_node_is_unreadable() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let owner = context.builder().digest_auth("owner", "secret").connect().await.unwrap();
    let unreadable = || [Acl::new(Permission::WRITE, AuthId::anyone()), Acl::new(Permission::ALL, AuthId::authed())];
    for op in [Op::Delete, Op::SetData] {
        let path = &format!("/{op:?}");
        zk.create(path).await.unwrap();
        let our_write =
            async { if op == Op::Delete { zk.delete(path).await } else { zk.set(path, "ours").await.map(drop) } };
        let concurrent_write = async {
            owner.delete(path).if_exists().await.unwrap();
            owner.create(path).data("theirs").acl(unreadable()).await.unwrap();
        };
        assert_matches!(
            lose_response_after(&proxy, op, our_write, concurrent_write).await,
            Err(Error::OutcomeUnknown { .. })
        );
        assert_eq!(owner.get(path).await.unwrap().data, b"theirs");
    }
}

#[tokio::test]
async fn create_outcome_is_unknown_if_node_is_absent() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    zk.create("/queue").await.unwrap();
    for create in [zk.create("/queue/job"), zk.create("/queue/job-").sequential().protected()] {
        let consume = async {
            context.zk.delete(format!("/queue/{}", context.get_children("/queue").await[0])).await.unwrap();
        };
        assert_matches!(
            lose_response_after(&proxy, Op::Create, create, consume).await,
            Err(Error::OutcomeUnknown { .. })
        );
        assert_eq!(zk.children("/queue").await.unwrap(), [""; 0]);
    }
}

#[tokio::test]
async fn guaranteed_and_recursive_deletes_preserve_recreated_node() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    for delete in [zk.delete("/node").guaranteed(), zk.delete("/node").with_children()] {
        context.zk.delete("/node/theirs").if_exists().await.unwrap();
        context.zk.create("/node").or_set().await.unwrap();
        let recreate = async {
            context.zk.create("/node/theirs").with_parents().await.unwrap();
        };
        lose_response_after(&proxy, Op::Delete, delete, recreate).await.unwrap();
        assert_eq!(context.get_children("/node").await, ["theirs"]);
    }
}

#[tokio::test]
async fn set_acl_is_resent_only_if_acl_is_unchanged() {
    const SET_ACL: Op = Op::Other(7);
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let allow_anyone = |permission| [Acl::new(Permission::READ | Permission::ADMIN | permission, AuthId::anyone())];
    zk.create("/node").await.unwrap();
    for (fault, permission, aversion) in
        [(Fault::DropRequest, Permission::CREATE, 1), (Fault::DropReply, Permission::DELETE, 2)]
    {
        let _trap = proxy.trap(fault, match_op(SET_ACL));
        assert_eq!(zk.set_acl("/node", allow_anyone(permission)).await.unwrap().aversion, aversion);
    }
    let concurrent_write = async {
        context.zk.set_acl("/node", allow_anyone(Permission::READ)).await.unwrap();
    };
    let outcome =
        lose_response_after(&proxy, SET_ACL, zk.set_acl("/node", allow_anyone(Permission::WRITE)), concurrent_write)
            .await;
    assert_matches!(outcome, Err(Error::OutcomeUnknown { .. }));
    assert_eq!(zk.get_acl("/node").await.unwrap().0, allow_anyone(Permission::READ));
}

#[tokio::test]
async fn write_is_not_resent_while_first_attempt_may_be_applied() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    zk.create("/node").await.unwrap();
    // The first session remains on the server, and the client cannot close it.
    proxy.resume_no_sessions();
    let _trap = proxy.trap(Fault::DropRequest, match_op(Op::SetData));
    assert_matches!(zk.set("/node", "ours").await, Err(Error::OutcomeUnknown { .. }));
    assert_eq!(zk.get("/node").await.unwrap().stat.version, 0);
}

#[tokio::test]
async fn write_is_not_resent_while_old_server_may_regain_session() {
    let context = TestContext::with_cluster(Cluster::builder().members(3).start().await.unwrap()).await;
    let [old, new] = [0, 1].map(|member| Proxy::new([context.cluster.address(member)]).unwrap());
    new.cut();
    let zk = Framework::builder(format!("{},{}", old.connect_string(), new.connect_string())).connect().await.unwrap();
    zk.create("/node").await.unwrap();
    let request_trap = old.trap(Fault::StallRequest, match_op(Op::SetData));
    let connection_count = old.connection_count();
    let (outcome, ()) = tokio::join!(zk.set("/node", "ours"), async {
        request_trap.sprung().await;
        old.cut();
        old.heal();
        old.stall(Direction::Requests);
        wait_for_reconnect_attempt(&old, connection_count).await;
        new.heal();
    });
    assert_matches!(outcome, Err(Error::OutcomeUnknown { .. }));
}

#[tokio::test]
async fn fenced_idempotent_transaction_with_unknown_outcome_is_not_reported_as_lost() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let trap = proxy.trap(Fault::StallReply, match_op(Op::Multi));
    let expire_after_commit = async {
        trap.sprung().await;
        proxy.expire_sessions().await.unwrap();
        proxy.heal();
    };
    let commit = guard.transaction().create("/done", "").idempotent();
    let (outcome, ()) = soon(async { tokio::join!(commit, expire_after_commit) }).await;
    assert_matches!(outcome, Err(Error::OutcomeUnknown { .. }));
    assert!(zk.exists("/done").await.unwrap().is_some());
}

#[tokio::test]
async fn idempotent_writes_succeed_across_an_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    for fault in [Fault::StallRequest, Fault::StallReply] {
        let barrier = zk.barrier(format!("/{fault:?}/deep/barrier")).unwrap();
        for (op, expected_is_set) in [(Op::Create, true), (Op::Delete, false)] {
            let trap = proxy.trap(fault, match_op(op));
            let expire = async {
                trap.sprung().await;
                proxy.expire_sessions().await.unwrap();
                proxy.heal();
            };
            let write = async { if expected_is_set { barrier.set().await } else { barrier.remove().await } };
            soon(async { tokio::join!(write, expire) }).await.0.unwrap();
            assert_eq!(barrier.is_set().await.unwrap(), expected_is_set);
        }
    }
}
