//! Accessors for untyped JSON that never panic.

use serde_json::{Map, Value};

/// Accessors that return an empty value if a field is missing or has another type.
pub trait Json {
    fn as_text(&self) -> &str;
    fn as_items(&self) -> &[Value];
    fn as_items_mut(&mut self) -> &mut [Value];
    fn iter_fields(&self) -> impl Iterator<Item = (&String, &Value)>;
    fn get_path(&self, path: &[&str]) -> &Value;
    fn get_path_mut(&mut self, path: &[&str]) -> Option<&mut Value>;
    /// Returns the value at `path`, and creates missing parent maps. Returns `None` if a parent is not a map.
    fn ensure_path(&mut self, path: &[&str]) -> Option<&mut Value>;
    fn remove_path(&mut self, path: &[&str]) -> Option<Value>;

    fn set_path(&mut self, path: &[&str], value: impl Into<Value>) {
        if let Some(field) = self.ensure_path(path) {
            *field = value.into();
        }
    }

    /// Returns the list at `path`, and creates an empty list if the field is absent.
    fn ensure_list(&mut self, path: &[&str]) -> Option<&mut Vec<Value>> {
        let field = self.ensure_path(path)?;
        if field.is_null() {
            *field = Value::Array(Vec::new());
        }
        field.as_array_mut()
    }

    fn push_item(&mut self, path: &[&str], item: Value) {
        if let Some(list) = self.ensure_list(path) {
            list.push(item);
        }
    }

    /// Replaces the last list item that has the same `name` as `item`, or appends `item` if there is no match.
    fn upsert_named_item(&mut self, path: &[&str], item: Value) {
        let Some(list) = self.ensure_list(path) else { return };
        match list.iter_mut().rfind(|existing| existing["name"] == item["name"]) {
            Some(existing) => *existing = item,
            None => list.push(item),
        }
    }

    /// Returns the first list item whose `name` field equals `name`.
    fn find_named_item(&self, name: &str) -> Option<&Value> {
        self.as_items().iter().find(|item| item["name"] == name)
    }

    fn get_api_version(&self) -> &str {
        self.get_path(&["apiVersion"]).as_text()
    }

    fn get_kind(&self) -> &str {
        self.get_path(&["kind"]).as_text()
    }

    fn get_metadata(&self, field: &str) -> &Value {
        self.get_path(&["metadata", field])
    }

    fn get_name(&self) -> &str {
        self.get_metadata("name").as_text()
    }

    fn get_namespace(&self) -> Option<&str> {
        self.get_metadata("namespace").as_str().filter(|namespace| !namespace.is_empty())
    }

    fn get_label(&self, key: &str) -> Option<&str> {
        self.get_metadata("labels")[key].as_str()
    }

    fn get_annotation(&self, key: &str) -> Option<&str> {
        self.get_metadata("annotations")[key].as_str()
    }

    fn set_annotation(&mut self, key: &str, value: &str) {
        self.set_path(&["metadata", "annotations", key], value);
    }
}

impl Json for Value {
    fn as_text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn as_items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn as_items_mut(&mut self) -> &mut [Value] {
        self.as_array_mut().map_or(&mut [], Vec::as_mut_slice)
    }

    fn iter_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.as_object().into_iter().flatten()
    }

    fn get_path(&self, path: &[&str]) -> &Value {
        path.iter().fold(self, |value, key| &value[key])
    }

    fn get_path_mut(&mut self, path: &[&str]) -> Option<&mut Value> {
        path.iter().try_fold(self, |value, key| value.get_mut(key))
    }

    fn ensure_path(&mut self, path: &[&str]) -> Option<&mut Value> {
        path.iter().try_fold(self, |value, key| {
            if value.is_null() {
                *value = Value::Object(Map::new());
            }
            Some(value.as_object_mut()?.entry(*key).or_insert(Value::Null))
        })
    }

    fn remove_path(&mut self, path: &[&str]) -> Option<Value> {
        let (last, parents) = path.split_last()?;
        self.get_path_mut(parents)?.as_object_mut()?.shift_remove(*last)
    }
}

type StringEditor<'a> = dyn FnMut(&[&str], &str) -> Option<String> + 'a;

/// Replaces each string in `value` for which `edit` returns `Some`. `edit` gets the key path, without list indexes.
pub fn edit_strings(value: &mut Value, edit: &mut StringEditor<'_>) {
    fn edit_value<'a>(value: &'a mut Value, path: &mut Vec<&'a str>, edit: &mut StringEditor<'_>) {
        match value {
            Value::String(text) => {
                if let Some(replacement) = edit(path, text) {
                    *text = replacement;
                }
            }
            Value::Array(items) => {
                for item in items {
                    edit_value(item, path, edit);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    path.push(key);
                    edit_value(field, path, edit);
                    path.pop();
                }
            }
            _ => {}
        }
    }
    edit_value(value, &mut Vec::new(), edit);
}
