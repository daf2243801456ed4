//! Whether a workload's pods are available on its current pod template.

use serde_json::Value;

use super::{Json, rollout::updates_on_delete};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Availability {
    pub desired_count: u64,
    pub ready_count: u64,
    pub updated_count: u64,
    pub state: AvailabilityState,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AvailabilityState {
    /// Also the state of a kind that has no pods of its own.
    #[default]
    Available,
    /// The counts describe a previous `metadata.generation`.
    Unobserved,
    Unavailable,
    /// The update strategy is `OnDelete`, and pods of a previous template remain.
    AwaitingDeletion,
    /// A Job or Pod has failed permanently.
    Failed,
}

impl Availability {
    pub fn from_workload(object: &Value) -> Self {
        let (spec, status) = (&object["spec"], &object["status"]);
        let get_count = |field: &str| status[field].as_u64().unwrap_or_default();
        let replicas = spec["replicas"].as_u64().unwrap_or(1);
        let (desired_count, [current_count, ready_count, available_count, updated_count]) = match object.get_kind() {
            "DaemonSet" => (
                get_count("desiredNumberScheduled"),
                ["currentNumberScheduled", "numberReady", "numberAvailable", "updatedNumberScheduled"].map(get_count),
            ),
            "Deployment" | "StatefulSet" => {
                (replicas, ["replicas", "readyReplicas", "availableReplicas", "updatedReplicas"].map(get_count))
            }
            "ReplicaSet" => (replicas, ["replicas", "readyReplicas", "availableReplicas", "replicas"].map(get_count)),
            "Job" | "Pod" => return Self::from_job_or_pod(object),
            _ => return Self::default(),
        };
        // A StatefulSet never updates the pods below its partition.
        let partition = spec["updateStrategy"]["rollingUpdate"]["partition"].as_u64().unwrap_or_default();
        let is_updated = updated_count.saturating_add(partition) >= desired_count.max(current_count);
        let generation = object.get_metadata("generation").as_u64().unwrap_or_default();
        let state = if get_count("observedGeneration") < generation {
            AvailabilityState::Unobserved
        } else if available_count < desired_count {
            AvailabilityState::Unavailable
        } else if is_updated {
            AvailabilityState::Available
        } else if updates_on_delete(object) {
            AvailabilityState::AwaitingDeletion
        } else {
            AvailabilityState::Unavailable
        };
        Self { desired_count, ready_count, updated_count, state }
    }

    fn from_job_or_pod(object: &Value) -> Self {
        let status = &object["status"];
        let has_condition = |name: &str| {
            status["conditions"].as_items().iter().any(|entry| entry["type"] == name && entry["status"] == "True")
        };
        let state = if has_condition("Failed") || status["phase"] == "Failed" {
            AvailabilityState::Failed
        } else if ["Complete", "Suspended", "Ready"].into_iter().any(has_condition) || status["phase"] == "Succeeded" {
            AvailabilityState::Available
        } else {
            AvailabilityState::Unavailable
        };
        let ready_count = u64::from(state == AvailabilityState::Available);
        Self { desired_count: 1, ready_count, updated_count: 1, state }
    }

    pub fn has_unready_pods(&self) -> bool {
        self.state != AvailabilityState::Unobserved && self.ready_count < self.desired_count.max(self.updated_count)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        AvailabilityState::{Available, AwaitingDeletion, Unavailable, Unobserved},
        *,
    };

    #[test]
    fn workload_is_available_only_if_every_pod_is_available_and_updated() {
        let on_delete = json!({"updateStrategy": {"type": "OnDelete"}, "replicas": 2});
        let partitioned = json!({"updateStrategy": {"rollingUpdate": {"partition": 1}}, "replicas": 2});
        let rolling = json!({"replicas": 2});
        for (kind, spec, [observed, current, available, updated], expected) in [
            ("Deployment", &rolling, [2, 2, 2, 2], Available),
            ("Deployment", &rolling, [1, 2, 2, 2], Unobserved),
            ("Deployment", &rolling, [2, 2, 1, 2], Unavailable),
            ("Deployment", &rolling, [2, 3, 2, 2], Unavailable),
            ("StatefulSet", &rolling, [2, 2, 2, 1], Unavailable),
            ("StatefulSet", &partitioned, [2, 2, 2, 1], Available),
            ("StatefulSet", &on_delete, [2, 2, 2, 1], AwaitingDeletion),
            ("Job", &rolling, [0; 4], Unavailable),
            ("CronJob", &rolling, [0; 4], Available),
        ] {
            let status = json!({"observedGeneration": observed, "replicas": current, "availableReplicas": available,
                "updatedReplicas": updated});
            let workload = json!({"kind": kind, "metadata": {"generation": 2}, "spec": spec, "status": status});
            assert_eq!(Availability::from_workload(&workload).state, expected, "{workload}");
        }
    }
}
