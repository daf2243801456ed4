//! Computes the next step of a handover, in which dropped DaemonSets (the predecessors) give up their nodes to the
//! DaemonSets that a release adds (the successors).
//!
//! A node is covered if every successor that is eligible for it has a Ready pod there. The predecessors are deleted
//! once all their nodes are covered. Where a successor's pod cannot become Ready beside a predecessor's pod, the
//! predecessors first release that node, within the successors' `maxUnavailable`.
//!
//! Each step is computed from the state of the cluster, so a handover resumes after a restart.

mod impacts;
mod member;
mod step;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

pub use self::member::{HandoverMember, list_released_nodes, release_nodes};
use super::{Impact, WriteRule};
use crate::scheduling::{Node, Pod, PodPhase, StartupState};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HandoverData {
    NodesAndPods,
    /// The state of the pods is estimated from the DaemonSets' status.
    NodesOnly,
    /// No node is released, and the handover completes only if the successors become available beside the predecessors.
    StatusOnly,
}

/// Selects the successor pods, apart from unschedulable and crashed pods, for which a node is released.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReleaseTriggers {
    /// The handover has made no progress for some time, so a running pod may be waiting for its predecessor to exit.
    pub is_stalled: bool,
    /// A missing pod can be created only after a predecessor's pod is deleted.
    pub is_quota_full: bool,
}

#[derive(Clone, Copy)]
pub struct HandoverInput<'a> {
    pub predecessors: &'a [HandoverMember],
    pub successors: &'a [HandoverMember],
    pub rule: WriteRule,
    pub data: HandoverData,
    pub triggers: ReleaseTriggers,
    /// For a dry run: assume that every pod of the successors becomes Ready.
    pub is_prediction: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HandoverState {
    /// `pending_count` nodes are not covered yet. `detail` describes the most relevant one.
    InProgress {
        pending_count: usize,
        detail: String,
    },
    /// No successor is eligible for a Ready node.
    NoEligibleNode,
    /// The deletion of a predecessor would lose a pod. See [`Handover::impacts`].
    WouldLosePod,
    Complete,
}

#[derive(Debug, Clone)]
pub struct Handover {
    pub state: HandoverState,
    /// The nodes that every predecessor must release now.
    pub nodes_to_release: BTreeSet<String>,
    /// The impact of the whole handover, for each predecessor.
    pub impacts: Vec<Impact>,
}

struct MemberPod {
    pod: Pod,
    startup_state: StartupState,
}

/// The counts of one successor.
#[derive(Default)]
struct SuccessorCounts {
    eligible_count: usize,
    ready_count: usize,
    /// For each predecessor, the number of nodes for which that predecessor is eligible and this successor is not.
    unshared_counts: Vec<usize>,
}

/// Retains no node. All pods must be added before the first node.
pub struct HandoverEvaluator<'a> {
    input: HandoverInput<'a>,
    pods_by_node: BTreeMap<Rc<str>, Vec<MemberPod>>,
    impacts: Vec<Impact>,
    successor_counts: Vec<SuccessorCounts>,
    has_predecessor_pod: bool,
    /// The number of Ready nodes for which a successor is eligible.
    eligible_count: usize,
    covered_count: usize,
    /// The number of eligible nodes that a predecessor selects or has released.
    shared_count: usize,
    /// The number of shared nodes that are not covered, and that are released or have a predecessor's pod.
    pending_count: usize,
    /// The number of shared nodes that are not covered, and on which no predecessor retains a Ready pod.
    unavailable_count: usize,
    /// The number of released nodes that are not covered.
    in_flight_count: usize,
    /// The number of nodes in transition that may have a stranded pod. Used only without pod data.
    transitional_count: usize,
    /// For each predecessor, the number of nodes for which it is eligible.
    predecessor_node_counts: Vec<usize>,
    /// The nodes that only some predecessors have released, and that are unavailable already.
    partly_released_nodes: Vec<String>,
    /// The nodes to release on which no predecessor's pod is Ready.
    unavailable_candidates: Vec<String>,
    available_candidates: Vec<String>,
    /// The covered nodes that a predecessor has not released.
    duplicated_nodes: Vec<String>,
    pending_detail: Option<String>,
}

