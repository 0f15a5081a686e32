//! The multi-node cache.

use futures::future::{join_all, try_join_all};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use zk_recipes::{Acl, AuthId, Error, Framework, NodeState, Permission, Snapshot, StepResult};

use crate::support::*;

const PATHS: [&str; 4] = ["/a", "/b", "/c", "/d"];

/// The data of each of `PATHS`.
type State = Vec<Option<Vec<u8>>>;
/// For each of `PATHS`: `None` to leave the node, `Some(true)` to write it, and `Some(false)` to delete it.
type Writes = [Option<bool>; PATHS.len()];

#[derive(Clone, Copy, Debug)]
enum Disruption {
    Reconnect,
    Expire,
    DropReadResponse,
}

/// A transaction that has committed, and the data that it wrote.
struct Commit {
    zxid: i64,
    writes: Writes,
    data: Vec<u8>,
}

fn get_state(nodes: &[Snapshot]) -> State {
    nodes.iter().map(|node| node.data().map(<[u8]>::to_vec)).collect()
}

/// Commits each of `transactions` in turn, and again with new data until `is_done` returns true.
async fn run_writer(zk: &Framework, id: usize, transactions: &[Writes], is_done: impl Fn() -> bool) -> Vec<Commit> {
    let mut commits = Vec::new();
    for (number, writes) in transactions.iter().cycle().enumerate() {
        if number >= transactions.len() && is_done() {
            break;
        }
        let data = format!("{id}-{number}").into_bytes();
        let mut transaction = zk.transaction().set("/", "", None);
        for (path, write) in PATHS.iter().zip(writes) {
            transaction = match write {
                Some(true) => transaction.set_or_create(path, &data),
                Some(false) => transaction.delete(path, None),
                None => transaction,
            };
        }
        match transaction.await.as_deref() {
            Ok([StepResult::Set(stat), ..]) => commits.push(Commit { zxid: stat.mzxid, writes: *writes, data }),
            Err(Error::Transaction { cause, .. }) => assert_matches!(&**cause, Error::NoNode { .. }),
            other => panic!("{other:?}"),
        }
    }
    commits
}

fn replay_commits(mut commits: Vec<Commit>) -> Vec<State> {
    commits.sort_by_key(|commit| commit.zxid);
    let mut state = vec![None; PATHS.len()];
    let mut states = vec![state.clone()];
    for commit in commits {
        for (node, write) in state.iter_mut().zip(commit.writes) {
            if let Some(is_written) = write {
                *node = is_written.then(|| commit.data.clone());
            }
        }
        states.push(state.clone());
    }
    states
}

async fn check_published_values(context: &TestContext, writers: &[Vec<Writes>], disruptions: &[Disruption]) {
    let namespace = context.zk.create("/case-").sequential().await.unwrap().path;
    let (observer, proxy) = context.connect_via_proxy().await;
    let cache = observer.namespace(&namespace).unwrap().multi_node_cache(PATHS).await.unwrap();
    let (value_sender, values) = std::sync::mpsc::channel();
    let _recorder = cache.scan((), move |(), nodes| value_sender.send(get_state(&nodes)).unwrap());

    let is_done = std::cell::Cell::new(false);
    let disrupt = async {
        for disruption in disruptions {
            match disruption {
                Disruption::Reconnect => {
                    disconnect(&observer, &proxy).await;
                    proxy.heal();
                }
                Disruption::Expire => proxy.expire_sessions().await.unwrap(),
                Disruption::DropReadResponse => {
                    let trap = proxy.trap(Fault::DropReply, match_op(Op::MultiRead));
                    soon(async { tokio::join!(trap.sprung(), cache.sync()) }).await.1.unwrap();
                }
            }
            soon(cache.sync()).await.unwrap();
        }
        is_done.set(true);
    };
    let zk = context.zk.namespace(&namespace).unwrap();
    let writers = writers.iter().enumerate().map(|(id, writes)| run_writer(&zk, id, writes, || is_done.get()));
    let (commits, ()) = tokio::join!(join_all(writers), disrupt);
    soon(cache.sync()).await.unwrap();

    let states = replay_commits(commits.into_iter().flatten().collect());
    assert_eq!(Some(&get_state(&cache.get())), states.last());
    let mut remaining_states = &states[..];
    for value in values.try_iter() {
        let index = remaining_states.iter().position(|state| *state == value);
        remaining_states = &remaining_states[index.unwrap_or_else(|| panic!("{value:?} is no later state"))..];
    }
    observer.close().await.unwrap();
}

