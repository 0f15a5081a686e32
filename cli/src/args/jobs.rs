//! The arguments of `jobs`.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use zk_recipes::ZkPath;

use super::{parse_duration, parse_path};

#[derive(Args)]
pub struct WorkQueueArgs {
    /// The consumers' lock path [default: the queue's path with -locks appended]
    #[arg(long, value_parser = parse_path, value_name = "PATH")]
    pub lock_path: Option<ZkPath>,
    /// The queue
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
}

#[derive(Subcommand)]
pub enum JobsCommand {
    /// Print the numbers of ready, delayed and taken items
    Stats(WorkQueueArgs),
    /// Print the items: ready ones in order, then delayed ones, then taken ones
    List {
        /// The maximum number of items
        #[arg(long, default_value_t = 100, value_name = "N")]
        limit: usize,
        #[command(flatten)]
        queue: WorkQueueArgs,
    },
    /// Add a message
    Put {
        /// Lower is delivered first [default: 0]
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        priority: Option<i32>,
        /// Deliver it only after this time, such as 10s or 2h
        #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
        delay: Option<Duration>,
        #[command(flatten)]
        queue: WorkQueueArgs,
        /// The message, or - for standard input
        #[arg(allow_negative_numbers = true)]
        data: OsString,
    },
    /// Move the ready messages of a queue, such as a dead-letter queue, to another
    Requeue {
        /// The maximum number of messages [default: all]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
        #[command(flatten)]
        queue: WorkQueueArgs,
        /// The queue that receives them
        #[arg(value_parser = parse_path)]
        destination: ZkPath,
    },
    /// Take an item away from its consumer, after a confirmation
    Unlock(ItemArgs),
    /// Delete an item, after a confirmation
    Remove(ItemArgs),
}

#[derive(Args)]
pub struct ItemArgs {
    /// Skip the confirmation prompt
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub queue: WorkQueueArgs,
    /// The item's name or path, as list shows it
    pub item: String,
}
