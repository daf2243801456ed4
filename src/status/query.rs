//! The input of a status report: the DaemonSets to evaluate, and the criteria that make a coverage gap a problem.

use super::model::DaemonSet;
use crate::{
    cluster::pages::ReadConsistency,
    object::{ObjectId, selector::LabelSelector},
    scheduling::Node,
    settings::{
        claim::{ProcessOrigin, SidecarIdentity},
        deployer::Deployer,
    },
    toleration::{Toleration, taint::Taint},
};

#[derive(Debug, Clone)]
pub struct StatusQuery {
    pub selection: DaemonSetSelection,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    pub criteria: CoverageCriteria,
}

/// The DaemonSets that a [`StatusQuery`] selects.
#[derive(Debug, Clone)]
pub enum DaemonSetSelection {
    All,
    ByLabels(LabelSelector),
    ByName(Vec<ObjectId>),
    /// The DaemonSets, in any namespace, that this deployer claims or has added tolerations to.
    ByDeployer(Box<Deployer>),
}

#[derive(Debug, Clone, Default)]
pub struct CoverageCriteria {
    /// `node_names` and `node_selector` select the nodes that `simulated_taints` are applied to. If
    /// `simulated_taints` is empty, the selected nodes are required instead.
    pub node_names: Vec<String>,
    pub node_selector: Option<LabelSelector>,
    pub simulated_taints: Vec<Taint>,
    pub csi_driver: Option<String>,
    pub fails_on_blocked: bool,
    /// From `--ignore-taint`. A gap caused by a taint that one of these tolerations matches is intentional.
    pub ignored_taints: Vec<Toleration>,
    /// If true, a query that matches no DaemonSet is reported as a problem.
    pub expects_daemon_sets: bool,
    /// If not empty, a fix adds these tolerations instead of those that the gaps require.
    pub requested_tolerations: Vec<Toleration>,
}

impl StatusQuery {
    /// A cluster-wide query uses the watch cache, because reading every pod from etcd takes three times as long.
    pub fn get_consistency(&self) -> ReadConsistency {
        if self.is_cluster_wide() { ReadConsistency::Cached } else { ReadConsistency::Latest }
    }

    pub fn is_cluster_wide(&self) -> bool {
        self.namespace.is_none() && matches!(self.selection, DaemonSetSelection::All | DaemonSetSelection::ByLabels(_))
    }
}

impl DaemonSetSelection {
    pub fn includes_daemon_set(&self, daemon_set: &DaemonSet) -> bool {
        match self {
            Self::All => true,
            Self::ByLabels(selector) => selector.matches(&daemon_set.labels),
            Self::ByName(ids) => ids.contains(&daemon_set.id),
            Self::ByDeployer(deployer) => {
                let claim = daemon_set.claim.as_ref();
                claim.is_some_and(|claim| claim.namespace == deployer.namespace && claim.name == deployer.name)
                    || daemon_set.targeting_deployers.iter().any(|claim| {
                        claim.lineage == deployer.get_lineage()
                            || SidecarIdentity::new(deployer, &ProcessOrigin::default()).is_same_installation(claim)
                    })
            }
        }
    }
}

impl CoverageCriteria {
    pub fn has_node_selection(&self) -> bool {
        !self.node_names.is_empty() || self.node_selector.is_some()
    }

    pub fn selects_node(&self, node: &Node) -> bool {
        self.node_names.contains(&node.name)
            || self.node_selector.as_ref().is_some_and(|selector| selector.matches(&node.labels))
    }

    pub fn ignores_taint(&self, taint: &Taint) -> bool {
        self.ignored_taints.iter().any(|toleration| toleration.tolerates_taint(taint))
    }
}
