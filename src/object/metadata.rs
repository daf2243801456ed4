//! The fields of `metadata` that describe the lifecycle of a live object.

use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LiveMetadata {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// RFC 3339.
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub finalizers: Vec<String>,
}

impl LiveMetadata {
    /// Every field is empty if `object` was not read from the API server.
    pub fn from_object(object: &Value) -> Self {
        Self::deserialize(&object["metadata"]).unwrap_or_default()
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// Parses an RFC 3339 timestamp to seconds since the Unix epoch.
pub fn parse_timestamp(text: &str) -> Option<i64> {
    text.parse::<k8s_openapi::jiff::Timestamp>().ok().map(k8s_openapi::jiff::Timestamp::as_second)
}
