//! Decides from its [`Impact`] whether the update of a workload is written or deferred.

use serde_json::Value;

use super::{ApplyAttempt, object_writer::simulate_take_over};
use crate::{
    cluster::{
        error::ApiError,
        retry::{Attempt, retry_on_conflict},
    },
    object::{Json, LiveMetadata, managed_fields::ManagedFieldsEntry, pod},
    plan::{
        DesiredObject,
        apply::{SyncOutcome, content::DesiredContent, shared_fields},
        diff::normalize_for_diff,
        live::{LiveObject, is_paused},
    },
    reconcile::{
        WriteContext,
        impact::{describe_deferral, read_tolerations},
    },
    scheduling::impact::{Impact, WritePermit, WriteRule},
};

pub enum UpdateDecision {
    /// The write may proceed. The permit is `None` if the write cannot affect a pod.
    Proceed(Option<WritePermit>),
    /// The attempt ends with this outcome, and only the ownership metadata is written.
    Stop(SyncOutcome),
    /// The update changes an immutable field. Contains the error of the dry run.
    Replace(ApiError),
}

struct UpdateEvaluation {
    /// The `metadata.generation` of the live workload that was evaluated.
    generation: i64,
    result: Result<(Impact, WriteRule), ApiError>,
}

impl ApplyAttempt<'_> {
    /// Must precede the take-over of fields, which erases the record of who wrote the tolerations.
    pub(super) async fn decide_update(&mut self, content: &DesiredContent) -> Result<UpdateDecision, ApiError> {
        let id = &self.desired.id;
        let Some(live) = self.apply_state.live_state.as_present() else { return Ok(UpdateDecision::Proceed(None)) };
        let is_repair = self.build_apply_context().has_applied_content();
        if id.has_data_keys() && !is_repair && !self.relations.updated_workloads.is_empty() {
            return self.decide_config_update(content).await;
        }
        if !pod::has_rollouts(id) {
            return Ok(UpdateDecision::Proceed(None));
        }
        let applied_digest = if is_repair { &content.template_digest } else { &live.template_digest };
        if let Some(permit) =
            WritePermit::from_applied_template(id, applied_digest.as_ref(), content.template_digest.as_ref())
        {
            return Ok(UpdateDecision::Proceed(Some(permit)));
        }
        // A status update causes a conflict, but leaves the evaluation valid.
        if let Some((generation, permit)) = &self.approved_update
            && *generation == live.generation
        {
            return Ok(UpdateDecision::Proceed(Some(permit.clone())));
        }
        let live_generation = live.generation;
        let evaluation = evaluate_update(self.write_context, self.desired, content).await?;
        let Some(UpdateEvaluation { generation, result }) = evaluation else { return Err(ApiError::ObjectChanged) };
        let (impact, rule) = match result {
            Ok(evaluated) => evaluated,
            Err(error) => return Ok(UpdateDecision::Replace(error)),
        };
        let decision = match (impact.approve_write(rule), self.describe_deferred_config()) {
            (None, _) => UpdateDecision::Stop(SyncOutcome::Deferred(describe_deferral(
                self.write_context.toleration_source.as_ref(),
                &impact,
                rule,
            ))),
            (Some(_), Some(reason)) => UpdateDecision::Stop(SyncOutcome::Deferred(reason)),
            (Some(permit), None) => {
                self.approved_update = Some((generation, permit.clone()));
                UpdateDecision::Proceed(Some(permit))
            }
        };
        self.impact = Some(impact);
        if generation == live_generation { Ok(decision) } else { Err(ApiError::ObjectChanged) }
    }

    pub(super) fn describe_deferred_config(&self) -> Option<String> {
        let config_id = self.relations.deferred_configs.first()?;
        Some(format!("its pods would start before the deferred update of {config_id} is applied"))
    }

    /// Defers the update of a ConfigMap or Secret if the update of a workload that uses it is deferred, because the
    /// running pods may be incompatible with the new content.
    async fn decide_config_update(&mut self, content: &DesiredContent) -> Result<UpdateDecision, ApiError> {
        if self.is_config_update_approved || !self.would_change_data(content).await? {
            return Ok(UpdateDecision::Proceed(None));
        }
        if !self.relations.are_dependencies_applied {
            return Ok(UpdateDecision::Stop(SyncOutcome::AwaitingDependencies));
        }
        for workload in &self.relations.updated_workloads {
            let Some(workload_content) = &workload.content else { continue };
            if would_defer_update(self.write_context, workload, workload_content).await? {
                let reason = format!("{} uses it, and the update of that workload is deferred", workload.id);
                return Ok(UpdateDecision::Stop(SyncOutcome::Deferred(reason)));
            }
        }
        self.is_config_update_approved = true;
        Ok(UpdateDecision::Proceed(None))
    }

    async fn would_change_data(&mut self, content: &DesiredContent) -> Result<bool, ApiError> {
        let before = self.read_unchanged_object().await?;
        let (body, _) = self.build_apply_body(content).await?;
        let after = match preview_apply(self.write_context, self.desired, &before, body).await {
            Ok(after) => after,
            Err(error) if error.is_transient() => return Err(error),
            // An immutable object is replaced.
            Err(_) => return Ok(true),
        };
        let [before, after] = [before, after].map(normalize_for_diff);
        Ok(["data", "binaryData"].iter().any(|field| before[field] != after[field]))
    }
}

