//! The source of connect strings.

use async_trait::async_trait;

use crate::error::BoxError;

/// Provides the connect string, for ensembles whose addresses change.
///
/// ```
/// use zk_recipes::{BoxError, Framework, ServerProvider, async_trait};
///
/// struct FromEnvironment;
///
/// #[async_trait]
/// impl ServerProvider for FromEnvironment {
///     async fn connect_string(&self) -> Result<String, BoxError> {
///         Ok(std::env::var("ZOOKEEPER")?)
///     }
/// }
///
/// let builder = Framework::builder_with(FromEnvironment);
/// ```
#[async_trait]
#[doc(alias = "EnsembleProvider")]
pub trait ServerProvider: Send + Sync + 'static {
    /// Returns the connect string. It is called before each round of connection attempts, so many times during an
    /// outage, but never concurrently. If it fails or exceeds the session timeout, its last result is used. The chroot
    /// must not change.
    async fn connect_string(&self) -> Result<String, BoxError>;
}

#[async_trait]
impl ServerProvider for String {
    async fn connect_string(&self) -> Result<String, BoxError> {
        Ok(self.clone())
    }
}
