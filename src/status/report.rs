//! The status of each selected DaemonSet on each node at one point in time, and the resulting problems.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use super::{
    diagnosis::{diagnose_architecture, diagnose_placement},
    model::{DaemonSet, ListItem},
    node_status::NodeStatus,
    query::{CoverageCriteria, DaemonSetSelection, StatusQuery},
};
use crate::{
    scheduling::{GapCause, Namespace, Node, NodeEvaluator, NodeState, Pod, PodPhase, Revision},
    text::format_truncated_list,
    toleration::Toleration,
};

/// The node that `--taint` evaluates if `--node-selector` matches none. No real node can have this name.
pub const SIMULATED_NODE_NAME: &str = "(new)";

/// The listed objects at one point in time, indexed for evaluation.
#[derive(Debug, Default)]
pub struct ClusterSnapshot<'a> {
    pub daemon_sets: BTreeMap<(&'a str, &'a str), &'a Rc<DaemonSet>>,
    pub nodes: BTreeMap<&'a str, &'a Rc<Node>>,
    template_nodes: Vec<&'a Rc<Node>>,
    pub namespaces: HashMap<&'a str, &'a Rc<Namespace>>,
    /// `pods` and `revisions` are keyed by the UID of the owning DaemonSet.
    pub pods: HashMap<&'a str, Vec<&'a Pod>>,
    /// Newest first.
    revisions: HashMap<&'a str, Vec<&'a Revision>>,
    csi_drivers: HashMap<&'a str, &'a [String]>,
    /// The UIDs of the DaemonSets whose pods are missing from the input files.
    pub uids_with_missing_pods: BTreeSet<&'a str>,
    /// True if the API server reported that the query's namespace does not exist.
    pub is_namespace_missing: bool,
    /// When the objects were read, in seconds since the Unix epoch.
    pub capture_time: i64,
}

impl<'a> ClusterSnapshot<'a> {
    pub fn from_items(items: &mut dyn Iterator<Item = &'a ListItem>, selection: &DaemonSetSelection) -> Self {
        let mut snapshot = Self::default();
        for item in items {
            match item {
                ListItem::DaemonSet(daemon_set) if selection.includes_daemon_set(daemon_set) => {
                    snapshot.daemon_sets.insert((daemon_set.get_namespace(), &daemon_set.id.name), daemon_set);
                }
                ListItem::DaemonSet(_) => {}
                ListItem::Node(node) if node.is_template => snapshot.template_nodes.push(node),
                ListItem::Node(node) => {
                    snapshot.nodes.insert(&node.name, node);
                }
                ListItem::Namespace(namespace) => {
                    snapshot.namespaces.insert(&namespace.name, namespace);
                }
                ListItem::Pod(pod) => snapshot.pods.entry(&pod.owner_uid).or_default().push(pod),
                ListItem::Revision(revision) => {
                    snapshot.revisions.entry(&revision.owner_uid).or_default().push(revision);
                }
                ListItem::CsiNode { name, drivers } => {
                    snapshot.csi_drivers.insert(name, drivers);
                }
            }
        }
        for revisions in snapshot.revisions.values_mut() {
            revisions.sort_by_key(|revision| Reverse(revision.revision_number));
        }
        snapshot
    }

    pub fn has_revisions(&self, daemon_set: &DaemonSet) -> bool {
        self.revisions.contains_key(daemon_set.uid.as_str())
    }
}

#[derive(Debug, Clone)]
pub struct Coverage {
    pub daemon_set: Rc<DaemonSet>,
    /// `None` if the Namespace could not be read.
    pub namespace: Option<Rc<Namespace>>,
    /// The existing nodes, followed by those that do not exist yet.
    pub node_statuses: Vec<NodeStatus>,
    /// The name of one pod of the current template, which shows what admission adds to the template.
    pub current_pod_name: Option<Box<str>>,
    /// `None` if the pods could not be read, or before [`StatusReport::attach_pods`].
    pub pods: Option<Rc<Vec<Pod>>>,
    /// The tolerations of the revision before the current one. Empty if there is none.
    pub previous_tolerations: Vec<Toleration>,
}

