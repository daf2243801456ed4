//! The rollout status of a workload's current pod template.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{Json, condition::Condition, event::Event, owner::OwnerReference};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RolloutStatus {
    /// The status describes the current `metadata.generation`. False for kinds that do not report that.
    pub is_generation_observed: bool,
    /// A pod of the current template exists, or the controller has observed that the desired pod count is zero.
    pub is_admitted: bool,
    /// Pods exist, and all use the current template. A DaemonSet's misscheduled pods are ignored.
    pub are_scheduled_pods_updated: bool,
    /// No pod of a previous template remains.
    pub is_complete: bool,
    /// Some desired pods do not exist. If the condition persists, the workload's Events contain the reason.
    pub has_missing_pods: bool,
    pub has_pods: bool,
    /// From the `ReplicaFailure` condition of a Deployment or ReplicaSet whose pods are rejected.
    pub failure_message: Option<String>,
}

/// The fields of all workload kinds that describe a rollout. Each kind has a subset.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Workload {
    metadata: WorkloadMetadata,
    spec: WorkloadSpec,
    status: Option<WorkloadStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WorkloadMetadata {
    generation: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: Option<i64>,
    paused: bool,
    suspend: bool,
    update_strategy: Option<UpdateStrategy>,
}

#[derive(Deserialize)]
struct UpdateStrategy {
    r#type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStatus {
    observed_generation: i64,
    conditions: Vec<Condition>,
    // DaemonSet
    desired_number_scheduled: i64,
    current_number_scheduled: i64,
    updated_number_scheduled: i64,
    number_misscheduled: i64,
    // Deployment, StatefulSet and ReplicaSet
    replicas: i64,
    updated_replicas: i64,
    // Job and CronJob
    active: Option<Active>,
    succeeded: i64,
    failed: i64,
    // Pod
    phase: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Active {
    PodCount(i64),
    JobReferences(Vec<IgnoredAny>),
}

impl Workload {
    fn from_object(object: &Value) -> Self {
        Self::deserialize(object).unwrap_or_default()
    }

    fn updates_on_delete(&self) -> bool {
        self.spec.update_strategy.as_ref().is_some_and(|strategy| strategy.r#type.as_deref() == Some("OnDelete"))
    }
}

impl WorkloadStatus {
    fn find_true_condition(&self, condition_type: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.is_true(condition_type))
    }

    fn count_active(&self) -> i64 {
        match &self.active {
            Some(Active::PodCount(count)) => *count,
            Some(Active::JobReferences(jobs)) => jobs.len().try_into().unwrap_or(i64::MAX),
            None => 0,
        }
    }

    fn has_job_finished(&self) -> bool {
        self.find_true_condition("Complete").is_some() || self.find_true_condition("Failed").is_some()
    }
}

impl RolloutStatus {
    /// Every field is false if `object` is not a workload.
    pub fn from_workload(object: &Value) -> Self {
        let workload = Workload::from_object(object);
        let empty_status = WorkloadStatus::default();
        let status = workload.status.as_ref().unwrap_or(&empty_status);
        let replicas = workload.spec.replicas.unwrap_or(1);
        let (desired, current, updated) = match object.get_kind() {
            "DaemonSet" => {
                (status.desired_number_scheduled, status.current_number_scheduled, status.updated_number_scheduled)
            }
            "Deployment" | "StatefulSet" => (replicas, status.replicas, status.updated_replicas),
            "ReplicaSet" => (replicas, status.replicas, status.replicas),
            "Job" => return Self::from_job(&workload.spec, status),
            "CronJob" => {
                let is_complete = status.count_active() == 0;
                return Self { is_admitted: workload.spec.suspend, is_complete, ..Self::default() };
            }
            "Pod" => return Self { is_admitted: true, is_complete: true, ..Self::default() },
            _ => return Self::default(),
        };
        // Same comparison as `kubectl rollout status`. After a restore, `observedGeneration` can exceed `generation`.
        let is_observed = workload.status.is_some() && status.observed_generation >= workload.metadata.generation;
        let replaces_pods = !workload.updates_on_delete() && !workload.spec.paused;
        let failure = status.find_true_condition("ReplicaFailure").filter(|failure| failure.reason == "FailedCreate");
        Self {
            is_generation_observed: is_observed,
            is_admitted: is_observed && (updated > 0 || desired == 0),
            are_scheduled_pods_updated: is_observed && updated > 0 && updated >= current,
            is_complete: is_observed && updated >= current && status.number_misscheduled == 0,
            has_missing_pods: is_observed && (current < desired || (replaces_pods && updated < desired)),
            has_pods: current > 0 || status.number_misscheduled > 0,
            failure_message: failure.map(|failure| failure.message.clone()),
        }
    }

