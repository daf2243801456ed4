//! Starts tasks and handles their results.

use std::rc::Rc;

use futures::{FutureExt, future::LocalBoxFuture};
use serde_json::Value;

use super::{
    Controller, PlanningStep,
    config_status::StatusResult,
    managed_object::DesiredHashes,
    queue::{Schedule, Task},
    record_selection::NameVersion,
    reporter::Topic,
    targets,
};
use crate::{
    backoff::Backoff,
    cluster::{
        discovery,
        error::{ApiError, Failure},
        inputs,
        inputs::SubscriptionLookup,
    },
    object::{ObjectId, kinds::Resource},
    plan::{
        apply::SyncOutcome,
        record::{config::ConfigSource, inventory::InventoryEntry, spec::RecordedSpec},
    },
    reconcile::{
        ChangeType, apply, bundle_objects, bundle_objects::BundleOwnershipResult, handover, handover::HandoverStatus,
        prune, record,
    },
    serve::events::EventReason,
    settings::deployer::Deployer,
};

/// The result of a task, with the task's input, which may be outdated by the time the task finishes.
pub enum TaskResult {
    Subscription(Box<Deployer>, Result<SubscriptionLookup, ApiError>),
    ConfigRecovery(Box<Result<Result<ConfigSource, &'static str>, ApiError>>),
    SpecRecovery(Result<Result<RecordedSpec, &'static str>, ApiError>),
    ConfigCreation(Result<Option<Value>, ApiError>),
    ConfigStatus(Box<StatusResult>),
    Discovery(String, Result<Vec<Resource>, ApiError>),
    ObjectRead(ObjectId, Result<Option<Value>, ApiError>),
    EventsRead(ObjectId, Result<Option<String>, ApiError>),
    ReplacementCheck(ObjectId, Option<HandoverStatus>),
    ObjectApply(ObjectId, DesiredHashes, Box<apply::ApplyResult>),
    Target(Box<targets::TargetTaskResult>),
    BundleOwnership(Result<BundleOwnershipResult, ApiError>),
    OrphanPrune(prune::PruneRequest, prune::PruneResult),
}

impl Controller {
    pub(super) fn start_task(&mut self, task: Task) {
        match self.build_task_future(&task) {
            Some(future) => self.running_tasks.push(future.map(|result| (task, result)).boxed_local()),
            None => self.context.queue.finish_task(&task, true),
        }
    }

    /// Returns `None` if `task` needs no API request, or became obsolete while queued.
    fn build_task_future(&mut self, task: &Task) -> Option<LocalBoxFuture<'static, TaskResult>> {
        let api = self.api.clone();
        let write_context = self.write_context.clone();
        Some(match task.clone() {
            Task::ReadSubscription => {
                let deployer = Box::new(self.inputs.deployer()?.clone());
                Box::pin(async move {
                    let result = inputs::fetch_subscription(&api, &deployer).await;
                    TaskResult::Subscription(deployer, result)
                })
            }
            Task::RecoverConfig => {
                let request = self.build_recovery_request()?;
                Box::pin(async move { TaskResult::ConfigRecovery(Box::new(record::recover_config(&request).await)) })
            }
            Task::RecoverSpec => self.build_spec_recovery()?,
            Task::CreateConfigResource => self.build_config_creation()?,
            Task::SyncConfigStatus => self.build_status_sync()?,
            Task::DiscoverResources(api_version) => Box::pin(async move {
                let result = discovery::list_resources(&api, &api_version).await;
                TaskResult::Discovery(api_version, result)
            }),
            Task::SaveBackoffState => {
                self.pending_steps.insert(PlanningStep::Record);
                return None;
            }
            Task::RetryDeferredUpdates => {
                self.object_tracker.schedule_deferred_updates(&mut self.context);
                return None;
            }
            Task::ReadObject(id) => {
                let desired = self.object_tracker.managed_objects.get(&id)?.desired.clone();
                Box::pin(async move {
                    TaskResult::ObjectRead(id, api.to_object_api(&desired.resource, &desired.id).get_object().await)
                })
            }
            Task::ReadEvents(id) => {
                let uid =
                    self.object_tracker.managed_objects.get(&id)?.apply_state.live_state.as_present()?.uid.clone();
                Box::pin(async move {
                    TaskResult::EventsRead(id.clone(), apply::read_pod_creation_failure(&api, &id, &uid).await)
                })
            }
            Task::CheckReplacement(id) => self.build_replacement_check(id)?,
            Task::ApplyObject(id) => {
                let managed = self.object_tracker.managed_objects.get(&id)?;
                let write_context = write_context?;
                let desired = managed.desired.clone();
                let apply_state = managed.apply_state.clone();
                let attempted_hashes = managed.desired_hashes;
                let relations = self.object_tracker.build_apply_relations(managed);
                Box::pin(async move {
                    TaskResult::ObjectApply(
                        id,
                        attempted_hashes,
                        Box::new(apply::apply_object(&write_context, &desired, apply_state, &relations).await),
                    )
                })
            }
            Task::SyncPolicies | Task::PatchTarget(_) | Task::VerifyTargets => Box::pin(
                self.target_tracker
                    .build_task_future(task, write_context?, &mut self.context)?
                    .map(|result| TaskResult::Target(Box::new(result))),
            ),
            Task::SetBundleOwnership => {
                // Skip the task without a CSV: OLM v1 deletes every object of a bundle on uninstall.
                let write_context =
                    write_context.filter(|write_context| !write_context.ownership.identity.claim.csv.is_empty())?;
                let (cluster_owner, unused_cluster_owner) = self.get_cluster_owner_names();
                let request = bundle_objects::BundleOwnershipRequest {
                    cluster_owner: cluster_owner.cloned(),
                    unused_cluster_owner: unused_cluster_owner.cloned(),
                    are_objects_migrated: self.get_readiness_conditions().are_objects_claimed,
                    bundle_role: self.config.bundle_role.clone(),
                    has_targets: !self.config.targets.is_empty(),
                };
                Box::pin(async move {
                    TaskResult::BundleOwnership(bundle_objects::set_bundle_ownership(&write_context, &request).await)
                })
            }
            Task::PruneOrphans => {
                let write_context = write_context?;
                let simulated_workloads = self.progress.collect_simulated_workloads();
                let request = self.orphan_tracker.build_prune_request(
                    self.get_prune_mode(),
                    &self.object_tracker,
                    simulated_workloads,
                    &api.namespace,
                );
                Box::pin(async move {
                    let result = prune::adopt_and_prune_orphans(&write_context, &request).await;
                    TaskResult::OrphanPrune(request, result)
                })
            }
        })
    }

    pub(super) fn build_recovery_request(&self) -> Option<record::RecoveryRequest> {
        let desired_objects = self.object_tracker.iter_manifest_objects().map(|managed| managed.desired.clone());
        // A workload that exists only for some values has a digest, but is not a desired object while they are unknown.
        let chart_settings = &self.config.renderer.chart_settings;
        let install_namespace = &self.api.namespace;
        let mut extra_entries = self.config.prune_entries.clone();
        for mut id in chart_settings.variants.list_conditional_ids(&chart_settings.to_space()) {
            id.namespace.take_if(|namespace| namespace.contains('$'));
            let entry =
                InventoryEntry::from_object_id(&id.with_default_namespace(true, install_namespace), install_namespace);
            if entry.is_workload() {
                extra_entries.insert(entry);
            }
        }
        Some(record::RecoveryRequest {
            api: self.api.clone(),
            identity: self.inputs.identity()?.clone(),
            record_name: self.get_selected_record_name()?.to_owned(),
            workloads: desired_objects.filter(|desired| desired.is_workload()).collect(),
            extra_entries,
        })
    }

    fn build_replacement_check(&mut self, id: ObjectId) -> Option<LocalBoxFuture<'static, TaskResult>> {
        let Some(managed) = self.object_tracker.managed_objects.get(&id) else {
            self.handle_replacement_status(&id, None);
            return None;
        };
        let (write_context, desired) = (self.write_context.clone()?, managed.desired.clone());
        Some(Box::pin(async move {
            TaskResult::ReplacementCheck(id, handover::read_replacement_status(&write_context, &desired).await)
        }))
    }

