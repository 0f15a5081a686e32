//! Real ZooKeeper servers, and a fault-injecting proxy, for tests on Unix.
//!
//! The kit works with any ZooKeeper client. It needs `java` and a ZooKeeper: the one under `ZOOKEEPER_HOME` if that
//! is set, else Debian's `libzookeeper-java` or Homebrew's `zookeeper`. Otherwise, starting returns an error.
//!
//! ```
//! use zk_recipes_testkit::Cluster;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> std::io::Result<()> {
//! let cluster = Cluster::single().await?;
//! let proxy = cluster.proxy()?;
//! println!("connect to {}", proxy.connect_string());
//! proxy.cut();
//! proxy.heal();
//! assert_eq!(cluster.ephemeral_count().await?, 0);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod backup;
mod cluster;
mod config;
mod install;
mod member;
mod port;
mod process;
mod proxy;
mod wait;

pub use backup::Backup;
pub use cluster::Cluster;
pub use config::ClusterBuilder;
pub use install::{class_path, java};
pub use process::Tethered;
pub use proxy::{Direction, Fault, Op, Proxy, Request, Trap};
pub use wait::{WAIT_TIMEOUT, eventually, soon};
