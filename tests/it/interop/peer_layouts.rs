//! Every known node layout of another client's holder, tested against each recipe and observer.

use std::time::Duration;

use zk_recipes::{Error, Fairness, Framework, Result};

use crate::support::*;

const UUID: &str = "0f8fad5b-d9cb-469f-a165-70867728950e";
const HEX: &str = "0f8fad5bd9cb469fa16570867728950e";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Recipe {
    Reader,
    Writer,
    Mutex,
    KazooReader,
    KazooWriter,
    Candidate,
    Permit,
}

use Recipe::*;

const RECIPES: [Recipe; 7] = [Reader, Writer, Mutex, KazooReader, KazooWriter, Candidate, Permit];

struct Layout {
    /// The holder's ephemeral node. `#` stands for a sequence number.
    node: &'static str,
    kind: &'static str,
    blocked_recipes: &'static [Recipe],
    sharing_recipes: &'static [Recipe],
    /// True if `participants` can list the node.
    is_listed: bool,
}

const fn known_layout(
    node: &'static str,
    kind: &'static str,
    blocked_recipes: &'static [Recipe],
    sharing_recipes: &'static [Recipe],
) -> Layout {
    Layout { node, kind, blocked_recipes, sharing_recipes, is_listed: true }
}

const fn unknown_layout(node: &'static str) -> Layout {
    Layout { node, kind: "lock of an unknown library", blocked_recipes: &[], sharing_recipes: &[], is_listed: false }
}

/// A recipe that is in neither `blocked_recipes` nor `sharing_recipes` must fail with an error that names `kind`.
const LAYOUTS: &[Layout] = &[
    // InterProcessMutex and LeaderSelector; zookeeper-client's lock; go-zookeeper.
    known_layout("_c_UUID-lock-#", "Curator mutex", &[Mutex], &[]),
    known_layout("_c_HEX-lock-#", "Curator mutex", &[Mutex], &[]),
    known_layout("_c_UUID-__READ__#", "Curator read-write lock", &[Writer], &[Reader]),
    known_layout("_c_UUID-__WRIT__#", "Curator read-write lock", &[Reader, Writer], &[]),
    known_layout("_c_UUID-latch-#", "Curator leader latch", &[Candidate], &[]),
    Layout { is_listed: false, ..known_layout("leases/_c_UUID-lease-#", "Curator semaphore lease", &[Permit], &[]) },
    known_layout("HEX__lock__#", "kazoo lock", &[KazooReader, KazooWriter], &[]),
    known_layout("HEX__rlock__#", "kazoo lock", &[KazooWriter], &[KazooReader]),
    Layout { kind: "kazoo semaphore", ..unknown_layout("HEX") },
    known_layout("lock-#", "DistributedLock (.NET) lock", &[], &[]),
    known_layout("read-#", "DistributedLock (.NET) lock", &[], &[]),
    known_layout("write-#", "DistributedLock (.NET) lock", &[], &[]),
    unknown_layout("semaphore-#"),
    // zookeeper-async's lock and latch, and Hive.
    unknown_layout("UUID_#"),
    unknown_layout("latch-host1-#"),
    unknown_layout("LOCK-EXCLUSIVE-#"),
];

/// Makes one non-blocking attempt with `recipe`, releases the guard, and returns true if it was granted.
async fn try_recipe(zk: &Framework, recipe: Recipe, path: &str, policy: Fairness) -> Result<bool> {
    let lock = zk.rw_lock(path, policy)?;
    let guard = match recipe {
        Reader => lock.try_read().await?,
        Writer => lock.try_write().await?,
        KazooReader => lock.with_kazoo_names().try_read().await?,
        KazooWriter => lock.with_kazoo_names().try_write().await?,
        Mutex => zk.mutex(path)?.try_lock().await?,
        Permit => zk.semaphore(path, 1)?.try_acquire().await?,
        Candidate => match zk.election(path)?.campaign_timeout("ours", Duration::ZERO).await {
            Err(Error::Timeout { .. }) => None,
            leadership => Some(leadership?.into()),
        },
    };
    let is_granted = guard.is_some();
    if let Some(guard) = guard {
        guard.release().await?;
    }
    Ok(is_granted)
}

