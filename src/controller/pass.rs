//! Completes a pass: schedules pruning, updates readiness and metrics, and builds the summary of a single pass.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use super::{
    Controller, PlanningStep,
    inputs::{Phase, ReadState},
    managed_object::ManagedObject,
    queue::{Schedule, Task},
    reporter::Gauges,
};
use crate::{
    error::InputError,
    object::{ObjectId, pod, redact::Redactor},
    plan::{apply::SyncOutcome, readiness, readiness::ReadinessConditions},
    reconcile::{ChangeType, Transition, prune::PruneMode},
};

/// The minimum interval between gauge updates during a pass. Counting after every write would take quadratic time.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct PassProgress {
    pub is_ready: bool,
    pub has_completed_pass: bool,
    /// An object was written or the plan was recomputed since the last pass ended.
    pub is_pass_in_progress: bool,
    pub has_bundle_ownership_failed: bool,
    /// An installation in another namespace also uses the cluster owner.
    pub is_cluster_owner_shared: bool,
    /// The changes to objects that are not in the manifests. Populated only in a single pass.
    pub unmanaged_changes: BTreeMap<ObjectId, ChangeType>,
    /// The state of each object before and after the simulated writes of a dry run.
    transitions: BTreeMap<ObjectId, Transition>,
    last_published_at: Option<Instant>,
}

impl PassProgress {
    /// Records a write attempt. Keeps `before` from the first attempt on `id`, and `after` from the latest.
    pub fn record_attempt(&mut self, id: &ObjectId, transition: Option<Transition>) {
        self.is_pass_in_progress = true;
        if let Some(Transition { before, after }) = transition {
            self.transitions.entry(id.clone()).or_insert(Transition { before, after: None }).after = after;
        }
    }

    pub fn collect_simulated_workloads(&self) -> BTreeMap<ObjectId, Value> {
        let workloads = self.transitions.iter().filter(|(id, _)| pod::get_template_path(id).is_some());
        workloads.filter_map(|(id, transition)| Some((id.clone(), transition.after.clone()?))).collect()
    }
}

/// The result of a single pass.
#[derive(Debug, Default)]
pub struct PassSummary {
    pub lines: Vec<String>,
    pub has_succeeded: bool,
    pub transitions: BTreeMap<ObjectId, Transition>,
    pub redactor: Redactor,
    /// The error from rendering the manifests with this cluster's settings, if rendering failed.
    pub render_error: Option<InputError>,
}

impl Controller {
    /// Pruning is postponed until every object is applied, so a renamed object is deleted only after its replacement
    /// exists.
    pub(super) fn get_prune_mode(&self) -> PruneMode {
        if !self.config.is_prune_enabled {
            PruneMode::Disabled
        } else if let Some(reason) = self.config.find_prune_suspension() {
            PruneMode::Suspended(reason)
        } else if self.rendered_manifests.has_content() && self.object_tracker.are_all_applied() {
            PruneMode::Enabled
        } else {
            PruneMode::Postponed
        }
    }

    /// Schedules the next task that follows the applies: target verification, then pruning. Returns whether a task was
    /// scheduled.
    pub(super) fn schedule_final_tasks(&mut self) -> bool {
        if self.target_tracker.has_unverified_objects() {
            self.context.queue.schedule_task(Task::VerifyTargets, Schedule::Immediate);
            return true;
        }
        let Some(identity) = self.inputs.identity() else { return false };
        let prune_mode = self.get_prune_mode();
        let is_due = !self.context.queue.is_running(&Task::PruneOrphans)
            && self.orphan_tracker.is_search_due(&prune_mode, &self.object_tracker, identity);
        if is_due {
            self.context.queue.reset_backoff(&Task::PruneOrphans);
            self.context.queue.schedule_task(Task::PruneOrphans, Schedule::Immediate);
        }
        is_due
    }

