//! Service discovery, in Curator's layout.

#[cfg(feature = "tower")]
mod discover;
mod instance;
mod lenient;
mod marked_down;
mod registration;
mod service;

#[cfg(feature = "tower")]
pub use self::discover::ServiceChanges;
pub use self::instance::{Payload, ServiceInstance, SpringPayload};
pub use self::registration::Registration;
pub use self::service::Service;
use super::listing::list_children;
use crate::{Error, Framework, Result, ZkPath};

/// Registers and finds service instances. It can share a path with Curator's `ServiceDiscovery`, and so with Spring
/// Cloud Zookeeper, whose default path is `/services`.
///
/// # Disconnects and expiry
/// An instance stays listed until its session ends, and is recreated in the next session. During an outage, a
/// [`Service`] retains its last list and reports it as stale.
///
/// # Cancel safety
/// Cancelling `register` leaves no node. A cancelled update is written later.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = zk_recipes_testkit::Cluster::single().await?;
/// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
/// let discovery = zk.discovery("/services")?;
/// let _registered = discovery.register(zk_recipes::ServiceInstance::new("billing", "192.0.2.7", 8080)).await?;
///
/// let billing = discovery.service("billing").await?;
/// assert_eq!(billing.round_robin().unwrap().port, Some(8080));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "ServiceDiscovery")]
pub struct Discovery {
    pub(super) zk: Framework,
    pub(super) base_path: ZkPath,
}

/// The nodes of a service, as read by [`Discovery::query`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServiceQuery {
    /// The instances, including disabled ones.
    pub instances: Vec<ServiceInstance>,
    /// An error for each node that was skipped: [`Error::Malformed`] or [`Error::NoAuth`].
    pub skipped: Vec<Error>,
}

impl Discovery {
    /// Registers `instance` until the result is dropped. It is stored as `DYNAMIC`, regardless of its `service_type`.
    ///
    /// # Errors
    /// As [`Framework::persistent_node`], or if the instance's name or id is not one path segment.
    pub async fn register(&self, instance: ServiceInstance) -> Result<Registration> {
        let path = join_segment(&self.get_service_path(&instance.name)?, "instance id", &instance.id)?;
        Registration::start(&self.zk, path, instance).await
    }

    /// Returns the sorted service names. A service remains for up to a minute after its last instance is removed.
    #[doc(alias = "queryForNames")]
    pub async fn services(&self) -> Result<Vec<String>> {
        list_children(&self.zk, &self.base_path).await
    }

    /// Reads the instances of the service `name` once, including disabled ones. Logs and skips nodes that are not valid
    /// instances.
    #[doc(alias = "queryForInstances")]
    pub async fn instances(&self, name: impl AsRef<str>) -> Result<Vec<ServiceInstance>> {
        let ServiceQuery { instances, skipped } = self.query(name).await?;
        for error in &skipped {
            service::log_skipped_node(error);
        }
        Ok(instances)
    }

    /// As [`instances`](Self::instances), but returns the reason for each skipped node instead of logging it.
    pub async fn query(&self, name: impl AsRef<str>) -> Result<ServiceQuery> {
        let parent = &self.get_service_path(name.as_ref())?;
        let ids = list_children(&self.zk, parent).await?;
        let paths = ids.iter().map(|id| parent.join(id)).collect::<Result<Vec<_>, _>>()?;
        let mut query = ServiceQuery::default();
        for (path, node) in paths.iter().zip(self.zk.get_many(&paths).await?) {
            match node.and_then(|node| service::parse_node(path, &node.data)) {
                Ok(instance) => query.instances.push(instance),
                Err(Error::NoNode { .. }) => {}
                Err(error @ (Error::Malformed { .. } | Error::NoAuth { .. })) => query.skipped.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(query)
    }

    /// Watches the service `name`, which need not have instances yet. Returns once they are loaded.
    pub async fn service(&self, name: impl AsRef<str>) -> Result<Service> {
        let group = self.zk.group(self.get_service_path(name.as_ref())?)?;
        Ok(Service::new(group.members().await?))
    }

    fn get_service_path(&self, name: &str) -> Result<ZkPath> {
        join_segment(&self.base_path, "service name", name)
    }
}

fn join_segment(parent: &ZkPath, description: &str, segment: &str) -> Result<ZkPath> {
    if segment.is_empty() || segment.contains('/') {
        return Err(Error::InvalidArgument(format!("the {description} {segment:?} must be one path segment")));
    }
    Ok(parent.join(segment)?)
}
