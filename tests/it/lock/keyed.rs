//! Keyed locks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use zk_recipes::{Error, Fairness, GuardState, PhaseFair, PriorityFirst, unescape_key};

use crate::support::*;

const LONG_IDLE_TIMEOUT: Duration = Duration::from_hours(1);

#[tokio::test]
async fn any_text_is_a_key_and_distinct_keys_do_not_conflict() {
    let context = TestContext::new().await;
    let keys =
        ["", "%", "%25", ".", "..", "a", "A", "a/", "/a", "a/b", "a%2Fb", " a", "\0", "\n", "é", "e\u{301}", "🔑"];
    let locks = context.zk.keyed_mutex("/keys").unwrap();
    let other_locks = context.connect().await.keyed_mutex("/keys").unwrap();
    let guards = soon(try_join_all(keys.map(|key| locks.lock(key)))).await.unwrap();
    for (key, guard) in keys.into_iter().zip(&guards) {
        assert_eq!(guard.path().parent().unwrap(), "/keys");
        assert_eq!(unescape_key(guard.path().name()).as_deref(), Some(key));
        assert!(other_locks.try_lock(key).await.unwrap().is_none(), "{key:?}");
    }
    assert_matches!(other_locks.lock_timeout("a", millis(20)).await, Err(Error::Timeout { .. }));
    assert_matches!(locks.lock("x".repeat(2 << 20)).await, Err(Error::TooLarge { .. }));
    drop(guards);
    context.wait_for_child_count("/keys", 0).await;
}

#[tokio::test]
async fn key_has_the_settings_of_its_keyed_lock() {
    let context = TestContext::new().await;
    let locks = context.zk.keyed_mutex("/keys").unwrap().with_policy(PriorityFirst).with_priority(7);
    let locks = locks.with_holder_data("web-1");
    let _guard = locks.lock("a").await.unwrap();
    let [holder] = &locks.for_key("a").participants().await.unwrap()[..] else { panic!("expected one participant") };
    assert_eq!((holder.priority, &holder.data[..]), (7, &b"web-1"[..]));

    let pages = context.zk.keyed_rw_lock("/pages", PhaseFair).unwrap();
    let readers = (pages.read("a").await.unwrap(), pages.read_all(["b", "a"]).await.unwrap());
    assert!(pages.try_write("a").await.unwrap().is_none());
    assert!(pages.try_write_all(["c", "b"]).await.unwrap().is_none());
    drop(readers);
    let _writers = soon(pages.write_all(["a", "b", "c"])).await.unwrap();
    assert_matches!(pages.read_timeout("c", millis(20)).await, Err(Error::Timeout { .. }));
}

#[tokio::test]
async fn lock_all_does_not_deadlock_among_40_sessions() {
    let context = TestContext::new().await;
    let holder_counts = [const { AtomicUsize::new(0) }; 6];
    let run_session = async |session: usize| {
        let mut locks = context.connect().await.keyed_mutex("/keys").unwrap();
        if session.is_multiple_of(4) {
            locks = locks.with_caching(LONG_IDLE_TIMEOUT);
        }
        for _ in 0..5 {
            let mut indexes = [(); 3].map(|()| fastrand::usize(..holder_counts.len())).to_vec();
            let guard = locks.lock_all(indexes.iter().map(usize::to_string)).await.unwrap();
            indexes.sort_unstable();
            indexes.dedup();
            assert_eq!(guard.guards().len(), indexes.len());
            for index in &indexes {
                assert_eq!(holder_counts[*index].fetch_add(1, Ordering::SeqCst), 0);
            }
            context.zk.exists("/").await.unwrap();
            for index in &indexes {
                holder_counts[*index].fetch_sub(1, Ordering::SeqCst);
            }
        }
    };
    soon(join_all((0..40).map(run_session))).await;
    let no_keys: [&str; 0] = [];
    assert_matches!(context.zk.keyed_mutex("/keys").unwrap().lock_all(no_keys).await, Err(Error::InvalidArgument(_)));
}

#[tokio::test]
async fn cached_key_keeps_its_claim_until_the_keyed_lock_is_dropped() {
    let context = TestContext::new().await;
    let locks = context.zk.keyed_rw_lock("/keys", Fairness::default()).unwrap().with_caching(LONG_IDLE_TIMEOUT);
    let token = locks.write("a").await.unwrap().token();
    assert_eq!(locks.write("a").await.unwrap().token(), token);
    assert_ne!(locks.write("b").await.unwrap().token(), token);

    let other_locks = context.connect().await.keyed_rw_lock("/keys", Fairness::default()).unwrap();
    soon(other_locks.write("b")).await.unwrap().release().await.unwrap();
    assert_eq!(context.get_children("/keys/a").await.len(), 1);
    drop(locks);
    context.wait_for_child_count("/keys", 0).await;
}

#[tokio::test]
async fn idle_cached_claims_are_evicted_before_the_limit_of_ephemeral_nodes() {
    let context = TestContext::new().await;
    // The limit is about 270 nodes.
    let zk = context.builder().packet_limit(16 << 10).connect().await.unwrap();
    let locks = zk.keyed_mutex("/cached").unwrap().with_caching(LONG_IDLE_TIMEOUT);
    let held = locks.lock("held").await.unwrap();
    for key in 0..600 {
        drop(locks.lock(key.to_string()).await.unwrap());
    }
    let plain_locks = zk.keyed_mutex("/plain").unwrap();
    let guards = try_join_all((0..100).map(|key| plain_locks.lock(key.to_string()))).await.unwrap();
    let later_guards = plain_locks.lock_all((100..230).map(|key| key.to_string())).await.unwrap();
    assert_eq!(held.state(), GuardState::Held);
    drop((held, guards, later_guards, locks));
    context.wait_for_child_count("/cached", 0).await;
}
