//! Computes the state of the handover and the nodes to release, after the last node is added.

use std::collections::BTreeSet;

use super::{
    Handover, HandoverData, HandoverEvaluator, HandoverInput, HandoverMember, HandoverState, SuccessorCounts,
    describe_status, has_port_conflict,
};

impl HandoverEvaluator<'_> {
    pub fn into_handover(mut self) -> Handover {
        let node_counts = self.input.predecessors.iter().zip(&self.predecessor_node_counts);
        for ((predecessor, node_count), impact) in node_counts.zip(&mut self.impacts) {
            impact.confirm_stranded_pods(predecessor.fallback_pod_data, *node_count, self.transitional_count);
        }
        if self.input.data == HandoverData::StatusOnly {
            self.estimate_coverage();
        }
        let state = self.compute_state();
        let nodes_to_release = match state {
            HandoverState::InProgress { .. } if self.is_status_settled() => self.select_nodes_to_release(),
            // The predecessors remain only for the pods that no successor can replace.
            HandoverState::WouldLosePod => self.duplicated_nodes.drain(..).collect(),
            _ => BTreeSet::new(),
        };
        Handover { state, nodes_to_release, impacts: self.impacts }
    }

    fn estimate_coverage(&mut self) {
        for successor in self.input.successors {
            let is_ready = self.is_ready(&[], successor);
            let node_count = if successor.rollout.is_generation_observed { successor.status.desired } else { 1 };
            self.eligible_count += node_count;
            if is_ready {
                self.covered_count += node_count;
            } else {
                self.pending_count += node_count;
                self.pending_detail = Some(describe_status(successor));
            }
        }
    }

    fn compute_state(&self) -> HandoverState {
        let HandoverInput { predecessors, successors, data, rule, .. } = self.input;
        let has_nodes = |member: &HandoverMember| member.rollout.has_pods || !member.released_nodes.is_empty();
        if !self.has_predecessor_pod && !predecessors.iter().any(has_nodes) {
            HandoverState::Complete
        } else if self.eligible_count == 0 {
            HandoverState::NoEligibleNode
        } else if self.pending_count > 0 || self.covered_count == 0 || !self.is_status_settled() {
            let count_unavailable =
                |member: &HandoverMember| member.status.desired.saturating_sub(member.status.available);
            let pending_count = match data {
                HandoverData::NodesAndPods if self.pending_count > 0 => self.pending_count,
                _ => successors.iter().map(count_unavailable).sum(),
            };
            let default_detail = || "the status of the DaemonSets does not show available pods yet".to_owned();
            HandoverState::InProgress {
                pending_count,
                detail: self.pending_detail.clone().unwrap_or_else(default_detail),
            }
        } else if self.impacts.iter().all(|impact| impact.approve_write(rule).is_some()) {
            HandoverState::Complete
        } else {
            HandoverState::WouldLosePod
        }
    }

    /// Whether the controller has observed every member, and every Ready pod of a successor has been Ready for its
    /// `minReadySeconds`.
    fn is_status_settled(&self) -> bool {
        let HandoverInput { predecessors, successors, is_prediction, .. } = self.input;
        let are_pods_available = |(member, counts): (&HandoverMember, &SuccessorCounts)| {
            !member.has_min_ready_seconds || counts.ready_count <= member.status.available
        };
        is_prediction
            || (predecessors.iter().chain(successors).all(|member| member.rollout.is_generation_observed)
                && successors.iter().zip(&self.successor_counts).all(are_pods_available))
    }

    fn select_nodes_to_release(&mut self) -> BTreeSet<String> {
        let budgets = self.input.successors.iter().map(|member| member.compute_budget(self.shared_count));
        let budget = budgets.min().unwrap_or(1);
        let unavailable_count = match self.input.data {
            HandoverData::NodesAndPods => self.unavailable_count,
            HandoverData::NodesOnly | HandoverData::StatusOnly => self.estimate_unavailable_count(),
        };
        let mut nodes: BTreeSet<String> = self.partly_released_nodes.drain(..).collect();
        // Releasing an unavailable node does not change `unavailable_count`, but its pod may have recovered otherwise.
        nodes.extend(self.unavailable_candidates.drain(..).take(budget.saturating_sub(self.in_flight_count)));
        nodes.extend(self.available_candidates.drain(..).take(budget.saturating_sub(unavailable_count)));
        // The controller may use the freed quota for a pod on any node, and not on the released node.
        if self.input.triggers.is_quota_full {
            nodes.extend(self.duplicated_nodes.drain(..));
        }
        nodes
    }

    /// Returns an upper bound from the DaemonSets' status. Two pods with the same host port never run on one node, so
    /// each available pod of such a predecessor on a shared node accounts for one unavailable pod of the successor.
    fn estimate_unavailable_count(&self) -> usize {
        let mut unavailable_count = 0;
        for (successor, counts) in self.input.successors.iter().zip(&self.successor_counts) {
            let mut retained_count = 0;
            for (predecessor, unshared_count) in self.input.predecessors.iter().zip(&counts.unshared_counts) {
                if has_port_conflict(predecessor, successor) {
                    retained_count = predecessor.status.available.saturating_sub(*unshared_count).max(retained_count);
                }
            }
            unavailable_count += counts.eligible_count.saturating_sub(successor.status.available + retained_count);
        }
        unavailable_count
    }
}
