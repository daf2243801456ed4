//! Evaluates the pending edits before the policies are written, and defers an edit that would lose a pod.
//!
//! A policy adds only its previous entries to a deferred object, so the owner's writes do not change the pod template.

use std::collections::BTreeSet;

use super::{TargetState, TargetTracker, TrackedTarget};
use crate::{
    backoff::Backoff,
    cluster::{error::Failure, raw_object::RawObject, run_requests_concurrently},
    controller::{
        context::ControllerContext,
        queue::{Schedule, Task},
        reporter::Topic,
    },
    object::{ObjectId, kinds::Resource},
    reconcile::{
        impact::describe_deferral,
        targets::{
            evaluation::{EditEvaluation, SIDECAR_WRITE_RULE},
            find::MatchedObject,
            patch::TargetWriter,
            policy_set::DesiredPolicies,
        },
    },
    scheduling::impact::WritePermit,
    targets::{
        Target,
        edit::{EditInput, compute_edit},
        policy::Policy,
    },
};

/// An object whose pod template a policy may be about to change. It is parsed on demand, to limit memory usage.
pub struct PendingEdit {
    id: ObjectId,
    object: RawObject,
    resource: Resource,
    targets: Vec<Target>,
    target_indices: BTreeSet<usize>,
    previous_evaluation: Option<EditEvaluation>,
    /// A deferred edit is evaluated again only when its timer fires.
    is_deferred: bool,
}

pub type EvaluationResult = Result<Option<EditEvaluation>, Failure>;

impl PendingEdit {
    fn to_matched_object(&self) -> Option<MatchedObject> {
        let object = self.object.to_value(&self.resource)?;
        Some(MatchedObject { resource: self.resource.clone(), object, targets: self.targets.clone() })
    }
}

/// Evaluates `edits`, and defers the blocked objects in `desired`. An object whose evaluation fails is also deferred.
pub async fn evaluate_pending_edits(
    writer: &TargetWriter<'_>,
    edits: &[PendingEdit],
    desired: &mut DesiredPolicies,
) -> Vec<(ObjectId, EvaluationResult)> {
    let requests = edits.iter().map(async |edit| {
        if edit.is_deferred {
            return None;
        }
        Some(writer.evaluate_object(&edit.to_matched_object()?, edit.previous_evaluation.clone()).await)
    });
    let mut results = Vec::new();
    for (edit, result) in edits.iter().zip(run_requests_concurrently(requests).await) {
        let is_approved = match &result {
            Some(Ok(Some(evaluation))) => evaluation.approve_write(writer.write_rule).is_some(),
            Some(Ok(None)) => true,
            Some(Err(_)) | None => false,
        };
        if !is_approved && let Some(matched) = edit.to_matched_object() {
            for index in &edit.target_indices {
                if let Some(desired) = desired.get_mut(index) {
                    desired.policy.defer_object(&matched.object, writer.request);
                }
            }
        }
        results.extend(result.map(|result| (edit.id.clone(), result)));
    }
    results
}

impl TargetTracker {
    pub(super) fn collect_pending_edits(&self) -> Vec<PendingEdit> {
        let mut edits = Vec::new();
        for (id, tracked) in &self.tracked_objects {
            let is_deferred = match tracked.state {
                TargetState::InSync | TargetState::RetriesExhausted | TargetState::Superseded(_) => continue,
                TargetState::Deferred => true,
                TargetState::Pending | TargetState::AwaitingPolicies | TargetState::Queued | TargetState::Skipped => {
                    false
                }
            };
            if self.supports_policy(tracked)
                && let Some(matched) = self.build_matched_object(tracked)
                && (is_deferred || self.find_repair_permit(id, &matched).is_none())
            {
                edits.push(PendingEdit {
                    id: id.clone(),
                    object: tracked.object.clone(),
                    resource: matched.resource,
                    targets: matched.targets,
                    target_indices: tracked.target_indices.clone(),
                    previous_evaluation: tracked.evaluation.clone(),
                    is_deferred,
                });
            }
        }
        edits
    }

