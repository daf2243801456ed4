//! The kinds and names that a sidecar has applied, which a later release searches for orphans.

use std::{fmt, str::FromStr};

use crate::{
    error::{InputError, reject},
    object::{ObjectId, kinds::Resource, pod},
};

/// `KIND.GROUP` for a kind in the install namespace, or `KIND.GROUP/[NAMESPACE/]NAME` if permissions are granted by
/// resource name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct InventoryEntry {
    pub kind: String,
    /// `None` for the install namespace, and for a cluster-scoped kind.
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl InventoryEntry {
    /// In `--prune-object`, a placeholder for a namespace that is known only at run time. The record has the actual
    /// namespace.
    pub const WILDCARD_NAMESPACE: &str = "*";

    /// `id.namespace` must be resolved: set for a namespaced kind, and `None` for a cluster-scoped kind.
    pub fn from_object_id(id: &ObjectId, install_namespace: &str) -> Self {
        let is_in_install_namespace = id.namespace.as_deref() == Some(install_namespace);
        Self {
            kind: id.format_qualified_kind(),
            namespace: if is_in_install_namespace { None } else { id.namespace.clone() },
            // Secrets are recorded by name, because listing them would require permission to read every Secret.
            name: (!is_in_install_namespace || id.is_secret()).then(|| id.name.clone()),
        }
    }

    pub fn is_workload(&self) -> bool {
        Resource::find_builtin_by_name(&self.kind)
            .is_some_and(|resource| pod::get_template_path(&resource.build_id("", "")).is_some())
    }
}

impl FromStr for InventoryEntry {
    type Err = InputError;

    /// Validates each segment, because it becomes part of a request URL and the record may have been edited.
    fn from_str(text: &str) -> Result<Self, InputError> {
        let is_dns_name = |segment: &str| {
            segment.starts_with(char::is_alphanumeric)
                && segment.chars().all(|character| character.is_ascii_alphanumeric() || ".-".contains(character))
        };
        let (kind, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [kind] => (kind, None, None),
            [kind, name] => (kind, None, Some(name)),
            [kind, namespace, name] => (kind, Some(namespace), Some(name)),
            _ => ("", None, None),
        };
        if !is_dns_name(kind)
            || !namespace.is_none_or(|namespace| is_dns_name(namespace) || namespace == Self::WILDCARD_NAMESPACE)
            || name.is_some_and(|name| ["", ".", ".."].contains(&name))
        {
            reject!("expected KIND.GROUP, KIND.GROUP/NAME or KIND.GROUP/NAMESPACE/NAME");
        }
        Ok(Self { kind: kind.to_owned(), namespace: namespace.map(str::to_owned), name: name.map(str::to_owned) })
    }
}

impl fmt::Display for InventoryEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        self.namespace.iter().chain(&self.name).try_for_each(|segment| write!(f, "/{segment}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inventory_entry_round_trips_and_rejects_path_traversal() {
        for text in ["DaemonSet.apps", "Secret/token", "ClusterRole.rbac.authorization.k8s.io/system:x", "Role.a/b/c"] {
            assert_eq!(text.parse::<InventoryEntry>().map(|entry| entry.to_string()).as_deref(), Ok(text));
        }
        for text in ["", "a/b/c/d", "Secret/..", "Secret/../x", "a.b?watch=true", "Role.a/b?c/d"] {
            assert!(text.parse::<InventoryEntry>().is_err(), "{text}");
        }
    }
}
