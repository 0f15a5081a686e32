//! `get_many` and `children_many`.

use zk_recipes::{Acl, AuthId, Error, Permission};

use crate::support::*;

#[tokio::test]
async fn batched_reads_return_one_result_per_path_in_order() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let zk = zk.namespace("/app").unwrap();
    assert_matches!(&zk.children_many(["/"]).await.unwrap()[..], [Ok(names)] if names.is_empty());
    zk.create("/a").data("1").await.unwrap();
    zk.transaction().create("/a/y", "").create("/a/x", "").await.unwrap();
    zk.create("/secret").acl([Acl::new(Permission::WRITE, AuthId::anyone())]).await.unwrap();
    let paths = ["/a", "/missing", "/secret"].repeat(400);

    let trap = proxy.trap(Fault::DropReply, |request| request.path == "/app/a");
    let nodes = soon(zk.get_many(&paths)).await.unwrap();
    soon(trap.sprung()).await;
    let listings = zk.children_many(&paths).await.unwrap();
    assert_eq!((nodes.len(), listings.len()), (paths.len(), paths.len()));
    for (nodes, listings) in nodes.chunks(3).zip(listings.chunks(3)) {
        assert_matches!(nodes, [Ok(node), Err(Error::NoNode { path }), Err(Error::NoAuth { .. })]
            if node.data == b"1" && path == "/missing");
        assert_matches!(listings, [Ok(names), Err(Error::NoNode { .. }), Err(Error::NoAuth { .. })]
            if names == &["x", "y"]);
    }
    assert!(zk.get_many([""; 0]).await.unwrap().is_empty());
    assert_matches!(zk.get_many(["/a", "relative"]).await, Err(Error::InvalidPath(_)));
}
