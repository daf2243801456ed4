//! Computes an [`Impact`], following the DaemonSet controller, the scheduler and the taint eviction controller.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::{Value, json};

use super::{ExposureCause, Impact, LossCause, NodeImpact, StartupFailure};
use crate::{
    object::{
        Json, ObjectId,
        selector::{Labels, list_missing_labels, parse_labels},
    },
    scheduling::{
        DaemonSetTemplate, Node, Pod, PodPhase, RunningPod, SchedulingFailure,
        daemon_set::UpdateStrategy,
        demand::{PodDemand, RemainingCapacity},
    },
    toleration::{Toleration, taint::Taint},
};

#[derive(Clone)]
pub struct DaemonSetChange<'a> {
    pub id: &'a ObjectId,
    pub uid: &'a str,
    pub before: &'a DaemonSetTemplate,
    pub after: &'a DaemonSetTemplate,
    /// Whether any field of the pod template differs, including the fields that `before` and `after` omit.
    pub is_template_changed: bool,
    /// The tolerations that must protect every pod after the change.
    pub requested_tolerations: &'a [Toleration],
    pub admitted_pod: AdmittedPod,
    pub startup_failure: Option<StartupFailure>,
    pub pod_data: PodData,
}

/// A pod of the new template after admission, which can add a node selector, requests and a priority.
#[derive(Debug, Clone)]
pub struct AdmittedPod {
    pub node_selector: Labels,
    pub demand: PodDemand,
}

impl AdmittedPod {
    pub fn from_spec(spec: &Value) -> Self {
        Self { node_selector: parse_labels(&spec["nodeSelector"]), demand: PodDemand::from_spec(spec) }
    }

    /// `node` must match the template's own node selector.
    pub fn find_selector_failure(&self, node: &Node) -> Option<SchedulingFailure> {
        let unmatched = list_missing_labels(&node.labels, &self.node_selector);
        (!unmatched.is_empty()).then(|| SchedulingFailure::AdmissionSelector(unmatched.join(",")))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodData {
    Complete,
    /// The DaemonSet's pods cannot be read, so every schedulable node is assumed to have a pod.
    Unreadable {
        /// `status.desiredNumberScheduled`.
        scheduled_count: usize,
        /// `status.numberMisscheduled`.
        misscheduled_count: usize,
    },
}

impl PodData {
    /// Returns the substitute for the pods of `daemon_set`, if those cannot be read.
    pub fn from_status(daemon_set: &Value) -> Self {
        let get_count =
            |field: &str| daemon_set["status"][field].as_u64().unwrap_or_default().try_into().unwrap_or(usize::MAX);
        Self::Unreadable {
            scheduled_count: get_count("desiredNumberScheduled"),
            misscheduled_count: get_count("numberMisscheduled"),
        }
    }
}

/// `daemon_set_pods` are the pods of the changed DaemonSet, and `running_pods` are all pods on `nodes`.
pub fn evaluate_impact(
    change: DaemonSetChange<'_>,
    nodes: impl IntoIterator<Item = impl AsRef<Node>>,
    daemon_set_pods: impl IntoIterator<Item = Pod>,
    running_pods: &[RunningPod],
) -> Impact {
    let mut evaluator = ImpactEvaluator::new(change);
    for pod in daemon_set_pods {
        evaluator.add_daemon_set_pod(pod);
    }
    for node in nodes {
        evaluator.add_node(node.as_ref());
    }
    for pod in running_pods {
        evaluator.add_running_pod(pod);
    }
    evaluator.into_impact()
}

/// The streaming form of [`evaluate_impact`], which retains no node. The inputs must be added in this order: the
/// DaemonSet's pods, the nodes, and then the pods on [`Self::iter_undecided_nodes`].
pub struct ImpactEvaluator<'a> {
    change: DaemonSetChange<'a>,
    pods_by_node: BTreeMap<Rc<str>, Pod>,
    undecided_nodes: BTreeMap<String, UndecidedNode>,
    /// Each requested toleration that can prevent an eviction, restricted to `NoExecute`, with its original text.
    eviction_tolerations: Vec<(Toleration, String)>,
    /// The number of nodes that are eligible under the previous template. Used only without pod data.
    eligible_count: usize,
    /// The number of nodes in transition that may have a stranded pod. Used only without pod data.
    transitional_count: usize,
    /// `None` unless [`Self::collect_problem_nodes`] was called.
    problem_nodes: Option<BTreeSet<String>>,
    impact: Impact,
}

/// A node whose impact depends on whether the new pod fits.
struct UndecidedNode {
    creation: PodCreation,
    is_available: bool,
    capacity: RemainingCapacity,
    /// The conflict of a surge pod with the previous template. It applies unless the old pod itself is read.
    assumed_failure: Option<SchedulingFailure>,
}

/// How the DaemonSet controller treats a node under one template.
enum Eligibility {
    Eligible,
    Excluded,
    /// A running pod is retained, but no pod is created, because of these `NoSchedule` taints.
    Blocked(Vec<Taint>),
    /// A running pod is deleted, because these taints include a `NoExecute` taint.
    Evicted(Vec<Taint>),
}

impl Eligibility {
    fn from_template(template: &DaemonSetTemplate, node: &Node) -> Self {
        if !template.placement.selects_node(node) {
            return Self::Excluded;
        }
        let taints = template.list_untolerated_taints(node);
        if taints.is_empty() {
            Self::Eligible
        } else if taints.iter().any(Taint::evicts_pods) {
            Self::Evicted(taints)
        } else {
            Self::Blocked(taints)
        }
    }
}

/// The situation in which the controller creates a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PodCreation {
    /// The node has no pod, and would get none without the change.
    NewNode,
    /// The node has no running pod, although the previous template is eligible for it.
    UncoveredNode,
    /// The running pod is deleted whether or not the new pod starts.
    Replacement,
    /// The running pod is deleted after the new pod is Ready.
    Surge,
}

