//! The location of a list of tolerations in an object.

use serde_json::{Value, json};

use super::{item_fingerprint, text_list};
use crate::{
    error::{InputError, reject},
    object::{
        Json, ObjectId, parse_api_group,
        path::{FieldPath, FieldPattern, PathSegment},
        pod,
    },
    settings::env::is_literal,
    toleration::Toleration,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ListSelector {
    PodSpec,
    Field(FieldPattern),
    Env { name: String, container: Option<String> },
    Key(String),
}

impl ListSelector {
    pub fn new(
        field: Option<String>,
        env: Option<String>,
        container: Option<String>,
        key: Option<String>,
    ) -> Result<Self, InputError> {
        if [&env, &container, &key].into_iter().flatten().any(String::is_empty) {
            reject!("env, container and key cannot be empty");
        }
        Ok(match (field, env, container, key) {
            (None, None, None, None) => Self::PodSpec,
            (Some(field), None, None, None) => Self::Field(field.parse()?),
            (None, Some(name), container, None) => Self::Env { name, container },
            (None, None, None, Some(key)) => Self::Key(key),
            (_, None, Some(_), _) => reject!("container requires env"),
            _ => reject!("specify only one of field, env and key"),
        })
    }

    /// Returns a selector for the list of `object` that the tracking annotation calls `list_name`.
    pub fn from_list_name(object: &Value, list_name: &str) -> Option<Self> {
        let mut candidates = Vec::new();
        if pod::get_template_path(&ObjectId::from_object(object)).is_some() {
            candidates.push(Self::PodSpec);
        }
        if let Some(key) = list_name.strip_prefix("key ") {
            candidates.push(Self::Key(key.to_owned()));
        } else if let Some((name, container)) = list_name.strip_prefix("env ").and_then(|rest| rest.rsplit_once(" of "))
        {
            candidates.push(Self::Env { name: name.to_owned(), container: Some(container.to_owned()) });
        }
        // An item is recorded by its name or its index, and either comes from `[*]` unless the path had the index.
        let mut pattern = String::new();
        for (index, part) in list_name.split('[').enumerate() {
            pattern += &if index == 0 {
                part.to_owned()
            } else {
                format!("?[*]{}", part.split_once(']').unwrap_or_default().1)
            };
        }
        candidates.extend([list_name, &pattern].into_iter().filter_map(|text| text.parse().ok().map(Self::Field)));
        candidates.into_iter().find(|selector| selector.find_list(object, list_name).is_some())
    }

    pub fn find_list(&self, object: &Value, list_name: &str) -> Option<TolerationList> {
        self.resolve_lists(object).ok()?.into_iter().find(|list| list.name == list_name)
    }

    pub fn validate_for_kind(&self, api_version: &str, kind: &str) -> Result<(), InputError> {
        let id = ObjectId {
            group: parse_api_group(api_version).to_owned(),
            kind: kind.to_owned(),
            namespace: None,
            name: String::new(),
        };
        match self {
            _ if id.is_secret() => reject!("a Secret cannot be a target"),
            Self::PodSpec | Self::Env { .. } if pod::get_template_path(&id).is_none() => {
                reject!(
                    "a {kind} has no pod spec; specify the field (or the ConfigMap key) that contains its tolerations"
                )
            }
            Self::Key(_) if !id.is_kind("", "ConfigMap") => {
                reject!("key applies only to ConfigMaps; for a {kind} use field or env")
            }
            Self::Env { .. } if id.is_kind("", "Pod") => {
                reject!("a Pod's env is immutable; target the workload that creates the Pod")
            }
            Self::Field(pattern) => match pattern.iter_segments().next() {
                Some(Some(PathSegment::Key(first_key)))
                    if !["metadata", "apiVersion", "kind"].contains(&first_key.as_str()) =>
                {
                    Ok(())
                }
                _ => reject!("a field cannot start with metadata, apiVersion, kind or *"),
            },
            _ => Ok(()),
        }
    }

    /// Whether [`Self::resolve_lists`] returns the lists of all items, because the path has no index.
    pub fn selects_all_items(&self) -> bool {
        matches!(self, Self::Field(pattern) if !pattern.iter_segments().any(|segment| matches!(segment, Some(PathSegment::Index(_)))))
    }

    /// Returns the selected lists in `object`: one per container for `env`, and one per path match for `field`.
    pub fn resolve_lists(&self, object: &Value) -> Result<Vec<TolerationList>, InputError> {
        let build_pod_spec_path = || {
            FieldPath::from_keys(pod::get_template_path(&ObjectId::from_object(object)).unwrap_or_default())
                .with_keys(&["spec"])
        };
        let build_list = |(name, path)| TolerationList { name, path, encoding: ListEncoding::List };
        Ok(match self {
            Self::PodSpec => {
                let path = build_pod_spec_path().with_keys(&["tolerations"]);
                vec![build_list((path.to_string(), path))]
            }
            Self::Field(pattern) => pattern.expand_paths(object)?.into_iter().map(build_list).collect(),
            Self::Key(key) => {
                vec![TolerationList {
                    name: format!("key {key}"),
                    path: FieldPath::from_keys(&["data", key]),
                    encoding: ListEncoding::Text,
                }]
            }
            Self::Env { name, container } => {
                resolve_env_lists(object, &build_pod_spec_path(), name, container.as_deref())?
            }
        })
    }
}

fn resolve_env_lists(
    object: &Value,
    pod_spec_path: &FieldPath,
    variable: &str,
    container_name: Option<&str>,
) -> Result<Vec<TolerationList>, InputError> {
    let mut containers = Vec::new();
    for list in pod::CONTAINER_LIST_FIELDS {
        for (index, container) in pod_spec_path.get_value(object)[list].as_items().iter().enumerate() {
            containers
                .push((pod_spec_path.clone().with_keys(&[list]).with_index(index).with_keys(&["env"]), container));
        }
    }
    if let Some(container_name) = container_name {
        containers.retain(|(_, container)| container["name"] == container_name);
    } else if containers.iter().any(|(_, container)| container["env"].find_named_item(variable).is_some()) {
        containers.retain(|(_, container)| container["env"].find_named_item(variable).is_some());
    } else {
        containers.truncate(1);
    }
    if containers.is_empty() {
        match container_name {
            Some(name) => reject!("the pod spec has no container {name}"),
            None => reject!("the pod spec has no containers"),
        }
    }
    let build_list = |(path, container): (FieldPath, &Value)| TolerationList {
        name: format!("env {variable} of {}", container["name"].as_text()),
        path,
        encoding: ListEncoding::Env(variable.to_owned()),
    };
    Ok(containers.into_iter().map(build_list).collect())
}

/// One list of tolerations in one object.
#[derive(Debug, Clone)]
pub struct TolerationList {
    /// The name of the list in [`super::added::AddedTolerations`] and in messages.
    pub name: String,
    path: FieldPath,
    encoding: ListEncoding,
}

#[derive(Debug, Clone)]
enum ListEncoding {
    List,
    Text,
    /// `path` refers to an `env` list, and the YAML text is the value of the named variable.
    Env(String),
}

impl TolerationList {
    /// Returns the path to the field, key or env entry, if it exists. If an env name is duplicated, the last entry
    /// takes precedence.
    fn find_entry_path(&self, object: &Value) -> Option<FieldPath> {
        let value = self.path.get_value(object);
        match &self.encoding {
            ListEncoding::Env(name) => value
                .as_items()
                .iter()
                .rposition(|entry| entry["name"] == *name)
                .map(|index| self.path.clone().with_index(index)),
            _ => (!value.is_null()).then(|| self.path.clone()),
        }
    }

    fn get_value_path(&self, entry_path: FieldPath) -> FieldPath {
        if matches!(self.encoding, ListEncoding::Env(_)) { entry_path.with_keys(&["value"]) } else { entry_path }
    }

    pub fn is_present(&self, object: &Value) -> bool {
        self.find_entry_path(object).is_some()
    }

    pub fn read_tolerations(&self, object: &Value) -> Result<Vec<Toleration>, InputError> {
        let Some(entry_path) = self.find_entry_path(object) else { return Ok(Vec::new()) };
        if !is_literal(entry_path.get_value(object)) {
            reject!("the variable uses valueFrom; target the referenced ConfigMap key instead");
        }
        let list = match self.get_value_path(entry_path).get_value(object) {
            Value::String(text) => text_list::parse_list(text),
            other => Toleration::parse_list(other).ok(),
        };
        list.filter(|list| list.iter().all(Toleration::has_toleration_fields))
            .ok_or_else(|| InputError::new("the value is not a list of tolerations"))
    }

    pub fn write_tolerations(&self, object: &mut Value, list: &[Toleration]) -> Result<(), InputError> {
        let build_path_error =
            || InputError::new("cannot set the field: a parent is not a map, or a list index is out of range");
        if let (ListEncoding::Env(name), None) = (&self.encoding, self.find_entry_path(object)) {
            self.path.ensure_value(object).ok_or_else(build_path_error)?.push_item(&[], json!({"name": name}));
        }
        let path = self
            .find_entry_path(object)
            .map_or_else(|| self.path.clone(), |entry_path| self.get_value_path(entry_path));
        let value = path.ensure_value(object).ok_or_else(build_path_error)?;
        *value = match self.encoding {
            ListEncoding::List if !value.is_string() => Toleration::to_list(list),
            _ => text_list::rewrite_list(value.as_text(), list)?.into(),
        };
        Ok(())
    }

    /// Returns `None` unless `self.name` contains a list index.
    pub fn compute_fingerprint(&self, object: &Value) -> Option<String> {
        let has_index = matches!(self.encoding, ListEncoding::List)
            && item_fingerprint::strip_indexes(&self.name) != self.name.replace(['[', ']'], "");
        has_index.then(|| {
            item_fingerprint::compute_fingerprint(
                object,
                &self.path,
                &self.read_tolerations(object).unwrap_or_default(),
            )
        })
    }

    /// Returns the map keys of `self.path`, or `None` if the path contains a list index.
    pub fn get_path_keys(&self) -> Option<Vec<&str>> {
        Some(self.path.get_leading_keys()).filter(|keys| keys.len() == self.path.0.len())
    }

    /// Copies this list from `object` into `patch`, in the format of `kubectl patch` and kustomize.
    pub fn copy_into_patch(&self, patch: &mut Value, object: &Value) {
        let keys = self.path.get_leading_keys();
        let ListEncoding::Env(name) = &self.encoding else {
            return patch.set_path(&keys, object.get_path(&keys).clone());
        };
        let container = FieldPath(self.path.0[..=keys.len()].to_vec()).get_value(object).get_path(&["name"]).as_text();
        let entry = self
            .find_entry_path(object)
            .map_or(json!({"name": name, "$patch": "delete"}), |entry_path| entry_path.get_value(object).clone());
        let mut patched =
            patch.get_path(&keys).find_named_item(container).cloned().unwrap_or(json!({"name": container}));
        patched.upsert_named_item(&["env"], entry);
        patch.upsert_named_item(&keys, patched);
    }

    pub fn remove_list(&self, object: &mut Value) {
        if let Some(entry_path) = self.find_entry_path(object) {
            entry_path.remove_value(object);
        }
    }
}
