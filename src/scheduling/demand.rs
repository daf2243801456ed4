//! Whether a pod fits on a node, following the scheduler's filters for resources and host ports, with preemption.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

use super::Node;
use crate::object::resources::{HostPort, PodResourceSpec};

const POD_COUNT_RESOURCE: &str = "pods";
/// The values of the built-in PriorityClasses `system-cluster-critical` and `system-node-critical`.
const CLUSTER_CRITICAL_PRIORITY: i32 = 2_000_000_000;
const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;
/// Covers floating-point rounding in sums of decimal fractions.
const ROUNDING_TOLERANCE: f64 = 1e-6;

/// What one pod uses on its node.
#[derive(Debug, Clone, Default)]
pub struct PodDemand {
    /// The non-zero requests by resource name, including one of `pods`.
    requests: BTreeMap<String, f64>,
    host_ports: Vec<HostPort>,
    /// The scheduler evicts pods of a lower priority to schedule this pod.
    preemption_priority: i32,
}

/// The reason why a pod stays Pending on its node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchedulingFailure {
    /// Contains a resource name such as `cpu` or `pods`.
    InsufficientResource(String),
    HostPortInUse(HostPort),
    /// Admission adds this node selector to the pod, and the node does not match it.
    AdmissionSelector(String),
    /// See [`Node::is_virtual`].
    VirtualNode,
}

impl fmt::Display for SchedulingFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InsufficientResource(name) if name == POD_COUNT_RESOURCE => {
                formatter.write_str("the node has reached its maximum pod count")
            }
            Self::InsufficientResource(name) => write!(formatter, "the node has insufficient {name}"),
            Self::HostPortInUse(port) => write!(formatter, "the host port {}/{} is in use", port.number, port.protocol),
            Self::AdmissionSelector(selector) => {
                write!(formatter, "admission adds the node selector {selector}, which the node does not match")
            }
            Self::VirtualNode => formatter.write_str("a Fargate or virtual-kubelet node runs no DaemonSet pods"),
        }
    }
}

impl PodDemand {
    /// `spec` is the spec of a pod or of a pod template.
    pub fn from_spec(spec: &Value) -> Self {
        let spec = PodResourceSpec::from_spec(spec);
        let mut requests = BTreeMap::from([(POD_COUNT_RESOURCE.to_owned(), 1.0)]);
        for name in spec.list_resource_names() {
            let request = spec.compute_request(name);
            if request > 0.0 {
                requests.insert(name.to_owned(), request);
            }
        }
        let preemption_priority = match spec.priority {
            _ if spec.preemption_policy == "Never" => i32::MIN,
            Some(priority) => priority,
            None if spec.priority_class_name.is_empty() => 0,
            None if spec.priority_class_name == "system-node-critical" => NODE_CRITICAL_PRIORITY,
            // The value of any other PriorityClass is at most this, so only a system pod certainly cannot be preempted.
            None => CLUSTER_CRITICAL_PRIORITY,
        };
        Self { requests, host_ports: spec.list_host_ports(), preemption_priority }
    }

    /// Returns the demand of the same pod with the PriorityClass `system-node-critical`.
    pub fn with_critical_priority(&self) -> Self {
        Self { preemption_priority: NODE_CRITICAL_PRIORITY, ..self.clone() }
    }

    /// Whether this pod needs more than the deletion of a pod with the demand `other` releases.
    pub fn exceeds_demand(&self, other: &Self) -> bool {
        let exceeds_request =
            |(name, request): (&String, &f64)| *request > other.requests.get(name).unwrap_or(&0.0) + ROUNDING_TOLERANCE;
        self.requests.iter().any(exceeds_request) || self.host_ports.iter().any(|port| !other.host_ports.contains(port))
    }

    /// Returns a host port that prevents this pod from running on the same node as a pod with the demand `other`.
    pub fn find_port_conflict(&self, other: &Self) -> Option<&HostPort> {
        find_conflicting_port(&self.host_ports, &other.host_ports)
    }
}

fn find_conflicting_port<'a>(ports: &'a [HostPort], used_ports: &[HostPort]) -> Option<&'a HostPort> {
    ports.iter().find(|port| used_ports.iter().any(|used_port| port.conflicts_with(used_port)))
}

/// The capacity of one node that remains for one [`PodDemand`]. Every method must receive that same demand.
#[derive(Debug)]
pub struct RemainingCapacity {
    /// The remaining amount of each of the demand's requests, in the same order.
    amounts: Vec<f64>,
    conflicting_port: Option<HostPort>,
}

impl RemainingCapacity {
    pub fn new(node: &Node, demand: &PodDemand) -> Self {
        let get_allocatable = |name: &String| match node.allocatable.get(name) {
            Some(quantity) => quantity.to_number().unwrap_or(f64::INFINITY),
            // The node has not reported its capacity yet.
            None if node.allocatable.is_empty() => f64::INFINITY,
            None => 0.0,
        };
        Self { amounts: demand.requests.keys().map(get_allocatable).collect(), conflicting_port: None }
    }

    /// Subtracts what `pod` uses, unless the scheduler would preempt `pod`.
    pub fn subtract_pod(&mut self, pod: &PodResourceSpec, demand: &PodDemand) {
        if pod.priority.unwrap_or(0) < demand.preemption_priority {
            return;
        }
        for (amount, name) in self.amounts.iter_mut().zip(demand.requests.keys()) {
            *amount -= if name == POD_COUNT_RESOURCE { 1.0 } else { pod.compute_request(name) };
        }
        if self.conflicting_port.is_none() {
            self.conflicting_port = find_conflicting_port(&demand.host_ports, &pod.list_host_ports()).cloned();
        }
    }

    pub fn has_port_conflict(&self) -> bool {
        self.conflicting_port.is_some()
    }

    pub fn find_scheduling_failure(&self, demand: &PodDemand) -> Option<SchedulingFailure> {
        if let Some(port) = &self.conflicting_port {
            return Some(SchedulingFailure::HostPortInUse(port.clone()));
        }
        for (amount, (name, request)) in self.amounts.iter().zip(&demand.requests) {
            if *request > amount + ROUNDING_TOLERANCE {
                return Some(SchedulingFailure::InsufficientResource(name.clone()));
            }
        }
        None
    }
}
