//! Servers join and leave a group while a client balances its requests over them.

use zk_recipes::{BoxError, Framework, Members};
use zk_recipes_testkit::Cluster;

async fn send_six_requests(members: &Members, server_count: usize) -> Result<(), BoxError> {
    members.watch().wait_for(|members| members.len() == server_count).await?;
    let mut selected_ids = Vec::new();
    for _ in 0..6 {
        if let Some(member) = members.round_robin() {
            selected_ids.push(member.id().to_owned());
        }
    }
    println!("{server_count} live: {selected_ids:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    let connect = || Framework::builder(server.connect_string()).connect();
    let members = connect().await?.group("/groups/billing")?.members().await?;

    let mut memberships = Vec::new();
    for (id, address) in [("a", "127.0.0.1:8001"), ("b", "127.0.0.1:8002"), ("c", "127.0.0.1:8003")] {
        memberships.push(connect().await?.group("/groups/billing")?.join(id, address).await?);
        send_six_requests(&members, memberships.len()).await?;
    }
    while !memberships.is_empty() {
        memberships.remove(0).close().await?;
        send_six_requests(&members, memberships.len()).await?;
    }
    Ok(())
}
