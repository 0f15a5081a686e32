//! The signals that stop `zkr`, or that it forwards to a child process.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

const HANDLED_SIGNALS: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

/// Disables Ctrl-Z. A stopped `zkr` would block the queue, or lose its lock while the command keeps running.
pub fn ignore_sigtstp() -> io::Result<()> {
    // The handler stays installed for the lifetime of the process, even after the stream is dropped.
    let _stream = unix::signal(SignalKind::from_raw(Signal::SIGTSTP as i32))?;
    Ok(())
}

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Installs handlers for `HANDLED_SIGNALS`, which replace the default action of terminating the process.
    pub fn install_handlers() -> io::Result<Self> {
        let mut streams = Vec::new();
        for signal in HANDLED_SIGNALS {
            if !is_ignored_sighup(signal) {
                let stream = unix::signal(SignalKind::from_raw(signal as i32))?;
                streams.push((signal, stream));
            }
        }
        Ok(Self(streams))
    }

    pub async fn recv(&mut self) -> Signal {
        poll_fn(|cx| {
            for (signal, stream) in &mut self.0 {
                if stream.poll_recv(cx).is_ready() {
                    return Poll::Ready(*signal);
                }
            }
            Poll::Pending
        })
        .await
    }
}

/// Handling an ignored `SIGHUP` would undo `nohup`, for the child process too.
fn is_ignored_sighup(signal: Signal) -> bool {
    signal == Signal::SIGHUP && read_ignored_signal_mask().is_some_and(|mask| mask >> (signal as u64 - 1) & 1 == 1)
}

/// Only Linux exposes the mask without `unsafe`.
fn read_ignored_signal_mask() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}
