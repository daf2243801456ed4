//! The impact of a change to a DaemonSet on each node.
//!
//! [`ImpactEvaluator`] computes an [`Impact`]. [`Impact::approve_write`] converts that to the [`WritePermit`] without
//! which the API client changes no pod template and deletes no workload.

mod evaluator;
pub mod handover;
mod permit;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;

pub use self::{
    evaluator::{AdmittedPod, DaemonSetChange, ImpactEvaluator, PodData, evaluate_impact},
    permit::{WritePermit, WriteRule},
};
use super::SchedulingFailure;
use crate::{
    object::ObjectId,
    toleration::{Toleration, taint::Taint},
};

/// Further nodes with the same impact are only counted, so that memory does not grow with the node count.
const MAX_NAMED_NODES: usize = 20;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeImpact {
    /// The node's pod is deleted, and no pod replaces it.
    Lost(LossCause),
    /// A pod is created and stays Pending. That pod counts against `maxUnavailable`, and stalls every later rollout.
    Unschedulable(SchedulingFailure),
    /// A toleration is in the template, but a `NoExecute` taint would still evict the node's pod.
    Unprotected(ExposureCause),
    Restarted,
    Gained,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum LossCause {
    /// The previous template tolerates these taints, and the new template does not.
    TolerationRemoved(Vec<Taint>),
    /// Like `TolerationRemoved`, with the `OnDelete` update strategy: the pod keeps running, but cannot be replaced.
    StrandedByRemoval(Vec<Taint>),
    /// The new template does not select the node.
    SelectorNarrowed,
    /// Neither template tolerates these `NoSchedule` taints, which the node received after its pod had started.
    Stranded(Vec<Taint>),
    /// Like `Stranded`, if pods cannot be read: the DaemonSet's status counts a stranded pod, but not on which node.
    PossiblyStranded(Vec<Taint>),
    /// See [`Impact::startup_failure`].
    CannotStart,
    Unschedulable(SchedulingFailure),
    /// The node is NotReady or being deleted, or has only transient untolerated taints.
    NodeInTransition,
}

/// Each variant contains the affected toleration as text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExposureCause {
    /// With the `OnDelete` update strategy, the running pod does not receive the toleration.
    OnDelete(String),
    /// An earlier entry of the list matches the same taint, and has a shorter `tolerationSeconds`.
    EarlierTimeLimit(String),
}

/// The reason why no pod of the new template can start on any node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StartupFailure {
    /// Contains the API server's response to the dry run of a pod.
    Rejected(String),
    /// The template adds a required reference to an object that does not exist.
    MissingReference(ObjectId),
}

/// The nodes that have the same impact.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeGroup {
    pub node_count: usize,
    /// The first [`MAX_NAMED_NODES`] nodes.
    pub node_names: Vec<String>,
    /// The names of the DaemonSet's pods on `node_names`.
    pub pod_names: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Impact {
    pub id: ObjectId,
    /// Empty for a workload other than a DaemonSet. A node that the change does not affect is in no group.
    pub groups: BTreeMap<NodeImpact, NodeGroup>,
    /// Set only if the workload has pods. It blocks a write under every update strategy, because any later deletion
    /// of a pod would be permanent.
    pub startup_failure: Option<StartupFailure>,
    /// A message for each check that was skipped because a permission is missing.
    pub skipped_checks: Vec<String>,
}

impl Impact {
    pub(crate) fn new(id: ObjectId, startup_failure: Option<StartupFailure>) -> Self {
        Self { id, groups: BTreeMap::new(), startup_failure, skipped_checks: Vec::new() }
    }

    /// Removes the possibly stranded pods unless the DaemonSet's status counts more stranded pods than the
    /// `transitional_count` nodes in transition can have. `eligible_count` nodes are eligible for the DaemonSet.
    fn confirm_stranded_pods(&mut self, pod_data: PodData, eligible_count: usize, transitional_count: usize) {
        let PodData::Unreadable { scheduled_count, misscheduled_count } = pod_data else { return };
        // A new `NoSchedule` taint does not trigger a status update, so a stranded pod can still count as scheduled.
        let stranded_count = misscheduled_count.saturating_add(scheduled_count.saturating_sub(eligible_count));
        if stranded_count <= transitional_count {
            self.groups.retain(|impact, _| !matches!(impact, NodeImpact::Lost(LossCause::PossiblyStranded(_))));
        }
    }

    fn add_node(&mut self, impact: NodeImpact, node_name: &str, pod_name: Option<&str>) {
        let group = self.groups.entry(impact).or_default();
        group.node_count += 1;
        if group.node_names.len() < MAX_NAMED_NODES {
            group.node_names.push(node_name.to_owned());
            group.pod_names.extend(pod_name.map(str::to_owned));
        }
    }
}

impl LossCause {
    /// `taints` are the node's taints that the new template does not tolerate.
    fn from_taints(mut taints: Vec<Taint>, previous_tolerations: &[Toleration]) -> Self {
        taints.retain(|taint| !taint.is_transient());
        if taints.is_empty() {
            Self::NodeInTransition
        } else if taints.iter().any(|taint| taint.find_toleration(previous_tolerations).is_some()) {
            Self::TolerationRemoved(taints)
        } else {
            Self::Stranded(taints)
        }
    }
}

impl NodeImpact {
    pub fn is_toleration_removal(&self) -> bool {
        matches!(self, Self::Lost(LossCause::TolerationRemoved(_) | LossCause::StrandedByRemoval(_)))
    }

    /// Whether the impact must be reported even if the write proceeds.
    pub fn is_problem(&self) -> bool {
        !matches!(self, Self::Gained | Self::Restarted | Self::Lost(LossCause::NodeInTransition))
    }
}
