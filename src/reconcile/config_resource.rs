//! Creates the config resource, and writes its `status`.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use super::{WriteContext, impact::build_pod_scope};
use crate::{
    cluster::{
        api::{CREATE_ONLY_RESOURCE_VERSION, WriteMode},
        error::ApiError,
        inputs,
    },
    object::{Json, ObjectId, kinds::Resource},
    plan::{
        health::{HealthReport, UnreadyPods},
        record::spec::RecordedSpec,
    },
    scheduling::{Interner, PodMessage, PodPhase, StartupState},
    settings::config_kind::CONFIG_NAME,
};

/// Creates the resource without an owner and without the managed label, so that it outlives an uninstall. Returns
/// `None` if the resource exists, or if the installation is being removed or superseded.
pub async fn create_config_resource(
    context: &WriteContext,
    resource: &Resource,
    spec: &RecordedSpec,
) -> Result<Option<Value>, ApiError> {
    let WriteContext { api, ownership, mode, .. } = context;
    if *mode == WriteMode::Write && inputs::is_superseded(api, &ownership.identity).await? {
        return Ok(None);
    }
    let body = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": CONFIG_NAME},
        "spec": spec.to_value()});
    let object_api = api.to_object_api(resource, &resource.build_id(&api.namespace, CONFIG_NAME));
    match object_api.apply_object(body, CREATE_ONLY_RESOURCE_VERSION, *mode, None).await {
        Err(error) if error.is_conflict() => Ok(None),
        result => result.map(Some),
    }
}

/// Writes the status for `report`, unless the config resource `live` already has it. Returns the written resource.
pub async fn sync_status(
    context: &WriteContext,
    resource: &Resource,
    live: &Value,
    report: &HealthReport,
) -> Result<Option<Value>, ApiError> {
    let mut pods_by_workload = BTreeMap::new();
    for (id, availability) in &report.workloads {
        if availability.has_unready_pods() && context.impact_reader.can_read_namespace(id.namespace.as_deref()) {
            let mut pods = UnreadyPods::default();
            if let Err(error) = read_unready_pods(context, id, &mut pods).await {
                pods.read_error = Some(error.to_string());
            }
            pods_by_workload.insert(id.clone(), pods);
        }
    }
    let status = report.build_status(&pods_by_workload, &live["status"], json!(Time(Timestamp::now())).as_text());
    if status.iter_fields().all(|(key, value)| live["status"][key] == *value) {
        return Ok(None);
    }
    let object_api = context.api.to_object_api(resource, &resource.build_id(&context.api.namespace, CONFIG_NAME));
    object_api.patch_status(status, live.get_metadata("resourceVersion").as_text()).await.map(Some)
}

async fn read_unready_pods(context: &WriteContext, id: &ObjectId, pods: &mut UnreadyPods) -> Result<(), ApiError> {
    let Some(resource) = Resource::find_builtin_by_name(&id.kind) else { return Ok(()) };
    let Some(workload) = context.api.to_object_api(&resource, id).get_object().await? else { return Ok(()) };
    let mut scope = build_pod_scope(&workload);
    let daemon_set_uid = if id.kind == "DaemonSet" { workload.get_metadata("uid").as_str() } else { None };
    if id.kind == "Pod" {
        scope = scope.with_name(&id.name);
    } else if daemon_set_uid.is_none() && scope.label_selector.as_deref() == Some("") {
        // Without `matchLabels`, the scope also has the pods of other workloads.
        return Ok(());
    }
    let mut interner = Interner::default();
    let visit_message = |message: PodMessage| {
        if message.get_daemon_set_uid() != daemon_set_uid {
            return;
        }
        let is_unschedulable = message.get_startup_state() == StartupState::Unschedulable;
        let is_failing = message.is_failing();
        let pod = message.into_pod_with_owner("".into(), &mut interner);
        let reason = match &pod.phase {
            PodPhase::Ready => return,
            PodPhase::Unscheduled(reason) if is_unschedulable => &format!("Unschedulable: {reason}"),
            PodPhase::NotReady(reason) | PodPhase::Unscheduled(reason) | PodPhase::Terminated(reason) => &**reason,
        };
        pods.add_pod(&pod.name, &pod.node_name, &context.redactor.redact_text(reason), is_failing);
    };
    context.impact_reader.build_list(&scope).visit_messages(visit_message).await
}
