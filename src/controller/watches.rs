//! Maintains the set of watches and handles watch events.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    rc::Rc,
};

use k8s_openapi::{
    api::{
        core::v1::{Pod, Secret, ServiceAccount},
        rbac::v1::ClusterRole,
    },
    jiff::Timestamp,
};
use serde_json::Value;

use super::{
    Controller, PlanningStep,
    config::RunMode,
    inputs::ReadState,
    queue::{Schedule, Task},
    record_selection,
    record_selection::NameVersion,
    reporter::Topic,
};
use crate::{
    cluster::{
        api::Api,
        inputs,
        inputs::SubscriptionLookup,
        watch::{ListScope, WatchEvent, WatchSet, WatchStart},
    },
    object::{LiveMetadata, kinds::Resource, owner::OwnerReference},
    plan::{
        ApplyStage, ownership,
        ownership::ClusterOwner,
        record::{InstallationRecord, inventory::InventoryEntry},
    },
    reconcile::record,
    serve::events::EventReason,
    settings::{claim, claim::Claim, deployer::Deployer, env::ContainerEnv, subscription},
};

/// A controller input that is watched in addition to the managed objects and the targets.
#[derive(Debug, Clone, PartialEq)]
enum WatchedInput {
    Deployer,
    Subscriptions,
    ConfigResource,
    SettingsSecret,
    ServiceAccount,
    Record(NameVersion),
    ClusterOwner,
    /// The Deployment or pod of a newer sidecar. If the successor is deleted, as in a rollback, this sidecar reclaims
    /// the successor's objects.
    Successor(Rc<Claim>),
}

pub struct WatchRegistry {
    pub watches: WatchSet,
    inputs_by_scope: BTreeMap<ListScope, WatchedInput>,
    /// The scopes whose watch is failing. Objects in these scopes are counted as out of sync.
    pub failing_scopes: BTreeSet<ListScope>,
}

impl WatchRegistry {
    pub fn new(api: &Api, mode: RunMode) -> Self {
        let timeout_seconds = match mode {
            RunMode::Sidecar { watch_timeout_seconds } => watch_timeout_seconds,
            RunMode::Once | RunMode::Diff => 1,
        };
        Self {
            watches: WatchSet::new(api.clone(), timeout_seconds),
            inputs_by_scope: BTreeMap::new(),
            failing_scopes: BTreeSet::new(),
        }
    }
}

/// Extracts the object from an event of a single-name watch. Returns null if the object does not exist, and `None` if
/// `event` does not describe the object.
fn extract_named_object(scope: &ListScope, event: &WatchEvent) -> Option<Value> {
    match event {
        WatchEvent::Present(raw_object) => raw_object.to_value(&scope.resource),
        WatchEvent::Removed(_) => Some(Value::Null),
        WatchEvent::Listed(listed_ids) if listed_ids.is_empty() => Some(Value::Null),
        _ => None,
    }
}

impl Controller {
    fn build_named_scope(&self, resource: Resource, name: &str) -> ListScope {
        ListScope::new(resource, Some(&self.api.namespace)).with_name(name)
    }

    pub(super) fn build_record_scope(&self) -> Option<ListScope> {
        Some(self.build_named_scope(record::get_record_resource(), self.get_selected_record_name()?))
    }

    /// Reads this sidecar's pod, whose name is `HOSTNAME`. If the pod cannot be read, claims use the process start time
    /// instead of the pod's creation time.
    pub(super) async fn identify_pod(&mut self) {
        let pod_name_prefix = self.config.deployment_name.get(..40).unwrap_or(&self.config.deployment_name);
        let name = env::var("HOSTNAME").ok().filter(|name| name.starts_with(pod_name_prefix));
        let (Some(holder), Some(name)) = (&mut self.config.process_origin.holder, name) else { return };
        let pod_resource = Resource::from_type::<Pod>();
        if let Ok(Some(pod)) =
            self.api.to_object_api(&pod_resource, &pod_resource.build_id(&self.api.namespace, &name)).get_object().await
        {
            let created_at = LiveMetadata::from_object(&pod).creation_timestamp.unwrap_or_default();
            holder.started_at = created_at.parse().map_or(holder.started_at, Timestamp::as_millisecond);
            holder.pod = Some(name);
            self.config.renderer.process_env.pod_containers = Some(ContainerEnv::from_pod_spec(&pod["spec"]));
        }
    }

