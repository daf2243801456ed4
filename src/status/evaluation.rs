//! Evaluates each proposed fix with the impact model of `tolerate`, and withholds what `tolerate` would reject.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    fix::{
        Fix,
        proposal::{FixImpact, FixProposal, select_omitted_taints, start_evaluation},
        strategy::FixStrategy,
    },
    report::StatusReport,
    source::{ObjectSource, SourceError},
};
use crate::{
    cluster::{error::ApiError, run_requests_concurrently},
    scheduling::RunningPod,
    text::format_truncated_list,
    toleration::taint::Taint,
};

/// Returns a fix for each proposal without a blocking impact. Any other proposal gets a note, and a fix for its other
/// taints if that fix has no blocking impact.
pub async fn build_safe_fixes(
    source: ObjectSource<'_>,
    report: &StatusReport,
    proposals: Vec<FixProposal<'_>>,
) -> Vec<Fix> {
    let criteria = &report.query.criteria;
    let mut evaluator = FixEvaluator { source, report, can_read_running_pods: true };
    let mut fixes = Vec::new();
    let mut notes = BlockedFixNotes::default();
    let mut reduced_proposals = Vec::new();
    let mut reductions = Vec::new();
    let results = evaluator.evaluate_proposals(&proposals).await;
    for (proposal, result) in proposals.into_iter().zip(results) {
        match result {
            Ok(impacts) if !impacts.iter().any(FixImpact::is_blocking) => {
                fixes.extend(Fix::from_proposal(&proposal, impacts));
            }
            Ok(mut blocking_impacts) => {
                blocking_impacts.retain(FixImpact::is_blocking);
                let omitted_taints = select_omitted_taints(&blocking_impacts, &report.nodes);
                let reason = proposal.describe_blocking_reasons(&blocking_impacts, criteria);
                if omitted_taints.is_empty() {
                    notes.add_note(&proposal, Vec::new(), reason);
                } else {
                    reduced_proposals.push(proposal.without_taints(&omitted_taints, criteria));
                    reductions.push((omitted_taints, reason));
                }
            }
            Err(error) => notes.add_note(&proposal, Vec::new(), format!("The impact is unknown: {error}")),
        }
    }
    let results = evaluator.evaluate_proposals(&reduced_proposals).await;
    for ((proposal, (omitted_taints, reason)), result) in reduced_proposals.iter().zip(reductions).zip(results) {
        let safe_impacts = result.ok().filter(|impacts| !impacts.iter().any(FixImpact::is_blocking));
        match safe_impacts.and_then(|impacts| Fix::from_proposal(proposal, impacts)) {
            Some(fix) => {
                fixes.push(fix);
                notes.add_note(proposal, omitted_taints, reason);
            }
            None => notes.add_note(proposal, Vec::new(), reason),
        }
    }
    fixes.extend(notes.to_fixes());
    fixes
}

#[derive(Default)]
struct BlockedFixNotes {
    /// The names of the DaemonSets that share a note, keyed by the omitted taints and the reason.
    names_by_cause: BTreeMap<(Vec<Taint>, String), Vec<String>>,
    /// The names and the reason of each blocked source change that is an alternative to a command.
    alternatives: Vec<(Vec<String>, String)>,
}

impl BlockedFixNotes {
    /// `omitted_taints` is empty if `proposal` gets no fix at all.
    fn add_note(&mut self, proposal: &FixProposal<'_>, omitted_taints: Vec<Taint>, reason: String) {
        let names = proposal.selected_coverages.iter().map(|coverage| coverage.daemon_set.format_qualified_name());
        if matches!(proposal.strategy, FixStrategy::Source { reason: None, .. }) {
            self.alternatives.push((names.collect(), reason));
        } else {
            self.names_by_cause.entry((omitted_taints, reason)).or_default().extend(names);
        }
    }