impl Coverage {
    fn new(
        daemon_set: &Rc<DaemonSet>,
        nodes: &[(Rc<Node>, bool)],
        snapshot: &ClusterSnapshot<'_>,
        criteria: &CoverageCriteria,
    ) -> Self {
        let uid = daemon_set.uid.as_str();
        let namespace = snapshot.namespaces.get(daemon_set.get_namespace()).copied().cloned();
        let mut pods: HashMap<&str, Vec<&Pod>> = HashMap::new();
        for pod in snapshot.pods.get(uid).into_iter().flatten() {
            pods.entry(&pod.node_name).or_default().push(pod);
        }
        let revisions = snapshot.revisions.get(uid).map_or(&[][..], Vec::as_slice);
        let has_active_pod =
            |node: &Node| pods.get(node.name.as_str()).into_iter().flatten().any(|pod| pod.is_active_on_node());
        // A pod that runs outside the namespace's node selector shows that the cluster does not enforce the selector.
        let namespace_selector =
            namespace.as_ref().and_then(|namespace| namespace.node_selector.as_ref()).filter(|(_, selector)| {
                !nodes.iter().any(|(node, _)| !selector.matches(&node.labels) && has_active_pod(node))
            });
        let evaluator = NodeEvaluator {
            template: &daemon_set.template,
            rollout: &daemon_set.rollout,
            namespace_selector,
            latest_revision_hash: revisions.first().map(|revision| revision.hash.as_str()),
            has_pod_data: !snapshot.uids_with_missing_pods.contains(uid),
        };
        let build_status = |(node, is_selected): &(Rc<Node>, bool)| {
            let node_pods = pods.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
            NodeStatus::new(&evaluator, criteria, node, *is_selected, node_pods, snapshot.capture_time)
        };
        let current_pod = pods
            .values()
            .flatten()
            .filter(|pod| evaluator.is_pod_current(pod) && !matches!(pod.phase, PodPhase::Terminated(_)))
            .min_by_key(|pod| {
                (pod.template_generation.as_deref() != daemon_set.template.generation.as_deref(), &pod.name)
            });
        let mut coverage = Self {
            daemon_set: daemon_set.clone(),
            node_statuses: nodes.iter().map(build_status).collect(),
            current_pod_name: current_pod.map(|pod| pod.name.clone()),
            pods: None,
            previous_tolerations: revisions.get(1).map_or_default(|revision| revision.tolerations.clone()),
            namespace,
        };
        let selects_no_node = coverage.selects_no_node();
        diagnose_placement(&mut coverage.node_statuses, &daemon_set.template.placement, selects_no_node);
        diagnose_architecture(&mut coverage.node_statuses);
        if coverage.is_blocked_on_all_nodes() {
            for status in &mut coverage.node_statuses {
                status.is_problem |= status.is_gap();
            }
        }
        coverage
    }

    pub fn iter_existing_nodes(&self) -> impl Iterator<Item = &NodeStatus> {
        self.node_statuses.iter().filter(|status| !status.node.is_template)
    }

    pub fn iter_selected_nodes(&self) -> impl Iterator<Item = &NodeStatus> {
        self.iter_existing_nodes().filter(|node| node.state != NodeState::Excluded)
    }

    pub fn selects_no_node(&self) -> bool {
        !self.node_statuses.is_empty() && self.node_statuses.iter().all(|node| node.state == NodeState::Excluded)
    }

    pub fn count_nodes(&self, state: NodeState) -> usize {
        self.iter_existing_nodes().filter(|node| node.state == state).count()
    }

    pub fn is_blocked_on_all_nodes(&self) -> bool {
        self.iter_selected_nodes().all(|node| node.state == NodeState::Blocked)
            && self.iter_existing_nodes().any(NodeStatus::is_gap)
    }

    pub fn allows_toleration(&self, toleration: &Toleration) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| namespace.whitelist.allows_toleration(toleration))
    }

    pub fn has_cause(&self, predicate: fn(&GapCause) -> bool) -> bool {
        self.node_statuses.iter().any(|node| predicate(&node.cause))
    }
}

