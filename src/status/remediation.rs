//! Groups the DaemonSets that share a fix, and evaluates each fix.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    evaluation::build_safe_fixes,
    fix::{
        Fix,
        notes::build_notes,
        proposal::FixProposal,
        required_tolerations::RequiredTolerations,
        strategy::{self, FixPlan, FixStrategy},
    },
    fix_inputs::read_fix_inputs,
    model::DaemonSet,
    query::{CoverageCriteria, DaemonSetSelection, StatusQuery},
    report::{Coverage, StatusReport},
    source::{ObjectSource, SourceError},
    view::fixes,
};
use crate::{
    cluster::api::Api, object::ObjectId, settings::claim::Claim, text::CommandPrinter, toleration::Toleration,
};

/// Formats the patch command that adds `desired_tolerations` to the sidecar of `claim`, or the reason that no such
/// command exists.
pub async fn suggest_sidecar_patch(
    api: &Api,
    printer: &CommandPrinter,
    claim: &Claim,
    desired_tolerations: &[Toleration],
) -> String {
    let fix = match ObjectSource::Cluster(api).read_toleration_source(&claim.namespace, &claim.name).await {
        Ok(Some((_, source, _))) => Fix::from_toleration_source(
            &source,
            &RequiredTolerations {
                desired_tolerations: desired_tolerations.to_vec(),
                ..RequiredTolerations::default()
            },
        ),
        result => Fix::from_note(strategy::describe_missing_source(
            claim,
            result.err().map(|error| error.to_string()).as_ref(),
        )),
    };
    fixes::format_detailed_fixes(&[fix], printer).concat()
}

/// The DaemonSets that one change fixes (`selected_coverages`), and all that it may roll out (`affected_daemon_sets`).
struct FixGroup<'a> {
    strategy: FixStrategy,
    selected_coverages: Vec<&'a Coverage>,
    affected_daemon_sets: Vec<Rc<DaemonSet>>,
}

pub async fn suggest_fixes(source: ObjectSource<'_>, report: &StatusReport) -> Vec<Fix> {
    let criteria = &report.query.criteria;
    let mut fixes = Vec::new();
    let mut coverages_to_fix = Vec::new();
    for coverage in &report.coverages {
        let required = RequiredTolerations::from_coverages(&[coverage], &[], &[], criteria);
        fixes.extend(build_notes(coverage, &required));
        if !required.desired_tolerations.is_empty() {
            coverages_to_fix.push((coverage, required));
        }
    }
    let coverages_by_id = report.coverages.iter().map(|coverage| (&coverage.daemon_set.id, coverage)).collect();
    let mut proposals = Vec::new();
    for group in group_by_fix(source, report, &coverages_to_fix).await {
        let FixGroup { strategy, selected_coverages, affected_daemon_sets } = group;
        let mut sibling_ids = Vec::new();
        for daemon_set in &affected_daemon_sets {
            let is_selected = selected_coverages.iter().any(|coverage| coverage.daemon_set.id == daemon_set.id);
            if !is_selected && strategy.may_govern(daemon_set) && !sibling_ids.contains(&&daemon_set.id) {
                sibling_ids.push(&daemon_set.id);
            }
        }
        match collect_sibling_coverages(source, criteria, &coverages_by_id, sibling_ids).await {
            Ok(siblings) => proposals.push(FixProposal::new(strategy, selected_coverages, siblings, criteria)),
            Err(error) => {
                let names: Vec<String> =
                    selected_coverages.iter().map(|coverage| coverage.daemon_set.format_qualified_name()).collect();
                fixes.push(Fix::from_note(format!(
                    "There is no command for {}: it would also roll out DaemonSets that cannot be evaluated: {error}",
                    names.join(", ")
                )));
            }
        }
    }
    fixes.extend(build_safe_fixes(source, report, proposals).await);
    fixes
}

async fn group_by_fix<'a>(
    source: ObjectSource<'_>,
    report: &StatusReport,
    coverages_to_fix: &[(&'a Coverage, RequiredTolerations)],
) -> Vec<FixGroup<'a>> {
    let daemon_sets: Vec<&DaemonSet> = coverages_to_fix.iter().map(|(coverage, _)| &*coverage.daemon_set).collect();
    let inputs = read_fix_inputs(source, report, &daemon_sets).await;
    let mut groups: Vec<FixGroup<'a>> = Vec::new();
    let mut group_indexes = BTreeMap::new();
    for (coverage, required) in coverages_to_fix {
        for FixPlan { strategy, setting_key, affected_daemon_sets } in
            strategy::select_plans(&coverage.daemon_set, required, &inputs)
        {
            let index = setting_key.map_or(groups.len(), |key| *group_indexes.entry(key).or_insert(groups.len()));
            let Some(group) = groups.get_mut(index) else {
                groups.push(FixGroup { strategy, selected_coverages: vec![coverage], affected_daemon_sets });
                continue;
            };
            // A change of the source is the only fix if any of its DaemonSets has no command.
            if matches!(strategy, FixStrategy::Source { reason: Some(_), .. }) {
                group.strategy = strategy;
            }
            group.selected_coverages.push(coverage);
            group.affected_daemon_sets.extend(affected_daemon_sets);
        }
    }
    groups
}

async fn collect_sibling_coverages(
    source: ObjectSource<'_>,
    criteria: &CoverageCriteria,
    coverages_by_id: &BTreeMap<&ObjectId, &Coverage>,
    mut ids: Vec<&ObjectId>,
) -> Result<Vec<Coverage>, SourceError> {
    let mut coverages: Vec<Coverage> = ids.iter().filter_map(|id| coverages_by_id.get(id).copied().cloned()).collect();
    ids.retain(|id| !coverages_by_id.contains_key(id));
    if !ids.is_empty() {
        let criteria =
            CoverageCriteria { ignored_taints: criteria.ignored_taints.clone(), ..CoverageCriteria::default() };
        let selection = DaemonSetSelection::ByName(ids.into_iter().cloned().collect());
        let mut sibling_report = source.build_report(&StatusQuery { selection, namespace: None, criteria }).await?;
        source.add_rejection_causes(&mut sibling_report).await;
        coverages.extend(sibling_report.coverages);
    }
    Ok(coverages)
}
