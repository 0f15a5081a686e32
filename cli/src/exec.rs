//! `lock` and `elect`: running a command while holding a guard.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::{self, BoxFuture};
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};
use zk_recipes::{Error, Fairness, Framework, Guard, LossCause, ZkPath};

use crate::args::{ElectArgs, ExecArgs, LockArgs, OrderArgs};
use crate::child::Child;
use crate::connection::Connection;
use crate::contenders::read_contenders;
use crate::exit;
use crate::output::{escape_line, print_diagnostic};
use crate::signals::{Signals, ignore_sigtstp};

/// A shorter wait is not reported.
const WAIT_REPORT_DELAY: Duration = Duration::from_millis(300);
/// Limits an attempt with `--timeout 0`, in case the connection is lost during it.
const TRY_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// After this timeout, the guard is released by the end of the session.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run_with_lock(connection: &mut Connection, args: LockArgs) -> Result<ExitCode> {
    let LockArgs { read, order, tenant, mutex, permits, kazoo, exec } = args;
    let priority = get_priority(&order)?;
    let zk = connection.open_with_unlimited_retries().await?;
    let mut rw_lock = zk.rw_lock(&exec.path, order.policy)?.with_priority(priority);
    let mut exclusive_lock = zk.mutex(&exec.path)?.with_policy(order.policy).with_priority(priority);
    let semaphore = zk.semaphore(&exec.path, permits.map_or(1, NonZeroUsize::get))?;
    let mut semaphore = semaphore.with_policy(order.policy).with_priority(priority);
    if kazoo {
        rw_lock = rw_lock.with_kazoo_names();
    }
    if let Some(tenant) = &tenant {
        rw_lock = rw_lock.with_tenant(tenant);
        exclusive_lock = exclusive_lock.with_tenant(tenant);
        semaphore = semaphore.with_tenant(tenant);
    }
    let acquire_timeout = exec.timeout.unwrap_or(Duration::MAX);
    let acquire = async {
        let guard = if permits.is_some() {
            semaphore.acquire_timeout(acquire_timeout).await?
        } else if mutex {
            exclusive_lock.lock_timeout(acquire_timeout).await?
        } else if read {
            rw_lock.read_timeout(acquire_timeout).await?
        } else {
            rw_lock.write_timeout(acquire_timeout).await?
        };
        Ok(Acquired { guard, preempted: future::pending().boxed() })
    };
    run_with_guard(&zk, acquire, &exec).await
}

pub async fn run_as_leader(connection: &mut Connection, args: ElectArgs) -> Result<ExitCode> {
    let ElectArgs { id, order, preemptible, exec } = args;
    let priority = get_priority(&order)?;
    check_policy_uses_priority(order.policy, "--preemptible", preemptible)?;
    let zk = connection.open_with_unlimited_retries().await?;
    let election = zk.election(&exec.path)?.with_policy(order.policy).with_priority(priority);
    let id = id.unwrap_or_else(zk_recipes::host_and_pid);
    let acquire_timeout = exec.timeout.unwrap_or(Duration::MAX);
    let campaign = async {
        let leadership = election.campaign_timeout(id, acquire_timeout).await?;
        let preempted = if preemptible { leadership.outranked().boxed() } else { future::pending().boxed() };
        Ok(Acquired { guard: leadership.into(), preempted })
    };
    run_with_guard(&zk, campaign, &exec).await
}

fn get_priority(order: &OrderArgs) -> Result<i32> {
    check_policy_uses_priority(order.policy, "--priority", order.priority.is_some())?;
    Ok(order.priority.unwrap_or(0))
}

/// Fails if `flag` is set, and `policy` would ignore it.
fn check_policy_uses_priority(policy: Fairness, flag: &str, is_set: bool) -> Result<()> {
    let uses_priority = matches!(policy, Fairness::PriorityFirst | Fairness::PriorityWithAging(_));
    ensure!(
        uses_priority || !is_set,
        "--policy {policy} ignores {flag}; use priority-first or priority-with-aging:TICKETS"
    );
    Ok(())
}

struct Acquired {
    guard: Guard,
    /// Resolves when the command should stop in favor of a preferred candidate.
    preempted: BoxFuture<'static, ()>,
}

async fn run_with_guard(
    zk: &Framework,
    acquire: impl Future<Output = Result<Acquired, Error>>,
    args: &ExecArgs,
) -> Result<ExitCode> {
    let mut signals = Signals::install_handlers()?;
    ignore_sigtstp()?;
    let outer_timeout = if args.timeout == Some(Duration::ZERO) { TRY_ACQUIRE_TIMEOUT } else { Duration::MAX };
    let Acquired { guard, preempted } = tokio::select! {
        result = timeout(outer_timeout, acquire) => result.unwrap_or(Err(Error::Timeout { path: args.path.clone() }))?,
        signal = signals.recv() => return Ok(exit::from_signal(signal as i32)),
        never = report_holders(zk, &args.path) => match never {},
    };

    let create_loss_error = |cause: Option<LossCause>| {
        let cause = cause.unwrap_or(LossCause::NodeDeleted);
        anyhow::Error::msg(cause).context(Error::Lost { path: args.path.clone() })
    };
    let mut child = Child::spawn(&args.command, guard.token())?;
    let mut revoked = Box::pin(guard.revoked().fuse());
    let mut preempted = preempted.fuse();
    let status = loop {
        tokio::select! {
            biased;
            () = guard.lost() => {
                // The lease expires 1/25 of the session timeout before the server can grant the lock to a successor.
                child.terminate(zk.session_timeout() / 30).await;
                return Err(create_loss_error(guard.loss()));
            }
            status = child.wait() => break status.context("cannot wait for the command")?,
            signal = signals.recv() => child.send_signal(signal),
            () = &mut revoked, if args.revocable => if guard.loss().is_none() {
                print_diagnostic(format_args!("received a revocation request for {}", args.path));
                child.send_signal(Signal::SIGTERM);
            },
            () = &mut preempted => if guard.loss().is_none() {
                print_diagnostic(format_args!("a preferred candidate waits for {}", args.path));
                child.send_signal(Signal::SIGTERM);
            },
        }
    };
    let loss_cause = guard.loss();
    if let Ok(Err(Error::Lost { .. })) = timeout(RELEASE_TIMEOUT, guard.release()).await {
        return Err(create_loss_error(loss_cause));
    }
    Ok(match status.signal() {
        Some(signal_number) => exit::from_signal(signal_number),
        None => ExitCode::from(status.code().unwrap_or(1) as u8),
    })
}

/// Prints the holders of `path` after `WAIT_REPORT_DELAY`, if standard error is a terminal. Never completes.
async fn report_holders(zk: &Framework, path: &ZkPath) -> Infallible {
    if io::stderr().is_terminal() {
        sleep(WAIT_REPORT_DELAY).await;
        let contenders = read_contenders(zk, path).await.unwrap_or_default();
        let holders = contenders.iter().filter(|contender| contender.participant.holds);
        let hosts: Vec<_> = holders.map(|holder| escape_line(&holder.participant.data)).collect();
        match &hosts[..] {
            [] => print_diagnostic(format_args!("waiting for {path}")),
            [host] => print_diagnostic(format_args!("waiting for {path}, held by {host}")),
            [host, others @ ..] => {
                print_diagnostic(format_args!("waiting for {path}, held by {host} and {} more", others.len()))
            }
        }
    }
    future::pending().await
}
