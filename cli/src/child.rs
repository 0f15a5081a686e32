//! A child process in its own process group, which cannot outlive `zkr`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};
use zk_recipes::FencingToken;

use crate::exit::{EXIT_CANNOT_RUN, EXIT_NOT_FOUND, ExitError};

/// Reads a process group id from stdin, and kills that group at EOF, which occurs even if `zkr` gets `SIGKILL`.
const WATCHDOG_SCRIPT: &str = r#"read group && { read _; kill -9 "-$group"; }"#;
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A running command. Dropping it kills the whole process group.
pub struct Child {
    process: tokio::process::Child,
    group: Pid,
    watchdog: std::process::Child,
    /// The terminal, if `zkr` was its foreground process group and has transferred it to the command.
    terminal: Option<File>,
    needs_terminal: bool,
    sigchld: unix::Signal,
}

impl Child {
    pub fn spawn(command: &[OsString], token: FencingToken) -> Result<Self> {
        let (program, arguments) = command.split_first().context("no command given")?;
        let sigchld = unix::signal(SignalKind::child())?;
        let mut watchdog = std::process::Command::new("/bin/sh");
        watchdog.args(["-c", WATCHDOG_SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let watchdog = watchdog.process_group(0).spawn().context("cannot start /bin/sh as the command's watchdog")?;

        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env("ZKR_FENCING_TOKEN", token.to_string()).process_group(0);
        send_id_before_exec(&mut command, watchdog.stdin.as_ref().context("the watchdog has no stdin")?)?;
        let process = command.spawn().map_err(|error| {
            let exit_code = if error.kind() == io::ErrorKind::NotFound { EXIT_NOT_FOUND } else { EXIT_CANNOT_RUN };
            ExitError { exit_code, message: format!("cannot run {}: {error}", program.display()) }
        })?;
        let group = Pid::from_raw(process.id().context("the command has no process id")? as i32);
        Ok(Self { process, group, watchdog, terminal: None, needs_terminal: false, sigchld })
    }

    /// Sends `signal` to the process group, followed by `SIGCONT`, because a stopped process would not handle it.
    pub fn send_signal(&self, signal: Signal) {
        if killpg(self.group, signal).is_ok() {
            let _ = killpg(self.group, Signal::SIGCONT);
        }
    }

    /// Waits for the command to exit. Cancel safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            tokio::select! {
                status = self.process.wait() => return status,
                _ = self.sigchld.recv() => if let Some(status) = self.handle_sigchld()? {
                    return Ok(status);
                },
                // Poll, because a running job is not notified when the shell moves it to the foreground.
                () = sleep(FOREGROUND_POLL_INTERVAL), if self.needs_terminal => self.transfer_terminal(),
            }
        }
    }

    /// Sends `SIGTERM`, and then `SIGKILL` if the command has not exited within `grace_period`.
    pub async fn terminate(mut self, grace_period: Duration) {
        self.send_signal(Signal::SIGTERM);
        if timeout(grace_period, self.wait()).await.is_err() {
            self.send_signal(Signal::SIGKILL);
            let _ = self.wait().await;
        }
    }

    /// Handles `SIGCHLD`. Returns the exit status if the command has exited.
    ///
    /// A new process group starts in the background, and is stopped when it first accesses the terminal. The terminal
    /// is transferred only then, so that a pager in the same pipeline keeps it for as long as possible.
    fn handle_sigchld(&mut self) -> io::Result<Option<ExitStatus>> {
        if let Some(status) = self.process.try_wait()? {
            return Ok(Some(status));
        }
        match waitpid(self.group, Some(WaitPidFlag::WUNTRACED | WaitPidFlag::WNOHANG))? {
            WaitStatus::Stopped(_, Signal::SIGTTIN | Signal::SIGTTOU) => self.transfer_terminal(),
            // Ctrl-Z. The shell would not notice, and the stopped command would keep the terminal.
            WaitStatus::Stopped(_, Signal::SIGTSTP) if self.terminal.is_some() => self.send_signal(Signal::SIGCONT),
            // The process exited after `try_wait`, and `waitpid` has reaped it.
            WaitStatus::Exited(_, code) => return Ok(Some(ExitStatus::from_raw(code << 8))),
            WaitStatus::Signaled(_, signal, _) => return Ok(Some(ExitStatus::from_raw(signal as i32))),
            _ => {}
        }
        Ok(None)
    }

    fn transfer_terminal(&mut self) {
        let terminal = File::open("/dev/tty").ok().filter(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()));
        self.needs_terminal = terminal.is_none();
        if let Some(terminal) = terminal {
            // Otherwise `SIGTTOU` would stop `zkr` when it reclaims the terminal.
            if SigSet::from(Signal::SIGTTOU).thread_block().is_ok() {
                let _ = tcsetpgrp(&terminal, self.group);
            }
            self.terminal = Some(terminal);
            self.send_signal(Signal::SIGCONT);
        }
    }
}

/// Makes the new process write its id to `pipe` before it runs `command`. If `zkr` wrote the id after the start,
/// `SIGKILL` could end `zkr` in between and leave the command running.
#[expect(unsafe_code, reason = "the standard library has no safe hook between fork and exec")]
fn send_id_before_exec(command: &mut tokio::process::Command, pipe: impl AsFd) -> io::Result<()> {
    let mut pipe = File::from(pipe.as_fd().try_clone_to_owned()?);
    // SAFETY: The closure calls only `getpid` and `write`, which are async-signal-safe, and does not allocate.
    unsafe { command.pre_exec(move || writeln!(pipe, "{}", std::process::id())) };
    Ok(())
}

impl Drop for Child {
    fn drop(&mut self) {
        self.send_signal(Signal::SIGKILL);
        if self.watchdog.kill().is_ok() {
            let _ = self.watchdog.wait();
        }
        if let Some(terminal) = &self.terminal {
            let _ = tcsetpgrp(terminal, getpgrp());
        }
    }
}
