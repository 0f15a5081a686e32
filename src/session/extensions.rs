//! State that higher layers keep per handle.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// One value per type, created on first use. The session stores the values without knowing their types.
#[derive(Default)]
pub(super) struct Extensions(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    pub fn get_or_default<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut values = self.0.lock();
        if let Some(found) = values.iter().find_map(|value| value.clone().downcast().ok()) {
            return found;
        }
        let created = Arc::<T>::default();
        values.push(created.clone());
        created
    }
}
