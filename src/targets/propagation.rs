//! Predicts how an owner propagates an edit of its setting to a DaemonSet.

use serde_json::Value;

use super::{
    added::AddedTolerations,
    edit::{TargetEdit, contains_ignoring_seconds},
    policy::get_pod_tolerations,
};
use crate::{
    object::{Json, pod},
    toleration::Toleration,
};

/// Returns `daemon_set` after `owner` has propagated `edit` to it, or `None` if it would not change.
///
/// A list is assumed to apply to every DaemonSet that has all of its current entries. Initial entries are ignored,
/// because they represent the owner's built-in tolerations.
pub fn predict_propagation(owner: &Value, edit: &TargetEdit, daemon_set: &Value) -> Option<Value> {
    let updated_owner = edit.updated_object.as_ref()?;
    let records = [owner, updated_owner].map(AddedTolerations::from_object);
    let current = get_pod_tolerations(daemon_set);
    let mut predicted = current.clone();
    for (list, _) in &edit.changed_lists {
        let [before, after] = [owner, updated_owner].map(|object| list.read_tolerations(object).unwrap_or_default());
        if !before.iter().all(|entry| entry.is_effective_in(&current) || contains_ignoring_seconds(&current, entry)) {
            continue;
        }
        let is_initial = |entry: &Toleration| {
            records.iter().filter_map(|added| added.initial_entries.get(&list.name)).any(|list| list.contains(entry))
        };
        predicted.retain(|entry| !before.contains(entry) || after.contains(entry) || is_initial(entry));
        for entry in after {
            if !before.contains(&entry) && !predicted.contains(&entry) && !is_initial(&entry) {
                predicted.push(entry);
            }
        }
    }
    if predicted == current {
        return None;
    }
    let mut updated = daemon_set.clone();
    pod::get_spec_mut(&mut updated)?.set_path(&["tolerations"], Toleration::to_list(&predicted));
    Some(updated)
}
