//! Real Curator and kazoo programs, controlled through a line protocol on stdin and stdout.
//! Shared by the tests and the benchmark.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::ChildStdout;
use zk_recipes_testkit::{Tethered, class_path, java};

const DEBIAN_CURATOR: &str = "/usr/share/java/curator-recipes.jar:/usr/share/java/curator-x-discovery.jar";

pub struct Peer {
    pub process: Tethered,
    responses: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// Compiles and spawns the single-file Java program at `source`, a path relative to the repository root.
    pub fn java(source: &str, jvm_options: &[&str], arguments: &[&str]) -> Self {
        let source = resolve_repository_path(source);
        let mut command = Command::new(java());
        command.args(jvm_options).args(["-XX:-UsePerfData", "-Dorg.slf4j.simpleLogger.defaultLogLevel=off", "-cp"]);
        command.arg(format!("{}:{}", compile_java(&source).display(), build_class_path()));
        Self::spawn(command.arg(source.file_stem().unwrap()).args(arguments))
    }

    pub fn python(source: &str, arguments: &[&str]) -> Self {
        let local_python = resolve_repository_path("target/peers/venv/bin/python");
        let python = env::var_os("KAZOO_PYTHON").map(PathBuf::from).or(local_python.exists().then_some(local_python));
        let mut command = Command::new(python.unwrap_or("/usr/bin/python3".into()));
        Self::spawn(command.arg("-u").arg(resolve_repository_path(source)).args(arguments))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Tethered::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();
        let output = ChildStdout::from_std(process.child().stdout.take().unwrap()).unwrap();
        Self { process, responses: BufReader::new(output).lines() }
    }

    /// Sends `command` without waiting for a response.
    pub fn send_command(&mut self, command: &str) {
        writeln!(self.process.child().stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    /// Reads the next response line.
    pub async fn read_response(&mut self) -> String {
        let line = self.responses.next_line().await.unwrap();
        line.expect("the peer exited; `scripts/setup test` installs its dependencies")
    }

    /// Sends `command` and returns its response.
    pub async fn run_command(&mut self, command: &str) -> String {
        self.send_command(command);
        self.read_response().await
    }
}

/// Resolves `path` against the repository root, which is a parent of the benchmark's manifest directory.
fn resolve_repository_path(path: &str) -> PathBuf {
    let mut directories = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let root = directories.find(|directory| directory.join("tests/peers").is_dir());
    root.expect("no ancestor of CARGO_MANIFEST_DIR contains tests/peers").join(path)
}

fn build_class_path() -> String {
    let local_jars = resolve_repository_path("target/peers/curator");
    let directory = env::var_os("CURATOR_HOME").map(PathBuf::from).or(local_jars.exists().then_some(local_jars));
    let curator = directory.map_or(DEBIAN_CURATOR.to_owned(), |directory| format!("{}/*", directory.display()));
    format!("{}:{curator}", class_path().unwrap().display())
}

/// Returns the class directory. `javac` runs as a separate process, so that the peer's memory usage excludes it.
fn compile_java(source: &Path) -> PathBuf {
    let mut hash = DefaultHasher::new();
    (fs::read(source).unwrap(), build_class_path()).hash(&mut hash);
    let class_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("classes-{:x}", hash.finish()));
    if !class_directory.exists() {
        let temporary_directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut javac = Command::new(java().with_file_name("javac"));
        let status = javac
            .args(["-nowarn", "-cp", &build_class_path(), "-d"])
            .arg(temporary_directory.path())
            .arg(source)
            .status();
        assert!(status.is_ok_and(|status| status.success()), "cannot compile {source:?}; run `scripts/setup test`");
        // Fails only if another test has already created the directory.
        let _ = fs::rename(temporary_directory.path(), &class_directory);
    }
    class_directory
}
