//! Live configuration in two layers: defaults for all hosts, and overrides for one host.

use serde::Deserialize;
use zk_recipes::{BoxError, Framework};
use zk_recipes_testkit::Cluster;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    threads: u32,
    timeout_seconds: u32,
}

fn check_config(config: &Config) -> Result<(), &'static str> {
    (config.threads > 0 && config.timeout_seconds > 0).ok_or("`threads` and `timeout_seconds` must be positive")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    let zk = Framework::builder(server.connect_string()).namespace("config").connect().await?;
    zk.create("/defaults").data(r#"{"threads": 4, "timeout_seconds": 30}"#).await?;

    let layers = zk.multi_node_cache(["/defaults", "/hosts/host-1"]).await?;
    let latest = layers.merge_json::<Config>().validate(check_config);
    let config = latest.last_good()?;

    for json in [r#"{"threads": 16}"#, r#"{"threads": "eight"}"#, r#"{"threads": 0}"#, r#"{"timeout_seconds": 5}"#] {
        zk.create("/hosts/host-1").data(json).with_parents().or_set().await?;
        config.sync().await?;
        println!("after {json}: {:?}", config.get());
        if let Err(error) = latest.get() {
            println!("  ignored: {error}");
        }
    }
    zk.close().await?;
    Ok(())
}
