//! Properties that every recipe must have, tested on one table of workloads.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all, try_join};
use zk_recipes::{Acl, AuthId, Error, Fairness, Framework, MultiLock, Permission, Result, ServiceInstance};

use crate::support::*;

/// A recipe's whole life cycle, on `path`, whose parent exists.
struct Workload {
    name: &'static str,
    /// The permissions that it requires, in zkCli's letters. `docs/production.md` lists them.
    permissions: &'static str,
    run: fn(Framework, String) -> BoxFuture<'static, Result<()>>,
}

macro_rules! workload {
    ($name:literal, $permissions:literal, |$zk:ident, $path:ident| $body:block) => {
        Workload { name: $name, permissions: $permissions, run: |$zk, $path| async move { $body }.boxed() }
    };
}

const WORKLOADS: &[Workload] = &[
    workload!("mutex", "cdr", |zk, path| { zk.mutex(path)?.lock().await?.release().await }),
    workload!("rw_lock", "cdrw", |zk, path| {
        // The reader yields to the second writer.
        let lock = zk.rw_lock(path, Fairness::WriterPreferred)?;
        let holder = lock.write().await?;
        let release_once_queued = async {
            while lock.participants().await?.len() < 3 {}
            holder.release().await
        };
        let read = async { lock.read().await?.release().await };
        let write = async { lock.write().await?.release().await };
        futures::try_join!(read, write, release_once_queued).map(drop)
    }),
    workload!("StrictFifo", "cdr", |zk, path| {
        zk.rw_lock(path, Fairness::StrictFifo)?.read().await?.release().await
    }),
    workload!("tenant", "cdr", |zk, path| { zk.mutex(path)?.with_tenant("a").lock().await?.release().await }),
    workload!("priority", "cdrw", |zk, path| {
        // The lower priority parks.
        let mutex = zk.mutex(path)?.with_policy(Fairness::PriorityFirst);
        let holder = mutex.lock().await?;
        let release_once_parked = async {
            while !mutex.participants().await?.iter().any(|participant| participant.parked) {}
            holder.release().await
        };
        let lock_once = async |priority| mutex.clone().with_priority(priority).lock().await?.release().await;
        futures::try_join!(lock_once(1), lock_once(2), release_once_parked).map(drop)
    }),
    workload!("downgrade", "cdrw", |zk, path| {
        let mut guard = zk.rw_lock(path, Fairness::PhaseFair)?.write().await?;
        guard.downgrade().await?;
        guard.release().await
    }),
    workload!("multi_lock", "cdr", |zk, path| {
        let first = zk.mutex(format!("{path}/a"))?;
        let second = zk.mutex(format!("{path}/b"))?;
        MultiLock::new().mutex(&first).mutex(&second).lock().await?.release().await
    }),
    workload!("semaphore", "cdr", |zk, path| {
        for permit in zk.semaphore(path, 3)?.acquire_many(2).await? {
            permit.release().await?;
        }
        Ok(())
    }),
    workload!("election", "cdr", |zk, path| {
        let election = zk.election(path)?;
        let leadership = election.campaign("a").await?;
        assert_eq!(election.leader().await?.as_deref(), Some("a"));
        leadership.resign().await
    }),
    workload!("barrier", "cdr", |zk, path| {
        let barrier = zk.barrier(path)?;
        barrier.set().await?;
        assert!(barrier.is_set().await?);
        try_join(barrier.wait(), barrier.remove()).await.map(drop)
    }),
    workload!("double_barrier", "cdr", |zk, path| {
        let barrier = zk.double_barrier(path, 2)?;
        let run_member = async || barrier.enter().await?.leave().await;
        try_join(run_member(), run_member()).await.map(drop)
    }),
    workload!("atomic_i64", "crw", |zk, path| {
        let counter = zk.atomic_i64(path)?;
        assert_eq!(counter.add(2).await?, 2);
        assert!(counter.compare_and_set(2, 5).await?);
        assert_eq!(counter.get().await?, 5);
        Ok(())
    }),
    workload!("update", "crw", |zk, path| {
        for expected in ["x", "xx"] {
            let written = zk.update(&path, |old| Ok([old.unwrap_or_default(), b"x"].concat())).await?;
            assert_eq!(written, expected.as_bytes());
        }
        Ok(())
    }),
    workload!("put", "c", |zk, path| { zk.work_queue(path)?.put("job").await.map(drop) }),
    workload!("take", "cdr", |zk, path| {
        let queue = zk.work_queue(path)?;
        queue.put("job").await?;
        queue.take().await?.ack().await?;
        assert_eq!(queue.count().await?, 0);
        Ok(())
    }),
    workload!("persistent_node", "cdr", |zk, path| { zk.persistent_node(path, "data").await?.close().await }),
    workload!("sequential", "cdr", |zk, path| {
        zk.persistent_node(format!("{path}/node-"), "data").sequential().await?.close().await
    }),
    workload!("set_data", "cdrw", |zk, path| {
        let node = zk.persistent_node(path, "old").await?;
        node.set_data("new").await?;
        node.close().await
    }),
    workload!("ttl", "cdrw", |zk, path| {
        zk.persistent_node(path, "data").ttl(Duration::from_mins(1)).await?.close().await
    }),
    workload!("group", "cdr", |zk, path| {
        let group = zk.group(path)?;
        let member = group.join("a", "data").await?;
        group.members().await?.watch().wait_for(|all| all.len() == 1).await?;
        member.close().await
    }),
    workload!("discovery", "cdr", |zk, path| {
        let discovery = zk.discovery(path)?;
        let registration = discovery.register(ServiceInstance::new("web", "host", 80)).await?;
        discovery.service("web").await?.watch().wait_for(|all| all.len() == 1).await?;
        registration.close().await
    }),
    workload!("shards", "cdrw", |zk, path| {
        let mut shards = zk.shards(path, 2)?.join("a").await?;
        let first = shards.next().await.ok_or(Error::Closed)?;
        let second = shards.next().await.ok_or(Error::Closed)?;
        assert_ne!(first.index(), second.index());
        drop((first, second));
        shards.leave().await
    }),
    workload!("node_cache", "r", |zk, path| { zk.node_cache(path).await.map(drop) }),
    workload!("multi_node_cache", "r", |zk, path| { zk.multi_node_cache([path]).await?.sync().await }),
    workload!("persistent_watch", "r", |zk, path| { zk.persistent_watch(path).await.map(drop) }),
    workload!("tree_cache", "r", |zk, path| { zk.tree_cache(path).await.map(drop) }),
];