impl<'a> ImpactEvaluator<'a> {
    pub fn new(change: DaemonSetChange<'a>) -> Self {
        Self {
            impact: Impact::new(change.id.clone(), change.startup_failure.clone()),
            eviction_tolerations: change.requested_tolerations.iter().filter_map(restrict_to_eviction).collect(),
            change,
            pods_by_node: BTreeMap::new(),
            undecided_nodes: BTreeMap::new(),
            eligible_count: 0,
            transitional_count: 0,
            problem_nodes: None,
        }
    }

    pub fn set_pod_data(&mut self, pod_data: PodData) {
        self.change.pod_data = pod_data;
    }

    /// Records the name of every node whose impact is a problem, whereas an [`Impact`] names only the first nodes.
    pub fn collect_problem_nodes(&mut self) {
        self.problem_nodes = Some(BTreeSet::new());
    }

    /// Drops the DaemonSet's pods that are no longer needed. Must be called only after the last node is added.
    pub fn release_decided_pods(&mut self) {
        self.pods_by_node.retain(|node_name, _| self.undecided_nodes.contains_key(&**node_name));
    }

    /// Retains one pod per node. Prefers a Ready pod, and then a running pod.
    pub fn add_daemon_set_pod(&mut self, pod: Pod) {
        let get_rank = |pod: &Pod| (pod.phase == PodPhase::Ready, pod.is_active_on_node());
        let is_preferred = self.pods_by_node.get(&pod.node_name).is_none_or(|other| get_rank(&pod) > get_rank(other));
        if *pod.owner_uid == *self.change.uid && is_preferred {
            self.pods_by_node.insert(pod.node_name.clone(), pod);
        }
    }

    pub fn add_node(&mut self, node: &Node) {
        if let Some(impact) = self.evaluate_node(node) {
            self.record_impact(impact, &node.name, node.is_available);
        }
    }

    pub fn iter_undecided_nodes(&self) -> impl ExactSizeIterator<Item = &str> {
        self.undecided_nodes.keys().map(String::as_str)
    }

    pub fn add_running_pod(&mut self, pod: &RunningPod) {
        let Some(node) = self.undecided_nodes.get_mut(&pod.spec.node_name) else { return };
        if pod.get_daemon_set_uid() == Some(self.change.uid) {
            node.assumed_failure = None;
            if node.creation != PodCreation::Surge {
                return;
            }
        }
        if pod.uses_node_capacity() {
            node.capacity.subtract_pod(&pod.spec, &self.change.admitted_pod.demand);
        }
    }

    pub fn into_impact(self) -> Impact {
        self.into_impact_and_problem_nodes().0
    }

    /// The node names are empty unless [`Self::collect_problem_nodes`] was called.
    pub fn into_impact_and_problem_nodes(mut self) -> (Impact, BTreeSet<String>) {
        for (node_name, node) in std::mem::take(&mut self.undecided_nodes) {
            let failure = node
                .assumed_failure
                .or_else(|| node.capacity.find_scheduling_failure(&self.change.admitted_pod.demand));
            if let Some(impact) = self.evaluate_creation(node.creation, failure) {
                self.record_impact(impact, &node_name, node.is_available);
            }
        }
        self.impact.confirm_stranded_pods(self.change.pod_data, self.eligible_count, self.transitional_count);
        (self.impact, self.problem_nodes.unwrap_or_default())
    }

