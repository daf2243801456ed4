//! The JSON patch requests that write a target.

use serde_json::Value;

use crate::{
    cluster::{
        api::{ObjectApi, WriteMode},
        error::ApiError,
        retry::{Attempt, retry_on_conflict},
    },
    object::Json,
    scheduling::impact::WritePermit,
    targets::{added::AddedTolerations, edit::TargetEdit, managers},
};

/// Sends a JSON patch, and returns [`ApiError::ObjectChanged`] if the patch fails on a modified object. The API server
/// reports a patch that no longer applies as invalid, not as a conflict.
pub(super) async fn patch_with_conflict_check(
    object_api: &ObjectApi<'_>,
    before: &Value,
    after: &Value,
    mode: WriteMode,
    permit: Option<&WritePermit>,
) -> Result<Value, ApiError> {
    let result = object_api.send_json_patch(before, after, mode, permit).await;
    if result.as_ref().is_err_and(|error| !error.is_transient() && !error.is_forbidden())
        && object_api
            .get_object()
            .await?
            .is_some_and(|current| current.get_metadata("resourceVersion") != before.get_metadata("resourceVersion"))
    {
        return Err(ApiError::ObjectChanged);
    }
    result
}

/// Restores the field managers in a separate request, because the API server makes the client that changes a field its
/// manager. This request restarts no pods.
pub(super) async fn restore_field_managers(
    object_api: &ObjectApi<'_>,
    mut stored: Value,
    before: &Value,
    edit: &TargetEdit,
) -> Result<Value, ApiError> {
    let result = retry_on_conflict(async || {
        let desired = managers::restore_managers(&stored, before, &edit.unpatched_lists);
        if desired == stored {
            return Ok(Attempt::Done(()));
        }
        match patch_with_conflict_check(object_api, &stored, &desired, WriteMode::Write, None).await {
            Err(error) if error.is_conflict() => match object_api.get_object().await? {
                // If the annotation differs, a concurrent run has patched the list and must remain its field manager.
                Some(current) if AddedTolerations::from_object(&current) == AddedTolerations::from_object(&stored) => {
                    stored = current;
                    return Ok(Attempt::Retry);
                }
                _ => {}
            },
            other => stored = other?,
        }
        Ok(Attempt::Done(()))
    });
    match result.await {
        // Ignore exhausted retries, because the tolerations have already been written.
        Ok(()) | Err(ApiError::TooManyConflicts) => Ok(stored),
        Err(error) => Err(error),
    }
}
