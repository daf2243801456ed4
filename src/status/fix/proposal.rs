//! A fix before its impact is known, and the blocking impacts that its evaluation finds.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{required_tolerations::RequiredTolerations, strategy::FixStrategy};
use crate::{
    scheduling::{
        DaemonSetTemplate, GapCause, Node,
        impact::{
            AdmittedPod, DaemonSetChange, Impact, ImpactEvaluator, NodeImpact, PodData, StartupFailure, WriteRule,
        },
    },
    status::{model::DaemonSet, query::CoverageCriteria, report::Coverage},
    toleration::{Toleration, patch::apply_changes, taint::Taint},
};

#[derive(Debug, Clone)]
pub struct FixProposal<'a> {
    pub strategy: FixStrategy,
    /// The DaemonSets whose gaps the fix closes.
    pub selected_coverages: Vec<&'a Coverage>,
    /// The other DaemonSets that the fix rolls out.
    sibling_coverages: Vec<Coverage>,
    pub required: RequiredTolerations,
}

/// The impact of a fix on one DaemonSet.
#[derive(Debug)]
pub struct FixImpact {
    daemon_set: Rc<DaemonSet>,
    pub impact: Impact,
    /// Every lost or unschedulable node.
    node_names: BTreeSet<String>,
}

impl<'a> FixProposal<'a> {
    pub fn new(
        strategy: FixStrategy,
        selected_coverages: Vec<&'a Coverage>,
        sibling_coverages: Vec<Coverage>,
        criteria: &CoverageCriteria,
    ) -> Self {
        let proposal =
            Self { strategy, selected_coverages, sibling_coverages, required: RequiredTolerations::default() };
        proposal.without_taints(&[], criteria)
    }

    /// Returns a proposal that tolerates none of `omitted_taints`.
    pub fn without_taints(mut self, omitted_taints: &[Taint], criteria: &CoverageCriteria) -> Self {
        let siblings: Vec<&Coverage> = self.sibling_coverages.iter().collect();
        self.required =
            RequiredTolerations::from_coverages(&self.selected_coverages, &siblings, omitted_taints, criteria);
        self
    }

    pub fn iter_affected_coverages(&self) -> impl Iterator<Item = &Coverage> {
        self.selected_coverages.iter().copied().chain(&self.sibling_coverages)
    }

    /// Returns the entries with which an empty list starts, so that no DaemonSet that is fixed loses a toleration. `None`
    /// if the fix sets no empty list. Of duplicates, the longest `tolerationSeconds` is retained.
    pub fn list_initial_entries(&self) -> Option<Vec<Toleration>> {
        if !self.strategy.initializes_list() {
            return None;
        }
        let mut entries: Vec<&Toleration> =
            self.selected_coverages.iter().flat_map(|coverage| &coverage.daemon_set.template.tolerations).collect();
        entries.retain(|entry| !self.strategy.get_foreign_tolerations().contains(entry));
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.get_seconds().unwrap_or(i64::MAX)));
        let mut union: Vec<Toleration> = Vec::new();
        for entry in entries {
            if !union.iter().any(|existing| existing.matches_ignoring_seconds(entry)) {
                union.push(entry.clone());
            }
        }
        Some(union)
    }

    /// Returns each DaemonSet that the fix rolls out, with its template after the fix.
    pub fn list_new_templates(&self) -> Vec<(&Coverage, DaemonSetTemplate)> {
        if matches!(self.strategy, FixStrategy::Unavailable(_)) || self.required.desired_tolerations.is_empty() {
            return Vec::new();
        }
        let initial_entries = self.list_initial_entries();
        let foreign = self.strategy.get_foreign_tolerations();
        let mut templates = Vec::new();
        for coverage in self.iter_affected_coverages() {
            let template = &coverage.daemon_set.template;
            let mut current = template.tolerations.clone();
            if let Some(initial_entries) = &initial_entries {
                current.retain(|entry| foreign.contains(entry));
                current.splice(..0, initial_entries.iter().cloned());
            }
            let tolerations = apply_changes(&current, self.required.compute_changes(&current));
            templates.push((coverage, template.with_tolerations(tolerations)));
        }
        templates
    }

    /// Describes `blocking_impacts` with their remedies.
    pub fn describe_blocking_reasons(&self, blocking_impacts: &[FixImpact], criteria: &CoverageCriteria) -> String {
        let mut sentences = Vec::new();
        for FixImpact { daemon_set, impact, .. } in blocking_impacts {
            let reasons = impact.describe_blocking_reasons(WriteRule::Command);
            if self.iter_affected_coverages().count() > 1 {
                sentences.push(format!("Impact on {}: {reasons}.", daemon_set.format_qualified_name()));
            } else {
                sentences.push(format!("Impact: {reasons}."));
            }
        }
        let blocking_taints: Vec<&Taint> = blocking_impacts
            .iter()
            .flat_map(|blocking| blocking.impact.list_blocking_taints(WriteRule::Command))
            .collect();
        if blocking_taints.iter().any(|taint| criteria.ignores_taint(taint)) {
            sentences.push(
                "--ignore-taint does not accept that loss: omit the flag for a fix that retains the pod, or delete the \
                 pod first."
                    .to_owned(),
            );
        } else if criteria.has_node_selection() && !blocking_taints.is_empty() {
            sentences
                .push("For a fix that retains those pods, run status without --node and --node-selector.".to_owned());
        }
        if self.strategy.initializes_list() && blocking_impacts.iter().any(FixImpact::removes_toleration) {
            sentences.push(
                "The owner's list is empty, and setting it may replace the default tolerations of all its DaemonSets."
                    .to_owned(),
            );
        }
        if blocking_impacts.iter().any(|blocking| blocking.impact.startup_failure.is_some()) {
            sentences.push("Fix that first.".to_owned());
        }
        sentences.join(" ")
    }
}

