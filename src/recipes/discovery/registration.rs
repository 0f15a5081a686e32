//! A registered instance, and the changes that operators make to it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::instance::{OUT_OF_SERVICE, ServiceInstance, UP};
use crate::{Error, Framework, PersistentNode, Result, ZkPath};

/// A registered instance. Dropping it unregisters the instance.
///
/// If another client takes the instance out of service, by writing `"enabled":false` or Spring's `instance_status` to
/// its node, that persists across updates and new sessions, until the client reverts it or the owner calls
/// [`set_enabled(true)`](Self::set_enabled). Any other external change is reverted.
#[derive(Debug)]
#[must_use = "dropping it removes the instance"]
pub struct Registration {
    node: PersistentNode,
    instance: ServiceInstance,
    external: Arc<Mutex<ExternalState>>,
}

/// The parts of the last external write that took the instance out of service.
#[derive(Debug, Default)]
struct ExternalState {
    is_disabled: bool,
    /// Spring's status, unless it is `UP`.
    status: Option<String>,
}

impl Registration {
    pub(super) async fn start(zk: &Framework, path: ZkPath, instance: ServiceInstance) -> Result<Self> {
        let external = Arc::<Mutex<ExternalState>>::default();
        let state = external.clone();
        let builder = zk.persistent_node(path, encode_instance(&instance)?);
        let node =
            builder.merge_external_writes(move |own_data, written| state.lock().merge(own_data, written)).await?;
        Ok(Self { node, instance, external })
    }

    /// Returns the instance as the owner last set it.
    pub fn instance(&self) -> &ServiceInstance {
        &self.instance
    }

    /// Replaces the instance, and waits until the write is committed.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the name or id of `instance` differs from the registered one.
    #[doc(alias = "updateService")]
    pub async fn update(&mut self, instance: ServiceInstance) -> Result<()> {
        if (&instance.name, &instance.id) != (&self.instance.name, &self.instance.id) {
            return Err(Error::InvalidArgument(format!(
                "an update of {} must keep its name and id, got name {:?} and id {:?}",
                self.node.path(),
                instance.name,
                instance.id
            )));
        }
        let data = encode_instance(&instance)?;
        let old = std::mem::replace(&mut self.instance, instance);
        let result = self.node.set_data(data).await;
        // After any other error, the node's reconciler keeps retrying.
        if let Err(Error::TooLarge { .. }) = result {
            self.instance = old;
        }
        result
    }

    /// Enables or disables the instance, which stays registered. For an instance with Spring's payload, also sets
    /// `instance_status` to `UP` or `OUT_OF_SERVICE`.
    #[doc(alias = "setStatus")]
    pub async fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        let mut instance = self.instance.clone();
        instance.enabled = enabled;
        if enabled {
            instance.set_spring_status(UP);
            *self.external.lock() = ExternalState::default();
        }
        self.update(instance).await
    }

    /// Unregisters the instance, and waits until its node is deleted.
    #[doc(alias = "unregisterService")]
    pub async fn close(self) -> Result<()> {
        self.node.close().await
    }
}

impl ExternalState {
    /// Records the external write `written`, if there is one, and returns the data to store instead of `own_data`.
    fn merge(&mut self, own_data: &[u8], written: Option<&[u8]>) -> Vec<u8> {
        let Ok(mut instance) = ServiceInstance::parse(own_data) else { return own_data.to_vec() };
        if let Some(Ok(written)) = written.map(ServiceInstance::parse) {
            // A field that has the owner's value is not an external override.
            self.is_disabled = !written.enabled && (instance.enabled || self.is_disabled);
            let is_external =
                |status: &String| self.status.is_some() || instance.get_inactive_status().as_ref() != Some(status);
            self.status = written.get_inactive_status().filter(is_external);
        }
        if !self.is_disabled && self.status.is_none() {
            return own_data.to_vec();
        }
        instance.enabled &= !self.is_disabled;
        if let Some(status) = &self.status {
            instance.set_spring_status(status);
        }
        serde_json::to_vec(&instance).unwrap_or_else(|_| own_data.to_vec())
    }
}

fn encode_instance(instance: &ServiceInstance) -> Result<Vec<u8>> {
    let mut instance = instance.clone();
    instance.service_type = Some("DYNAMIC".into());
    // Spring ignores `enabled`, and reads only `instance_status`.
    if !instance.enabled {
        instance.set_spring_status(OUT_OF_SERVICE);
    }
    serde_json::to_vec(&instance).map_err(|error| Error::InvalidArgument(error.to_string()))
}
