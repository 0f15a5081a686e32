//! `shards`: inspecting, draining and resizing a set of shards.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::json;
use zk_recipes::{Error, ShardMember, ShardsStatus, ZkPath};

use crate::args::ShardsCommand;
use crate::connection::Connection;
use crate::output::{Output, escape_line};

const NO_PLAN: &str = "the path is wrong, or no member has joined yet";
const NO_MEMBER: &str = "the path is wrong, or no live member has that id";

/// The shards of one member, or of none.
#[derive(Default)]
struct Row<'a> {
    member: Option<&'a ShardMember>,
    planned: Vec<usize>,
    held: Vec<usize>,
}

pub async fn run_shards(connection: &mut Connection, command: ShardsCommand, output: &mut Output) -> Result<()> {
    let zk = connection.open().await?;
    // These operations use the stored number of shards.
    let open_shards = |path: ZkPath| zk.shards(path, 1);
    match command {
        ShardsCommand::Show { path } => {
            print_status(&explain_no_node(open_shards(path)?.get_status().await, NO_PLAN)?, output)
        }
        ShardsCommand::Drain { path, member } => explain_no_node(open_shards(path)?.drain(member).await, NO_MEMBER),
        ShardsCommand::Undrain { path, member } => explain_no_node(open_shards(path)?.undrain(member).await, NO_MEMBER),
        ShardsCommand::Resize { path, count } => explain_no_node(open_shards(path)?.resize(count).await, NO_PLAN),
    }
}

fn explain_no_node<T>(result: Result<T, Error>, cause: &str) -> Result<T> {
    match result {
        Err(error @ Error::NoNode { .. }) => bail!("{error}: {cause}"),
        result => Ok(result?),
    }
}

fn print_status(status: &ShardsStatus, output: &mut Output) -> Result<()> {
    let mut rows = BTreeMap::<Option<&str>, Row>::new();
    for member in &status.members {
        rows.entry(Some(&member.id)).or_default().member = Some(member);
    }
    for shard in &status.shards {
        if shard.index < status.shard_count {
            rows.entry(shard.planned_owner.as_deref()).or_default().planned.push(shard.index);
        }
        rows.entry(shard.owner.as_deref()).or_default().held.push(shard.index);
    }
    let mut table = Vec::new();
    for (id, Row { member, planned, held }) in rows {
        let state = id.map_or("unowned", |_| get_state_name(member));
        let weight = member.map(|member| member.weight.unwrap_or(1));
        let host = member.map(|member| member.host.as_str());
        if output.is_json {
            let row =
                json!({"id": id, "state": state, "weight": weight, "host": host, "planned": planned, "held": held});
            output.write_json(&row)?;
        }
        table.push([
            escape_line(id.unwrap_or("-")),
            state.into(),
            weight.map_or("-".into(), |weight| weight.to_string()),
            format_ranges(&planned),
            format_ranges(&held),
            escape_line(host.unwrap_or("-")),
        ]);
    }
    if output.is_json {
        Ok(())
    } else {
        output.write_table(["MEMBER", "STATE", "WEIGHT", "PLANNED", "HELD", "HOST"], table)
    }
}

fn get_state_name(member: Option<&ShardMember>) -> &'static str {
    match member {
        None => "absent",
        Some(ShardMember { is_drained: true, .. }) => "drained",
        Some(ShardMember { is_unhealthy: true, .. }) => "unhealthy",
        Some(ShardMember { weight: None, .. }) => "old-release",
        Some(_) => "active",
    }
}

/// Formats the sorted `indices` as in `0-3,7`.
fn format_ranges(indices: &[usize]) -> String {
    let format_range = |range: &[usize]| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    };
    let ranges: Vec<_> = indices.chunk_by(|index, next| index + 1 == *next).map(format_range).collect();
    if ranges.is_empty() { "-".into() } else { ranges.join(",") }
}
