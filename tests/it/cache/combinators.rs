//! Watch combinators without a server, fed through channels.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures::{FutureExt, StreamExt};
use proptest::prelude::*;
use proptest::sample::Index;
use zk_recipes::{Decoded, Error, Snapshot, Tree, Watch};

fn decode_number(node: &Watch<Snapshot>) -> Watch<Decoded<u32>> {
    node.decode(|data| String::from_utf8_lossy(data).parse::<u32>())
}

#[test]
fn last_good_rejects_invalid_first_value_and_is_independent_of_reads() {
    let (sender, node) = Watch::channel(Snapshot::present("/n", "garbage").unwrap());
    assert_eq!(decode_number(&node).last_good().unwrap_err().path(), "/n");
    sender.send(Snapshot::absent("/n").unwrap());
    let last_good = decode_number(&node).last_good().unwrap();
    assert_eq!(last_good.get(), None);
    for data in ["1", "2", "garbage"] {
        sender.send(Snapshot::present("/n", data).unwrap());
    }
    sender.send(Snapshot::unreadable("/n").unwrap());
    assert_eq!(last_good.get(), Some(2));
    sender.send(Snapshot::absent("/n").unwrap());
    assert_eq!(last_good.get(), None);
}

#[test]
fn validate_and_try_map_pass_on_the_first_error() {
    let (sender, node) = Watch::channel(Snapshot::present("/n", "4").unwrap());
    let present = decode_number(&node).try_map(|number| number.ok_or("the number is missing"));
    let even = present.validate(|number| if number % 2 == 0 { Ok(()) } else { Err(format!("{number} is odd")) });
    assert_eq!(even.get(), Ok(4));
    sender.send(Snapshot::present("/n", "5").unwrap());
    assert_eq!(Error::from(even.get().unwrap_err()).to_string(), "invalid value: 5 is odd");
    sender.send(Snapshot::absent("/n").unwrap());
    assert_eq!(even.get().unwrap_err().to_string(), "the number is missing");
    sender.send(Snapshot::present("/n", "four").unwrap());
    assert!(matches!(Error::from(even.last_good().unwrap_err()), Error::Malformed { path, .. } if path == "/n"));
}

#[test]
fn non_empty_falls_back_and_decode_errors_name_their_node() {
    let (host_sender, host) = Watch::channel(Snapshot::present("/hosts/a", "").unwrap());
    let (_default_sender, default) = Watch::channel(Snapshot::present("/default", "7").unwrap());
    let error = decode_number(&host.or(&default)).get().unwrap_err();
    assert!(error.to_string().starts_with("cannot decode the data of /hosts/a: "), "{error}");
    let effective = decode_number(&host.non_empty().or(&default));
    assert_eq!(effective.get(), Ok(Some(7)));
    host_sender.send(Snapshot::unreadable("/hosts/a").unwrap());
    assert_eq!(effective.get().unwrap_err().path(), "/hosts/a");
}

#[test]
fn staleness_changes_without_emitting_decoded_value() {
    let fresh = Snapshot::present("/n", "1").unwrap();
    let (sender, node) = Watch::channel(fresh.clone());
    let last_good = decode_number(&node).last_good().unwrap();
    let mut values = last_good.stream();
    let mut staleness = last_good.staleness().stream();
    assert_eq!(
        (values.next().now_or_never(), staleness.next().now_or_never()),
        (Some(Some(Some(1))), Some(Some(false)))
    );
    for is_stale in [true, false] {
        sender.send(fresh.clone().with_stale(is_stale));
        assert_eq!((last_good.is_stale(), staleness.next().now_or_never()), (is_stale, Some(Some(is_stale))));
    }
    assert_eq!(values.next().now_or_never(), None);
    drop(sender);
    assert_eq!(values.next().now_or_never(), Some(None));
}

#[test]
fn tree_is_collected_from_snapshots() {
    let nodes = [Snapshot::present("/jobs", ""), Snapshot::present("/jobs/a", "1"), Snapshot::absent("/jobs/b")];
    let tree: Tree = nodes.into_iter().map(Result::unwrap).collect();
    assert_eq!(tree.children("/jobs").map(|(path, _)| path.name()).collect::<Vec<_>>(), ["a"]);
    assert!(tree.with_stale(true).is_stale() && Snapshot::absent("jobs").is_err());
}

#[test]
fn panic_in_combinator_loses_no_update() {
    let (left_sender, left) = Watch::channel(0);
    let (right_sender, right) = Watch::channel(0);
    let should_panic = Arc::new(AtomicBool::new(false));
    let panic_flag = should_panic.clone();
    let right = right
        .map(move |value| if panic_flag.swap(false, Ordering::SeqCst) { panic!("part of the test") } else { value });
    let pair = left.combine(&right);
    left_sender.send(1);
    right_sender.send(2);
    should_panic.store(true, Ordering::SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pair.get())).is_err());
    assert_eq!(pair.get(), (1, 2));

    let sum = right.scan(0, |sum, value| sum + value);
    should_panic.store(true, Ordering::SeqCst);
    right_sender.send(3);
    assert_eq!(sum.get(), 5);
}

#[test]
fn deep_and_wide_pipelines_call_each_function_once() {
    let (sender, source) = Watch::channel(0u64);
    let call_count = Arc::new(AtomicUsize::new(0));
    let map_and_count = |watch: &Watch<u64>| {
        let call_count = call_count.clone();
        watch.map(move |value| {
            call_count.fetch_add(1, Ordering::SeqCst);
            value + 1
        })
    };
    let chain = (0..20_000).fold(source.clone(), |upstream, _| map_and_count(&upstream));
    let layers =
        (0..200).fold(source, |upstream, _| upstream.combine(&map_and_count(&upstream)).map(|(a, b)| a.max(b)));
    let mut stream = layers.stream().skip(1);
    call_count.store(0, Ordering::SeqCst);
    sender.send(5);
    assert_eq!((chain.get(), layers.get(), stream.next().now_or_never()), (20_005, 205, Some(Some(205))));
    assert_eq!(call_count.load(Ordering::SeqCst), 20_200);
}