    pub(super) fn update_watches(&mut self) {
        let mut inputs = std::mem::take(&mut self.watch_registry.inputs_by_scope);
        inputs.retain(|_, input| matches!(input, WatchedInput::Successor(_) | WatchedInput::Subscriptions));
        inputs.insert(
            self.build_named_scope(inputs::get_deployment_resource(), &self.config.deployment_name),
            WatchedInput::Deployer,
        );
        if let Some(config_inputs) = &self.config_inputs {
            let scope = self.build_named_scope(config_inputs.resource_type.clone(), &config_inputs.id.name);
            inputs.insert(scope, WatchedInput::ConfigResource);
            if let Some(name) = self.config.renderer.chart_settings.get_secret_name() {
                inputs.insert(
                    self.build_named_scope(Resource::from_type::<Secret>(), name),
                    WatchedInput::SettingsSecret,
                );
            }
        }
        for name_version in [NameVersion::Previous, NameVersion::Current] {
            let is_needed = self.get_selected_name_version().is_none_or(|selected| selected == name_version);
            if is_needed && let Some(name) = self.get_record_name(name_version) {
                inputs.insert(
                    self.build_named_scope(record::get_record_resource(), name),
                    WatchedInput::Record(name_version),
                );
            }
        }
        if let Some(name) = self.inputs.deployer().and_then(Deployer::get_olm_service_account) {
            let scope = self.build_named_scope(Resource::from_type::<ServiceAccount>(), name);
            inputs.insert(scope, WatchedInput::ServiceAccount);
        }
        if let (Some(name), _) = self.get_cluster_owner_names() {
            let scope = self.build_named_scope(Resource::from_type::<ClusterRole>(), name);
            inputs.insert(scope, WatchedInput::ClusterOwner);
        }
        // The Subscription was just read, so its watch is deferred until the first pass ends.
        let is_served = matches!(
            self.inputs.get_subscription(),
            Some(SubscriptionLookup::Found { .. } | SubscriptionLookup::Missing)
        );
        if is_served && self.progress.has_completed_pass && !self.config.mode.is_single_pass() {
            inputs.insert(
                ListScope::new(subscription::get_resource(), Some(&self.api.namespace)),
                WatchedInput::Subscriptions,
            );
        }
        let select_watch_start = |input: Option<&WatchedInput>| match input {
            _ if self.config.mode.is_single_pass() => WatchStart::Never,
            Some(WatchedInput::Deployer) => WatchStart::Immediate,
            Some(WatchedInput::Subscriptions | WatchedInput::Successor(_)) => WatchStart::InBackground,
            _ => WatchStart::Deferred,
        };
        let scopes = self
            .object_tracker
            .scopes
            .iter()
            .map(Rc::as_ref)
            .chain(self.target_tracker.iter_scopes())
            .chain(inputs.keys());
        let desired_scopes: BTreeMap<ListScope, WatchStart> =
            scopes.map(|scope| (scope.clone(), select_watch_start(inputs.get(scope)))).collect();
        self.watch_registry.failing_scopes.retain(|scope| desired_scopes.contains_key(scope));
        self.watch_registry.watches.set_scopes(desired_scopes);
        self.watch_registry.inputs_by_scope = inputs;
    }

    pub(super) fn watch_successor(&mut self, claim: &Rc<Claim>) {
        if self.config.mode.is_single_pass() {
            return;
        }
        let Some(write_context) = &self.write_context else { return };
        if claim.uid == write_context.ownership.identity.claim.uid {
            write_context.newer_pod_claim.replace(Some(claim.clone()));
        }
        let Some((resource, name)) = inputs::resolve_claim_source(&write_context.ownership.identity, claim) else {
            return;
        };
        let scope = self.build_named_scope(resource, name);
        if self.watch_registry.inputs_by_scope.get(&scope) == Some(&WatchedInput::Deployer) {
            return;
        }
        if self.watch_registry.inputs_by_scope.insert(scope, WatchedInput::Successor(claim.clone())).is_none() {
            self.pending_steps.insert(PlanningStep::Watches);
        }
    }

    pub(super) fn handle_watch_event(&mut self, scope: &ListScope, event: &WatchEvent) {
        let input = self.watch_registry.inputs_by_scope.get(scope).cloned();
        if let Some(input) = &input {
            self.handle_input_event(input, scope, event);
        }
        // Only the selected record must be readable.
        let is_optional = matches!(input, Some(WatchedInput::Record(name_version)) if self.get_selected_name_version() != Some(name_version));
        if !(is_optional && matches!(event, WatchEvent::Failed(error) if !error.is_transient())) {
            self.update_watch_health(scope, event);
        }
        if self.object_tracker.scopes.contains(scope) {
            self.update_orphan_candidates(scope, event);
            if self.object_tracker.handle_watch_event(scope, event, &mut self.context) {
                self.orphan_tracker.schedule_retention_recheck();
                super::deferral::expedite_deferred_updates(&mut self.context);
                self.schedule_config_recovery();
            }
        }
        self.target_tracker.handle_watch_event(scope, event, &self.object_tracker, &mut self.context);
    }

