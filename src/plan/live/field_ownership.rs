//! Drift detection and take-over, both based on `managedFields`.
//!
//! Comparing a manifest with the live object would report false drift, because the API server normalizes values and
//! sets defaults. Only the fields that the sidecar owns are therefore compared.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::data_keys::{DATA_FIELDS, DataKeys};
use crate::object::{
    Json, ObjectId, compute_hash, keys,
    kinds::is_builtin_group,
    managed_fields::{FieldSet, ManagedFieldsEntry, Operation, PathElement},
    pod,
};

/// Field managers that are always taken over. Names match exactly: taking over `kubectl-rollout` would restart the
/// pods.
const LEGACY_MANAGERS: [&str; 2] = ["kubectl-client-side-apply", "before-first-apply"];

/// Fields that other controllers maintain. They are not taken over from a restore, which assigns all fields to one
/// field manager.
const RESTORE_EXCLUDED_FIELDS: [&str; 9] = [
    "kubectl.kubernetes.io/restartedAt",
    "deployment.kubernetes.io/revision",
    "toleration-propagator/paused",
    "caBundle",
    "finalizers",
    "ownerReferences",
    "replicas",
    "secrets",
    "status",
];

/// Substrings of the names of platform field managers. Taking over their fields would cause a write loop.
const PLATFORM_MANAGERS: [&str; 10] = [
    "openshift",
    "kube-",
    "clusterrole-aggregation",
    "service-ca",
    "cert-manager",
    "cainjector",
    "cluster-policy",
    "pod-security",
    "operator-controller",
    "operatorframework",
];

const LAST_APPLIED_PATH: [&str; 3] = ["metadata", "annotations", keys::LAST_APPLIED_ANNOTATION];

/// Selects the fields of other managers that are moved into the sidecar's `managedFields` entry.
#[derive(Debug, Clone, Copy)]
pub struct TakeOver<'a> {
    /// The values of `--take-over`.
    pub managers: &'a [String],
    /// For a Secret or ConfigMap, only the keys in `data_keys.written` are moved.
    pub data_keys: &'a DataKeys,
}

/// Also true for the sidecar's own `Update` entries, whose fields an apply would otherwise never remove.
fn is_take_over_entry(entry: &ManagedFieldsEntry, take_over: &[String]) -> bool {
    entry.is_own() || LEGACY_MANAGERS.contains(&entry.manager.as_str()) || take_over.contains(&entry.manager)
}

/// Whether `entry` owns [`keys::MANAGED_LABEL`] and a field outside `metadata`. Such a manager has written a copy of
/// the object, as a restore does.
fn is_restore_entry(entry: &ManagedFieldsEntry) -> bool {
    entry.fields.contains_path(&["metadata", "labels", keys::MANAGED_LABEL]) && entry.fields.iter_children().count() > 1
}

/// Moves the keys whose values this installation wrote from `field_set` to the returned set.
fn extract_written_keys(field_set: &mut FieldSet, data_keys: &DataKeys) -> FieldSet {
    let mut extracted = FieldSet::default();
    for field in DATA_FIELDS {
        for key in data_keys.written.keys() {
            if let Some(child) = field_set.remove_path(&[field, key]) {
                extracted.insert_path(&[field, key], child);
            }
        }
        if !field_set.get_path(&[field]).is_some_and(FieldSet::has_children) {
            field_set.remove_path(&[field]);
        }
    }
    extracted
}

/// Moves [`DATA_FIELDS`] from `field_set` to the returned set, together with the `last-applied-configuration`
/// annotation, which `kubectl apply` needs to update those fields later.
fn extract_all_keys(field_set: &mut FieldSet) -> FieldSet {
    let mut extracted = FieldSet::default();
    for field in ["data", "binaryData", "stringData"] {
        if let Some(child) = field_set.remove_path(&[field]) {
            extracted.insert_path(&[field], child);
        }
    }
    if !extracted.is_empty()
        && let Some(child) = field_set.remove_path(&LAST_APPLIED_PATH)
    {
        extracted.insert_path(&LAST_APPLIED_PATH, child);
        for parent in [&LAST_APPLIED_PATH[..2], &LAST_APPLIED_PATH[..1]] {
            if field_set.get_path(parent).is_some_and(FieldSet::is_empty) {
                field_set.remove_path(parent);
            }
        }
    }
    extracted
}

/// An object's `managedFields`, split for a take-over. One entry can have a part in both `taken` and `remaining`.
#[derive(Default)]
struct PartitionedEntries {
    /// The sidecar's `Apply` entry.
    applied: Vec<ManagedFieldsEntry>,
    taken: Vec<ManagedFieldsEntry>,
    remaining: Vec<ManagedFieldsEntry>,
}