#[test]
fn concurrent_readers_and_writers_miss_no_update() {
    const WRITE_COUNT: u64 = 20_000;
    let (a_sender, a) = Watch::channel(0);
    let (b_sender, b) = Watch::channel(0);
    let diamond = a.combine(&b).combine(&a.map(|a| a)).map(|((a, b), again): ((u64, u64), u64)| (a.min(again), b));
    let total = a.map(|a| a).scan(0, |sum, a| sum + a);
    std::thread::scope(|threads| {
        for (side, sender) in [a_sender, b_sender].into_iter().enumerate() {
            let diamond = &diamond;
            threads.spawn(move || {
                for value in 1..=WRITE_COUNT {
                    sender.send(value);
                    assert_eq!(<[u64; 2]>::from(diamond.get())[side], value);
                }
            });
        }
        threads.spawn(|| while total.get() < WRITE_COUNT * (WRITE_COUNT + 1) / 2 && !a.is_stale() {});
        let last = async_io::block_on(diamond.stream().fold(None, async |_, value| Some(value)));
        assert_eq!(last, Some((WRITE_COUNT, WRITE_COUNT)));
    });
    assert_eq!(total.get(), WRITE_COUNT * (WRITE_COUNT + 1) / 2);
}

/// A pipeline stage. Its inputs are sources or earlier stages.
#[derive(Clone, Debug)]
enum Stage {
    Map(Index),
    Distinct(Index),
    Combine(Index, Index),
    CombineAll(Vec<Index>),
    /// The maximum so far, which does not depend on how often a value is observed.
    RunningMax(Index),
}

#[derive(Clone, Debug)]
enum Action {
    Send(Index, u8),
    Read(Index),
    Add(Stage),
}

fn arbitrary_actions() -> impl Strategy<Value = Vec<Action>> {
    let index = any::<Index>;
    let stage = prop_oneof![
        index().prop_map(Stage::Map),
        index().prop_map(Stage::Distinct),
        (index(), index()).prop_map(|(a, b)| Stage::Combine(a, b)),
        prop::collection::vec(index(), 0..4).prop_map(Stage::CombineAll),
        index().prop_map(Stage::RunningMax),
    ];
    let send = (index(), 0..50u8).prop_map(|(source, value)| Action::Send(source, value));
    prop::collection::vec(prop_oneof![send, index().prop_map(Action::Read), stage.prop_map(Action::Add)], 0..80)
}

fn hash_value(value: u8) -> u8 {
    value.wrapping_mul(7) % 11
}

fn hash_values(values: impl IntoIterator<Item = u8>) -> u8 {
    values.into_iter().fold(0, |hash, value| hash.wrapping_mul(3).wrapping_add(value))
}

impl Stage {
    fn build(&self, upstream: &[Watch<u8>]) -> Watch<u8> {
        match self {
            Self::Map(input) => input.get(upstream).map(hash_value),
            Self::Distinct(input) => input.get(upstream).distinct(),
            Self::Combine(a, b) => a.get(upstream).combine(b.get(upstream)).map(|(a, b)| hash_values([a, b])),
            Self::CombineAll(inputs) => {
                Watch::combine_all(inputs.iter().map(|input| input.get(upstream))).map(hash_values)
            }
            Self::RunningMax(input) => input.get(upstream).scan(0, u8::max),
        }
    }

    fn recompute(&self, upstream: &[u8], old: u8) -> u8 {
        match self {
            Self::Map(input) => hash_value(*input.get(upstream)),
            Self::Distinct(input) => *input.get(upstream),
            Self::Combine(a, b) => hash_values([*a.get(upstream), *b.get(upstream)]),
            Self::CombineAll(inputs) => hash_values(inputs.iter().map(|input| *input.get(upstream))),
            Self::RunningMax(input) => old.max(*input.get(upstream)),
        }
    }
}

proptest! {
    #[test]
    fn any_pipeline_equals_recomputing_it_from_its_inputs(actions in arbitrary_actions()) {
        const SOURCE_COUNT: usize = 3;
        let (senders, mut watches): (Vec<_>, Vec<_>) = (0..SOURCE_COUNT).map(|_| Watch::channel(0)).unzip();
        let mut stages = Vec::<Stage>::new();
let mut expected = vec![0; SOURCE_COUNT];
        let mut streams: Vec<_> = watches.iter().map(|watch| (watch.stream(), 0)).collect();
        for action in actions {
            match action {
                Action::Send(source, value) => {
                    source.get(&senders).send(value);
                    expected[source.index(SOURCE_COUNT)] = value;
                }
                Action::Add(stage) => {
                    watches.push(stage.build(&watches));
                    streams.extend(watches.last().map(|watch| (watch.stream(), 0)));
                    stages.push(stage);
                    expected.push(0);
                }
                Action::Read(index) => {
                    let (stream, latest) = index.get_mut(&mut streams);
                    while let Some(Some(value)) = stream.next().now_or_never() {
                        *latest = value;
                    }
                    prop_assert_eq!(
                        (*latest, index.get(&watches).get()),
                        (*index.get(&expected), *index.get(&expected))
                    );
                }
            }
            for (index, stage) in (SOURCE_COUNT..).zip(&stages) {
                expected[index] = stage.recompute(&expected[..index], expected[index]);
            }
        }
        prop_assert_eq!(watches.iter().map(Watch::get).collect::<Vec<_>>(), expected);
    }
}