impl<'a> HandoverEvaluator<'a> {
    pub fn new(input: HandoverInput<'a>) -> Self {
        let build_counts =
            |_| SuccessorCounts { unshared_counts: vec![0; input.predecessors.len()], ..SuccessorCounts::default() };
        Self {
            input,
            pods_by_node: BTreeMap::new(),
            impacts: input.predecessors.iter().map(|member| Impact::new(member.id.clone(), None)).collect(),
            successor_counts: input.successors.iter().map(build_counts).collect(),
            has_predecessor_pod: false,
            eligible_count: 0,
            covered_count: 0,
            shared_count: 0,
            pending_count: 0,
            unavailable_count: 0,
            in_flight_count: 0,
            transitional_count: 0,
            predecessor_node_counts: vec![0; input.predecessors.len()],
            partly_released_nodes: Vec::new(),
            unavailable_candidates: Vec::new(),
            available_candidates: Vec::new(),
            duplicated_nodes: Vec::new(),
            pending_detail: None,
        }
    }

    /// Must be called before the first node is added.
    pub fn set_data(&mut self, data: HandoverData) {
        self.input.data = data;
        self.pods_by_node.clear();
    }

    pub fn add_pod(&mut self, pod: Pod, startup_state: StartupState) {
        self.has_predecessor_pod |= self.input.predecessors.iter().any(|member| *member.uid == *pod.owner_uid);
        let pods = self.pods_by_node.entry(pod.node_name.clone()).or_default();
        pods.reserve_exact(1);
        pods.push(MemberPod { pod, startup_state });
    }

    pub fn add_node(&mut self, node: &Node) {
        let HandoverInput { predecessors, successors, .. } = self.input;
        let pods = self.pods_by_node.remove(node.name.as_str()).unwrap_or_default();
        let mut eligible_successors = Vec::new();
        for (successor, counts) in successors.iter().zip(&mut self.successor_counts) {
            if successor.is_eligible_for(node) {
                eligible_successors.push(successor);
                counts.eligible_count += 1;
                counts.ready_count += usize::from(has_ready_pod(&pods, successor));
            } else {
                for (predecessor, unshared_count) in predecessors.iter().zip(&mut counts.unshared_counts) {
                    *unshared_count += usize::from(predecessor.is_eligible_for(node));
                }
            }
        }
        for (predecessor, node_count) in predecessors.iter().zip(&mut self.predecessor_node_counts) {
            *node_count += usize::from(predecessor.is_eligible_for(node));
        }
        self.record_impacts(node, &pods, !eligible_successors.is_empty());
        if node.is_available && !eligible_successors.is_empty() {
            self.add_eligible_node(node, &pods, &eligible_successors);
        }
    }

    fn add_eligible_node(&mut self, node: &Node, pods: &[MemberPod], successors: &[&HandoverMember]) {
        let predecessors = self.input.predecessors;
        let unready_successors: Vec<_> = successors.iter().filter(|member| !self.is_ready(pods, member)).collect();
        let is_released = predecessors.iter().any(|member| member.released_nodes.contains(&node.name));
        let retaining: Vec<_> = predecessors.iter().filter(|member| member.selects_node(node)).collect();
        let has_pod = retaining.iter().any(|member| self.has_active_pod(node, pods, member));
        let is_shared = is_released || has_pod || retaining.iter().any(|member| member.is_eligible_for(node));
        self.eligible_count += 1;
        self.shared_count += usize::from(is_shared);
        let Some(first_unready) = unready_successors.first() else {
            self.covered_count += 1;
            self.duplicated_nodes.extend(has_pod.then(|| node.name.clone()));
            return;
        };
        let is_available =
            self.input.data != HandoverData::NodesAndPods || retaining.iter().any(|member| has_ready_pod(pods, member));
        self.unavailable_count += usize::from(is_shared && !is_available);
        self.in_flight_count += usize::from(is_released);
        self.pending_count += usize::from(is_released || has_pod);
        if self.pending_detail.is_none() || (is_released && self.in_flight_count == 1) {
            self.pending_detail = Some(self.describe_pending_node(node, pods, first_unready));
        }
        if !has_pod || !unready_successors.iter().any(|member| self.needs_release(pods, member)) {
            return;
        }
        let has_ready_pod = retaining.iter().any(|member| has_ready_pod(pods, member));
        let candidates = match (is_released && !has_ready_pod, is_available) {
            (true, _) => &mut self.partly_released_nodes,
            (false, false) => &mut self.unavailable_candidates,
            (false, true) => &mut self.available_candidates,
        };
        candidates.push(node.name.clone());
    }

