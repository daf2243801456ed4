//! Adopts the objects that are no longer in the manifests, and deletes them when that is safe.

mod detached_pods;
mod predecessors;
pub mod search;
pub mod usage;

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::Value;

use self::{
    predecessors::{PredecessorGroups, list_successor_ids},
    usage::UsageSnapshot,
};
use super::{ChangeType, Transition, WriteContext, handover::HandoverStatus};
use crate::{
    cluster::{
        error::{ApiError, Failure},
        inputs,
        retry::{Attempt, retry_on_conflict},
    },
    object::{ObjectId, keys},
    plan::{
        DesiredObject,
        prune::{Orphan, PruneDecision, decide_prune, in_use},
        record::inventory::InventoryEntry,
    },
    scheduling::impact::{Impact, WritePermit, WriteRule},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PruneMode {
    /// `--prune` is not set.
    Disabled,
    /// An object in the manifests is not applied yet, and may be the replacement for an orphan.
    Postponed,
    /// The manifests may be incomplete. Contains the reason.
    Suspended(String),
    Enabled,
}

pub struct PruneRequest {
    pub inventory_entries: BTreeSet<InventoryEntry>,
    pub prune_mode: PruneMode,
    /// Each object of the manifests, and whether it is paused.
    pub desired_objects: Vec<(Rc<DesiredObject>, bool)>,
    /// In a dry run, the simulated state of the workloads after the reconcile pass.
    pub simulated_workloads: BTreeMap<ObjectId, Value>,
    /// Previously pruned workloads, whose pods may not have terminated yet.
    pub pruned_workloads: Vec<Value>,
    /// The dropped DaemonSets whose handover is stalled.
    pub stalled_ids: BTreeSet<ObjectId>,
    /// Whether this process created the record, in which case no previous release has left pods.
    pub is_first_installation: bool,
}

/// The reason why an orphan of this installation still exists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RetentionReason {
    PruneDisabled,
    /// The orphan is pruned automatically when the described condition ends.
    Deferred(String),
    /// The orphan is a DaemonSet that has not handed over all its nodes.
    Handover(HandoverStatus),
    /// See [`PruneMode::Suspended`].
    Suspended(String),
    /// The deletion was requested, but the listed finalizers block it.
    BlockedByFinalizers(Vec<String>),
    Failed(Failure),
}

#[derive(Debug, Default)]
pub struct PruneResult {
    pub changes: Vec<(ObjectId, ChangeType, Transition)>,
    pub retained_orphans: Vec<(ObjectId, RetentionReason)>,
    /// The orphans that neither pruning nor an uninstall deletes.
    pub unprunable_ids: Vec<ObjectId>,
    /// The inventory entries that must remain in the record.
    pub remaining_entries: BTreeSet<InventoryEntry>,
    pub unreadable_entries: Vec<(InventoryEntry, Failure)>,
    /// The desired workloads whose pods are rejected, each with the reason.
    pub rejected_workloads: Vec<(ObjectId, String)>,
    /// The impact of each handover that has completed.
    pub impacts: Vec<Impact>,
    /// A message for each check that was skipped because a permission is missing.
    pub skipped_checks: Vec<String>,
    /// Whether a transient error may have prevented the adoption of an orphan that only a previous deployer owns.
    pub is_adoption_incomplete: bool,
}

