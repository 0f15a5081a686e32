//! A tokio runtime on a dedicated thread.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The thread ends when this is dropped.
pub(crate) struct SessionThread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl SessionThread {
    pub fn start() -> io::Result<Self> {
        let (_stop, stopped) = oneshot::channel();
        let (handle_sender, handle_receiver) = std::sync::mpsc::channel();
        // Built on the new thread: a failed spawn would drop the runtime inside another runtime, which panics.
        std::thread::Builder::new().name("zk-recipes".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = handle_sender.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => {
                    let _ = handle_sender.send(Err(error));
                }
            }
        })?;
        let runtime = handle_receiver.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, _stop })
    }
}
