//! The steps of one run, and the log messages for each object.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ChangeSummary, OutputHandler, TolerateError, TolerateOptions, TolerateOutput,
    impact::{ImpactReporter, ObjectEvaluations},
    owner_warnings::{suggest_owner_fields, warn_about_later_reverts},
    policies::CommandPolicies,
    retention::describe_retention,
    selection::ResolvedTarget,
    verify::{ChangeVerifier, find_daemon_sets},
};
use crate::{
    cluster::{
        api::{Api, WriteMode},
        run_requests_concurrently,
    },
    error::reject,
    object::ObjectId,
    object::redact::Redactor,
    reconcile::impact::{ImpactReader, ReadAccess},
    reconcile::targets::{
        evaluation::ImpactCheck,
        find::{MatchedObject, MatchedObjects, find_matched_objects},
        patch::{PatchOutcome, PatchResult, TargetWriter},
    },
    settings::claim::Claim,
    status::remediation::suggest_sidecar_patch,
};

/// Returns whether every target was found, patched and verified.
pub async fn tolerate_objects(
    api: &Api,
    options: &TolerateOptions,
    handle_output: OutputHandler<'_>,
) -> Result<bool, TolerateError> {
    let is_removal_only = options.request.requested.is_empty();
    let targets = options.selection.resolve_targets(api, is_removal_only).await?;
    let served_targets: Vec<_> =
        targets.iter().filter_map(|resolved| Some((resolved.target.clone(), resolved.resource.clone()?))).collect();
    let mut matches = find_matched_objects(api, &served_targets).await?;
    if is_removal_only {
        options.selection.add_recorded_lists(&mut matches);
    }
    if options.wait.is_some() && !matches.is_empty() && find_daemon_sets(api, &matches).await?.is_empty() {
        reject!("--wait requires a DaemonSet, but no matched object is or owns a DaemonSet");
    }

    suggest_owner_fields(api, options, &matches).await;
    let impact_reader = ImpactReader::new(api.clone(), ReadAccess::Command, Redactor::default(), BTreeSet::new());
    let mut writer = TargetWriter::new(api, &impact_reader, &options.request, options.mode);
    writer.write_rule = options.write_rule;
    let evaluations = ObjectEvaluations::evaluate_objects(&writer, &matches).await;
    let mut summary = ChangeSummary::default();
    let policies = if !options.writes_policies {
        CommandPolicies::default()
    } else if evaluations.has_blocked_object(options.write_rule) {
        // A policy would change a blocked object at its owner's next write. The dry run shows whether one is used.
        let dry_run_writer = writer.with_request(&options.request, WriteMode::DryRun);
        let policies =
            CommandPolicies::write_policies(&dry_run_writer, &targets, &matches, &mut ChangeSummary::default()).await?;
        if policies.is_any_policy_used() {
            evaluations.report_blocked_run(&mut ImpactReporter::new(options.write_rule, options.mode), &mut summary);
            handle_output(TolerateOutput::Changes(summary))?;
            return Ok(false);
        }
        policies
    } else {
        CommandPolicies::write_policies(&writer, &targets, &matches, &mut summary).await?
    };
    let are_all_found = report_missing_targets(api, &targets, &matches, &policies);
    let (patch_results, are_all_patched) =
        patch_objects(&writer, options, &matches, &policies, &evaluations, &mut summary).await;
    handle_output(TolerateOutput::Changes(summary))?;
    warn_about_later_reverts(options, &patch_results, &policies);
    if options.suggests_sidecar_fixes && !options.request.requested.is_empty() {
        for claim in collect_sidecar_claims(&matches).values() {
            let fix = suggest_sidecar_patch(api, &options.command_printer, claim, &options.request.requested).await;
            handle_output(TolerateOutput::Text(fix))?;
        }
    }

    let has_succeeded = are_all_found && are_all_patched;
    if options.mode == WriteMode::DryRun {
        return Ok(has_succeeded);
    }
    let verifier = ChangeVerifier {
        writer: &writer,
        options,
        targets: served_targets,
        matches: &matches,
        policies: &policies,
        patch_results,
        handle_output,
    };
    let wait = if has_succeeded { options.wait.as_ref() } else { None };
    Ok(verifier.verify_changes(wait).await? && has_succeeded)
}

