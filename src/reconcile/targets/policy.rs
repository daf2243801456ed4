//! Writes the admission policy for one target, and deletes the policy when its last toleration is removed.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    evaluation::ImpactCheck,
    find::MatchedObject,
    patch::{PatchOutcome, TargetWriter},
};
use crate::{
    cluster::{
        api::{Api, CREATE_ONLY_RESOURCE_VERSION, WriteMode},
        error::ApiError,
        inputs,
        retry::{Attempt, retry_on_conflict},
        run_requests_concurrently,
        watch::ListScope,
    },
    object::{Json, ObjectId, keys, owner::OwnerReference},
    plan::ownership::ClusterOwner,
    reconcile::Transition,
    targets::{
        ObjectSelection,
        added::COMMAND_WRITER,
        edit::{find_skip_reason, format_tolerations},
        insertion::is_entry_redundant,
        policy,
        policy::{Policy, PolicyRecord, get_pod_tolerations},
        policy_set::PolicyState,
        request::TolerationRequest,
        whitelist::{self, Whitelist},
    },
    toleration::Toleration,
};

/// Lists the policies that `tolerate` has written.
pub async fn list_command_policies(api: &Api, api_version: &str) -> Result<Vec<Value>, ApiError> {
    let [policies, _] = policy::build_policy_resources(api_version);
    api.list_objects(
        &ListScope::new(policies, None).with_label_selector(&format!("{}={COMMAND_WRITER}", keys::WRITER_LABEL)),
    )
    .await
}

pub type PolicyChange = (ObjectId, Transition);

/// Returns a subset of `covered` that results in the same decisions about `policy`, to limit the memory usage of parsed
/// objects.
pub fn select_sample_objects(
    policy: &Policy,
    request: &TolerationRequest,
    covered: impl Iterator<Item = MatchedObject>,
) -> Vec<MatchedObject> {
    let mut sampled_keys = BTreeSet::new();
    let is_new = |MatchedObject { object, .. }: &MatchedObject| {
        let id = ObjectId::from_object(object);
        sampled_keys.insert((
            policy.excludes_object(&id),
            id.namespace,
            find_skip_reason(object, request),
            has_missing_tolerations(object, request),
        ))
    };
    covered.filter(is_new).collect()
}

fn has_missing_tolerations(workload: &Value, request: &TolerationRequest) -> bool {
    let list = get_pod_tolerations(workload);
    !request.requested.iter().all(|entry| is_entry_redundant(&list, entry))
}

pub(super) fn find_whitelist_violation(whitelist: &Whitelist, entries: &[Toleration]) -> Option<String> {
    let forbidden: Vec<Toleration> =
        entries.iter().filter(|entry| !whitelist.allows_toleration(entry)).cloned().collect();
    (!forbidden.is_empty()).then(|| {
        format!(
            "the namespace annotation {} does not allow {}, so no new pod could be created",
            whitelist::WHITELIST_ANNOTATION,
            format_tolerations(&forbidden)
        )
    })
}

