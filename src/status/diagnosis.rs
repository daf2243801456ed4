//! Explains the gaps that no taint causes, each with its remedy.

use std::{collections::BTreeSet, rc::Rc};

use super::node_status::NodeStatus;
use crate::scheduling::{
    ARCHITECTURE_LABEL, GapCause, Node, NodeState, Placement, PodDemand, RemainingCapacity, RunningPod,
    SchedulingFailure, impact::AdmittedPod,
};

/// Names the missing labels of each excluded node that is required. If `selects_no_node`, does so for every node.
pub fn diagnose_placement(statuses: &mut [NodeStatus], placement: &Placement, selects_no_node: bool) {
    for status in statuses {
        if status.cause == GapCause::Placement && (selects_no_node || status.is_required) {
            let requirements = placement.list_unmet_requirements(&status.node);
            if !requirements.is_empty() {
                let text = format!(
                    "the node does not match {}; label the node, or change the selector",
                    requirements.join(",")
                );
                status.diagnosis = Some(text.into());
            }
        }
    }
}

/// Names the architecture if the failing pods share one, and pods are ready only on other architectures.
pub fn diagnose_architecture(statuses: &mut [NodeStatus]) {
    let get_architecture = |status: &NodeStatus| status.node.labels.get(ARCHITECTURE_LABEL).cloned();
    // Only the reason of a container names the container. See `PodPhase::NotReady`.
    let is_failing = |status: &NodeStatus| {
        status.node.is_available
            && matches!(&status.cause, GapCause::PodNotReady(reason) if reason.contains("exit code") || reason.contains("Image"))
    };
    let failing: BTreeSet<_> = statuses.iter().filter(|status| is_failing(status)).map(get_architecture).collect();
    let (1, Some(Some(architecture))) = (failing.len(), failing.first()) else { return };
    let ready: BTreeSet<_> = statuses
        .iter()
        .filter(|status| status.state == NodeState::Ready && !status.node.is_template)
        .filter_map(get_architecture)
        .collect();
    if ready.is_empty() || ready.contains(architecture) {
        return;
    }
    let text: Rc<str> = format!(
        "the pod fails only on {architecture} nodes; use an image for {architecture}, or exclude {ARCHITECTURE_LABEL}={architecture}"
    )
    .into();
    for status in statuses.iter_mut().filter(|status| is_failing(status)) {
        status.diagnosis = Some(text.clone());
    }
}

/// Returns the remedy for the API server's rejection `message`, if a ResourceQuota is the cause.
pub fn diagnose_rejection(message: &str) -> Option<String> {
    let find_suffix = |prefix: &str| message.split_once(prefix).map(|(_, suffix)| suffix);
    let find_quota_name = |prefix: &str| find_suffix(prefix)?.split([',', ':']).next();
    if let Some(scopes) = find_suffix("insufficient quota to match these scopes: ") {
        let class_names = scopes.split_once("PriorityClass In [")?.1.split(']').next()?.replace(' ', ", ");
        return Some(format!(
            "create a ResourceQuota in the namespace with the spec {{hard: {{pods: 10k}}, scopeSelector: {{matchExpressions: \
             [{{scopeName: PriorityClass, operator: In, values: [{class_names}]}}]}}}}"
        ));
    }
    if let Some(name) = find_quota_name("exceeded quota: ") {
        return Some(format!("raise the limits of the ResourceQuota {name}"));
    }
    let name = find_quota_name("failed quota: ")?;
    Some(format!("set the resources that the ResourceQuota {name} requires, in the template or by a LimitRange"))
}

/// Finds out why the scheduler rejects one pod on its node, from the other pods on that node.
pub struct SchedulingDiagnosis {
    selector_failure: Option<SchedulingFailure>,
    demand: PodDemand,
    capacity: RemainingCapacity,
    critical_demand: PodDemand,
    critical_capacity: RemainingCapacity,
    /// The `NAMESPACE/NAME` of the pod that has the conflicting host port.
    port_user: String,
}

impl SchedulingDiagnosis {
    pub fn new(pod: &AdmittedPod, node: &Node) -> Self {
        let critical_demand = pod.demand.with_critical_priority();
        Self {
            selector_failure: pod.find_selector_failure(node),
            capacity: RemainingCapacity::new(node, &pod.demand),
            demand: pod.demand.clone(),
            critical_capacity: RemainingCapacity::new(node, &critical_demand),
            critical_demand,
            port_user: String::new(),
        }
    }

    pub fn add_running_pod(&mut self, pod: &RunningPod) {
        if pod.uses_node_capacity() {
            self.capacity.subtract_pod(&pod.spec, &self.demand);
            self.critical_capacity.subtract_pod(&pod.spec, &self.critical_demand);
            if self.port_user.is_empty() && self.capacity.has_port_conflict() {
                self.port_user = pod.format_qualified_name();
            }
        }
    }

    /// Returns `None` if the cause is one that the model does not cover, such as pod affinity. `has_all_pods` is false if
    /// the node's pods could not be read.
    pub fn into_text(self, has_all_pods: bool) -> Option<String> {
        let capacity_failure = self.capacity.find_scheduling_failure(&self.demand).filter(|_| has_all_pods);
        let failure = self.selector_failure.or(capacity_failure)?;
        let remedy = match &failure {
            SchedulingFailure::HostPortInUse(_) => {
                format!(" by the pod {}; change the port of either pod, or exclude the node", self.port_user)
            }
            SchedulingFailure::AdmissionSelector(_) => {
                "; label the node, or lift a default node selector with the namespace \
                annotation openshift.io/node-selector=\"\" and delete the Pending pod"
                    .to_owned()
            }
            _ if self.critical_capacity.find_scheduling_failure(&self.critical_demand).is_none() => {
                "; with priorityClassName: system-node-critical, the pod would preempt other pods".to_owned()
            }
            _ => "; no priority class would free enough, so lower the pod's requests or exclude the node".to_owned(),
        };
        Some(format!("{failure}{remedy}"))
    }
}