/// One reason that a [`StatusReport`] is unhealthy.
#[derive(Debug)]
pub struct Problem {
    pub message: String,
    /// Identifies the problem across reports, independently of `node_names`.
    deduplication_key: String,
    node_names: BTreeSet<String>,
}

impl Problem {
    pub fn from_message(message: String) -> Self {
        Self { deduplication_key: message.clone(), message, node_names: BTreeSet::new() }
    }

    /// Returns whether `previous` is the same problem, on the same nodes or a superset of them.
    pub fn is_subsumed_by(&self, previous: &Self) -> bool {
        self.deduplication_key == previous.deduplication_key && self.node_names.is_subset(&previous.node_names)
    }
}

#[derive(Debug, Clone)]
pub struct StatusReport {
    pub query: StatusQuery,
    pub coverages: Vec<Coverage>,
    /// Every existing node, without the taints of `--taint`.
    pub nodes: Vec<Rc<Node>>,
    /// The names of the nodes that `--node` and `--node-selector` select.
    pub selected_nodes: Vec<String>,
    /// One message for each expected object that is missing, such as a DaemonSet, a node or a CSI driver.
    pub missing_object_messages: Vec<String>,
}

impl StatusReport {
    pub fn new(snapshot: &ClusterSnapshot<'_>, query: &StatusQuery) -> Self {
        let criteria = &query.criteria;
        let mut nodes = Vec::new();
        let mut selected_nodes = Vec::new();
        let mut all_nodes: Vec<&Rc<Node>> = snapshot.nodes.values().chain(&snapshot.template_nodes).copied().collect();
        let mut simulated_node = None;
        if let Some(selector) = &criteria.node_selector
            && !criteria.simulated_taints.is_empty()
            && !all_nodes.iter().any(|node| selector.matches(&node.labels))
        {
            simulated_node = Some(Rc::new(Node::from_template(
                SIMULATED_NODE_NAME.to_owned(),
                selector.build_matching_labels(),
                Vec::new(),
            )));
        }
        all_nodes.extend(&simulated_node);
        for &node in &all_nodes {
            let is_selected = criteria.selects_node(node);
            if is_selected {
                selected_nodes.push(node.name.clone());
            }
            let node = if is_selected && !criteria.simulated_taints.is_empty() {
                Rc::new(node.with_taints(&criteria.simulated_taints))
            } else {
                Rc::clone(node)
            };
            nodes.push((node, is_selected));
        }
        let coverages = snapshot
            .daemon_sets
            .values()
            .map(|daemon_set| Coverage::new(daemon_set, &nodes, snapshot, criteria))
            .collect();
        let mut missing_object_messages = describe_missing_nodes(snapshot, criteria, &all_nodes);
        missing_object_messages.extend(describe_missing_daemon_sets(snapshot, query));
        let nodes = snapshot.nodes.values().copied().cloned().collect();
        Self { query: query.clone(), coverages, nodes, selected_nodes, missing_object_messages }
    }

    /// Moves the pods among `items` into the coverages, for the evaluation of fixes. A copy of every pod in
    /// [`Self::new`] would increase the memory use of `--listen`, which suggests no fixes.
    pub fn attach_pods(&mut self, items: impl Iterator<Item = ListItem>) {
        let mut pods_by_owner: HashMap<Rc<str>, Vec<Pod>> = HashMap::new();
        for item in items {
            if let ListItem::Pod(pod) = item {
                pods_by_owner.entry(pod.owner_uid.clone()).or_default().push(pod);
            }
        }
        for coverage in &mut self.coverages {
            coverage.pods = match pods_by_owner.remove(coverage.daemon_set.uid.as_str()) {
                None if coverage.daemon_set.rollout.has_pods => None,
                pods => Some(Rc::new(pods.unwrap_or_default())),
            };
        }
    }

