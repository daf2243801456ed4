//! Patches tolerations into an object that another controller manages, without overwriting concurrent edits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::{apps::v1 as apps, core::v1::Namespace};
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{
    evaluation::{EditDecision, EditEvaluation, ImpactCheck, SIDECAR_WRITE_RULE, build_redacted_failure},
    find::{MatchedObject, list_owned_objects},
    policy::find_whitelist_violation,
    requests::{patch_with_conflict_check, restore_field_managers},
};
use crate::{
    cluster::{
        api::{Api, ObjectApi, WriteMode},
        error::{ApiError, Failure},
        inputs,
        retry::{Attempt, retry_on_conflict},
        run_requests_concurrently,
        watch::ListScope,
    },
    object::{Json, ObjectId, kinds::Resource},
    plan::ownership::ClusterOwner,
    reconcile::impact::ImpactReader,
    scheduling::impact::{Impact, WritePermit, WriteRule},
    settings::claim::{Claim, ClaimPrecedence},
    targets::{
        added::AddedTolerations,
        admitted::AdmittedEntry,
        edit::{EditInput, TargetEdit, compute_edit, contains_ignoring_seconds, format_tolerations},
        initial_entries,
        location::ListSelector,
        policy::{Policy, get_pod_tolerations},
        request::TolerationRequest,
        retention::EntryRetention,
        whitelist::Whitelist,
    },
    toleration::Toleration,
};

/// An API server reloads its policies once a second. After this timeout, the object is patched without the policy.
const ACTIVATION_TIMEOUT: Duration = Duration::from_secs(15);
const ACTIVATION_INTERVAL: Duration = Duration::from_millis(100);

pub enum PatchOutcome {
    Completed(Box<PatchResult>),
    /// The impact of the edit blocks the write.
    Blocked(EditEvaluation),
    Superseded(Box<Claim>),
    /// The object was deleted concurrently. A target is never created.
    Deleted,
}

pub struct PatchResult {
    pub edit: TargetEdit,
    pub before: Value,
    /// The object after the write or the dry run. `None` if no write was required.
    pub after: Option<Value>,
    /// Whether policies add every requested entry, so that the owner cannot remove any.
    pub is_enforced_by_policy: bool,
    /// Empty if the edit was not evaluated.
    pub impacts: Vec<Impact>,
}

impl PatchResult {
    fn from_unwritten_edit(edit: TargetEdit, object: &Value) -> Self {
        Self { edit, before: object.clone(), after: None, is_enforced_by_policy: false, impacts: Vec::new() }
    }
}

/// Applies one request to objects and to [policies](super::policy).
#[derive(Clone)]
pub struct TargetWriter<'a> {
    pub api: &'a Api,
    pub impact_reader: &'a ImpactReader,
    pub request: &'a TolerationRequest,
    pub mode: WriteMode,
    pub write_rule: WriteRule,
    /// Owns the policies, so that an uninstall deletes them.
    pub cluster_owner: ClusterOwner,
    whitelist_cache: Arc<Mutex<BTreeMap<String, Whitelist>>>,
    /// The time at which the first object started to wait for policy activation.
    activation_wait_start: Arc<std::sync::OnceLock<Instant>>,
}

impl<'a> TargetWriter<'a> {
    pub fn new(api: &'a Api, impact_reader: &'a ImpactReader, request: &'a TolerationRequest, mode: WriteMode) -> Self {
        Self {
            api,
            impact_reader,
            request,
            mode,
            write_rule: if request.deployer.is_some() { SIDECAR_WRITE_RULE } else { WriteRule::Command },
            cluster_owner: ClusterOwner::None,
            whitelist_cache: Arc::default(),
            activation_wait_start: Arc::default(),
        }
    }

