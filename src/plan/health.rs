//! Computes the `status` of the config resource.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::object::{
    Json, ObjectId,
    availability::{Availability, AvailabilityState},
};

/// The limit for a condition's message, of which one finding may use half.
const MAX_MESSAGE_BYTES: usize = 8192;
const MAX_POD_REASON_BYTES: usize = 250;
/// Per workload.
const MAX_LISTED_PODS: usize = 10;

/// The `reason` of a condition. A condition has the first of its findings' reasons, in declaration order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthReason {
    InvalidConfig,
    InputUnknown,
    OutOfSync,
    PodsFailing,
    NoMatchingNodes,
    Applying,
    RollingOut,
    UnknownName,
    Paused,
}

impl HealthReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidConfig => "InvalidConfig",
            Self::InputUnknown => "InputUnknown",
            Self::OutOfSync => "OutOfSync",
            Self::PodsFailing => "PodsFailing",
            Self::NoMatchingNodes => "NoMatchingNodes",
            Self::Applying => "Applying",
            Self::RollingOut => "RollingOut",
            Self::UnknownName => "UnknownName",
            Self::Paused => "Paused",
        }
    }

    fn prevents_readiness(self) -> bool {
        !matches!(self, Self::UnknownName | Self::Paused)
    }

    /// Whether the finding is expected to end without an action by the administrator.
    fn is_progress(self) -> bool {
        matches!(self, Self::Applying | Self::RollingOut)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub reason: HealthReason,
    pub message: String,
}

/// The state of the installation after a pass.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HealthReport {
    /// The `metadata.generation` of the config resource that the pass used.
    pub generation: i64,
    pub findings: BTreeSet<Finding>,
    pub workloads: BTreeMap<ObjectId, Availability>,
}

/// The unready pods of one workload. Memory usage does not depend on their number.
#[derive(Debug, Default)]
pub struct UnreadyPods {
    /// Whether the pod is only starting, and its description. Failing pods are ordered first.
    listed_pods: BTreeSet<(bool, String)>,
    pod_count: usize,
    pub read_error: Option<String>,
}

impl UnreadyPods {
    pub fn add_pod(&mut self, name: &str, node_name: &str, reason: &str, is_failing: bool) {
        let location = if node_name.is_empty() { String::new() } else { format!(" on node {node_name}") };
        let reason = truncate_text(reason, MAX_POD_REASON_BYTES);
        self.listed_pods.insert((!is_failing, format!("pod {name}{location}: {reason}")));
        if self.listed_pods.len() > MAX_LISTED_PODS {
            self.listed_pods.pop_last();
        }
        self.pod_count += 1;
    }

    fn has_failing_pod(&self) -> bool {
        self.listed_pods.first().is_some_and(|(is_starting, _)| !is_starting)
    }

    fn describe_pods(&self) -> Vec<String> {
        let mut descriptions: Vec<String> = self.listed_pods.iter().map(|(_, text)| text.clone()).collect();
        if self.pod_count > descriptions.len() {
            descriptions.push(format!("{} more pods are not ready", self.pod_count - descriptions.len()));
        }
        if let Some(error) = &self.read_error {
            descriptions.push(format!("its pods cannot be listed: {error}"));
        }
        descriptions
    }
}

