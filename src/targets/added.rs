//! The annotation on a target that records the patched entries, and the writers that request each.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    admitted::AdmittedEntry, item_fingerprint::strip_indexes, location::TolerationList, managers::FieldManager,
};
use crate::{
    object::{Json, keys},
    settings::claim::Claim,
    toleration::Toleration,
};

/// The writer name that all runs of the `tolerate` command share. A deployer uses its lineage as its writer name.
pub const COMMAND_WRITER: &str = "tolerate";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AddedTolerations {
    #[serde(rename = "entries")]
    pub entries: Vec<AddedEntry>,
    /// The names of the lists that a patch has created. Such a list is removed when it becomes empty, because an empty
    /// list could override the owner's default.
    #[serde(rename = "created", skip_serializing_if = "BTreeSet::is_empty")]
    pub created_lists: BTreeSet<String>,
    /// The initial entries of each list that was absent or empty.
    #[serde(rename = "started", skip_serializing_if = "BTreeMap::is_empty")]
    pub initial_entries: BTreeMap<String, Vec<Toleration>>,
    /// The fingerprint, after the last edit, of each list whose name contains an index. If a list has no fingerprint,
    /// its index is assumed to be current.
    #[serde(rename = "fingerprints", skip_serializing_if = "BTreeMap::is_empty")]
    pub fingerprints: BTreeMap<String, String>,
    /// The field managers of each list before it was patched.
    #[serde(rename = "managers", skip_serializing_if = "BTreeMap::is_empty")]
    pub managers: BTreeMap<String, Vec<FieldManager>>,
    /// The claim of the deployer that last patched the object, by lineage.
    #[serde(rename = "deployers", skip_serializing_if = "BTreeMap::is_empty")]
    pub deployers: BTreeMap<String, Claim>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AddedEntry {
    #[serde(rename = "at")]
    pub list_name: String,
    #[serde(rename = "toleration")]
    pub toleration: Toleration,
    #[serde(rename = "writers")]
    pub writers: BTreeSet<String>,
    /// Whether a policy has also added the entry. The entry can then be in a list that the owner manages, although the
    /// owner never set the entry.
    #[serde(rename = "admitted", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_admitted: bool,
}

impl AddedTolerations {
    /// An unparsable annotation is treated as empty, so every entry is attributed to the owner and is retained.
    pub fn from_object(object: &Value) -> Self {
        object
            .get_annotation(keys::ADDED_ANNOTATION)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    /// Removes and returns the entries whose list item may have been replaced or moved. With `has_all_items`, also
    /// removes the entries at an index that no longer exists.
    pub fn remove_moved_entries(
        &mut self,
        object: &Value,
        lists: &[TolerationList],
        has_all_items: bool,
    ) -> Vec<AddedEntry> {
        let has_moved = |name: &String, recorded: &String| match lists.iter().find(|list| list.name == *name) {
            Some(list) => list.compute_fingerprint(object).as_ref() != Some(recorded),
            None => has_all_items && lists.iter().any(|list| strip_indexes(&list.name) == strip_indexes(name)),
        };
        let moved_list_names: Vec<String> = self
            .fingerprints
            .iter()
            .filter(|(name, fingerprint)| has_moved(name, fingerprint))
            .map(|(name, _)| name.clone())
            .collect();
        self.fingerprints.retain(|name, _| !moved_list_names.contains(name));
        self.created_lists.retain(|name| !moved_list_names.contains(name));
        self.initial_entries.retain(|name, _| !moved_list_names.contains(name));
        let (removed, retained) = std::mem::take(&mut self.entries)
            .into_iter()
            .partition(|entry| moved_list_names.contains(&entry.list_name));
        self.entries = retained;
        removed
    }

    pub fn write_annotation(mut self, object: &mut Value) {
        let entries = &self.entries;
        self.deployers.retain(|lineage, _| entries.iter().any(|entry| entry.writers.contains(lineage)));
        self.created_lists.retain(|name| entries.iter().any(|entry| entry.list_name == *name));
        self.initial_entries.retain(|name, _| entries.iter().any(|entry| entry.list_name == *name));
        self.fingerprints.retain(|name, _| entries.iter().any(|entry| entry.list_name == *name));
        self.managers.retain(|name, _| entries.iter().any(|entry| entry.list_name == *name));
        match serde_json::to_string(&self) {
            Ok(text) if !self.entries.is_empty() => object.set_annotation(keys::ADDED_ANNOTATION, &text),
            _ => {
                object.remove_path(&["metadata", "annotations", keys::ADDED_ANNOTATION]);
            }
        }
    }
}

/// Returns the claims of the deployers that have added tolerations to `object`, by patch or through a policy.
pub fn list_deployers(object: &Value) -> Vec<Claim> {
    let admitted = AdmittedEntry::list_from_object(object).into_iter().filter_map(|(_, admitted)| admitted.deployer);
    let mut claims_by_lineage: BTreeMap<String, Claim> = admitted.map(|claim| (claim.lineage.clone(), claim)).collect();
    claims_by_lineage.extend(
        AddedTolerations::from_object(object).deployers.into_values().map(|claim| (claim.lineage.clone(), claim)),
    );
    claims_by_lineage.into_values().collect()
}
