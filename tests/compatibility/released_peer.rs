//! A program that is built against a release. It runs one command per input line, and prints one line in response.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use zk_recipes::{Framework, Task};

/// The indexes of the shards that a member holds.
pub type OwnedShards = Arc<Mutex<BTreeSet<usize>>>;

/// The number of shards at each path.
pub const SHARD_COUNT: usize = 12;

/// Joins the shards at `path`, and keeps each until another member requests it.
pub async fn join_shards(zk: &Framework, path: &str, member_id: &str) -> zk_recipes::Result<OwnedShards> {
    let mut shards = zk.shards(path, SHARD_COUNT)?.join(member_id).await?;
    let owned = OwnedShards::default();
    let result = owned.clone();
    tokio::spawn(async move {
        while let Some(shard) = shards.next().await {
            let owned = owned.clone();
            owned.lock().unwrap().insert(shard.index());
            tokio::spawn(async move {
                shard.contended().await;
                owned.lock().unwrap().remove(&shard.index());
            });
        }
    });
    Ok(result)
}

struct State {
    zk: Framework,
    task: Option<Task>,
    shards: OwnedShards,
}

impl State {
    async fn run_command(&mut self, words: &[&str]) -> Result<String, Box<dyn Error>> {
        let zk = &self.zk;
        match *words {
            ["put", path, data, priority, delay_secs] => {
                let due = SystemTime::now() + Duration::from_secs(delay_secs.parse()?);
                let put = zk.work_queue(path)?.put(data).priority(priority.parse()?);
                if delay_secs == "0" {
                    put.await?
                } else {
                    put.not_before(due).await?
                };
            }
            ["take", path] => {
                let task = self.task.insert(zk.work_queue(path)?.take().await?);
                return Ok(String::from_utf8(task.data().into())?);
            }
            ["ack"] => self.task.take().ok_or("no task")?.ack().await?,
            ["drop-task"] => self.task = None,
            ["add", path, count] => {
                for _ in 0..count.parse()? {
                    zk.atomic_i64(path)?.add(1).await?;
                }
            }
            ["join-shards", path, member_id] => self.shards = join_shards(zk, path, member_id).await?,
            ["leader", path] => return Ok(zk.election(path)?.leader().await?.unwrap_or_default()),
            ["list-shards"] => return Ok(format!("{:?}", self.shards.lock().unwrap())),
            _ => return Err(format!("unknown command {words:?}").into()),
        }
        Ok("done".into())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let zk = Framework::builder(std::env::var("ZKR_CONNECT")?).connect().await?;
    let mut state = State { zk, task: None, shards: OwnedShards::default() };
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await? {
        let response = state.run_command(&line?.split(' ').collect::<Vec<_>>()).await?;
        println!("{response}");
    }
    Ok(())
}
