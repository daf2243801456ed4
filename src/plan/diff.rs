//! Formats two states of an object as a unified diff, with sensitive values redacted.

use std::collections::BTreeSet;

use serde_json::Value;
use similar::TextDiff;

use crate::{
    error::InputError,
    object::{
        Json, ObjectId, edit_strings, keys,
        redact::{MASK, Redactor, mask_fields},
        yaml::to_yaml,
    },
    settings::claim::Claim,
};

const IGNORED_FIELD_PATHS: [&[&str]; 9] = [
    &["status"],
    &["metadata", "managedFields"],
    &["metadata", "resourceVersion"],
    &["metadata", "generation"],
    &["metadata", "uid"],
    &["metadata", "creationTimestamp"],
    &["metadata", "annotations", "deprecated.daemonset.template.generation"],
    &["metadata", "annotations", keys::TEMPLATE_DIGEST_ANNOTATION],
    // Derived from the data, including Secret values.
    &["metadata", "annotations", keys::KEY_DIGESTS_ANNOTATION],
];

/// Returns an empty string if `before` and `after` are equal after normalization. `None` is an absent object.
pub fn format_unified_diff(
    id: &ObjectId,
    before: Option<Value>,
    after: Option<Value>,
    redactor: &Redactor,
) -> Result<String, InputError> {
    let before = before.map(normalize_for_diff);
    let after = after.map(normalize_for_diff);
    if before == after {
        return Ok(String::new());
    }
    let before_values = collect_masked_values(before.as_ref());
    let after_values = collect_masked_values(after.as_ref());
    let mut before = before.map(|object| mask_object(object, &after_values, "before"));
    let mut after = after.map(|object| mask_object(object, &before_values, "after"));
    redact_substituted_values(before.as_mut(), after.as_mut(), redactor);
    let format_yaml = |object: Option<Value>| object.as_ref().map_or(Ok(String::new()), to_yaml);
    let before_yaml = format_yaml(before)?;
    let after_yaml = format_yaml(after)?;
    let path = id.to_string().replace(' ', "/");
    let hunks = if before_yaml == after_yaml {
        "@@ only redacted values differ @@\n".to_owned()
    } else {
        TextDiff::from_lines(&before_yaml, &after_yaml).unified_diff().to_string()
    };
    Ok(format!("--- live/{path}\n+++ rendered/{path}\n{hunks}"))
}

/// Returns `object` without the fields that the API server maintains, and with its keys and ownerReferences sorted.
pub fn normalize_for_diff(mut object: Value) -> Value {
    for path in IGNORED_FIELD_PATHS {
        object.remove_path(path);
    }
    // Show the deployer that claims the object, but not the pod.
    if let Some(claim) = object.get_annotation(keys::CLAIM_ANNOTATION).and_then(Claim::parse) {
        object.set_annotation(
            keys::CLAIM_ANNOTATION,
            &format!("Deployment {}/{} ({})", claim.namespace, claim.name, claim.uid),
        );
    }
    if let Some(owners) = object.get_path_mut(&["metadata", "ownerReferences"]).and_then(Value::as_array_mut) {
        owners.sort_by_key(|owner| owner["uid"].as_text().to_owned());
    }
    object.sort_all_objects();
    object
}

fn collect_masked_values(object: Option<&Value>) -> BTreeSet<String> {
    let mut values = BTreeSet::new();
    mask_fields(&mut object.cloned().unwrap_or_default(), &mut |value| {
        values.insert(value.to_owned());
        String::new()
    });
    values
}

fn mask_object(mut object: Value, other_values: &BTreeSet<String>, label: &str) -> Value {
    mask_fields(&mut object, &mut |value| {
        if other_values.contains(value) { MASK.to_owned() } else { format!("{MASK} ({label})") }
    });
    object
}

/// Redacts env values that variable substitution has copied into other fields. If a field of `after` contains such a
/// value, the same field of `before` may contain a previous value that `redactor` cannot match, so it is fully masked.
fn redact_substituted_values(before: Option<&mut Value>, after: Option<&mut Value>, redactor: &Redactor) {
    let is_identity_field =
        |path: &[&str]| matches!(path, ["apiVersion" | "kind"] | ["metadata", "name" | "namespace"]);
    let mut redacted_paths = BTreeSet::new();
    let mut after_strings = BTreeSet::new();
    edit_strings(after.unwrap_or(&mut Value::Null), &mut |path, text| {
        after_strings.insert(text.to_owned());
        let redacted = redactor.redact_text(text);
        if redacted == text || is_identity_field(path) {
            return None;
        }
        redacted_paths.insert(path.join("."));
        Some(redacted)
    });
    edit_strings(before.unwrap_or(&mut Value::Null), &mut |path, text| {
        if is_identity_field(path) {
            None
        } else if redacted_paths.contains(&path.join(".")) && !after_strings.contains(text) {
            Some(format!("{MASK} (before)"))
        } else {
            Some(redactor.redact_text(text))
        }
    });
}
