//! `revoke` and `break`: releasing stuck locks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};

use anyhow::{Result, bail, ensure};
use zk_recipes::{Framework, Participant};

use crate::args::{BreakArgs, TargetArgs};
use crate::connection::Connection;
use crate::contenders::{Contender, read_contenders};
use crate::output::{Output, confirm, escape_line, print_diagnostic};

/// The length of the prefix `_c_<uuid>-`, which both nodes of a downgraded holder share.
const PROTECTED_PREFIX_LENGTH: usize = 40;

/// Returns the contender named `node`, or all holders of `path` if `node` is `None`. Fails if there is none.
async fn select_contenders(zk: &Framework, TargetArgs { path, node }: &TargetArgs) -> Result<Vec<Contender>> {
    let mut contenders = read_contenders(zk, path).await?;
    // `node` may be a full path.
    if let Some(name) = node.as_deref().and_then(|node| node.trim().rsplit('/').next()) {
        contenders.retain(|contender| contender.participant.node == name);
        if contenders.is_empty() {
            bail!("{path} has no contender {name}; zkr queue lists its contenders, without persistent data nodes");
        }
    } else {
        // A persistent node may be application data whose name only resembles a contender's.
        contenders.retain(|contender| contender.participant.holds && !contender.is_persistent());
        ensure!(!contenders.is_empty(), "{path} has no holder");
    }
    Ok(contenders)
}

fn describe_contender(contender: &Contender) -> String {
    let host = escape_line(&contender.participant.data);
    let session = contender.format_session();
    let node = &contender.participant.node;
    format!("{host} (session {session}, node {node}; {} for {})", contender.state(), contender.format_age())
}

pub async fn revoke_lock(connection: &mut Connection, args: TargetArgs, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    for contender in select_contenders(&zk, &args).await? {
        let Participant { node, policy, .. } = &contender.participant;
        ensure!(!contender.is_persistent(), "{node} is persistent, and a revocation request would overwrite its data");
        ensure!(
            !node.contains("-latch-") || policy.is_some(),
            "{node} is a candidate of Curator's LeaderLatch, which ignores revocation requests"
        );
        zk.revoke(&contender.parent, &contender.participant).await?;
        let text = format!("sent a revocation request to {}", describe_contender(&contender));
        output.write_record(&text, || contender.to_json())?;
    }
    Ok(())
}

/// Deletes only the nodes selected before the confirmation, so a successor that acquires meanwhile is unaffected.
pub async fn break_lock(connection: &mut Connection, args: BreakArgs, output: &mut Output) -> Result<()> {
    ensure!(args.yes || io::stdin().is_terminal(), "break requires a terminal for its confirmation, or --yes");
    let zk = connection.open().await?;
    let to_delete = select_contenders(&zk, &args.target).await?;
    if !args.yes {
        confirm_removal(&to_delete)?;
    }
    let mut children_by_parent = BTreeMap::new();
    for contender in to_delete {
        let Contender { parent, participant: Participant { node, session_id, .. } } = &contender;
        // Compare the owner, because some libraries' node names repeat after the parent is recreated.
        let owner = zk.exists(parent.join(node)?).await?.map(|stat| stat.ephemeral_owner);
        let still_exists = owner.is_some() && (session_id.is_none() || owner == *session_id);
        if still_exists {
            if !children_by_parent.contains_key(parent) {
                let children = BTreeSet::from_iter(zk.children(parent).await?);
                children_by_parent.insert(parent.clone(), children);
            }
            let prefix = node.get(..PROTECTED_PREFIX_LENGTH).filter(|prefix| prefix.starts_with("_c_"));
            let is_own_node = |name: &&String| *name == node || prefix.is_some_and(|prefix| name.starts_with(prefix));
            let range_start = prefix.unwrap_or(node).to_owned();
            for name in children_by_parent[parent].range(range_start..).take_while(is_own_node) {
                zk.delete(parent.join(name)?).if_exists().await?;
            }
        }
        let label = if still_exists { "removed" } else { "already gone:" };
        output.write_record(&format!("{label} {}", describe_contender(&contender)), || contender.to_json())?;
    }
    Ok(())
}

/// Prompts on the terminal, and fails unless the user confirms the removal of `contenders`.
fn confirm_removal(contenders: &[Contender]) -> Result<()> {
    for contender in contenders {
        print_diagnostic(format_args!("about to remove {}", describe_contender(contender)));
    }
    ensure!(confirm("a live holder may briefly run concurrently with its successor. Remove?")?, "nothing was removed");
    Ok(())
}
