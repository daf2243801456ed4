//! Determines which keys of a Secret or ConfigMap an apply may remove, and which it must retain.

use std::collections::BTreeSet;

use serde_json::Value;

use super::shared_fields;
use crate::{
    object::{Json, keys, managed_fields::ManagedFieldsEntry},
    plan::live::{
        data_keys::{DATA_FIELDS, DataKeys, compute_digest, iter_entries, join_digests},
        field_ownership,
    },
};

pub fn has_empty_value(object: &Value) -> bool {
    iter_entries(object).any(|(_, _, value)| shared_fields::is_empty(value))
}

/// Edits `body`, the Secret or ConfigMap to apply, so that the apply loses no value that must be retained.
///
/// `live` is null if the object is absent, or has only keys that `body` may overwrite or remove. `placeholder_keys`
/// are the keys that are empty in the manifest before variables are substituted.
pub fn retain_live_values(body: &mut Value, live: &Value, live_keys: &DataKeys, placeholder_keys: &BTreeSet<String>) {
    let mut digests: BTreeSet<String> =
        iter_entries(body).map(|(_, key, value)| compute_digest(body, key, value)).collect();
    for field in DATA_FIELDS {
        // An applied null would remove the whole map.
        if body[field].is_null() {
            body.remove_path(&[field]);
        }
    }
    let managed_fields = ManagedFieldsEntry::list_from_object(live);
    for (field, key, live_value) in iter_entries(live) {
        let written_digest = live_keys.written.get(key);
        let is_retained = match DATA_FIELDS.iter().find_map(|field| body[field].get(key)) {
            None => written_digest.is_none(),
            Some(desired) if !shared_fields::is_empty(desired) || live_value.as_text().is_empty() => false,
            // A variable that is set to "" may clear a value that this installation wrote, but not a foreign value.
            Some(_) => written_digest.is_none() || placeholder_keys.contains(key),
        };
        if !is_retained {
            continue;
        }
        digests.extend(written_digest.cloned());
        for field in DATA_FIELDS {
            body.remove_path(&[field, key]);
        }
        // An apply can remove an omitted key that no other field manager owns, so such a key is sent. Sending a key
        // that another manager owns would make that manager's next apply conflict.
        if !field_ownership::has_other_key_manager(&managed_fields, field, key) {
            body.set_path(&[field, key], live_value.clone());
        }
    }
    body.set_annotation(keys::KEY_DIGESTS_ANNOTATION, &join_digests(digests));
}

/// Returns the foreign keys of `live` whose values would be lost if `live` were deleted and `replacement` created.
pub fn find_keys_lost_by_replacement(live: &Value, live_keys: &DataKeys, replacement: &Value) -> Vec<String> {
    let mut lost_keys = Vec::new();
    for (field, key, value) in iter_entries(live) {
        if live_keys.foreign.contains(key) && replacement[field][key] != *value {
            lost_keys.push(key.clone());
        }
    }
    lost_keys
}
