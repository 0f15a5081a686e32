//! `queue`: listing the holders and waiters of one lock.

use anyhow::Result;
use futures::StreamExt;
use zk_recipes::{Framework, Participant, Stat, ZkPath};

use crate::args::QueueArgs;
use crate::connection::Connection;
use crate::contenders::{Contender, read_contenders};
use crate::output::{Output, escape_line, print_diagnostic};

pub async fn show_queue(connection: &mut Connection, args: QueueArgs, output: &mut Output) -> Result<()> {
    let QueueArgs { watch, path } = args;
    if !watch {
        let zk = connection.open().await?;
        let contenders = read_contenders(&zk, &path).await?;
        if contenders.is_empty() && check_lock_path(&zk, &path).await?.is_some_and(|stat| stat.num_children > 0) {
            print_diagnostic(format_args!("no contenders at {path} itself; `zkr locks` also searches its descendants"));
        }
        return print_contenders(&contenders, output);
    }
    let zk = connection.open_with_unlimited_retries().await?;
    check_lock_path(&zk, &path).await?;
    let mut snapshots = zk.tree_cache(&path).max_depth(2).await?.stream();
    let mut printed_contenders = None;
    while let Some(tree) = snapshots.next().await {
        if tree.is_stale() {
            print_diagnostic("the connection is down");
            continue;
        }
        let contenders = read_contenders(&zk, &path).await?;
        if printed_contenders.as_ref() != Some(&contenders) {
            if printed_contenders.is_some() && !output.is_json {
                output.write_line("")?;
            }
            print_contenders(&contenders, output)?;
            printed_contenders = Some(contenders);
            output.flush()?;
        }
    }
    Err(zk_recipes::Error::Closed.into())
}

/// Returns the stat of `path`, and warns if it is missing. That is not an error: a free lock's path gets deleted.
async fn check_lock_path(zk: &Framework, path: &ZkPath) -> Result<Option<Stat>> {
    let stat = zk.exists(path).await?;
    if stat.is_none() {
        print_diagnostic(format_args!("no node at {path}: the path is wrong, or the lock has not been used recently"));
    }
    Ok(stat)
}

fn print_contenders(contenders: &[Contender], output: &mut Output) -> Result<()> {
    if output.is_json {
        return output.write_json(&contenders.iter().map(Contender::to_json).collect());
    }
    let rows = contenders.iter().map(|contender| {
        let Participant { mode, kind, data, node, priority, .. } = &contender.participant;
        let mut policy = contender.policy().unwrap_or_else(|| format!("({})", kind.unwrap_or_default()));
        if *priority != 0 {
            policy += &format!("/{priority}");
        }
        [
            contender.state().into(),
            mode.to_string(),
            escape_line(policy),
            contender.format_age(),
            escape_line(data),
            contender.format_session(),
            node.clone(),
        ]
    });
    output.write_table(["STATE", "MODE", "POLICY", "AGE", "HOST", "SESSION", "NODE"], rows.collect())
}
