//! `server`: a local ZooKeeper for testing.

use anyhow::Result;
use serde_json::json;
use zk_recipes_testkit::Cluster;

use crate::args::ServerArgs;
use crate::output::{Output, print_diagnostic};
use crate::signals::Signals;

pub async fn run_server(args: ServerArgs, output: &mut Output) -> Result<()> {
    let uses_tls = args.serve_tls.is_some();
    let mut builder = Cluster::builder().members(args.nodes.into());
    if let Some((identity_file, trust_file)) = args.serve_tls.zip(args.trust) {
        builder = builder.tls(identity_file, trust_file);
    }
    if args.port != 0 {
        builder = builder.port(args.port);
    }
    let cluster = builder.start().await?;
    let connect_string = if uses_tls { cluster.secure_connect_string() } else { cluster.connect_string() };
    let mut signals = Signals::install_handlers()?;
    output.write_record(&connect_string, || json!({"connect": connect_string}))?;
    output.flush()?;
    print_diagnostic("ZooKeeper is serving; Ctrl-C stops it and removes its data");
    signals.recv().await;
    Ok(())
}
