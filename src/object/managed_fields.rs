//! `metadata.managedFields`: the API server's record of which manager set which field.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value};

use super::{Json, keys};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// A server-side apply.
    #[serde(rename = "Apply")]
    Apply,
    /// Any other write.
    #[serde(rename = "Update")]
    Update,
}

/// The fields that one manager has set by one operation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedFieldsEntry {
    pub manager: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<Operation>,
    pub api_version: String,
    /// RFC 3339 in UTC, so the order of the strings is chronological.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subresource: Option<String>,
    #[serde(rename = "fieldsV1")]
    pub fields: FieldSet,
    /// `fieldsType`, and any field that is newer than this program. These fields are serialized unchanged.
    #[serde(flatten)]
    passthrough: Map<String, Value>,
}

impl ManagedFieldsEntry {
    pub fn new(manager: &str, operation: Operation, api_version: &str, fields: FieldSet) -> Self {
        Self {
            manager: manager.to_owned(),
            operation: Some(operation),
            api_version: api_version.to_owned(),
            time: None,
            subresource: None,
            fields,
            passthrough: Map::from_iter([("fieldsType".to_owned(), "FieldsV1".into())]),
        }
    }

    pub fn list_from_object(object: &Value) -> Vec<Self> {
        let entries = object.get_metadata("managedFields").as_items();
        entries.iter().filter_map(|entry| Self::deserialize(entry).ok()).collect()
    }

    pub fn is_apply(&self) -> bool {
        self.operation == Some(Operation::Apply)
    }

    /// Whether the manager is this program: any sidecar, or `tolerate`.
    pub fn is_own(&self) -> bool {
        self.manager == keys::PROGRAM_NAME
    }

    /// Whether the manager may write the object again by itself. Excludes this program, status updates, and the clients
    /// with which a person edits an object.
    pub fn is_controller(&self) -> bool {
        const INTERACTIVE_MANAGERS: [&str; 6] = ["oc", "Mozilla", "k9s", "node-fetch", "curl", "before-first-apply"];
        let is_interactive =
            self.manager.starts_with("kubectl") || INTERACTIVE_MANAGERS.contains(&self.manager.as_str());
        !self.is_own() && !is_interactive && self.subresource.is_none()
    }

    pub fn is_own_apply(&self) -> bool {
        self.is_own() && self.is_apply()
    }

    pub fn is_own_update(&self) -> bool {
        self.is_own() && self.operation == Some(Operation::Update)
    }

    pub fn has_same_identity(&self, other: &Self) -> bool {
        self.manager == other.manager && self.operation == other.operation && self.subresource == other.subresource
    }
}

/// A key of a `fieldsV1` map.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PathElement {
    /// `.`: the enclosing map or list item itself.
    Itself,
    /// `f:NAME`, without the prefix.
    Field(String),
    /// `k:{"name":"x"}` or `v:"x"`, with the prefix.
    Item(String),
}

impl PathElement {
    fn from_key(key: &str) -> Self {
        match key.strip_prefix("f:") {
            Some(name) => Self::Field(name.to_owned()),
            None if key == "." => Self::Itself,
            None => Self::Item(key.to_owned()),
        }
    }

    pub fn as_field(&self) -> Option<&str> {
        match self {
            Self::Field(name) => Some(name),
            Self::Itself | Self::Item(_) => None,
        }
    }

    /// The index of the item of `list` that this element selects.
    pub fn find_item_index(&self, list: &Value) -> Option<usize> {
        let Self::Item(key) = self else { return None };
        let (prefix, selector) = key.split_once(':')?;
        let selector: Value = serde_json::from_str(selector).ok()?;
        list.as_items().iter().position(|item| match prefix {
            "k" => selector.iter_fields().all(|(field, value)| item[field] == *value),
            _ => *item == selector,
        })
    }

    /// The field or item of `parent` that this element selects, or null.
    pub fn get_value<'a>(&self, parent: &'a Value) -> &'a Value {
        match self.as_field() {
            Some(name) => &parent[name],
            None => self.find_item_index(parent).map_or(&Value::Null, |index| &parent[index]),
        }
    }
}

impl fmt::Display for PathElement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Itself => f.write_str("."),
            Self::Field(name) => write!(f, "f:{name}"),
            Self::Item(key) => f.write_str(key),
        }
    }
}

/// A `fieldsV1` tree. An element whose own set is empty is a leaf: its manager owns the whole value.
///
/// The elements keep the API server's order, on which stored digests depend. A `path` is a list of field names.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FieldSet(Vec<(PathElement, FieldSet)>);

