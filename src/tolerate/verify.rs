//! The steps after the writes: polling for an owner that reverts them, and `--wait`.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use futures::future::{Either, select};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    ChangeSummary, FORGET_HINT, OutputHandler, TolerateError, TolerateOptions, TolerateOutput, WaitOptions,
    policies::CommandPolicies,
};
use crate::{
    cluster::{api::Api, error::ApiError},
    object::{Json, ObjectId, kinds::Resource},
    reconcile::targets::{
        find::{MatchedObject, MatchedObjects, list_owned_objects},
        patch::{PatchResult, TargetWriter},
        revert_detector::{DetectedReverts, REVERT_DETECTION_TIMEOUT, REVERT_POLL_INTERVAL, RevertDetector},
    },
    status::{
        output::ReportFormat,
        query::{DaemonSetSelection, StatusQuery},
        report::StatusReport,
        view::table,
        wait::{Deadline, format_wait_report, wait_for_coverage},
    },
    targets::{
        Target,
        edit::contains_ignoring_seconds,
        owner::{RECREATES_MESSAGE, format_revert_message},
        policy::get_pod_tolerations,
        whitelist::is_superset,
    },
    toleration::Toleration,
};

/// The interval at which `--wait` polls for reverts.
const WAIT_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct ChangeVerifier<'a> {
    pub writer: &'a TargetWriter<'a>,
    pub options: &'a TolerateOptions,
    pub targets: Vec<(Target, Resource)>,
    pub matches: &'a MatchedObjects,
    pub policies: &'a CommandPolicies,
    pub patch_results: BTreeMap<ObjectId, PatchResult>,
    pub handle_output: OutputHandler<'a>,
}

/// Returns the DaemonSets in `matches`, and the DaemonSets that the other objects in `matches` own.
pub async fn find_daemon_sets(api: &Api, matches: &MatchedObjects) -> Result<Vec<ObjectId>, ApiError> {
    let mut ids = BTreeSet::new();
    for (id, matched) in matches {
        if id.is_kind("apps", "DaemonSet") {
            ids.insert(id.clone());
        } else {
            let owned = list_owned_objects(api, &matched.object, Resource::from_type::<DaemonSet>()).await?;
            ids.extend(owned.iter().map(ObjectId::from_object));
        }
    }
    Ok(ids.into_iter().collect())
}