#[test]
fn published_values_are_states_of_the_server_in_order() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let context = runtime.block_on(async { TestContext::with_cluster(Cluster::ensemble().await.unwrap()).await });
    let writes = prop::array::uniform(prop::option::weighted(0.7, prop::bool::weighted(0.85)));
    let writers = prop::collection::vec(prop::collection::vec(writes, 5..20), 1..4);
    let disruption = prop::sample::select(&[Disruption::Reconnect, Disruption::Expire, Disruption::DropReadResponse]);
    let cases = (writers, prop::collection::vec(disruption, 0..3));
    let config = ProptestConfig { cases: 12, max_shrink_iters: 16, failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&cases, |(writers, disruptions)| {
        runtime.block_on(check_published_values(&context, &writers, &disruptions));
        Ok(())
    });
    assert_eq!(outcome.map_err(|error| error.to_string()), Ok(()));
}

#[tokio::test]
async fn change_costs_one_watch_and_one_read_and_an_outage_marks_every_node_stale() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let paths: Vec<_> = (0..1_000).map(|index| format!("/{index}")).collect();
    let cache = zk.multi_node_cache(&paths).await.unwrap();
    take_requests(&proxy);
    context.zk.create("/7").data("new").await.unwrap();
    soon(cache.wait_for(|nodes| nodes[7].data() == Some(b"new"))).await.unwrap();
    let requests = take_requests(&proxy);
    assert_eq!(requests.iter().filter(|request| request.op == Op::MultiRead).count(), 1);
    assert!(requests.len() < 100, "only background checks may add requests: {requests:?}");

    proxy.cut();
    soon(cache.wait_for(|nodes| nodes.iter().all(Snapshot::is_stale))).await.unwrap();
    context.zk.delete("/7").await.unwrap();
    proxy.heal();
    let nodes = soon(cache.wait_for(|nodes| !nodes[0].is_stale())).await.unwrap();
    assert_eq!(nodes[7].state(), NodeState::Absent);
    drop(cache);
    context.wait_for_watch_count(0).await;
}

#[tokio::test]
async fn unreadable_node_is_reported_and_read_again_once_it_is_readable() {
    let context = TestContext::new().await;
    let build_acl = |permission| [Acl::new(permission, AuthId::anyone())];
    context.zk.create("/secret").data("1").acl(build_acl(Permission::ADMIN)).await.unwrap();
    let cache = context.zk.multi_node_cache(["/secret", "/absent", "/secret"]).await.unwrap();
    let states: Vec<_> = cache.get().iter().map(Snapshot::state).collect();
    assert_eq!(states, [NodeState::Unreadable, NodeState::Absent, NodeState::Unreadable]);
    context.zk.set_acl("/secret", build_acl(Permission::READ)).await.unwrap();
    soon(cache.wait_for(|nodes| nodes[2].data() == Some(b"1"))).await.unwrap();
}

#[tokio::test]
async fn input_beyond_the_limits_is_rejected_and_later_growth_makes_the_cache_stale() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    for node_count in [0, 1_001] {
        let cache = zk.multi_node_cache((0..node_count).map(|index| format!("/{index}"))).await;
        assert_matches!(cache, Err(Error::InvalidArgument(message)) if message.contains("1 to 1000"));
    }
    let long_paths = (0..1_000).map(|index| format!("/{index:02000}"));
    assert_matches!(zk.multi_node_cache(long_paths).await, Err(Error::TooLarge { .. }));

    let paths: Vec<_> = (0..17).map(|index| format!("/{index}")).collect();
    let data = vec![0; 1_000_000];
    try_join_all(paths[1..].iter().map(|path| zk.create(path).data(&data).into_future())).await.unwrap();
    let cache = zk.multi_node_cache(&paths).await.unwrap();
    zk.create(&paths[0]).data(&data).await.unwrap();
    assert_matches!(soon(cache.sync()).await, Err(Error::InvalidArgument(message)) if message.contains("17000000"));
    assert!(cache.is_stale());
    assert_matches!(zk.multi_node_cache(&paths).await, Err(Error::InvalidArgument(_)));
    zk.set(&paths[0], "small").await.unwrap();
    soon(cache.sync()).await.unwrap();
    assert_eq!((cache.is_stale(), cache.get()[0].data()), (false, Some(&b"small"[..])));
}
