//! Caches, and the recipes built on them.

use std::time::Instant;

use futures::StreamExt;
use futures::future::try_join_all;
use zk_recipes::Framework;

use super::recorder::Recorder;
use crate::cases::MIXED_TREE;
use crate::job::{Job, Outcome};

const DATA: [u8; 16] = [0; 16];

pub async fn run(job: &Job, zk: &Framework, observer: &Framework) -> Outcome {
    let path = &job.path;
    let recorder = Recorder::new(job);
    let started = Instant::now();
    let compute_load_outcome = || {
        let cycles = job.node_count as f64;
        Outcome { per_second: cycles / started.elapsed().as_secs_f64(), p50_micros: 0.0, p99_micros: 0.0, cycles }
    };
    recorder.start();
    let cycles = std::iter::from_fn(|| recorder.start_cycle());
    match job.workload.as_str() {
        "notify" => {
            let mut changes = observer.node_cache(path).await.unwrap().stream().skip(1);
            for start in cycles {
                zk.set(path, DATA).await.unwrap();
                changes.next().await.unwrap();
                recorder.record(start, true);
            }
        }
        "register" => {
            for (number, start) in cycles.enumerate() {
                zk.persistent_node(format!("{path}/{number}"), DATA).await.unwrap().close().await.unwrap();
                recorder.record(start, true);
            }
        }
        "group" => {
            let group = zk.group(path).unwrap();
            let members = observer.group(path).unwrap().members().await.unwrap();
            for (number, start) in cycles.enumerate() {
                let member = group.join(number.to_string(), DATA).await.unwrap();
                members.watch().wait_for(|all| all.len() == 1).await.unwrap();
                member.close().await.unwrap();
                members.watch().wait_for(|all| all.is_empty()).await.unwrap();
                recorder.record(start, true);
            }
        }
        "caches" => {
            let start_cache = |index| zk.node_cache(format!("{path}/{}/{}", index / 1_000, index % 1_000));
            let _caches = try_join_all((0..job.node_count).map(start_cache)).await.unwrap();
            let outcome = compute_load_outcome();
            // As Curator's driver does, so that neither removes its watches one by one.
            zk.close().await.unwrap();
            return outcome;
        }
        "tree" | MIXED_TREE => {
            let tree = zk.tree_cache(path).await.unwrap();
            assert!(tree.get().len() >= job.node_count);
            return compute_load_outcome();
        }
        _ => {
            zk.delete(path).with_children().await.unwrap();
            return compute_load_outcome();
        }
    }
    recorder.compute_outcome()
}