    pub fn release_pods(&mut self) {
        for coverage in &mut self.coverages {
            coverage.pods = None;
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.missing_object_messages.is_empty()
            && !self.coverages.iter().flat_map(|coverage| &coverage.node_statuses).any(|node| node.is_problem)
    }

    /// Returns a one-line message for each problem.
    pub fn list_problem_messages(&self) -> Vec<String> {
        self.list_problems().into_iter().map(|problem| problem.message).collect()
    }

    pub fn list_problems(&self) -> Vec<Problem> {
        let mut problems: Vec<Problem> =
            self.missing_object_messages.iter().cloned().map(Problem::from_message).collect();
        for coverage in &self.coverages {
            let mut by_state: BTreeMap<_, Vec<&str>> = BTreeMap::new();
            for node in coverage.node_statuses.iter().filter(|node| node.is_problem) {
                by_state.entry(node.state).or_default().push(&node.node.name);
            }
            for (state, names) in by_state {
                let is_fully_blocked = state == NodeState::Blocked && coverage.is_blocked_on_all_nodes();
                let qualifier = if is_fully_blocked { "every node that it selects: " } else { "" };
                let summary = format!("{} is {}", coverage.daemon_set.id, state.as_str());
                problems.push(Problem {
                    message: format!("{summary} on {qualifier}{}", format_truncated_list(&names, 60)),
                    deduplication_key: summary,
                    node_names: names.into_iter().map(str::to_owned).collect(),
                });
            }
        }
        problems
    }
}

fn describe_missing_nodes(
    snapshot: &ClusterSnapshot<'_>,
    criteria: &CoverageCriteria,
    all_nodes: &[&Rc<Node>],
) -> Vec<String> {
    let missing_names = criteria.node_names.iter().filter(|name| !snapshot.nodes.contains_key(name.as_str()));
    let mut messages: Vec<String> = missing_names.map(|name| format!("node {name} does not exist")).collect();
    // A node that does not exist yet can be simulated, but cannot have a ready pod.
    let iter_nodes = || all_nodes.iter().filter(|node| !node.is_template || !criteria.simulated_taints.is_empty());
    if let Some(selector) = &criteria.node_selector
        && !iter_nodes().any(|node| selector.matches(&node.labels))
    {
        messages.push(format!("no node matches {selector}"));
    }
    if let Some(driver) = &criteria.csi_driver {
        let has_driver = |name: &str| snapshot.csi_drivers.get(name).is_some_and(|drivers| drivers.contains(driver));
        let nodes_without_driver: Vec<&str> = iter_nodes()
            .filter(|node| criteria.selects_node(node) && !has_driver(&node.name))
            .map(|node| node.name.as_str())
            .collect();
        if !nodes_without_driver.is_empty() {
            let names = format_truncated_list(&nodes_without_driver, 60);
            messages.push(format!("the CSI driver {driver} is not registered on {names}"));
        }
    }
    messages
}

fn describe_missing_daemon_sets(snapshot: &ClusterSnapshot<'_>, query: &StatusQuery) -> Vec<String> {
    let namespace = query.namespace.as_deref().unwrap_or("any namespace");
    let mut messages = match &query.selection {
        DaemonSetSelection::ByName(ids) => ids
            .iter()
            .filter(|id| !snapshot.daemon_sets.values().any(|daemon_set| daemon_set.id == **id))
            .map(|id| format!("{id} does not exist"))
            .collect(),
        _ if !snapshot.daemon_sets.is_empty() => Vec::new(),
        DaemonSetSelection::All if query.criteria.expects_daemon_sets => {
            vec![format!("no DaemonSet found in {namespace}")]
        }
        DaemonSetSelection::All => Vec::new(),
        DaemonSetSelection::ByLabels(selector) => vec![format!("no DaemonSet in {namespace} matches {selector}")],
        DaemonSetSelection::ByDeployer(deployer) => {
            vec![format!("{} has not claimed or added tolerations to any DaemonSet", deployer.name)]
        }
    };
    if snapshot.is_namespace_missing {
        messages.push(format!("namespace {namespace} does not exist"));
    }
    let daemon_sets_without_pods: Vec<String> = snapshot
        .daemon_sets
        .values()
        .filter(|daemon_set| snapshot.uids_with_missing_pods.contains(daemon_set.uid.as_str()))
        .map(|daemon_set| daemon_set.format_qualified_name())
        .collect();
    if !daemon_sets_without_pods.is_empty() {
        let names = format_truncated_list(&daemon_sets_without_pods, 60);
        messages.push(format!("the input files contain no pods of {names}"));
    }
    messages
}