    fn handle_replacement_status(&mut self, id: &ObjectId, status: Option<&HandoverStatus>) {
        if let Some(status) = status {
            let task = Task::CheckReplacement(id.clone());
            self.replacement_handovers.update_status(
                id,
                status,
                &format!("{id} was replaced"),
                task,
                &mut self.context,
            );
        } else {
            self.replacement_handovers.retain_handovers(|other_id| other_id != id);
            self.context.reporter.clear_topic(&Topic::Handover(id.clone()));
        }
    }

    pub(super) fn handle_task_result(&mut self, task: &Task, task_result: TaskResult) {
        let has_failed = matches!(&task_result, TaskResult::ObjectApply(.., result) if result.outcome.is_err());
        self.context.queue.finish_task(task, !has_failed);
        match task_result {
            TaskResult::Subscription(deployer, _) if self.inputs.deployer() != Some(&deployer) => {}
            TaskResult::Subscription(_, result) => self.handle_subscription_result(&result),
            TaskResult::ConfigRecovery(result) => self.handle_config_recovery_result(*result),
            TaskResult::SpecRecovery(result) => self.handle_spec_recovery_result(result),
            TaskResult::ConfigCreation(result) => self.handle_config_creation_result(result),
            TaskResult::ConfigStatus(result) => self.handle_status_result(*result),
            TaskResult::Discovery(api_version, result) => {
                if self.kind_tracker.handle_discovery_result(&api_version, result, &mut self.context) {
                    self.pending_steps.insert(PlanningStep::Resolution);
                }
            }
            TaskResult::ObjectRead(id, result) => {
                if let Some(managed) = self.object_tracker.managed_objects.get_mut(&id) {
                    managed.handle_read_result(result, &mut self.context);
                }
            }
            TaskResult::EventsRead(id, result) => {
                if let Some(managed) = self.object_tracker.managed_objects.get_mut(&id) {
                    managed.handle_events_result(result, &mut self.context);
                }
            }
            TaskResult::ReplacementCheck(id, status) => self.handle_replacement_status(&id, status.as_ref()),
            TaskResult::ObjectApply(id, attempted_hashes, result) => {
                self.handle_apply_result(&id, attempted_hashes, *result);
            }
            TaskResult::Target(result) => {
                for claim in result.collect_superseding_claims() {
                    self.watch_successor(&Rc::new(claim.clone()));
                }
                self.progress.is_pass_in_progress = true;
                if self.context.reporter.is_diff() {
                    for (id, transition) in result.collect_transitions() {
                        self.progress.record_attempt(&id, Some(transition));
                    }
                }
                self.target_tracker.handle_task_result(*result, &mut self.context);
            }
            TaskResult::BundleOwnership(result) => self.handle_bundle_ownership_result(result),
            TaskResult::OrphanPrune(request, mut result) => {
                self.orphan_tracker.discard_forbidden_shared_entries(&mut result);
                self.orphan_tracker.handle_prune_result(&request, &result, &mut self.context);
                self.pending_steps.insert(PlanningStep::Record);
                for (id, change, transition) in result.changes {
                    if self.config.mode.is_single_pass() {
                        self.progress.unmanaged_changes.insert(id.clone(), change);
                        self.progress.record_attempt(&id, Some(transition));
                    }
                }
            }
        }
    }

