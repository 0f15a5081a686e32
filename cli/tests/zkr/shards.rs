//! `zkr shards`.

use zk_recipes::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn shards_shows_the_plan_beside_the_owners_and_drains_and_resizes() {
    let context = TestContext::new().await;
    assert_fails(&mut context.build_command(&["shards", "show", "/s"]), 1, "no node at /s/plan").await;
    for id in ["a", "b"] {
        let shards = context.zk.shards("/s", 4).unwrap();
        tokio::spawn(async move {
            let run = shards.run(id, CancellationToken::new(), async |_, cancelled| {
                cancelled.cancelled().await;
                Ok(())
            });
            run.await
        });
    }
    eventually(async || context.zk.children("/s/members").await.is_ok_and(|members| members.len() == 2)).await;
    context.run_ok(&["shards", "drain", "/s/", "b"]).await;
    assert_fails(&mut context.build_command(&["shards", "drain", "/s", "a"]), 1, "no other member").await;
    assert_fails(&mut context.build_command(&["shards", "resize", "/s", "0"]), 1, "1..=10000").await;
    context.run_ok(&["shards", "resize", "/s", "6"]).await;
    let get_rows = async || -> Vec<String> {
        let table = context.run_ok(&["shards", "show", "/s"]).await;
        table.lines().skip(1).map(|line| line.split_whitespace().take(5).collect::<Vec<_>>().join(" ")).collect()
    };
    eventually(async || get_rows().await == ["a active 1 0-5 0-5", "b drained 1 - -"]).await;
    context.run_ok(&["shards", "undrain", "/s", "b"]).await;
    eventually(async || get_rows().await == ["a active 1 0-2 0-2", "b active 1 3-5 3-5"]).await;
}