fn partition_entries(
    object: &Value,
    managed_fields: Vec<ManagedFieldsEntry>,
    take_over: TakeOver<'_>,
) -> PartitionedEntries {
    let id = ObjectId::from_object(object);
    // The fields that the sidecar set before a restore are unknown, so none is taken over if the object may contain
    // foreign data.
    let may_contain_data = id.is_secret() || id.has_dependent_data() || !is_builtin_group(&id.group);
    let mut entries = PartitionedEntries::default();
    for mut entry in managed_fields {
        if entry.is_own_apply() {
            entries.applied.push(entry);
            continue;
        }
        let is_selected_manager = is_take_over_entry(&entry, take_over.managers);
        if entry.subresource.is_some() || !(is_selected_manager || is_restore_entry(&entry)) {
            entries.remaining.push(entry);
            continue;
        }
        let mut taken = std::mem::take(&mut entry.fields);
        let written_keys = extract_written_keys(&mut taken, take_over.data_keys);
        let mut remaining = if id.has_data_keys() { extract_all_keys(&mut taken) } else { FieldSet::default() };
        if !is_selected_manager && may_contain_data {
            remaining.merge_set(std::mem::take(&mut taken));
        } else if !is_selected_manager {
            remaining.merge_set(taken.extract_named_fields(&RESTORE_EXCLUDED_FIELDS));
        }
        taken.merge_set(written_keys);
        for (fields, destination) in [(taken, &mut entries.taken), (remaining, &mut entries.remaining)] {
            if !fields.is_empty() {
                let mut part = entry.clone();
                part.fields = fields;
                destination.push(part);
            }
        }
    }
    entries
}

/// Whether `entries` show that the sidecar wrote the current value of `key` in the map `field`.
pub fn is_key_applied_by_sidecar(entries: &[ManagedFieldsEntry], field: &str, key: &str) -> bool {
    entries.iter().any(|entry| entry.is_own_apply() && entry.fields.contains_path(&[field, key]))
        && !has_other_key_manager(entries, "stringData", key)
}

pub fn has_other_key_manager(entries: &[ManagedFieldsEntry], field: &str, key: &str) -> bool {
    entries.iter().any(|entry| is_foreign_entry(entry) && entry.fields.contains_path(&[field, key]))
}

pub fn is_written_by_sidecar(object: &Value) -> bool {
    ManagedFieldsEntry::list_from_object(object).iter().any(ManagedFieldsEntry::is_own)
}

/// Changes when a field that the sidecar applied is changed, removed or taken by another manager.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Separate from `other_fields_hash`, because repairing the pod template restarts pods.
    #[serde(rename = "template")]
    pub template_hash: u64,
    /// Separate from `other_fields_hash`, because an autoscaler may own `spec.replicas`.
    #[serde(rename = "replicas")]
    pub replicas: Option<i64>,
    #[serde(rename = "rest")]
    pub other_fields_hash: u64,
}

impl Fingerprint {
    /// `managed_fields` are those of `object`.
    pub fn from_object(object: &Value, managed_fields: &[ManagedFieldsEntry]) -> Self {
        let is_workload = pod::get_template_path(&ObjectId::from_object(object)).is_some();
        let mut template_text = String::new();
        let mut other_text = String::new();
        for entry in managed_fields.iter().filter(|entry| entry.is_own_apply()) {
            for (element, child) in entry.fields.iter_children() {
                if element.as_field() != Some("spec") || child.is_empty() {
                    append_canonical_text(element, child, object, &mut other_text);
                    continue;
                }
                for (element, child) in child.iter_children() {
                    let text = match element.as_field() {
                        Some("replicas") => continue,
                        Some("template") if is_workload => &mut template_text,
                        _ => &mut other_text,
                    };
                    append_canonical_text(element, child, &object["spec"], text);
                }
            }
        }
        Self {
            template_hash: compute_hash(template_text),
            replicas: object["spec"]["replicas"].as_i64(),
            other_fields_hash: compute_hash(other_text),
        }
    }
}

/// Appends to `text` a line of JSON for `element`, and for each element and leaf value in its `field_set`.
fn append_canonical_text(element: &PathElement, field_set: &FieldSet, parent: &Value, text: &mut String) {
    // The garbage collector removes the ownerReference of a previous deployer, which is not drift.
    if element.as_field() == Some("ownerReferences") {
        return;
    }
    text.push_str(&serde_json::to_string(&element.to_string()).unwrap_or_default());
    text.push_str(":\n");
    let value = element.get_value(parent);
    for (element, child) in field_set.iter_children() {
        append_canonical_text(element, child, value, text);
    }
    // An applied `{}` is also a leaf. Its value is skipped, because other managers may add fields to that map.
    if field_set.is_empty() && !value.is_object() {
        let mut sorted_value = value.clone();
        sorted_value.sort_all_objects();
        text.push_str(&serde_json::to_string(&sorted_value).unwrap_or_default());
        text.push('\n');
    }
}