    fn update_watch_health(&mut self, scope: &ListScope, event: &WatchEvent) {
        let build_topic = || Topic::Watch(Box::new(scope.clone()));
        match event {
            // An unserved kind is reported for the objects of that kind, and is not an error for a target.
            WatchEvent::Failed(error) if error.is_expired() || error.is_unserved() => {
                tracing::debug!("relisting {scope}: {error}");
            }
            WatchEvent::Failed(error) => {
                self.watch_registry.failing_scopes.insert(scope.clone());
                self.context.reporter.report_warning(
                    build_topic(),
                    EventReason::Unreadable,
                    format!("cannot watch {scope}: {error}"),
                );
            }
            WatchEvent::Recovered => {
                self.watch_registry.failing_scopes.remove(scope);
                self.context.reporter.clear_topic(&build_topic());
            }
            _ => {}
        }
    }

    fn update_orphan_candidates(&mut self, scope: &ListScope, event: &WatchEvent) {
        let install_namespace = &self.api.namespace;
        match event {
            WatchEvent::Present(raw_object) | WatchEvent::Removed(raw_object)
                if !self.object_tracker.managed_objects.contains_key(&scope.get_object_id(raw_object)) =>
            {
                let object =
                    if matches!(event, WatchEvent::Present(_)) { raw_object.to_value(&scope.resource) } else { None };
                self.orphan_tracker.update_candidate(
                    scope.get_object_id(raw_object),
                    object.as_ref(),
                    install_namespace,
                );
            }
            // The failed list may contain orphans that will be garbage-collected with the previous deployer.
            WatchEvent::Failed(_)
                if !self.progress.is_ready
                    && scope.label_selector.is_some()
                    && scope.namespace.as_ref() == Some(install_namespace) =>
            {
                self.orphan_tracker.schedule_entry_search(InventoryEntry::from_object_id(
                    &scope.resource.build_id(install_namespace, ""),
                    install_namespace,
                ));
            }
            _ => {}
        }
    }

    fn handle_input_event(&mut self, input: &WatchedInput, scope: &ListScope, event: &WatchEvent) {
        match (input, event, extract_named_object(scope, event)) {
            (WatchedInput::Subscriptions, _, object) => self.handle_subscription_event(event, object.as_slice()),
            (WatchedInput::ConfigResource, _, object) => self.handle_config_resource_event(event, object),
            (WatchedInput::SettingsSecret, _, object) => self.handle_settings_secret_event(event, object),
            (WatchedInput::Deployer, WatchEvent::Failed(_), _) => self.inputs.mark_deployer_watch_failed(),
            (WatchedInput::ServiceAccount, WatchEvent::Failed(error), _) => {
                self.inputs.service_account.record_failure(error);
            }
            (WatchedInput::Record(name_version), WatchEvent::Failed(error), _) => {
                self.handle_record_read(*name_version, Err(error));
            }
            (.., None) => {}
            (WatchedInput::Deployer, _, Some(object)) => self.handle_deployer_update(&object),
            (WatchedInput::Record(name_version), _, Some(object)) => self.handle_record_read(*name_version, Ok(object)),
            (WatchedInput::ServiceAccount, _, Some(object)) => {
                self.inputs.service_account = ReadState::Loaded(
                    ownership::is_created_by_olm(&object).then(|| OwnerReference::from_owner(&object)),
                );
                self.pending_steps.insert(PlanningStep::Ownership);
                self.schedule_bundle_ownership();
            }
            (WatchedInput::ClusterOwner, _, Some(object)) => {
                self.inputs.cluster_owner = if object.is_object() && !LiveMetadata::from_object(&object).is_deleting() {
                    ClusterOwner::Found(OwnerReference::from_owner(&object))
                } else {
                    ClusterOwner::Missing(self.get_cluster_owner_names().0.cloned().unwrap_or_default())
                };
                self.pending_steps.insert(PlanningStep::Ownership);
                self.schedule_bundle_ownership();
            }
            (WatchedInput::Successor(claim), _, Some(object))
                if object.is_object() && claim::is_claim_active(&object, claim) => {}
            (WatchedInput::Successor(_), ..) => {
                self.watch_registry.inputs_by_scope.remove(scope);
                self.watch_registry.watches.remove_scope(scope);
                self.requeue_superseded_objects();
            }
        }
    }

