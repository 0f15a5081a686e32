//! Compile-time checks that public types are `Send` and `Sync`.

use zk_recipes::*;

const fn assert_send_sync<T: Send + Sync + std::fmt::Debug + 'static>() {}
const fn assert_send<T: Send + std::fmt::Debug + 'static>() {}

macro_rules! assert_all {
    ($check:ident: $($type:ty),*) => {
        const _: () = { $($check::<$type>();)* };
    };
}

assert_all!(assert_send_sync: Framework, FrameworkBuilder, Error, ZkPath, InvalidPath, ConnectionState, Subscription);
assert_all!(assert_send_sync: RwLock, RwLock<PhaseFair>, Mutex, Semaphore);
assert_all!(assert_send_sync: zk_recipes::KeyedMutex, zk_recipes::KeyedRwLock<PhaseFair>);
assert_all!(assert_send_sync: Election, Guard, Leadership, Leader, Participant);
assert_all!(assert_send_sync: Group, Members, Member, PersistentNode, FencingToken, Fairness, Contender);
assert_all!(assert_send_sync: NodeCache, TreeCache, TreeCacheBuilder, Tree);
assert_all!(assert_send_sync: TreeEvent, Snapshot, DecodeError, WatchSender<u8>);
assert_all!(assert_send_sync: MultiNodeCache, PersistentWatch, PersistentWatchBuilder, WatchEvent, InvalidValue);
assert_all!(assert_send_sync: Create, Created, Get, Set, Exists);
assert_all!(assert_send_sync: Children, GetAcl, SetAcl, NewNode, NodeData, StepResult);
assert_all!(assert_send_sync: Counter, Counter<i32>, Barrier, DoubleBarrier);
assert_all!(assert_send_sync: InsideBarrier, MultiLock, MultiGuard, LossCause);
assert_all!(assert_send_sync: WorkQueue, Put, Task, QueueStats, QueuedItem, Shards, Shard, ShardStream, ShardsStatus);
#[cfg(feature = "json")]
assert_all!(assert_send_sync: Discovery, Registration, Service, ServiceInstance, SpringPayload);
// These own a callback or a future.
assert_all!(assert_send: Delete, Transaction<'static>, Watcher, PersistentNodeBuilder);

#[expect(dead_code, reason = "compiling it is the test")]
fn futures_are_send(zk: &Framework, lock: &RwLock, semaphore: &Semaphore, election: &Election, mut guard: Guard) {
    fn assert_future_is_send(_: impl Future + Send) {}
    assert_future_is_send(Framework::builder("").connect());
    assert_future_is_send(zk.close());
    assert_future_is_send(zk.node_cache("/"));
    assert_future_is_send(zk.multi_node_cache(["/"]));
    assert_future_is_send(Watch::channel(1).1.sync());
    assert_future_is_send(zk.participants("/"));
    assert_future_is_send(zk.persistent_node("/", ""));
    let queue = zk.work_queue("/jobs").unwrap();
    assert_future_is_send(
        queue.run(1, CancellationToken::new(), async |task, _| Ok(task.transaction().await.map(drop)?)),
    );
    assert_future_is_send(queue.ack_all([]));
    assert_future_is_send(queue.try_take());
    assert_future_is_send(queue.peek(1));
    assert_future_is_send(lock.read());
    assert_future_is_send(semaphore.acquire_many(2));
    assert_future_is_send(zk.update("/", |_| Ok("")));
    assert_future_is_send(semaphore.acquire());
    assert_future_is_send(election.follow());
    assert_future_is_send(guard.downgrade());
    assert_future_is_send(guard.run(async {}));
    assert_future_is_send(guard.release());
}