    fn supports_policy(&self, tracked: &TrackedTarget) -> bool {
        tracked.target_indices.iter().filter_map(|index| self.targets.get(*index)).any(Policy::supports_target)
    }

    /// Returns a permit if the edit of `matched` only adds entries, and the current settings were already applied.
    pub(super) fn find_repair_permit(&self, id: &ObjectId, matched: &MatchedObject) -> Option<WritePermit> {
        let input = EditInput { object: &matched.object, targets: &matched.targets, policies: &[] };
        let edit = compute_edit(input, self.request.as_ref()?, &[]);
        if edit.added.is_empty() || !edit.removed.is_empty() || !edit.reordered.is_empty() {
            return None;
        }
        let synced_digest = self.tracked_objects.get(id)?.synced_settings_digest.as_deref();
        let applied_digest = self.reapply_counters.get_applied_digest(id).or(synced_digest);
        WritePermit::from_applied_template(id, applied_digest, Some(self.reapply_counters.get_settings_digest()))
    }

    pub(super) fn handle_evaluation(
        &mut self,
        id: &ObjectId,
        result: EvaluationResult,
        context: &mut ControllerContext,
    ) {
        let Some(tracked) = self.tracked_objects.get_mut(id) else { return };
        match result {
            _ if matches!(tracked.state, TargetState::InSync | TargetState::Superseded(_)) => {}
            Ok(Some(evaluation)) if evaluation.approve_write(SIDECAR_WRITE_RULE).is_none() => {
                self.defer_blocked_edit(id, &evaluation, context);
            }
            Ok(evaluation) if tracked.state == TargetState::AwaitingPolicies => tracked.evaluation = evaluation,
            Ok(_) => {}
            Err(failure) => tracked.mark_deferred(id, &failure.message, context),
        }
    }

    pub(super) fn defer_blocked_edit(
        &mut self,
        id: &ObjectId,
        evaluation: &EditEvaluation,
        context: &mut ControllerContext,
    ) {
        for impact in &evaluation.impacts {
            context.reporter.report_impact(impact, false);
        }
        let mut reasons = Vec::new();
        for impact in evaluation.iter_blocked_impacts(SIDECAR_WRITE_RULE) {
            let subject = if impact.id == *id { String::new() } else { format!("it updates {}: ", impact.id) };
            reasons.push(subject + &describe_deferral(self.toleration_source.as_ref(), impact, SIDECAR_WRITE_RULE));
        }
        let Some(tracked) = self.tracked_objects.get_mut(id) else { return };
        tracked.mark_deferred(id, &reasons.join("; "), context);
        let policies = self.policy_tracker.find_covering_policies(id, &tracked.target_indices);
        if policies.iter().any(|policy| !policy.defers_object(id)) {
            context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
        }
    }

    /// Called when the timer of `id` fires. Returns true if the policy sync must evaluate the deferred edit, because a
    /// policy must release the object before it is patched.
    pub(super) fn retry_through_policies(&mut self, id: &ObjectId, context: &mut ControllerContext) -> bool {
        let is_policy_supported = self.tracked_objects.get(id).is_some_and(|tracked| self.supports_policy(tracked));
        match self.tracked_objects.get_mut(id) {
            Some(tracked) if is_policy_supported && tracked.state == TargetState::Deferred => {
                tracked.state = TargetState::AwaitingPolicies;
                context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
                true
            }
            _ => false,
        }
    }
}

impl TrackedTarget {
    fn mark_deferred(&mut self, id: &ObjectId, reason: &str, context: &mut ControllerContext) {
        self.state = TargetState::Deferred;
        self.evaluation = None;
        context.reporter.report_deferral(Topic::Target(id.clone()), id, reason);
        context.queue.schedule_retry(Task::PatchTarget(id.clone()), Backoff::MAX_DEFERRAL_DELAY);
    }
}
