//! The arguments of `shards`.

use clap::Subcommand;
use zk_recipes::ZkPath;

use super::parse_path;

#[derive(Subcommand)]
pub enum ShardsCommand {
    /// Print each member, with the shards that the plan assigns to it and those that it holds
    Show {
        #[arg(value_parser = parse_path)]
        path: ZkPath,
    },
    /// Move a member's shards to the others, and wait until it holds none
    Drain {
        #[arg(value_parser = parse_path)]
        path: ZkPath,
        /// The member's id
        member: String,
    },
    /// Let a drained member get shards again
    Undrain {
        #[arg(value_parser = parse_path)]
        path: ZkPath,
        /// The member's id
        member: String,
    },
    /// Change the number of shards while the members run
    Resize {
        #[arg(value_parser = parse_path)]
        path: ZkPath,
        /// The new number of shards
        count: usize,
    },
}