    fn to_fixes(&self) -> Vec<Fix> {
        let mut descriptions = Vec::new();
        for ((omitted_taints, reason), names) in &self.names_by_cause {
            let names = format_truncated_list(names, 200);
            let taints: Vec<String> = omitted_taints.iter().map(ToString::to_string).collect();
            descriptions.push(if taints.is_empty() {
                format!("There is no command for {names}. {reason}")
            } else {
                let taints = format_truncated_list(&taints, 200);
                format!("There is no command that makes {names} tolerate {taints}. {reason}")
            });
        }
        // The note for a command also applies to the change of the source.
        let explained_names: BTreeSet<&String> = self.names_by_cause.values().flatten().collect();
        for (names, reason) in &self.alternatives {
            if !names.iter().any(|name| explained_names.contains(name)) {
                let names = format_truncated_list(names, 200);
                descriptions.push(format!("The same change in the source of {names} is not safe. {reason}"));
            }
        }
        descriptions.into_iter().map(Fix::from_note).collect()
    }
}

struct FixEvaluator<'a> {
    source: ObjectSource<'a>,
    report: &'a StatusReport,
    can_read_running_pods: bool,
}

impl FixEvaluator<'_> {
    /// Returns the impacts of each of `proposals`, or the message of the read that failed.
    async fn evaluate_proposals(&mut self, proposals: &[FixProposal<'_>]) -> Vec<Result<Vec<FixImpact>, String>> {
        let mut changes = Vec::new();
        for (index, proposal) in proposals.iter().enumerate() {
            changes.extend(proposal.list_new_templates().into_iter().map(|(coverage, after)| (index, coverage, after)));
        }
        let source = self.source;
        let admitted_pods =
            run_requests_concurrently(changes.iter().map(|(_, coverage, _)| source.read_admitted_pod(coverage))).await;
        let mut results: Vec<Result<Vec<FixImpact>, String>> = proposals.iter().map(|_| Ok(Vec::new())).collect();
        let mut evaluations = Vec::new();
        let mut evaluations_by_node: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for ((index, coverage, after), admitted_pod) in changes.iter().zip(admitted_pods) {
            match admitted_pod {
                Ok(admitted_pod) => {
                    let evaluator = start_evaluation(coverage, after, admitted_pod, &self.report.nodes);
                    for node_name in evaluator.iter_undecided_nodes() {
                        evaluations_by_node.entry(node_name.to_owned()).or_default().push(evaluations.len());
                    }
                    evaluations.push((*index, *coverage, evaluator));
                }
                Err(error) => results[*index] = Err(error.to_string()),
            }
        }
        let undecided_nodes = evaluations_by_node.keys().cloned().collect();
        let mut add_pod = |pod: &RunningPod| {
            for index in evaluations_by_node.get(&pod.spec.node_name).into_iter().flatten() {
                if let Some((_, _, evaluator)) = evaluations.get_mut(*index) {
                    evaluator.add_running_pod(pod);
                }
            }
        };
        let read_error = self.visit_running_pods(&undecided_nodes, &mut add_pod).await.err();
        for (index, coverage, evaluator) in evaluations {
            if let Some(error) = &read_error
                && evaluator.iter_undecided_nodes().len() > 0
            {
                results[index] = Err(format!("cannot list the pods on the nodes: {error}"));
            } else if let Ok(impacts) = &mut results[index] {
                impacts.push(FixImpact::from_evaluator(coverage, evaluator));
            }
        }
        results
    }

    /// A missing permission or an invalid input file skips only this check, with one warning.
    async fn visit_running_pods(
        &mut self,
        node_names: &BTreeSet<String>,
        visit: &mut dyn FnMut(&RunningPod),
    ) -> Result<(), SourceError> {
        if !self.can_read_running_pods {
            return Ok(());
        }
        match self.source.visit_node_pods(self.report, node_names, None, &mut |pod| visit(&pod)).await {
            Err(error) if error.as_api_error().is_none_or(ApiError::is_forbidden) => {
                tracing::warn!("fixes are not checked against the other pods on a node: {error}");
                self.can_read_running_pods = false;
                Ok(())
            }
            result => result,
        }
    }
}