    /// Returns a copy of this writer with a different `request` and `mode`. The copy shares the caches.
    pub fn with_request<'b>(&self, request: &'b TolerationRequest, mode: WriteMode) -> TargetWriter<'b>
    where
        'a: 'b,
    {
        TargetWriter { request, mode, ..self.clone() }
    }

    /// Patches all lists of `matched` in one request, so that its pods restart once. `policies` are the policies that
    /// select the object.
    pub async fn patch_object(
        &self,
        matched: &MatchedObject,
        policies: &[Policy],
        mut check: ImpactCheck,
    ) -> Result<PatchOutcome, Failure> {
        let object_api = self.api.to_object_api(&matched.resource, &ObjectId::from_object(&matched.object));
        let mut object = matched.object.clone();
        let result = retry_on_conflict(async || {
            let input = EditInput { object: &object, targets: &matched.targets, policies };
            match self.try_patch_object(&object_api, input, &mut check).await {
                Err(error) if error.is_conflict() || error.is_not_found() => {}
                other => return other.map(Attempt::Done),
            }
            let Some(current) = object_api.get_object().await? else {
                return Ok(Attempt::Done(Ok(PatchOutcome::Deleted)));
            };
            object = current;
            Ok(Attempt::Retry)
        });
        result.await.unwrap_or_else(|error| Err(build_redacted_failure(&error, &object)))
    }

    async fn try_patch_object(
        &self,
        object_api: &ObjectApi<'_>,
        input: EditInput<'_>,
        check: &mut ImpactCheck,
    ) -> Result<Result<PatchOutcome, Failure>, ApiError> {
        let object = input.object;
        if let Some(claim) = self
            .find_superseding_claim(AddedTolerations::from_object(object).deployers.remove(self.request.get_writer()))
            .await?
        {
            return Ok(Ok(PatchOutcome::Superseded(claim)));
        }
        let mut planned = compute_edit(input, self.request, &[]);
        let mut policies = input.policies.to_vec();
        if !planned.added.is_empty()
            && let Some(namespace) = object.get_namespace()
        {
            let whitelist = self.get_whitelist(namespace).await?;
            if let Some(reason) = find_whitelist_violation(&whitelist, &planned.added) {
                let edit = TargetEdit { skip_reasons: vec![reason], ..TargetEdit::default() };
                let result = PatchResult::from_unwritten_edit(edit, object);
                return Ok(Ok(PatchOutcome::Completed(Box::new(result))));
            }
            // A policy for all namespaces does not mutate objects in a namespace with a whitelist.
            policies.retain(|policy| policy.namespace.is_some() || whitelist.is_empty());
        }
        planned = compute_edit(EditInput { policies: &policies, ..input }, self.request, &[]);
        let (permit, impacts) =
            match self.decide_edit(EditInput { policies: &policies, ..input }, &planned, check).await? {
                EditDecision::Proceed(permit, impacts) => (permit, impacts),
                EditDecision::Blocked(evaluation) => return Ok(Ok(PatchOutcome::Blocked(evaluation))),
            };
        let mut dry_run_response = None;
        if self.mode == WriteMode::Write
            && !policies.is_empty()
            && let Some(sent) = &planned.updated_object
        {
            dry_run_response = self.wait_for_policy_activation(object_api, object, sent, &policies).await?;
            if dry_run_response.is_none() {
                tracing::warn!(
                    "{} is patched directly: its policy was not active after {ACTIVATION_TIMEOUT:?}",
                    ObjectId::from_object(object)
                );
                policies.clear();
                planned = compute_edit(EditInput { policies: &[], ..input }, self.request, &[]);
            }
        }
        // A removal that a policy reverts would still change the list's field manager and the tracking annotation.
        if !planned.removed.is_empty()
            && let Some(sent) = &planned.updated_object
        {
            if dry_run_response.is_none() && self.request.deployer.is_none() {
                dry_run_response =
                    Some(patch_with_conflict_check(object_api, object, sent, WriteMode::DryRun, None).await?);
            }
            let mut reapplied =
                dry_run_response.map_or_default(|response| find_reapplied_entries(&planned, &response, &policies));
            reapplied.retain(|entry| self.request.can_remove_for_writer(entry.get_writer(), entry.deployer.as_ref()));
            if !reapplied.is_empty() {
                return Ok(self
                    .reject_removal(object, reapplied)
                    .map(|result| PatchOutcome::Completed(Box::new(result))));
            }
        }
        let input = EditInput { policies: &policies, ..input };
        // The API server silently drops a misspelled field, and the annotation would then record nonexistent entries.
        let creates_field = input.targets.iter().any(|target| matches!(target.location, ListSelector::Field(_)))
            && planned.changed_lists.iter().any(|(_, is_new)| *is_new);
        if creates_field && let Some(sent) = &planned.updated_object {
            let dropped = find_unpersisted_lists(
                &planned,
                &patch_with_conflict_check(object_api, object, sent, WriteMode::DryRun, None).await?,
            );
            planned = compute_edit(input, self.request, &dropped);
        }
        if !planned.uninitialized_lists.is_empty() {
            let suggestions = self.describe_initial_list_options(object).await;
            planned
                .skip_reasons
                .extend(planned.uninitialized_lists.iter().map(|list| format!("{list}: {suggestions}")));
        }
        let result = self.send_patch(object_api, input, planned, permit.as_ref()).await?;
        Ok(result.map(|result| PatchOutcome::Completed(Box::new(PatchResult { impacts, ..result }))))
    }

    async fn send_patch(
        &self,
        object_api: &ObjectApi<'_>,
        input: EditInput<'_>,
        mut edit: TargetEdit,
        permit: Option<&WritePermit>,
    ) -> Result<Result<PatchResult, Failure>, ApiError> {
        let EditInput { object, policies, .. } = input;
        let is_enforced =
            |entry| policies.iter().any(|policy| contains_ignoring_seconds(&policy.record.tolerations, entry));
        let is_enforced_by_policy = !policies.is_empty() && self.request.requested.iter().all(is_enforced);
        let Some(mut sent) = edit.updated_object.clone() else {
            return Ok(Ok(PatchResult { is_enforced_by_policy, ..PatchResult::from_unwritten_edit(edit, object) }));
        };
        let mut stored = patch_with_conflict_check(object_api, object, &sent, self.mode, permit).await?;
        if !edit.moved.is_empty() {
            let id = ObjectId::from_object(object);
            let entries = format_tolerations(&edit.moved);
            tracing::warn!(
                "{id}: the list item with {entries} has changed or moved; its entries are no longer tracked"
            );
        }
        for list in find_unpersisted_lists(&edit, &stored) {
            edit.skip_reasons
                .push(format!("{list}: the API server did not persist the change; check for a mutating webhook"));
        }
        if self.mode == WriteMode::Write && !policies.is_empty() {
            // A concurrent run may have removed one of the other entries from a policy.
            let stored_tolerations = get_pod_tolerations(&stored);
            let is_in_policy =
                |entry: &Toleration| policies.iter().any(|policy| policy.record.tolerations.contains(entry));
            edit.added.retain(|entry| {
                self.request.requested.contains(entry) || stored_tolerations.contains(entry) || !is_in_policy(entry)
            });
        }
        let reapplied = find_reapplied_entries(&edit, &stored, policies);
        match self.mode {
            WriteMode::Write => stored = restore_field_managers(object_api, stored, object, &edit).await?,
            // The response reflects the policies from before this dry run.
            WriteMode::DryRun if !policies.is_empty() => {
                for policy in policies {
                    policy.simulate_admission(&mut sent, object);
                }
                stored = sent;
            }
            WriteMode::DryRun => {}
        }
        if self.request.deployer.is_some() && reapplied.iter().any(|entry| entry.is_written_for(self.request)) {
            return Ok(self.reject_removal(object, reapplied));
        }
        edit.removed.retain(|entry| !reapplied.iter().any(|admitted| admitted.toleration == *entry));
        edit.retained.extend(reapplied.into_iter().map(build_policy_retention));
        Ok(Ok(PatchResult {
            edit,
            before: object.clone(),
            after: Some(stored),
            is_enforced_by_policy,
            impacts: Vec::new(),
        }))
    }

    /// Reports that a policy adds `reapplied` again. For a sidecar the failure is transient, because the sidecar is
    /// about to update that policy too.
    fn reject_removal(&self, object: &Value, reapplied: Vec<AdmittedEntry>) -> Result<PatchResult, Failure> {
        if self.request.deployer.is_some()
            && let Some(AdmittedEntry { policy, toleration, .. }) = reapplied.first()
        {
            return Err(Failure {
                message: format!("the policy {policy} adds {toleration} again"),
                is_rejected: false,
            });
        }
        let skip_reasons = vec!["a policy would revert the removal".to_owned()];
        let edit = TargetEdit {
            skip_reasons,
            retained: reapplied.into_iter().map(build_policy_retention).collect(),
            ..TargetEdit::default()
        };
        Ok(PatchResult::from_unwritten_edit(edit, object))
    }

    /// Returns `claim` if it belongs to a newer deployer that supersedes this sidecar's deployer.
    pub(super) async fn find_superseding_claim(&self, claim: Option<Claim>) -> Result<Option<Box<Claim>>, ApiError> {
        let Some((identity, claim)) = self.request.deployer.as_ref().zip(claim) else { return Ok(None) };
        // An installation with another lineage migrates to its own annotations and policy when it reads this sidecar's
        // claim.
        let is_other_lineage = claim.lineage != identity.claim.lineage && !identity.is_same_installation(&claim);
        let is_superseding = identity.compare_claim(&claim) == ClaimPrecedence::Newer
            && !is_other_lineage
            && !inputs::is_claim_expired(self.api, identity, &claim).await?;
        Ok(is_superseding.then(|| Box::new(claim)))
    }

    /// Repeats a dry-run patch until the response shows that the API server has loaded `policies`. Returns that
    /// response, or `None` after [`ACTIVATION_TIMEOUT`].
    async fn wait_for_policy_activation(
        &self,
        object_api: &ObjectApi<'_>,
        object: &Value,
        sent: &Value,
        policies: &[Policy],
    ) -> Result<Option<Value>, ApiError> {
        let deadline = *self.activation_wait_start.get_or_init(Instant::now) + ACTIVATION_TIMEOUT;
        loop {
            let response = patch_with_conflict_check(object_api, object, sent, WriteMode::DryRun, None).await?;
            let is_in_effect = policies.iter().all(|policy| policy.is_in_effect(self.request, sent, &response));
            if is_in_effect || Instant::now() > deadline {
                return Ok(is_in_effect.then_some(response));
            }
            sleep(ACTIVATION_INTERVAL).await;
        }
    }

    pub(super) async fn get_whitelist(&self, namespace: &str) -> Result<Whitelist, ApiError> {
        // The deployer's pod already has the requested tolerations, so the deployer's namespace allows them.
        if self.request.deployer.as_ref().is_some_and(|identity| identity.claim.namespace == namespace) {
            return Ok(Whitelist::default());
        }
        let mut cache = self.whitelist_cache.lock().await;
        if let Some(whitelist) = cache.get(namespace) {
            return Ok(whitelist.clone());
        }
        let resource = Resource::from_type::<Namespace>();
        let whitelist = match self.api.to_object_api(&resource, &resource.build_id("", namespace)).get_object().await {
            Err(error) if error.is_forbidden() => {
                // For a sidecar this permission is optional, and the message would repeat with each write.
                if self.request.deployer.is_none() {
                    tracing::info!("cannot read the tolerationsWhitelist of namespace {namespace}: {error}");
                }
                Whitelist::default()
            }
            result => Whitelist::from_namespace(&result?.unwrap_or_default()),
        };
        cache.insert(namespace.to_owned(), whitelist.clone());
        Ok(whitelist)
    }

    /// The result is only part of a message, so failed list requests are ignored.
    async fn describe_initial_list_options(&self, object: &Value) -> String {
        let get_daemon_set_resource = Resource::from_type::<apps::DaemonSet>;
        let kinds = [
            get_daemon_set_resource(),
            Resource::from_type::<apps::Deployment>(),
            Resource::from_type::<apps::StatefulSet>(),
        ];
        let owned =
            run_requests_concurrently(kinds.map(|resource| list_owned_objects(self.api, object, resource))).await;
        let mut workloads: Vec<Value> = owned.into_iter().flatten().flatten().collect();
        let are_owned = !workloads.is_empty();
        if !are_owned && object.get_namespace().is_some() {
            workloads = self
                .api
                .list_objects(&ListScope::new(get_daemon_set_resource(), object.get_namespace()))
                .await
                .unwrap_or_default();
        }
        initial_entries::format_initial_entry_suggestions(&workloads, are_owned, self.request.deployer.is_some())
    }
}

