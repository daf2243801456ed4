//! Describes an [`Impact`] for the user.

use std::fmt;

use super::{ExposureCause, Impact, LossCause, NodeGroup, NodeImpact, StartupFailure, WriteRule};
use crate::{scheduling::SchedulingFailure, toleration::taint::Taint};

impl fmt::Display for StartupFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(reason) => write!(formatter, "its pods would be rejected: {reason}"),
            Self::MissingReference(id) => write!(
                formatter,
                "its pods could not start, because {id} does not exist; create that object or correct the reference"
            ),
        }
    }
}

impl NodeImpact {
    /// The public spelling.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Lost(_) => "lost",
            Self::Unschedulable(_) => "unschedulable",
            Self::Unprotected(_) => "unprotected",
            Self::Restarted => "restarted",
            Self::Gained => "gained",
        }
    }

    fn describe_cause(&self) -> Option<String> {
        Some(match self {
            Self::Lost(LossCause::TolerationRemoved(taints)) => {
                format!("the new template does not tolerate {}", format_taints(taints))
            }
            Self::Lost(LossCause::StrandedByRemoval(taints)) => format!(
                "the new template does not tolerate {}, and the update strategy is OnDelete, so the pod is stranded",
                format_taints(taints)
            ),
            Self::Lost(LossCause::SelectorNarrowed) => "the new template does not select the node".to_owned(),
            Self::Lost(LossCause::Stranded(taints)) => {
                format!("the pod is stranded by {}, so a rollout cannot replace it", format_taints(taints))
            }
            Self::Lost(LossCause::PossiblyStranded(taints)) => format!(
                "the DaemonSet has a stranded pod, which may be under {}; its pods cannot be listed",
                format_taints(taints)
            ),
            Self::Lost(LossCause::CannotStart) => "the new pod cannot start".to_owned(),
            Self::Lost(LossCause::Unschedulable(failure)) => format!("the new pod would stay Pending: {failure}"),
            Self::Lost(LossCause::NodeInTransition) => {
                "the node is NotReady, is being deleted or has a transient taint".to_owned()
            }
            Self::Unschedulable(failure) => format!("{failure}, so the Pending pod stalls later rollouts"),
            Self::Unprotected(ExposureCause::OnDelete(toleration)) => {
                format!("the update strategy is OnDelete, so the running pod does not receive {toleration}")
            }
            Self::Unprotected(ExposureCause::EarlierTimeLimit(toleration)) => {
                format!("an earlier entry with tolerationSeconds takes precedence over {toleration}")
            }
            Self::Restarted | Self::Gained => return None,
        })
    }

    fn describe_remediation(&self, group: &NodeGroup) -> Option<String> {
        let pods = match group.pod_names.len() {
            0 => "the pod".to_owned(),
            1 => format!("the pod {}", group.pod_names.join(", ")),
            _ => format!("the pods {}", group.pod_names.join(", ")),
        };
        Some(match self {
            Self::Lost(LossCause::Stranded(taints) | LossCause::PossiblyStranded(taints)) => {
                format!("add a toleration for {}, or delete {pods}", format_taints(taints))
            }
            Self::Lost(LossCause::StrandedByRemoval(_)) => format!("after the change, delete {pods}"),
            Self::Lost(LossCause::Unschedulable(_)) => format!("remove that cause, or delete {pods}"),
            Self::Unschedulable(failure) => {
                let alternative = match failure {
                    SchedulingFailure::InsufficientResource(_) => ", or free capacity on the node",
                    SchedulingFailure::HostPortInUse(_) => ", or free the port",
                    SchedulingFailure::AdmissionSelector(_) => {
                        ", or add that label to the node, or override a default node selector with the namespace annotation openshift.io/node-selector=\"\""
                    }
                    SchedulingFailure::VirtualNode => "",
                };
                format!("exclude the node with a node affinity{alternative}")
            }
            Self::Unprotected(ExposureCause::OnDelete(_)) => {
                format!("let the DaemonSet's operator restart its pods or, if it has none, delete {pods}")
            }
            Self::Unprotected(ExposureCause::EarlierTimeLimit(_)) => {
                "remove tolerationSeconds from the earlier entry".to_owned()
            }
            _ => return None,
        })
    }
}

fn format_taints(taints: &[Taint]) -> String {
    taints.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// Formats a line such as `lost on 2 nodes (a, b): CAUSE; REMEDIATION`.
fn format_group(impact: &NodeImpact, group: &NodeGroup) -> String {
    let noun = if group.node_count == 1 { "node" } else { "nodes" };
    let omitted = match group.node_count - group.node_names.len() {
        0 => String::new(),
        omitted_count => format!(" and {omitted_count} more"),
    };
    let cause = impact.describe_cause().map_or_default(|cause| format!(": {cause}"));
    let remediation = impact.describe_remediation(group).map_or_default(|remediation| format!("; {remediation}"));
    let names = group.node_names.join(", ");
    format!("{} on {} {noun} ({names}{omitted}){cause}{remediation}", impact.as_str(), group.node_count)
}

impl Impact {
    /// Returns one line for each group whose impact satisfies `predicate`.
    pub fn describe_groups(&self, predicate: impl Fn(&NodeImpact) -> bool) -> Vec<String> {
        self.groups
            .iter()
            .filter(|(impact, _)| predicate(impact))
            .map(|(impact, group)| format_group(impact, group))
            .collect()
    }

    /// Returns the reasons why `rule` blocks the write, as one line.
    pub fn describe_blocking_reasons(&self, rule: WriteRule) -> String {
        let mut reasons = self.describe_groups(|impact| rule.blocks_impact(impact));
        reasons.extend(self.startup_failure.as_ref().map(ToString::to_string));
        reasons.join("; ")
    }

    /// Lists the taints whose toleration would remove a blocking impact under `rule`.
    pub fn list_blocking_taints(&self, rule: WriteRule) -> Vec<&Taint> {
        let mut blocking_taints = Vec::new();
        for impact in self.groups.keys().filter(|impact| rule.blocks_impact(impact)) {
            if let NodeImpact::Lost(
                LossCause::TolerationRemoved(taints)
                | LossCause::StrandedByRemoval(taints)
                | LossCause::Stranded(taints)
                | LossCause::PossiblyStranded(taints),
            ) = impact
            {
                blocking_taints.extend(taints);
            }
        }
        blocking_taints.sort();
        blocking_taints.dedup();
        blocking_taints
    }
}
