//! Shared test helpers.

use std::process::{Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use zk_recipes::Framework;
pub use zk_recipes_testkit::{Cluster, eventually, soon};

/// A single-server cluster, and a client that is connected to it.
pub struct TestContext {
    pub cluster: Cluster,
    pub zk: Framework,
}

pub fn build_command(connect_string: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zkr"));
    command.args(arguments).env("ZKR_CONNECT", connect_string).kill_on_drop(true);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("ZKR_") && name != "ZKR_CONNECT") {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

impl TestContext {
    pub async fn new() -> Self {
        let cluster = Cluster::single().await.unwrap();
        let zk = Framework::builder(cluster.connect_string()).connect().await.unwrap();
        Self { cluster, zk }
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        build_command(&self.cluster.connect_string(), arguments)
    }

    /// Runs `zkr` with `arguments`, asserts that it succeeds, and returns its standard output.
    pub async fn run_ok(&self, arguments: &[&str]) -> String {
        let output = soon(self.build_command(arguments).output()).await.unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub async fn run_json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run_ok(&[&["--json"], arguments].concat()).await).unwrap()
    }

    pub async fn run_with_stdin(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut child = self.build_command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        // `zkr` may reject the input before it has read all of it.
        let _ = child.stdin.take().unwrap().write_all(input).await;
        soon(child.wait_with_output()).await.unwrap()
    }

    pub fn spawn_zkr(&self, arguments: &[&str]) -> ZkrProcess {
        ZkrProcess::spawn(&mut self.build_command(arguments))
    }

    pub async fn wait_for_queue_length(&self, path: &str, length: usize) {
        eventually(async || self.zk.participants(path).await.unwrap().len() == length).await;
    }
}

/// Asserts that `command` exits with `expected_code`, and prints one escaped line that contains `expected_message`.
pub async fn assert_fails(command: &mut Command, expected_code: i32, expected_message: &str) {
    let output = soon(command.output()).await.unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(expected_code), 1), "{command:?}: {message}");
    assert!(message.contains(expected_message) && !message.contains('\x1b'), "{message}");
}

pub struct ZkrProcess {
    pub child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl ZkrProcess {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn read_line(&mut self) -> String {
        soon(self.lines.next_line()).await.unwrap().expect("the output has ended")
    }

    /// Waits until `zkr`, and every process that inherited its output, has exited. Returns the exit code.
    pub async fn wait_for_exit(mut self) -> Option<i32> {
        while soon(self.lines.next_line()).await.unwrap().is_some() {}
        soon(self.child.wait()).await.unwrap().code()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().unwrap() as i32), signal).unwrap();
    }
}