/// The entries that `edit` removes, and that a policy other than `own_policies` has added to `response` again.
fn find_reapplied_entries(edit: &TargetEdit, response: &Value, own_policies: &[Policy]) -> Vec<AdmittedEntry> {
    let mut reapplied =
        AdmittedEntry::list_added_by_admission(edit.updated_object.as_ref().unwrap_or(response), response);
    reapplied.retain(|entry| {
        edit.removed.contains(&entry.toleration) && !own_policies.iter().any(|policy| policy.name == entry.policy)
    });
    reapplied
}

fn build_policy_retention(admitted: AdmittedEntry) -> (Toleration, EntryRetention) {
    (admitted.toleration.clone(), EntryRetention::ByPolicy(Box::new(admitted)))
}

/// Returns the names of the lists in the response `stored` that are missing an entry of the request.
fn find_unpersisted_lists(planned: &TargetEdit, stored: &Value) -> Vec<String> {
    let sent = planned.updated_object.as_ref().unwrap_or(stored);
    let unpersisted = planned.changed_lists.iter().filter(|(list, _)| {
        let stored_tolerations = list.read_tolerations(stored).unwrap_or_default();
        list.read_tolerations(sent)
            .unwrap_or_default()
            .iter()
            .any(|entry| !contains_ignoring_seconds(&stored_tolerations, entry))
    });
    unpersisted.map(|(list, _)| list.name.clone()).collect()
}
