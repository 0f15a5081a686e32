//! `import`: the inverse of `export`. Nothing is written until the whole file has been validated.

mod file;
mod plan;
mod sequence;
mod write;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};
use zk_recipes::{Framework, ZkPath};

use self::file::{Node, list_parents, read_nodes};
use self::plan::{Action, Plan, PlanStep};
use self::sequence::Sequences;
use self::write::apply_plan;
use crate::acl::format_entries;
use crate::args::ImportArgs;
use crate::connection::Connection;
use crate::output::Output;

const NOTHING_IMPORTED: &str = "nothing was imported";

pub async fn import_file(connection: &mut Connection, args: ImportArgs, output: &mut Output) -> Result<()> {
    let nodes = read_nodes(&args.file, args.to.as_ref(), !args.no_acl).context(NOTHING_IMPORTED)?;
    let zk = open_connection(connection, &nodes).await?;
    let mut plan = Plan::new(&zk, &nodes).await.context(NOTHING_IMPORTED)?;
    if args.skip_existing {
        for step in plan.steps.iter_mut().filter(|step| step.action.is_conflict()) {
            step.action = Action::Keep;
        }
    }
    if args.dry_run {
        print_changes(&plan, output)?;
    }
    let conflicts: Vec<_> = plan.steps.iter().filter(|step| step.action.is_conflict()).map(|step| step.path).collect();
    let conflict_count = conflicts.len();
    if let Some(first_conflict) = conflicts.first()
        && !args.overwrite
    {
        bail!(
            "{NOTHING_IMPORTED}: {conflict_count} existing nodes differ or are unreadable, such as {first_conflict}; \
             pass --overwrite or --skip-existing"
        );
    }
    plan.validate_on_server(&zk).await.context(NOTHING_IMPORTED)?;
    let sequences = if args.no_sequences { Sequences::default() } else { Sequences::from_plan(&plan) };
    sequences.check_limit(&zk, &plan).await.context(NOTHING_IMPORTED)?;

    if !args.dry_run {
        apply_plan(&zk, &plan, &sequences).await?;
    }
    let kept_count = plan.steps.iter().filter(|step| matches!(step.action, Action::Keep)).count();
    let created_count = nodes.len() - kept_count - conflict_count;
    let suffix = if args.dry_run { " (dry run)" } else { "" };
    let text = format!("{created_count} created, {conflict_count} replaced, {kept_count} left alone{suffix}");
    let summary =
        json!({"created": created_count, "replaced": conflict_count, "kept": kept_count, "dry_run": args.dry_run});
    output.write_record(&text, || summary)
}

fn print_changes(plan: &Plan, output: &mut Output) -> Result<()> {
    for PlanStep { path, action, .. } in &plan.steps {
        if !matches!(action, Action::Keep) {
            let verb = if action.is_conflict() { "replace" } else { "create" };
            output.write_record(&format!("{verb} {path}"), || json!({"action": verb, "path": path.as_str()}))?;
        }
    }
    Ok(())
}

/// A protected parent, or a private node that is overwritten, has a temporary ACL entry for the importing identity.
/// Without credentials, the import authenticates as its own digest user, so that the node is never open to all.
async fn open_connection(connection: &mut Connection, nodes: &BTreeMap<ZkPath, Node>) -> Result<Framework> {
    let has_protected_parent =
        list_parents(nodes).iter().any(|parent| nodes.get(parent).is_some_and(Node::is_protected));
    if !has_protected_parent && !nodes.values().any(Node::is_private) {
        return connection.open().await;
    }
    let zk = connection.open_with_fallback_login("zkr-import", derive_password(nodes)).await?;
    if !connection.has_credentials {
        for (path, node) in nodes {
            let has_auth_entry = node.acl.iter().flatten().any(|entry| entry.scheme() == "auth");
            ensure!(
                !has_auth_entry,
                "{NOTHING_IMPORTED}: the ACL of {path} has an auth entry, which requires credentials"
            );
        }
    }
    Ok(zk)
}

/// The password depends on the file alone, so that a second run can finish an import that was killed.
fn derive_password(nodes: &BTreeMap<ZkPath, Node>) -> String {
    let mut hasher = Sha256::new();
    for (path, node) in nodes {
        hasher.update(path.as_str());
        hasher.update(&node.data);
        hasher.update(format_entries(node.acl.as_deref().unwrap_or_default()).concat());
    }
    BASE64_STANDARD.encode(hasher.finalize())
}
