//! Detects whether an indexed path, such as `spec.zones[1].tolerations`, still refers to the list that was edited.

use serde_json::{Value, json};

use crate::{
    object::{
        Json, compute_short_digest,
        path::{FieldPath, PathSegment},
    },
    toleration::Toleration,
};

/// Returns a digest that changes whenever an item on `path` may have been replaced or moved. An item with a unique
/// `name` is identified by that name. Any other item is identified by its content, the item count and `list`, which may
/// be the only part that distinguishes the item.
pub fn compute_fingerprint(object: &Value, path: &FieldPath, list: &[Toleration]) -> String {
    let mut identities = Vec::new();
    for (depth, segment) in path.0.iter().enumerate() {
        let PathSegment::Index(index) = segment else { continue };
        let items = FieldPath(path.0[..depth].to_vec()).get_value(object).as_items();
        let mut item = items.get(*index).cloned().unwrap_or_default();
        let name = item["name"].clone();
        if name.is_string() && items.iter().filter(|other| other["name"] == name).count() == 1 {
            identities.push(name);
            continue;
        }
        FieldPath(path.0[depth + 1..].to_vec()).remove_value(&mut item);
        let list: Vec<String> = list.iter().map(Toleration::to_string).collect();
        identities.push(json!([items.len(), strip_tolerations(&item), list]));
    }
    compute_short_digest(json!(identities).to_string())
}

/// Removes toleration fields and empty maps from `value`, because another target may add a list, and its parent maps,
/// to the same item.
fn strip_tolerations(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(strip_tolerations).collect(),
        Value::Object(fields) => {
            let retained = fields.iter().filter(|(key, _)| !key.to_lowercase().contains("toleration"));
            let retained = retained.map(|(key, value)| (key.clone(), strip_tolerations(value)));
            let retained: std::collections::BTreeMap<_, _> = retained.filter(|(_, value)| !value.is_null()).collect();
            if retained.is_empty() { Value::Null } else { json!(retained) }
        }
        other => other.clone(),
    }
}

/// Returns the list name `name` without its indexes.
pub fn strip_indexes(name: &str) -> String {
    let is_index = |part: &&str| part.parse::<usize>().is_ok();
    name.split(['[', ']']).filter(|part| !is_index(part)).collect()
}