/// Returns `managedFields` with every taken-over field moved into the sidecar's entry, so that the next apply removes
/// the fields that it omits. Returns `None` if no field has to be moved.
pub fn build_take_over_entries(
    object: &Value,
    managed_fields: Vec<ManagedFieldsEntry>,
    take_over: TakeOver<'_>,
) -> Option<Value> {
    let PartitionedEntries { applied, taken, mut remaining } = partition_entries(object, managed_fields, take_over);
    let api_version = &applied.first().unwrap_or(taken.first()?).api_version;
    let fields = FieldSet::from_entries(taken.iter().chain(applied.first()));
    remaining.insert(0, ManagedFieldsEntry::new(keys::PROGRAM_NAME, Operation::Apply, api_version, fields));
    Some(json!(remaining))
}

/// Returns the fields that other managers still own after the take-over.
pub fn get_foreign_fields(object: &Value, managers: &[String]) -> FieldSet {
    let entries = partition_entries(
        object,
        ManagedFieldsEntry::list_from_object(object),
        TakeOver { managers, data_keys: &DataKeys::default() },
    );
    FieldSet::from_entries(&entries.remaining)
}

/// Returns `object` without the fields that the take-over removes: those that only taken-over managers own.
pub fn simulate_take_over(object: &Value, take_over: TakeOver<'_>) -> Value {
    let PartitionedEntries { applied, taken, remaining } =
        partition_entries(object, ManagedFieldsEntry::list_from_object(object), take_over);
    let retained = FieldSet::from_entries(remaining.iter().chain(&applied));
    let mut result = object.clone();
    remove_fields(&mut result, &FieldSet::from_entries(&taken), Some(&retained));
    result
}

/// Removes from `value` each field and item that is in `taken` and not in `retained`.
fn remove_fields(value: &mut Value, taken: &FieldSet, retained: Option<&FieldSet>) {
    for (element, child) in taken.iter_children() {
        let retained = retained.and_then(|set| set.get_element(element));
        let is_removed = retained.is_none() && (child.is_empty() || child.get_element(&PathElement::Itself).is_some());
        if let Some(name) = element.as_field() {
            if is_removed {
                value.remove_path(&[name]);
            } else if let Some(field) = value.get_mut(name) {
                remove_fields(field, child, retained);
            }
        } else if let Some(index) = element.find_item_index(value)
            && let Some(items) = value.as_array_mut()
        {
            if is_removed {
                items.remove(index);
            } else {
                remove_fields(&mut items[index], child, retained);
            }
        }
    }
}

fn is_foreign_entry(entry: &ManagedFieldsEntry) -> bool {
    !entry.is_own() && entry.subresource.as_deref() != Some("status")
}

/// Lists the other `Apply` field managers, any of which may belong to a previous deployer.
pub fn list_foreign_appliers(object: &Value, managed_fields: &[ManagedFieldsEntry]) -> Vec<String> {
    let has_data_keys = ObjectId::from_object(object).has_data_keys();
    let mut managers = Vec::new();
    for entry in managed_fields {
        if entry.is_own() || !entry.is_apply() || entry.subresource.is_some() {
            continue;
        }
        let mut entry = entry.clone();
        // `--take-over` does not apply to keys, so a manager that has only keys is not reported.
        let has_only_keys = has_data_keys && !extract_all_keys(&mut entry.fields).is_empty() && entry.fields.is_empty();
        if !has_only_keys && !PLATFORM_MANAGERS.iter().any(|substring| entry.manager.contains(substring)) {
            managers.push(entry.manager);
        }
    }
    managers
}

/// Returns the foreign field manager with the latest write. A manager that only removes fields has no entry.
pub fn find_last_editor(managed_fields: &[ManagedFieldsEntry]) -> Option<String> {
    let entries = managed_fields.iter().filter(|entry| is_foreign_entry(entry));
    entries.max_by(|left, right| left.time.cmp(&right.time)).map(|entry| entry.manager.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_hashes_the_stored_text_format_in_the_api_server_order() {
        let fields = json!({"f:metadata": {"f:labels": {".": {}}, "f:ownerReferences": {}},
            "f:spec": {"f:replicas": {}, "f:selector": {}, "f:template": {"f:ports": {
                r#"k:{"port":9}"#: {".": {}, "f:port": {}}, r#"k:{"port":10}"#: {"f:port": {}}}}}});
        let object = json!({"apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"managedFields": [{"manager": keys::PROGRAM_NAME, "operation": "Apply", "fieldsV1": fields}]},
            "spec": {"replicas": 2, "selector": {"a": "b"}, "template": {"ports": [{"port": 10}, {"port": 9}]}}});
        let template_text = r#""f:template":
"f:ports":
"k:{\"port\":9}":
"f:port":
9
"k:{\"port\":10}":
"f:port":
10
"#;
        let expected = Fingerprint {
            template_hash: compute_hash(template_text),
            replicas: Some(2),
            other_fields_hash: compute_hash("\"f:metadata\":\n\"f:labels\":\n\"f:selector\":\n"),
        };
        assert_eq!(Fingerprint::from_object(&object, &ManagedFieldsEntry::list_from_object(&object)), expected);
    }
}
