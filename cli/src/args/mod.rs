//! Command-line arguments.

mod jobs;
mod shards;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use zk_recipes::{Fairness, InvalidPath, ZkPath};

pub use self::jobs::{ItemArgs, JobsCommand, WorkQueueArgs};
pub use self::shards::ShardsCommand;

/// ZooKeeper locks, elections and nodes from the shell.
#[derive(Parser)]
#[command(
    name = "zkr",
    version,
    after_help = "Credentials, as user:password, can also come from ZKR_AUTH (digest) and ZKR_SASL."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON, one value per line
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(flatten, next_help_heading = "Global options")]
    pub connection: ConnectionArgs,
}

#[derive(Args)]
pub struct ConnectionArgs {
    /// The servers, separated by commas, and an optional /chroot
    #[arg(long, global = true, env = "ZKR_CONNECT", default_value = "127.0.0.1:2181", value_name = "HOST:PORT")]
    pub connect: String,
    /// Make all paths relative to this node
    #[arg(long, global = true, env = "ZKR_NAMESPACE", value_name = "PATH")]
    pub namespace: Option<String>,
    /// How long the server keeps this client's locks and ephemeral nodes after its last heartbeat
    #[arg(long, global = true, default_value = "30s", value_parser = parse_duration, value_name = "DURATION")]
    pub session_timeout: Duration,
    /// A file that contains user:password, for the digest scheme
    #[arg(long, global = true, env = "ZKR_AUTH_FILE", value_name = "FILE")]
    pub auth_file: Option<OsString>,
    /// A file that contains user:password, for SASL's DIGEST-MD5
    #[arg(long, global = true, env = "ZKR_SASL_FILE", value_name = "FILE")]
    pub sasl_file: Option<OsString>,
    /// Authenticate with the Kerberos ticket cached by kinit
    #[cfg(feature = "kerberos")]
    #[arg(long, global = true, env = "ZKR_KERBEROS")]
    pub kerberos: bool,
    /// Use TLS, and trust the CA certificates in this PEM file
    #[arg(long, global = true, env = "ZKR_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<OsString>,
    /// The client certificate, in PEM
    #[arg(long, global = true, env = "ZKR_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<OsString>,
    /// The client's private key, in PEM, unless it is in the --tls-cert file
    #[arg(long, global = true, env = "ZKR_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<OsString>,
}

const EXEC_HELP: &str = "CMD runs without a shell, in a process group of its own, with ZKR_FENCING_TOKEN
added to the environment (which includes any ZKR_AUTH or ZKR_SASL).
The group is terminated if the lock or leadership is lost, if zkr is killed, and when CMD exits.

Exit status: CMD's own (128 + N after signal N), or
  123  the lock or leadership was lost
  124  the timeout expired
  125  zkr failed
  126  CMD could not be run
  127  CMD was not found";

const EXPORT_HELP: &str = "Not preserved: ephemeral nodes, /zookeeper, times and versions.
Containers and nodes with a TTL become plain persistent nodes, and null data becomes empty.
An export is not a point-in-time snapshot, and contains the password hashes of digest ACLs.";