    fn from_job(spec: &WorkloadSpec, status: &WorkloadStatus) -> Self {
        let has_pods = status.count_active() > 0;
        let is_admitted = has_pods || status.succeeded > 0 || status.failed > 0 || spec.suspend;
        let is_complete = status.has_job_finished();
        Self { is_admitted, is_complete, has_missing_pods: !is_admitted && !is_complete, has_pods, ..Self::default() }
    }
}

/// Whether `workload` has the `OnDelete` update strategy, which replaces a pod only after the pod is deleted.
pub fn updates_on_delete(workload: &Value) -> bool {
    Workload::from_object(workload).updates_on_delete()
}

/// Whether `workload` is a Job or Pod that has succeeded or failed.
pub fn has_terminated(workload: &Value) -> bool {
    let status = Workload::from_object(workload).status.unwrap_or_default();
    matches!(status.phase.as_str(), "Succeeded" | "Failed")
        || (workload.get_kind() == "Job" && status.has_job_finished())
}

/// Returns the message of the last `FailedCreate` among one workload's `events`, unless a pod was created later.
pub fn find_create_failure<'a>(events: impl IntoIterator<Item = &'a Event>) -> Option<&'a str> {
    let is_failure = |event: &Event| event.reason == "FailedCreate";
    let attempts = events.into_iter().filter(|event| is_failure(event) || event.reason == "SuccessfulCreate");
    let last_attempt = attempts.max_by_key(|event| (&event.last_timestamp, is_failure(event)))?;
    is_failure(last_attempt).then_some(&last_attempt.message)
}

/// Whether `pod` was created for `workload`. The ReplicaSets of a Deployment and the Jobs of a CronJob are
/// recognized by their name, `WORKLOAD-SUFFIX`.
pub fn belongs_to_workload(pod: &Value, workload: &Value) -> bool {
    let intermediate_kind = match workload.get_kind() {
        "Pod" => return pod.get_metadata("uid") == workload.get_metadata("uid"),
        "Deployment" => Some("ReplicaSet"),
        "CronJob" => Some("Job"),
        _ => None,
    };
    OwnerReference::list_from_object(pod).iter().any(|owner| {
        *workload.get_metadata("uid") == owner.uid
            || (intermediate_kind == Some(&owner.kind)
                && owner.name.rsplit_once('-').is_some_and(|(prefix, _)| prefix == workload.get_name()))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_rollout(kind: &str, status: &Value) -> RolloutStatus {
        RolloutStatus::from_workload(&json!({"kind": kind, "metadata": {"generation": 2}, "status": status}))
    }

    #[test]
    fn generation_is_observed_once_the_status_has_reached_it() {
        for (status, expected) in [
            (Value::Null, false),
            (json!({"observedGeneration": 1}), false),
            (json!({"observedGeneration": 2}), true),
            (json!({"observedGeneration": 3}), true),
        ] {
            assert_eq!(parse_rollout("DaemonSet", &status).is_generation_observed, expected, "{status}");
        }
    }

    #[test]
    fn misscheduled_pod_leaves_the_rollout_incomplete() {
        let status = json!({"observedGeneration": 2, "currentNumberScheduled": 1, "updatedNumberScheduled": 1,
            "numberMisscheduled": 1});
        let rollout = parse_rollout("DaemonSet", &status);
        assert!(rollout.are_scheduled_pods_updated && !rollout.is_complete);
    }

    #[test]
    fn active_is_a_count_in_a_job_and_a_list_in_a_cron_job() {
        assert!(parse_rollout("Job", &json!({"active": 1})).has_pods);
        assert!(!parse_rollout("CronJob", &json!({"active": [{"name": "backup-1"}]})).is_complete);
        assert!(parse_rollout("CronJob", &json!({})).is_complete);
    }
}
