//! This build beside earlier releases, as during a rollout. `make compatibility` builds those and runs the tests.

#[path = "../peers/mod.rs"]
#[expect(dead_code, reason = "shared with the other tests")]
mod peers;
#[expect(dead_code, reason = "it runs as a binary of the release, and must compile against this build too")]
mod released_peer;
#[path = "../it/support.rs"]
#[expect(dead_code, unused_imports, unused_macros, reason = "shared with the other tests")]
mod support;

mod export_files;
mod locks;
mod recipes;

use std::path::Path;
use std::process::Command;

/// The first release of the lock nodes' format `r1`.
const LOCKS_RELEASE: &str = "fb8b4b7";
/// The first release of receipts, queue items and their locks, shard plans and export files.
const RECIPES_RELEASE: &str = "0285012";

/// Returns a command that runs `binary` of the release `commit` against the server of `context`.
fn build_released_command(commit: &str, binary: &str, context: &support::TestContext) -> Command {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/released").join(commit).join(binary);
    assert!(path.exists(), "{} is missing: run `make compatibility`", path.display());
    let mut command = Command::new(path);
    command.env("ZKR_CONNECT", context.cluster.connect_string());
    command
}