impl HealthReport {
    /// Adds a finding for each DaemonSet that the customer's `spec` may have excluded from every node: one whose entry
    /// in `workloads` selects nodes, or any if no DaemonSet has a node and `values` is set. A DaemonSet can also have no
    /// node by design, such as one for Windows.
    pub fn add_empty_selections(&mut self, spec: &Value) {
        let daemon_sets = || self.workloads.iter().filter(|(id, _)| id.is_kind("apps", "DaemonSet"));
        let has_fields = |value: &Value| value.iter_fields().next().is_some();
        let is_caused_by_values =
            has_fields(&spec["values"]) && daemon_sets().all(|(_, counts)| counts.desired_count == 0);
        for (id, availability) in daemon_sets() {
            let entry = &spec["workloads"][&id.name];
            let has_selector = has_fields(&entry["nodeSelector"]) || has_fields(&entry["affinity"]);
            if availability.desired_count == 0
                && availability.state == AvailabilityState::Available
                && (has_selector || is_caused_by_values)
            {
                let field = if has_selector { format!("spec.workloads.{}", id.name) } else { "spec.values".to_owned() };
                let message =
                    format!("{id} selects no node; check the selectors in {field}, and the nodes' labels and taints");
                self.findings.insert(Finding { reason: HealthReason::NoMatchingNodes, message });
            }
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.findings.iter().any(|finding| finding.reason.prevents_readiness())
            && self.workloads.values().all(|workload| workload.state == AvailabilityState::Available)
    }

    /// Builds the `status` that replaces `live_status`. A condition whose `status` changes gets the timestamp `now`.
    /// Conditions of other types are retained.
    pub fn build_status(&self, pods: &BTreeMap<ObjectId, UnreadyPods>, live_status: &Value, now: &str) -> Value {
        let mut findings = self.findings.clone();
        for (id, availability) in &self.workloads {
            findings.extend(describe_workload(id, availability, pods.get(id)));
        }
        let mut conditions = live_status["conditions"].as_items().to_vec();
        let select_findings = |predicate: fn(HealthReason) -> bool| -> Vec<&Finding> {
            findings.iter().filter(|finding| predicate(finding.reason)).collect()
        };
        for (condition_type, findings, default_message) in [
            (
                "Ready",
                select_findings(HealthReason::prevents_readiness),
                "every object is in sync and every workload is available",
            ),
            ("Progressing", select_findings(HealthReason::is_progress), "no rollout is in progress"),
            ("Degraded", select_findings(|reason| !reason.is_progress()), "no problem was found"),
        ] {
            let is_true = findings.is_empty() == (condition_type == "Ready");
            let status = if is_true { "True" } else { "False" };
            let index = conditions.iter().position(|condition| condition["type"] == condition_type);
            let previous = index.and_then(|index| conditions.get(index)).filter(|live| live["status"] == status);
            let condition = json!({
                "type": condition_type,
                "status": status,
                "observedGeneration": self.generation,
                "lastTransitionTime": previous.and_then(|live| live["lastTransitionTime"].as_str()).unwrap_or(now),
                "reason": findings.first().map_or("AsExpected", |finding| finding.reason.as_str()),
                "message": if findings.is_empty() { default_message.to_owned() } else { join_messages(&findings) },
            });
            match index.and_then(|index| conditions.get_mut(index)) {
                Some(existing) => *existing = condition,
                None => conditions.push(condition),
            }
        }
        let mut daemon_sets = Vec::new();
        let (mut total_ready, mut total_desired) = (0_u64, 0_u64);
        for (id, counts) in self.workloads.iter().filter(|(id, _)| id.is_kind("apps", "DaemonSet")) {
            daemon_sets.push(json!({"name": id.name, "desired": counts.desired_count, "ready": counts.ready_count,
                "updated": counts.updated_count}));
            total_ready = total_ready.saturating_add(counts.ready_count);
            total_desired = total_desired.saturating_add(counts.desired_count);
        }
        json!({"observedGeneration": self.generation, "conditions": conditions, "daemonSets": daemon_sets,
            "pods": format!("{total_ready}/{total_desired}")})
    }
}

fn describe_workload(id: &ObjectId, availability: &Availability, pods: Option<&UnreadyPods>) -> Option<Finding> {
    let Availability { desired_count, ready_count, updated_count, state } = availability;
    let counts = format!("{id} has {ready_count} of {desired_count} pods ready, and {updated_count} updated");
    let (mut reason, summary) = match state {
        AvailabilityState::Available => return None,
        AvailabilityState::Unobserved => (HealthReason::RollingOut, format!("{id} is waiting for its controller")),
        AvailabilityState::Unavailable if id.is_job_or_pod() => {
            (HealthReason::RollingOut, format!("{id} has not completed"))
        }
        AvailabilityState::Unavailable => (HealthReason::RollingOut, counts),
        AvailabilityState::AwaitingDeletion => (
            HealthReason::RollingOut,
            format!("{counts}; its update strategy is OnDelete, so delete the outdated pods to update them"),
        ),
        AvailabilityState::Failed => (HealthReason::PodsFailing, format!("{id} has failed; delete it to run it again")),
    };
    let mut parts = vec![summary];
    if let Some(pods) = pods {
        parts.extend(pods.describe_pods());
        if pods.has_failing_pod() {
            reason = HealthReason::PodsFailing;
            parts.push("check the Events and logs of these pods".to_owned());
        }
    }
    Some(Finding { reason, message: parts.join("; ") })
}

/// Formats one line per finding, and the number of findings that exceed [`MAX_MESSAGE_BYTES`].
fn join_messages(findings: &[&Finding]) -> String {
    let mut lines = Vec::new();
    let mut byte_count = 0;
    for finding in findings {
        let line = truncate_text(&finding.message, MAX_MESSAGE_BYTES / 2);
        byte_count += line.len() + 1;
        if byte_count > MAX_MESSAGE_BYTES {
            lines.push(format!("and {} more; see the log of the operator's pod", findings.len() - lines.len()));
            break;
        }
        lines.push(line);
    }
    lines.join("\n")
}

fn truncate_text(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        text.to_owned()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(max_bytes)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::kinds::Resource;

    #[test]
    fn status_is_bounded_and_retains_transition_times_and_foreign_conditions() {
        let id = Resource::find_builtin_by_name("DaemonSet").unwrap().build_id("ns", "agent");
        let availability = Availability {
            desired_count: 5000,
            ready_count: 0,
            updated_count: 1,
            state: AvailabilityState::Unavailable,
        };
        let mut pods = UnreadyPods::default();
        for index in 0..5000 {
            pods.add_pod(&format!("agent-{index}"), "node", &"é".repeat(999), index == 4999);
        }
        let build_finding = |index| Finding { reason: HealthReason::UnknownName, message: format!("{index:0>99}") };
        let report = HealthReport {
            generation: 2,
            findings: (0..999).map(build_finding).collect(),
            workloads: [(id.clone(), availability)].into(),
        };
        let live = json!({"conditions": [{"type": "Other"}, {"type": "Ready", "status": "False", "lastTransitionTime": "old"},
            {"type": "Degraded", "status": "False", "lastTransitionTime": "old"}]});
        let pods = [(id, pods)].into();
        let status = report.build_status(&pods, &live, "new");
        let [other, ready, degraded, _] = status["conditions"].as_items() else { panic!("{status}") };
        assert_eq!(*other, json!({"type": "Other"}));
        assert_eq!([&ready["lastTransitionTime"], &degraded["lastTransitionTime"]], ["old", "new"]);
        for text in ["1 updated; pod agent-4999 on node node", "4990 more pods are not ready"] {
            assert!(ready["message"].as_text().contains(text), "{ready}");
        }
        assert!(degraded["message"].as_text().len() < MAX_MESSAGE_BYTES + 100);
        assert_eq!(status["pods"], "0/5000");
        assert_eq!(report.build_status(&pods, &status, "later"), status);
    }
}
