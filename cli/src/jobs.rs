//! `jobs`: inspecting and changing a work queue.

use std::io::{self, IsTerminal};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zk_recipes::{Error, Framework, ItemState, QueuedItem, WorkQueue};

use crate::args::{ItemArgs, JobsCommand, WorkQueueArgs};
use crate::connection::Connection;
use crate::output::{Output, add_data_fields, confirm, escape_line, print_diagnostic};
use crate::write::read_data;

/// The number of bytes of a message that a table shows.
const MAX_SHOWN_BYTES: usize = 200;
/// Longer than it takes to replace a dispatcher that has crashed.
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run_jobs(connection: &mut Connection, command: JobsCommand, output: &mut Output) -> Result<()> {
    let zk = &connection.open().await?;
    match command {
        JobsCommand::Stats(queue) => print_stats(&queue.open_existing(zk).await?, output).await,
        JobsCommand::List { limit, queue } => print_items(&queue.open_existing(zk).await?, limit, output).await,
        JobsCommand::Put { priority, delay, queue, data } => {
            let mut put = queue.open(zk)?.put(read_data(data)?);
            if let Some(priority) = priority {
                put = put.priority(priority);
            }
            if let Some(delay) = delay {
                put = put.not_before(SystemTime::now().checked_add(delay).context("--delay is too long")?);
            }
            Ok(put.await?)
        }
        JobsCommand::Requeue { limit, queue, destination } => {
            ensure!(queue.path != destination, "the destination must differ from the queue {destination}");
            move_messages(&queue.open_existing(zk).await?, &zk.work_queue(destination)?, limit, output).await
        }
        JobsCommand::Unlock(args) => {
            let queue = args.confirm(zk, "its consumer may briefly run concurrently with the next. Unlock").await?;
            ensure!(queue.unlock(args.item.trim()).await?, "{} has no taken item {}", queue.path(), args.item);
            Ok(())
        }
        JobsCommand::Remove(args) => {
            let queue = args.confirm(zk, "its message will be lost. Remove").await?;
            ensure!(queue.remove(args.item.trim()).await?, "{} has no item {}", queue.path(), args.item);
            Ok(())
        }
    }
}

impl WorkQueueArgs {
    fn open(&self, zk: &Framework) -> Result<WorkQueue, Error> {
        let queue = zk.work_queue(&self.path)?;
        match &self.lock_path {
            Some(lock_path) => queue.with_lock_path(lock_path),
            None => Ok(queue),
        }
    }

    /// A misspelled path would otherwise look like an empty queue.
    async fn open_existing(&self, zk: &Framework) -> Result<WorkQueue> {
        let path = &self.path;
        zk.exists(path)
            .await?
            .with_context(|| format!("no node at {path}: the path is wrong, or nothing was put yet"))?;
        Ok(self.open(zk)?)
    }
}

impl ItemArgs {
    async fn confirm(&self, zk: &Framework, question: &str) -> Result<WorkQueue> {
        let queue = self.queue.open_existing(zk).await?;
        if !self.yes {
            ensure!(io::stdin().is_terminal(), "this requires a terminal for its confirmation, or --yes");
            ensure!(confirm(&format!("{}: {question}?", self.item))?, "nothing was changed");
        }
        Ok(queue)
    }
}

async fn print_stats(queue: &WorkQueue, output: &mut Output) -> Result<()> {
    let stats = queue.stats().await?;
    if output.is_json {
        return output.write_json(&json!({
            "ready": stats.ready_count,
            "delayed": stats.delayed_count,
            "taken": stats.taken_count,
            "retrying": stats.retrying_count,
            "oldest_ready_age_ms": stats.oldest_ready_age.map(|age| age.as_millis() as u64),
        }));
    }
    let row = [
        stats.ready_count.to_string(),
        stats.delayed_count.to_string(),
        stats.taken_count.to_string(),
        stats.retrying_count.to_string(),
        stats.oldest_ready_age.map_or("-".into(), format_seconds),
    ];
    output.write_table(["READY", "DELAYED", "TAKEN", "RETRYING", "OLDEST"], vec![row])
}

async fn print_items(queue: &WorkQueue, limit: usize, output: &mut Output) -> Result<()> {
    let mut items = queue.peek(limit.saturating_add(1)).await?;
    if items.len() > limit {
        items.truncate(limit);
        print_diagnostic(format_args!("showing the first {limit} items; --limit shows more"));
    }
    if output.is_json {
        return items.iter().try_for_each(|item| output.write_json(&convert_to_json(item)));
    }
    let rows = items.iter().map(|item| {
        let remaining_delay = item.not_before.and_then(|time| time.duration_since(SystemTime::now()).ok());
        [
            escape_line(item.path.name()),
            get_state_name(item).into(),
            item.priority.unwrap_or(0).to_string(),
            item.attempt_count.to_string(),
            remaining_delay.map_or("-".into(), format_seconds),
            escape_line(item.consumer.as_deref().unwrap_or("-")),
            format_message(item),
        ]
    });
    output.write_table(["ITEM", "STATE", "PRIORITY", "ATTEMPTS", "DUE IN", "CONSUMER", "MESSAGE"], rows.collect())
}

fn get_state_name(item: &QueuedItem) -> &'static str {
    match item.state {
        ItemState::Ready => "ready",
        ItemState::Delayed => "delayed",
        _ => "taken",
    }
}

fn format_seconds(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string()
}

fn format_message(item: &QueuedItem) -> String {
    let mut text = escape_line(&item.data[..item.data.len().min(MAX_SHOWN_BYTES)]);
    if item.data.len() > MAX_SHOWN_BYTES {
        text += &format!("... ({} bytes)", item.data.len());
    }
    match item.message_count {
        0 => format!("(unreadable or malformed) {text}"),
        1 => text,
        count => format!("{text} (first of {count} messages)"),
    }
}

fn convert_to_json(item: &QueuedItem) -> Value {
    let since_epoch = item.not_before.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    let fields = json!({
        "path": item.path.as_str(),
        "state": get_state_name(item),
        "priority": item.priority.unwrap_or(0),
        "attempts": item.attempt_count,
        "not_before_ms": since_epoch.map(|duration| duration.as_millis() as u64),
        "consumer": item.consumer,
        "message_count": item.message_count,
    });
    add_data_fields(fields, &item.data)
}

/// Moves at most as many messages as there are ready items now, so that it ends even if they are enqueued again.
async fn move_messages(
    source: &WorkQueue,
    destination: &WorkQueue,
    limit: Option<usize>,
    output: &mut Output,
) -> Result<()> {
    let max_count = source.stats().await?.ready_count.min(limit.unwrap_or(usize::MAX));
    let mut moved_count = 0;
    while moved_count < max_count {
        let describe_progress = || format!("stopped after moving {moved_count} messages");
        let task = match source.take_timeout(REQUEUE_TIMEOUT).await {
            Err(Error::Timeout { .. }) => break,
            task => task.with_context(describe_progress)?,
        };
        let mut put = destination.put(task.data());
        if let Some(priority) = task.priority() {
            put = put.priority(priority);
        }
        task.transaction().add_put(put).await.with_context(describe_progress)?;
        moved_count += 1;
    }
    let text = format!("moved {moved_count} messages to {}", destination.path());
    output.write_record(&text, || json!({ "moved": moved_count }))
}
