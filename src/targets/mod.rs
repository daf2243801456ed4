//! Tolerations in objects that another controller or tool manages: selects the objects and their toleration lists, and
//! computes the edits.
//!
//! An admission [`policy`] adds tolerations to a pod spec where policies are supported, and a patch adds all other
//! tolerations. In both cases [`edit`] computes a single write per object. Annotations on the object record the entries
//! [`added`] by a patch and [`admitted`] by a policy, so that only those entries are ever removed.

pub mod added;
pub mod admitted;
pub mod edit;
pub mod initial_entries;
pub mod insertion;
pub mod item_fingerprint;
pub mod list_editor;
pub mod location;
pub mod managers;
pub mod owner;
pub mod policy;
pub mod policy_set;
mod policy_spec;
pub mod propagation;
pub mod reapply_counter;
pub mod request;
pub mod retention;
pub mod settings_digest;
mod text_list;
pub mod whitelist;

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use self::location::ListSelector;
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{SourceFile, parse},
    object::{Json, keys, kinds::Resource},
    toleration::Toleration,
};

/// As a target's `name`, matches every object of the kind. As a target's `namespace`, matches every namespace.
pub const WILDCARD: &str = "*";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ObjectSelection {
    Name(String),
    Labels(String),
    All,
}

/// One entry of a targets file.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub api_version: String,
    pub kind: String,
    /// `None` for the deployer's namespace, or [`WILDCARD`] for all namespaces.
    pub namespace: Option<String>,
    pub selection: ObjectSelection,
    pub location: ListSelector,
    /// The initial entries for a list that is absent or empty. With `None`, such a list is skipped.
    pub start_with: Option<Vec<Toleration>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a mapping such as {kind: DaemonSet, name: x}")]
struct TargetsFileEntry {
    #[serde(rename = "apiVersion")]
    api_version: Option<String>,
    #[serde(rename = "kind")]
    kind: String,
    #[serde(rename = "namespace")]
    namespace: Option<String>,
    #[serde(rename = "name")]
    name: Option<String>,
    #[serde(rename = "selector")]
    selector: Option<String>,
    #[serde(rename = "field")]
    field: Option<String>,
    #[serde(rename = "env")]
    env: Option<String>,
    #[serde(rename = "container")]
    container: Option<String>,
    #[serde(rename = "key")]
    key: Option<String>,
}

pub fn load_targets(file: &SourceFile) -> Result<Vec<Target>, InputError> {
    let mut targets = Vec::new();
    for document in
        parse::parse_documents(&file.decode_text()?, &mut parse::ParseLimits::default()).with_location(&file.name)?
    {
        let Value::Array(entries) = document.value else {
            reject!(
                "{}:{}: expected a list of targets, each like `- {{kind: DaemonSet, name: x}}`",
                file.name,
                document.line
            );
        };
        for entry in entries {
            targets.push(Target::from_entry(entry).with_location(format_args!(
                "{}: target {}",
                file.name,
                targets.len() + 1
            ))?);
        }
    }
    Ok(targets)
}

impl Target {
    /// The namespace to list. `None` for all namespaces.
    pub fn resolve_namespace<'a>(&'a self, default_namespace: &'a str) -> Option<&'a str> {
        let namespace = self.namespace.as_deref().unwrap_or(default_namespace);
        if namespace == WILDCARD { None } else { Some(namespace) }
    }

    /// The prefix of the name under which a packaged sidecar dry-runs the pods of this target's workloads.
    pub fn get_probe_prefix(&self) -> &str {
        match &self.selection {
            ObjectSelection::Name(name) => name,
            ObjectSelection::Labels(_) | ObjectSelection::All => keys::PROGRAM_NAME,
        }
    }

    pub fn validate_location(&self) -> Result<(), InputError> {
        if self.start_with.is_some() && self.location == ListSelector::PodSpec {
            reject!("initial entries (startWith) require field, env or key; a pod spec does not use them");
        }
        self.location.validate_for_kind(&self.api_version, &self.kind)
    }

    fn from_entry(mut entry: Value) -> Result<Self, InputError> {
        let start_with = entry
            .remove_path(&["startWith"])
            .map(|list| initial_entries::read_initial_entries(&list).with_location("startWith"))
            .transpose()?;
        if let Some((key, _)) = entry.iter_fields().find(|(key, _)| key.to_lowercase().starts_with("start")) {
            reject!("unknown field `{key}`; expected startWith");
        }
        if let Some((key, _)) = entry.iter_fields().find(|(_, value)| !value.is_string() && !value.is_null()) {
            reject!(
                "{key} must be a string{}",
                if key == "selector" { ", as for kubectl -l: a=b,c=d" } else { "; quote the value" }
            );
        }
        let parsed: TargetsFileEntry = serde_json::from_value(entry).map_err(InputError::new)?;
        let (api_version, kind) = match (parsed.api_version, Resource::find_builtin_by_name(&parsed.kind)) {
            (Some(api_version), _) => (api_version, parsed.kind),
            (None, Some(builtin)) => (builtin.api_version, builtin.kind),
            (None, None) => reject!("{:?} is not a built-in kind, so it requires an apiVersion", parsed.kind),
        };
        let selection = match (parsed.name, parsed.selector) {
            (Some(name), None) if name == WILDCARD => ObjectSelection::All,
            (Some(name), None) => ObjectSelection::from_name(&name)?,
            (None, Some(selector)) => ObjectSelection::from_selector(&selector)?,
            _ => reject!("specify either a name, which may be \"*\", or a selector"),
        };
        let location = ListSelector::new(parsed.field, parsed.env, parsed.container, parsed.key)?;
        let namespace = parsed.namespace.filter(|namespace| !namespace.is_empty());
        if let Some(namespace) = namespace.as_ref().filter(|namespace| *namespace != WILDCARD) {
            ObjectSelection::from_name(namespace).with_location("namespace")?;
        }
        let target = Self { api_version, kind, namespace, selection, location, start_with };
        target.validate_location()?;
        Ok(target)
    }
}

impl fmt::Display for ObjectSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Name(text) | Self::Labels(text) => text,
            Self::All => WILDCARD,
        })
    }
}

impl ObjectSelection {
    pub fn from_name(name: &str) -> Result<Self, InputError> {
        if name.is_empty()
            || name.contains(|character: char| "/%,=\\*".contains(character) || character.is_whitespace())
        {
            reject!("{name:?} is not a valid object name");
        }
        Ok(Self::Name(name.to_owned()))
    }

    /// Rejects an empty `selector`, such as from an unset shell variable, because it would match every object.
    pub fn from_selector(selector: &str) -> Result<Self, InputError> {
        if selector.trim().is_empty() {
            reject!("the selector is empty");
        }
        Ok(Self::Labels(selector.to_owned()))
    }
}
