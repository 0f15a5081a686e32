//! A service instance, in Curator's JSON format.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::lenient;
use crate::{Error, Result};

const CLASS_KEY: &str = "@class";
const STATUS_KEY: &str = "instance_status";
pub(super) const UP: &str = "UP";
pub(super) const OUT_OF_SERVICE: &str = "OUT_OF_SERVICE";

/// One instance of a service, in the stored format of Curator's `ServiceInstance`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServiceInstance {
    /// The service name.
    #[serde(default, deserialize_with = "lenient::parse_text")]
    pub name: String,
    /// The instance id, which is unique within the service. A random UUID by default.
    #[serde(default, deserialize_with = "lenient::parse_text")]
    pub id: String,
    /// The host name or IP address.
    #[serde(default, deserialize_with = "lenient::parse_optional_text")]
    pub address: Option<String>,
    /// The port. Also `None` if the stored number is not a valid port, such as -1.
    #[serde(default, deserialize_with = "lenient::parse_port")]
    pub port: Option<u16>,
    /// The TLS port.
    #[serde(default, deserialize_with = "lenient::parse_port")]
    pub ssl_port: Option<u16>,
    /// The [payload](Self::payload), as JSON. Null if there is none.
    #[serde(rename = "payload", default)]
    pub raw_payload: Value,
    /// The creation time, in milliseconds since the Unix epoch.
    #[serde(rename = "registrationTimeUTC", default, deserialize_with = "lenient::parse_integer")]
    pub registration_time: i64,
    /// `DYNAMIC` if this crate registered it. Curator also writes `DYNAMIC_SEQUENTIAL`, `STATIC` and `PERMANENT`.
    #[serde(default, deserialize_with = "lenient::parse_optional_text")]
    pub service_type: Option<String>,
    /// Curator's URI template, as JSON. Null if there is none.
    #[serde(default)]
    pub uri_spec: Value,
    /// Whether the instance may be selected. It is serialized only if false, because old readers fail on the field.
    #[serde(
        default = "default_enabled",
        deserialize_with = "lenient::parse_bool",
        skip_serializing_if = "bool::clone"
    )]
    pub enabled: bool,
}

fn default_enabled() -> bool {
    true
}

/// A payload type, which Java readers identify by its class name.
pub trait Payload: Serialize + DeserializeOwned {
    /// The Java class, such as `com.example.Details`. `None` for a type that Jackson stores without one, such as a
    /// string.
    const CLASS: Option<&'static str>;
}

impl Payload for String {
    const CLASS: Option<&'static str> = None;
}

/// The payload of Spring Cloud Zookeeper's instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpringPayload {
    /// The id of the application context.
    #[serde(default, deserialize_with = "lenient::parse_optional_text")]
    pub id: Option<String>,
    /// The application's name.
    #[serde(default, deserialize_with = "lenient::parse_optional_text")]
    pub name: Option<String>,
    /// The instance's metadata, such as `instance_status`.
    #[serde(default, deserialize_with = "lenient::parse_text_map")]
    pub metadata: BTreeMap<String, String>,
}

impl Payload for SpringPayload {
    const CLASS: Option<&'static str> = Some("org.springframework.cloud.zookeeper.discovery.ZookeeperInstance");
}