pub async fn adopt_and_prune_orphans(write_context: &WriteContext, request: &PruneRequest) -> PruneResult {
    let desired_ids = request.desired_objects.iter().map(|(desired, _)| desired.id.clone()).collect();
    let mut pruner = Pruner { write_context, result: PruneResult::default(), claim_expiry_cache: BTreeMap::new() };
    let mut orphans_by_id = BTreeMap::new();
    for (entry, result) in search::find_orphans(&write_context.api, &request.inventory_entries, &desired_ids).await {
        match result {
            Ok(orphans) => orphans_by_id.extend(orphans.into_iter().map(|orphan| (orphan.desired.id.clone(), orphan))),
            Err(error) => {
                pruner.result.remaining_entries.insert(entry.clone());
                pruner.result.is_adoption_incomplete |= error.is_transient();
                pruner
                    .result
                    .unreadable_entries
                    .push((entry.clone(), Failure::from_api_error(&error, &write_context.redactor)));
            }
        }
    }
    let mut prunable = Vec::new();
    let mut retained = Vec::new();
    for (id, mut orphan) in orphans_by_id {
        let reason = match pruner.adopt_orphan(&mut orphan).await {
            Ok(PruneDecision::Prunable) if request.prune_mode == PruneMode::Enabled => {
                prunable.push(orphan);
                continue;
            }
            Ok(PruneDecision::Retained) => {
                pruner.result.unprunable_ids.push(id.clone());
                None
            }
            Ok(decision) => find_retention_reason(write_context, decision, &orphan, &request.prune_mode),
            Err(error) => {
                pruner.result.is_adoption_incomplete |= error.is_transient();
                Some(RetentionReason::Failed(Failure::from_api_error(&error, &write_context.redactor)))
            }
        };
        let is_own_orphan = orphan
            .live
            .claim
            .as_ref()
            .is_some_and(|claim| write_context.ownership.identity.is_same_installation(claim));
        match reason {
            Some(reason) => pruner.retain_orphan(&id, reason),
            // A retained workload may have the digest that verifies the record, and a retained webhook requires its
            // Service.
            None if is_own_orphan && (orphan.desired.is_workload() || in_use::calls_services(&id, &orphan.object)) => {
                pruner.retain_inventory_entry(&id);
            }
            None => {}
        }
        if is_own_orphan {
            retained.push(orphan);
        }
    }
    if !prunable.is_empty() {
        pruner.prune_orphans(prunable, retained, request).await;
    }
    if request.prune_mode != PruneMode::Disabled && !request.is_first_installation {
        pruner.prune_detached_pods(request).await;
    }
    pruner.result
}

fn find_retention_reason(
    write_context: &WriteContext,
    decision: PruneDecision,
    orphan: &Orphan,
    prune_mode: &PruneMode,
) -> Option<RetentionReason> {
    let defer = |condition: &str| Some(RetentionReason::Deferred(condition.to_owned()));
    match (decision, prune_mode) {
        (PruneDecision::Foreign | PruneDecision::RemoveOwnerReference | PruneDecision::Retained, _) => None,
        (PruneDecision::ClaimedBySuccessor, _) => defer("a newer sidecar manages it"),
        (PruneDecision::Deleting, _) => match &orphan.live.pending_finalizers {
            Some(finalizers) if !finalizers.is_empty() => {
                Some(RetentionReason::BlockedByFinalizers(finalizers.clone()))
            }
            _ => None,
        },
        (_, PruneMode::Disabled) => Some(RetentionReason::PruneDisabled),
        (PruneDecision::Paused, _) => defer(&format!("it has the annotation {}", keys::PAUSED_ANNOTATION)),
        (PruneDecision::HasOtherOwner, _) => defer("the ServiceAccount of another deployer owns it"),
        (PruneDecision::HasForeignKeys, _) => {
            let foreign_keys = Vec::from_iter(write_context.ownership.get_data_keys(&orphan.live).foreign);
            defer(&format!("it has keys that this installation did not write: {}", foreign_keys.join(", ")))
        }
        (PruneDecision::HasForeignGrants, _) => {
            defer(&format!("its annotation {} lists another installation", keys::SHARED_GRANTS_ANNOTATION))
        }
        (PruneDecision::ClaimedByPredecessor, _) => defer("the previous deployer exists"),
        (PruneDecision::Adopt | PruneDecision::Prunable, PruneMode::Suspended(reason)) => {
            Some(RetentionReason::Suspended(reason.clone()))
        }
        (PruneDecision::Adopt | PruneDecision::Prunable, _) => defer("this release is not fully applied"),
    }
}

struct Pruner<'a> {
    write_context: &'a WriteContext,
    result: PruneResult,
    /// Whether each claim has expired, keyed by the value of the claim annotation.
    claim_expiry_cache: BTreeMap<String, bool>,
}

