//! One server process and its directory.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::install::{class_path, java};
use crate::process::Tethered;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Member {
    pub address: SocketAddr,
    pub directory: PathBuf,
    pub jvm_arguments: Vec<String>,
    pub process: Option<Tethered>,
}

impl Member {
    pub fn spawn(&mut self) -> io::Result<()> {
        self.process = None;
        let log = File::options().create(true).append(true).open(self.directory.join("server.log"))?;
        let mut command = Command::new(java());
        command.current_dir(&self.directory).args(&self.jvm_arguments).arg("-cp").arg(class_path()?);
        command.args(["org.apache.zookeeper.server.quorum.QuorumPeerMain", "./zoo.cfg"]);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.process = Some(Tethered::spawn(&mut command)?);
        Ok(())
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.join("data/version-2")
    }

    pub async fn stop(&mut self) -> io::Result<()> {
        if let Some(mut process) = self.process.take() {
            process.terminate()?;
            while process.child().try_wait()?.is_none() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
        Ok(())
    }

    pub async fn wait_until_serving(&mut self) -> io::Result<()> {
        let started = Instant::now();
        while self.query_mode().await.is_none() {
            let Some(process) = &mut self.process else { break };
            if let Some(status) = process.child().try_wait()? {
                return Err(self.build_start_error(&format!("exited with {status}")));
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(self.build_start_error(&format!("is not serving after {START_TIMEOUT:?}")));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Returns `standalone`, `leader` or `follower`, or `None` if the server is not serving clients.
    pub async fn query_mode(&self) -> Option<String> {
        let response = self.send_command("srvr").await.ok()?;
        response.lines().find_map(|line| line.strip_prefix("Mode: ")).map(String::from)
    }

    /// Sends the four-letter word `command`, and returns the response.
    pub async fn send_command(&self, command: &str) -> io::Result<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address).await?;
            stream.write_all(command.as_bytes()).await?;
            let mut response = String::new();
            stream.read_to_string(&mut response).await?;
            Ok(response)
        };
        tokio::time::timeout(COMMAND_TIMEOUT, exchange).await?
    }

    fn build_start_error(&self, reason: &str) -> io::Error {
        let log = fs::read_to_string(self.directory.join("server.log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(20)..].join("\n");
        io::Error::other(format!("ZooKeeper on {} {reason}. End of server.log:\n{tail}", self.address))
    }
}
