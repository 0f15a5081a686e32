//! Finds Java and ZooKeeper on this machine.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The manifest of the first jar lists most of its dependencies, but no logger, and not all that TLS requires.
const DEBIAN_JARS: [&str; 3] =
    ["/usr/share/java/zookeeper.jar", "/usr/share/java/slf4j-simple.jar", "/usr/share/java/netty-codec.jar"];
const HOMEBREW_PREFIXES: [&str; 2] = ["/opt/homebrew/opt", "/usr/local/opt"];

/// Returns the `java` executable: the one under `JAVA_HOME`, else Homebrew's, else the one on the `PATH`.
pub fn java() -> PathBuf {
    let homebrew = HOMEBREW_PREFIXES.map(|prefix| Path::new(prefix).join("openjdk"));
    let homes = env::var_os("JAVA_HOME").map(PathBuf::from).into_iter().chain(homebrew);
    homes.map(|home| home.join("bin/java")).find(|java| java.exists()).unwrap_or_else(|| "java".into())
}

/// Returns the Java class path of the installed ZooKeeper.
///
/// # Errors
/// If ZooKeeper is not installed. The message says what to install.
pub fn class_path() -> io::Result<OsString> {
    let jars = match env::var_os("ZOOKEEPER_HOME").filter(|home| !home.is_empty()) {
        Some(home) => find_jars(Path::new(&home)).ok_or_else(|| {
            not_found_error(format!(
                "ZOOKEEPER_HOME is {home:?}, but no ZooKeeper jar is there or in its lib directory"
            ))
        })?,
        None if Path::new(DEBIAN_JARS[0]).exists() => DEBIAN_JARS.map(PathBuf::from).to_vec(),
        None => HOMEBREW_PREFIXES
            .iter()
            .find_map(|prefix| find_jars(&Path::new(prefix).join("zookeeper")))
            .ok_or_else(|| {
                not_found_error(
                    "no ZooKeeper found: run `apt-get install default-jre-headless libzookeeper-java` or \
                     `brew install zookeeper`, or set ZOOKEEPER_HOME to an unpacked release"
                        .into(),
                )
            })?,
    };
    env::join_paths(jars).map_err(io::Error::other)
}

fn find_jars(home: &Path) -> Option<Vec<PathBuf>> {
    // Servers run in their own working directories, where a relative path would not resolve.
    let home = std::path::absolute(home).ok()?;
    let directories = ["", "lib", "libexec", "libexec/lib"].map(|directory| home.join(directory));
    let mut jars = Vec::new();
    for directory in directories {
        let Ok(entries) = fs::read_dir(directory) else { continue };
        let paths = entries.flatten().map(|entry| entry.path());
        jars.extend(paths.filter(|path| path.extension() == Some("jar".as_ref())));
    }
    let is_server_jar =
        |jar: &PathBuf| jar.file_name().is_some_and(|name| name.to_string_lossy().starts_with("zookeeper"));
    jars.iter().any(is_server_jar).then_some(jars)
}

fn not_found_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, message)
}
