//! Builds the tasks for targets, and handles their results.

use std::{collections::BTreeMap, rc::Rc};

use futures::future::LocalBoxFuture;

use super::{TargetPlan, TargetState, TargetTracker, policies, schedule_counter_save};
use crate::{
    backoff::Backoff,
    cluster::{
        api::WriteMode,
        error::{ApiError, Failure},
    },
    controller::{
        config::RunMode,
        context::ControllerContext,
        queue::{Schedule, Task},
        reporter::Topic,
    },
    object::{LiveMetadata, ObjectId},
    reconcile::{
        Transition, WriteContext,
        targets::{
            evaluation::ImpactCheck,
            patch::{PatchOutcome, PatchResult, TargetWriter},
            policy::select_sample_objects,
            policy_set::{DesiredPolicies, DesiredPolicy},
            revert_detector::{DetectedReverts, REVERT_DETECTION_TIMEOUT, REVERT_POLL_INTERVAL, RevertDetector},
        },
    },
    serve::events::EventReason,
    settings::claim::Claim,
    targets::{policy::Policy, reapply_counter::RevertMethod, request::TolerationRequest},
};

/// The output of a target task, with the request that the task used. The request may be outdated.
pub struct TargetTaskResult(pub(super) TolerationRequest, pub(super) TargetTaskOutput);

pub(super) enum TargetTaskOutput {
    /// The sync result, and the IDs of the objects that were in `AwaitingPolicies` when the task started.
    Policies(policies::PolicySyncResult, Vec<ObjectId>),
    Object {
        id: ObjectId,
        uses_policy: bool,
        result: Result<PatchOutcome, Failure>,
    },
    /// The detected reverts, and the objects that need another verification.
    Verification(Result<DetectedReverts, ApiError>, BTreeMap<ObjectId, Option<String>>),
}

impl TargetTaskResult {
    pub fn collect_superseding_claims(&self) -> Vec<&Claim> {
        match &self.1 {
            TargetTaskOutput::Policies(sync_result, _) => sync_result.policies.iter_superseding_claims().collect(),
            TargetTaskOutput::Object { result: Ok(PatchOutcome::Superseded(claim)), .. } => vec![claim],
            _ => Vec::new(),
        }
    }

    /// Returns the transition of each object that was written, or that a dry run would write.
    pub fn collect_transitions(&self) -> Vec<(ObjectId, Transition)> {
        match &self.1 {
            TargetTaskOutput::Policies(sync_result, _) => sync_result.changes.concat(),
            TargetTaskOutput::Object { id, result: Ok(PatchOutcome::Completed(patch_result)), .. }
                if patch_result.after.is_some() =>
            {
                vec![(
                    id.clone(),
                    Transition { before: Some(patch_result.before.clone()), after: patch_result.after.clone() },
                )]
            }
            _ => Vec::new(),
        }
    }
}

