//! The owner of an object: an ownerReference, or the tool or field manager that writes the object.

mod detection;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::detection::{HelmRelease, Owner, is_owner_marker};
use super::{Json, parse_api_group};

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl OwnerReference {
    /// Omits `controller`, and omits `blockOwnerDeletion`, which requires permission to update the owner's finalizers.
    pub fn new(api_version: &str, kind: &str, name: &str, uid: &str) -> Self {
        let [api_version, kind, name, uid] = [api_version, kind, name, uid].map(str::to_owned);
        Self { api_version, kind, name, uid, controller: None, block_owner_deletion: None }
    }

    pub fn from_owner(owner: &Value) -> Self {
        Self::new(owner.get_api_version(), owner.get_kind(), owner.get_name(), owner.get_metadata("uid").as_text())
    }

    pub fn list_from_object(object: &Value) -> Vec<Self> {
        object
            .get_metadata("ownerReferences")
            .as_items()
            .iter()
            .filter_map(|owner| Self::deserialize(owner).ok())
            .collect()
    }

    /// Returns the reference with `controller: true`, of which an object has at most one.
    pub fn find_controller(object: &Value) -> Option<Self> {
        Self::list_from_object(object).into_iter().find(|reference| reference.controller == Some(true))
    }

    pub fn is_kind(&self, group: &str, kind: &str) -> bool {
        self.kind == kind && parse_api_group(&self.api_version) == group
    }

    pub fn is_csv(&self) -> bool {
        self.is_kind("operators.coreos.com", "ClusterServiceVersion")
    }
}
