//! The annotation on a target that records an entry added by a policy. An unrecorded entry belongs to the owner.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{added::COMMAND_WRITER, request::TolerationRequest};
use crate::{
    object::{Json, compute_short_digest, keys},
    settings::claim::Claim,
    toleration::Toleration,
};

/// Each entry has a separate annotation, because CEL expressions cannot edit JSON text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AdmittedEntry {
    #[serde(rename = "toleration")]
    pub toleration: Toleration,
    #[serde(rename = "policy")]
    pub policy: String,
    /// The `tolerate` arguments that select the policy's objects.
    #[serde(rename = "objects", default)]
    pub object_arguments: Vec<String>,
    /// `None` for the `tolerate` command.
    #[serde(rename = "deployer", default, skip_serializing_if = "Option::is_none")]
    pub deployer: Option<Claim>,
}

impl AdmittedEntry {
    /// Returns each entry with the key of its annotation.
    pub fn list_from_object(object: &Value) -> Vec<(String, Self)> {
        let annotations = object
            .get_metadata("annotations")
            .iter_fields()
            .filter(|(key, _)| key.starts_with(keys::ADMITTED_ANNOTATION_PREFIX));
        annotations.filter_map(|(key, text)| Some((key.clone(), serde_json::from_str(text.as_text()).ok()?))).collect()
    }

    /// Returns the entries that policies added during admission: present in the response `stored`, but not in the
    /// request body `sent`.
    pub fn list_added_by_admission(sent: &Value, stored: &Value) -> Vec<Self> {
        let entries = Self::list_from_object(stored).into_iter();
        entries.filter(|(key, _)| sent.get_annotation(key).is_none()).map(|(_, admitted)| admitted).collect()
    }

    pub fn get_writer(&self) -> &str {
        self.deployer.as_ref().map_or(COMMAND_WRITER, |claim| &claim.lineage)
    }

    pub fn is_written_for(&self, request: &TolerationRequest) -> bool {
        request.is_own_writer(self.get_writer(), self.deployer.as_ref())
    }

    /// Returns the annotation's key and value.
    pub fn to_annotation(&self) -> (String, String) {
        let digest = compute_short_digest(format!("{} {}", self.policy, self.toleration));
        (format!("{}{digest}", keys::ADMITTED_ANNOTATION_PREFIX), serde_json::to_string(self).unwrap_or_default())
    }
}
