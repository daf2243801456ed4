//! Resolves validation errors that a foreign field causes in combination with a desired field.

use serde_json::{Map, Value};

use crate::object::{
    Json,
    path::{FieldPath, PathSegment},
};

/// Returns `live` without the foreign fields that make `desired` invalid at `invalid_fields`, such as a `valueFrom`
/// where `desired` has a `value`. Returns `None` if no foreign field is involved.
///
/// The result also contains the desired fields, so writing it fails if the manifest itself is invalid.
pub fn remove_conflicting_fields<'a>(
    live: &Value,
    desired: &Value,
    invalid_fields: impl IntoIterator<Item = &'a str>,
) -> Option<Value> {
    let mut result = live.clone();

    for field in invalid_fields {
        let path: FieldPath = field.parse().ok()?;
        let (PathSegment::Key(leaf), parent_path) = path.0.split_last()? else { return None };
        if parent_path.first() != Some(&PathSegment::Key("spec".to_owned())) {
            return None;
        }
        let (live_parent, desired_parent) = find_corresponding_values(&mut result, desired, parent_path)?;
        let live_fields = live_parent.as_object_mut()?;
        let desired_fields = desired_parent.as_object()?;
        if desired_fields.contains_key(leaf) {
            // The API server reported the desired member of a "one of", which a foreign member has replaced in `live`.
            if live_fields.contains_key(leaf) || live_fields.keys().all(|key| desired_fields.contains_key(key)) {
                return None;
            }
            live_fields.clone_from(desired_fields);
        } else {
            live_fields.shift_remove(leaf)?;
            restore_desired_fields(live_fields, desired_fields);
        }
    }
    (result != *live).then_some(result)
}

/// Returns `desired` with the parent of each invalid field copied from `live`. The API server accepts the result, so a
/// dry run shows the rest of the change.
pub fn retain_conflicting_fields<'a>(
    live: &Value,
    desired: &Value,
    invalid_fields: impl IntoIterator<Item = &'a str>,
) -> Option<Value> {
    let mut result = desired.clone();
    for field in invalid_fields {
        let path: FieldPath = field.parse().ok()?;
        let (_, parent_path) = path.0.split_last()?;
        let mut desired_value = &mut result;
        let mut live_value = live;
        for segment in parent_path {
            match segment {
                PathSegment::Key(key) => {
                    desired_value = desired_value.get_mut(key)?;
                    live_value = live_value.get(key)?;
                }
                PathSegment::Index(index) => {
                    live_value = live_value.get(index)?;
                    let desired_index = match live_value["name"].as_str() {
                        Some(name) => desired_value.as_items().iter().position(|item| item["name"] == name)?,
                        None => *index,
                    };
                    desired_value = desired_value.get_mut(desired_index)?;
                }
            }
        }
        desired_value.clone_from(live_value);
    }
    Some(result)
}

fn restore_desired_fields(live_fields: &mut Map<String, Value>, desired_fields: &Map<String, Value>) {
    for (key, value) in desired_fields {
        if !live_fields.contains_key(key) || !(value.is_object() || value.is_array()) {
            live_fields.insert(key.clone(), value.clone());
        }
    }
}

/// Returns the value at `path` in `live` and its counterpart in `desired`. List items are matched by name, because
/// other field managers may have inserted items.
fn find_corresponding_values<'a, 'b>(
    live: &'a mut Value,
    desired: &'b Value,
    path: &[PathSegment],
) -> Option<(&'a mut Value, &'b Value)> {
    path.iter().try_fold((live, desired), |(live, desired), segment| match segment {
        PathSegment::Key(key) => Some((live.get_mut(key)?, desired.get(key)?)),
        PathSegment::Index(index) => {
            let item = live.get_mut(index)?;
            let desired_item =
                item["name"].as_str().map_or(desired.get(index), |name| desired.find_named_item(name))?;
            Some((item, desired_item))
        }
    })
}
