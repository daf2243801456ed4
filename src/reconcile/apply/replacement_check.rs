//! Verifies that an object's replacement would be accepted, before the object is deleted.

use serde_json::Value;

use crate::{
    cluster::{api::CREATE_ONLY_RESOURCE_VERSION, error::ApiError},
    object::Json,
    plan::{
        DesiredObject,
        apply::{admission::AdmissionResult, replace},
    },
    reconcile::{WriteContext, impact::admission::check_pod_admission},
    scheduling::impact::{Impact, WritePermit, WriteRule},
};

pub enum ReplacementCheck {
    /// Contains the replacement as the API server would store it, and the permit to delete the object. A DaemonSet
    /// needs the permit from an evaluation of its nodes instead.
    Passed(Value, WritePermit),
    /// Contains the remediation text, and the dry run's error if that is more specific than the original rejection.
    Failed(String, Option<ApiError>),
}

pub async fn check_replacement(
    context: &WriteContext,
    desired: &DesiredObject,
    body: &Value,
    live: &Value,
) -> Result<ReplacementCheck, ApiError> {
    let DesiredObject { id, resource, .. } = desired;
    let (probe_id, probe) = replace::build_probe(id, body.clone(), live);
    let mut replacement =
        match context.api.to_object_api(resource, &probe_id).dry_run_apply(probe, CREATE_ONLY_RESOURCE_VERSION).await {
            Ok(replacement) => replacement,
            // The live object itself may exhaust an object count quota. Pod quotas are evaluated below.
            Err(error) if error.is_over_quota() || context.impact_reader.is_simulated_dependency_error(&error) => {
                body.clone()
            }
            Err(error) => {
                let remediation = format!(
                    "the object is not replaced, because its replacement was rejected in a dry run as {}",
                    probe_id.name
                );
                let error = if error.is_conflict() { None } else { Some(error) };
                return Ok(ReplacementCheck::Failed(remediation, error));
            }
        };
    replacement.set_path(&["metadata", "name"], id.name.as_str());
    if id.is_kind("", "Service") {
        json_patch::merge(replacement.ensure_path(&["spec"]).unwrap_or(&mut Value::Null), &body["spec"]);
    }
    let creates_no_pods = body["spec"]["replicas"] == 0 || body["spec"]["suspend"] == true;
    let admission = if desired.is_workload() && !creates_no_pods {
        check_pod_admission(&context.impact_reader, id, body, &[live]).await?
    } else {
        AdmissionResult::Admitted
    };
    let rule = WriteRule::Sidecar { owns_removed_tolerations: true };
    let remediation = "the workload is not replaced until a pod of its replacement is admitted";
    Ok(match Impact::new(id.clone(), admission.to_startup_failure()).approve_write(rule) {
        Some(permit) => ReplacementCheck::Passed(replacement, permit),
        None => {
            ReplacementCheck::Failed(format!("{remediation}: {}", admission.get_reason().unwrap_or_default()), None)
        }
    })
}
