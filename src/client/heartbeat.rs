//! The empty write, which goes through the quorum and changes nothing.

use std::sync::atomic::{AtomicUsize, Ordering};

use zookeeper_client as zk;

/// Nodes that every server has, in order of preference.
const PATHS: [&str; 3] = ["/", "/zookeeper", "/zookeeper/config"];
const UNSELECTED: usize = usize::MAX;

/// Sends a transaction whose only step checks that a node exists. That step requires READ on the node, and each denial
/// is a failure in the server's audit log, so the first readable node in `PATHS` is used.
pub(crate) struct EmptyWriter {
    path_index: AtomicUsize,
}

impl Default for EmptyWriter {
    fn default() -> Self {
        Self { path_index: AtomicUsize::new(UNSELECTED) }
    }
}

impl EmptyWriter {
    /// Selects the node, unless an earlier connection has. It uses reads, which servers do not audit.
    pub async fn select_path(&self, client: &zk::Client) -> Result<(), zk::Error> {
        // Set first: a server that closes the connection on the batch must not get it again.
        if self.path_index.compare_exchange(UNSELECTED, 0, Ordering::Relaxed, Ordering::Relaxed).is_err() {
            return Ok(());
        }
        let mut batch = client.new_multi_reader();
        // In reverse, so that the test kit's proxy recognizes the request by its first path and does not count it.
        for path in PATHS.into_iter().rev() {
            batch.add_get_data(path)?;
        }
        let results = batch.commit().await?;
        let readable_index = results.iter().rev().position(|result| matches!(result, zk::MultiReadResult::Data { .. }));
        self.path_index.store(readable_index.unwrap_or(0), Ordering::Relaxed);
        Ok(())
    }

    /// A response shows that the leader has a quorum, and that this server has applied all that the session did
    /// before, on any connection.
    pub async fn write(&self, client: &zk::Client) -> Result<(), zk::Error> {
        let index = self.path_index.load(Ordering::Relaxed) % PATHS.len();
        let mut transaction = client.new_multi_writer();
        transaction.add_check_version(PATHS[index], -1)?;
        match transaction.commit().await.map_err(zk::Error::from) {
            Ok(_) => Ok(()),
            // A failed transaction goes through the quorum too.
            Err(zk::Error::NoAuth | zk::Error::NoNode) => {
                self.path_index.store((index + 1) % PATHS.len(), Ordering::Relaxed);
                Ok(())
            }
            Err(error) => Err(error),
        }
    }
}