fn parse_acl(letters: &str) -> [Acl; 1] {
    let permissions =
        [('c', Permission::CREATE), ('d', Permission::DELETE), ('r', Permission::READ), ('w', Permission::WRITE)];
    let granted = permissions.into_iter().filter(|(letter, _)| letters.contains(*letter));
    let permission = granted.fold(Permission::NONE, |all, (_, permission)| all | permission);
    [Acl::new(permission, AuthId::anyone())]
}

#[tokio::test]
async fn every_recipe_works_with_documented_permissions_under_restricted_root() {
    let context = TestContext::with_cluster(Cluster::builder().stock().start().await.unwrap()).await;
    for Workload { name, permissions, .. } in WORKLOADS {
        context.zk.create(format!("/{name}")).acl(parse_acl(permissions)).await.unwrap();
    }
    context.zk.set_acl("/", [Acl::new(Permission::ADMIN, AuthId::anyone())]).await.unwrap();
    for Workload { name, permissions, run } in WORKLOADS {
        let zk = context.builder().default_acl(parse_acl(permissions)).connect().await.unwrap();
        let outcome = soon(run(zk.clone(), format!("/{name}/recipe"))).await;
        assert!(outcome.is_ok(), "{name} with {permissions}: {outcome:?}");
        zk.close().await.unwrap();
    }
}

#[test]
fn manual_lists_tested_permissions() {
    let manual = include_str!("../../../docs/production.md");
    for Workload { name, permissions, .. } in WORKLOADS {
        let row_end = format!("| `{permissions}` |");
        let is_listed = manual.lines().any(|row| row.contains(&format!("`{name}`")) && row.contains(&row_end));
        assert!(is_listed, "no row has `{name}` and `{permissions}`");
    }
}

#[tokio::test]
async fn every_recipe_fails_with_no_auth_in_read_only_subtree() {
    let context = TestContext::new().await;
    context.zk.create("/closed").acl(parse_acl("r")).await.unwrap();
    for Workload { name, run, .. } in WORKLOADS.iter().filter(|workload| workload.permissions != "r") {
        let outcome = soon(run(context.zk.clone(), format!("/closed/{name}"))).await;
        assert!(matches!(outcome, Err(Error::NoAuth { .. })), "{name}: {outcome:?}");
    }
}

/// Runs the workload once for each of its writes, with `fault` applied to that write.
async fn run_with_fault_at_each_write(context: &TestContext, workload: &Workload, fault: Fault) {
    let parent = format!("/{}-{fault:?}", workload.name);
    context.zk.create(&parent).await.unwrap();
    for write_index in 0.. {
        let (zk, proxy) = context.connect_via_proxy().await;
        let is_write = |request: &Request| {
            [Op::Create, Op::Delete, Op::SetData, Op::Multi].contains(&request.op) && !is_heartbeat(request)
        };
        let mut write_count = 0;
        let _trap = proxy.trap(fault, move |request| {
            write_count += usize::from(is_write(request));
            write_count > write_index
        });
        let outcome = soon((workload.run)(zk.clone(), format!("{parent}/{write_index}"))).await;
        assert!(outcome.is_ok(), "{}, {fault:?} at write {write_index}: {outcome:?}", workload.name);
        if proxy.take_requests().into_iter().filter(is_write).count() <= write_index {
            return;
        }
    }
}

#[tokio::test]
async fn every_recipe_recovers_from_a_connection_loss_at_any_write() {
    let context = TestContext::new().await;
    for fault in [Fault::DropRequest, Fault::DropReply] {
        join_all(WORKLOADS.iter().map(|workload| run_with_fault_at_each_write(&context, workload, fault))).await;
    }
}
