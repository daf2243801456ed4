//! Evaluates the impact of the edit to one target, including the DaemonSets that the target owns.

use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::Value;

use super::{
    find::{MatchedObject, list_owned_objects},
    patch::TargetWriter,
    policy::find_whitelist_violation,
};
use crate::{
    cluster::error::{ApiError, Failure},
    object::{Json, ObjectId, compute_short_digest, kinds::Resource, pod, redact::Redactor},
    scheduling::impact::{Impact, WritePermit, WriteRule},
    targets::{
        edit::{EditInput, TargetEdit, compute_edit},
        location::ListSelector,
        propagation::predict_propagation,
    },
};

/// The sidecar removes from a target only the entries that it has added.
pub const SIDECAR_WRITE_RULE: WriteRule = WriteRule::Sidecar { owns_removed_tolerations: true };

#[derive(Debug, Clone)]
pub struct EditEvaluation {
    /// Identifies the object's content before and after the edit. A status update does not change the digest.
    digest: String,
    /// The impact on the object, followed by the impact on each DaemonSet that inherits the edited setting.
    pub impacts: Vec<Impact>,
}

impl EditEvaluation {
    /// Returns `None` if `rule` blocks any of the impacts.
    pub fn approve_write(&self, rule: WriteRule) -> Option<WritePermit> {
        let permits: Option<Vec<_>> = self.impacts.iter().map(|impact| impact.approve_write(rule)).collect();
        permits?.into_iter().next()
    }

    pub fn iter_blocked_impacts(&self, rule: WriteRule) -> impl Iterator<Item = &Impact> {
        self.impacts.iter().filter(move |impact| impact.approve_write(rule).is_none())
    }
}

/// What is known about the impact of an edit before the patch starts.
#[derive(Debug, Clone)]
pub enum ImpactCheck {
    /// The edit must be evaluated, unless the contained evaluation is for the same edit.
    Required(Option<EditEvaluation>),
    /// The edit adds entries that the owner has reverted, which is never blocked.
    DriftRepair(WritePermit),
    /// A dry run that only validates the entries.
    Skipped,
}

pub(super) enum EditDecision {
    /// Contains no permit for [`ImpactCheck::Skipped`].
    Proceed(Option<WritePermit>, Vec<Impact>),
    Blocked(EditEvaluation),
}