    pub(super) fn end_pass(&mut self) {
        if !self.progress.is_ready && readiness::is_ready(self.get_readiness_conditions()) {
            self.progress.is_ready = true;
            self.context.reporter.log_ready(
                self.object_tracker.iter_manifest_objects().count(),
                self.target_tracker.len(),
                self.list_out_of_sync().len(),
            );
        }
        let out_of_sync_count = self.publish_gauges(&Phase::Active);
        if std::mem::take(&mut self.progress.is_pass_in_progress) {
            self.context.reporter.count_pass(out_of_sync_count == 0);
        }
        if let Some(identity) = self.inputs.identity() {
            self.context.reporter.send_events(&identity.claim);
        }
        self.schedule_status_sync();
        if !std::mem::replace(&mut self.progress.has_completed_pass, true) {
            self.watch_registry.watches.start_deferred_watches();
            self.pending_steps.insert(PlanningStep::Watches);
            self.update_plan(true);
        }
    }

    pub(super) fn get_readiness_conditions(&self) -> ReadinessConditions {
        let Some(write_context) = &self.write_context else { return ReadinessConditions::default() };
        // The record is not checked: if it is garbage-collected with the previous deployer, this sidecar recreates it.
        let is_safe = |managed: &ManagedObject| {
            readiness::survives_predecessor_deletion(
                &managed.desired,
                &managed.apply_state.live_state,
                managed.get_outcome(),
                &write_context.ownership,
            )
        };
        ReadinessConditions {
            are_objects_claimed: self.object_tracker.iter_manifest_objects().all(is_safe),
            are_kinds_discovered: self.object_tracker.unresolved_ids.is_empty()
                || self
                    .kind_tracker
                    .iter_failed_api_versions()
                    .all(|api_version| self.kind_tracker.catalog.is_discovered(api_version)),
            are_inputs_read: self.inputs.record != ReadState::TransientFailure
                && self.inputs.service_account != ReadState::TransientFailure,
            are_orphans_adopted: self.orphan_tracker.is_adoption_complete,
        }
    }

    /// Updates the gauges, and returns the out-of-sync count.
    pub(super) fn publish_gauges(&mut self, phase: &Phase) -> usize {
        let is_superseded = matches!(phase, Phase::Superseded(_));
        // A superseded sidecar reports 0, because its successor counts the objects.
        let out_of_sync_count =
            if is_superseded && self.inputs.identity().is_some() { 0 } else { self.list_out_of_sync().len() };
        let paused_count = self
            .object_tracker
            .managed_objects
            .values()
            .filter(|managed| managed.get_outcome() == Some(&SyncOutcome::Paused))
            .count();
        self.context.reporter.publish_gauges(Gauges {
            is_ready: self.progress.is_ready,
            is_superseded,
            out_of_sync_count,
            paused_count,
        });
        self.progress.last_published_at = Some(Instant::now());
        out_of_sync_count
    }

    /// Updates the gauges at most once per [`PUBLISH_INTERVAL`] in the `Active` phase. Other phases are not throttled,
    /// because no further event may follow a failure that blocks all writes.
    pub(super) fn publish_gauges_throttled(&mut self, phase: &Phase) {
        if *phase != Phase::Active
            || self.progress.last_published_at.is_none_or(|published_at| published_at.elapsed() >= PUBLISH_INTERVAL)
        {
            self.publish_gauges(phase);
        }
    }

    pub(super) async fn into_summary(self) -> PassSummary {
        if self.inputs.get_phase() != Phase::Active {
            return PassSummary::default();
        }
        let object_lines =
            self.object_tracker.managed_objects.iter().map(|(id, managed)| format!("{id} {}", managed.format_status()));
        let unresolved_lines = self.object_tracker.unresolved_ids.iter().map(|id| format!("{id} not applied"));
        let unmanaged_lines = self.progress.unmanaged_changes.iter().map(|(id, change)| format!("{id} {change}"));
        let lines = object_lines
            .chain(unresolved_lines)
            .chain(self.target_tracker.iter_summary_lines())
            .chain(unmanaged_lines)
            .collect();
        let has_succeeded = self.rendered_manifests.has_content() && self.list_out_of_sync().is_empty();
        let mut transitions = self.progress.transitions;
        for id in
            self.object_tracker.unresolved_ids.iter().filter(|id| !self.object_tracker.managed_objects.contains_key(id))
        {
            transitions.insert(id.clone(), Transition { before: None, after: self.rendered_manifests.get_content(id) });
        }
        let redactor = self.context.redactor;
        self.context.reporter.flush_events().await;
        PassSummary { lines, has_succeeded, transitions, redactor, render_error: self.rendered_manifests.error }
    }
}
