//! Sends the writes for one object, in a real run or a dry run.
//!
//! The API server does not persist a dry run, so a dry-run request does not observe the effect of previous requests.
//! [`ObjectWriter`] simulates that effect, so that its callers are independent of the write mode.

use serde_json::Value;

use crate::{
    cluster::{
        api::{CREATE_ONLY_RESOURCE_VERSION, ObjectApi, Propagation, WriteMode},
        error::ApiError,
    },
    object::{Json, managed_fields::ManagedFieldsEntry},
    plan::{
        DesiredObject,
        live::{LiveObject, data_keys::DataKeys, field_ownership, field_ownership::TakeOver},
    },
    reconcile::{Transition, WriteContext},
    scheduling::impact::WritePermit,
};

pub struct ObjectWriter<'a> {
    pub object_api: ObjectApi<'a>,
    /// Authorizes the next writes, if the object is a workload.
    pub permit: Option<WritePermit>,
    write_context: &'a WriteContext,
    desired: &'a DesiredObject,
    /// `None` in a real run, and before the object has been read.
    dry_run_state: Option<DryRunState>,
}

#[derive(Default)]
struct DryRunState {
    stored_object: Option<Value>,
    simulated_object: Option<Value>,
    /// The merge patches of `metadata` that have been sent.
    metadata_patches: Vec<Value>,
    /// The result of the next apply, if it depends on a previous dry-run write and so cannot be requested.
    next_apply_result: Option<Value>,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(write_context: &'a WriteContext, desired: &'a DesiredObject) -> Self {
        Self {
            object_api: write_context.api.to_object_api(&desired.resource, &desired.id),
            permit: None,
            write_context,
            desired,
            dry_run_state: None,
        }
    }

    pub fn into_transition(self) -> Option<Transition> {
        self.dry_run_state.map(|state| Transition { before: state.stored_object, after: state.simulated_object })
    }

    pub async fn get_object(&mut self) -> Result<Option<Value>, ApiError> {
        let object = self.object_api.get_object().await?;
        if self.write_context.mode == WriteMode::Write {
            return Ok(object);
        }
        let simulation = self.dry_run_state.get_or_insert_default();
        if simulation.stored_object != object {
            *simulation =
                DryRunState { stored_object: object.clone(), simulated_object: object, ..DryRunState::default() };
        }
        Ok(simulation.simulated_object.clone())
    }

    pub async fn patch_metadata(&mut self, patch: Value) -> Result<Value, ApiError> {
        let response = self.object_api.patch_metadata(patch.clone(), self.write_context.mode).await?;
        let Some(DryRunState { simulated_object: Some(simulated_object), metadata_patches, .. }) =
            &mut self.dry_run_state
        else {
            return Ok(response);
        };
        json_patch::merge(simulated_object, &patch);
        if patch.get_metadata("managedFields").is_null() {
            metadata_patches.push(patch);
        }
        Ok(simulated_object.clone())
    }

    pub async fn patch_object(&mut self, before: &Value, after: &Value) -> Result<Value, ApiError> {
        let mut response =
            self.object_api.send_json_patch(before, after, self.write_context.mode, self.permit.as_ref()).await?;
        if let Some(simulation) = &mut self.dry_run_state {
            response.set_path(&["metadata"], before["metadata"].clone());
            simulation.simulated_object = Some(response.clone());
            simulation.next_apply_result = Some(response.clone());
        }
        Ok(response)
    }

    /// `replacement` is the dry-run result of creating the object that replaces `live`.
    pub async fn delete_object(
        &mut self,
        live: &LiveObject,
        replacement: Option<Value>,
        propagation: Propagation,
    ) -> Result<(), ApiError> {
        self.object_api
            .delete_with_propagation(
                &live.uid,
                &live.resource_version,
                self.write_context.mode,
                self.permit.as_ref(),
                propagation,
            )
            .await?;
        if let Some(simulation) = &mut self.dry_run_state {
            simulation.simulated_object = None;
            simulation.next_apply_result = replacement;
        }
        Ok(())
    }

    pub async fn apply_object(&mut self, body: Value, resource_version: Option<&str>) -> Result<Value, ApiError> {
        let resource_version = resource_version.unwrap_or(CREATE_ONLY_RESOURCE_VERSION);
        let Some(simulation) = &mut self.dry_run_state else {
            return self
                .object_api
                .apply_object(body, resource_version, self.write_context.mode, self.permit.as_ref())
                .await;
        };
        let mut response = match (simulation.next_apply_result.take(), &simulation.stored_object) {
            (Some(mut prepared), _) => {
                json_patch::merge(prepared.ensure_path(&["metadata"]).unwrap_or(&mut Value::Null), &body["metadata"]);
                prepared
            }
            (None, Some(stored)) => {
                let response = self.object_api.dry_run_apply(body.clone(), resource_version).await?;
                let mut response =
                    simulate_take_over(&self.object_api, stored, response, &self.write_context.take_over_managers)
                        .await?;
                for patch in &simulation.metadata_patches {
                    json_patch::merge(&mut response, patch);
                }
                response
            }
            (None, None) => match self.object_api.dry_run_apply(body.clone(), resource_version).await {
                Err(error)
                    if self.write_context.impact_reader.is_simulated_dependency_error(&error)
                        || (error.is_unserved() && self.desired.has_manifest_crd) =>
                {
                    body
                }
                result => result?,
            },
        };
        let data_keys = DataKeys::from_object(&response);
        if let Some(entries) = field_ownership::build_take_over_entries(
            &response,
            ManagedFieldsEntry::list_from_object(&response),
            TakeOver { managers: &self.write_context.take_over_managers, data_keys: &data_keys },
        ) {
            response.set_path(&["metadata", "managedFields"], entries);
        }
        simulation.simulated_object = Some(response.clone());
        Ok(response)
    }
}

/// Simulates a take-over, because a dry run cannot move fields between field managers. The taken-over fields are
/// removed from `applied`, and a second dry run restores those that have defaults.
pub async fn simulate_take_over(
    object_api: &ObjectApi<'_>,
    stored: &Value,
    applied: Value,
    managers: &[String],
) -> Result<Value, ApiError> {
    let stripped =
        field_ownership::simulate_take_over(&applied, TakeOver { managers, data_keys: &DataKeys::from_object(stored) });
    if stripped == applied {
        Ok(applied)
    } else {
        object_api.send_json_patch(stored, &stripped, WriteMode::DryRun, None).await
    }
}
