//! Handles an apply that the API server has rejected.

use serde_json::Value;
use tokio::time::Instant;

use super::{
    ApplyAttempt,
    replacement_check::{ReplacementCheck, check_replacement},
};
use crate::{
    cluster::{
        api::Propagation,
        error::{ApiError, Failure},
        retry::{Attempt, retry_on_conflict},
    },
    object::{Json, LiveMetadata},
    plan::{
        apply::{ApplyStep, SyncOutcome, data_keys, field_conflicts, replace},
        live::LiveState,
    },
    reconcile::ChangeType,
    settings::claim::Claim,
};

impl ApplyAttempt<'_> {
    /// Writes the desired spec and removes the conflicting foreign fields in one request, so that pods restart only
    /// once.
    pub(super) async fn remove_conflicting_fields(
        &mut self,
        body: &Value,
        rejection: ApiError,
    ) -> Result<(), ApiError> {
        if self.apply_state.live_state.as_present().is_none() || rejection.iter_invalid_fields().next().is_none() {
            return Err(rejection);
        }
        let live = self.read_unchanged_object().await?;
        if field_conflicts::remove_conflicting_fields(&live, body, rejection.iter_invalid_fields()).is_none() {
            return Err(rejection);
        }
        let partial_body = field_conflicts::retain_conflicting_fields(&live, body, rejection.iter_invalid_fields());
        let Some(partial_body) = partial_body else { return Err(rejection) };
        let select_error = |error: ApiError| if error.is_conflict() { error } else { rejection.clone() };
        let resource_version = LiveMetadata::from_object(&live).resource_version;
        let mut partial_result =
            self.object_writer.object_api.dry_run_apply(partial_body, &resource_version).await.map_err(select_error)?;
        partial_result.set_path(&["metadata"], live["metadata"].clone());
        let resolved =
            field_conflicts::remove_conflicting_fields(&partial_result, body, rejection.iter_invalid_fields())
                .ok_or_else(|| rejection.clone())?;
        let change = if self.build_apply_context().is_drift() { ChangeType::Repaired } else { ChangeType::Configured };
        let response = self.object_writer.patch_object(&live, &resolved).await.map_err(select_error)?;
        self.change = Some(change);
        self.update_live_state(&response);
        Ok(())
    }

    pub(super) async fn replace_object(
        &mut self,
        body: &Value,
        rejection: ApiError,
    ) -> Result<Attempt<SyncOutcome>, ApiError> {
        let Some(live) = self.apply_state.live_state.as_present().cloned() else { return Err(rejection) };
        self.remediation = replace::find_skip_reason(self.desired, self.build_apply_context().has_applied_content());
        if self.remediation.is_some() {
            return Err(rejection);
        }
        if !self.write_context.ownership.is_claimed(self.desired, &live) {
            // A previous deployer must observe this sidecar's claim before the deletion, or it would recreate the
            // object.
            return self.patch_ownership().await.map(|()| Attempt::Retry);
        }
        let object = self.read_unchanged_object().await?;
        let lost_keys =
            data_keys::find_keys_lost_by_replacement(&object, &self.write_context.ownership.get_data_keys(&live), body);
        if !lost_keys.is_empty() {
            self.remediation = Some(format!(
                "the object is not replaced, because this installation did not write its keys {}; back up those keys and delete the object",
                lost_keys.join(", ")
            ));
            return Err(rejection);
        }
        if let Some(grant) = self.find_active_grants().await?.first() {
            let Claim { namespace, name, .. } = &grant.claim;
            self.remediation =
                Some(format!("the object is not replaced, because the deployer {namespace}/{name} also uses it"));
            return Err(rejection);
        }
        let (replacement, mut permit) = match check_replacement(self.write_context, self.desired, body, &object).await?
        {
            ReplacementCheck::Passed(replacement, permit) => (replacement, permit),
            ReplacementCheck::Failed(remediation, error) => {
                self.remediation = Some(remediation);
                return Err(error.unwrap_or(rejection));
            }
        };
        let mut propagation = Propagation::Background;
        if self.desired.id.is_kind("apps", "DaemonSet") {
            permit = match self.approve_replacement(&object, &replacement).await? {
                Ok(permit) => permit,
                Err(reason) => {
                    return self.ensure_claimed().await.map(|()| Attempt::Done(SyncOutcome::Deferred(reason)));
                }
            };
            propagation = self.retain_pods(&object, rejection).await?;
        }
        self.object_writer.permit = Some(permit);
        let delete_result = self.object_writer.delete_object(&live, Some(replacement), propagation).await;
        // After a transient error, the deletion may have succeeded although its response was lost.
        if delete_result.as_ref().err().is_none_or(ApiError::is_transient) {
            self.apply_state.deleted_at = Some(Instant::now());
        }
        delete_result?;
        self.apply_state.live_state = LiveState::Unknown;
        self.relabel_retained_pods(body).await?;
        let response = self.object_writer.apply_object(body.clone(), None).await?;
        self.change = Some(ChangeType::Replaced);
        self.update_live_state(&response);
        self.assign_retained_pods().await?;
        if let Some(content) = &self.desired.content {
            self.record_successful_apply(content)?;
        }
        Ok(Attempt::Retry)
    }

    /// Converts `error` to a [`Failure`] and claims the object, which must survive the deletion of the previous
    /// deployer even if its apply was rejected.
    pub(super) async fn handle_failure(&mut self, error: &ApiError) -> Failure {
        let redactor = self.build_redactor();
        if error.is_unserved() {
            self.apply_state.live_state = LiveState::Absent;
        } else if !matches!(error, ApiError::Unreachable(_)) {
            // The result is ignored, because `error` is reported in either case.
            let _ = retry_on_conflict(async || {
                let result = self.ensure_claimed().await;
                if result.as_ref().is_err_and(ApiError::is_conflict) {
                    self.apply_state.live_state = LiveState::Unknown;
                }
                result.map(Attempt::Done)
            })
            .await;
        }
        let mut failure = Failure::from_api_error(error, &redactor);
        // An object that could not be read does not count as rejected, so it continues to block readiness.
        failure.is_rejected &= !matches!(self.apply_state.live_state, LiveState::Unknown);
        if let Some(remediation) = &self.remediation {
            failure.message.push_str("; ");
            failure.message.push_str(remediation);
        }
        failure
    }

    /// Writes the ownership metadata of an object whose content is not applied.
    pub(super) async fn ensure_claimed(&mut self) -> Result<(), ApiError> {
        if matches!(self.apply_state.live_state, LiveState::Unknown | LiveState::Unlisted) {
            self.read_object().await?;
        }
        let is_write_pending = !matches!(self.build_apply_context().select_next_step(), ApplyStep::Done(_));
        if is_write_pending
            && self
                .apply_state
                .live_state
                .as_present()
                .is_some_and(|live| !self.write_context.ownership.is_current(self.desired, live))
        {
            self.patch_ownership().await?;
        }
        Ok(())
    }
}
