//! Evaluates every matched object before the first write, and reports the impacts.

use std::collections::{BTreeMap, BTreeSet};

use super::ChangeSummary;
use crate::{
    cluster::{api::WriteMode, error::Failure, run_requests_concurrently},
    object::ObjectId,
    reconcile::targets::{
        evaluation::EditEvaluation,
        find::MatchedObjects,
        patch::{PatchResult, TargetWriter},
    },
    scheduling::impact::{ExposureCause, Impact, NodeImpact, WriteRule},
    targets::edit::describe_overridden_entry,
};

/// The result of [`TargetWriter::evaluate_object`] for each object.
pub struct ObjectEvaluations(BTreeMap<ObjectId, Result<Option<EditEvaluation>, Failure>>);

impl ObjectEvaluations {
    pub async fn evaluate_objects(writer: &TargetWriter<'_>, matches: &MatchedObjects) -> Self {
        let requests =
            matches.iter().map(async |(id, matched)| (id.clone(), writer.evaluate_object(matched, None).await));
        Self(run_requests_concurrently(requests).await.into_iter().collect())
    }

    pub fn get_evaluation(&self, id: &ObjectId) -> Option<EditEvaluation> {
        self.0.get(id)?.clone().ok()?
    }

    /// An object whose evaluation failed counts as blocked, because its impact is unknown.
    pub fn has_blocked_object(&self, rule: WriteRule) -> bool {
        self.0.values().any(|result| match result {
            Ok(evaluation) => evaluation.as_ref().is_some_and(|evaluation| evaluation.approve_write(rule).is_none()),
            Err(_) => true,
        })
    }

    /// Reports a run that writes nothing, because its policy would also change the blocked objects.
    pub fn report_blocked_run(&self, reporter: &mut ImpactReporter, summary: &mut ChangeSummary) {
        for (id, result) in &self.0 {
            match result {
                Ok(Some(evaluation)) => reporter.report_unwritten_edit(id, evaluation, summary),
                Ok(None) => {}
                Err(failure) => tracing::error!("{id} is skipped: {}", failure.message),
            }
        }
        if self.0.len() > 1 {
            tracing::error!(
                "nothing is written, because an admission policy would also change the skipped objects. To change the \
             other objects, narrow the selection"
            );
        }
    }
}

pub struct ImpactReporter {
    rule: WriteRule,
    mode: WriteMode,
    reported_skipped_checks: BTreeSet<String>,
}

impl ImpactReporter {
    pub fn new(rule: WriteRule, mode: WriteMode) -> Self {
        Self { rule, mode, reported_skipped_checks: BTreeSet::new() }
    }

    /// Logs an error for each impact that blocks the edit of the object `id`.
    pub fn report_unwritten_edit(&mut self, id: &ObjectId, evaluation: &EditEvaluation, summary: &mut ChangeSummary) {
        for impact in &evaluation.impacts {
            self.record_impact(impact, summary);
        }
        for impact in evaluation.iter_blocked_impacts(self.rule) {
            let subject = if impact.id == *id { String::new() } else { format!("it updates {}: ", impact.id) };
            let reasons = impact.describe_blocking_reasons(self.rule);
            tracing::error!("{id} is skipped: {subject}{reasons}. To write the change anyway, pass --force");
        }
    }

    /// Logs the problems of an edit that was written. Returns false if a pod remains unprotected.
    pub fn report_written_edit(&mut self, id: &ObjectId, result: &PatchResult, summary: &mut ChangeSummary) -> bool {
        let is_unprotected = |impact: &NodeImpact| matches!(impact, NodeImpact::Unprotected(_));
        let mut is_protected = true;
        for impact in &result.impacts {
            self.record_impact(impact, summary);
            let id = &impact.id;
            for line in impact.describe_groups(|impact| impact.is_problem() && !is_unprotected(impact)) {
                tracing::warn!("{id}: {line}");
            }
            if let Some(failure) = &impact.startup_failure {
                tracing::warn!("{id}: {failure}");
            }
            for line in impact.describe_groups(is_unprotected) {
                tracing::error!("{id}: {line}");
                is_protected = false;
            }
        }
        // Only the impact on a DaemonSet with pods names the overridden entries.
        let is_time_limit =
            |impact: &NodeImpact| matches!(impact, NodeImpact::Unprotected(ExposureCause::EarlierTimeLimit(_)));
        if !result.impacts.iter().flat_map(|impact| impact.groups.keys()).any(is_time_limit) {
            for entry in &result.edit.overridden {
                tracing::error!("{id}: {}", describe_overridden_entry(entry));
            }
        }
        is_protected && result.edit.overridden.is_empty()
    }

    fn record_impact(&mut self, impact: &Impact, summary: &mut ChangeSummary) {
        for message in &impact.skipped_checks {
            if self.reported_skipped_checks.insert(message.clone()) {
                tracing::warn!("{message}");
            }
        }
        if self.mode == WriteMode::DryRun {
            let lines = impact.describe_groups(|_| true);
            summary.impact_lines.extend(lines.iter().map(|line| format!("{}: {line}", impact.id)));
        }
    }
}
