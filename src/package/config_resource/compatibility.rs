//! The schema changes that OLM v1's CRD upgrade safety check accepts: a new property, a new value in an existing
//! `enum`, and a changed description. It compares an `additionalProperties` as a whole, and accepts no change in it.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    error::{InputError, reject},
    object::Json,
};

/// The keywords that can differ between releases. Every other keyword must be equal.
const MUTABLE_KEYWORDS: [&str; 4] = ["description", "enum", "properties", "items"];
const REMOVED_FIELD_DESCRIPTION: &str = "Has no effect in this release.";

fn join_path(parent_path: &str, key: &str) -> String {
    if parent_path.is_empty() { key.to_owned() } else { format!("{parent_path}.{key}") }
}

/// Returns the keywords that must be equal in `earlier` and `schema`, and are not.
fn find_changed_keywords(schema: &Value, earlier: &Value) -> BTreeSet<String> {
    let keywords = schema.iter_fields().chain(earlier.iter_fields()).map(|(keyword, _)| keyword);
    keywords
        .filter(|keyword| !MUTABLE_KEYWORDS.contains(&keyword.as_str()) && schema[keyword] != earlier[keyword])
        .cloned()
        .collect()
}

/// Edits `schema` so that [`find_unsafe_changes`] finds nothing, and returns warnings. Fails if a type changed.
pub fn merge_earlier_schema(schema: &mut Value, earlier: &Value) -> Result<Vec<String>, InputError> {
    let mut warnings = Vec::new();
    if !earlier.is_null() {
        merge_field(schema, earlier, "", &mut warnings)?;
    }
    Ok(warnings)
}

fn merge_field(schema: &mut Value, earlier: &Value, path: &str, warnings: &mut Vec<String>) -> Result<(), InputError> {
    if schema["type"] != earlier["type"] {
        reject!(
            "{path} has the type {}, which this release changes to {}; OLM rejects that upgrade, so keep the type or \
             rename the value",
            earlier["type"],
            schema["type"]
        );
    }
    for keyword in find_changed_keywords(schema, earlier) {
        match earlier.get(&keyword) {
            Some(value) => schema.set_path(&[&keyword], value.clone()),
            None => drop(schema.remove_path(&[&keyword])),
        }
    }
    let mut choices = earlier["enum"].as_items().to_vec();
    if choices.is_empty() {
        // A new `enum` is rejected. The sidecar still enforces the choices.
        schema.remove_path(&["enum"]);
    } else {
        if schema["enum"].is_null() {
            warnings.push(format!(
                "warning: {path} accepts only its earlier choices, because OLM v1 rejects the removal of an enum; \
                 list any additional choices in --setting"
            ));
        }
        choices.extend(
            schema["enum"].as_items().iter().filter(|choice| !earlier["enum"].as_items().contains(choice)).cloned(),
        );
        schema.set_path(&["enum"], choices);
    }
    if let Some(items) = schema.get_mut("items")
        && earlier["items"].is_object()
    {
        merge_field(items, &earlier["items"], &format!("{path}[]"), warnings)?;
    }
    for (key, earlier_property) in earlier["properties"].iter_fields() {
        if let Some(property) = schema.get_path_mut(&["properties", key]) {
            merge_field(property, earlier_property, &join_path(path, key), warnings)?;
        } else {
            schema.set_path(&["properties", key], build_removed_field(earlier_property));
        }
    }
    Ok(())
}

fn build_removed_field(earlier: &Value) -> Value {
    let mut schema = earlier.clone();
    schema.set_path(&["description"], REMOVED_FIELD_DESCRIPTION);
    for (key, property) in earlier["properties"].iter_fields() {
        schema.set_path(&["properties", key], build_removed_field(property));
    }
    schema
}

/// Describes each difference between `earlier` and `schema` for which OLM v1 rejects an upgrade.
pub fn find_unsafe_changes(schema: &Value, earlier: &Value) -> Vec<String> {
    let mut changes = Vec::new();
    collect_unsafe_changes(schema, earlier, "", &mut changes);
    changes
}

fn collect_unsafe_changes(schema: &Value, earlier: &Value, path: &str, changes: &mut Vec<String>) {
    let field = if path.is_empty() { "the schema" } else { path };
    if earlier.is_null() {
        return;
    }
    if schema.is_null() {
        changes.push(format!("removes {field}"));
        return;
    }
    for keyword in find_changed_keywords(schema, earlier) {
        changes.push(format!("changes the {keyword} of {field}"));
    }
    if earlier["enum"].as_items().is_empty() && !schema["enum"].as_items().is_empty() {
        changes.push(format!("adds an enum to {field}"));
    }
    for choice in earlier["enum"].as_items().iter().filter(|choice| !schema["enum"].as_items().contains(choice)) {
        changes.push(format!("removes the choice {choice} of {field}"));
    }
    collect_unsafe_changes(&schema["items"], &earlier["items"], &format!("{path}[]"), changes);
    for (key, earlier_property) in earlier["properties"].iter_fields() {
        collect_unsafe_changes(&schema["properties"][key], earlier_property, &join_path(path, key), changes);
    }
}
