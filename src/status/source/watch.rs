//! Watches the objects that a [`StatusReport`] needs, for `--wait` and `--listen`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{SourceError, list::fetch_namespace_by_name, scopes, warn_about_forbidden_scope};
use crate::{
    cluster::{
        api::Api,
        error::ApiError,
        watch::{ListScope, WatchEvent, WatchSet, WatchStart},
    },
    scheduling::Interner,
    status::{
        model::ListItem,
        query::StatusQuery,
        report::{ClusterSnapshot, StatusReport},
    },
};

const WATCH_TIMEOUT_SECONDS: u32 = 60;

/// The items of one scope, keyed by namespace and name.
type WatchedItems = BTreeMap<(String, String), ListItem>;

pub struct ClusterWatch {
    api: Api,
    query: StatusQuery,
    /// False after a list across all namespaces has failed with 403 Forbidden.
    is_cluster_wide: bool,
    watches: WatchSet,
    observed_items: BTreeMap<ListScope, WatchedItems>,
    scope_errors: BTreeMap<ListScope, ApiError>,
    /// The optional scopes whose watch is forbidden, each with the result of a single `get` request, if any.
    forbidden_scopes: BTreeMap<ListScope, Option<Vec<ListItem>>>,
    pending_forbidden_scopes: Vec<(ListScope, ApiError)>,
    interner: Interner,
    has_changed: bool,
}

impl ClusterWatch {
    pub fn new(api: &Api, query: StatusQuery) -> Self {
        let mut watch = Self {
            api: api.clone(),
            query,
            is_cluster_wide: true,
            watches: WatchSet::new(api.clone(), WATCH_TIMEOUT_SECONDS),
            observed_items: BTreeMap::new(),
            scope_errors: BTreeMap::new(),
            forbidden_scopes: BTreeMap::new(),
            pending_forbidden_scopes: Vec::new(),
            interner: Interner::default(),
            has_changed: false,
        };
        watch.update_watches();
        watch
    }

    /// Waits until the report may have changed and every scope has been listed. This method is cancel safe.
    pub async fn wait_for_change(&mut self) {
        loop {
            if let Some((scope, error)) = self.pending_forbidden_scopes.last() {
                let items = fetch_namespace_by_name(&self.api, scope).await;
                if items.is_none() {
                    warn_about_forbidden_scope(scope, error);
                }
                self.forbidden_scopes.insert(scope.clone(), items);
                self.pending_forbidden_scopes.pop();
                self.update_watches();
            } else if self.has_changed && self.watches.has_all_list_results() {
                self.has_changed = false;
                return;
            } else {
                let (scope, event) = self.watches.receive_event().await;
                let is_end_of_list = !matches!(event, WatchEvent::Present(_));
                self.has_changed |= self.handle_event(&scope, event);
                // The pod scopes depend on the current set of DaemonSets.
                if scope.resource.kind == "DaemonSet" && (is_end_of_list || self.watches.has_all_list_results()) {
                    self.update_watches();
                }
            }
        }
    }

    /// Waits for a change, then continues to process watch events for `interval`.
    pub async fn debounce_changes(&mut self, interval: Duration) {
        self.wait_for_change().await;
        let deadline = Instant::now() + interval;
        while Instant::now() < deadline && timeout_at(deadline, self.wait_for_change()).await.is_ok() {}
        if self.has_changed {
            self.wait_for_change().await;
        }
        self.interner.remove_unused_values();
    }

    pub fn build_report(&self) -> Result<StatusReport, SourceError> {
        if let Some((scope, error)) = self.scope_errors.first_key_value() {
            return Err(SourceError::from_list_error(scope, error.clone()));
        }
        let mut items = self
            .observed_items
            .values()
            .flat_map(WatchedItems::values)
            .chain(self.forbidden_scopes.values().flatten().flatten());
        let mut snapshot = ClusterSnapshot::from_items(&mut items, &self.query.selection);
        snapshot.capture_time = Timestamp::now().as_second();
        snapshot.is_namespace_missing =
            self.query.namespace.as_deref().map(scopes::build_namespace_scope).is_some_and(|scope| {
                self.observed_items.get(&scope).is_some_and(WatchedItems::is_empty)
                    || self.forbidden_scopes.get(&scope).is_some_and(|items| items.as_ref().is_some_and(Vec::is_empty))
            });
        Ok(StatusReport::new(&snapshot, &self.query))
    }

    pub fn into_items(self) -> impl Iterator<Item = ListItem> {
        self.observed_items.into_values().flat_map(WatchedItems::into_values)
    }

    /// Applies `event` to the state of `scope`, and returns whether the report may have changed.
    fn handle_event(&mut self, scope: &ListScope, event: WatchEvent) -> bool {
        if !self.observed_items.contains_key(scope) {
            self.observed_items.insert(scope.clone(), WatchedItems::new());
        }
        let Some(items) = self.observed_items.get_mut(scope) else { return false };
        match event {
            WatchEvent::Present(raw) => {
                let key = (raw.namespace().to_owned(), raw.name().to_owned());
                match ListItem::parse(&scope.resource, raw.json(), &mut self.interner) {
                    Ok(Some(item)) if items.get(&key).is_some_and(|previous| item.is_equivalent_to(previous)) => {
                        return false;
                    }
                    Ok(Some(item)) => {
                        items.insert(key, item);
                    }
                    Ok(None) => return items.remove(&key).is_some(),
                    Err(error) => {
                        self.scope_errors.insert(scope.clone(), kube::Error::SerdeError(error).into());
                    }
                }
            }
            WatchEvent::Removed(raw) => {
                items.remove(&(raw.namespace().to_owned(), raw.name().to_owned()));
            }
            WatchEvent::Listed(listed_ids) => {
                items.retain(|(namespace, name), _| listed_ids.contains(&scope.resource.build_id(namespace, name)));
            }
            WatchEvent::Recovered => {
                self.scope_errors.remove(scope);
            }
            WatchEvent::Failed(error) if error.is_forbidden() && scopes::can_narrow_scope(&self.query, scope) => {
                warn_about_forbidden_scope(scope, &error);
                self.is_cluster_wide = false;
            }
            WatchEvent::Failed(error) if error.is_forbidden() && scopes::is_optional(scope) => {
                self.pending_forbidden_scopes.push((scope.clone(), error));
            }
            WatchEvent::Failed(error) => {
                self.scope_errors.insert(scope.clone(), error);
            }
        }
        true
    }

    fn update_watches(&mut self) {
        let mut desired_scopes: BTreeSet<ListScope> =
            scopes::build_daemon_set_scopes(&self.query, self.is_cluster_wide);
        let mut daemon_sets = Vec::new();
        if desired_scopes.iter().all(|scope| self.observed_items.contains_key(scope)) {
            for items in desired_scopes.iter().filter_map(|scope| self.observed_items.get(scope)) {
                daemon_sets.extend(items.values().filter_map(ListItem::as_daemon_set));
            }
        }
        let dependent_scopes =
            scopes::build_dependent_scopes(&self.query, &mut daemon_sets.into_iter().map(AsRef::as_ref), true);
        desired_scopes.extend(dependent_scopes.into_iter().filter(|scope| !self.forbidden_scopes.contains_key(scope)));
        self.observed_items.retain(|scope, _| desired_scopes.contains(scope));
        self.scope_errors.retain(|scope, _| desired_scopes.contains(scope));
        self.watches.set_scopes(desired_scopes.into_iter().map(|scope| (scope, WatchStart::Immediate)).collect());
    }
}
