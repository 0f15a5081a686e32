//! `services`: listing registered service instances.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use zk_recipes::ServiceInstance;

use crate::args::ServicesArgs;
use crate::connection::Connection;
use crate::output::{Output, escape_line, print_diagnostic};

pub async fn list_services(connection: &mut Connection, args: ServicesArgs, output: &mut Output) -> Result<()> {
    let discovery = connection.open().await?.discovery(args.base)?;
    let names = match args.name {
        Some(name) => vec![name],
        None => discovery.services().await?,
    };
    let mut instances = Vec::new();
    let mut skipped = Vec::new();
    for query in try_join_all(names.iter().map(|name| discovery.query(name))).await? {
        instances.extend(query.instances);
        skipped.extend(query.skipped);
    }
    print_instances(&instances, output)?;
    for error in &skipped {
        print_diagnostic(error);
    }
    ensure!(skipped.is_empty(), "skipped {} nodes that are unreadable or not service instances", skipped.len());
    Ok(())
}

fn print_instances(instances: &[ServiceInstance], output: &mut Output) -> Result<()> {
    if output.is_json {
        for instance in instances {
            output.write_json(&serde_json::to_value(instance)?)?;
        }
        return Ok(());
    }
    let format_port = |port: Option<u16>| port.map_or("-".into(), |port| port.to_string());
    let rows = instances.iter().map(|instance| {
        [
            escape_line(&instance.name),
            if instance.is_available() { "up" } else { "disabled" }.into(),
            escape_line(instance.address.as_deref().unwrap_or("-")),
            format_port(instance.port),
            format_port(instance.ssl_port),
            escape_line(&instance.id),
        ]
    });
    output.write_table(["SERVICE", "STATE", "ADDRESS", "PORT", "TLS", "ID"], rows.collect())
}
