//! Checks with a dry run whether the API server admits a workload's pods.

use std::{collections::BTreeMap, iter::repeat_n};

use k8s_openapi::api::core::v1::{Event, Pod};
use serde_json::Value;

use super::{ImpactReader, ReadAccess};
use crate::{
    cluster::{
        api::{Api, CREATE_ONLY_RESOURCE_VERSION},
        error::ApiError,
        watch::ListScope,
    },
    object::{Json, LiveMetadata, ObjectId, event, kinds::Resource, pod, redact::Redactor, rollout},
    plan::apply::{
        admission,
        admission::{AdmissionResult, PodDryRun, ReplacedPods},
    },
};

/// Sends a dry-run apply with a fixed pod name, so that the required permission can be limited to that name.
async fn send_probe_pod(api: &Api, id: &ObjectId, workload: &Value) -> Result<Value, ApiError> {
    let resource = Resource::from_type::<Pod>();
    let pod = admission::build_probe_pod(id, workload);
    let probe_id = resource.build_id(id.namespace.as_deref().unwrap_or_default(), pod.get_name());
    api.to_object_api(&resource, &probe_id).dry_run_apply(pod, CREATE_ONLY_RESOURCE_VERSION).await
}

pub async fn dry_run_pod(reader: &ImpactReader, id: &ObjectId, workload: &Value) -> PodDryRun {
    match send_probe_pod(&reader.api, id, workload).await {
        Ok(pod) => PodDryRun::Created(pod),
        Err(error) if reader.is_simulated_dependency_error(&error) => {
            tracing::warn!(
                "cannot dry-run the pods of {id} before their dependencies exist, so they may be rejected: {error}"
            );
            PodDryRun::Created(Value::Null)
        }
        Err(error) => classify_dry_run_error(&error, workload, reader.redactor.clone()),
    }
}

fn classify_dry_run_error(error: &ApiError, workload: &Value, mut redactor: Redactor) -> PodDryRun {
    redactor.add_sensitive_fields(workload);
    match error {
        // A quota message is not redacted: it contains only quantities, which could match a short env value.
        _ if error.is_over_quota() => PodDryRun::QuotaExceeded(error.to_string()),
        _ if error.is_permission_denied() => PodDryRun::Forbidden(error.format_message(&redactor)),
        _ if error.is_transient() => PodDryRun::RequestFailed(error.format_message(&redactor)),
        _ if error.is_scc_denied() => {
            let service_account = pod::get_service_account(pod::get_spec(workload)).unwrap_or("default");
            let message = error.format_message(&redactor);
            PodDryRun::Denied(format!("the ServiceAccount {service_account} has no SCC for the pods: {message}"))
        }
        _ => PodDryRun::Denied(error.format_message(&redactor)),
    }
}

/// Returns the reason why the API server would reject the updated pods of the running `workload`, if one is known.
pub(super) async fn find_update_rejection(
    reader: &ImpactReader,
    id: &ObjectId,
    workload: &Value,
    dry_run: PodDryRun,
) -> Result<Option<String>, ApiError> {
    match dry_run {
        PodDryRun::Denied(reason) => Ok(Some(reason)),
        PodDryRun::RequestFailed(reason) => {
            Err(ApiError::CheckUnavailable(format!("the pod dry run failed: {reason}")))
        }
        dry_run @ PodDryRun::QuotaExceeded(_) => {
            match evaluate_dry_run(reader, id, workload, dry_run, &[workload]).await? {
                AdmissionResult::Rejected(reason) => Ok(Some(reason)),
                AdmissionResult::Admitted | AdmissionResult::Unverified(_) => Ok(None),
            }
        }
        PodDryRun::Created(_) | PodDryRun::Forbidden(_) => Ok(None),
    }
}

/// Checks whether a pod of `workload` is admitted after the pods of `replaced_workloads` are deleted.
pub async fn check_pod_admission(
    reader: &ImpactReader,
    id: &ObjectId,
    workload: &Value,
    replaced_workloads: &[&Value],
) -> Result<AdmissionResult, ApiError> {
    let dry_run = dry_run_pod(reader, id, workload).await;
    evaluate_dry_run(reader, id, workload, dry_run, replaced_workloads).await
}

