//! Counters.

use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use zk_recipes::Error;

use crate::interop::locks::start_curator;
use crate::support::*;

#[tokio::test]
async fn concurrent_adds_are_batched_and_return_unique_values_despite_lost_responses() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let _traps = [Fault::DropReply, Fault::DropRequest].map(|fault| proxy.trap(fault, match_op(Op::Multi)));
    let add = async |zk: &zk_recipes::Framework| zk.atomic_i64("/ids/orders")?.add(1).await;
    let mut values = soon(try_join_all([&zk, &context.zk].repeat(500).into_iter().map(add))).await.unwrap();
    values.sort_unstable();
    assert!(values.into_iter().eq(1..=1_000));
    assert!(context.zk.get("/ids/orders").await.unwrap().stat.version < 50);

    let counter = zk.atomic_i64("/ids/orders").unwrap();
    assert!(counter.add(1_000_000).now_or_never().is_none());
    for expected in (800..1_000).rev() {
        assert_eq!(counter.add(-1).await.unwrap(), expected);
    }
    context.zk.transaction().delete("/ids/orders", None).create("/ids/orders", "").await.unwrap();
    assert_eq!(counter.add(1).await.unwrap(), 1);
}

#[tokio::test]
async fn overflow_and_malformed_data_fail_without_writing() {
    let context = TestContext::new().await;
    let counter_i32 = context.zk.atomic_i32("/n").unwrap();
    let counter_i64 = context.zk.atomic_i64("/n").unwrap();
    let watch = counter_i32.watch().await.unwrap();
    assert_eq!((counter_i32.get().await.unwrap(), watch.get()), (0, Ok(0)));
    assert!(
        counter_i32.compare_and_set(0, i32::MAX - 1).await.unwrap()
            && !counter_i32.compare_and_set(0, 5).await.unwrap()
    );
    let sums = join_all([1, 1, -2].map(|delta| counter_i32.add(delta))).await;
    assert_matches!(&sums[..], [Ok(i32::MAX), Err(Error::Overflow { .. }), Ok(0x7fff_fffd)]);
    soon(watch.wait_for(|value| *value == Ok(i32::MAX - 2))).await.unwrap().unwrap();

    assert_matches!(counter_i64.add(1).await, Err(Error::Malformed { .. }));
    assert_matches!(counter_i64.compare_and_set(0, 1).await, Err(Error::Malformed { .. }));
    counter_i64.set(i64::MIN).await.unwrap();
    assert_matches!(counter_i64.add(-1).await, Err(Error::Overflow { .. }));
    assert_eq!(counter_i64.get().await.unwrap(), i64::MIN);
    soon(watch.wait_for(Result::is_err)).await.unwrap().unwrap_err();
}

#[tokio::test]
async fn counters_interoperate_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let counter_i64 = context.zk.atomic_i64("/long").unwrap();
    let counter_i32 = context.zk.atomic_i32("/short").unwrap();
    assert_eq!(soon(peer.run_command("add-long /long -5000000000")).await, "-5000000000");
    assert_eq!(counter_i64.add(1).await.unwrap(), -4_999_999_999);
    assert_eq!(soon(peer.run_command("add-long /long 1")).await, "-4999999998");
    assert_eq!(counter_i32.add(-7).await.unwrap(), -7);
    assert_eq!(soon(peer.run_command("add-int /short 2")).await, "-5");
    assert_eq!(soon(peer.run_command("shared-count /short 9")).await, "-5");
    assert_eq!(counter_i32.get().await.unwrap(), 9);
}

#[tokio::test]
async fn only_the_first_initialize_stores_its_value() {
    let context = TestContext::new().await;
    context.zk.create("/empty").await.unwrap();
    for path in ["/parent/absent", "/empty"] {
        let counter = context.zk.atomic_i64(path).unwrap();
        let (first, second) = tokio::try_join!(counter.initialize(100), counter.initialize(200)).unwrap();
        assert_ne!(first, second);
        assert_eq!(counter.add(1).await.unwrap(), if first { 101 } else { 201 });
        counter.set(0).await.unwrap();
        assert!(!counter.initialize(100).await.unwrap());
    }
}
