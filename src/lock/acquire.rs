//! `LockQueue`: enqueues a contender and waits for its claim.

use std::pin::pin;
use std::sync::{Arc, LazyLock};

use tracing::{Instrument, Span};
use zk_recipes_engine::{AcquireOptions, Layout, QueueConfig, validate_policy_name};
use zk_recipes_policies::{FairnessPolicy, Mode, StrictFifo};

use super::claim::Claim;
use super::failures::convert_failure;
use super::registry::CallerRegistry;
use super::slow_acquire::SLOW_ACQUIRE_THRESHOLD;
use super::tenant::acquire_as_tenant;
use crate::client::request_size;
use crate::error::{Error, Result};
use crate::lock::GuardState;
use crate::session::{ResolvedPath, SessionName};
use crate::telemetry;
use crate::time::{Instant, with_timeout};

/// The bytes reserved in a request for a contender's name and the adjacent fields.
const NAME_RESERVED_BYTES: usize = 256;

static HOST_AND_PID: LazyLock<Arc<[u8]>> = LazyLock::new(|| host_and_pid().into_bytes().into());

/// Returns `<host> pid <number>` for this process. It is the default holder data, and a suitable election id.
pub fn host_and_pid() -> String {
    format!("{} pid {}", gethostname::gethostname().display(), std::process::id())
}

/// The recipe that a queue belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recipe {
    Mutex,
    RwLock,
    Election,
    Semaphore,
    Shard,
}

#[derive(Clone)]
pub(crate) struct LockQueue {
    pub lock_path: Arc<ResolvedPath>,
    pub data: Arc<[u8]>,
    pub priority: i32,
    pub tenant: Option<Arc<str>>,
    pub recipe: Recipe,
    /// True for a [`Gate`](super::gate::Gate), which users wait for but never hold.
    pub is_gate: bool,
    pub(super) registry: Arc<CallerRegistry>,
    pub config: QueueConfig,
}

impl LockQueue {
    /// Creates a queue with the policy `StrictFifo`.
    pub(super) fn new(registry: &Arc<CallerRegistry>, lock_path: ResolvedPath, recipe: Recipe, layout: Layout) -> Self {
        Self {
            config: limit_request_size(QueueConfig::new(layout, Arc::new(StrictFifo)), &lock_path),
            lock_path: Arc::new(lock_path),
            data: HOST_AND_PID.clone(),
            priority: 0,
            tenant: None,
            recipe,
            is_gate: false,
            registry: registry.clone(),
        }
    }

    pub fn set_policy(&mut self, policy: Arc<dyn FairnessPolicy>) {
        self.config = limit_request_size(QueueConfig::new(self.config.layout, policy), &self.lock_path);
    }

    /// Fails if the policy's name cannot be part of a node name.
    pub fn validate_policy_name(&self) -> Result<()> {
        validate_policy_name(self.config.policy_name()).map_err(Error::invalid)
    }

    /// Returns a queue at `lock_path` with the settings of this one.
    pub(super) fn with_lock_path(&self, lock_path: ResolvedPath) -> Self {
        let config = limit_request_size(self.config.clone(), &lock_path);
        Self { lock_path: Arc::new(lock_path), config, ..self.clone() }
    }

    /// Returns a read-write queue at `gate_path` with the policy, priority and data of this one.
    pub(super) fn create_gate_queue(&self, gate_path: ResolvedPath) -> Self {
        let mut queue = Self { tenant: None, is_gate: true, ..self.with_lock_path(gate_path) };
        queue.config.layout = Layout::ReadWrite;
        queue
    }

    pub(super) async fn acquire_claim(&self, mode: Mode) -> Result<Claim> {
        let is_lost = |claim: &Claim| claim.state() == GuardState::Lost;
        acquire_as_tenant(self, mode, || self.acquire_claim_directly(mode, None), is_lost).await
    }

    /// Acquires a claim without passing the tenant's gate. With `resumed`, releases that claim and queues with its
    /// ticket.
    pub(super) async fn acquire_claim_directly(&self, mode: Mode, resumed: Option<&Claim>) -> Result<Claim> {
        let resumes = resumed.map(|claim| claim.entry.shared_state.caller);
        self.enqueue(AcquireOptions { resumes, ..self.build_options(mode) }).await
    }

