//! `export`: a subtree as JSON lines.

use anyhow::{Context, Result};
use futures::future::join_all;
use serde_json::json;
use zk_recipes::{Acl, Error, Framework, NodeData, ZkPath, next_sequence_number};

use crate::acl::{format_entries, is_masked};
use crate::connection::Connection;
use crate::output::{Output, add_data_fields, print_diagnostic};
use crate::progress::Progress;
use crate::walk::{NodeResult, is_ephemeral, parse_sequence_suffix, retain_user_children, walk_subtree};

/// A node, its ACL, and its next sequence number if an import needs that.
type ExportedNode = (NodeData, Vec<Acl>, Option<u32>);

pub async fn export_subtree(connection: &mut Connection, root: ZkPath, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    let read_nodes = async |paths: &[ZkPath]| {
        // ZooKeeper has no batched read of ACLs.
        let acls = join_all(paths.iter().map(|path| zk.get_acl(path).into_future()));
        let (nodes, acls) = tokio::join!(zk.get_many(paths), acls);
        let read_node = async |(path, (node, acl)): (&ZkPath, (Result<_, Error>, Result<(_, _), Error>))| {
            complete_node(&zk, path, node?, acl?.0).await
        };
        Ok(join_all(paths.iter().zip(nodes?.into_iter().zip(acls)).map(read_node)).await)
    };
    let mut progress = Progress::new("exported");
    let mut exported_count = 0;
    let mut ephemeral_count = 0;
    let mut masked_count = 0;
    let mut unreadable_count = 0;
    let export_node = |path: ZkPath, value: Option<ExportedNode>| {
        match value {
            None => unreadable_count += 1,
            Some((node, ..)) if is_ephemeral(&node.stat) => ephemeral_count += 1,
            Some((node, acl, next_sequence)) => {
                if acl.iter().any(is_masked) {
                    masked_count += 1;
                }
                let mut line = add_data_fields(json!({"path": path.as_str(), "acl": format_entries(&acl)}), &node.data);
                if let Some(next_sequence) = next_sequence {
                    line["next_sequence"] = next_sequence.into();
                }
                output.write_json(&line)?;
                exported_count += 1;
                progress.report_count(exported_count);
            }
        }
        Ok(())
    };
    let auth_error = walk_subtree(&root, read_nodes, export_node).await.context("the export is incomplete")?;
    drop(progress);
    if ephemeral_count > 0 {
        print_diagnostic(format_args!("skipped {ephemeral_count} ephemeral nodes, which belong to their sessions"));
    }
    if masked_count > 0 {
        print_diagnostic(format_args!(
            "the server masked password hashes in {masked_count} ACLs; export as their admin, or import with --no-acl"
        ));
    }
    match auth_error {
        Some(error) => Err(error).context(format!("the export lacks {unreadable_count} nodes and their descendants")),
        None => Ok(()),
    }
}

/// Lists the children of `node`, if it has any.
async fn complete_node(zk: &Framework, path: &ZkPath, node: NodeData, acl: Vec<Acl>) -> NodeResult<ExportedNode> {
    let mut children = if node.stat.num_children > 0 { zk.children(path).await? } else { Vec::new() };
    retain_user_children(zk, path, &mut children);
    let next_sequence = next_sequence_number(&node.stat);
    let has_deleted_children = i64::from(next_sequence) > i64::from(node.stat.num_children);
    let may_use_sequence = has_deleted_children || children.iter().any(|name| parse_sequence_suffix(name).is_some());
    Ok(((node, acl, may_use_sequence.then_some(next_sequence)), children))
}