#[derive(Subcommand)]
pub enum Command {
    /// Run a command while holding a lock
    #[command(after_help = EXEC_HELP)]
    Lock(LockArgs),
    /// Run a command while being the leader
    #[command(after_help = EXEC_HELP)]
    Elect(ElectArgs),
    /// Show who holds and who waits for a lock, an election or a semaphore
    Queue(QueueArgs),
    /// Find all locks below a path that are in use
    Locks(LocksArgs),
    /// Request that a lock's holders release it
    Revoke(TargetArgs),
    /// Remove a lock's holders, after a confirmation
    Break(BreakArgs),
    /// Inspect and change a work queue
    #[command(subcommand)]
    Jobs(JobsCommand),
    /// Inspect, drain and resize a set of shards
    #[command(subcommand)]
    Shards(ShardsCommand),
    /// Print or change a counter
    Counter(CounterArgs),
    /// List the registered instances of services
    Services(ServicesArgs),
    /// Show each server's role, latency and lag
    Status,
    /// List a node's children
    Ls(LsArgs),
    /// Print a node's data
    Get(GetArgs),
    /// Create a node
    Create(CreateArgs),
    /// Replace a node's data
    Set(SetArgs),
    /// Print a node's stat
    Stat {
        /// The node
        #[arg(value_parser = parse_path)]
        path: ZkPath,
    },
    /// Delete a node that has no children
    Delete(DeleteArgs),
    /// Delete a node and everything below it
    Deleteall(DeleteAllArgs),
    /// Print a node's ACL
    #[command(alias = "getAcl")]
    Getacl(GetAclArgs),
    /// Replace a node's ACL
    #[command(alias = "setAcl")]
    Setacl(SetAclArgs),
    /// Print a subtree as JSON lines, with its data and ACLs
    #[command(after_help = EXPORT_HELP)]
    Export {
        /// The root of the subtree
        #[arg(value_parser = parse_path)]
        path: ZkPath,
    },
    /// Create the nodes of an export, after validating all of them
    #[command(after_help = EXPORT_HELP)]
    Import(ImportArgs),
    /// Run a local ZooKeeper for testing; its data is deleted when it stops
    Server(ServerArgs),
    /// Print a completion script
    Completions {
        /// The target shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct ExecArgs {
    /// The acquire timeout, such as 10s or 1.5; 0 tries once without waiting
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    pub timeout: Option<Duration>,
    /// Send the command SIGTERM on a revocation request, such as from zkr revoke
    #[arg(long)]
    pub revocable: bool,
    /// The node under which the contenders queue
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct OrderArgs {
    /// fifo, writer-preferred, reader-preferred, phase-fair, priority-first or priority-with-aging:TICKETS
    #[arg(long, default_value_t)]
    pub policy: Fairness,
    /// Higher is granted first. Requires a priority policy [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, requires = "policy")]
    pub priority: Option<i32>,
}

#[derive(Args)]
pub struct LockArgs {
    /// Share the lock with other readers
    #[arg(long)]
    pub read: bool,
    #[command(flatten)]
    pub order: OrderArgs,
    /// Wait as this tenant. Tenants are served round-robin
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Acquire a mutex, as Curator's InterProcessMutex, instead of a read-write lock
    #[arg(long, conflicts_with = "read")]
    pub mutex: bool,
    /// Acquire one of N permits of a semaphore, as Curator's InterProcessSemaphoreV2
    #[arg(long, value_name = "N", conflicts_with_all = ["read", "mutex", "kazoo"])]
    pub permits: Option<NonZeroUsize>,
    /// Share the path with kazoo's locks instead of Curator's
    #[arg(long, conflicts_with = "mutex")]
    pub kazoo: bool,
    #[command(flatten)]
    pub exec: ExecArgs,
}

#[derive(Args)]
pub struct ElectArgs {
    /// The candidate's id [default: the host name and pid]
    #[arg(long)]
    pub id: Option<String>,
    #[command(flatten)]
    pub order: OrderArgs,
    /// Send the command SIGTERM when a candidate waits that the policy prefers
    #[arg(long, requires = "policy")]
    pub preemptible: bool,
    #[command(flatten)]
    pub exec: ExecArgs,
}

#[derive(Args)]
pub struct LocksArgs {
    /// The order of the locks
    #[arg(long, value_enum, default_value = "path")]
    pub sort: LockOrder,
    /// Show only locks that have waiters
    #[arg(long)]
    pub contended: bool,
    /// The root of the subtree to search
    #[arg(value_parser = parse_path, default_value = "/")]
    pub path: ZkPath,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LockOrder {
    /// Alphabetical
    Path,
    /// Most waiters first
    Waiters,
    /// Oldest holder first
    Age,
}

#[derive(Args)]
pub struct QueueArgs {
    /// Print the queue again whenever it changes
    #[arg(short, long)]
    pub watch: bool,
    /// The lock, election or semaphore
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
}

#[derive(Args)]
pub struct TargetArgs {
    /// The lock, election or semaphore
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
    /// One contender's node, as queue shows it [default: all holders]
    pub node: Option<String>,
}

#[derive(Args)]
pub struct BreakArgs {
    /// Skip the confirmation prompt
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Args)]
pub struct CounterArgs {
    /// Add N, which may be negative, exactly once
    #[arg(long, value_name = "N", allow_negative_numbers = true, conflicts_with = "set")]
    pub add: Option<i64>,
    /// Set the value to N
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub set: Option<i64>,
    /// Create a new counter with 32 bits, like Curator's SharedCount, instead of 64
    #[arg(long)]
    pub i32: bool,
    /// How the number is stored; required if the data could be text
    #[arg(long, value_enum, conflicts_with = "i32")]
    pub format: Option<CounterFormat>,
    /// The counter
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CounterFormat {
    /// Four bytes, big-endian, as in Curator's SharedCount
    I32,
    /// Eight bytes, big-endian, as in Curator's DistributedAtomicLong
    I64,
    /// Decimal digits, as in kazoo's Counter
    Text,
}

#[derive(Args)]
pub struct ServicesArgs {
    /// The base path of the service registry
    #[arg(value_parser = parse_path, default_value = "/services")]
    pub base: ZkPath,
    /// List only this service
    pub name: Option<String>,
}

#[derive(Args)]
pub struct GetAclArgs {
    /// Also print the ACLs of all descendants, each after its path
    #[arg(short = 'R', long)]
    pub recursive: bool,
    /// The node
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
}

#[derive(Args)]
pub struct SetAclArgs {
    /// Also set the ACLs of all descendants
    #[arg(short = 'R', long)]
    pub recursive: bool,
    /// Fail unless the node has this ACL version
    #[arg(
        short = 'v',
        long,
        value_name = "VERSION",
        value_parser = clap::value_parser!(i32).range(0..),
        conflicts_with = "recursive"
    )]
    pub if_version: Option<i32>,
    /// The node, with no trailing slash: an empty variable after one would name its parent
    pub path: ZkPath,
    /// Entries of scheme:id:permissions, separated by commas, as in world:anyone:r,auth::cdrwa
    pub acl: String,
}

#[derive(Args)]
pub struct ImportArgs {
    /// Import the file's root node at PATH, instead of at its own path
    #[arg(long, value_parser = parse_path, value_name = "PATH")]
    pub to: Option<ZkPath>,
    /// Validate the import, list the changes, and write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Replace the data and ACLs of nodes that exist and differ
    #[arg(long, conflicts_with = "skip_existing")]
    pub overwrite: bool,
    /// Leave existing nodes unchanged
    #[arg(long)]
    pub skip_existing: bool,
    /// Ignore the file's ACLs: new nodes get the default
    #[arg(long)]
    pub no_acl: bool,
    /// Do not continue the file's sequence numbers: each parent starts at its child count
    #[arg(long)]
    pub no_sequences: bool,
    /// The file, or - for standard input
    pub file: OsString,
}

#[derive(Args)]
pub struct LsArgs {
    /// List the paths of the node and everything below it
    #[arg(short = 'R', long)]
    pub recursive: bool,
    /// Watch for changes: print + for each existing or created node, and - for each deleted node
    #[arg(short, long)]
    pub watch: bool,
    /// The node
    #[arg(value_parser = parse_path, default_value = "/")]
    pub path: ZkPath,
}

#[derive(Args)]
pub struct GetArgs {
    /// Watch for changes, and print a newline after each value
    #[arg(short, long)]
    pub watch: bool,
    /// The node
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
}

#[derive(Args)]
pub struct CreateArgs {
    /// Create an ephemeral node, and run until interrupted
    #[arg(short, long)]
    pub ephemeral: bool,
    /// Append a sequence number to its name
    #[arg(short, long)]
    pub sequential: bool,
    /// Create missing parents
    #[arg(short, long)]
    pub parents: bool,
    /// The node
    pub path: String,
    /// Its data, or - for standard input [default: empty]
    #[arg(allow_negative_numbers = true)]
    pub data: Option<OsString>,
}

#[derive(Args)]
pub struct SetArgs {
    /// Fail unless the node has this data version
    #[arg(short = 'v', long, value_name = "VERSION", value_parser = clap::value_parser!(i32).range(0..))]
    pub if_version: Option<i32>,
    /// The node
    #[arg(value_parser = parse_path)]
    pub path: ZkPath,
    /// Its data, or - for standard input
    #[arg(allow_negative_numbers = true)]
    pub data: OsString,
}

#[derive(Args)]
pub struct DeleteArgs {
    /// Fail unless the node has this data version
    #[arg(short = 'v', long, value_name = "VERSION", value_parser = clap::value_parser!(i32).range(0..))]
    pub if_version: Option<i32>,
    /// The node, with no trailing slash: an empty variable after one would name its parent
    pub path: ZkPath,
}

#[derive(Args)]
pub struct DeleteAllArgs {
    /// Allow /, which empties the namespace or the whole server
    #[arg(long)]
    pub allow_root: bool,
    /// The node, with no trailing slash: an empty variable after one would name its parent
    pub path: ZkPath,
}

#[derive(Args)]
pub struct ServerArgs {
    /// The number of servers
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=9))]
    pub nodes: u8,
    /// The first server's port, with the others after it; 0 picks free ones
    #[arg(long, default_value_t = 2181)]
    pub port: u16,
    /// Serve TLS on those ports, with the key and certificate in this PEM file
    #[arg(long, value_name = "FILE", requires = "trust")]
    pub serve_tls: Option<OsString>,
    /// The trusted certificates, in PEM, for verifying clients
    #[arg(long, value_name = "FILE", requires = "serve_tls")]
    pub trust: Option<OsString>,
}

/// Parses `text` as a path. One trailing slash is allowed, as in a shell.
pub fn parse_path(text: &str) -> Result<ZkPath, InvalidPath> {
    match text.strip_suffix('/') {
        Some(stripped) if !stripped.is_empty() && !stripped.ends_with('/') => ZkPath::new(stripped),
        _ => ZkPath::new(text),
    }
}

/// Parses `text` as a duration. A number without a unit is in seconds, as for `flock` and `timeout`.
fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.ok_or_else(|| "expected a duration such as 500ms, 10s or 2m".into())
}
