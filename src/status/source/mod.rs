//! The source of the objects in a report: a cluster, or files saved from a cluster. Both serve the same list scopes.

pub mod capture;
mod causes;
mod documents;
pub mod files;
mod list;
pub mod lookup;
mod must_gather;
mod pods;
mod scopes;
pub mod watch;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use self::files::Dump;
use super::{
    model::{
        DaemonSet, ListItem,
        node_template::{build_template_node, list_template_resources},
    },
    query::StatusQuery,
    report::{ClusterSnapshot, StatusReport},
};
use crate::{
    cluster::{api::Api, error::ApiError, watch::ListScope},
    error::InputError,
    scheduling::GapCause,
    scheduling::Interner,
    text::format_truncated_list,
};

/// Lets the API server encode one page while this process decodes another. Each additional list costs a page of memory.
const MAX_CONCURRENT_LISTS: usize = 2;

#[derive(Clone, Copy)]
pub enum ObjectSource<'a> {
    Cluster(&'a Api),
    Files(&'a Dump),
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("cannot list {scope}: {error}")]
    List { scope: String, error: ApiError },
    #[error("{0}")]
    Request(ApiError),
    #[error(transparent)]
    Input(#[from] InputError),
    /// The object that an argument names does not exist.
    #[error("{0}")]
    NotFound(String),
    #[error("timed out after {0:?} waiting for a response from the API server")]
    Timeout(Duration),
}

impl From<ApiError> for SourceError {
    fn from(error: ApiError) -> Self {
        Self::Request(error)
    }
}

impl SourceError {
    pub(super) fn from_list_error(scope: &ListScope, error: ApiError) -> Self {
        Self::List { scope: scope.to_string(), error }
    }

    fn from_missing_scope(scope: &ListScope) -> Self {
        let scope = ListScope { label_selector: None, ..scope.clone() };
        Self::Input(InputError(format!("the input files contain no {scope}")))
    }

    pub fn as_api_error(&self) -> Option<&ApiError> {
        match self {
            Self::List { error, .. } | Self::Request(error) => Some(error),
            Self::Input(_) | Self::NotFound(_) | Self::Timeout(_) => None,
        }
    }
}

/// The items of each scope, or `None` if the scope is forbidden or absent from the input files.
type ObjectLists = BTreeMap<ListScope, Option<Vec<ListItem>>>;

impl ObjectSource<'_> {
    pub async fn build_report(self, query: &StatusQuery) -> Result<StatusReport, SourceError> {
        let daemon_sets = self.list_daemon_sets(query).await?;
        let dependent_scopes = scopes::build_dependent_scopes(query, &mut daemon_sets.iter().map(Rc::as_ref), false);
        let lists = self.fetch_lists(query, dependent_scopes).await?;
        let mut items: Vec<ListItem> = daemon_sets.into_iter().map(ListItem::DaemonSet).collect();
        for resource in list_template_resources() {
            for object in self.list_optional_objects(resource).await {
                let nodes = lists.values().flatten().flatten().filter_map(ListItem::as_node);
                items.extend(build_template_node(&object, nodes).map(|node| ListItem::Node(Rc::new(node))));
            }
        }
        let mut report = self.evaluate_lists(query, &items, &lists);
        report.attach_pods(lists.into_values().flatten().flatten());
        Ok(report)
    }

    fn evaluate_lists(self, query: &StatusQuery, items: &[ListItem], lists: &ObjectLists) -> StatusReport {
        let mut snapshot =
            ClusterSnapshot::from_items(&mut lists.values().flatten().flatten().chain(items), &query.selection);
        if snapshot.nodes.values().any(|node| node.startup_taint_time.is_some()) {
            snapshot.capture_time = self.get_capture_time(None);
        }
        let Self::Files(dump) = self else {
            let namespace_list =
                query.namespace.as_deref().and_then(|name| lists.get(&scopes::build_namespace_scope(name)));
            snapshot.is_namespace_missing = matches!(namespace_list, Some(Some(items)) if items.is_empty());
            return StatusReport::new(&snapshot, query);
        };
        let namespaces_without_pods: BTreeSet<&str> = lists
            .iter()
            .filter(|(scope, items)| scope.resource.kind == "Pod" && items.is_none())
            .filter_map(|(scope, _)| scope.namespace.as_deref())
            .collect();
        for daemon_set in snapshot.daemon_sets.values().copied() {
            // The DaemonSet's status determines whether the input files should contain pods for it.
            let expects_pods = daemon_set.rollout.has_pods
                || (!daemon_set.rollout.is_generation_observed
                    && namespaces_without_pods.contains(daemon_set.get_namespace()));
            if expects_pods && !snapshot.pods.contains_key(daemon_set.uid.as_str()) {
                snapshot.uids_with_missing_pods.insert(&daemon_set.uid);
            }
        }
        let mut report = StatusReport::new(&snapshot, query);
        report.missing_object_messages.extend(dump.describe_missing_files(query.namespace.as_deref()));
        warn_about_missing_kinds(&snapshot, &report, namespaces_without_pods);
        report
    }

    /// Returns the time at which the objects were read, in seconds since the Unix epoch. For input files, the Events in
    /// `event_namespace` improve the estimate.
    pub fn get_capture_time(self, event_namespace: Option<&str>) -> i64 {
        match self {
            Self::Files(dump) if let Some(time) = dump.estimate_capture_time(event_namespace) => time,
            _ => Timestamp::now().as_second(),
        }
    }

    /// Lists the DaemonSets that `query` selects, without evaluating their coverage.
    pub async fn list_daemon_sets(self, query: &StatusQuery) -> Result<Vec<Rc<DaemonSet>>, SourceError> {
        let mut lists = self.fetch_lists(query, scopes::build_daemon_set_scopes(query, true)).await?;
        if lists.values().any(Option::is_none) {
            lists = self.fetch_lists(query, scopes::build_daemon_set_scopes(query, false)).await?;
        }
        let daemon_sets = lists.values().flatten().flatten().filter_map(ListItem::as_daemon_set);
        Ok(daemon_sets.filter(|daemon_set| query.selection.includes_daemon_set(daemon_set)).cloned().collect())
    }

    async fn fetch_lists(
        self,
        query: &StatusQuery,
        list_scopes: BTreeSet<ListScope>,
    ) -> Result<ObjectLists, SourceError> {
        let interner = RefCell::new(Interner::default());
        let consistency = query.get_consistency();
        let fetch_list = async |scope: ListScope| {
            let items = match self {
                Self::Cluster(api) => match list::list_items(api, &scope, consistency, &interner).await {
                    Err(error)
                        if error.is_forbidden()
                            && (scopes::is_optional(&scope) || scopes::can_narrow_scope(query, &scope)) =>
                    {
                        warn_about_forbidden_scope(&scope, &error);
                        None
                    }
                    result => Some(result.map_err(|error| SourceError::from_list_error(&scope, error))?),
                },
                Self::Files(dump) => match dump.list_items(&scope, &mut interner.borrow_mut())? {
                    None if !scopes::is_optional(&scope) && scope.resource.kind != "Pod" => {
                        return Err(dump.build_missing_kind_error(&scope));
                    }
                    items => items,
                },
            };
            Ok((scope, items))
        };
        let mut results = stream::iter(list_scopes).map(fetch_list).buffer_unordered(MAX_CONCURRENT_LISTS);
        let mut lists = ObjectLists::new();
        while let Some(result) = results.next().await {
            let (scope, items) = result?;
            lists.insert(scope, items);
        }
        Ok(lists)
    }
}