impl TargetTracker {
    /// Returns `None` if `task` became obsolete while queued.
    pub fn build_task_future(
        &mut self,
        task: &Task,
        write_context: Rc<WriteContext>,
        context: &mut ControllerContext,
    ) -> Option<LocalBoxFuture<'static, TargetTaskResult>> {
        let request = self.request.clone()?;
        self.toleration_source.clone_from(&write_context.toleration_source);
        match task {
            Task::PatchTarget(id) => self.write_object(id.clone(), request, write_context, context),
            Task::SyncPolicies => Some(self.write_policies(request, write_context)),
            _ => {
                let targets = self.targets.iter().enumerate();
                let targets = targets
                    .filter_map(|(index, target)| Some((target.clone(), self.scopes.get(&index)?.resource.clone())));
                let objects = std::mem::take(&mut self.unverified_objects);
                let mut detector = RevertDetector {
                    api: write_context.api.clone(),
                    request,
                    targets: targets.collect(),
                    patched_objects: objects,
                };
                Some(Box::pin(async move {
                    let detection = detector.poll_for_reverts(REVERT_DETECTION_TIMEOUT, REVERT_POLL_INTERVAL).await;
                    if let Ok(reverts) = &detection {
                        detector.retain_unverified_objects(reverts);
                    }
                    TargetTaskResult(
                        detector.request,
                        TargetTaskOutput::Verification(detection, detector.patched_objects),
                    )
                }))
            }
        }
    }

    /// A single pass has no watch that would detect a recreated object, so it polls before it exits.
    pub fn has_unverified_objects(&self) -> bool {
        !self.unverified_objects.is_empty()
    }

    fn write_object(
        &mut self,
        id: ObjectId,
        request: TolerationRequest,
        write_context: Rc<WriteContext>,
        context: &mut ControllerContext,
    ) -> Option<LocalBoxFuture<'static, TargetTaskResult>> {
        if self.retry_through_policies(&id, context) {
            return None;
        }
        let plan = self.plan_write(&id, context)?;
        let check = match self.find_repair_permit(&id, &plan.matched_object) {
            Some(permit) => ImpactCheck::DriftRepair(permit),
            None => ImpactCheck::Required(self.tracked_objects.get(&id)?.evaluation.clone()),
        };
        let uses_policy = plan.uses_policy();
        let TargetPlan { matched_object, policies, .. } = plan;
        Some(Box::pin(async move {
            let result =
                TargetWriter::new(&write_context.api, &write_context.impact_reader, &request, write_context.mode)
                    .patch_object(&matched_object, &policies, check)
                    .await;
            TargetTaskResult(request, TargetTaskOutput::Object { id, uses_policy, result })
        }))
    }

    /// Returns `None` if `id` is no longer matched, is superseded, or has reached the reapply limit.
    pub(super) fn plan_write(&mut self, id: &ObjectId, context: &mut ControllerContext) -> Option<TargetPlan> {
        let tracked = self.tracked_objects.get_mut(id)?;
        if let Some(claim) = self.policy_tracker.find_superseding_claim(&tracked.target_indices) {
            tracked.mark_superseded(id, claim, self.request.as_ref(), context);
            return None;
        }
        let plan = self.build_plan(id)?;
        if let Some(counter) = self.reapply_counters.get_counter_mut(id, plan.uses_policy())
            && plan.edit.applies_entries()
            && !counter.check_reapply_limit(context.repair_limiter.get_current_time_millis(), RevertMethod::Reverts)
        {
            let tracked = self.tracked_objects.get_mut(id)?;
            tracked.mark_retries_exhausted(id, &plan.matched_object.object, counter.exhausted_by?, context);
            schedule_counter_save(context);
            return None;
        }
        Some(plan)
    }

    fn write_policies(
        &self,
        request: TolerationRequest,
        write_context: Rc<WriteContext>,
    ) -> LocalBoxFuture<'static, TargetTaskResult> {
        let mut desired = DesiredPolicies::new();
        for (index, target) in self.targets.iter().enumerate() {
            let Some(mut policy) = Policy::from_target(target, &self.install_namespace, &request) else { continue };
            for id in self.reapply_counters.iter_recreated_ids() {
                policy.exclude_object(&id);
            }
            let covered_objects =
                self.tracked_objects.values().filter(|tracked| tracked.target_indices.contains(&index));
            let covered_objects = select_sample_objects(
                &policy,
                &request,
                covered_objects.filter_map(|tracked| self.build_matched_object(tracked)),
            );
            desired.insert(index, DesiredPolicy { policy, objects: covered_objects, is_removal_only: false });
        }
        let pending_edits = self.collect_pending_edits();
        let listed_indices = self.listed_indices.clone();
        let waiting_ids =
            self.tracked_objects.iter().filter(|(_, tracked)| tracked.state == TargetState::AwaitingPolicies);
        let waiting_ids = waiting_ids.map(|(id, _)| id.clone()).collect();
        Box::pin(async move {
            let mut target_writer =
                TargetWriter::new(&write_context.api, &write_context.impact_reader, &request, write_context.mode);
            target_writer.cluster_owner = write_context.ownership.cluster_owner.clone();
            let sync_result = policies::sync_policies(&target_writer, desired, &pending_edits, &listed_indices).await;
            TargetTaskResult(request, TargetTaskOutput::Policies(sync_result, waiting_ids))
        })
    }

    pub fn handle_task_result(
        &mut self,
        TargetTaskResult(request, output): TargetTaskResult,
        context: &mut ControllerContext,
    ) {
        let is_current = self.request.as_ref() == Some(&request);
        match output {
            TargetTaskOutput::Policies(mut sync_result, waiting_ids) => {
                let evaluations = std::mem::take(&mut sync_result.evaluations);
                let has_changed = self.policy_tracker.handle_sync_result(sync_result, context);
                if is_current {
                    for (id, result) in evaluations {
                        self.handle_evaluation(&id, result, context);
                    }
                }
                for id in &waiting_ids {
                    if is_current
                        && let Some(tracked) = self.tracked_objects.get_mut(id)
                        && tracked.state == TargetState::AwaitingPolicies
                    {
                        tracked.schedule_patch(id, context);
                    }
                }
                if has_changed {
                    self.reconcile_all_objects(context);
                }
            }
            TargetTaskOutput::Object { id, uses_policy, result } => {
                // A deferral continues the backoff.
                if !matches!(result, Ok(PatchOutcome::Blocked(_))) {
                    context.handle_attempt_result(Task::PatchTarget(id.clone()), result.as_ref().err());
                }
                if let Ok(PatchOutcome::Completed(patch_result)) = &result {
                    self.count_write(&id, patch_result, uses_policy, is_current, context);
                    for impact in &patch_result.impacts {
                        context.reporter.report_impact(impact, true);
                    }
                }
                self.handle_patch_result(&id, result, &request, context);
            }
            TargetTaskOutput::Verification(Ok(detection), unverified_objects) => {
                self.unverified_objects.extend(unverified_objects);
                for matched in detection.recreated_objects {
                    let id = ObjectId::from_object(&matched.object);
                    if let Some(counter) = self.reapply_counters.get_counter_mut(&id, true) {
                        counter.exhausted_by = Some(RevertMethod::Recreates);
                    }
                    if let Some(tracked) = self.tracked_objects.get_mut(&id) {
                        tracked.mark_retries_exhausted(&id, &matched.object, RevertMethod::Recreates, context);
                    }
                    context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
                    schedule_counter_save(context);
                }
            }
            TargetTaskOutput::Verification(Err(error), _) => {
                self.policy_tracker.has_failed = true;
                let message =
                    format!("cannot verify whether an owner recreates the objects that a policy changed: {error}");
                context.reporter.report_warning(Topic::Policies, EventReason::Unreadable, message);
            }
        }
    }

    fn count_write(
        &mut self,
        id: &ObjectId,
        patch_result: &PatchResult,
        uses_policy: bool,
        is_current: bool,
        context: &mut ControllerContext,
    ) {
        let Some(summary) = patch_result.edit.format_summary() else { return };
        let uid = LiveMetadata::from_object(&patch_result.before).uid;
        // Jobs and Pods are not counted, because adding tolerations to them restarts no pods.
        let is_counted = is_current
            && context.mode.get_write_mode() == WriteMode::Write
            && patch_result.edit.applies_entries()
            && !id.is_job_or_pod();
        let is_reapply = is_counted
            && self.reapply_counters.record_apply(
                id,
                &uid,
                uses_policy,
                context.repair_limiter.get_current_time_millis(),
            );
        context.reporter.emit_event(
            if is_reapply { EventReason::Repaired } else { EventReason::Applied },
            format!("{id}: {summary}"),
        );
        if is_counted {
            schedule_counter_save(context);
        }
        if is_counted && uses_policy && context.mode == RunMode::Once {
            self.unverified_objects.insert(id.clone(), Some(uid));
        }
    }

    fn handle_patch_result(
        &mut self,
        id: &ObjectId,
        result: Result<PatchOutcome, Failure>,
        request: &TolerationRequest,
        context: &mut ControllerContext,
    ) {
        let Some(tracked) = self.tracked_objects.get_mut(id) else { return };
        // The settings changed during the write, or the object was deleted and created again.
        let is_outdated = tracked.state == TargetState::Pending;
        tracked.evaluation = None;
        match result {
            Ok(PatchOutcome::Completed(patch_result)) => {
                if !is_outdated && patch_result.edit.skip_reasons.is_empty() {
                    tracked.synced_settings_digest = Some(self.reapply_counters.get_settings_digest().to_owned());
                }
                tracked.edit_summary = patch_result.edit.format_summary();
                let version =
                    patch_result.after.as_ref().map(|after| LiveMetadata::from_object(after).resource_version);
                tracked.stale_event_filter.set_known_version(version.as_deref());
                tracked.set_outcome(id, &patch_result.edit.skip_reasons, context);
                if tracked.state == TargetState::Skipped {
                    context.queue.schedule_task(
                        Task::PatchTarget(id.clone()),
                        Schedule::from_delay(Backoff::MAX_REJECTION_DELAY),
                    );
                }
            }
            Ok(PatchOutcome::Blocked(evaluation)) => self.defer_blocked_edit(id, &evaluation, context),
            Ok(PatchOutcome::Superseded(claim)) => tracked.mark_superseded(id, &claim, Some(request), context),
            Ok(PatchOutcome::Deleted) => tracked.state = TargetState::InSync,
            Err(failure) => {
                tracked.state = TargetState::Skipped;
                context.reporter.report_failure(Topic::Target(id.clone()), id, &failure);
            }
        }
        let Some(tracked) = self.tracked_objects.get_mut(id) else { return };
        if is_outdated {
            tracked.state = TargetState::Pending;
        }
        if tracked.has_changed_during_write {
            self.reconcile_object(id, context);
        }
    }
}
