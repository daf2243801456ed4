//! Evaluates from the dry run of one pod whether the API server will admit a workload's pods.

use serde_json::{Value, json};

use super::{quota::fits_quota, replace::format_probe_name};
use crate::{
    object::{Json, ObjectId, pod},
    scheduling::impact::StartupFailure,
};

const SCC_ANNOTATION: &str = "openshift.io/scc";
const SCC_SUBJECT_TYPE_ANNOTATION: &str = "security.openshift.io/validated-scc-subject-type";

/// Builds the pod that the controller of `workload` would create.
pub fn build_probe_pod(id: &ObjectId, workload: &Value) -> Value {
    let template = pod::get_template(workload);
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": template["spec"], "metadata": {"name": format_probe_name(id)}});
    for field in ["labels", "annotations"].into_iter().filter(|field| template.get_metadata(field).is_object()) {
        pod.set_path(&["metadata", field], template.get_metadata(field).clone());
    }
    for claim in workload["spec"]["volumeClaimTemplates"].as_items() {
        pod.upsert_named_item(
            &["spec", "volumes"],
            json!({"name": claim.get_name(), "persistentVolumeClaim": {"claimName": claim.get_name()}}),
        );
    }
    pod
}

/// Returns a key that is equal for the pods of one DaemonSet revision with the same SCC and deletion state. Any other
/// pod has a unique key.
pub fn compute_group_key(pod: &Value) -> String {
    let Some(generation) = pod.get_label(pod::TEMPLATE_GENERATION_LABEL) else { return pod.get_name().to_owned() };
    let is_terminating = !pod.get_metadata("deletionTimestamp").is_null();
    let owners = pod.get_metadata("ownerReferences");
    let prefix = pod.get_metadata("generateName");
    json!([
        prefix,
        owners,
        generation,
        pod.get_label(pod::REVISION_HASH_LABEL),
        pod.get_annotation(SCC_ANNOTATION),
        is_terminating
    ])
    .to_string()
}

/// Collects the fields of the pod template of `workload` that Pod Security admission and SCCs evaluate.
fn collect_security_settings(workload: &Value) -> Vec<&Value> {
    const POD_SECURITY_FIELDS: [&str; 7] =
        ["hostNetwork", "hostPID", "hostIPC", "hostUsers", "securityContext", "serviceAccountName", "runtimeClassName"];
    const UNRESTRICTED_VOLUME_TYPES: [&str; 6] =
        ["configMap", "secret", "projected", "emptyDir", "downwardAPI", "persistentVolumeClaim"];
    let spec = pod::get_spec(workload);
    let mut settings: Vec<&Value> = POD_SECURITY_FIELDS.iter().map(|field| &spec[field]).collect();
    settings.push(&pod::get_template(workload).get_metadata("annotations")["openshift.io/required-scc"]);
    for volume in spec["volumes"].as_items() {
        if UNRESTRICTED_VOLUME_TYPES.iter().all(|volume_type| volume[volume_type].is_null()) {
            settings.push(volume["hostPath"].get("path").unwrap_or(volume));
        }
    }
    for container in pod::iter_containers(spec) {
        settings.extend(container["ports"].as_items().iter().map(|port| &port["hostPort"]));
        settings.push(&container["securityContext"]);
    }
    // The API server omits `false` and defaults `securityContext` to `{}`, so both are equivalent to null.
    settings
        .into_iter()
        .map(|value| if *value == false || *value == json!({}) { &Value::Null } else { value })
        .collect()
}

