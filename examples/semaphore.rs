//! Six uploads, two at a time.

use std::time::Duration;

use zk_recipes::{BoxError, Error, Framework};
use zk_recipes_testkit::Cluster;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Cluster::single().await?;
    let zk = Framework::builder(server.connect_string()).connect().await?;
    let semaphore = zk.semaphore("/uploads", 2)?;

    let upload = async |number: u32| -> Result<(), Error> {
        let permit = semaphore.acquire().await?;
        println!("upload {number} starts");
        permit.run(tokio::time::sleep(Duration::from_millis(100))).await?;
        println!("upload {number} is done");
        permit.release().await
    };
    futures::future::try_join_all((1..=6).map(upload)).await?;
    Ok(())
}
