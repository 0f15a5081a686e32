//! `ls`, `get` and `stat`.

use anyhow::Result;
use futures::StreamExt;
use serde_json::{Value, json};
use zk_recipes::{Error, Framework, NodeState, Stat, TreeEvent, ZkPath};

use crate::args::{GetArgs, LsArgs};
use crate::connection::Connection;
use crate::output::{Output, add_data_fields, format_stat, print_diagnostic};
use crate::walk::{collect_subtree, list_nodes};

pub async fn list_children(connection: &mut Connection, args: LsArgs, output: &mut Output) -> Result<()> {
    if args.watch {
        let zk = connection.open_with_unlimited_retries().await?;
        return watch_children(&zk, args, output).await;
    }
    let zk = connection.open().await?;
    let (names, auth_error) =
        if args.recursive { list_subtree(&zk, args.path).await? } else { (zk.children(args.path).await?, None) };
    if output.is_json {
        output.write_json(&names.into())?;
    } else {
        for name in &names {
            output.write_line(name)?;
        }
    }
    auth_error.map_or(Ok(()), |error| Err(error.into()))
}

/// Returns the sorted paths of `root` and its descendants, and the first `NoAuth` error, which does not stop the walk.
async fn list_subtree(zk: &Framework, root: ZkPath) -> Result<(Vec<String>, Option<Error>)> {
    let read_nodes = async |paths: &[ZkPath]| list_nodes(zk, paths, |_, _| ()).await;
    let (nodes, auth_error) = collect_subtree(&root, read_nodes).await?;
    let mut paths: Vec<_> = nodes.into_iter().map(|(path, _)| path.to_string()).collect();
    paths.sort_unstable_by(|a, b| a.split('/').cmp(b.split('/')));
    Ok((paths, auth_error))
}

async fn watch_children(zk: &Framework, args: LsArgs, output: &mut Output) -> Result<()> {
    let LsArgs { recursive, path: root, .. } = args;
    let max_depth = if recursive { usize::MAX } else { 1 };
    let cache = zk.tree_cache(&root).max_depth(max_depth).await?;
    match cache.get().get(&root).map(|node| node.state()) {
        None => print_diagnostic(format_args!("no node at {root} yet")),
        Some(NodeState::Unreadable) => return Err(Error::NoAuth { path: root }.into()),
        Some(_) => {}
    }
    let mut batches = cache.events().ready_chunks(1024);
    while let Some(events) = batches.next().await {
        for event in events {
            let (sign, event_name, path) = match event {
                TreeEvent::Added(path, _) if recursive || path != root => ('+', "added", path),
                TreeEvent::Removed(path, _) if recursive || path != root => ('-', "removed", path),
                TreeEvent::Stale => {
                    print_diagnostic("the connection is down");
                    continue;
                }
                _ => continue,
            };
            let label = if recursive { path.as_str() } else { path.name() };
            output.write_record(&format!("{sign} {label}"), || json!({"event": event_name, "path": path.as_str()}))?;
        }
        output.flush()?;
    }
    Err(Error::Closed.into())
}

pub async fn get_data(connection: &mut Connection, args: GetArgs, output: &mut Output) -> Result<()> {
    let GetArgs { watch, path } = args;
    if !watch {
        let node = connection.open().await?.get(&path).await?;
        return print_node(&path, &node.data, &node.stat, false, output);
    }
    let mut snapshots = connection.open_with_unlimited_retries().await?.node_cache(&path).await?.stream();
    let mut printed_revision = None;
    while let Some(node) = snapshots.next().await {
        let revision = Some((node.state(), node.stat().map(|stat| stat.mzxid)));
        if node.is_stale() {
            print_diagnostic("the connection is down");
        } else if revision != printed_revision {
            printed_revision = revision;
            match (node.data().zip(node.stat()), node.state()) {
                (Some((data, stat)), _) => print_node(&path, data, stat, true, output)?,
                (None, NodeState::Absent) if output.is_json => {
                    output.write_json(&json!({"path": path.as_str(), "stat": null, "data": null}))?
                }
                (None, NodeState::Absent) => print_diagnostic(Error::NoNode { path: path.clone() }),
                (None, _) => print_diagnostic(Error::NoAuth { path: path.clone() }),
            }
        }
        output.flush()?;
    }
    Err(Error::Closed.into())
}

fn print_node(path: &ZkPath, data: &[u8], stat: &Stat, appends_newline: bool, output: &mut Output) -> Result<()> {
    if output.is_json {
        let object = json!({"path": path.as_str(), "stat": format_stat(stat)});
        return output.write_json(&add_data_fields(object, data));
    }
    output.write_data(data, appends_newline)
}

pub async fn show_stat(connection: &mut Connection, path: ZkPath, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    let stat = zk.exists(&path).await?.ok_or(Error::NoNode { path })?;
    let fields = format_stat(&stat);
    if output.is_json {
        return output.write_json(&Value::Object(fields));
    }
    for (name, value) in &fields {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        output.write_line(&format!("{name} = {text}"))?;
    }
    Ok(())
}