impl Pruner<'_> {
    fn retain_inventory_entry(&mut self, id: &ObjectId) {
        self.result.remaining_entries.insert(InventoryEntry::from_object_id(id, &self.write_context.api.namespace));
    }

    fn retain_orphan(&mut self, id: &ObjectId, reason: RetentionReason) {
        self.retain_inventory_entry(id);
        self.result.retained_orphans.push((id.clone(), reason));
    }

    /// Returns the decision for `orphan`, and whether its claim has expired.
    async fn evaluate_orphan(&mut self, orphan: &Orphan) -> Result<(PruneDecision, bool), ApiError> {
        let WriteContext { api, ownership, .. } = self.write_context;
        let claim = match &orphan.live.claim {
            Some(claim) if decide_prune(orphan, ownership, true) != PruneDecision::Foreign => claim,
            _ => return Ok((PruneDecision::Foreign, false)),
        };
        let key = claim.to_annotation();
        let is_expired = match self.claim_expiry_cache.get(&key) {
            Some(is_expired) => *is_expired,
            None if claim.uid == ownership.identity.claim.uid
                && decide_prune(orphan, ownership, false) != PruneDecision::ClaimedBySuccessor =>
            {
                true
            }
            None => inputs::is_claim_expired(api, &ownership.identity, claim).await?,
        };
        self.claim_expiry_cache.insert(key, is_expired);
        Ok((decide_prune(orphan, ownership, is_expired), is_expired))
    }

    async fn adopt_orphan(&mut self, orphan: &mut Orphan) -> Result<PruneDecision, ApiError> {
        let WriteContext { api, ownership, mode, .. } = self.write_context;
        retry_on_conflict(async || {
            let DesiredObject { id, resource, .. } = &orphan.desired;
            let live = &orphan.live;
            let patch = match self.evaluate_orphan(orphan).await? {
                // Only the ownerReferences of a role or binding are patched. Any other change requires the `escalate`
                // or `bind` permission, which was removed together with the manifest.
                (PruneDecision::Adopt, true) if !id.is_role() && !id.is_binding() => {
                    ownership.build_patch(&orphan.desired, live)
                }
                (PruneDecision::Adopt, _) => ownership.build_owners_patch(&orphan.desired, live),
                (PruneDecision::RemoveOwnerReference, _)
                    if let Some(patch) = ownership.build_owner_removal_patch(live) =>
                {
                    patch
                }
                (decision, _) => return Ok(Attempt::Done(decision)),
            };
            let object_api = api.to_object_api(resource, id);
            let current = match object_api.patch_metadata(patch, *mode).await {
                Ok(after) => {
                    let transition = Transition { before: Some(orphan.object.clone()), after: Some(after.clone()) };
                    let is_released = ownership.build_owner_removal_patch(live).is_some();
                    let change = if is_released { ChangeType::Released } else { ChangeType::Claimed };
                    self.result.changes.push((id.clone(), change, transition));
                    Some(after)
                }
                Err(error) if error.is_conflict() || error.is_not_found() => object_api.get_object().await?,
                Err(error) => return Err(error),
            };
            let Some(current) = current else { return Ok(Attempt::Done(PruneDecision::Foreign)) };
            *orphan = Orphan::new(resource.clone(), current, &api.namespace);
            Ok(Attempt::Retry)
        })
        .await
    }

    /// Deletes webhooks first and workloads second, because each group references objects that are deleted after it.
    async fn prune_orphans(&mut self, mut prunable: Vec<Orphan>, retained: Vec<Orphan>, request: &PruneRequest) {
        let usage = UsageSnapshot::read_snapshot(self.write_context, request, &prunable, retained).await;
        let mut usage = match usage {
            Ok(usage) => usage,
            Err(error) => {
                let failure = Failure::from_api_error(&error, &self.write_context.redactor);
                for orphan in &prunable {
                    self.retain_orphan(&orphan.desired.id, RetentionReason::Failed(failure.clone()));
                }
                return;
            }
        };
        self.result.rejected_workloads = usage.list_rejected_workloads();
        prunable.sort_by_key(|orphan| (!orphan.desired.id.intercepts_requests(), !orphan.desired.is_workload()));
        let mut predecessor_groups = PredecessorGroups::new();
        let mut dependencies = Vec::new();
        for orphan in prunable {
            let successor_ids = list_successor_ids(&orphan, request, &usage);
            if !successor_ids.is_empty() {
                predecessor_groups.entry(successor_ids).or_default().push(orphan);
            } else if orphan.desired.id.intercepts_requests() || orphan.desired.is_workload() {
                self.prune_if_unused(orphan, &mut usage).await;
            } else {
                dependencies.push(orphan);
            }
        }
        let retained_predecessor = self.prune_predecessors(predecessor_groups, request, &mut usage).await;
        for orphan in dependencies {
            let id = &orphan.desired.id;
            match &retained_predecessor {
                // No pod spec shows whether a pod depends on an object such as a Service.
                Some(predecessor) if !id.is_role() && !id.is_binding() => {
                    self.retain_orphan(id, RetentionReason::Deferred(format!("{predecessor} hands over its nodes")));
                }
                _ => self.prune_if_unused(orphan, &mut usage).await,
            }
        }
    }

    async fn prune_if_unused(&mut self, orphan: Orphan, usage: &mut UsageSnapshot) {
        let id = &orphan.desired.id;
        if let Some(reason) = usage.find_retention_reason(&orphan) {
            return self.retain_orphan(id, RetentionReason::Deferred(reason));
        }
        let permit = usage.evaluate_removal(id).approve_write(WriteRule::Sidecar { owns_removed_tolerations: true });
        self.prune_orphan(orphan, permit.as_ref(), usage).await;
    }

    /// Returns whether `orphan` was deleted. Otherwise records the reason why it is retained.
    async fn prune_orphan(&mut self, orphan: Orphan, permit: Option<&WritePermit>, usage: &mut UsageSnapshot) -> bool {
        let id = orphan.desired.id.clone();
        let reason = match self.delete_orphan(orphan, permit).await {
            Ok(true) => {
                usage.mark_pruned(&id);
                return true;
            }
            Ok(false) => RetentionReason::Deferred("it is being modified concurrently".to_owned()),
            Err(error) => RetentionReason::Failed(Failure::from_api_error(&error, &self.write_context.redactor)),
        };
        self.retain_orphan(&id, reason);
        false
    }

    /// Returns whether `orphan` was deleted or is already absent. A conflict, such as a status update, is retried
    /// unless the orphan has been paused or claimed by another sidecar.
    async fn delete_orphan(&mut self, mut orphan: Orphan, permit: Option<&WritePermit>) -> Result<bool, ApiError> {
        let WriteContext { api, mode, .. } = self.write_context;
        let DesiredObject { id, resource, .. } = orphan.desired.clone();
        let object_api = api.to_object_api(&resource, &id);
        retry_on_conflict(async || {
            match object_api.delete_object(&orphan.live.uid, &orphan.live.resource_version, *mode, permit).await {
                Ok(()) => {
                    // A finalizer may block the deletion, so the next prune checks the orphan again.
                    if orphan.object["metadata"]["finalizers"].is_array() {
                        self.retain_orphan(&id, RetentionReason::Deferred("its finalizers are pending".to_owned()));
                    }
                    self.result.changes.push((
                        id.clone(),
                        ChangeType::Pruned,
                        Transition { before: Some(orphan.object.take()), after: None },
                    ));
                    return Ok(Attempt::Done(true));
                }
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error),
            }
            let Some(current) = object_api.get_object().await? else { return Ok(Attempt::Done(true)) };
            orphan = Orphan::new(resource.clone(), current, &api.namespace);
            if self.adopt_orphan(&mut orphan).await? != PruneDecision::Prunable {
                return Ok(Attempt::Done(false));
            }
            Ok(Attempt::Retry)
        })
        .await
    }
}