    fn is_ready(&self, pods: &[MemberPod], successor: &HandoverMember) -> bool {
        self.input.is_prediction
            || match self.input.data {
                HandoverData::NodesAndPods => has_ready_pod(pods, successor),
                HandoverData::NodesOnly | HandoverData::StatusOnly => successor.is_fully_available(),
            }
    }

    /// Without pod data, every node for which `predecessor` is eligible is assumed to have a pod.
    fn has_active_pod(&self, node: &Node, pods: &[MemberPod], predecessor: &HandoverMember) -> bool {
        match self.input.data {
            HandoverData::NodesAndPods => iter_pods(pods, predecessor).any(|entry| entry.pod.is_active_on_node()),
            HandoverData::NodesOnly | HandoverData::StatusOnly => predecessor.is_eligible_for(node),
        }
    }

    /// Whether a predecessor's pod may be the reason why the pod of `successor` among `pods` is not Ready.
    fn needs_release(&self, pods: &[MemberPod], successor: &HandoverMember) -> bool {
        let HandoverInput { predecessors, triggers, data, .. } = self.input;
        if data != HandoverData::NodesAndPods {
            return predecessors.iter().any(|predecessor| has_port_conflict(predecessor, successor));
        }
        match find_current_pod(pods, successor).map(|entry| entry.startup_state) {
            None => triggers.is_quota_full,
            Some(StartupState::Unschedulable | StartupState::Crashed) => true,
            // Once a release was necessary, the other nodes do not wait for the stall timeout again.
            Some(StartupState::Running) => {
                triggers.is_stalled || predecessors.iter().any(|member| !member.released_nodes.is_empty())
            }
            Some(StartupState::Waiting) => false,
        }
    }

    fn describe_pending_node(&self, node: &Node, pods: &[MemberPod], successor: &HandoverMember) -> String {
        let HandoverMember { id, .. } = successor;
        if self.input.data != HandoverData::NodesAndPods {
            return describe_status(successor);
        }
        match find_current_pod(pods, successor).map(|entry| &entry.pod.phase) {
            Some(PodPhase::NotReady(reason) | PodPhase::Unscheduled(reason)) => {
                format!("{id} has no Ready pod on the node {}: {reason}", node.name)
            }
            _ => format!("{id} has no pod on the node {}", node.name),
        }
    }
}

fn iter_pods<'a>(pods: &'a [MemberPod], member: &HandoverMember) -> impl Iterator<Item = &'a MemberPod> {
    pods.iter().filter(|entry| *entry.pod.owner_uid == *member.uid)
}

fn has_ready_pod(pods: &[MemberPod], member: &HandoverMember) -> bool {
    iter_pods(pods, member).any(|entry| entry.pod.phase == PodPhase::Ready)
}

fn find_current_pod<'a>(pods: &'a [MemberPod], member: &HandoverMember) -> Option<&'a MemberPod> {
    iter_pods(pods, member).find(|entry| !matches!(entry.pod.phase, PodPhase::Terminated(_)))
}

fn has_port_conflict(predecessor: &HandoverMember, successor: &HandoverMember) -> bool {
    successor.template.demand.find_port_conflict(&predecessor.template.demand).is_some()
}

fn describe_status(HandoverMember { id, status, .. }: &HandoverMember) -> String {
    format!("{} of {} pods of {id} are available", status.available, status.desired)
}
