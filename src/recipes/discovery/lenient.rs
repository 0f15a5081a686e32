//! Deserializers that convert JSON values as Jackson does by default, for the fields that Java clients write.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Converts a scalar to text, and null to `None`.
pub(super) fn convert_to_text(value: &Value) -> Result<Option<String>, String> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone())),
        Value::Bool(_) | Value::Number(_) => Ok(Some(value.to_string())),
        Value::Array(_) | Value::Object(_) => Err(format!("expected a string, got {value}")),
    }
}

pub(super) fn parse_optional_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    convert_to_text(&Value::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub(super) fn parse_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    parse_optional_text(deserializer).map(Option::unwrap_or_default)
}

/// Omits the keys whose value is null.
pub(super) fn parse_text_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    let mut map = BTreeMap::new();
    for (key, value) in Option::<BTreeMap<String, Value>>::deserialize(deserializer)?.unwrap_or_default() {
        if let Some(text) = convert_to_text(&value).map_err(D::Error::custom)? {
            map.insert(key, text);
        }
    }
    Ok(map)
}

fn parse_optional_integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let integer = match &value {
        Value::Null => return Ok(None),
        Value::String(text) if matches!(text.trim(), "" | "null") => return Ok(None),
        Value::String(text) => text.trim().parse().ok(),
        Value::Number(number) => number.as_i64().or_else(|| number.as_f64().map(|float| float as i64)),
        _ => None,
    };
    integer.map(Some).ok_or_else(|| D::Error::custom(format!("expected an integer, got {value}")))
}

pub(super) fn parse_integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    parse_optional_integer(deserializer).map(Option::unwrap_or_default)
}

/// Returns `None` for a number that is not a valid port, such as the -1 with which Druid marks an unused port.
pub(super) fn parse_port<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u16>, D::Error> {
    Ok(parse_optional_integer(deserializer)?.and_then(|number| number.try_into().ok()))
}

pub(super) fn parse_bool<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let parsed = match &value {
        Value::Null => Some(false),
        Value::Bool(flag) => Some(*flag),
        Value::Number(number) => number.as_i64().map(|number| number != 0),
        Value::String(text) => match text.trim() {
            "true" | "True" | "TRUE" => Some(true),
            "false" | "False" | "FALSE" | "null" | "" => Some(false),
            _ => None,
        },
        _ => None,
    };
    parsed.ok_or_else(|| D::Error::custom(format!("expected a boolean, got {value}")))
}
