//! Watches a subtree while a worker's `PersistentNode` in it is updated, deleted and recreated.

use futures::StreamExt;
use zk_recipes::{BoxError, Framework, TreeEvent};
use zk_recipes_testkit::Cluster;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    let zk = Framework::builder(server.connect_string()).connect().await?;
    let worker = zk.persistent_node("/workers/host-1", "starting").await?;

    let mut events = zk.tree_cache("/workers").await?.events();
    let mut print_until = async |data: &str| {
        while let Some(event) = events.next().await {
            let (TreeEvent::Added(path, node) | TreeEvent::Changed(path, node)) = event else { continue };
            println!("{path} = {:?}", String::from_utf8_lossy(node.data().unwrap_or_default()));
            if node.data() == Some(data.as_bytes()) {
                break;
            }
        }
    };
    print_until("starting").await;
    worker.set_data("ready").await?;
    print_until("ready").await;

    println!("deleting the node externally");
    zk.delete(worker.path()).await?;
    print_until("ready").await;
    Ok(())
}
