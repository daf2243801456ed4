//! Fields that appear in a manifest but are set by another field manager.

use serde_json::Value;

use crate::{
    object::{Json, ObjectId, keys, managed_fields::FieldSet},
    plan::live::{data_keys::DATA_FIELDS, field_ownership},
};

/// Fields in which an empty value is significant, so it is enforced and not treated as a placeholder.
const NON_PLACEHOLDER_FIELDS: [&str; 5] = ["template", "jobTemplate", "tolerations", "ingress", "egress"];

/// Also true for `Cg==`, a base64 newline, which older API servers required instead of an empty `caBundle`.
pub fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value == "Cg==" || value.as_array().is_some_and(Vec::is_empty)
}

/// Returns the kind and name in `spec.scaleTargetRef`, if `object` is an autoscaler.
pub fn get_scale_target(object: &Value) -> Option<(String, String)> {
    let target = &object["spec"]["scaleTargetRef"];
    let kind = target["kind"].as_str().unwrap_or("Deployment");
    Some((kind.to_owned(), target["name"].as_str()?.to_owned()))
}

/// Removes the fields that a controller always sets: an empty `caBundle`, and the `rules` of an aggregated role.
pub fn remove_known_placeholders(object: &mut Value) {
    let id = ObjectId::from_object(object);
    if id.is_role() && object["aggregationRule"].is_object() {
        object.remove_path(&["rules"]);
    } else if id.is_crd() {
        remove_empty_ca_bundle(object, &["spec", "conversion", "webhook", "clientConfig"]);
    } else if id.intercepts_requests() {
        remove_empty_ca_bundle(object, &["spec"]);
        if let Some(webhooks) = object.get_mut("webhooks") {
            for webhook in webhooks.as_items_mut() {
                remove_empty_ca_bundle(webhook, &["clientConfig"]);
            }
        }
    }
}

fn remove_empty_ca_bundle(value: &mut Value, parent_path: &[&str]) {
    if let Some(parent) = value.get_path_mut(parent_path)
        && is_empty(&parent["caBundle"])
    {
        parent.remove_path(&["caBundle"]);
    }
}

pub fn has_placeholder(value: &Value) -> bool {
    let mut fields = value.iter_fields().filter(|(key, _)| !NON_PLACEHOLDER_FIELDS.contains(&key.as_str()));
    fields.any(|(_, field)| is_empty(field) || has_placeholder(field)) || value.as_items().iter().any(has_placeholder)
}

/// Removes from `body` each placeholder that another field manager has set on `live`.
pub fn remove_filled_placeholders(body: &mut Value, live: &Value, take_over_managers: &[String]) {
    fn visit_value(desired: &mut Value, live: &Value, foreign_fields: &FieldSet) {
        if let Some(fields) = desired.as_object_mut() {
            return fields.retain(|key, field| {
                let Some(child) = foreign_fields.get_path(&[key]) else { return true };
                if NON_PLACEHOLDER_FIELDS.contains(&key.as_str()) {
                    return true;
                }
                visit_value(field, &live[key], child);
                !is_empty(field) || is_empty(&live[key])
            });
        }
        for (element, child) in foreign_fields.iter_children() {
            if let Some(live_index) = element.find_item_index(live)
                && let Some(item) = element.find_item_index(desired).and_then(|index| desired.get_mut(index))
            {
                visit_value(item, &live[live_index], child);
            }
        }
    }
    let mut foreign_fields = field_ownership::get_foreign_fields(live, take_over_managers);
    // The keys of a Secret or ConfigMap are handled by `data_keys::retain_live_values`.
    if ObjectId::from_object(live).has_data_keys() {
        for field in DATA_FIELDS {
            foreign_fields.remove_path(&[field]);
        }
    }
    visit_value(body, live, &foreign_fields);
}

/// Merges the foreign `imagePullSecrets` entries of `live` into `service_account`.
///
/// The list is atomic, and OpenShift adds an entry to it. [`keys::PULL_SECRETS_ANNOTATION`] stores the names that this
/// installation applied, so that a later apply can remove them.
pub fn merge_pull_secrets(service_account: &mut Value, live: &Value, take_over_managers: &[String]) {
    const PULL_SECRETS_FIELD: &str = "imagePullSecrets";
    let desired_entries = service_account[PULL_SECRETS_FIELD].as_items().to_vec();
    let is_shared = field_ownership::get_foreign_fields(live, take_over_managers).contains_path(&[PULL_SECRETS_FIELD]);
    let was_applied = |entry: &Value| match live.get_annotation(keys::PULL_SECRETS_ANNOTATION) {
        Some(names) => names.split(',').any(|name| entry["name"] == name),
        None => !is_shared,
    };
    let live_entries = live[PULL_SECRETS_FIELD].as_items();
    if desired_entries.is_empty() && !live_entries.iter().any(was_applied) {
        service_account.remove_path(&[PULL_SECRETS_FIELD]);
        // If only the sidecar manages the list, the next apply would remove its foreign entries unless the annotation
        // is written.
        if is_shared || live_entries.is_empty() {
            return;
        }
    }
    let retained_entries = live_entries.iter().filter(|entry| desired_entries.contains(entry) || !was_applied(entry));
    let missing_entries = desired_entries.iter().filter(|entry| !live_entries.contains(entry));
    let merged_entries: Vec<Value> = retained_entries.chain(missing_entries).cloned().collect();
    if !merged_entries.is_empty() || is_shared {
        service_account.set_path(&[PULL_SECRETS_FIELD], merged_entries);
        let names: Vec<&str> = desired_entries.iter().map(|entry| entry["name"].as_text()).collect();
        service_account.set_annotation(keys::PULL_SECRETS_ANNOTATION, &names.join(","));
    }
}
