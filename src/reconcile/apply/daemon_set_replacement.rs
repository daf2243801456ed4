//! The steps that the replacement of a DaemonSet needs in addition to that of other objects.

use serde_json::Value;

use super::{ApplyAttempt, pod_transfer::PodTransfer, update_guard::evaluate_replacement};
use crate::{
    cluster::{
        api::{Propagation, WriteMode},
        error::ApiError,
    },
    object::rollout::RolloutStatus,
    plan::live::LiveState,
    scheduling::impact::WritePermit,
};

impl<'a> ApplyAttempt<'a> {
    /// Returns the permit to delete the DaemonSet `live`, or the reason why its replacement is deferred.
    pub(super) async fn approve_replacement(
        &mut self,
        live: &Value,
        replacement: &Value,
    ) -> Result<Result<WritePermit, String>, ApiError> {
        let (impact, approval) = evaluate_replacement(self.write_context, live, replacement.clone()).await?;
        self.impact = Some(impact);
        Ok(approval.and_then(|permit| self.describe_deferred_config().map_or(Ok(permit), Err)))
    }

    /// Makes the pods of the DaemonSet `live` outlive a deletion with the returned propagation policy. Fails with
    /// `rejection` if the pods cannot be read.
    pub(super) async fn retain_pods(&mut self, live: &Value, rejection: ApiError) -> Result<Propagation, ApiError> {
        let transfer = self.to_pod_transfer();
        let result = if transfer.can_read_pods() { transfer.retain_pods(live).await } else { Err(rejection) };
        match result {
            Ok(true) if transfer.list_interim_owners().is_empty() => Ok(Propagation::Orphan),
            // The garbage collector retains a pod that has another owner, and deletes the ControllerRevisions.
            Ok(_) => Ok(Propagation::Background),
            Err(error) if error.is_transient() => Err(error),
            Err(_) if !RolloutStatus::from_workload(live).has_pods => Ok(Propagation::Background),
            Err(error) => {
                self.remediation = Some(
                    "the DaemonSet is not replaced, because its pods cannot be listed and patched to keep them running; rename it instead"
                        .to_owned(),
                );
                Err(error)
            }
        }
    }

    /// Must precede the creation of the object as `body`.
    pub(super) async fn relabel_retained_pods(&mut self, body: &Value) -> Result<(), ApiError> {
        let transfer = self.to_pod_transfer();
        if !self.transfers_pods() || !transfer.has_retained_pods().await? {
            return Ok(());
        }
        // An unlisted DaemonSet may exist without the managed label.
        if matches!(self.apply_state.live_state, LiveState::Unlisted) {
            return Err(ApiError::ObjectChanged);
        }
        transfer.relabel_pods(body).await
    }

    /// Must follow every apply other than the repair of an edit, because a restart can interrupt a transfer.
    pub(super) async fn assign_retained_pods(&mut self) -> Result<(), ApiError> {
        if self.transfers_pods()
            && let Some(live) = self.apply_state.live_state.as_present()
        {
            self.has_retained_pods = self.to_pod_transfer().assign_pods(&live.uid).await?;
        }
        Ok(())
    }

    fn transfers_pods(&self) -> bool {
        self.desired.is_replaceable
            && self.desired.id.is_kind("apps", "DaemonSet")
            && self.write_context.mode == WriteMode::Write
    }

    fn to_pod_transfer(&self) -> PodTransfer<'a> {
        PodTransfer { context: self.write_context, desired: self.desired }
    }
}
