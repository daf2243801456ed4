//! Synchronizes this sidecar's admission policies. Policies are not watched. They are written before each patch of an
//! object that supports a policy, so a deleted policy is detected when an object loses its tolerations.

use std::collections::BTreeSet;

use super::deferral::{EvaluationResult, PendingEdit, evaluate_pending_edits};
use crate::{
    cluster::{
        discovery,
        error::{ApiError, Failure},
    },
    controller::{context::ControllerContext, queue::Task, reporter::Topic},
    object::ObjectId,
    reconcile::targets::{
        patch::TargetWriter,
        policy::{PolicyChange, describe_policy_changes},
        policy_set::{DesiredPolicies, PolicySetResult},
    },
    serve::events::EventReason,
    settings::claim::Claim,
    targets::{policy::Policy, policy_set::PolicySet},
};

#[derive(Debug, Default)]
pub struct PolicyTracker {
    policies: PolicySet,
    pub has_failed: bool,
    /// One line for each changed policy, for the summary of a single pass.
    pub summary_lines: Vec<String>,
}

#[derive(Default)]
pub struct PolicySyncResult {
    pub policies: PolicySet,
    /// For each written or pruned policy, the changes to it and to its binding.
    pub changes: Vec<Vec<PolicyChange>>,
    /// The evaluation of each pending edit, which preceded the writes.
    pub evaluations: Vec<(ObjectId, EvaluationResult)>,
    /// The indices of the targets that are not listed, or whose policy write failed with a transient error. Their
    /// previous state is retained.
    indeterminate_indices: Vec<usize>,
    last_error: Option<ApiError>,
}

/// Evaluates `pending_edits`, writes `desired`, and then deletes this deployer's other policies. The policy of a target
/// that is not in `listed_indices` is unchanged, because its impact is unknown.
pub async fn sync_policies(
    writer: &TargetWriter<'_>,
    mut desired: DesiredPolicies,
    pending_edits: &[PendingEdit],
    listed_indices: &BTreeSet<usize>,
) -> PolicySyncResult {
    let api_version = match discovery::find_policy_version(writer.api).await {
        Ok(Some(api_version)) => api_version,
        Ok(None) => return PolicySyncResult::default(),
        Err(error) => {
            let indeterminate_indices = desired.keys().copied().collect();
            return PolicySyncResult { indeterminate_indices, last_error: Some(error), ..PolicySyncResult::default() };
        }
    };
    let unlisted: DesiredPolicies = desired.extract_if(.., |index, _| !listed_indices.contains(index)).collect();
    let evaluations = evaluate_pending_edits(writer, pending_edits, &mut desired).await;
    let PolicySetResult { policies, changes, mut errors } = writer.ensure_policies(api_version, &desired).await;
    for index in unlisted.into_keys() {
        errors.insert(index, ApiError::CheckUnavailable("the target's objects have not been listed".to_owned()));
    }
    let mut result = PolicySyncResult { policies, changes, evaluations, ..PolicySyncResult::default() };
    for (index, error) in errors {
        if error.is_transient() {
            result.indeterminate_indices.push(index);
        }
        result.last_error = Some(error);
    }
    // Skip pruning after an error: an edited target's previous policy must be retained until the new policy exists.
    if result.last_error.is_some() {
        return result;
    }
    let retained = desired.values().map(|desired| &desired.policy).chain(result.policies.iter_policies());
    let retained_names: BTreeSet<String> = retained.map(|policy| policy.name.clone()).collect();
    match writer.prune_policies(api_version, &retained_names).await {
        Ok(deleted) => result.changes.extend(deleted),
        Err(error) if error.is_permission_denied() && desired.is_empty() => {}
        Err(error) => result.last_error = Some(error),
    }
    result
}

impl PolicyTracker {
    /// Returns whether the state of any policy has changed.
    pub fn handle_sync_result(&mut self, result: PolicySyncResult, context: &mut ControllerContext) -> bool {
        let PolicySyncResult { mut policies, changes, indeterminate_indices, last_error, .. } = result;
        for line in changes.iter().filter_map(|changes| describe_policy_changes(changes)) {
            context.reporter.emit_event(EventReason::Applied, line.clone());
            if context.mode.is_single_pass() {
                self.summary_lines.push(line);
            }
        }
        let mut failure = None;
        match last_error {
            None => context.reporter.clear_topic(&Topic::Policies),
            // The permission to write policies is optional.
            Some(error) if error.is_permission_denied() => {
                context.reporter.log_info(Topic::Policies, &format!("skipping admission policies: {error}"));
            }
            Some(error) => {
                let failure =
                    failure.insert(Failure { message: error.to_string(), is_rejected: !error.is_transient() });
                context.reporter.report_failure(Topic::Policies, "a target's admission policy", failure);
            }
        }
        context.handle_attempt_result(Task::SyncPolicies, failure.as_ref());
        self.has_failed = failure.is_some();
        for index in indeterminate_indices {
            if let Some(state) = self.policies.states.get(&index) {
                policies.states.insert(index, state.clone());
            }
        }
        let has_changed = self.policies != policies;
        self.policies = policies;
        has_changed
    }

    pub fn find_covering_policies(&self, id: &ObjectId, target_indices: &BTreeSet<usize>) -> Vec<Policy> {
        self.policies.find_covering_policies(id, target_indices)
    }

    pub fn find_superseding_claim(&self, target_indices: &BTreeSet<usize>) -> Option<&Claim> {
        self.policies.find_superseding_claim(target_indices)
    }

    pub fn has_superseded_policy(&self) -> bool {
        self.policies.iter_superseding_claims().next().is_some()
    }
}
