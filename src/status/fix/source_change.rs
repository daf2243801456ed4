//! The change to make in the source of Helm or a GitOps tool.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{helm_values::KeySelection, inputs::ReleaseInputs};
use crate::{
    object::{
        Json, ObjectId,
        owner::{HelmRelease, Owner},
        path::FieldPath,
        yaml::to_yaml,
    },
    status::model::DaemonSet,
    targets::edit::contains_ignoring_seconds,
    text::{format_truncated_list, wrap_paragraph},
    toleration::Toleration,
};

/// An object that Helm or a GitOps tool writes, and from which a DaemonSet's tolerations come.
pub struct SourceObject<'a> {
    pub tool: Owner,
    pub api_version: &'a str,
    pub id: ObjectId,
    /// The path and the entries of the object's list. `None` if it is not known which list applies to the DaemonSet.
    pub list: Option<(FieldPath, &'a [Toleration])>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceLocation {
    HelmKey(Vec<String>),
    /// The list at `keys` in the manifest of `id`.
    Manifest {
        api_version: String,
        id: ObjectId,
        keys: Vec<String>,
    },
    /// Contains a sentence about where the list may belong.
    Unknown(String),
    /// The chart does not let the values set the object's tolerations.
    NoSetting,
}

#[derive(Debug, Clone)]
pub struct SourceSetting {
    pub tool: Owner,
    pub location: SourceLocation,
    /// The current entries at `location`.
    pub tolerations: Vec<Toleration>,
    /// Sentences that precede the change, as comments.
    notes: Vec<String>,
    /// Whether a patch has made another client the field manager of a list that the change sets.
    has_patched_list: bool,
}

#[derive(Debug, Clone)]
pub struct SourceChange {
    pub owner: Owner,
    /// The public spelling.
    pub format: &'static str,
    /// YAML.
    pub content: String,
}

impl SourceSetting {
    pub fn from_object(
        object: SourceObject<'_>,
        daemon_set: &DaemonSet,
        releases: &BTreeMap<HelmRelease, ReleaseInputs>,
    ) -> Self {
        let SourceObject { tool, api_version, id, list } = object;
        let mut tolerations = list.as_ref().map_or_default(|(_, entries)| entries.to_vec());
        let values = tool.as_helm_release().and_then(|release| releases.get(release)).map(|release| &release.values);
        let mut notes = Vec::new();
        let location = match (values, list) {
            (Some(Err(error)), _) => SourceLocation::Unknown(format!("The release's values cannot be read: {error}.")),
            (Some(Ok(values)), None) => describe_candidates(&values.list_candidates(&id)),
            (Some(Ok(values)), Some(_)) => match values.select_key(&id, daemon_set) {
                KeySelection::Key(key) => {
                    tolerations = key.tolerations.clone().unwrap_or_default();
                    notes = values.describe_key(&id, key);
                    SourceLocation::HelmKey(key.path.clone())
                }
                KeySelection::Candidates(paths) => describe_candidates(&paths),
                KeySelection::NoSetting => SourceLocation::NoSetting,
            },
            (None, Some((path, _))) if path.get_leading_keys().len() == path.0.len() => {
                let keys = path.get_leading_keys().into_iter().map(str::to_owned).collect();
                SourceLocation::Manifest { api_version: api_version.to_owned(), id, keys }
            }
            (None, Some((path, _))) => SourceLocation::Unknown(format!("The list is {path} of {id}.")),
            (None, None) => {
                SourceLocation::Unknown(format!("The source has {id}, whose setting for the DaemonSet is not known."))
            }
        };
        Self { tool, location, tolerations, notes, has_patched_list: false }
    }

    /// Adds the entries of `patched_list`, a live list that the change overwrites, so that no pod loses its toleration.
    pub fn retain_patched_entries(&mut self, patched_list: &[Toleration]) {
        self.has_patched_list = true;
        for entry in patched_list {
            if !contains_ignoring_seconds(&self.tolerations, entry) {
                self.tolerations.push(entry.clone());
            }
        }
    }

    /// Whether other DaemonSets can take their tolerations from the same location.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, SourceLocation::HelmKey(_) | SourceLocation::Manifest { .. })
    }

    /// Returns the change that sets the list to `tolerations`. `None` if the source has no such setting.
    pub fn build_change(&self, tolerations: &[Toleration]) -> Option<SourceChange> {
        let (format, mut document, keys): (_, _, &[String]) = match &self.location {
            SourceLocation::HelmKey(keys) => ("helm-values", Value::Null, keys),
            SourceLocation::Manifest { api_version, id, keys } => {
                let mut header = json!({"apiVersion": api_version, "kind": id.kind, "metadata": {"name": id.name}});
                if let Some(namespace) = &id.namespace {
                    header.set_path(&["metadata", "namespace"], namespace.as_str());
                }
                ("kustomize-patch", header, keys)
            }
            SourceLocation::Unknown(_) => ("tolerations", Value::Null, &[]),
            SourceLocation::NoSetting => return None,
        };
        document.set_path(&Vec::from_iter(keys.iter().map(String::as_str)), Toleration::to_list(tolerations));
        let mut content = String::new();
        if let SourceLocation::Unknown(hint) = &self.location {
            content += &wrap_paragraph(hint, "# ", "# ");
        }
        for note in &self.notes {
            content += &wrap_paragraph(note, "# ", "# ");
        }
        if self.has_patched_list && matches!(self.tool, Owner::HelmRelease(_)) {
            content += "# The live list has been patched, so with Helm 4, pass --force-conflicts.\n";
        }
        content += &to_yaml(&document).ok()?;
        Some(SourceChange { owner: self.tool.clone(), format, content })
    }

    /// Returns an instruction without final punctuation.
    pub fn describe_change(&self) -> String {
        let tool = &self.tool;
        match &self.location {
            SourceLocation::HelmKey(path) => format!("set the key `{}` in the values of {tool}", path.join(".")),
            SourceLocation::Manifest { id, .. } => format!("patch {id} in the source of {tool}"),
            SourceLocation::Unknown(_) if tool.as_helm_release().is_some() => {
                format!("set the list in the values of {tool}")
            }
            SourceLocation::Unknown(_) => format!("set the list in the source of {tool}"),
            SourceLocation::NoSetting => {
                format!("change the chart of {tool}, which has no setting for these tolerations")
            }
        }
    }
}

fn describe_candidates(paths: &[String]) -> SourceLocation {
    SourceLocation::Unknown(match paths {
        [] => "No key of the stored values names tolerations; see the chart's documentation.".to_owned(),
        _ => format!(
            "The key may be {}, or one that the values do not have yet; see the chart's documentation. Retain the key's \
             current entries.",
            format_truncated_list(paths, 800)
        ),
    })
}