    fn handle_deployer_update(&mut self, object: &Value) {
        let deployer = if object.is_object() { Deployer::from_deployment(object).ok() } else { None };
        if let Some(deployer) = &deployer {
            self.config.renderer.process_env.pod_containers.get_or_insert_with(|| deployer.containers.clone());
        }
        if self.inputs.update_deployer(deployer, &self.config.process_origin) {
            self.context.queue.schedule_task(Task::ReadSubscription, Schedule::Immediate);
            self.pending_steps.extend([PlanningStep::Record, PlanningStep::Watches]);
            self.schedule_spec_recovery();
            self.requeue_superseded_objects();
        }
    }

    /// Schedules a read of the Subscription if `event` shows a change. The event's data is not used directly: only a
    /// list sent after the Deployment changed is guaranteed to be at least as recent as the Deployment.
    fn handle_subscription_event(&mut self, event: &WatchEvent, subscriptions: &[Value]) {
        let Some(deployer) = self.inputs.deployer() else { return };
        let known_subscription = self.inputs.get_subscription();
        let name = if let Some(SubscriptionLookup::Found { name, .. }) = known_subscription {
            Some(name.as_str())
        } else {
            None
        };
        let has_changed = match event {
            WatchEvent::Present(raw_object) => match SubscriptionLookup::from_subscriptions(subscriptions, deployer) {
                Ok(SubscriptionLookup::Missing) => name == Some(raw_object.name()),
                observed => observed.ok().as_ref() != known_subscription,
            },
            WatchEvent::Removed(raw_object) => name == Some(raw_object.name()),
            WatchEvent::Listed(listed_ids) => name.is_some_and(|name| !listed_ids.iter().any(|id| id.name == name)),
            WatchEvent::Failed(_) | WatchEvent::Recovered => false,
        };
        if has_changed {
            self.context.queue.schedule_task(Task::ReadSubscription, Schedule::Immediate);
        }
    }

    pub(super) fn handle_record_update(&mut self, object: &Value) {
        let mut record = object.is_object().then(|| InstallationRecord::from_config_map(object));
        if self.inputs.identity().is_some_and(|identity| record_selection::is_foreign_record(object, identity)) {
            self.orphan_tracker.load_shared_inventory(&record.take().unwrap_or_default().inventory);
        }
        let is_own_claim = |claim: Claim| {
            self.inputs.identity().is_some_and(|identity| identity.compare_claim(&claim) == claim::ClaimPrecedence::Own)
        };
        // A loaded record with this sidecar's own claim contains no new data, unless it was edited manually.
        if let Some(record) = &record
            && (self.inputs.record.get_value().is_none()
                || !Claim::from_managed_object(object).is_some_and(is_own_claim))
        {
            self.orphan_tracker.load_inventory(&record.inventory);
            if Claim::from_managed_object(object).is_some_and(|claim| claim.is_older_format()) {
                self.orphan_tracker.mark_entries_as_shared(&record.inventory);
            }
            self.context.repair_limiter.load_backoffs(&record.repair_backoffs);
            self.target_tracker.load_counters(&record.reapply_counters);
        }
        self.inputs.record = ReadState::Loaded(record);
        self.pending_steps.insert(PlanningStep::Record);
        self.schedule_config_recovery();
    }

    /// Requeues every superseded object, because an API request is required to verify that a newer claim is still active.
    fn requeue_superseded_objects(&mut self) {
        if let Some(write_context) = &self.write_context {
            write_context.newer_pod_claim.replace(None);
        }
        for managed in self
            .object_tracker
            .managed_objects
            .values()
            .filter(|managed| managed.apply_state.superseding_claim.is_some())
        {
            self.context.queue.schedule_task(managed.to_task(), Schedule::InStage(managed.desired.get_stage()));
        }
        self.target_tracker.requeue_superseded_objects(&mut self.context);
        self.orphan_tracker.schedule_retention_recheck();
    }

    pub(super) fn schedule_config_recovery(&mut self) {
        if self.inputs.needs_config_recovery() {
            self.context.queue.schedule_task(Task::RecoverConfig, Schedule::Immediate);
        }
        self.schedule_spec_recovery();
    }

    pub(super) fn schedule_bundle_ownership(&mut self) {
        if self.config.cluster_owner.is_some() || self.config.bundle_role.is_some() {
            // At startup, its requests would compete with the applies that the workloads wait for.
            let is_startup = !self.progress.has_completed_pass;
            let schedule = if is_startup { Schedule::InStage(ApplyStage::Webhooks) } else { Schedule::Immediate };
            self.context.queue.schedule_task(Task::SetBundleOwnership, schedule);
        }
    }
}
