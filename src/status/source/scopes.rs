//! Computes the list scopes that a [`StatusQuery`] requires.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{apps::v1 as apps, core::v1 as core, storage::v1::CSINode};

use crate::{
    cluster::watch::ListScope,
    object::{kinds::Resource, pod, selector::Labels},
    status::{
        model::DaemonSet,
        query::{DaemonSetSelection, StatusQuery},
    },
};

/// `is_cluster_wide` is false after a list across all namespaces has failed with 403 Forbidden.
pub fn build_daemon_set_scopes(query: &StatusQuery, is_cluster_wide: bool) -> BTreeSet<ListScope> {
    let build_scope = |namespace: Option<&str>| ListScope::new(Resource::from_type::<apps::DaemonSet>(), namespace);
    match &query.selection {
        DaemonSetSelection::ByName(ids) => {
            ids.iter().map(|id| build_scope(id.namespace.as_deref()).with_name(&id.name)).collect()
        }
        DaemonSetSelection::ByLabels(selector) => {
            [build_scope(query.namespace.as_deref()).with_label_selector(&selector.to_string())].into()
        }
        DaemonSetSelection::ByDeployer(_) if is_cluster_wide => [build_scope(None)].into(),
        DaemonSetSelection::All | DaemonSetSelection::ByDeployer(_) => [build_scope(query.namespace.as_deref())].into(),
    }
}

/// Returns whether the namespace of `query` can be listed as a fallback if `scope` is forbidden.
pub fn can_narrow_scope(query: &StatusQuery, scope: &ListScope) -> bool {
    matches!(query.selection, DaemonSetSelection::ByDeployer(_))
        && scope.resource.kind == "DaemonSet"
        && scope.namespace.is_none()
}

/// Returns whether a report can be built without `scope`, in which case permission to list it is not required.
pub fn is_optional(scope: &ListScope) -> bool {
    ["Namespace", "ControllerRevision"].contains(&scope.resource.kind.as_str())
}

pub fn build_namespace_scope(name: &str) -> ListScope {
    ListScope::new(Resource::from_type::<core::Namespace>(), None).with_name(name)
}

pub fn get_selected_name(scope: &ListScope) -> Option<&str> {
    scope.field_selector.as_deref()?.strip_prefix("metadata.name=")
}

/// Returns the scopes, other than the DaemonSet scopes, that are needed to evaluate `daemon_sets`.
///
/// Pods are listed per namespace, so that the API server does not scan every pod in the cluster. Each watch needs its
/// own connection, however, so a cluster-wide query uses a single pod scope if `is_watch` is true.
pub fn build_dependent_scopes(
    query: &StatusQuery,
    daemon_sets: &mut dyn Iterator<Item = &DaemonSet>,
    is_watch: bool,
) -> BTreeSet<ListScope> {
    let pod_resource = Resource::from_type::<core::Pod>();
    let revision_resource = Resource::from_type::<apps::ControllerRevision>();
    let mut scopes = BTreeSet::from([ListScope::new(Resource::from_type::<core::Node>(), None)]);
    if query.criteria.csi_driver.is_some() {
        scopes.insert(ListScope::new(Resource::from_type::<CSINode>(), None));
    }
    let is_whole_cluster = query.is_cluster_wide();
    if is_whole_cluster {
        scopes.insert(ListScope::new(Resource::from_type::<core::Namespace>(), None));
        scopes.insert(ListScope::new(revision_resource.clone(), None).with_label_selector(pod::REVISION_HASH_LABEL));
        if is_watch {
            scopes.insert(ListScope::new(pod_resource, None).with_label_selector(pod::REVISION_HASH_LABEL));
            return scopes;
        }
    }
    if let Some(namespace) = &query.namespace {
        scopes.insert(build_namespace_scope(namespace));
    }
    // Build one scope per namespace, with a selector of the `matchLabels` that all of its DaemonSets share.
    let mut shared_labels: BTreeMap<&str, Labels> = BTreeMap::new();
    for daemon_set in daemon_sets.filter(|daemon_set| query.selection.includes_daemon_set(daemon_set)) {
        let labels = shared_labels.entry(daemon_set.get_namespace()).or_insert_with(|| daemon_set.match_labels.clone());
        labels.retain(|key, value| daemon_set.match_labels.get(key) == Some(value));
    }
    for (namespace, labels) in shared_labels {
        let selector = labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
        // Without shared labels, the revision label excludes the pods of Deployments and Jobs.
        let pod_selector = if labels.is_empty() { pod::REVISION_HASH_LABEL } else { &selector };
        scopes.insert(ListScope::new(pod_resource.clone(), Some(namespace)).with_label_selector(pod_selector));
        if !is_whole_cluster {
            scopes.insert(ListScope::new(revision_resource.clone(), Some(namespace)).with_label_selector(&selector));
            scopes.insert(build_namespace_scope(namespace));
        }
    }
    scopes
}
