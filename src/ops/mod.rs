//! One builder per operation. Each does nothing until it is awaited.

mod acl;
mod create;
mod delete;
mod delete_tree;
mod encoding;
mod new_node;
mod parents;
mod protected;
mod read;
mod read_many;
mod recovery;
mod sequence;
mod set;
mod size;
mod transaction;
mod watcher;

pub use acl::{GetAcl, SetAcl};
pub use create::{Create, Created};
pub use delete::Delete;
pub use new_node::NewNode;
pub use read::{Children, Exists, Get, NodeData};
pub(crate) use read_many::{get_many, list_many};
pub use sequence::next_sequence_number;
pub(crate) use sequence::{recreate_node, reset_sequence};
pub use set::Set;
pub(crate) use size::count_auth_entries;
pub(crate) use transaction::Fence;
pub use transaction::{RECEIPT_CONTAINER, StepResult, Transaction};
pub use watcher::{EventKind, NodeEvent, Watcher};

/// Implements `IntoFuture` for a builder by calling its `run` method.
macro_rules! awaitable {
    ($builder:ty => $output:ty) => {
        impl IntoFuture for $builder {
            type Output = crate::error::Result<$output>;
            type IntoFuture = futures::future::BoxFuture<'static, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                Box::pin(self.run())
            }
        }
    };
}
pub(crate) use awaitable;

/// Implements `Debug` for a builder with only its path, because data and ACLs may be secret.
macro_rules! debug_by_path {
    ($builder:ident, $target:tt) => {
        impl std::fmt::Debug for $builder {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let path = self.$target.as_ref().map(|target| &target.path);
                f.debug_struct(stringify!($builder)).field("path", &path).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_by_path;