impl FieldSet {
    pub fn from_entries<'a>(entries: impl IntoIterator<Item = &'a ManagedFieldsEntry>) -> Self {
        let mut union = Self::default();
        for entry in entries {
            union.merge_set(entry.fields.clone());
        }
        union
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set has an element other than [`PathElement::Itself`].
    pub fn has_children(&self) -> bool {
        self.iter_children().next().is_some()
    }

    /// Iterates over every element other than [`PathElement::Itself`], with the element's child set.
    pub fn iter_children(&self) -> impl Iterator<Item = (&PathElement, &Self)> {
        self.0.iter().filter(|(element, _)| *element != PathElement::Itself).map(|(element, child)| (element, child))
    }

    pub fn get_element(&self, element: &PathElement) -> Option<&Self> {
        self.0.iter().find(|(existing, _)| existing == element).map(|(_, child)| child)
    }

    pub fn get_path(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |set, name| Some(&set.0.get(set.find_field_index(name)?)?.1))
    }

    pub fn contains_path(&self, path: &[&str]) -> bool {
        self.get_path(path).is_some()
    }

    /// Replaces the set at `path`, and creates missing parents.
    pub fn insert_path(&mut self, path: &[&str], set: Self) {
        let Some((name, rest)) = path.split_first() else {
            *self = set;
            return;
        };
        if let Some(index) = self.find_field_index(name) {
            self.0[index].1.insert_path(rest, set);
        } else {
            let mut child = Self::default();
            child.insert_path(rest, set);
            self.0.push((PathElement::Field((*name).to_owned()), child));
        }
    }

    /// Removes and returns the set at `path`. Parent elements are retained, even if they become empty.
    pub fn remove_path(&mut self, path: &[&str]) -> Option<Self> {
        let (name, rest) = path.split_first()?;
        let index = self.find_field_index(name)?;
        if rest.is_empty() { Some(self.0.remove(index).1) } else { self.0[index].1.remove_path(rest) }
    }

    pub fn merge_set(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
            return;
        }
        for (element, child) in other.0 {
            match self.0.iter_mut().find(|(existing, _)| *existing == element) {
                Some((_, existing)) => existing.merge_set(child),
                None => self.0.push((element, child)),
            }
        }
    }

    /// Moves each field that has one of `names`, at any depth, to the returned set.
    pub fn extract_named_fields(&mut self, names: &[&str]) -> Self {
        let mut extracted = Self::default();
        for (element, mut child) in std::mem::take(&mut self.0) {
            if element.as_field().is_some_and(|name| names.contains(&name)) {
                extracted.0.push((element, child));
                continue;
            }
            let descendants = child.extract_named_fields(names);
            if !descendants.is_empty() {
                extracted.0.push((element.clone(), descendants));
                // Remove a map that is now empty, because an empty set denotes a leaf.
                if child.is_empty() {
                    continue;
                }
            }
            self.0.push((element, child));
        }
        extracted
    }

    fn find_field_index(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|(element, _)| element.as_field() == Some(name))
    }
}

impl Serialize for FieldSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(element, child)| (element.to_string(), child)))
    }
}

impl<'de> Deserialize<'de> for FieldSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(FieldSetVisitor)
    }
}

struct FieldSetVisitor;

impl<'de> Visitor<'de> for FieldSetVisitor {
    type Value = FieldSet;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a fieldsV1 map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<FieldSet, A::Error> {
        let mut elements = Vec::with_capacity(access.size_hint().unwrap_or_default());
        while let Some((key, child)) = access.next_entry::<String, FieldSet>()? {
            elements.push((PathElement::from_key(&key), child));
        }
        Ok(FieldSet(elements))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn entry_round_trip_preserves_unknown_fields_and_element_order() {
        let entry = json!({"manager": "helm", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1",
            "time": "2026-01-01T00:00:00Z", "newField": 1,
            "fieldsV1": {"f:ports": {".": {}, r#"k:{"port":9}"#: {}, r#"k:{"port":10}"#: {"f:name": {}}}}});
        let entries = ManagedFieldsEntry::list_from_object(&json!({"metadata": {"managedFields": [entry]}}));
        assert_eq!(json!(entries), json!([entry]));
        assert_eq!(json!(entries[0].fields).to_string(), entry["fieldsV1"].to_string());
    }

    #[test]
    fn extracting_the_last_field_of_a_map_removes_the_map() {
        let mut set =
            FieldSet::deserialize(&json!({"f:a": {"f:x": {}}, "f:b": {"f:x": {}, "f:y": {}}, "f:c": {}})).unwrap();
        let extracted = set.extract_named_fields(&["x"]);
        assert_eq!(json!(extracted), json!({"f:a": {"f:x": {}}, "f:b": {"f:x": {}}}));
        assert_eq!(json!(set), json!({"f:b": {"f:y": {}}, "f:c": {}}));
    }
}