impl TargetWriter<'_> {
    /// Evaluates the request for `matched` without a write, as is required before a policy changes. Returns `None` if
    /// the namespace's whitelist forbids the edit, because neither a patch nor a policy then changes the object.
    pub async fn evaluate_object(
        &self,
        matched: &MatchedObject,
        previous: Option<EditEvaluation>,
    ) -> Result<Option<EditEvaluation>, Failure> {
        let input = EditInput { object: &matched.object, targets: &matched.targets, policies: &[] };
        let planned = compute_edit(input, self.request, &[]);
        let evaluation = async {
            if !planned.added.is_empty()
                && let Some(namespace) = matched.object.get_namespace()
                && find_whitelist_violation(&self.get_whitelist(namespace).await?, &planned.added).is_some()
            {
                return Ok(None);
            }
            self.evaluate_edit(input, &planned, previous).await.map(Some)
        };
        evaluation.await.map_err(|error| build_redacted_failure(&error, &matched.object))
    }

    /// Stores the evaluation in `check`, so that a retry after a conflict can reuse it.
    pub(super) async fn decide_edit(
        &self,
        input: EditInput<'_>,
        planned: &TargetEdit,
        check: &mut ImpactCheck,
    ) -> Result<EditDecision, ApiError> {
        let previous = match check {
            ImpactCheck::Skipped => return Ok(EditDecision::Proceed(None, Vec::new())),
            ImpactCheck::DriftRepair(permit) if planned.removed.is_empty() => {
                return Ok(EditDecision::Proceed(Some(permit.clone()), Vec::new()));
            }
            ImpactCheck::DriftRepair(_) => None,
            ImpactCheck::Required(previous) => previous.take(),
        };
        let evaluation = match previous {
            // A policy has made the evaluated change during a write of the owner.
            Some(previous) if planned.changed_lists.is_empty() && !input.policies.is_empty() => previous,
            previous => self.evaluate_edit(input, planned, previous).await?,
        };
        *check = ImpactCheck::Required(Some(evaluation.clone()));
        Ok(match evaluation.approve_write(self.write_rule) {
            Some(permit) => EditDecision::Proceed(Some(permit), evaluation.impacts),
            None => EditDecision::Blocked(evaluation),
        })
    }

    async fn evaluate_edit(
        &self,
        input: EditInput<'_>,
        planned: &TargetEdit,
        previous: Option<EditEvaluation>,
    ) -> Result<EditEvaluation, ApiError> {
        let EditInput { object, targets, policies } = input;
        let mut after = planned.updated_object.as_ref().unwrap_or(object).clone();
        if planned.updated_object.is_some() {
            for policy in policies {
                policy.simulate_admission(&mut after, object);
            }
        }
        let digest = compute_edit_digest(object, &after);
        if let Some(previous) = previous.filter(|previous| previous.digest == digest) {
            return Ok(previous);
        }
        let id = ObjectId::from_object(object);
        let mut impact = Impact::new(id.clone(), None);
        if pod::has_rollouts(&id) {
            let edits_pod_spec = targets.iter().any(|target| target.location == ListSelector::PodSpec);
            let is_skipped = planned.updated_object.is_none() && !planned.skip_reasons.is_empty();
            let requested = if edits_pod_spec && !is_skipped { &self.request.requested[..] } else { &[] };
            // A packaged sidecar may dry-run pods only under the names that `package` derives from the targets.
            let probe_prefix = match targets.first() {
                Some(target) if self.impact_reader.is_packaged_sidecar() => target.get_probe_prefix(),
                _ => &id.name,
            };
            impact = self.impact_reader.evaluate_update_with_probe(object, &after, requested, probe_prefix).await?;
        }
        let edits_setting = targets.iter().any(|target| target.location != ListSelector::PodSpec);
        let mut owned_impacts = Vec::new();
        if edits_setting && !planned.changed_lists.is_empty() {
            for daemon_set in self.list_owned_daemon_sets(object, &mut impact.skipped_checks).await? {
                if let Some(updated) = predict_propagation(object, planned, &daemon_set) {
                    // No toleration is required to take effect, because the owner decides when to replace its pods.
                    owned_impacts.push(self.impact_reader.evaluate_update(&daemon_set, &updated, &[]).await?);
                }
            }
        }
        Ok(EditEvaluation { digest, impacts: [vec![impact], owned_impacts].concat() })
    }

    async fn list_owned_daemon_sets(
        &self,
        owner: &Value,
        skipped_checks: &mut Vec<String>,
    ) -> Result<Vec<Value>, ApiError> {
        if self.impact_reader.is_packaged_sidecar() {
            return Ok(Vec::new());
        }
        match list_owned_objects(self.api, owner, Resource::from_type::<DaemonSet>()).await {
            Err(error) if error.is_forbidden() => {
                skipped_checks.push(format!("the DaemonSets that inherit an owner's setting are not checked: {error}"));
                Ok(Vec::new())
            }
            result => result,
        }
    }
}

fn compute_edit_digest(before: &Value, after: &Value) -> String {
    let format_content = |object: &Value| {
        let fields = object.iter_fields().filter(|(name, _)| !["metadata", "status"].contains(&name.as_str()));
        Value::Object(fields.map(|(name, value)| (name.clone(), value.clone())).collect()).to_string()
    };
    compute_short_digest(format!("{} {} {}", before.get_metadata("uid"), format_content(before), format_content(after)))
}

pub(super) fn build_redacted_failure(error: &ApiError, object: &Value) -> Failure {
    let mut redactor = Redactor::default();
    redactor.add_sensitive_fields(object);
    Failure::from_api_error(error, &redactor)
}
