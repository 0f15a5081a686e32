//! `create`, `set`, `delete` and `deleteall`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use zk_recipes::{Error, NodeState, ZkPath};

use crate::args::{CreateArgs, DeleteAllArgs, DeleteArgs, SetArgs, parse_path};
use crate::connection::Connection;
use crate::output::{Output, format_stat, print_diagnostic};
use crate::progress::Progress;
use crate::signals::Signals;

/// Exceeds the maximum request size. Reading stops here, so that unbounded input is rejected early.
const MAX_INPUT_BYTES: u64 = 1 << 20;

/// Returns true if standard input is a pipe or a non-empty file.
fn has_input() -> bool {
    std::fs::metadata("/dev/stdin").is_ok_and(|metadata| metadata.file_type().is_fifo() || metadata.len() > 0)
}

/// Returns the bytes of `argument`, or of standard input if `argument` is `-`.
pub fn read_data(argument: OsString) -> Result<Vec<u8>> {
    if argument != "-" {
        return Ok(argument.into_vec());
    }
    let mut data = Vec::new();
    let length = io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut data).context("cannot read standard input")?;
    ensure!(
        (length as u64) < MAX_INPUT_BYTES,
        "standard input is too large: node data must be less than {MAX_INPUT_BYTES} bytes"
    );
    Ok(data)
}

pub async fn create_node(connection: &mut Connection, args: CreateArgs, output: &mut Output) -> Result<()> {
    let path = if args.sequential {
        // Validate with a digit appended: after a trailing slash, the sequence number is the whole name.
        ZkPath::new(format!("{}0", args.path))?;
        args.path
    } else {
        parse_path(&args.path)?.to_string()
    };
    // Standard input is never read implicitly: in a `while read` loop, it contains the loop's remaining input.
    if args.data.is_none() && has_input() {
        print_diagnostic("the node's data is empty; pass - as DATA to read standard input, or '' for empty data");
    }
    let data = read_data(args.data.unwrap_or_default())?;
    let zk = connection.open().await?;
    let mut request = zk.create(path).data(data);
    if args.sequential {
        request = request.sequential();
    }
    if args.parents {
        request = request.with_parents();
    }
    let mut signals = None;
    if args.ephemeral {
        signals = Some(Signals::install_handlers()?);
        request = request.ephemeral();
    }
    let created = request.await?;
    let created_path = created.path.as_str();
    output.write_record(created_path, || json!({"path": created_path, "stat": format_stat(&created.stat)}))?;
    output.flush()?;

    let Some(mut signals) = signals else { return Ok(()) };
    let cache = zk.node_cache(&created.path).await?;
    let is_deleted = |node: &zk_recipes::Snapshot| {
        node.state() == NodeState::Absent || node.stat().is_some_and(|stat| stat.czxid != created.stat.czxid)
    };
    tokio::select! {
        _ = signals.recv() => Ok(()),
        result = cache.wait_for(is_deleted) => {
            result?;
            Err(Error::Lost { path: created.path.clone() }.into())
        }
    }
}

pub async fn set_data(connection: &mut Connection, args: SetArgs, output: &mut Output) -> Result<()> {
    let SetArgs { if_version, path, data } = args;
    let data = read_data(data)?;
    let zk = connection.open().await?;
    let stat = zk.set(&path, data).version(if_version.unwrap_or(-1)).await?;
    if output.is_json {
        output.write_json(&json!({"path": path.as_str(), "stat": format_stat(&stat)}))?;
    }
    Ok(())
}

pub async fn delete_node(connection: &mut Connection, DeleteArgs { if_version, path }: DeleteArgs) -> Result<()> {
    ensure!(!path.is_root(), "the root cannot be deleted");
    let zk = connection.open().await?;
    Ok(zk.delete(path).version(if_version.unwrap_or(-1)).await?)
}

pub async fn delete_subtree(connection: &mut Connection, args: DeleteAllArgs, output: &mut Output) -> Result<()> {
    let DeleteAllArgs { allow_root, path } = args;
    if path.is_root() && !allow_root {
        bail!("refusing to delete everything under / without --allow-root");
    }
    let deleted_count = Arc::new(AtomicUsize::new(0));
    let shared_count = deleted_count.clone();
    let mut progress = Progress::new("deleted");
    let on_progress = move |count| {
        shared_count.store(count, Ordering::Relaxed);
        progress.report_count(count);
    };
    let zk = connection.open().await?;
    let result = zk.delete(&path).with_children().on_progress(on_progress).await;
    let deleted_count = deleted_count.load(Ordering::Relaxed);
    match result {
        Err(error) if deleted_count > 0 => Err(error).context(format!("stopped after {deleted_count} nodes")),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let text = format!("{deleted_count} deleted");
            output.write_record(&text, || json!({"path": path.as_str(), "deleted": deleted_count}))
        }
    }
}