/// The result of a dry-run create of a pod.
#[derive(Debug, Clone)]
pub enum PodDryRun {
    Created(Value),
    /// Contains the API server's message. ResourceQuota is the last admission plugin, so all others admitted the pod.
    QuotaExceeded(String),
    Denied(String),
    /// The sidecar has no permission to create the pod.
    Forbidden(String),
    /// The request failed with a transient error, for example because a pod webhook is unavailable.
    RequestFailed(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AdmissionResult {
    Admitted,
    Rejected(String),
    Unverified(String),
}

impl AdmissionResult {
    pub fn to_startup_failure(&self) -> Option<StartupFailure> {
        self.get_reason().map(|reason| StartupFailure::Rejected(reason.to_owned()))
    }

    pub fn get_reason(&self) -> Option<&str> {
        match self {
            Self::Admitted => None,
            Self::Rejected(reason) | Self::Unverified(reason) => Some(reason),
        }
    }
}

/// The running workloads and pods that the new pods would replace.
#[derive(Debug, Default)]
pub struct ReplacedPods<'a> {
    pub workloads: Vec<&'a Value>,
    /// `None` if the pods cannot be listed.
    pub pods: Option<Vec<&'a Value>>,
    /// Whether the new workload's controller was rejected by the quota, which proves that the other admission plugins
    /// accept its ServiceAccount.
    pub has_replacement_reached_quota: bool,
}

pub fn evaluate_admission(workload: &Value, dry_run: &PodDryRun, replaced: &ReplacedPods<'_>) -> AdmissionResult {
    // OpenShift also admits a pod through the SCCs of its creator, and the workload's controller does not have the
    // sidecar's SCCs. A successful dry run therefore needs other evidence that the real pods are admitted.
    let has_admission_evidence = replaced.has_replacement_reached_quota
        || (replaced.pods.as_ref().is_none_or(|pods| !pods.is_empty())
            && replaced
                .workloads
                .iter()
                .any(|previous| collect_security_settings(previous) == collect_security_settings(workload)));
    let is_openshift = replaced.pods.iter().flatten().any(|pod| pod.get_annotation(SCC_ANNOTATION).is_some());
    let service_account = pod::get_service_account(pod::get_spec(workload)).unwrap_or("default");
    match dry_run {
        PodDryRun::Denied(reason) => AdmissionResult::Rejected(reason.clone()),
        PodDryRun::Forbidden(reason) | PodDryRun::RequestFailed(reason) => AdmissionResult::Unverified(reason.clone()),
        PodDryRun::QuotaExceeded(reason) if !fits_quota(reason, replaced.pods.as_deref()) => {
            AdmissionResult::Rejected(reason.clone())
        }
        PodDryRun::QuotaExceeded(_) if is_openshift && !has_admission_evidence => AdmissionResult::Unverified(format!(
            "cannot verify that the ServiceAccount {service_account} has an SCC for the pods, because the quota is exhausted"
        )),
        PodDryRun::Created(pod) => match pod.get_annotation(SCC_ANNOTATION) {
            Some(scc)
                if pod.get_annotation(SCC_SUBJECT_TYPE_ANNOTATION) != Some("serviceaccount")
                    && !has_admission_evidence =>
            {
                AdmissionResult::Unverified(format!(
                    "the SCC {scc} admits the pods, but the ServiceAccount {service_account} is not known to have permission to use it"
                ))
            }
            _ => AdmissionResult::Admitted,
        },
        PodDryRun::QuotaExceeded(_) => AdmissionResult::Admitted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_daemon_set(host_network: bool) -> Value {
        let spec = json!({"hostNetwork": host_network, "containers": [{"image": "a"}]});
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": {"template": {"spec": spec}}})
    }

    #[test]
    fn admission_requires_service_account_scc_and_sufficient_quota() {
        let build_created = |subject_type: Value| {
            PodDryRun::Created(
                json!({"metadata": {"annotations": {SCC_ANNOTATION: "x", SCC_SUBJECT_TYPE_ANNOTATION: subject_type}}}),
            )
        };
        let build_quota_error =
            |amounts: &str| PodDryRun::QuotaExceeded(format!("exceeded quota: q, {amounts} (HTTP 403)"));
        let pod_quota_error = build_quota_error("requested: pods=1, used: pods=2, limited: pods=2");
        let build_memory_error = |requested| {
            build_quota_error(&format!(
                "requested: limits.memory={requested}, used: limits.memory=1Gi, limited: limits.memory=1Gi"
            ))
        };
        let plain_pod = json!({"spec": {"containers": [{"resources": {"limits": {"memory": "512Mi"}}}]}});
        let openshift_pod = json!({"metadata": {"annotations": {SCC_ANNOTATION: "x"}}});
        for (dry_run, previous_pod, is_more_privileged, expected) in [
            (PodDryRun::Created(json!({})), None, true, "Admitted"),
            (PodDryRun::Denied("no".into()), Some(&plain_pod), false, "Rejected"),
            (PodDryRun::RequestFailed("500".into()), Some(&plain_pod), false, "Unverified"),
            (build_created("serviceaccount".into()), Some(&openshift_pod), true, "Admitted"),
            (build_created("user".into()), Some(&openshift_pod), true, "Unverified"),
            (build_created(Value::Null), Some(&openshift_pod), true, "Unverified"),
            (build_created(Value::Null), Some(&openshift_pod), false, "Admitted"),
            (build_created(Value::Null), None, false, "Unverified"),
            (pod_quota_error.clone(), Some(&plain_pod), true, "Admitted"),
            (pod_quota_error.clone(), None, false, "Rejected"),
            (pod_quota_error.clone(), Some(&openshift_pod), false, "Admitted"),
            (pod_quota_error, Some(&openshift_pod), true, "Unverified"),
            (build_memory_error("512Mi"), Some(&plain_pod), false, "Admitted"),
            (build_memory_error("600M"), Some(&plain_pod), false, "Rejected"),
        ] {
            let previous = build_daemon_set(false);
            let replaced = ReplacedPods {
                workloads: vec![&previous],
                pods: Some(previous_pod.into_iter().collect()),
                ..ReplacedPods::default()
            };
            let result =
                format!("{:?}", evaluate_admission(&build_daemon_set(is_more_privileged), &dry_run, &replaced));
            assert!(result.starts_with(expected), "{dry_run:?} {previous_pod:?} {is_more_privileged}: {result}");
        }
    }
}
