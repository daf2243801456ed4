//! The state of a DaemonSet on one node, and whether the query counts it as a problem.

use std::rc::Rc;

use super::query::CoverageCriteria;
use crate::{
    scheduling::{GapCause, Node, NodeEvaluation, NodeEvaluator, NodeState, Pod, PodPhase},
    toleration::taint::Taint,
};

/// The time after which a startup taint is a problem, in seconds.
const STARTUP_TIMEOUT_SECONDS: i64 = 3600;

#[derive(Debug, Clone)]
pub struct NodeStatus {
    pub node: Rc<Node>,
    /// For a node that does not exist yet, `Ready` means that the node would get a pod.
    pub state: NodeState,
    /// The taints that block or evict the pod.
    pub taints: Vec<Taint>,
    pub cause: GapCause,
    /// For a cause other than a taint: the underlying cause and its remedy. See [`super::diagnosis`].
    pub diagnosis: Option<Rc<str>>,
    /// `--node` or `--node-selector` matches the node.
    pub is_selected: bool,
    pub is_required: bool,
    /// `--ignore-taint` matches all of `taints`.
    pub is_ignored: bool,
    pub is_problem: bool,
    /// Only transient taints cause the gap, and one is a startup taint that should have been removed by now.
    pub has_overdue_startup_taint: bool,
    /// `state` is not `Ready`, but a ready pod of a previous template runs on the node.
    pub runs_previous_template: bool,
}

impl NodeStatus {
    /// `pods` are the DaemonSet's pods for `node`.
    /// `is_selected` is true if `--node` or `--node-selector` matches `node`. `now` is in seconds since the Unix epoch.
    pub fn new(
        evaluator: &NodeEvaluator<'_>,
        criteria: &CoverageCriteria,
        node: &Rc<Node>,
        is_selected: bool,
        pods: &[&Pod],
        now: i64,
    ) -> Self {
        let simulated_taints = if is_selected { &criteria.simulated_taints[..] } else { &[] };
        let NodeEvaluation { mut state, taints, mut cause } = evaluator.evaluate_node(node, pods);
        if node.is_template && matches!(state, NodeState::Pending | NodeState::Unknown) {
            (state, cause) = (NodeState::Ready, GapCause::None);
        }
        let is_required = is_selected && simulated_taints.is_empty();
        let is_ignored = !is_required && !taints.is_empty() && taints.iter().all(|taint| criteria.ignores_taint(taint));
        // A transient taint, as during a node's restart, needs no fix.
        let needs_fix = |taint: &Taint| {
            !criteria.ignores_taint(taint) && (!taint.is_transient() || simulated_taints.contains(taint))
        };
        let has_overdue_startup_taint = node.is_available
            && node.startup_taint_time.is_some_and(|time| now.saturating_sub(time) > STARTUP_TIMEOUT_SECONDS)
            && taints.iter().all(Taint::is_transient)
            && taints.iter().any(|taint| taint.is_startup() && !criteria.ignores_taint(taint));
        let is_problem = match state {
            _ if has_overdue_startup_taint => true,
            NodeState::Ready | NodeState::Unknown => false,
            NodeState::Pending => true,
            NodeState::Evicted | NodeState::Stranded => is_required || taints.iter().any(needs_fix),
            NodeState::Blocked if node.is_template && !simulated_taints.is_empty() => {
                taints.iter().any(|taint| simulated_taints.contains(taint) && needs_fix(taint))
            }
            NodeState::Blocked => is_required || (criteria.fails_on_blocked && !is_ignored),
            NodeState::Excluded => is_required,
        };
        let runs_previous_template = matches!(state, NodeState::Pending | NodeState::Stranded)
            && pods.iter().any(|pod| pod.phase == PodPhase::Ready && !evaluator.is_pod_current(pod));
        Self {
            node: node.clone(),
            state,
            taints,
            cause,
            diagnosis: None,
            is_selected,
            is_required,
            is_ignored,
            is_problem,
            has_overdue_startup_taint,
            runs_previous_template,
        }
    }

    pub fn is_gap(&self) -> bool {
        !matches!(self.state, NodeState::Ready | NodeState::Excluded) && !self.is_ignored
    }
}
