//! Recomputes the desired objects when an input changes.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use k8s_openapi::api::core::v1::ServiceAccount;

use super::{
    Controller, PlanningStep,
    config::RunMode,
    config_inputs::SecretUsage,
    queue::{Schedule, Task},
    reporter::Topic,
};
use crate::{
    object::kinds::Resource,
    plan::{
        DesiredObject,
        apply::content::DesiredContent,
        ownership::{ClusterOwner, Ownership},
        record::{
            InstallationRecord, RecordedConfig, config::ConfigSource, inventory::InventoryEntry, spec::RecordedSpec,
        },
        rendered::RenderedManifests,
    },
    reconcile::{
        WriteContext,
        impact::{ImpactReader, ReadAccess},
        record,
    },
    serve::events::EventReason,
    settings::{deployer::Deployer, toleration_source::TolerationSource},
    targets::request::TolerationRequest,
};

impl Controller {
    /// Runs the pending planning steps. Rendering and ownership are deferred until `is_active` is true and the initial
    /// lists have returned.
    pub(super) fn update_plan(&mut self, is_active: bool) {
        self.update_objects_and_watches();
        if !(is_active && self.is_initial_sync_complete()) {
            return;
        }
        self.update_secret_usage();
        if self.pending_steps.remove(&PlanningStep::Rendering) {
            self.render_manifests();
            self.pending_steps.insert(PlanningStep::Ownership);
        }
        if self.pending_steps.remove(&PlanningStep::Ownership) {
            self.update_write_context();
            self.pending_steps.insert(PlanningStep::Resolution);
        }
        self.update_objects_and_watches();
    }

    fn update_objects_and_watches(&mut self) {
        if self.pending_steps.remove(&PlanningStep::Resolution) {
            self.resolve_objects();
            self.pending_steps.extend([PlanningStep::Record, PlanningStep::Watches]);
        }
        if self.pending_steps.remove(&PlanningStep::Record) {
            let previous_scope_count = self.object_tracker.scopes.len();
            self.update_record();
            if self.object_tracker.scopes.len() != previous_scope_count {
                self.pending_steps.insert(PlanningStep::Watches);
            }
        }
        if self.pending_steps.remove(&PlanningStep::Watches) {
            self.update_watches();
        }
    }

    fn render_manifests(&mut self) {
        let customer_config = self.resolve_customer_config();
        let Some(deployer) = self.inputs.deployer() else { return };
        let source = self.inputs.get_config_source();
        let reporter = &mut self.context.reporter;
        let rendered = RenderedManifests::new(&self.config.renderer, deployer, source, customer_config);
        let previous = std::mem::replace(&mut self.rendered_manifests, rendered);
        // The first outlines are rendered before the Deployment is read, so their names may be wrong.
        if self.write_context.is_some() && !self.config.renderer.chart_settings.definitions.is_empty() {
            self.rendered_manifests.retain_conditional_objects(previous);
        }
        if let Some(inputs) = &mut self.config_inputs
            && inputs.has_secret_values()
            && self.rendered_manifests.has_content()
        {
            inputs.secret_usage = SecretUsage::Used;
        }
        if self.inputs.is_expected_subscription_missing() && source.is_known() {
            let fallback = match source {
                ConfigSource::Absent => "no config is recorded, so only the Deployment's settings are used",
                _ => "using the last known config",
            };
            let message =
                format!("no Subscription was found for {}; {fallback}", deployer.csv.as_deref().unwrap_or_default());
            reporter.report_warning(Topic::Subscription, EventReason::SubscriptionMissing, message);
        }
        for warning in self.rendered_manifests.warnings.iter().chain(&self.rendered_manifests.unknown_names) {
            reporter.report_warning_once(EventReason::NotInherited, warning.clone(), warning.clone());
        }
        match &self.rendered_manifests.error {
            Some(error) if self.config.mode != RunMode::Diff => {
                reporter.report_warning(
                    Topic::Rendering,
                    EventReason::Unreadable,
                    format!("nothing is applied: {error}"),
                );
            }
            _ => reporter.clear_topic(&Topic::Rendering),
        }
    }

