//! Prunes the dropped DaemonSets that have successors, by a handover.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{PruneRequest, Pruner, RetentionReason, usage::UsageSnapshot};
use crate::{
    cluster::error::Failure,
    object::ObjectId,
    plan::prune::{Orphan, successors::is_successor},
    reconcile::handover::{HandoverStatus, advance_handover},
    scheduling::impact::handover::list_released_nodes,
};

/// The dropped DaemonSets, by the IDs of their successors. Those with the same successors share one budget.
pub type PredecessorGroups = BTreeMap<Vec<ObjectId>, Vec<Orphan>>;

pub fn list_successor_ids(orphan: &Orphan, request: &PruneRequest, usage: &UsageSnapshot) -> Vec<ObjectId> {
    let mut successor_ids = Vec::new();
    if orphan.desired.id.is_kind("apps", "DaemonSet") {
        for (desired, _) in &request.desired_objects {
            if desired.id.is_kind("apps", "DaemonSet")
                && usage.get_workload(&desired.id).is_none_or(|candidate| is_successor(candidate, &orphan.object))
            {
                successor_ids.push(desired.id.clone());
            }
        }
    }
    successor_ids
}

impl Pruner<'_> {
    /// Returns the ID of a predecessor that is retained, if there is one.
    pub(super) async fn prune_predecessors(
        &mut self,
        groups: PredecessorGroups,
        request: &PruneRequest,
        usage: &mut UsageSnapshot,
    ) -> Option<ObjectId> {
        let mut retained_id = None;
        for (successor_ids, mut predecessors) in groups {
            predecessors.retain(|predecessor| {
                let Some(detail) = usage.find_retention_reason(predecessor) else { return true };
                // A handover that has released a node is incomplete, whatever interrupts it.
                let reason = if list_released_nodes(&predecessor.object).is_empty() {
                    RetentionReason::Deferred(detail)
                } else {
                    RetentionReason::Handover(HandoverStatus::InProgress { pending_count: 0, detail })
                };
                self.retain_orphan(&predecessor.desired.id, reason);
                false
            });
            if predecessors.is_empty() {
                continue;
            }
            let successors: Vec<&Value> = successor_ids.iter().filter_map(|id| usage.get_workload(id)).collect();
            let is_stalled = predecessors.iter().any(|orphan| request.stalled_ids.contains(&orphan.desired.id));
            let outcomes = match advance_handover(self.write_context, &predecessors, &successors, is_stalled).await {
                Ok(step) => {
                    self.result.changes.extend(step.changes);
                    self.result.skipped_checks.extend(step.skipped_checks);
                    step.outcomes.into_iter().map(|outcome| outcome.map_err(RetentionReason::Handover)).collect()
                }
                Err(error) => {
                    let failure = Failure::from_api_error(&error, &self.write_context.redactor);
                    vec![Err(RetentionReason::Failed(failure)); predecessors.len()]
                }
            };
            for (predecessor, outcome) in predecessors.into_iter().zip(outcomes) {
                let id = predecessor.desired.id.clone();
                match outcome {
                    Ok((permit, impact)) => {
                        if self.prune_orphan(predecessor, permit.as_ref(), usage).await {
                            self.result.impacts.push(impact);
                            continue;
                        }
                    }
                    Err(reason) => self.retain_orphan(&id, reason),
                }
                retained_id = Some(id);
            }
        }
        retained_id
    }
}
