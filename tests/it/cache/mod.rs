//! Node caches, tree caches and watches.

mod combinators;
mod composition;
mod faults;
#[cfg(feature = "json")]
mod layers;
mod multi_node;
pub mod node_cache;
mod persistent_watch;
mod sync;
mod tree_cache;
mod tree_options;