    fn handle_apply_result(&mut self, id: &ObjectId, attempted_hashes: DesiredHashes, mut result: apply::ApplyResult) {
        if let Some(claim) = &result.apply_state.superseding_claim {
            self.watch_successor(claim);
        }
        if result.has_retained_pods {
            self.context.queue.schedule_task(Task::CheckReplacement(id.clone()), Schedule::Immediate);
        }
        self.progress.record_attempt(id, result.transition.take());
        let Some(managed) = self.object_tracker.managed_objects.get_mut(id) else { return };
        managed.handle_apply_result(result, attempted_hashes, &mut self.context);
        if managed.is_record && managed.get_outcome() == Some(&SyncOutcome::InSync) && self.inputs.mark_record_written()
        {
            self.pending_steps.insert(PlanningStep::Ownership);
        }
    }

    fn handle_subscription_result(&mut self, result: &Result<SubscriptionLookup, ApiError>) {
        let context = &mut self.context;
        let task = Task::ReadSubscription;
        let deadline = self.inputs.update_subscription(result.as_ref().cloned());
        match result {
            Ok(SubscriptionLookup::Missing | SubscriptionLookup::Unserved) => context.queue.reset_backoff(&task),
            Ok(_) => {
                context.queue.reset_backoff(&task);
                context.reporter.clear_topic(&Topic::Subscription);
            }
            Err(error) => {
                let message = format!("nothing is applied until the Subscription can be read: {error}");
                context.reporter.report_warning(Topic::Subscription, EventReason::Unreadable, message);
                context.queue.schedule_retry(task.clone(), Backoff::MAX_TRANSIENT_DELAY);
            }
        }
        if let Some(deadline) = deadline
            && !context.queue.is_pending(&task)
        {
            context.queue.schedule_task(task, Schedule::At(deadline));
        }
        self.pending_steps.insert(PlanningStep::Rendering);
        self.schedule_config_recovery();
    }

