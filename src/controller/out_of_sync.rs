//! Lists what is out of sync. The metric, the exit code and the config resource's conditions all use this list.

use super::{Controller, inputs::Phase, managed_object::ManagedObject, queue::Task, reporter::Topic};
use crate::{
    object::{ObjectId, parse_api_group},
    plan::apply::SyncOutcome,
};

impl Controller {
    /// Returns an entry for each object, target, inventory entry and watch that is not confirmed to be in sync: the
    /// topic under which its cause is reported.
    pub(super) fn list_out_of_sync(&self) -> Vec<Topic> {
        let objects = &self.object_tracker;
        let mut topics: Vec<Topic> =
            objects.managed_objects.values().filter_map(|managed| self.find_object_problem(managed)).collect();
        topics.extend(objects.unresolved_ids.iter().map(|id| self.select_unresolved_topic(id)));
        topics.extend(self.target_tracker.list_out_of_sync());
        for (id, topic) in &self.orphan_tracker.out_of_sync_topics {
            if !objects.managed_objects.contains_key(id) {
                topics.push(topic.clone());
            }
        }
        topics.extend(self.orphan_tracker.unreadable_entries.iter().cloned().map(Topic::Inventory));
        for scope in self.watch_registry.failing_scopes.iter().filter(|scope| !objects.scopes.contains(*scope)) {
            topics.push(Topic::Watch(Box::new(scope.clone())));
        }
        if objects.unresolved_ids.is_empty() {
            topics.extend(self.kind_tracker.iter_failed_api_versions().cloned().map(Topic::Discovery));
        }
        if self.progress.has_bundle_ownership_failed {
            topics.push(Topic::BundleObjects);
        }
        if let Some(inputs) = &self.config_inputs {
            let is_creation_due =
                inputs.has_creation_failed || self.context.queue.is_pending(&Task::CreateConfigResource);
            if inputs.resource.is_absent() && is_creation_due {
                topics.push(Topic::Object(inputs.id.clone()));
            }
            if self.status_limiter.has_failed() {
                topics.push(Topic::ConfigStatus);
            }
        }
        topics
    }

    /// Returns the topic that explains why no content is applied, if that is the case.
    pub(super) fn find_input_problem(&self) -> Option<Topic> {
        if self.rendered_manifests.has_content() {
            None
        } else if self.rendered_manifests.error.is_some() {
            Some(Topic::Rendering)
        } else if self.inputs.get_config_source().is_known() {
            Some(Topic::ConfigInputs)
        } else {
            Some(Topic::Subscription)
        }
    }

    fn find_object_problem(&self, managed: &ManagedObject) -> Option<Topic> {
        let id = &managed.desired.id;
        let handovers = &self.replacement_handovers;
        let Some(identity) = self.inputs.identity().filter(|_| self.inputs.get_phase() != Phase::WatchFailed) else {
            return Some(Topic::Object(id.clone()));
        };
        if self.watch_registry.failing_scopes.contains(&*managed.scope) {
            Some(Topic::Watch(Box::new((*managed.scope).clone())))
        } else if !managed.is_in_sync(identity) {
            Some(match managed.get_outcome() {
                Some(SyncOutcome::InSync | SyncOutcome::Paused) => Topic::Pods(id.clone()),
                Some(SyncOutcome::Waiting) => self.find_input_problem().unwrap_or_else(|| Topic::Object(id.clone())),
                _ => Topic::Object(id.clone()),
            })
        } else if handovers.is_in_progress(id) && handovers.is_out_of_sync(id, self.config.mode) {
            Some(Topic::Handover(id.clone()))
        } else {
            self.orphan_tracker.out_of_sync_topics.get(id).cloned()
        }
    }

    fn select_unresolved_topic(&self, id: &ObjectId) -> Topic {
        if self.object_tracker.managed_objects.contains_key(id) {
            return Topic::Duplicate(id.clone());
        }
        let mut failed_versions = self.kind_tracker.iter_failed_api_versions();
        match failed_versions.find(|api_version| parse_api_group(api_version) == id.group) {
            Some(api_version) => Topic::Discovery(api_version.clone()),
            None => Topic::Object(id.clone()),
        }
    }
}
