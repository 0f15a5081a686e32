//! Combinators for a watch of results.

use std::fmt;
use std::sync::Arc;

use super::graph::Timing;
use super::{DecodeError, Watch};
use crate::error::{BoxError, Error};
use crate::telemetry;

/// The error of any step of a pipeline with [`try_map`](Watch::try_map) or [`validate`](Watch::validate). It has the
/// message of that step's error.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidValue(Arc<dyn std::error::Error + Send + Sync>);

impl InvalidValue {
    fn new(error: impl Into<BoxError>) -> Self {
        match error.into().downcast() {
            Ok(earlier_step_error) => *earlier_step_error,
            Err(error) => Self(error.into()),
        }
    }

    /// Returns the step's error if it is an `E`, such as a [`DecodeError`].
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }
}

/// Compares by message, so that [`Watch::distinct`] works on validated values.
impl PartialEq for InvalidValue {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl From<InvalidValue> for Error {
    fn from(error: InvalidValue) -> Self {
        match error.downcast_ref::<DecodeError>() {
            Some(decode_error) => decode_error.clone().into(),
            None => Self::InvalidValue { reason: error.to_string() },
        }
    }
}

impl<T: Clone + Send + Sync + 'static, E: Clone + Send + Sync + 'static> Watch<Result<T, E>> {
    /// Applies `convert` to each `Ok` value, and passes errors on. `convert` runs lazily, like the function of a
    /// [`map`](Self::map).
    pub fn try_map<U, ConvertError>(
        &self,
        convert: impl Fn(T) -> Result<U, ConvertError> + Send + 'static,
    ) -> Watch<Result<U, InvalidValue>>
    where
        U: Clone + Send + Sync + 'static,
        E: Into<BoxError>,
        ConvertError: Into<BoxError>,
    {
        self.map(move |result| {
            let value = result.map_err(InvalidValue::new)?;
            convert(value).map_err(InvalidValue::new)
        })
    }

    /// Replaces each `Ok` value that `check` rejects with that error.
    pub fn validate<CheckError>(
        &self,
        check: impl Fn(&T) -> Result<(), CheckError> + Send + 'static,
    ) -> Watch<Result<T, InvalidValue>>
    where
        E: Into<BoxError>,
        CheckError: Into<BoxError>,
    {
        self.try_map(move |value| check(&value).map(|()| value))
    }

    /// Returns a watch of the latest `Ok` value, which is tracked even without readers. Each later error is logged as a
    /// warning, and counted in the metric `zk_invalid_values_total`.
    ///
    /// # Errors
    /// The current value, if it is an error. A process that starts on an invalid setting has no valid value to retain.
    ///
    /// ```
    /// let (sender, threads) = zk_recipes::Watch::channel("16".parse::<u32>());
    /// let threads = threads.validate(|count| if *count > 0 { Ok(()) } else { Err("must be positive") }).last_good()?;
    /// sender.send("0".parse());
    /// assert_eq!(threads.get(), 16);
    /// # Ok::<_, zk_recipes::Error>(())
    /// ```
    pub fn last_good(&self) -> Result<Watch<T>, E>
    where
        E: fmt::Display,
    {
        let (initial, mut cursor) = self.open_cursor();
        let report_error = |error: &E| {
            tracing::warn!(%error, "ignoring an invalid value, and retaining the last valid one");
            telemetry::INVALID_VALUES.increment(&[]);
        };
        Ok(Watch::derive([self], Timing::OnWrite, initial?, move |_| cursor.next()?.inspect_err(report_error).ok()))
    }
}