    pub(super) async fn try_acquire_claim(&self, mode: Mode) -> Result<Option<Claim>> {
        match self.enqueue(AcquireOptions { waits: false, ..self.build_options(mode) }).await {
            Err(Error::Timeout { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Enqueues a contender in the transaction that deletes the node of `old`. Returns `None` if that transaction fails
    /// or the new node is deleted.
    pub(super) async fn replace_claim(&self, old: &Claim) -> Result<Option<Claim>> {
        old.entry.shared_state.state.lock().begin_replacement();
        let replaces = Some(old.get_node_path().absolute.as_str().into());
        match self.enqueue(AcquireOptions { replaces, ..self.build_options(Mode::Write) }).await {
            Ok(claim) => {
                old.entry.notify_replaced(old.grant.node.clone());
                Ok(Some(claim))
            }
            Err(Error::Lost { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn build_options(&self, mode: Mode) -> AcquireOptions {
        AcquireOptions {
            mode,
            priority: self.priority,
            resumes: None,
            data: self.data.clone(),
            waits: true,
            replaces: None,
        }
    }

    /// Calls `wait_for_grant` in a `lock_wait` span, and logs the holder if the wait exceeds `SLOW_ACQUIRE_THRESHOLD`.
    ///
    /// Fails with `Timeout` only if `options.waits` is false and the lock is unavailable.
    async fn enqueue(&self, options: AcquireOptions) -> Result<Claim> {
        let path = &self.lock_path.path;
        let mode = options.mode;
        let start_time = Instant::now();
        let _stopwatch = telemetry::WAITS.stopwatch(telemetry::WAITING, &self.get_metric_labels(mode));
        let waiting = self.wait_for_grant(options, Span::current());
        let mut waiting = pin!(waiting.instrument(tracing::info_span!("lock_wait", %path, %mode)));
        if !tracing::enabled!(tracing::Level::INFO) {
            return waiting.await;
        }
        if let Some(outcome) = with_timeout(SLOW_ACQUIRE_THRESHOLD, &mut waiting).await {
            return outcome;
        }
        let Some(logger) = self.registry.slow_acquires.try_register(&self.lock_path) else { return waiting.await };
        let outcome = tokio::select! {
            biased;
            outcome = &mut waiting => outcome,
            () = Box::pin(logger.log_holder(mode)) => waiting.await,
        };
        let session = SessionName(self.lock_path.session().session_id());
        let is_granted = outcome.is_ok();
        let waited = start_time.elapsed();
        tracing::info!(%session, %path, %mode, ?waited, is_granted, "slow lock acquire finished");
        outcome
    }

    async fn wait_for_grant(&self, options: AcquireOptions, caller_span: Span) -> Result<Claim> {
        let path = &self.lock_path.path;
        let mode = options.mode;
        self.validate_policy_name()?;
        // The largest required request has three operations, and contains the data or the ACL twice.
        let fixed_size = 3 * get_operation_size(&self.lock_path)
            + 2 * request_size::get_acl_size(&self.lock_path.get_contender_acl());
        self.lock_path.check_size(fixed_size + 2 * self.data.len())?;
        loop {
            let entry = self.registry.register_caller(&self.lock_path, &self.config, options.clone());
            let acquire_outcome = entry.shared_state.wait_until(|state| state.get_acquire_outcome());
            let acquire_outcome = self.lock_path.run_unless_unreachable(acquire_outcome).await?;
            let grant = acquire_outcome.map_err(|failure| convert_failure(path, failure))?;
            let span = tracing::info_span!(parent: &caller_span, "lock_hold", %path, %mode, token = grant.token);
            let _stopwatch =
                (!self.is_gate).then(|| telemetry::HOLDS.stopwatch(telemetry::HELD, &self.get_metric_labels(mode)));
            let claim = Claim { lock_path: self.lock_path.clone(), entry, grant, span, _stopwatch };
            // The claim may have been lost before this task was scheduled.
            if claim.state() != GuardState::Lost {
                return Ok(claim);
            }
        }
    }

    fn get_metric_labels(&self, mode: Mode) -> [(&'static str, &'static str); 2] {
        let recipe = match self.recipe {
            Recipe::Mutex => "mutex",
            Recipe::RwLock => "rw_lock",
            Recipe::Election => "election",
            Recipe::Semaphore => "semaphore",
            Recipe::Shard => "shard",
        };
        [("recipe", recipe), ("mode", if mode == Mode::Read { "read" } else { "write" })]
    }
}

/// Limits the deletes in one request, so that it fits the packet limit.
fn limit_request_size(mut config: QueueConfig, lock_path: &ResolvedPath) -> QueueConfig {
    let packet_limit = lock_path.session().config.packet_limit;
    let acl_size = request_size::get_acl_size(&lock_path.get_contender_acl());
    let max_deletes = packet_limit.saturating_sub(acl_size) / get_operation_size(lock_path);
    config.deletes_per_request = config.deletes_per_request.min(max_deletes);
    config
}

fn get_operation_size(lock_path: &ResolvedPath) -> usize {
    request_size::get_path_and_version_size(&lock_path.absolute) + NAME_RESERVED_BYTES
}
