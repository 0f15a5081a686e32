//! Tests against real ZooKeeper servers. Each test starts its own.

#[path = "../peers/mod.rs"]
mod peers;
mod support;

mod auto_traits;
mod cache;
mod client_bugs;
mod interop;
mod lock;
mod ops;
mod public_types;
mod recipes;
mod session;
mod task_panics;
mod testkit;
