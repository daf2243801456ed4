//! Tracks the inventory entries that may contain orphans, and schedules searches for orphans.
//! An orphan is a managed object that was removed from the manifests.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::Value;

use super::{
    context::ControllerContext, handover::HandoverTracker, objects::ObjectTracker, queue::Task, reporter::Topic,
};
use crate::{
    backoff::Backoff,
    cluster::error::Failure,
    manifest::directives::{Directives, Lifetime},
    object::{ObjectId, pod},
    plan::{apply::SyncOutcome, live::LiveObject, record::inventory::InventoryEntry},
    reconcile::{
        ChangeType,
        prune::{PruneMode, PruneRequest, PruneResult, RetentionReason},
    },
    serve::events::EventReason,
    settings::claim::{Claim, SidecarIdentity},
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
enum SearchState {
    #[default]
    Due,
    Running,
    /// Contains the prune mode that the search used.
    Completed(PruneMode),
}

/// The fields that affect the prune decision for a labelled object that is not in the manifests. The object's status
/// is excluded, so a status update triggers no search.
#[derive(Debug, PartialEq)]
struct OrphanCandidate {
    claim: Rc<Claim>,
    is_paused: bool,
    owner_count: usize,
}

#[derive(Debug, Default)]
pub struct OrphanTracker {
    /// Entries loaded from the record or returned by the last search. They are written back to the record.
    pub recorded_entries: BTreeSet<InventoryEntry>,
    /// Entries to search once, from the command line or from a shared record.
    requested_entries: BTreeSet<InventoryEntry>,
    /// Entries from a record that another installation may also have written. This installation may not have
    /// permission to read their kinds.
    shared_entries: BTreeSet<InventoryEntry>,
    /// Entries to search even if the manifests have the same entry, whose watch would otherwise replace the search.
    forced_search_entries: BTreeSet<InventoryEntry>,
    candidates: BTreeMap<ObjectId, OrphanCandidate>,
    /// The candidates that have changed since the last call to [`Self::is_search_due`].
    changed_candidates: BTreeSet<ObjectId>,
    search_state: SearchState,
    pruned_workloads: Vec<Value>,
    retained_ids: BTreeSet<ObjectId>,
    pub handovers: HandoverTracker,
    pub is_adoption_complete: bool,
    /// Orphans that cannot be pruned, and workloads whose rejected pods block the pruning of an orphan, each with
    /// the topic under which the cause is reported.
    pub out_of_sync_topics: BTreeMap<ObjectId, Topic>,
    /// The inventory entries that could not be read during the last search.
    pub unreadable_entries: Vec<InventoryEntry>,
}

impl OrphanTracker {
    pub fn new(requested_entries: BTreeSet<InventoryEntry>) -> Self {
        Self { requested_entries, ..Self::default() }
    }

    pub fn load_inventory(&mut self, inventory: &BTreeSet<InventoryEntry>) {
        if !inventory.is_subset(&self.recorded_entries) {
            self.recorded_entries.extend(inventory.iter().cloned());
            self.search_state = SearchState::Due;
        }
    }

    pub fn load_shared_inventory(&mut self, inventory: &BTreeSet<InventoryEntry>) {
        for entry in inventory {
            if !self.recorded_entries.contains(entry)
                && !self.requested_entries.contains(entry)
                && self.shared_entries.insert(entry.clone())
            {
                self.requested_entries.insert(entry.clone());
                self.search_state = SearchState::Due;
            }
        }
    }

    /// Marks `inventory` as shared: a format 2 record does not store which installation added each entry.
    pub fn mark_entries_as_shared(&mut self, inventory: &BTreeSet<InventoryEntry>) {
        self.shared_entries.extend(inventory.iter().cloned());
    }

    pub fn discard_forbidden_shared_entries(&self, result: &mut PruneResult) {
        let is_discarded = |(entry, failure): &mut (InventoryEntry, Failure)| {
            failure.is_rejected && self.shared_entries.contains(entry)
        };
        for (entry, _) in result.unreadable_entries.extract_if(.., is_discarded) {
            tracing::info!(
                "removed {entry} from the inventory: the entry is not readable and may belong to another package"
            );
            result.remaining_entries.remove(&entry);
        }
    }

    pub fn schedule_entry_search(&mut self, entry: InventoryEntry) {
        if self.forced_search_entries.insert(entry) {
            self.search_state = SearchState::Due;
        }
    }

    /// Makes a search due if any orphan was retained. Called when a retention reason may no longer apply.
    pub fn schedule_retention_recheck(&mut self) {
        if matches!(self.search_state, SearchState::Running | SearchState::Completed(PruneMode::Enabled))
            && !self.retained_ids.is_empty()
        {
            self.search_state = SearchState::Due;
        }
    }

    /// Updates the orphan candidate `id`. `object` is `None` if the object was deleted.
    pub fn update_candidate(&mut self, id: ObjectId, object: Option<&Value>, install_namespace: &str) {
        let prunable_object = object.filter(|object| {
            Directives::from_live_object(object).get_lifetime(&id, install_namespace) != Lifetime::Retained
        });
        let candidate = prunable_object.map(|object| LiveObject::from_object(object, &[])).and_then(|live| {
            Some(OrphanCandidate { claim: live.claim?, is_paused: live.is_paused, owner_count: live.owners.len() })
        });
        match candidate {
            Some(candidate) if self.candidates.get(&id) == Some(&candidate) => {}
            Some(candidate) => {
                self.changed_candidates.insert(id.clone());
                self.candidates.insert(id, candidate);
            }
            None => {
                if self.candidates.remove(&id).is_some() && self.retained_ids.contains(&id) {
                    self.search_state = SearchState::Due;
                }
            }
        }
    }

    pub fn is_search_due(
        &mut self,
        prune_mode: &PruneMode,
        objects: &ObjectTracker,
        identity: &SidecarIdentity,
    ) -> bool {
        for id in std::mem::take(&mut self.changed_candidates) {
            let may_be_owned = self.candidates.get(&id).is_some_and(|candidate| {
                // In format 2, a deployer could own another installation's objects only in the install namespace.
                let is_in_install_namespace = id.namespace.as_ref() == Some(&identity.claim.namespace);
                identity.is_same_installation(&candidate.claim)
                    || (is_in_install_namespace && identity.is_similarly_named_installation(&candidate.claim))
            });
            if may_be_owned && !objects.managed_objects.contains_key(&id) {
                self.forced_search_entries.insert(InventoryEntry::from_object_id(&id, &identity.claim.namespace));
                self.search_state = SearchState::Due;
            }
        }
        match &self.search_state {
            SearchState::Due => true,
            SearchState::Running => false,
            SearchState::Completed(previous_mode) => {
                *prune_mode == PruneMode::Enabled && previous_mode != prune_mode && !self.retained_ids.is_empty()
            }
        }
    }

    pub fn build_prune_request(
        &mut self,
        prune_mode: PruneMode,
        objects: &ObjectTracker,
        simulated_workloads: BTreeMap<ObjectId, Value>,
        install_namespace: &str,
    ) -> PruneRequest {
        self.search_state = SearchState::Running;
        let watched_entries = objects.build_inventory(install_namespace);
        let unwatched_entries = self
            .recorded_entries
            .iter()
            .chain(&self.requested_entries)
            .filter(|entry| !watched_entries.contains(entry));
        PruneRequest {
            inventory_entries: unwatched_entries.chain(&self.forced_search_entries).cloned().collect(),
            prune_mode,
            desired_objects: objects
                .managed_objects
                .values()
                .map(|managed| (managed.desired.clone(), managed.get_outcome() == Some(&SyncOutcome::Paused)))
                .collect(),
            simulated_workloads,
            is_first_installation: objects
                .managed_objects
                .values()
                .any(|managed| managed.is_record && managed.is_newly_created()),
            pruned_workloads: self.pruned_workloads.clone(),
            stalled_ids: self.handovers.list_stalled_ids(),
        }
    }

    pub fn handle_prune_result(
        &mut self,
        request: &PruneRequest,
        result: &PruneResult,
        context: &mut ControllerContext,
    ) {
        if self.search_state == SearchState::Running {
            self.search_state = SearchState::Completed(request.prune_mode.clone());
            self.forced_search_entries.clear();
            self.recorded_entries.clear();
        }
        self.requested_entries.retain(|entry| !request.inventory_entries.contains(entry));
        self.recorded_entries.extend(result.remaining_entries.iter().cloned());
        self.forced_search_entries.extend(result.remaining_entries.iter().cloned());
        self.is_adoption_complete |= !result.is_adoption_incomplete;
        for (id, change, transition) in &result.changes {
            context.reporter.report_change(id, *change);
            let is_pruned_workload = *change == ChangeType::Pruned && pod::get_template_path(id).is_some();
            if is_pruned_workload && let Some(workload) = &transition.before {
                self.pruned_workloads.push(workload.clone());
            }
        }
        if result.retained_orphans.is_empty() {
            self.pruned_workloads.clear();
        }
        self.report_prune_result(&request.prune_mode, result, context);
        self.update_handovers(result, context);
        let failures = result.retained_orphans.iter().filter_map(|(_, retention_reason)| {
            if let RetentionReason::Failed(failure) = retention_reason { Some(failure) } else { None }
        });
        let has_transient_failure = failures
            .chain(result.unreadable_entries.iter().map(|(_, failure)| failure))
            .any(|failure| !failure.is_rejected);
        if result.unreadable_entries.is_empty()
            && result
                .retained_orphans
                .iter()
                .all(|(_, retention_reason)| *retention_reason == RetentionReason::PruneDisabled)
        {
            context.queue.cancel_task(&Task::PruneOrphans);
        } else {
            context.queue.schedule_retry(
                Task::PruneOrphans,
                if has_transient_failure { Backoff::MAX_TRANSIENT_DELAY } else { Backoff::MAX_REJECTION_DELAY },
            );
        }
    }

    fn update_handovers(&mut self, result: &PruneResult, context: &mut ControllerContext) {
        for message in &result.skipped_checks {
            context.reporter.report_warning_once(EventReason::Unreadable, message.clone(), message.clone());
        }
        for impact in &result.impacts {
            context.reporter.report_impact(impact, true);
        }
        let mut active_ids = BTreeSet::new();
        for (id, retention_reason) in &result.retained_orphans {
            match retention_reason {
                RetentionReason::Handover(status) => {
                    let prefix = format!("{id} was removed from the manifests");
                    self.handovers.update_status(id, status, &prefix, Task::PruneOrphans, context);
                    if self.handovers.is_out_of_sync(id, context.mode) {
                        self.out_of_sync_topics.insert(id.clone(), Topic::Handover(id.clone()));
                    }
                }
                RetentionReason::Failed(failure) if !failure.is_rejected => {}
                _ => continue,
            }
            active_ids.insert(id);
        }
        self.handovers.retain_handovers(|id| active_ids.contains(id));
    }

    fn report_prune_result(&mut self, prune_mode: &PruneMode, result: &PruneResult, context: &mut ControllerContext) {
        let reporter = &mut context.reporter;
        let retained_ids = result.retained_orphans.iter().map(|(id, _)| id.clone()).collect();
        let previous_ids = std::mem::replace(&mut self.retained_ids, retained_ids);
        for id in previous_ids.difference(&self.retained_ids) {
            reporter.clear_topic(&Topic::Object(id.clone()));
            reporter.clear_topic(&Topic::Handover(id.clone()));
        }
        self.out_of_sync_topics.clear();
        for (id, rejection) in &result.rejected_workloads {
            self.out_of_sync_topics.insert(id.clone(), Topic::Pods(id.clone()));
            reporter.report_rejected_pods(id, rejection);
        }
        for (id, retention_reason) in &result.retained_orphans {
            let topic = Topic::Object(id.clone());
            let prefix = format!("{id} was removed from the manifests");
            match retention_reason {
                RetentionReason::Deferred(reason) => {
                    reporter.log_info(topic, &format!("{prefix}, and is retained while {reason}"));
                }
                RetentionReason::Handover(_) => {}
                RetentionReason::PruneDisabled => {
                    reporter.report_warning(
                        topic,
                        EventReason::NotPruned,
                        format!("{prefix}, and is retained; use --prune to delete it once it is unused"),
                    );
                }
                RetentionReason::Suspended(reason) => {
                    reporter.report_warning(
                        topic,
                        EventReason::NotPruned,
                        format!("{prefix}, but pruning is suspended: {reason}"),
                    );
                }
                RetentionReason::BlockedByFinalizers(finalizers) => reporter.report_blocked_deletion(id, finalizers),
                RetentionReason::Failed(failure) => {
                    reporter.report_warning(
                        topic,
                        EventReason::Failed,
                        format!("{prefix}, but cannot be adopted or pruned: {}", failure.message),
                    );
                }
            }
            if !matches!(
                retention_reason,
                RetentionReason::PruneDisabled | RetentionReason::Deferred(_) | RetentionReason::Handover(_)
            ) {
                self.out_of_sync_topics.insert(id.clone(), Topic::Object(id.clone()));
            }
        }
        for id in &result.unprunable_ids {
            let message = format!(
                "{id} was removed from the manifests, but is neither pruned nor uninstalled; delete it manually"
            );
            reporter.report_warning_once(EventReason::NotPruned, id.to_string(), message);
        }
        self.unreadable_entries.clear();
        for (entry, failure) in &result.unreadable_entries {
            let message = format!("cannot search for a previous release's orphans of {entry}: {}", failure.message);
            reporter.report_warning(Topic::Inventory(entry.clone()), EventReason::Unreadable, message);
            if *prune_mode != PruneMode::Disabled || !failure.is_rejected {
                self.unreadable_entries.push(entry.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests;