    fn handle_config_recovery_result(&mut self, result: Result<Result<ConfigSource, &'static str>, ApiError>) {
        if !self.inputs.needs_config_recovery() {
            return;
        }
        let failure = match &result {
            Ok(Ok(_)) => None,
            Ok(Err(reason)) => Some((format!("{reason}; create the Subscription again"), Backoff::MAX_REJECTION_DELAY)),
            Err(error) => {
                Some((format!("the recorded config cannot be verified: {error}"), Backoff::MAX_TRANSIENT_DELAY))
            }
        };
        if let Some((reason, max_delay)) = failure {
            let message = format!("nothing is applied: no Subscription was found, and {reason}");
            self.context.reporter.report_warning(Topic::Subscription, EventReason::SubscriptionMissing, message);
            self.context.queue.schedule_retry(Task::RecoverConfig, max_delay);
        }
        self.inputs.set_recovered_config(result.ok().and_then(Result::ok).unwrap_or_default());
        self.pending_steps.insert(PlanningStep::Rendering);
    }

    /// Reapplies the shared objects after another installation is uninstalled, to reclaim the objects and remove that
    /// installation's grants.
    fn reapply_shared_objects(&mut self) {
        for managed in self.object_tracker.managed_objects.values_mut() {
            if managed.apply_state.superseding_claim.is_some()
                || managed.apply_state.live_state.as_present().is_some_and(|live| live.grants.len() > 1)
            {
                managed.apply_state.last_applied = None;
                self.context.queue.schedule_task(managed.to_task(), Schedule::InStage(managed.desired.get_stage()));
            }
        }
    }

    fn handle_bundle_ownership_result(&mut self, result: Result<BundleOwnershipResult, ApiError>) {
        // Switch names only after the record has this release's claim. The other package needs the claim to detect
        // that it may take over the record.
        let is_record_written = self
            .object_tracker
            .managed_objects
            .values()
            .any(|managed| managed.is_record && managed.get_outcome() == Some(&SyncOutcome::InSync));
        if result.as_ref().is_ok_and(|ownership_result| ownership_result.is_used_by_other_package)
            && self.get_selected_name_version() == Some(NameVersion::Previous)
            && is_record_written
        {
            self.switch_to_current_names();
        }
        if let Ok(ownership_result) = &result
            && std::mem::replace(
                &mut self.progress.is_cluster_owner_shared,
                ownership_result.shared_with_namespace.is_some(),
            )
            && ownership_result.shared_with_namespace.is_none()
        {
            self.reapply_shared_objects();
        }
        let context = &mut self.context;
        let task = Task::SetBundleOwnership;
        self.progress.has_bundle_ownership_failed = result.is_err();
        let ownership_result = match result {
            Ok(ownership_result) => ownership_result,
            Err(error) => {
                let message = format!("cannot set the owners that delete the bundle's roles on uninstall: {error}");
                // OLM also writes the bundle's roles, so a conflict is retried without a warning.
                if !error.is_conflict() {
                    context.reporter.report_warning(Topic::BundleObjects, EventReason::Failed, message);
                }
                return context.handle_attempt_result(
                    task,
                    Some(&Failure { message: String::new(), is_rejected: !error.is_transient() }),
                );
            }
        };
        match ownership_result.shared_with_namespace {
            Some(namespace) => {
                let message = format!(
                    "an installation in {namespace} also uses the cluster owner, so cluster RBAC and webhooks will remain after uninstall"
                );
                context.reporter.report_warning(Topic::BundleObjects, EventReason::ClaimedElsewhere, message);
            }
            None => context.reporter.clear_topic(&Topic::BundleObjects),
        }
        if ownership_result.is_pending {
            context.queue.schedule_retry(task, Backoff::MAX_REJECTION_DELAY);
        } else {
            context.queue.reset_backoff(&task);
        }
        for (id, transition) in ownership_result.changes {
            let change = if transition.after.is_some() { ChangeType::Claimed } else { ChangeType::Pruned };
            context.reporter.report_change(&id, change);
            if context.mode.is_single_pass() {
                self.progress.unmanaged_changes.insert(id.clone(), change);
                self.progress.record_attempt(&id, Some(transition));
            }
        }
    }
}