/// Lists the pods of `replaced_workloads` only if `dry_run` alone does not prove that a pod is admitted.
async fn evaluate_dry_run(
    reader: &ImpactReader,
    id: &ObjectId,
    workload: &Value,
    dry_run: PodDryRun,
    replaced_workloads: &[&Value],
) -> Result<AdmissionResult, ApiError> {
    let mut replaced =
        ReplacedPods { workloads: replaced_workloads.to_vec(), pods: Some(Vec::new()), ..ReplacedPods::default() };
    let is_quota_exceeded = matches!(dry_run, PodDryRun::QuotaExceeded(_));
    if !is_quota_exceeded && admission::evaluate_admission(workload, &dry_run, &replaced) == AdmissionResult::Admitted {
        return Ok(AdmissionResult::Admitted);
    }
    let pods = list_active_pods(reader, id.namespace.as_deref()).await?;
    let is_replaced = |pod: &&Value| replaced_workloads.iter().any(|owner| rollout::belongs_to_workload(pod, owner));
    replaced.pods = pods.as_ref().map(|groups| {
        groups.iter().flat_map(|group| repeat_n(&group.first_pod, group.pod_count)).filter(is_replaced).collect()
    });
    let uid = LiveMetadata::from_object(workload).uid;
    if is_quota_exceeded && !uid.is_empty() {
        let failure = read_pod_creation_failure(&reader.api, id, &uid).await.unwrap_or_default();
        replaced.has_replacement_reached_quota = failure.is_some_and(|message| message.contains("exceeded quota: "));
    }
    Ok(admission::evaluate_admission(workload, &dry_run, &replaced))
}

/// Pods that differ only in their name and node, such as those of one revision of a DaemonSet.
pub struct PodGroup {
    pub first_pod: Value,
    pub pod_count: usize,
}

/// Lists the pods that have not terminated, in groups, so that memory does not grow with the node count. Returns `None`
/// if the pods may not be listed. A sidecar lists pods only in the install namespace.
pub async fn list_active_pods(
    reader: &ImpactReader,
    namespace: Option<&str>,
) -> Result<Option<Vec<PodGroup>>, ApiError> {
    if reader.access != ReadAccess::Command && namespace != Some(&reader.api.namespace) {
        return Ok(None);
    }
    let scope = ListScope {
        field_selector: Some("status.phase!=Succeeded,status.phase!=Failed".to_owned()),
        ..ListScope::new(Resource::from_type::<Pod>(), namespace)
    };
    let mut groups = BTreeMap::new();
    let add_pod = |json: &str| {
        let mut pod: Value = serde_json::from_str(json)?;
        pod.remove_path(&["metadata", "managedFields"]);
        // List items of a built-in kind have no `apiVersion` and `kind`.
        pod.set_path(&["apiVersion"], "v1");
        pod.set_path(&["kind"], "Pod");
        groups
            .entry(admission::compute_group_key(&pod))
            .or_insert(PodGroup { first_pod: pod, pod_count: 0 })
            .pod_count += 1;
        Ok(())
    };
    match reader.build_list(&scope).visit_json_items(add_pod).await {
        Err(error) if error.is_forbidden() && reader.access == ReadAccess::Command => Ok(None),
        result => result.map(|()| Some(groups.into_values().collect())),
    }
}

/// Reads from Events the reason why the workload's controller failed to create its latest pod, if it failed.
pub async fn read_pod_creation_failure(api: &Api, id: &ObjectId, uid: &str) -> Result<Option<String>, ApiError> {
    let scope = ListScope {
        field_selector: Some(format!("involvedObject.uid={uid}")),
        ..ListScope::new(Resource::from_type::<Event>(), id.namespace.as_deref())
    };
    let events = api.list_objects(&scope).await?;
    Ok(rollout::find_create_failure(&event::Event::parse_list(&events)).map(str::to_owned))
}
