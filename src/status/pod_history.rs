//! Remembers which nodes have had a DaemonSet's pod, to tell a lost pod from a gap that was always there.

use std::collections::{HashMap, HashSet};

use super::report::StatusReport;
use crate::scheduling::{GapCause, NodeState};

#[derive(Debug, Default)]
pub struct PodHistory {
    /// The names of the nodes that have had a pod, keyed by the DaemonSet's UID.
    covered_nodes: HashMap<String, HashSet<Box<str>>>,
}

impl PodHistory {
    /// Makes each blocked node of `report` a problem if it had a pod in an earlier report, unless its taints are
    /// transient or ignored. A node is forgotten when it is deleted, or the DaemonSet stops selecting it.
    pub fn mark_lost_pods(&mut self, report: &mut StatusReport) {
        let criteria = &report.query.criteria;
        let mut previous = std::mem::take(&mut self.covered_nodes);
        for coverage in &mut report.coverages {
            let mut previous_nodes = previous.remove(&coverage.daemon_set.uid).unwrap_or_default();
            let mut nodes = HashSet::new();
            for status in &mut coverage.node_statuses {
                let previous_name = previous_nodes.take(status.node.name.as_str());
                match status.state {
                    NodeState::Excluded => {}
                    NodeState::Blocked => {
                        status.is_problem |= previous_name.is_some()
                            && status
                                .taints
                                .iter()
                                .any(|taint| !taint.is_transient() && !criteria.ignores_taint(taint));
                        nodes.extend(previous_name);
                    }
                    // A new node has no pod yet, and may receive its taints a moment after it has registered.
                    _ if matches!(status.cause, GapCause::MissingPod | GapCause::PodUnscheduled(_)) => {
                        nodes.extend(previous_name);
                    }
                    _ => nodes.extend([previous_name.unwrap_or_else(|| status.node.name.as_str().into())]),
                }
            }
            self.covered_nodes.insert(coverage.daemon_set.uid.clone(), nodes);
        }
    }
}
