//! Hands over the nodes of detached pods to the DaemonSets of the current release. A pod is detached if a replacement
//! deleted its DaemonSet and was interrupted, and the next release has no such replacement.

use std::{collections::BTreeMap, rc::Rc};

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};

use super::{PruneMode, PruneRequest, Pruner, RetentionReason};
use crate::{
    cluster::{
        error::{ApiError, Failure},
        watch::ListScope,
    },
    object::{Json, LiveMetadata, ObjectId, keys, kinds::Resource, owner::OwnerReference},
    plan::{
        prune::successors::{compute_replaced_label, is_successor},
        record::inventory::InventoryEntry,
    },
    reconcile::{
        ChangeType, Transition,
        handover::{Predecessors, evaluate_handover},
    },
    scheduling::{
        Interner, Pod, PodMessage, StartupState,
        impact::{Impact, WriteRule},
    },
};

/// The detached pods of one DaemonSet.
struct DetachedPods {
    first_pod: Value,
    pods: Vec<DetachedPod>,
}

struct DetachedPod {
    uid: String,
    resource_version: String,
    pod: Pod,
    startup_state: StartupState,
}

impl Pruner<'_> {
    /// Must run after the orphans are pruned, because the deletion of a DaemonSet can detach its pods.
    pub(super) async fn prune_detached_pods(&mut self, request: &PruneRequest) {
        let context = self.write_context;
        if let Err(error) = self.try_prune_detached_pods(request).await {
            let entry = InventoryEntry::from_object_id(&self.build_pod_id(""), &context.api.namespace);
            self.result.unreadable_entries.push((entry, Failure::from_api_error(&error, &context.redactor)));
        }
    }

    async fn try_prune_detached_pods(&mut self, request: &PruneRequest) -> Result<(), ApiError> {
        let detached = self.list_detached_pods(request).await?;
        if detached.is_empty() {
            return Ok(());
        }
        let daemon_sets = self.read_desired_daemon_sets(request).await?;
        // The pods with the same successors share one budget.
        let mut groups: BTreeMap<Vec<usize>, DetachedPods> = BTreeMap::new();
        for DetachedPods { first_pod, pods } in detached {
            let mut successor_indexes = Vec::new();
            for (index, daemon_set) in daemon_sets.iter().flatten().enumerate() {
                if is_successor(daemon_set, &first_pod) {
                    successor_indexes.push(index);
                }
            }
            groups.entry(successor_indexes).or_insert(DetachedPods { first_pod, pods: Vec::new() }).pods.extend(pods);
        }
        for (successor_indexes, group) in groups {
            let id = self.build_pod_id(&format!("{}*", group.first_pod.get_metadata("generateName").as_text()));
            if let Some(daemon_sets) = &daemon_sets {
                let successors: Vec<&Value> =
                    successor_indexes.iter().filter_map(|index| daemon_sets.get(*index)).collect();
                self.hand_over_pods(&id, &group, &successors, request.stalled_ids.contains(&id)).await?;
            } else {
                let reason = RetentionReason::Deferred("this release is not fully applied".to_owned());
                self.result.retained_orphans.push((id, reason));
            }
        }
        Ok(())
    }

    /// Returns `None` unless the release is fully applied.
    async fn read_desired_daemon_sets(&self, request: &PruneRequest) -> Result<Option<Vec<Value>>, ApiError> {
        if request.prune_mode != PruneMode::Enabled {
            return Ok(None);
        }
        let mut daemon_sets = Vec::new();
        for (desired, _) in &request.desired_objects {
            if desired.id.is_kind("apps", "DaemonSet") {
                daemon_sets.push(match request.simulated_workloads.get(&desired.id) {
                    Some(simulated) => Some(simulated.clone()),
                    None => self.write_context.api.to_object_api(&desired.resource, &desired.id).get_object().await?,
                });
            }
        }
        Ok(daemon_sets.into_iter().collect())
    }

    async fn hand_over_pods(
        &mut self,
        id: &ObjectId,
        group: &DetachedPods,
        successors: &[&Value],
        is_stalled: bool,
    ) -> Result<(), ApiError> {
        let context = self.write_context;
        let mut handover = None;
        let mut retention_reason = None;
        if !successors.is_empty() {
            let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet",
                "metadata": {"uid": context.ownership.identity.claim.uid},
                "spec": {"template": {"spec": group.first_pod["spec"]}}});
            let pods = group.pods.iter().map(|entry| (entry.pod.clone(), entry.startup_state)).collect();
            let predecessors = Predecessors::DetachedPods { id, daemon_set: &daemon_set, pods };
            let evaluation = evaluate_handover(context, predecessors, successors, is_stalled).await?;
            self.result.skipped_checks.extend(evaluation.skipped_checks);
            if evaluation.status.is_none() {
                self.result.impacts.extend(evaluation.handover.impacts.iter().cloned());
            }
            retention_reason = evaluation.status.map(RetentionReason::Handover);
            handover = Some(evaluation.handover);
        }
        let resource = Resource::from_type::<core::Pod>();
        for DetachedPod { uid, resource_version, pod, .. } in &group.pods {
            let pod_id = self.build_pod_id(&pod.name);
            let permit = match &handover {
                Some(handover) => handover.approve_pod_deletion(&pod_id, pod),
                // Like a dropped DaemonSet without a successor, whose removal the release has requested.
                None => Impact::new(pod_id.clone(), None)
                    .approve_write(WriteRule::Sidecar { owns_removed_tolerations: true }),
            };
            let Some(permit) = permit else { continue };
            let object_api = context.api.to_object_api(&resource, &pod_id);
            match object_api.delete_object(uid, resource_version, context.mode, Some(&permit)).await {
                Ok(()) => self.result.changes.push((pod_id.clone(), ChangeType::Pruned, Transition::default())),
                Err(error) if error.is_conflict() => {
                    retention_reason
                        .get_or_insert(RetentionReason::Deferred("it is being modified concurrently".to_owned()));
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(reason) = retention_reason {
            self.result.retained_orphans.push((id.clone(), reason));
        }
        Ok(())
    }

    /// Lists this deployer's retained pods that neither a DaemonSet of the release nor a retained orphan takes over.
    async fn list_detached_pods(&self, request: &PruneRequest) -> Result<Vec<DetachedPods>, ApiError> {
        let context = self.write_context;
        let deployer_uid: Rc<str> = context.ownership.identity.claim.uid.as_str().into();
        let replaceable = request.desired_objects.iter().filter(|(desired, _)| desired.is_replaceable);
        let transferred_labels: Vec<_> = replaceable.map(|(desired, _)| compute_replaced_label(&desired.id)).collect();
        let is_existing_daemon_set = |owner: &OwnerReference| {
            let is_owner = |id: &ObjectId| id.is_kind("apps", "DaemonSet") && id.name == owner.name;
            let is_pruned =
                self.result.changes.iter().any(|(id, change, _)| *change == ChangeType::Pruned && is_owner(id));
            owner.is_kind("apps", "DaemonSet") && !is_pruned
        };
        let scope = ListScope::new(Resource::from_type::<core::Pod>(), Some(&context.api.namespace))
            .with_label_selector(keys::REPLACED_LABEL);
        let mut interner = Interner::default();
        let mut groups = BTreeMap::new();
        let add_pod = |json: &str| {
            let object: Value = serde_json::from_str(json)?;
            let owners = OwnerReference::list_from_object(&object);
            let metadata = LiveMetadata::from_object(&object);
            let label = object.get_label(keys::REPLACED_LABEL).unwrap_or_default().to_owned();
            if owners.iter().any(|owner| *owner.uid == *deployer_uid)
                && !owners.iter().any(is_existing_daemon_set)
                && !transferred_labels.contains(&label)
                && !metadata.is_deleting()
            {
                let message: PodMessage = serde_json::from_str(json)?;
                let pod = DetachedPod {
                    uid: metadata.uid,
                    resource_version: metadata.resource_version,
                    startup_state: message.get_startup_state(),
                    pod: message.into_pod_with_owner(deployer_uid.clone(), &mut interner),
                };
                groups.entry(label).or_insert(DetachedPods { first_pod: object, pods: Vec::new() }).pods.push(pod);
            }
            Ok(())
        };
        match context.impact_reader.build_list(&scope).visit_json_items(add_pod).await {
            // A sidecar that may not list pods has not retained any.
            Err(error) if error.is_forbidden() => Ok(Vec::new()),
            result => result.map(|()| groups.into_values().collect()),
        }
    }

    fn build_pod_id(&self, name: &str) -> ObjectId {
        Resource::from_type::<core::Pod>().build_id(&self.write_context.api.namespace, name)
    }
}
