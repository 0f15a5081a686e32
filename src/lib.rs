//! ZooKeeper recipes for async Rust: fair locks, elections and caches that interoperate with Apache Curator.
//!
//! Everything starts from a [`Framework`]:
//!
//! | To | Use |
//! |---|---|
//! | access nodes | [`Framework::create`], [`get`](Framework::get), [`transaction`](Framework::transaction), etc. |
//! | lock a resource | [`RwLock`] with a [`FairnessPolicy`], [`Mutex`], [`Semaphore`], [`MultiLock`]; see [`Guard`] |
//! | elect a leader | [`Election`] |
//! | cache and watch data | [`NodeCache`], [`MultiNodeCache`], [`TreeCache`], composed as a [`Watch`] |
//! | receive every change | [`PersistentWatch`] |
//! | discover live peers | [`Group`], [`PersistentNode`], `Discovery` |
//! | change data exactly once | [`Framework::update`], [`Counter`], [`Transaction::exactly_once`] |
//! | distribute work | [`WorkQueue`], [`Shards`] |
//! | synchronize processes | [`Barrier`], [`DoubleBarrier`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `backoff` (default) | `ExponentialBackoffRetry` and `BackoffRetry` |
//! | `gzip` | `compressed` and `decompressed` on builders and watches, in Curator's format |
//! | `json` | `Watch::json`, `Watch::merge_json`, `Framework::update_json`, `Discovery` |
//! | `metrics` | reports to the recorder of the `metrics` crate |
//! | `proptest` | `check`: property tests of a fairness policy and of ordering invariants |
//! | `serde` | `Serialize` and `Deserialize` for [`Fairness`], [`ZkPath`] and [`FencingToken`] |
//! | `tls` | `FrameworkBuilder::tls` |
//! | `tower` | `Service::discover`, for the balancers of tower and tonic; implies `json` |
//! | `sasl-digest-md5`, `sasl-gssapi` | `FrameworkBuilder::sasl` |

#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[cfg(feature = "backoff")]
mod backoff;
pub mod cache;
pub mod client;
mod error;
mod framework;
#[cfg(feature = "gzip")]
pub mod gzip;
#[cfg(feature = "json")]
mod json;
pub mod lock;
pub mod ops;
mod path;
pub mod policies;
pub mod recipes;
pub mod session;
mod task;
mod telemetry;
mod time;

pub use async_trait::async_trait;
pub use tokio_util::sync::CancellationToken;
#[cfg(feature = "proptest")]
pub use zk_recipes_engine::check;

pub use self::cache::{
    DecodeError, Decoded, InvalidData, InvalidValue, Listener, MultiNodeCache, NodeCache, NodeState, PersistentWatch,
    PersistentWatchBuilder, Snapshot, Subscription, Tree, TreeCache, TreeCacheBuilder, TreeEvent, Watch, WatchEvent,
    WatchSender,
};
pub use self::client::{Acl, AuthId, Permission, Stat};
pub use self::error::{BoxError, Error, Result};
pub use self::framework::{Framework, FrameworkBuilder};
pub use self::lock::{FencingToken, Guard, GuardState, Participant, host_and_pid};
pub use self::ops::{
    Children, Create, Created, Delete, EventKind, Exists, Get, GetAcl, NewNode, NodeData, NodeEvent, RECEIPT_CONTAINER,
    Set, SetAcl, StepResult, Transaction, Watcher, next_sequence_number,
};
pub use self::path::{InvalidPath, ZkPath, escape_key, unescape_key};
pub use self::policies::*;
pub use self::recipes::*;
pub use self::session::{ConnectionState, LossCause, ServerProvider};

/// Compiles and runs the manual's samples.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($(#[$condition:meta])? $name:ident: $file:literal,)*) => {$(
            $(#[$condition])?
            #[doc = include_str!($file)]
            mod $name {}
        )*};
    }

    pages! {
        #[cfg(all(feature = "json", feature = "proptest"))]
        readme: "../README.md",
        cached_locks: "../docs/cached-locks.md",
        #[cfg(feature = "json")]
        caches: "../docs/caches.md",
        curator: "../docs/curator.md",
        #[cfg(feature = "proptest")]
        custom_policies: "../docs/custom-policies.md",
        guarantees: "../docs/guarantees.md",
        policies: "../docs/policies.md",
        #[cfg(feature = "tls")]
        production: "../docs/production.md",
        #[cfg(feature = "tower")]
        recipes: "../docs/recipes.md",
        testkit: "../docs/testkit.md",
        #[cfg(feature = "json")]
        tutorial: "../docs/tutorial.md",
        work_queue: "../docs/work-queue.md",
        leaders_and_shards: "../docs/leaders-and-shards.md",
    }
}