    fn update_write_context(&mut self) {
        let (Some(identity), Some(deployer)) = (self.inputs.identity(), self.inputs.deployer()) else { return };
        // A ServiceAccount from the manifests is garbage-collected with the Deployment, so it cannot be a durable owner.
        let is_durable_owner = |name: &str| {
            let id = Resource::from_type::<ServiceAccount>().build_id(&deployer.namespace, name);
            deployer.get_olm_service_account() == Some(name) && !self.object_tracker.managed_objects.contains_key(&id)
        };
        let source = self.inputs.get_config_source();
        let ownership = Ownership {
            identity: identity.clone(),
            service_account: self
                .inputs
                .service_account
                .get_value()
                .cloned()
                .flatten()
                .filter(|service_account| is_durable_owner(&service_account.name)),
            cluster_owner: self.inputs.cluster_owner.clone(),
            config_digest: source.get_recorded_config().map(RecordedConfig::compute_digest),
            retains_config_annotation: matches!(source, ConfigSource::Unknown | ConfigSource::Annotation(_)),
            spec_digest: self.get_last_spec().map(RecordedSpec::compute_digest),
            uses_settings_secret: self.uses_settings_secret(),
        };
        match &ownership.cluster_owner {
            ClusterOwner::Missing(name) => {
                let message = format!(
                    "the ClusterRole {name} does not exist; unless an uninstall is in progress, cluster RBAC and webhooks will remain after uninstall"
                );
                self.context.reporter.report_warning(Topic::ClusterOwner, EventReason::NotPruned, message);
            }
            _ => self.context.reporter.clear_topic(&Topic::ClusterOwner),
        }
        // API server messages can contain an object's previous values, so also redact the recorded config.
        let mut redactor = self.rendered_manifests.redactor.clone();
        let recorded_config =
            self.inputs.record.get_value().and_then(|record| RecordedConfig::parse(record.as_ref()?.config.as_ref()?));
        if let Some(recorded_config) = recorded_config {
            recorded_config.config.redact_env(&mut redactor);
        }
        let simulated_names = if self.config.mode == RunMode::Diff {
            self.object_tracker.managed_objects.keys().map(|id| id.name.clone()).collect()
        } else {
            BTreeSet::new()
        };
        let is_packaged = self.config.process_origin.pinned_digest.is_some();
        let access = if is_packaged { ReadAccess::PackagedSidecar } else { ReadAccess::Sidecar };
        let toleration_source = self.build_toleration_source(deployer);
        let newer_pod_claim =
            RefCell::new(self.write_context.as_ref().and_then(|previous| previous.newer_pod_claim.take()));
        let settings = self.rendered_manifests.settings.as_ref();
        let request = settings.map(|settings| {
            TolerationRequest::from_sidecar(identity, settings, self.inputs.is_expected_subscription_missing())
        });
        let previous_owner = self.write_context.as_ref().map(|previous| &previous.ownership.cluster_owner);
        if previous_owner.is_some_and(|owner| *owner != ownership.cluster_owner) && !self.config.targets.is_empty() {
            self.context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
        }
        let ownership = Rc::new(ownership);
        self.context.ownership = Some(ownership.clone());
        self.context.redactor = redactor.clone();
        self.write_context = Some(Rc::new(WriteContext {
            api: self.api.clone(),
            mode: self.config.mode.get_write_mode(),
            ownership,
            take_over_managers: self.config.take_over_managers.clone(),
            impact_reader: ImpactReader::new(self.api.clone(), access, redactor.clone(), simulated_names),
            toleration_source,
            redactor,
            newer_pod_claim,
        }));
        self.target_tracker.set_request(request, &mut self.context);
        self.progress.is_pass_in_progress = true;
    }