async fn create_peer_node(zk: &Framework, path: &str, layout: &Layout, is_ephemeral: bool) -> String {
    let name = layout.node.replace("UUID", UUID).replace("HEX", HEX);
    let create = zk.create(format!("{path}/{}", name.trim_end_matches('#'))).data("theirs").with_parents();
    let create = if name.ends_with('#') { create.sequential() } else { create };
    let created = if is_ephemeral { create.ephemeral() } else { create }.await.unwrap();
    created.path.as_str()[path.len() + 1..].to_owned()
}

#[track_caller]
fn assert_incompatible<T: std::fmt::Debug>(outcome: Result<T>, layout: &Layout, peer_node: &str) {
    assert_matches!(
        outcome,
        Err(Error::IncompatibleContender { node, kind, .. }) if kind == layout.kind && node == peer_node
    );
}

#[tokio::test]
async fn each_recipe_waits_for_peer_or_reports_it_as_incompatible() {
    let context = TestContext::new().await;
    for (index, layout) in LAYOUTS.iter().enumerate() {
        for (recipe, policy) in
            RECIPES.into_iter().flat_map(|recipe| Fairness::ALL.iter().map(move |policy| (recipe, *policy)))
        {
            let path = &format!("/{index}-{recipe:?}-{policy}");
            // State cached from earlier acquires must not cause the check for other contenders to be skipped.
            for _ in 0..3 {
                assert!(try_recipe(&context.zk, recipe, path, policy).await.unwrap());
            }
            let peer_node = create_peer_node(&context.zk, path, layout, true).await;
            for _ in 0..2 {
                let outcome = try_recipe(&context.zk, recipe, path, policy).await;
                if layout.blocked_recipes.contains(&recipe) || layout.sharing_recipes.contains(&recipe) {
                    assert_eq!(outcome.unwrap(), layout.sharing_recipes.contains(&recipe), "{path}");
                } else {
                    assert_incompatible(outcome, layout, &peer_node);
                }
            }
            context.zk.delete(format!("{path}/{peer_node}")).await.unwrap();
        }
    }
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn observers_report_peer_or_fail_as_incompatible() {
    let context = TestContext::new().await;
    for (index, layout) in LAYOUTS.iter().enumerate() {
        let path = &format!("/{index}");
        let election = context.zk.election(path).unwrap();
        let leader_watch = election.follow().await.unwrap();
        let peer_node = create_peer_node(&context.zk, path, layout, true).await;
        match context.zk.participants(path).await {
            Ok(participants) if layout.is_listed => {
                assert!(participants.len() == 1 && participants[0].holds && participants[0].kind == Some(layout.kind))
            }
            outcome => assert_incompatible(outcome, layout, &peer_node),
        }
        if layout.blocked_recipes.contains(&Candidate) {
            assert_eq!(election.leader().await.unwrap().as_deref(), Some("theirs"));
            assert_eq!(election.candidates().await.unwrap(), ["theirs"]);
            soon(leader_watch.wait_for(|leader| leader.id() == Some("theirs"))).await.unwrap();
        } else {
            assert_incompatible(election.leader().await, layout, &peer_node);
            assert_incompatible(election.candidates().await, layout, &peer_node);
            assert_incompatible(election.follow().await, layout, &peer_node);
            soon(leader_watch.wait_for(|leader| leader.is_stale())).await.unwrap();
        }
        assert_eq!(context.zk.group(path).unwrap().members().await.unwrap().all().len(), 1);
    }
}

#[tokio::test]
async fn persistent_children_with_unknown_names_are_ignored() {
    let context = TestContext::new().await;
    for layout in LAYOUTS.iter().filter(|layout| !layout.is_listed && layout.blocked_recipes.is_empty()) {
        create_peer_node(&context.zk, "/lock", layout, false).await;
    }
    context.zk.create("/lock/leases/contract").with_parents().await.unwrap();
    for recipe in RECIPES.into_iter().filter(|recipe| *recipe != Permit) {
        assert!(try_recipe(&context.zk, recipe, "/lock", Fairness::default()).await.unwrap());
    }
    assert_eq!(context.zk.participants("/lock").await.unwrap(), []);
}