impl ChangeVerifier<'_> {
    /// Returns whether no change was reverted and, with `wait`, whether the DaemonSets meet its criteria.
    pub async fn verify_changes(&self, wait: Option<&WaitOptions>) -> Result<bool, TolerateError> {
        let start = Instant::now();
        let detector = self.build_revert_detector();
        let default_period = self.is_revert_possible().then_some(REVERT_DETECTION_TIMEOUT);
        if let Some(period) = self.options.verify_period.or(default_period) {
            let reverts = detector.poll_for_reverts(period, REVERT_POLL_INTERVAL).await?;
            if !self.handle_reverts(detector.clone(), reverts, start + period).await? {
                return Ok(false);
            }
        }
        let Some(wait) = wait else { return Ok(true) };

        let rollout = pin!(self.wait_for_rollout(wait, start + wait.timeout));
        let (report, reverts) = match select(rollout, pin!(wait_for_revert(&detector))).await {
            Either::Left((report, _)) => (report?, detector.detect_reverts().await?),
            Either::Right((reverts, _)) => (None, reverts),
        };
        if !self.handle_reverts(detector.clone(), reverts, Instant::now() + REVERT_DETECTION_TIMEOUT).await? {
            return Ok(false);
        }
        let Some(report) = report else { return Ok(false) };
        let text = if report.is_healthy() {
            table::render_tables(&report)
        } else {
            format_wait_report(self.writer.api, &report, ReportFormat::Tables, &self.options.command_printer).await
        };
        (self.handle_output)(TolerateOutput::Text(format!("\n{text}")))?;
        Ok(report.is_healthy())
    }

    fn build_revert_detector(&self) -> RevertDetector {
        let mut patched_objects = BTreeMap::new();
        for (id, result) in &self.patch_results {
            let is_covered =
                self.policies.find_covering_policies(id).iter().any(|policy| !policy.record.tolerations.is_empty());
            let uid = result.before.get_metadata("uid").as_text();
            patched_objects.insert(id.clone(), is_covered.then(|| uid.to_owned()));
        }
        RevertDetector {
            api: self.writer.api.clone(),
            request: self.writer.request.clone(),
            targets: self.targets.clone(),
            patched_objects,
        }
    }

    /// Whether a toleration was added. An object without a known owner may still have a controller that reverts that.
    fn is_revert_possible(&self) -> bool {
        // If the objects already had the entries, no patch has waited for the new policy to take effect.
        let has_new_policy = !self.writer.request.requested.is_empty()
            && self.targets.iter().any(|(target, _)| self.policies.has_changed_for_target(target));
        has_new_policy
            || self.patch_results.iter().any(|(id, result)| !result.edit.added.is_empty() && !id.is_job_or_pod())
    }

    /// Logs `reverts`, and excludes the recreated objects from their policies. After a revert, polls the other objects
    /// that a policy selects until `deadline`, because a slower owner may also recreate its object. Returns true if
    /// nothing was reverted.
    async fn handle_reverts(
        &self,
        mut detector: RevertDetector,
        mut reverts: DetectedReverts,
        deadline: Instant,
    ) -> Result<bool, TolerateError> {
        let is_retained = !reverts.has_reverts();
        loop {
            log_reverts(&reverts);
            let lines = self.policies.exclude_objects(self.writer, &reverts.recreated_objects).await?;
            (self.handle_output)(TolerateOutput::Changes(ChangeSummary { lines, ..ChangeSummary::default() }))?;
            detector.retain_unverified_objects(&reverts);
            if detector.patched_objects.is_empty() {
                return Ok(is_retained);
            }
            let period = deadline.saturating_duration_since(Instant::now());
            reverts = detector.poll_for_reverts(period, REVERT_POLL_INTERVAL).await?;
        }
    }

    /// Returns `None` if an owner has not propagated its setting by `deadline`.
    async fn wait_for_rollout(
        &self,
        wait: &WaitOptions,
        deadline: Instant,
    ) -> Result<Option<StatusReport>, TolerateError> {
        if !self.wait_for_propagation(deadline).await? {
            return Ok(None);
        }
        let api = self.writer.api;
        let remaining = deadline.saturating_duration_since(Instant::now());
        let timeout = Duration::from_secs(remaining.as_secs() + 1).min(wait.timeout);
        let selection = DaemonSetSelection::ByName(find_daemon_sets(api, self.matches).await?);
        let query = StatusQuery { selection, namespace: None, criteria: wait.criteria.clone() };
        Ok(Some(wait_for_coverage(api, query, Deadline::from_timeout(timeout)).await?))
    }

    /// Waits until each owner has propagated the tolerations to its DaemonSets, whose status until then shows the
    /// previous rollout as complete. Returns false at `deadline`.
    async fn wait_for_propagation(&self, deadline: Instant) -> Result<bool, ApiError> {
        for (id, matched) in self.matches.iter().filter(|(id, _)| !id.is_kind("apps", "DaemonSet")) {
            loop {
                let owned =
                    list_owned_objects(self.writer.api, &matched.object, Resource::from_type::<DaemonSet>()).await?;
                if is_propagated(&self.writer.request.requested, &owned) {
                    break;
                }
                if Instant::now() >= deadline {
                    tracing::error!("timed out waiting for {id} to propagate the tolerations to its DaemonSets");
                    return Ok(false);
                }
                sleep(REVERT_POLL_INTERVAL).await;
            }
        }
        Ok(true)
    }
}

/// Whether any of `daemon_sets` has the `requested` entries, or all of them already tolerate a superset. A single
/// DaemonSet is sufficient, because an owner's setting may apply to only one of its DaemonSets.
fn is_propagated(requested: &[Toleration], daemon_sets: &[Value]) -> bool {
    let lists: Vec<Vec<Toleration>> = daemon_sets.iter().map(get_pod_tolerations).collect();
    let is_covered = |list: &[Toleration], entry: &Toleration| {
        contains_ignoring_seconds(list, entry)
            || list.iter().any(|present| is_superset(&present.to_value(), &entry.to_value()))
    };
    lists.iter().any(|list| requested.iter().all(|entry| contains_ignoring_seconds(list, entry)))
        || lists.iter().all(|list| requested.iter().all(|entry| is_covered(list, entry)))
}

/// Ignores failed requests: the concurrent wait for the rollout reports an unreachable cluster.
async fn wait_for_revert(detector: &RevertDetector) -> DetectedReverts {
    loop {
        if let Ok(reverts) = detector.poll_for_reverts(REVERT_DETECTION_TIMEOUT, WAIT_POLL_INTERVAL).await
            && reverts.has_reverts()
        {
            return reverts;
        }
    }
}

fn log_reverts(reverts: &DetectedReverts) {
    for (objects, action) in
        [(&reverts.reverted_objects, "has reverted the change"), (&reverts.recreated_objects, RECREATES_MESSAGE)]
    {
        for MatchedObject { object, .. } in objects {
            let id = ObjectId::from_object(object);
            let cause = format_revert_message(object, action);
            tracing::error!("{id} does not retain the toleration: {cause}. {FORGET_HINT}");
        }
    }
    for id in &reverts.absent_ids {
        tracing::warn!("{id} was deleted after the patch, or no longer matches the selector");
    }
}
