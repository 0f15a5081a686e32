//! Starts a handle's driver, and registers callers with it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;
use zk_recipes_engine::{AcquireOptions, CallerId, Name, QueueConfig};

use super::acquire_state::{AcquireCommand, AcquireState, Command, SharedAcquireState};
use super::driver::Driver;
use super::eviction::CacheEviction;
use super::slow_acquire::SlowAcquirePaths;
use crate::session::ResolvedPath;

/// The state that all lock objects of a handle share.
#[derive(Default)]
pub(super) struct CallerRegistry {
    /// The first acquire starts the driver.
    commands: OnceLock<mpsc::UnboundedSender<Command>>,
    caller_count: AtomicU64,
    pub eviction: CacheEviction,
    pub slow_acquires: SlowAcquirePaths,
}

/// A caller's registration with the driver. Dropping it leaves the queue.
pub(super) struct CallerHandle {
    pub shared_state: Arc<SharedAcquireState>,
    registry: Arc<CallerRegistry>,
    /// The caller's share of the session's limit of ephemeral nodes.
    node_bytes: usize,
}

impl CallerRegistry {
    pub(super) fn register_caller(
        self: &Arc<Self>,
        lock_path: &Arc<ResolvedPath>,
        config: &QueueConfig,
        options: AcquireOptions,
    ) -> CallerHandle {
        let node_bytes = self.eviction.add_node(lock_path);
        let caller = CallerId(self.caller_count.fetch_add(1, Ordering::Relaxed) + 1);
        let shared_state = Arc::new(SharedAcquireState::new(caller));
        self.commands.get_or_init(|| Driver::spawn(lock_path.session()));
        self.send_command(Command::Acquire(AcquireCommand {
            lock_path: lock_path.clone(),
            config: config.clone(),
            options,
            shared_state: shared_state.clone(),
        }));
        CallerHandle { shared_state, registry: self.clone(), node_bytes }
    }

    /// Sending fails only after the handle is closed or its runtime has shut down, which the caller then detects.
    fn send_command(&self, command: Command) {
        if let Some(commands) = self.commands.get() {
            let _ = commands.send(command);
        }
    }
}

impl CallerHandle {
    pub fn leave(&self) {
        if self.shared_state.update(AcquireState::begin_release) {
            self.registry.send_command(Command::Leave(self.shared_state.clone()));
        }
    }

    pub fn notify_replaced(&self, node: Name) {
        self.registry.send_command(Command::Replaced(self.shared_state.clone(), node));
    }

    pub fn downgrade(&self) {
        self.shared_state.state.lock().begin_downgrade();
        self.registry.send_command(Command::Downgrade(self.shared_state.clone()));
    }
}

impl Drop for CallerHandle {
    fn drop(&mut self) {
        self.leave();
        self.registry.eviction.remove_node(self.node_bytes);
    }
}
