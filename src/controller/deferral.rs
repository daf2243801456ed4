//! Coordinates the deferred update of a workload with the updates of the ConfigMaps and Secrets that it uses.
//!
//! The updates are retried together and in stages, so that a new pod never starts with outdated configuration.

use super::{
    context::ControllerContext,
    managed_object::ManagedObject,
    objects::ObjectTracker,
    queue::{Schedule, Task},
};
use crate::{
    object::{ObjectId, kinds::Resource},
    plan::{ApplyStage, apply::SyncOutcome, live::LiveState},
    reconcile::apply::ApplyRelations,
};

impl ObjectTracker {
    pub fn build_apply_relations(&self, managed: &ManagedObject) -> ApplyRelations {
        let id = &managed.desired.id;
        let mut relations =
            ApplyRelations { are_dependencies_applied: is_deferred(managed), ..ApplyRelations::default() };
        if id.has_data_keys() {
            for workload in self.iter_manifest_objects().filter(|workload| may_update_with_config(workload, id)) {
                relations.updated_workloads.push(workload.desired.clone());
            }
        }
        for reference in managed.desired.content.iter().flat_map(|content| &content.config_references) {
            let Some(resource) = Resource::find_builtin("v1", reference.kind) else { continue };
            let config_id = resource.build_id(id.namespace.as_deref().unwrap_or_default(), &reference.name);
            if self.managed_objects.get(&config_id).is_some_and(is_deferred) {
                relations.deferred_configs.push(config_id);
            }
        }
        relations
    }

    /// Runs [`Task::RetryDeferredUpdates`].
    pub fn schedule_deferred_updates(&self, context: &mut ControllerContext) {
        for managed in self.iter_manifest_objects().filter(|managed| is_deferred(managed)) {
            let stage = if managed.desired.is_workload() { ApplyStage::Workloads } else { ApplyStage::ConfigUpdates };
            context.queue.schedule_task(managed.to_task(), Schedule::InStage(stage));
        }
    }
}

/// Retries the deferred updates without delay. Called when the cause of a deferral may have ended.
pub fn expedite_deferred_updates(context: &mut ControllerContext) {
    if context.queue.is_pending(&Task::RetryDeferredUpdates) {
        context.queue.reset_backoff(&Task::RetryDeferredUpdates);
        context.queue.schedule_task(Task::RetryDeferredUpdates, Schedule::Immediate);
    }
}

fn is_deferred(managed: &ManagedObject) -> bool {
    matches!(managed.get_outcome(), Some(SyncOutcome::Deferred(_) | SyncOutcome::AwaitingDependencies))
}

/// Whether `workload` uses the ConfigMap or Secret `config_id`, and its pod template may be about to change.
fn may_update_with_config(workload: &ManagedObject, config_id: &ObjectId) -> bool {
    let Some(content) = &workload.desired.content else { return false };
    let live_references = match &workload.apply_state.live_state {
        LiveState::Absent => return false,
        LiveState::Present(live) if live.is_paused || live.template_digest == content.template_digest => return false,
        LiveState::Present(live) => &live.config_references[..],
        LiveState::Unknown | LiveState::Unlisted => &[],
    };
    workload.desired.id.namespace == config_id.namespace
        && content.config_references.iter().chain(live_references).any(|reference| reference.matches_id(config_id))
}