/// The claim of each sidecar that manages one of `matches`, by the UID of its deployer.
fn collect_sidecar_claims(matches: &MatchedObjects) -> BTreeMap<String, Claim> {
    let claims = matches.values().filter_map(|matched| Claim::from_managed_object(&matched.object));
    claims.map(|claim| (claim.uid.clone(), claim)).collect()
}

/// Logs each target without a match. Returns true if at least one target has a match, and no target with
/// `requires_match` is unmatched.
fn report_missing_targets(
    api: &Api,
    targets: &[ResolvedTarget],
    matches: &MatchedObjects,
    policies: &CommandPolicies,
) -> bool {
    let mut are_all_found = true;
    let mut is_any_found = false;
    for ResolvedTarget { target, requires_match, .. } in targets {
        // An entry can be removed from a policy whose objects have been deleted.
        if matches.values().any(|matched| matched.targets.contains(target)) || policies.has_changed_for_target(target) {
            is_any_found = true;
            continue;
        }
        let namespace = target.resolve_namespace(&api.namespace).unwrap_or("any namespace");
        let message = format!("no {} in {namespace} matches {}", target.kind, target.selection);
        if *requires_match {
            tracing::error!("{message}");
            are_all_found = false;
        } else {
            tracing::warn!("{message}");
        }
    }
    are_all_found && is_any_found
}

/// Returns the result for each object with no skipped list, and whether the request has taken full effect on every
/// object. Logs an error for every object on which it has not.
async fn patch_objects(
    writer: &TargetWriter<'_>,
    options: &TolerateOptions,
    matches: &MatchedObjects,
    policies: &CommandPolicies,
    evaluations: &ObjectEvaluations,
    summary: &mut ChangeSummary,
) -> (BTreeMap<ObjectId, PatchResult>, bool) {
    let requests = matches.iter().map(async |(id, matched)| {
        let check = ImpactCheck::Required(evaluations.get_evaluation(id));
        writer.patch_object(matched, &policies.find_covering_policies(id), check).await
    });
    let mut impact_reporter = ImpactReporter::new(options.write_rule, options.mode);
    let mut results = BTreeMap::new();
    let mut are_all_effective = true;
    for ((id, matched), outcome) in matches.iter().zip(run_requests_concurrently(requests).await) {
        let skip_reasons = match outcome {
            Ok(PatchOutcome::Completed(result)) => {
                log_patch_problems(writer.api, options, matched, &result).await;
                are_all_effective &= impact_reporter.report_written_edit(id, &result, summary);
                are_all_effective &= result.edit.retained.is_empty();
                if let Some(changes) = result.edit.format_summary() {
                    summary.lines.push(format!("{id} {changes}"));
                } else if result.edit.skip_reasons.is_empty() {
                    summary.lines.push(format!("{id} unchanged"));
                }
                summary.documents.extend(result.edit.to_patch(&result.before));
                if result.edit.skip_reasons.is_empty() {
                    results.insert(id.clone(), *result);
                    continue;
                }
                result.edit.skip_reasons
            }
            Ok(PatchOutcome::Blocked(evaluation)) => {
                impact_reporter.report_unwritten_edit(id, &evaluation, summary);
                continue;
            }
            Ok(PatchOutcome::Deleted | PatchOutcome::Superseded(_)) => {
                vec!["the object was deleted concurrently".to_owned()]
            }
            Err(failure) => vec![failure.message],
        };
        for reason in skip_reasons {
            tracing::error!("{id} is skipped: {reason}");
        }
    }
    let are_all_patched = are_all_effective && results.len() == matches.len();
    (results, are_all_patched)
}

async fn log_patch_problems(api: &Api, options: &TolerateOptions, matched: &MatchedObject, result: &PatchResult) {
    let id = ObjectId::from_object(&matched.object);
    for (entry, retention) in &result.edit.retained {
        tracing::error!("{id} retains {entry}: {}", describe_retention(api, options, matched, entry, retention).await);
    }
    if result.edit.has_unmatched_field {
        tracing::warn!("{id}: the field path matches nothing; check its spelling");
    }
}
