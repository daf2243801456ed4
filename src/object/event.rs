//! The fields of a `v1` Event that this program reads.

use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    pub involved_object: InvolvedObject,
    pub source: EventSource,
    #[serde(rename = "type")]
    pub event_type: String,
    pub reason: String,
    pub message: String,
    /// RFC 3339 in UTC, so the text sorts chronologically.
    pub last_timestamp: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct InvolvedObject {
    pub uid: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct EventSource {
    pub component: String,
}

impl Event {
    /// Skips the items of `objects` that are not Events.
    pub fn parse_list(objects: &[Value]) -> Vec<Self> {
        objects.iter().filter_map(|object| Self::deserialize(object).ok()).collect()
    }
}
