//! Restores the previous field managers of a toleration list.
//!
//! A patch makes this program the field manager of the patched list. The owner's next non-forced server-side apply of a
//! different value, as in `helm upgrade`, would then fail with a conflict.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{added::AddedTolerations, location::TolerationList};
use crate::object::{
    Json, keys,
    managed_fields::{FieldSet, ManagedFieldsEntry, Operation},
    path::FieldPath,
};

/// Identifies an entry of `managedFields`. Stored in [`AddedTolerations::managers`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FieldManager {
    #[serde(rename = "manager")]
    name: String,
    #[serde(rename = "operation")]
    operation: Operation,
    #[serde(rename = "apiVersion")]
    api_version: String,
}

impl FieldManager {
    fn from_entry(entry: ManagedFieldsEntry) -> Option<Self> {
        Some(Self { name: entry.manager, operation: entry.operation?, api_version: entry.api_version })
    }

    fn to_entry(&self, path: &[&str]) -> ManagedFieldsEntry {
        let mut fields = FieldSet::default();
        fields.insert_path(path, FieldSet::default());
        ManagedFieldsEntry::new(&self.name, self.operation, &self.api_version, fields)
    }
}

/// Returns the `managedFields` entries of `object` that own the field at `path` or one of its children.
fn list_owning_entries(object: &Value, path: &[&str]) -> Vec<ManagedFieldsEntry> {
    let mut entries = ManagedFieldsEntry::list_from_object(object);
    entries.retain(|entry| entry.fields.contains_path(path));
    entries
}

fn list_foreign_entries(object: &Value, path: &[&str]) -> Vec<ManagedFieldsEntry> {
    let mut entries = list_owning_entries(object, path);
    entries.retain(|entry| !entry.is_own_update());
    entries
}

pub fn is_managed_by_own_patch(object: &Value, list: &TolerationList) -> bool {
    let Some(path) = list.get_path_keys() else { return false };
    list_owning_entries(object, &path).iter().any(ManagedFieldsEntry::is_own_update)
}

/// Whether another field manager has applied the current value of the entire `list`. Ignores a manager that also
/// applies [`keys::ADDED_ANNOTATION`], because that manager applies a copy of the live object.
pub fn is_applied_by_owner(object: &Value, list: &TolerationList) -> bool {
    let Some(path) = list.get_path_keys() else { return false };
    ManagedFieldsEntry::list_from_object(object).iter().any(|entry| {
        entry.is_apply()
            && entry.fields.get_path(&path).is_some_and(FieldSet::is_empty)
            && !entry.fields.contains_path(&["metadata", "annotations", keys::ADDED_ANNOTATION])
    })
}

/// Whether the source from which Helm or a GitOps tool writes `object` sets the list at `path`. A patch of any other list
/// outlasts the tool's next write.
pub fn is_set_by_source(object: &Value, path: &FieldPath) -> bool {
    let keys = path.get_leading_keys();
    let last_applied =
        object.get_annotation(keys::LAST_APPLIED_ANNOTATION).and_then(|text| serde_json::from_str::<Value>(text).ok());
    let mut entries = list_owning_entries(object, &keys);
    let previous_managers = AddedTolerations::from_object(object).managers.remove(&path.to_string());
    entries.extend(previous_managers.iter().flatten().map(|manager| manager.to_entry(&keys)));
    // A list without a manager is inside an atomic field, or is in a dump without `managedFields`.
    last_applied.is_some_and(|manifest| !manifest.get_path(&keys).is_null())
        || entries.iter().any(ManagedFieldsEntry::is_controller)
        || (entries.is_empty() && !object.get_path(&keys).is_null())
}

/// Whether the list at `path` was last changed by a person or by this program, so that it can differ from its source.
pub fn is_patched(object: &Value, path: &FieldPath) -> bool {
    let entries = list_owning_entries(object, &path.get_leading_keys());
    !entries.is_empty() && !entries.iter().any(ManagedFieldsEntry::is_controller)
}

pub fn list_foreign_managers(object: &Value, list: &TolerationList) -> Vec<FieldManager> {
    let Some(path) = list.get_path_keys() else { return Vec::new() };
    list_foreign_entries(object, &path).into_iter().filter_map(FieldManager::from_entry).collect()
}

/// Returns `object` with each of `lists` that this program's patch owns transferred to its previous field managers. The
/// previous managers come from the `managedFields` of `before`, or else from its [`AddedTolerations::managers`].
pub fn restore_managers(object: &Value, before: &Value, lists: &[TolerationList]) -> Value {
    let original_entries = ManagedFieldsEntry::list_from_object(object);
    let mut entries = original_entries.clone();
    let recorded_managers = AddedTolerations::from_object(before).managers;
    for list in lists.iter().filter(|list| is_managed_by_own_patch(object, list)) {
        let Some(path) = list.get_path_keys() else { continue };
        release_path(&mut entries, &path);
        let mut previous_entries = list_foreign_entries(before, &path);
        if previous_entries.is_empty()
            && let Some(managers) = recorded_managers.get(&list.name)
        {
            previous_entries = managers.iter().map(|manager| manager.to_entry(&path)).collect();
        }
        for previous in previous_entries {
            match entries.iter_mut().find(|entry| entry.has_same_identity(&previous)) {
                Some(entry) => entry.fields.insert_path(&path, FieldSet::default()),
                // The API server drops the entry of a manager that has lost its only field.
                None => entries.push(previous),
            }
        }
    }
    let mut result = object.clone();
    if entries != original_entries {
        result.set_path(&["metadata", "managedFields"], json!(entries));
    }
    result
}

/// Removes `path` from the `Update` entries of this program.
fn release_path(entries: &mut Vec<ManagedFieldsEntry>, path: &[&str]) {
    for entry in entries.iter_mut().filter(|entry| entry.is_own_update()) {
        entry.fields.remove_path(path);
        // A parent without children would be read as a leaf.
        for length in (1..path.len()).rev() {
            if !entry.fields.get_path(&path[..length]).is_some_and(FieldSet::has_children) {
                entry.fields.remove_path(&path[..length]);
            }
        }
    }
    entries.retain(|entry| !entry.is_own_update() || entry.fields.has_children());
}