impl TargetWriter<'_> {
    /// Applies the request to `policy`. `covered` contains the selected objects, or [samples](select_sample_objects) of
    /// them. Returns the new policy state, and the changes to the policy and its binding.
    pub(super) async fn ensure_policy(
        &self,
        api_version: &str,
        policy: &Policy,
        covered: &[MatchedObject],
    ) -> Result<(PolicyState, Vec<PolicyChange>), ApiError> {
        retry_on_conflict(async || {
            self.try_ensure_policy(api_version, policy.clone(), covered).await.map(Attempt::Done)
        })
        .await
    }

    async fn try_ensure_policy(
        &self,
        api_version: &str,
        mut policy: Policy,
        covered: &[MatchedObject],
    ) -> Result<(PolicyState, Vec<PolicyChange>), ApiError> {
        let mut live = self.read_policy_and_binding(api_version, &policy.name).await?;
        if let (None, Some(name), Some(identity)) = (&live[0], &policy.previous_name, &self.request.deployer) {
            let previous = self.read_policy_and_binding(api_version, name).await?;
            if previous[0]
                .as_ref()
                .and_then(policy::read_claim)
                .is_some_and(|claim| identity.is_same_installation(&claim))
            {
                policy.name.clone_from(name);
                live = previous;
            }
        }
        let recorded = live[0].as_ref().and_then(PolicyRecord::from_policy).unwrap_or_default();
        if let Some(claim) = self.find_superseding_claim(live[0].as_ref().and_then(policy::read_claim)).await? {
            return Ok((PolicyState::Superseded(claim), Vec::new()));
        }
        // A sidecar derives the exclusions from its reapply counters. The `tolerate` command stores them only in the
        // policy.
        if self.request.deployer.is_none() {
            policy.record.excluded_objects.extend(recorded.excluded_objects);
        }
        policy.update_tolerations(recorded.tolerations.clone(), self.request);
        let has_new_tolerations = self.request.requested.iter().any(|entry| !recorded.tolerations.contains(entry));
        if has_new_tolerations && !self.is_policy_safe(&policy, covered).await? {
            // Patching the objects fails for the same reason, and reports the error.
            policy.record.tolerations = recorded.tolerations;
            policy.record.deferred_objects = recorded.deferred_objects;
            return Ok((PolicyState::Enforced(Box::new(policy)), Vec::new()));
        }
        if policy.excludes_all_objects(covered.iter().map(|matched| ObjectId::from_object(&matched.object))) {
            policy.record.tolerations.clear();
            policy.record.deferred_objects.clear();
        }
        let changes = if policy.record.has_entries() {
            self.apply_policy_and_binding(api_version, &policy, live).await?
        } else {
            self.delete_policy_and_binding(api_version, live).await?
        };
        Ok((PolicyState::Enforced(Box::new(policy)), changes))
    }

    /// Deletes this deployer's policies whose name is not in `desired`, because a release has removed their targets.
    pub async fn prune_policies(
        &self,
        api_version: &str,
        desired: &BTreeSet<String>,
    ) -> Result<Vec<Vec<PolicyChange>>, ApiError> {
        let [policies, _] = policy::build_policy_resources(api_version);
        let mut deleted = Vec::new();
        let Some(identity) = &self.request.deployer else { return Ok(deleted) };
        let writers = [self.request.get_writer()].into_iter().chain(self.request.get_previous_writer());
        let labels: Vec<String> = writers.map(policy::format_writer_label).collect();
        let scope = ListScope::new(policies, None).with_label_selector(&format!(
            "{} in ({})",
            keys::WRITER_LABEL,
            labels.join(",")
        ));
        for obsolete in
            self.api.list_matching_objects(&scope, &|raw_object| !desired.contains(raw_object.name())).await?
        {
            let Some(claim) = policy::read_claim(&obsolete) else { continue };
            if identity.is_similarly_named_installation(&claim) {
                continue;
            }
            // Another Deployment of the same operator may have targets of its own.
            let is_own =
                claim.uid == identity.claim.uid || inputs::is_claim_expired(self.api, identity, &claim).await?;
            if is_own && self.find_superseding_claim(Some(claim)).await?.is_none() {
                deleted.push(
                    self.delete_policy_and_binding(
                        api_version,
                        self.read_policy_and_binding(api_version, obsolete.get_name()).await?,
                    )
                    .await?,
                );
            }
        }
        Ok(deleted)
    }

    /// Validates the requested entries with a dry-run patch of one object per namespace. A policy that adds an entry
    /// that the API server or a webhook rejects would make every write of the owner fail.
    async fn is_policy_safe(&self, policy: &Policy, covered: &[MatchedObject]) -> Result<bool, ApiError> {
        let request = self.request.to_add_only();
        let (targets, skipped): (Vec<&MatchedObject>, Vec<&MatchedObject>) =
            covered.iter().partition(|matched| find_skip_reason(&matched.object, &request).is_none());
        if matches!(policy.selection, ObjectSelection::Name(_)) && targets.is_empty() && !skipped.is_empty() {
            return Ok(false);
        }
        if let Some(namespace) = &policy.namespace
            && find_whitelist_violation(&self.get_whitelist(namespace).await?, &request.requested).is_some()
        {
            return Ok(false);
        }
        let mut namespaces = BTreeSet::new();
        let samples = targets.into_iter().filter(|matched| {
            has_missing_tolerations(&matched.object, &request) && namespaces.insert(matched.object.get_namespace())
        });
        let dry_run_writer = self.with_request(&request, WriteMode::DryRun);
        let dry_runs: Vec<_> =
            samples.map(|matched| dry_run_writer.patch_object(matched, &[], ImpactCheck::Skipped)).collect();
        let results: Vec<Result<PatchOutcome, _>> = run_requests_concurrently(dry_runs).await;
        match results.into_iter().find_map(Result::err) {
            Some(failure) if !failure.is_rejected => Err(ApiError::CheckUnavailable(failure.message)),
            failure => Ok(failure.is_none()),
        }
    }

    /// Returns `[policy, binding]`, with `None` for an object that does not exist.
    async fn read_policy_and_binding(&self, api_version: &str, name: &str) -> Result<[Option<Value>; 2], ApiError> {
        let [policies, bindings] = policy::build_policy_resources(api_version);
        let policy = self.api.to_object_api(&policies, &policies.build_id("", name)).get_object().await?;
        Ok([policy, self.api.to_object_api(&bindings, &bindings.build_id("", name)).get_object().await?])
    }

    async fn apply_policy_and_binding(
        &self,
        api_version: &str,
        policy: &Policy,
        live: [Option<Value>; 2],
    ) -> Result<Vec<PolicyChange>, ApiError> {
        let mut objects = policy.to_objects(api_version);
        for (object, live) in objects.iter_mut().zip(&live) {
            self.set_cluster_owner(object, live.as_ref())?;
        }
        let writes: Vec<_> = policy::build_policy_resources(api_version).into_iter().zip(objects).zip(live).collect();
        let mut changes = Vec::new();
        let is_applied = |desired: &Value, live: &Value| {
            let mut merged = live.clone();
            json_patch::merge(&mut merged, desired);
            merged == *live
        };
        if writes.iter().all(|((_, desired), live)| live.as_ref().is_some_and(|live| is_applied(desired, live))) {
            return Ok(changes);
        }
        // The dry run ensures that a missing permission does not leave a policy without its binding.
        let mut modes = vec![WriteMode::DryRun];
        if self.mode == WriteMode::Write {
            modes.push(WriteMode::Write);
        }
        for mode in modes {
            changes.clear();
            for ((resource, desired), before) in &writes {
                let id = resource.build_id("", &policy.name);
                let resource_version = before
                    .as_ref()
                    .map_or(CREATE_ONLY_RESOURCE_VERSION, |before| before.get_metadata("resourceVersion").as_text());
                let mut body = desired.clone();
                // Without the UID, an apply with an outdated resourceVersion recreates a policy that another run has
                // deleted, together with the entries that the other run has removed.
                if let Some(before) = before {
                    body.set_path(&["metadata", "uid"], before.get_metadata("uid").clone());
                }
                let after =
                    self.api.to_object_api(resource, &id).apply_object(body, resource_version, mode, None).await?;
                changes.push((id, Transition { before: before.clone(), after: Some(after) }));
            }
        }
        Ok(changes)
    }

    fn set_cluster_owner(&self, object: &mut Value, live: Option<&Value>) -> Result<(), ApiError> {
        let owners = match (&self.cluster_owner, live) {
            (ClusterOwner::Found(owner), _) => vec![owner.clone()],
            // An uninstall may be in progress, and a policy without an ownerReference would not be garbage-collected.
            (ClusterOwner::Missing(name), None) => {
                return Err(ApiError::from_rejection(&format!(
                    "the cluster owner, ClusterRole {name}, does not exist"
                )));
            }
            (_, live) => live.map_or_default(OwnerReference::list_from_object),
        };
        if !owners.is_empty() {
            object.set_path(&["metadata", "ownerReferences"], json!(owners));
        }
        Ok(())
    }

    /// Deletes the binding first. If another run has added an entry meanwhile, deleting the policy then conflicts, and
    /// the next attempt recreates the binding.
    async fn delete_policy_and_binding(
        &self,
        api_version: &str,
        live: [Option<Value>; 2],
    ) -> Result<Vec<PolicyChange>, ApiError> {
        let mut changes = Vec::new();
        for (resource, before) in policy::build_policy_resources(api_version).into_iter().zip(live).rev() {
            let Some(before) = before else { continue };
            let id = ObjectId::from_object(&before);
            let [uid, resource_version] = ["uid", "resourceVersion"].map(|field| before.get_metadata(field).as_text());
            self.api.to_object_api(&resource, &id).delete_object(uid, resource_version, self.mode, None).await?;
            changes.insert(0, (id, Transition { before: Some(before), after: None }));
        }
        Ok(changes)
    }
}

