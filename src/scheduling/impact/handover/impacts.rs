//! Computes the impact of the whole handover on each node.

use super::{HandoverData, HandoverEvaluator, HandoverMember, MemberPod, find_current_pod};
use crate::{
    scheduling::{
        Node,
        impact::{LossCause, NodeImpact},
    },
    toleration::taint::Taint,
};

impl HandoverEvaluator<'_> {
    pub(super) fn record_impacts(&mut self, node: &Node, pods: &[MemberPod], has_successor: bool) {
        let mut is_gained = has_successor;
        for (index, predecessor) in self.input.predecessors.iter().enumerate() {
            let has_pod = predecessor.selects_node(node) && self.has_active_pod(node, pods, predecessor);
            let node_impact = match (has_pod, has_successor) {
                (true, true) => Some(NodeImpact::Restarted),
                (true, false) => Some(NodeImpact::Lost(self.find_loss_cause(node, predecessor))),
                (false, _) => self.find_possibly_stranded_pod(node, predecessor, has_successor),
            };
            is_gained &= !has_pod && !predecessor.released_nodes.contains(&node.name);
            let pod_name = find_current_pod(pods, predecessor).map(|entry| &*entry.pod.name);
            if let (Some(node_impact), Some(impact)) = (node_impact, self.impacts.get_mut(index)) {
                impact.add_node(node_impact, &node.name, pod_name);
            }
        }
        if is_gained && let Some(impact) = self.impacts.first_mut() {
            impact.add_node(NodeImpact::Gained, &node.name, None);
        }
    }

    /// Returns the reason why no successor is eligible for `node`.
    fn find_loss_cause(&self, node: &Node, predecessor: &HandoverMember) -> LossCause {
        let selecting = self.input.successors.iter().filter(|member| member.selects_node(node));
        let taints = selecting.map(|member| list_lasting_taints(member, node)).min_by_key(Vec::len);
        let is_evicted = predecessor.template.list_untolerated_taints(node).iter().any(Taint::evicts_pods);
        match taints {
            _ if !node.is_available || is_evicted => LossCause::NodeInTransition,
            None => LossCause::SelectorNarrowed,
            Some(taints) => LossCause::from_taints(taints, &predecessor.template.pod_tolerations),
        }
    }

    fn find_possibly_stranded_pod(
        &mut self,
        node: &Node,
        predecessor: &HandoverMember,
        has_successor: bool,
    ) -> Option<NodeImpact> {
        if self.input.data == HandoverData::NodesAndPods
            || !predecessor.selects_node(node)
            || predecessor.template.list_untolerated_taints(node).iter().any(Taint::evicts_pods)
        {
            return None;
        }
        match self.find_loss_cause(node, predecessor) {
            _ if has_successor && node.is_available => {}
            LossCause::Stranded(taints) => return Some(NodeImpact::Lost(LossCause::PossiblyStranded(taints))),
            LossCause::NodeInTransition => self.transitional_count += 1,
            _ => {}
        }
        None
    }
}

/// Lists the taints of `node` that `member` does not tolerate and that are not transient.
fn list_lasting_taints(member: &HandoverMember, node: &Node) -> Vec<Taint> {
    let mut taints = member.template.list_untolerated_taints(node);
    taints.retain(|taint| !taint.is_transient());
    taints
}