    /// Returns `None` while the Subscription is unknown or missing.
    fn build_toleration_source(&self, deployer: &Deployer) -> Option<TolerationSource> {
        let lookup = self.inputs.get_subscription().filter(|_| !self.inputs.is_expected_subscription_missing())?;
        let source = lookup.to_toleration_source(deployer);
        let Some(inputs) = &self.config_inputs else { return Some(source) };
        let spec = match inputs.resource.get_present_object() {
            Some(resource) => resource["spec"].clone(),
            None => inputs.last_spec.as_ref()?.to_value(),
        };
        Some(source.with_config_resource(&inputs.kind, &spec))
    }

    fn get_last_spec(&self) -> Option<&RecordedSpec> {
        self.config_inputs.as_ref()?.last_spec.as_ref()
    }

    fn resolve_objects(&mut self) {
        let mut plan = self.rendered_manifests.resolve_plan(&self.kind_tracker.catalog);
        let install_namespace = &self.api.namespace;
        if let Some(name) = self.get_selected_record_name() {
            let record_id = record::get_record_resource().build_id(install_namespace, name);
            plan.duplicate_ids.extend(
                plan.desired_objects.extract_if(.., |desired| desired.id == record_id).map(|desired| desired.id),
            );
        }
        for id in self.object_tracker.set_desired_objects(plan.desired_objects, &mut self.context) {
            self.orphan_tracker.schedule_entry_search(InventoryEntry::from_object_id(&id, install_namespace));
        }
        super::deferral::expedite_deferred_updates(&mut self.context);
        let unresolved_api_versions = self.target_tracker.resolve_scopes(&self.kind_tracker.catalog);
        self.kind_tracker.schedule_discovery(
            plan.unserved_objects.iter().map(|(api_version, _)| api_version.clone()).chain(unresolved_api_versions),
            &mut self.context,
        );

        let reporter = &mut self.context.reporter;
        for (api_version, id) in
            plan.unserved_objects.iter().filter(|(api_version, _)| self.kind_tracker.catalog.is_discovered(api_version))
        {
            let message = format!("{id} is not applied: the cluster does not serve {} in {api_version}", id.kind);
            reporter.report_warning(Topic::Object(id.clone()), EventReason::Unserved, message);
        }
        for id in &plan.duplicate_ids {
            let message = format!(
                "{id} is defined twice in the manifests or has the record's name; only the first definition is applied"
            );
            reporter.report_warning(Topic::Duplicate(id.clone()), EventReason::Refused, message);
        }
        self.object_tracker.unresolved_ids =
            plan.unserved_objects.into_iter().map(|(_, id)| id).chain(plan.duplicate_ids).collect();
    }

    /// Updates the desired record, which is applied like any other object. The record has no desired content until it
    /// has been read, because an earlier write would discard the stored data.
    fn update_record(&mut self) {
        let (Some(name), Some(scope)) = (self.get_selected_record_name(), self.build_record_scope()) else { return };
        let id = scope.resource.build_id(&self.api.namespace, name);
        let last_spec = self.get_last_spec().map(|spec| spec.text().to_owned());
        let uses_settings_secret = self.uses_settings_secret();
        let content = self.inputs.record.get_value().map(|stored| {
            let stored = stored.as_ref().filter(|_| self.config_inputs.is_some());
            let mut inventory = self.object_tracker.build_inventory(&self.api.namespace);
            inventory.extend(self.orphan_tracker.recorded_entries.iter().cloned());
            let mut record = InstallationRecord {
                config: self.inputs.get_config_for_record(),
                // While no spec is known, the workloads' digests may still verify the stored one.
                spec: last_spec.or_else(|| stored?.spec.clone()),
                uses_settings_secret: uses_settings_secret || stored.is_some_and(|stored| stored.uses_settings_secret),
                inventory,
                repair_backoffs: self.context.repair_limiter.export_backoffs(&id),
                reapply_counters: self
                    .target_tracker
                    .export_counters(self.context.repair_limiter.get_current_time_millis()),
            };
            if record.uses_settings_secret {
                record.remove_content_hashes();
            }
            Rc::new(DesiredContent::new(record.to_config_map(&id.name), false))
        });
        self.object_tracker.set_desired_record(
            DesiredObject::new(scope.resource.clone(), id, content),
            scope,
            &mut self.context,
        );
    }
}