    /// A node that is not available never has an impact that blocks a write.
    fn record_impact(&mut self, impact: NodeImpact, node_name: &str, is_available: bool) {
        let impact = match impact {
            _ if is_available || !impact.is_problem() => impact,
            NodeImpact::Lost(_) => NodeImpact::Lost(LossCause::NodeInTransition),
            _ => return,
        };
        if let Some(problem_nodes) = &mut self.problem_nodes
            && impact.is_problem()
        {
            problem_nodes.insert(node_name.to_owned());
        }
        self.impact.add_node(impact, node_name, self.pods_by_node.get(node_name).map(|pod| &*pod.name));
    }

    /// Returns `None` if the change does not affect `node`, or if `node` is undecided.
    fn evaluate_node(&mut self, node: &Node) -> Option<NodeImpact> {
        let before = Eligibility::from_template(self.change.before, node);
        let after = Eligibility::from_template(self.change.after, node);
        let pod = self.pods_by_node.get(node.name.as_str());
        let has_running_pod = match (&before, self.change.pod_data) {
            // The controller deletes such a pod even without the change.
            (Eligibility::Excluded | Eligibility::Evicted(_), _) => false,
            (_, PodData::Complete) => pod.is_some_and(Pod::is_active_on_node),
            (Eligibility::Eligible, PodData::Unreadable { .. }) => {
                self.eligible_count += 1;
                true
            }
            (Eligibility::Blocked(taints), PodData::Unreadable { .. }) => {
                if !node.is_available || taints.iter().all(Taint::is_transient) {
                    self.transitional_count += 1;
                } else if !matches!(after, Eligibility::Eligible) && self.replaces_pod(None) {
                    return Some(NodeImpact::Lost(LossCause::PossiblyStranded(taints.clone())));
                }
                false
            }
        };
        let is_replaced = self.replaces_pod(pod);
        match after {
            Eligibility::Eligible if !has_running_pod => {
                let creation = match (before, pod.map(|pod| &pod.phase)) {
                    (Eligibility::Eligible, Some(PodPhase::Terminated(_))) => return None,
                    (Eligibility::Eligible | Eligibility::Blocked(_), Some(PodPhase::Unscheduled(_)))
                        if !is_replaced =>
                    {
                        return None;
                    }
                    (Eligibility::Eligible, None) if !self.change.is_template_changed => return None,
                    (Eligibility::Eligible, _) => PodCreation::UncoveredNode,
                    _ => PodCreation::NewNode,
                };
                self.start_creation(node, creation)
            }
            _ if !has_running_pod => None,
            Eligibility::Excluded => Some(NodeImpact::Lost(LossCause::SelectorNarrowed)),
            Eligibility::Evicted(taints) => Some(NodeImpact::Lost(self.find_taint_loss_cause(taints))),
            Eligibility::Blocked(taints) if !is_replaced && matches!(before, Eligibility::Eligible) => {
                Some(NodeImpact::Lost(match self.find_taint_loss_cause(taints) {
                    LossCause::TolerationRemoved(taints) => LossCause::StrandedByRemoval(taints),
                    cause => cause,
                }))
            }
            _ if !is_replaced => self.find_exposure(pod).map(NodeImpact::Unprotected),
            Eligibility::Blocked(taints) => Some(NodeImpact::Lost(self.find_taint_loss_cause(taints))),
            Eligibility::Eligible if self.retains_pod_during_surge(pod) => {
                self.start_creation(node, PodCreation::Surge)
            }
            Eligibility::Eligible => self.start_creation(node, PodCreation::Replacement),
        }
    }

    /// Whether the change makes a rollout delete `pod`. `None` is a pod that cannot be read.
    fn replaces_pod(&self, pod: Option<&Pod>) -> bool {
        let DaemonSetChange { before, after, is_template_changed, .. } = self.change;
        let may_be_outdated = pod.is_none_or(|pod| self.is_outdated_pod(pod));
        after.update_strategy != UpdateStrategy::OnDelete
            && (is_template_changed || (before.update_strategy == UpdateStrategy::OnDelete && may_be_outdated))
    }

    /// Whether `pod` is of a template that precedes the previous template.
    fn is_outdated_pod(&self, pod: &Pod) -> bool {
        pod.template_generation.as_deref() != self.change.before.generation.as_deref()
    }

    /// Whether `pod` runs until its successor is Ready. A pod that is not Ready runs only until its successor exists.
    fn retains_pod_during_surge(&self, pod: Option<&Pod>) -> bool {
        self.change.after.update_strategy == UpdateStrategy::Surge
            && (pod.is_none_or(|pod| pod.phase == PodPhase::Ready)
                || matches!(self.change.startup_failure, Some(StartupFailure::Rejected(_))))
    }

