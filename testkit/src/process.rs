//! Child processes that cannot outlive this one.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A shell that runs a script when this guard is dropped or this process dies, even by `SIGKILL`: both close its stdin.
#[derive(Debug)]
pub(crate) struct CleanupGuard(Child);

impl CleanupGuard {
    fn new(script: &str, argument: impl AsRef<OsStr>) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read _; {script}"), "sh"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.process_group(0);
        Ok(Self(shell.spawn()?))
    }

    /// Returns a guard that deletes `directory`. It retries once, because an exiting server may still be writing.
    pub fn remove_directory(directory: &Path) -> io::Result<Self> {
        Self::new(r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#, directory)
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        // `wait` closes the shell's stdin first.
        let _ = self.0.wait();
    }
}

/// A child process that is killed when this value is dropped or this process dies.
#[derive(Debug)]
pub struct Tethered {
    child: Child,
    kill_guard: Option<CleanupGuard>,
}

impl Tethered {
    /// Spawns `command`.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", command.get_program().display()))
        })?;
        let mut tethered = Self { child, kill_guard: None };
        tethered.kill_guard = Some(CleanupGuard::new(r#"kill -9 "$1""#, tethered.child.id().to_string())?);
        Ok(tethered)
    }

    /// Returns the child process, for its id, pipes and exit status.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// Sends `SIGSTOP`, to simulate a long GC pause or a suspended machine.
    pub fn freeze(&self) -> io::Result<()> {
        self.send_signal(Signal::SIGSTOP)
    }

    /// Sends `SIGCONT`, to resume the process after [`freeze`](Self::freeze).
    pub fn thaw(&self) -> io::Result<()> {
        self.send_signal(Signal::SIGCONT)
    }

    /// Sends `SIGTERM`.
    pub fn terminate(&self) -> io::Result<()> {
        self.send_signal(Signal::SIGTERM)
    }

    fn send_signal(&self, signal: Signal) -> io::Result<()> {
        Ok(kill(Pid::from_raw(self.child.id().cast_signed()), signal)?)
    }
}

impl Drop for Tethered {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // Runs the script before the child is reaped, while its pid cannot belong to another process.
        self.kill_guard = None;
        let _ = self.child.wait();
    }
}
