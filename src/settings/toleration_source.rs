//! The object in which an administrator sets the tolerations that a sidecar propagates.

use serde_json::{Value, json};

use super::{
    config_kind::{CONFIG_NAME, ConfigKind},
    deployer::Deployer,
};
use crate::{
    object::path::FieldPath,
    text::{CommandPrinter, ShellCommand},
    toleration::{
        Toleration,
        patch::{ListLocation, TolerationChange, build_patch_command},
    },
};

#[derive(Debug, Clone, PartialEq)]
pub struct TolerationSource {
    pub kind: TolerationSourceKind,
    pub namespace: String,
    pub name: String,
    pub tolerations: Vec<Toleration>,
    list_presence: ListPresence,
}

/// How much of the path to the toleration list exists in the object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ListPresence {
    Present,
    Absent,
    /// The Subscription has no `spec.config`, or the config resource has no `spec`.
    ParentAbsent,
}

impl ListPresence {
    pub fn from_subscription(subscription: &Value) -> Self {
        Self::from_parent(&subscription["spec"]["config"])
    }

    /// `parent` is the mapping that has the key `tolerations`.
    fn from_parent(parent: &Value) -> Self {
        match parent {
            Value::Null => Self::ParentAbsent,
            _ if parent["tolerations"].is_null() => Self::Absent,
            _ => Self::Present,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TolerationSourceKind {
    Subscription,
    ConfigResource(ConfigKind),
    Deployer,
    /// OLM v1 generates the deployer from the ClusterExtension, and would revert a patch of the deployer.
    ClusterExtension,
}

impl TolerationSource {
    /// `subscription` describes the Subscription that installed `deployer`.
    pub fn new(deployer: &Deployer, subscription: Option<(&str, &[Toleration], ListPresence)>) -> Self {
        let kind = match subscription {
            Some(_) => TolerationSourceKind::Subscription,
            None if deployer.cluster_extension.is_some() => TolerationSourceKind::ClusterExtension,
            None => TolerationSourceKind::Deployer,
        };
        let deployer_presence =
            if deployer.tolerations.is_empty() { ListPresence::Absent } else { ListPresence::Present };
        let (name, tolerations, list_presence) =
            subscription.unwrap_or((&deployer.name, &deployer.tolerations, deployer_presence));
        Self {
            kind,
            namespace: deployer.namespace.clone(),
            name: name.to_owned(),
            tolerations: tolerations.to_vec(),
            list_presence,
        }
    }

    /// Returns the config resource of `config_kind` as the source, unless `self` is a Subscription. `spec` is the
    /// `spec` of that resource as the API server stores it, or null.
    #[must_use]
    pub fn with_config_resource(self, config_kind: &ConfigKind, spec: &Value) -> Self {
        if self.kind == TolerationSourceKind::Subscription {
            return self;
        }
        Self {
            kind: TolerationSourceKind::ConfigResource(config_kind.clone()),
            namespace: self.namespace,
            name: CONFIG_NAME.to_owned(),
            tolerations: Toleration::parse_list(&spec["tolerations"]).unwrap_or_default(),
            list_presence: ListPresence::from_parent(spec),
        }
    }

    /// Returns the noun for the source in messages.
    pub fn get_display_kind(&self) -> &str {
        match &self.kind {
            TolerationSourceKind::Subscription => "Subscription",
            TolerationSourceKind::ConfigResource(config_kind) => &config_kind.kind,
            TolerationSourceKind::Deployer | TolerationSourceKind::ClusterExtension => "deployer",
        }
    }

    /// Returns the kind for `kubectl patch`, and the path of the list. `None` for a ClusterExtension.
    pub fn get_location(&self) -> Option<(String, &'static [&'static str])> {
        match &self.kind {
            TolerationSourceKind::Subscription => {
                Some(("subscriptions.operators.coreos.com".to_owned(), &["spec", "config", "tolerations"]))
            }
            TolerationSourceKind::ConfigResource(config_kind) => {
                Some((config_kind.format_crd_name(), &["spec", "tolerations"]))
            }
            TolerationSourceKind::Deployer => {
                Some(("deployment".to_owned(), &["spec", "template", "spec", "tolerations"]))
            }
            TolerationSourceKind::ClusterExtension => None,
        }
    }

    /// Returns `None` for a ClusterExtension.
    pub fn build_patch_command(&self, changes: &[TolerationChange]) -> Option<ShellCommand> {
        let (kind, path) = self.get_location()?;
        let location = ListLocation {
            kind,
            namespace: Some(&self.namespace),
            name: &self.name,
            path: FieldPath::from_keys(path),
            current_tolerations: &self.tolerations,
        };
        Some(build_patch_command(location, changes))
    }

    /// Formats a single-line `kubectl` command that appends `tolerations`. An Event retains the command, so the command
    /// fails instead of replacing a list that has been created since.
    pub fn format_append_command(&self, tolerations: impl Iterator<Item = Toleration>) -> Option<String> {
        let (kind, path) = self.get_location()?;
        let pointer = format!("/{}", path.join("/"));
        let entries: Vec<Value> = tolerations.map(|toleration| toleration.to_value()).collect();
        let build_creation = |pointer: &str, value: Value| json!([{"op": "test", "path": pointer, "value": null}, {"op": "add", "path": pointer, "value": value}]);
        let patch = match self.list_presence {
            ListPresence::Present => entries
                .iter()
                .map(|entry| json!({"op": "add", "path": format!("{pointer}/-"), "value": entry}))
                .collect(),
            ListPresence::Absent => build_creation(&pointer, json!(entries)),
            ListPresence::ParentAbsent => {
                build_creation(pointer.trim_end_matches("/tolerations"), json!({"tolerations": entries}))
            }
        };
        let command = ShellCommand::Patch {
            namespace: Some(self.namespace.clone()),
            kind,
            name: self.name.clone(),
            patch_type: "json",
            patch: patch.to_string(),
        };
        let printer =
            CommandPrinter { program_tokens: Vec::new(), kubectl_command: "kubectl", cluster_flags: Vec::new() };
        Some(printer.format_single_line(&command))
    }
}