async fn would_defer_update(
    context: &WriteContext,
    desired: &DesiredObject,
    content: &DesiredContent,
) -> Result<bool, ApiError> {
    match evaluate_update(context, desired, content).await?.map(|evaluation| evaluation.result) {
        Some(Ok((impact, rule))) => Ok(impact.approve_write(rule).is_none()),
        Some(Err(_)) if desired.is_replaceable && desired.id.is_kind("apps", "DaemonSet") => {
            let object_api = context.api.to_object_api(&desired.resource, &desired.id);
            let Some(live) = object_api.get_object().await? else { return Ok(false) };
            Ok(evaluate_replacement(context, &live, content.to_value()).await?.1.is_err())
        }
        _ => Ok(false),
    }
}

/// Returns the impact of replacing the DaemonSet `live`, with the permit or the reason for a deferral. The replacement
/// takes over the pods, so the impact is that of an update.
pub(super) async fn evaluate_replacement(
    context: &WriteContext,
    live: &Value,
    mut replacement: Value,
) -> Result<(Impact, Result<WritePermit, String>), ApiError> {
    replacement.set_path(&["metadata", "uid"], live.get_metadata("uid").clone());
    let impact = context.impact_reader.evaluate_update(live, &replacement, &[]).await?;
    let rule = WriteRule::Sidecar { owns_removed_tolerations: owns_tolerations(live) };
    let pod_count = live["status"]["currentNumberScheduled"].as_u64().unwrap_or_default();
    let approval = match impact.approve_replacement(rule, pod_count.try_into().unwrap_or(usize::MAX)) {
        Some(permit) => Ok(permit),
        None if impact.approve_write(rule).is_none() => {
            Err(describe_deferral(context.toleration_source.as_ref(), &impact, rule))
        }
        None => Err("no Ready node matches the node selector and tolerations of its replacement".to_owned()),
    };
    Ok((impact, approval))
}

/// Returns the object that a take-over and an apply of `body` would store.
async fn preview_apply(
    context: &WriteContext,
    desired: &DesiredObject,
    before: &Value,
    body: Value,
) -> Result<Value, ApiError> {
    let object_api = context.api.to_object_api(&desired.resource, &desired.id);
    let applied = object_api.dry_run_apply(body, &LiveMetadata::from_object(before).resource_version).await?;
    simulate_take_over(&object_api, before, applied, &context.take_over_managers).await
}

/// Returns `None` if the workload is absent or paused. The evaluation's `result` is an error if the update changes an
/// immutable field.
async fn evaluate_update(
    context: &WriteContext,
    desired: &DesiredObject,
    content: &DesiredContent,
) -> Result<Option<UpdateEvaluation>, ApiError> {
    let object_api = context.api.to_object_api(&desired.resource, &desired.id);
    let preview = retry_on_conflict(async || {
        let Some(before) = object_api.get_object().await?.filter(|before| !is_paused(before)) else {
            return Ok(Attempt::Done(None));
        };
        let mut body = content.to_value();
        shared_fields::remove_filled_placeholders(&mut body, &before, &context.take_over_managers);
        context.ownership.set_ownership_metadata(&mut body, desired, Some(&LiveObject::from_object(&before, &[])), &[]);
        // Only a dry run shows whether the pod template changes, and which fields other managers add to it.
        let after = match preview_apply(context, desired, &before, body.clone()).await {
            Ok(after) => Ok(after),
            Err(error) if error.is_conflict() => return Ok(Attempt::Retry),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) if error.is_immutable() => Err(error),
            // The real apply may still succeed after a conflicting field is removed.
            Err(_) => Ok(body),
        };
        Ok(Attempt::Done(Some((before, after))))
    });
    let Some((before, after)) = preview.await? else { return Ok(None) };
    let generation = LiveMetadata::from_object(&before).generation;
    let after = match after {
        Ok(after) => after,
        Err(error) => return Ok(Some(UpdateEvaluation { generation, result: Err(error) })),
    };
    let previous_tolerations = read_tolerations(&before);
    let mut added_tolerations = read_tolerations(&after);
    added_tolerations.retain(|entry| !previous_tolerations.contains(entry));
    let impact = context.impact_reader.evaluate_update(&before, &after, &added_tolerations).await?;
    let rule = WriteRule::Sidecar { owns_removed_tolerations: owns_tolerations(&before) };
    Ok(Some(UpdateEvaluation { generation, result: Ok((impact, rule)) }))
}

/// Whether a sidecar applied the toleration list of `workload`. The list is atomic, so any edit by another client
/// transfers the whole list to that client's field manager.
pub fn owns_tolerations(workload: &Value) -> bool {
    ManagedFieldsEntry::list_from_object(workload)
        .iter()
        .any(|entry| entry.is_own_apply() && entry.fields.contains_path(&["spec", "template", "spec", "tolerations"]))
}