impl ServiceInstance {
    /// Returns an instance of the service `name` at `address` and `port`.
    pub fn new(name: impl Into<String>, address: impl Into<String>, port: u16) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            name: name.into(),
            id: uuid::Uuid::new_v4().to_string(),
            address: Some(address.into()),
            port: Some(port),
            ssl_port: None,
            raw_payload: Value::Null,
            registration_time: now.as_millis() as i64,
            service_type: Some("DYNAMIC".into()),
            uri_spec: Value::Null,
            enabled: true,
        }
    }

    /// Replaces the random id with `id`.
    #[must_use]
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Sets the payload. Every Java reader of the service needs its class: a reader without it fails on all instances.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `payload` cannot be serialized, or has a class and is not a JSON object or array.
    pub fn with_payload<P: Payload>(self, payload: &P) -> Result<Self> {
        let invalid = |reason: String| Error::InvalidArgument(format!("invalid `payload` for {}: {reason}", self.name));
        let mut raw_payload = serde_json::to_value(payload).map_err(|error| invalid(error.to_string()))?;
        match (P::CLASS, &mut raw_payload) {
            (None, _) => {}
            (Some(class), Value::Object(fields)) => {
                fields.insert(CLASS_KEY.into(), class.into());
            }
            // Jackson wraps an array, which has no field for the class.
            (Some(class), Value::Array(_)) => raw_payload = json!([class, raw_payload]),
            (Some(class), _) => return Err(invalid(format!("a {class} must be an object or an array"))),
        }
        Ok(Self { raw_payload, ..self })
    }

    /// Sets the payload and URI template that Spring Cloud Zookeeper would register. The status is `UP` unless
    /// `metadata` contains an `instance_status`.
    #[must_use]
    pub fn for_spring(self, metadata: impl IntoIterator<Item = (String, String)>) -> Self {
        let metadata: BTreeMap<_, _> = [(STATUS_KEY.into(), UP.into())].into_iter().chain(metadata).collect();
        let raw_payload =
            json!({ CLASS_KEY: SpringPayload::CLASS, "id": self.name, "name": self.name, "metadata": metadata });
        let parts = ["scheme", "://", "address", ":", "port"];
        let parts = parts.map(|part| json!({ "value": part, "variable": !part.starts_with(':') }));
        Self { raw_payload, uri_spec: json!({ "parts": parts }), ..self }
    }

    /// Returns the payload, or `None` if there is none, or if its class or structure does not match `P`.
    pub fn payload<P: Payload>(&self) -> Option<P> {
        let mut payload = self.raw_payload.clone();
        let class = match &mut payload {
            Value::Object(fields) => fields.remove(CLASS_KEY),
            Value::Array(wrapper) if P::CLASS.is_some() && wrapper.len() == 2 => {
                let class = wrapper.remove(0);
                payload = wrapper.remove(0);
                Some(class)
            }
            _ => None,
        };
        let payload = serde_json::from_value(payload).ok()?;
        let has_expected_class = class.as_ref().and_then(Value::as_str) == P::CLASS;
        has_expected_class.then_some(payload)
    }

    /// Returns `address:port` as in a URI, with an IPv6 address in brackets. Returns `None` if either is missing.
    pub fn get_authority(&self) -> Option<String> {
        let address = self.address.as_deref()?.trim();
        let port = self.port?;
        Some(match address.parse() {
            Ok(ip_address) => SocketAddr::new(ip_address, port).to_string(),
            Err(_) => format!("{address}:{port}"),
        })
    }

    /// Returns true if the instance is enabled and, if it has Spring's payload, its status is `UP` or absent.
    pub fn is_available(&self) -> bool {
        self.enabled && self.get_inactive_status().is_none()
    }

    /// Parses a node's data. As in Jackson, the last of duplicate keys wins, and anything after the object is ignored.
    pub(super) fn parse(data: &[u8]) -> Result<Self, serde_json::Error> {
        // Windows editors prepend a byte order mark.
        let text = crate::json::strip_byte_order_mark(data);
        let fields = serde_json::Map::deserialize(&mut serde_json::Deserializer::from_slice(text))?;
        serde_json::from_value(fields.into())
    }

    /// Returns Spring's `instance_status`, if Spring would not select the instance because of it.
    pub(super) fn get_inactive_status(&self) -> Option<String> {
        let status = lenient::convert_to_text(&self.raw_payload["metadata"][STATUS_KEY]).ok().flatten()?;
        let is_up = status.trim().is_empty() || status.eq_ignore_ascii_case(UP);
        (self.has_spring_payload() && !is_up).then_some(status)
    }

    /// Sets Spring's `instance_status`. Does nothing unless the payload is Spring's.
    pub(super) fn set_spring_status(&mut self, status: &str) {
        if !self.has_spring_payload() {
            return;
        }
        let metadata = &mut self.raw_payload["metadata"];
        if !metadata.is_object() {
            *metadata = json!({});
        }
        metadata[STATUS_KEY] = status.into();
    }

    fn has_spring_payload(&self) -> bool {
        self.raw_payload[CLASS_KEY].as_str() == SpringPayload::CLASS
    }
}
