//! Layering the JSON documents of several nodes.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::Watch;
use super::decode::{DecodeError, get_decodable_data};
use crate::cache::snapshot::Snapshot;
use crate::json::strip_byte_order_mark;
use crate::path::ZkPath;

/// The number of nodes that an error message lists.
const MAX_LISTED_LAYERS: usize = 8;

struct Layer<'a> {
    path: &'a ZkPath,
    document: Value,
}

impl Watch<Vec<Snapshot>> {
    /// Applies each node's JSON to that of the earlier nodes as a [JSON Merge Patch], and deserializes the result.
    ///
    /// Objects are merged recursively, `null` removes a field, and any other value replaces the earlier one. A node
    /// that is absent or blank is skipped, and without any other the result is `{}`. An error names the field, and the
    /// last node that sets it. To detect misspelled fields, give `T` the attribute `#[serde(deny_unknown_fields)]`.
    ///
    /// As with [`decode`](Watch::decode), an outage produces no new value.
    ///
    /// [JSON Merge Patch]: https://www.rfc-editor.org/rfc/rfc7396
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = zk_recipes_testkit::Cluster::single().await?;
    /// # let zk = zk_recipes::Framework::builder(server.connect_string()).connect().await?;
    /// #[derive(Clone, serde::Deserialize)]
    /// struct Config {
    ///     threads: u32,
    ///     port: u16,
    /// }
    ///
    /// zk.create("/defaults").data(r#"{"threads": 4, "port": 80}"#).await?;
    /// zk.create("/host").data(r#"{"threads": 16}"#).await?;
    /// let layers = zk.multi_node_cache(["/defaults", "/tenant", "/host"]).await?;
    /// let config = layers.merge_json::<Config>().last_good()?;
    /// assert_eq!((config.get().threads, config.get().port), (16, 80));
    /// # Ok(()) }
    /// ```
    pub fn merge_json<T: DeserializeOwned + Clone + Send + Sync + 'static>(&self) -> Watch<Result<T, DecodeError>> {
        self.without_stale_flag().map(|nodes| merge_nodes(&nodes))
    }
}

fn merge_nodes<T: DeserializeOwned>(nodes: &[Snapshot]) -> Result<T, DecodeError> {
    let mut layers = Vec::new();
    for node in nodes {
        layers.extend(parse_layer(node)?);
    }
    let mut merged = Value::Object(serde_json::Map::new());
    for layer in &layers {
        json_patch::merge(&mut merged, &layer.document);
    }
    serde_path_to_error::deserialize(&merged).map_err(|error| {
        if layers.is_empty() {
            let path = nodes.first().map_or_else(ZkPath::root, |node| node.path().clone());
            return DecodeError::invalid(&path, format!("{error}, and no layer has data"));
        }
        build_field_error(&error, &merged, &layers)
    })
}

/// Returns `None` if `node` is absent or blank.
fn parse_layer(node: &Snapshot) -> Result<Option<Layer<'_>>, DecodeError> {
    let path = node.path();
    let text = strip_byte_order_mark(get_decodable_data(node)?.unwrap_or_default());
    if text.trim_ascii().is_empty() {
        return Ok(None);
    }
    let document = serde_json::from_slice(text).map_err(|error| DecodeError::invalid(path, error))?;
    Ok(Some(Layer { path, document }))
}

/// Attributes `error` to the last of `layers` that sets its field. If that field is an object, as for a missing field,
/// any layer that sets it may be the cause, so the message lists them.
fn build_field_error(
    error: &serde_path_to_error::Error<serde_json::Error>,
    merged: &Value,
    layers: &[Layer],
) -> DecodeError {
    let mut field = merged;
    let mut sources: Vec<_> = layers.iter().map(|layer| (layer.path, &layer.document)).collect();
    for segment in error.path() {
        // An array is never merged, so the layer that sets it also sets its elements.
        let (Segment::Map { key } | Segment::Enum { variant: key }) = segment else { break };
        let Some(child) = field.get(key) else { break };
        field = child;
        sources = sources.into_iter().filter_map(|(path, value)| Some((path, value.get(key)?))).collect();
    }
    let mut message = error.inner().to_string();
    if error.path().iter().next().is_some() {
        message = format!("field `{}`: {message}", error.path());
    }
    if field.is_object() && sources.len() > 1 {
        let unlisted_count = sources.len().saturating_sub(MAX_LISTED_LAYERS);
        let mut paths: Vec<_> = sources[unlisted_count..].iter().map(|(path, _)| path.as_str()).collect();
        if unlisted_count > 0 {
            paths.insert(0, "...");
        }
        message = format!("{message} (merged from {})", paths.join(", "));
    }
    let path = sources.last().map_or_else(ZkPath::root, |(path, _)| (*path).clone());
    DecodeError::invalid(&path, message)
}