/// Formats the changes to a policy and its binding as one line. Returns `None` if no `spec` has changed.
pub fn describe_policy_changes(changes: &[PolicyChange]) -> Option<String> {
    let (id, Transition { before, after }) = changes.first()?;
    let PolicyRecord { object_arguments, tolerations, excluded_objects, deferred_objects } =
        after.as_ref().and_then(PolicyRecord::from_policy).unwrap_or_default();
    let is_spec_unchanged = |(_, Transition { before, after }): &PolicyChange| {
        before.as_ref().map(|object| &object["spec"]) == after.as_ref().map(|object| &object["spec"])
    };
    let verb = match (before, after) {
        _ if changes.iter().all(is_spec_unchanged) => return None,
        (_, None) => return Some(format!("{id} deleted, with its binding")),
        (None, _) => "created, with its binding",
        _ => "changed",
    };
    let entries = if tolerations.is_empty() { "nothing".to_owned() } else { format_tolerations(&tolerations) };
    let mut line = format!("{id} {verb}: adds {entries} to {}", object_arguments.join(" "));
    if !excluded_objects.is_empty() {
        line += &format!(", except {}", Vec::from_iter(excluded_objects).join(", "));
    }
    if !deferred_objects.is_empty() {
        line += &format!("; deferred for {}", Vec::from_iter(deferred_objects.into_keys()).join(", "));
    }
    Some(line)
}
