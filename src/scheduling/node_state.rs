//! Evaluates whether a DaemonSet runs on a node, following the DaemonSet and taint eviction controllers.

use std::rc::Rc;

use super::{DaemonSetTemplate, Node, Pod, PodPhase};
use crate::{
    object::{rollout::RolloutStatus, selector::LabelSelector},
    toleration::{
        Toleration,
        taint::{EvictionTime, Taint},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeState {
    /// A ready pod of the current template runs on the node.
    Ready,
    /// The node is schedulable, and its pod is missing, outdated or not ready.
    Pending,
    /// A `NoExecute` taint evicts the pod, now or after its `tolerationSeconds`.
    Evicted,
    /// A pod runs under an untolerated taint, so a rollout would not replace it.
    Stranded,
    /// An untolerated taint prevents scheduling, and no pod runs.
    Blocked,
    /// The DaemonSet or its namespace does not select the node.
    Excluded,
    /// The node is schedulable, and the pods could not be read.
    Unknown,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Pending => "pending",
            Self::Evicted => "evicted",
            Self::Stranded => "stranded",
            Self::Blocked => "blocked",
            Self::Excluded => "excluded",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GapCause {
    None,
    Placement,
    /// The node selector in the Namespace annotation with this key excludes the node.
    NamespaceSelector(&'static str),
    Taints,
    /// The pod is evicted after this `tolerationSeconds` value.
    TolerationTimeLimit(i64),
    /// The pod with this name was created from a previous template.
    OutdatedPod(Box<str>),
    /// The pod has no node yet, for the reason that the scheduler reported.
    PodUnscheduled(Rc<str>),
    /// The pod is not ready, for the reason that the kubelet reported.
    PodNotReady(Rc<str>),
    MissingPod,
    /// Pod creation was rejected, with the message of the DaemonSet's `FailedCreate` Event.
    PodRejected(Rc<str>),
}

#[derive(Debug, Clone)]
pub struct NodeEvaluation {
    pub state: NodeState,
    /// The taints that block or evict the pod.
    pub taints: Vec<Taint>,
    pub cause: GapCause,
}

impl NodeEvaluation {
    fn without_taints(state: NodeState, cause: GapCause) -> Self {
        Self { state, taints: Vec::new(), cause }
    }
}

/// Evaluates one DaemonSet against any node.
pub struct NodeEvaluator<'a> {
    pub template: &'a DaemonSetTemplate,
    pub rollout: &'a RolloutStatus,
    /// The namespace's node selector with the key of its annotation. `None` if it is unknown or not enforced.
    pub namespace_selector: Option<&'a (&'static str, LabelSelector)>,
    /// The hash of the newest ControllerRevision, if revisions could be read.
    pub latest_revision_hash: Option<&'a str>,
    /// False if the DaemonSet's pods could not be read.
    pub has_pod_data: bool,
}

impl NodeEvaluator<'_> {
    /// `pods` are the DaemonSet's pods for `node`.
    pub fn evaluate_node(&self, node: &Node, pods: &[&Pod]) -> NodeEvaluation {
        if !self.template.placement.selects_node(node) {
            return NodeEvaluation::without_taints(NodeState::Excluded, GapCause::Placement);
        }
        // Upstream's DaemonSet controller ignores the namespace's node selector, so a pod can exist on any node.
        let has_pod = pods.iter().any(|pod| !matches!(pod.phase, PodPhase::Terminated(_)));
        match self.namespace_selector {
            Some((annotation, selector)) if !has_pod && !selector.matches(&node.labels) => {
                NodeEvaluation::without_taints(NodeState::Excluded, GapCause::NamespaceSelector(annotation))
            }
            _ => self.evaluate_selected_node(node, pods),
        }
    }

    fn evaluate_selected_node(&self, node: &Node, pods: &[&Pod]) -> NodeEvaluation {
        let tolerations = &self.template.pod_tolerations;
        let mut taints = self.template.list_untolerated_taints(node);
        let has_active_pod = pods.iter().any(|pod| pod.is_active_on_node());
        if !taints.is_empty() && !has_active_pod {
            return NodeEvaluation { state: NodeState::Blocked, taints, cause: GapCause::Taints };
        }
        // The DaemonSet controller deletes a pod based on the template's tolerations, whereas the taint eviction
        // controller uses the pod's own tolerations.
        let mut evictions = Vec::new();
        for taint in taints.iter().filter(|taint| taint.evicts_pods()) {
            evictions.push((EvictionTime::Immediate, taint.clone()));
        }
        if !has_active_pod {
            evictions.extend(find_evictions(node, tolerations));
        } else if node.taints.iter().any(Taint::evicts_pods) {
            for pod in pods.iter().filter(|pod| pod.is_active_on_node()) {
                evictions.extend(find_evictions(node, &pod.tolerations));
            }
        }
        if let Some(earliest_eviction) = evictions.iter().map(|(time, _)| *time).min() {
            taints.extend(evictions.into_iter().map(|(_, taint)| taint));
            taints = node.taints.iter().filter(|taint| taints.contains(taint)).cloned().collect();
            let cause = if let EvictionTime::AfterSeconds(seconds) = earliest_eviction {
                GapCause::TolerationTimeLimit(seconds)
            } else {
                GapCause::Taints
            };
            return NodeEvaluation { state: NodeState::Evicted, taints, cause };
        }
        if !taints.is_empty() {
            return NodeEvaluation { state: NodeState::Stranded, taints, cause: GapCause::Taints };
        }
        let (state, cause) = self.evaluate_readiness(pods);
        NodeEvaluation { state, taints, cause }
    }

    fn evaluate_readiness(&self, pods: &[&Pod]) -> (NodeState, GapCause) {
        if !self.has_pod_data {
            return (NodeState::Unknown, GapCause::None);
        }
        // Rank the pods by three criteria, in order: not terminated, current template, ready.
        let sort_key = |pod: &&&Pod| {
            (matches!(pod.phase, PodPhase::Terminated(_)), !self.is_pod_current(pod), pod.phase != PodPhase::Ready)
        };
        let Some(pod) = pods.iter().min_by_key(sort_key) else { return (NodeState::Pending, GapCause::MissingPod) };
        match &pod.phase {
            PodPhase::Terminated(cause) => (NodeState::Pending, GapCause::PodNotReady(cause.clone())),
            _ if !self.is_pod_current(pod) => (NodeState::Pending, GapCause::OutdatedPod(pod.name.clone())),
            PodPhase::Ready => (NodeState::Ready, GapCause::None),
            PodPhase::NotReady(cause) => (NodeState::Pending, GapCause::PodNotReady(cause.clone())),
            PodPhase::Unscheduled(cause) => (NodeState::Pending, GapCause::PodUnscheduled(cause.clone())),
        }
    }

    /// Returns whether `pod` matches the current template. The revision hash is also compared, because after a
    /// rollback a pod can match the template although its `template_generation` is outdated.
    pub fn is_pod_current(&self, pod: &Pod) -> bool {
        (pod.template_generation.is_some() && pod.template_generation.as_deref() == self.template.generation.as_deref())
            || match self.latest_revision_hash {
                Some(latest_hash) => {
                    self.rollout.is_generation_observed && pod.revision_hash.as_deref() == Some(latest_hash)
                }
                None => self.rollout.are_scheduled_pods_updated,
            }
    }
}

fn find_evictions(node: &Node, tolerations: &[Toleration]) -> Vec<(EvictionTime, Taint)> {
    let mut evictions = Vec::new();
    for taint in node.taints.iter().filter(|taint| taint.evicts_pods()) {
        let eviction_time = taint.get_eviction_time(tolerations);
        if eviction_time != EvictionTime::Never {
            evictions.push((eviction_time, taint.clone()));
        }
    }
    evictions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states_match_the_golden_file() {
        let variants = [
            NodeState::Ready,
            NodeState::Pending,
            NodeState::Evicted,
            NodeState::Stranded,
            NodeState::Blocked,
            NodeState::Excluded,
            NodeState::Unknown,
        ];
        let expected: Vec<_> =
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/status-states.txt")).lines().collect();
        assert_eq!(variants.map(NodeState::as_str).as_slice(), expected);
    }
}