/// Adds the pods of `coverage` and `nodes` to an evaluator of the change to the template `after`.
pub fn start_evaluation<'a>(
    coverage: &'a Coverage,
    after: &'a DaemonSetTemplate,
    admitted_pod: AdmittedPod,
    nodes: &[Rc<Node>],
) -> ImpactEvaluator<'a> {
    let daemon_set = &coverage.daemon_set;
    let mut evaluator = ImpactEvaluator::new(DaemonSetChange {
        id: &daemon_set.id,
        uid: &daemon_set.uid,
        before: &daemon_set.template,
        after,
        is_template_changed: true,
        requested_tolerations: &[],
        admitted_pod,
        startup_failure: find_rejection(coverage),
        pod_data: match coverage.pods {
            Some(_) => PodData::Complete,
            None => daemon_set.fallback_pod_data,
        },
    });
    evaluator.collect_problem_nodes();
    for pod in coverage.pods.iter().flat_map(|pods| pods.iter()) {
        evaluator.add_daemon_set_pod(pod.clone());
    }
    for node in nodes {
        evaluator.add_node(node);
    }
    evaluator.release_decided_pods();
    evaluator
}

/// `status` sends no dry run, so a rejection is known only from the Event of a pod that was already rejected.
fn find_rejection(coverage: &Coverage) -> Option<StartupFailure> {
    if !coverage.daemon_set.rollout.has_pods {
        return None;
    }
    coverage.node_statuses.iter().find_map(|status| match &status.cause {
        GapCause::PodRejected(message) => Some(StartupFailure::Rejected(message.to_string())),
        _ => None,
    })
}

impl FixImpact {
    pub fn from_evaluator(coverage: &Coverage, evaluator: ImpactEvaluator<'_>) -> Self {
        let (impact, node_names) = evaluator.into_impact_and_problem_nodes();
        Self { daemon_set: coverage.daemon_set.clone(), impact, node_names }
    }

    /// Whether `tolerate` would require `--force`.
    pub fn is_blocking(&self) -> bool {
        self.impact.approve_write(WriteRule::Command).is_none()
    }

    fn removes_toleration(&self) -> bool {
        self.impact.groups.keys().any(NodeImpact::is_toleration_removal)
    }
}

/// Selects taints that, if they remain untolerated, keep a new pod off every node of `blocking_impacts`. Of a node's taints,
/// selects the one that the fewest nodes have.
pub fn select_omitted_taints(blocking_impacts: &[FixImpact], nodes: &[Rc<Node>]) -> Vec<Taint> {
    let mut node_counts: BTreeMap<&Taint, usize> = BTreeMap::new();
    for taint in nodes.iter().flat_map(|node| &node.taints) {
        *node_counts.entry(taint).or_default() += 1;
    }
    let mut omitted_taints = BTreeSet::new();
    for blocking in blocking_impacts {
        for node in nodes.iter().filter(|node| blocking.node_names.contains(&node.name)) {
            let taints = blocking.daemon_set.template.list_untolerated_taints(node);
            if !taints.iter().any(|taint| omitted_taints.contains(taint)) {
                omitted_taints.extend(taints.into_iter().min_by_key(|taint| node_counts.get(taint).copied()));
            }
        }
    }
    Vec::from_iter(omitted_taints)
}