fn warn_about_forbidden_scope(scope: &ListScope, error: &ApiError) {
    match scope.resource.kind.as_str() {
        "DaemonSet" => tracing::warn!("listing DaemonSets in one namespace only: {error}"),
        "Namespace" => tracing::warn!("a namespace's node selector and whitelist are not known: {error}"),
        // ControllerRevisions matter only after a rollback, and the DaemonSet's status is usually sufficient then.
        _ => {}
    }
}

fn warn_about_missing_kinds(
    snapshot: &ClusterSnapshot<'_>,
    report: &StatusReport,
    namespaces_without_pods: BTreeSet<&str>,
) {
    let log_warning = |names: BTreeSet<&str>, description: &str, consequence: &str| {
        if !names.is_empty() {
            let names = format_truncated_list(&Vec::from_iter(names), 60);
            tracing::warn!("the input files contain no {description} {names}{consequence}");
        }
    };
    let mut missing_namespaces = BTreeSet::new();
    let mut missing_nodes = BTreeSet::new();
    let mut namespaces_without_revisions = BTreeSet::new();
    for coverage in &report.coverages {
        let daemon_set = &coverage.daemon_set;
        if coverage.namespace.is_none() {
            missing_namespaces.insert(daemon_set.get_namespace());
        }
        for pod in snapshot.pods.get(daemon_set.uid.as_str()).into_iter().flatten() {
            if pod.is_active_on_node() && !snapshot.nodes.contains_key(&*pod.node_name) {
                missing_nodes.insert(&*pod.node_name);
            }
        }
        if coverage.has_cause(|cause| matches!(cause, GapCause::OutdatedPod(_))) && !snapshot.has_revisions(daemon_set)
        {
            namespaces_without_revisions.insert(daemon_set.get_namespace());
        }
    }
    log_warning(namespaces_without_pods, "Pods in", "");
    log_warning(missing_namespaces, "Namespace", ", so its node selector and whitelist are not known");
    log_warning(missing_nodes, "Node", ", though pods run there");
    log_warning(
        namespaces_without_revisions,
        "ControllerRevisions in",
        ", so a pod that is current after a rollback may be reported as outdated",
    );
}