    /// `taints` are the taints that the new template does not tolerate.
    fn find_taint_loss_cause(&self, taints: Vec<Taint>) -> LossCause {
        let has_only_transient_evictions = taints.iter().any(Taint::evicts_pods)
            && self.change.after.update_strategy == UpdateStrategy::OnDelete
            && taints.iter().filter(|taint| taint.evicts_pods()).all(Taint::is_transient);
        if has_only_transient_evictions {
            return LossCause::NodeInTransition;
        }
        LossCause::from_taints(taints, &self.change.before.pod_tolerations)
    }

    /// Returns the impact if the other pods on `node` cannot affect it. Otherwise marks `node` as undecided.
    fn start_creation(&mut self, node: &Node, creation: PodCreation) -> Option<NodeImpact> {
        let DaemonSetChange { before, after, admitted_pod, startup_failure, .. } = &self.change;
        match (startup_failure, creation) {
            (Some(_), PodCreation::Replacement) => return Some(NodeImpact::Lost(LossCause::CannotStart)),
            (Some(StartupFailure::Rejected(_)), _) => return None,
            _ => {}
        }
        if matches!(creation, PodCreation::NewNode | PodCreation::UncoveredNode) && node.is_virtual() {
            return self.evaluate_creation(creation, Some(SchedulingFailure::VirtualNode));
        }
        if let Some(failure) = admitted_pod.find_selector_failure(node) {
            return self.evaluate_creation(creation, Some(failure));
        }
        let capacity = RemainingCapacity::new(node, &admitted_pod.demand);
        // The previous template describes what a deletion releases only if the pod is of that template.
        if creation == PodCreation::Replacement
            && !after.demand.exceeds_demand(&before.demand)
            && !self.pods_by_node.get(node.name.as_str()).is_some_and(|pod| self.is_outdated_pod(pod))
        {
            return self.evaluate_creation(creation, capacity.find_scheduling_failure(&admitted_pod.demand));
        }
        let conflicting_port =
            after.demand.find_port_conflict(&before.demand).filter(|_| creation == PodCreation::Surge);
        let assumed_failure = conflicting_port.cloned().map(SchedulingFailure::HostPortInUse);
        let undecided_node = UndecidedNode { creation, is_available: node.is_available, capacity, assumed_failure };
        self.undecided_nodes.insert(node.name.clone(), undecided_node);
        None
    }

    fn evaluate_creation(&self, creation: PodCreation, failure: Option<SchedulingFailure>) -> Option<NodeImpact> {
        match (creation, failure) {
            // The previous template's pod does not run there either, so the change is not the cause.
            (PodCreation::UncoveredNode, Some(_)) => None,
            (PodCreation::Replacement, Some(failure)) => Some(NodeImpact::Lost(LossCause::Unschedulable(failure))),
            (PodCreation::NewNode | PodCreation::Surge, Some(failure)) => Some(NodeImpact::Unschedulable(failure)),
            (_, None) if self.change.startup_failure.is_some() => None,
            (_, None) if let Some(cause) = self.find_time_limit() => Some(NodeImpact::Unprotected(cause)),
            (PodCreation::NewNode | PodCreation::UncoveredNode, None) => Some(NodeImpact::Gained),
            (PodCreation::Replacement | PodCreation::Surge, None) => Some(NodeImpact::Restarted),
        }
    }

    /// Returns the reason why a requested toleration does not protect `pod`, which the change does not replace.
    fn find_exposure(&self, pod: Option<&Pod>) -> Option<ExposureCause> {
        let DaemonSetChange { before, after, .. } = self.change;
        if after.update_strategy != UpdateStrategy::OnDelete {
            return self.find_time_limit();
        }
        let tolerations = pod.map_or(&before.pod_tolerations[..], |pod| &pod.tolerations);
        self.find_time_limit().or_else(|| self.find_ineffective_toleration(tolerations).map(ExposureCause::OnDelete))
    }

    fn find_time_limit(&self) -> Option<ExposureCause> {
        self.find_ineffective_toleration(&self.change.after.pod_tolerations).map(ExposureCause::EarlierTimeLimit)
    }

    fn find_ineffective_toleration(&self, tolerations: &[Toleration]) -> Option<String> {
        let (_, text) = self.eviction_tolerations.iter().find(|(entry, _)| !entry.is_effective_in(tolerations))?;
        Some(text.clone())
    }
}

/// Returns the part of `toleration` that matters to a running pod, and the text of `toleration`.
fn restrict_to_eviction(toleration: &Toleration) -> Option<(Toleration, String)> {
    if !toleration.can_prevent_eviction() {
        return None;
    }
    let mut fields = toleration.to_value();
    fields.set_path(&["effect"], "NoExecute");
    Some((Toleration::parse_list(&json!([fields])).ok()?.pop()?, toleration.to_string()))
}
