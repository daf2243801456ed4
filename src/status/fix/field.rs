//! Searches a CRD schema for the field through which a custom resource sets a DaemonSet's tolerations.

use serde_json::Value;

use crate::{
    object::{
        Json,
        path::{FieldPath, FieldPattern},
    },
    toleration::Toleration,
};

/// A field whose path contains one of these keywords configures another workload kind, even if it is the only
/// tolerations field in the schema.
const OTHER_WORKLOAD_KEYWORDS: [&str; 5] = ["deployment", "statefulset", "jobtemplate", "cronjob", "controller"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FieldCandidate {
    /// The field path, in the syntax of `--field`.
    pub path: String,
    /// `path` with a `?` after each parent that would be invalid if it were created only to contain this field.
    guarded_path: String,
    is_usable: bool,
}

/// A [`FieldCandidate`] resolved against one custom resource.
#[derive(Debug, Clone)]
pub struct TolerationsField {
    pub path: String,
    /// The concrete path and the current tolerations of each list that `path` matches.
    pub toleration_lists: Vec<(FieldPath, Vec<Toleration>)>,
}

impl TolerationsField {
    /// Whether a fix initializes a list of the field with the current tolerations of the owner's DaemonSets.
    pub fn has_empty_list(&self) -> bool {
        self.toleration_lists.iter().any(|(_, tolerations)| tolerations.is_empty())
    }
}

/// Returns every toleration-related field under `spec` in the schema that `crd` defines for `api_version`.
pub fn find_candidates(crd: &Value, api_version: &str) -> Vec<FieldCandidate> {
    let version = crd["spec"]["versions"].find_named_item(api_version.rsplit('/').next().unwrap_or_default());
    let mut candidates = Vec::new();
    if let Some(version) = version {
        let root = FieldCandidate { path: "spec".to_owned(), guarded_path: "spec".to_owned(), is_usable: true };
        search_schema(version.get_path(&["schema", "openAPIV3Schema", "properties", "spec"]), &root, &mut candidates);
    }
    candidates
}

fn search_schema(schema: &Value, parent: &FieldCandidate, candidates: &mut Vec<FieldCandidate>) {
    let build_child = |segment: &str, needs_guard: bool, is_usable: bool| FieldCandidate {
        path: format!("{}{segment}", parent.path),
        guarded_path: format!("{}{}{segment}", parent.guarded_path, if needs_guard { "?" } else { "" }),
        is_usable: parent.is_usable && is_usable,
    };
    for (key, field) in schema["properties"].iter_fields() {
        let has_required_sibling = schema["required"]
            .as_items()
            .iter()
            .any(|sibling| sibling != key && schema["properties"][sibling.as_text()]["default"].is_null());
        let name = key.to_lowercase();
        let is_usable = !key.contains(['.', '[', ']', '*', '?'])
            && !OTHER_WORKLOAD_KEYWORDS.iter().any(|keyword| name.contains(keyword));
        let mut child = build_child(&format!(".{key}"), has_required_sibling, is_usable);
        let item_schema = &field["items"];
        let has_toleration_schema = !item_schema["properties"]["tolerationSeconds"].is_null();
        if has_toleration_schema || (name.contains("toleration") && field["properties"].is_null()) {
            // A string, a boolean or a list with another item schema must be set manually.
            let is_untyped =
                item_schema["properties"].is_null() && item_schema["x-kubernetes-preserve-unknown-fields"] == true;
            let has_toleration_fields = ["key", "operator", "value", "effect"]
                .iter()
                .all(|property| !item_schema["properties"][property].is_null());
            child.is_usable &= field["type"] == "array" && (is_untyped || has_toleration_fields);
            candidates.push(child);
        } else {
            search_schema(field, &child, candidates);
        }
    }
    for (keyword, segment) in [("items", "[*]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            search_schema(&schema[keyword], &build_child(segment, true, true), candidates);
        }
    }
}

impl FieldCandidate {
    /// Returns `None` if `tolerate` could not set this field in `resource`.
    pub fn resolve_field(&self, resource: &Value) -> Option<TolerationsField> {
        let expand_pattern = |pattern: &str| pattern.parse::<FieldPattern>().ok()?.expand_paths(resource).ok();
        let paths = expand_pattern(&self.guarded_path)?;
        if !self.is_usable || paths.is_empty() {
            return None;
        }
        let needs_guards =
            expand_pattern(&self.path).is_none_or(|unguarded_paths| unguarded_paths.len() != paths.len());
        let mut toleration_lists = Vec::new();
        for (_, path) in paths {
            let tolerations = Toleration::parse_list(path.get_value(resource)).ok()?;
            toleration_lists.push((path, tolerations));
        }
        let path = if needs_guards { &self.guarded_path } else { &self.path };
        Some(TolerationsField { path: path.clone(), toleration_lists })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_object_schema(properties: &Value) -> Value {
        json!({"type": "object", "properties": properties})
    }

    fn build_tolerations_schema() -> Value {
        let fields = json!({"key": {}, "operator": {}, "value": {}, "effect": {}, "tolerationSeconds": {}});
        json!({"type": "array", "items": build_object_schema(&fields)})
    }

    /// Returns the path of every candidate, and the first candidate's resolved path in a resource with `spec`.
    fn find_field_paths(properties: &Value, spec: &Value) -> (Vec<String>, Option<String>) {
        let schema = build_object_schema(
            &json!({"spec": build_object_schema(properties), "status": build_object_schema(&json!({"tolerations": build_tolerations_schema()}))}),
        );
        let versions = json!([{"name": "v0"}, {"name": "v1", "schema": {"openAPIV3Schema": schema}}]);
        let candidates = find_candidates(&json!({"spec": {"versions": versions}}), "example.com/v1");
        let field = candidates.first().and_then(|first| first.resolve_field(&json!({"spec": spec})));
        (candidates.into_iter().map(|candidate| candidate.path).collect(), field.map(|field| field.path))
    }

    #[test]
    fn tolerations_field_is_found_by_schema_or_name_at_any_depth() {
        let parent_schema = build_object_schema(&json!({"tolerations": build_tolerations_schema()}));
        let untyped_list = json!({"type": "array", "items": {"x-kubernetes-preserve-unknown-fields": true}});
        for (properties, spec, path) in [
            (json!({"placement": parent_schema}), json!({}), "spec.placement.tolerations"),
            (json!({"allowedTaints": build_tolerations_schema()}), json!({}), "spec.allowedTaints"),
            (json!({"nodeTolerations": untyped_list}), json!({}), "spec.nodeTolerations"),
            (json!({"zones": {"items": parent_schema}}), json!({"zones": [{}]}), "spec.zones[*].tolerations"),
            (
                json!({"pools": {"additionalProperties": parent_schema}}),
                json!({"pools": {"a": {}}}),
                "spec.pools.*.tolerations",
            ),
        ] {
            assert_eq!(find_field_paths(&properties, &spec), (vec![path.to_owned()], Some(path.to_owned())));
        }
    }

    #[test]
    fn unusable_field_is_listed_but_not_resolved() {
        let parent_schema = build_object_schema(&json!({"tolerations": build_tolerations_schema()}));
        let mode =
            json!({"required": ["image"], "properties": {"image": {}, "tolerations": build_tolerations_schema()}});
        for properties in [
            json!({"tolerations": {"type": "string"}}),
            json!({"tolerations": {"type": "array", "items": {"type": "string"}}}),
            json!({"tolerations": {"type": "array", "items": {"type": "object"}}}),
            json!({"controller": parent_schema}),
            json!({"deploymentTolerations": build_tolerations_schema()}),
            json!({"zones": {"items": parent_schema}}),
            json!({"a.b": parent_schema}),
            json!({"mode": mode}),
        ] {
            let (paths, field) = find_field_paths(&properties, &json!({}));
            assert_eq!((paths.len(), field), (1, None), "{properties}");
        }
        let zones = json!({"zones": {"items": build_object_schema(&json!({"mode": mode}))}});
        let (_, field) = find_field_paths(&zones, &json!({"zones": [{}, {"mode": {"image": "a"}}]}));
        assert_eq!(field.unwrap(), "spec.zones?[*].mode?.tolerations");
    }
}
