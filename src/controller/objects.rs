//! Tracks the managed objects, and routes each watch event to the object that it describes.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{
    context::ControllerContext,
    managed_object::{ManagedObject, Observation},
    queue::Task,
    reporter::Topic,
};
use crate::{
    cluster::watch::{ListScope, WatchEvent},
    manifest::directives::Lifetime,
    object::ObjectId,
    plan::{DesiredObject, apply::SyncOutcome, record::inventory::InventoryEntry},
};

#[derive(Debug, Default)]
pub struct ObjectTracker {
    /// The objects in the manifests, and the record.
    pub managed_objects: BTreeMap<ObjectId, ManagedObject>,
    /// Objects whose kind is not served, or that are defined more than once in the manifests.
    pub unresolved_ids: Vec<ObjectId>,
    pub scopes: BTreeSet<Rc<ListScope>>,
}

impl ObjectTracker {
    /// Replaces the manifest objects with `desired_objects`. Returns the IDs of the objects that are no longer desired.
    pub fn set_desired_objects(
        &mut self,
        desired_objects: Vec<DesiredObject>,
        context: &mut ControllerContext,
    ) -> Vec<ObjectId> {
        let mut previous_objects = std::mem::take(&mut self.managed_objects);
        let mut scopes = BTreeSet::<Rc<ListScope>>::new();
        self.managed_objects.extend(previous_objects.extract_if(.., |_, managed| managed.is_record));
        scopes.extend(self.managed_objects.values().map(|record| record.scope.clone()));
        for desired in desired_objects.into_iter().map(Rc::new) {
            let scope = ListScope::from_managed_object(&desired.resource, &desired.id);
            let scope = scopes.get(&scope).cloned().unwrap_or_else(|| Rc::new(scope));
            scopes.insert(scope.clone());
            let mut managed = previous_objects
                .remove(&desired.id)
                .unwrap_or_else(|| ManagedObject::new(desired.clone(), scope.clone(), false));
            managed.scope = scope;
            managed.set_desired(desired, context);
            self.managed_objects.insert(managed.desired.id.clone(), managed);
        }
        self.scopes = scopes;
        for id in previous_objects.keys() {
            context.queue.cancel_task(&Task::ApplyObject(id.clone()));
            context.reporter.clear_topic(&Topic::Object(id.clone()));
        }
        previous_objects.into_keys().collect()
    }

    pub fn set_desired_record(&mut self, record: DesiredObject, scope: ListScope, context: &mut ControllerContext) {
        let record = Rc::new(record);
        let scope = Rc::new(scope);
        for (id, replaced) in self.managed_objects.extract_if(.., |id, managed| managed.is_record && *id != record.id) {
            context.queue.cancel_task(&Task::ApplyObject(id));
            self.scopes.remove(&replaced.scope);
        }
        self.scopes.insert(scope.clone());
        let managed = self
            .managed_objects
            .entry(record.id.clone())
            .or_insert_with(|| ManagedObject::new(record.clone(), scope, true));
        managed.set_desired(record, context);
    }

    /// Applies `event` to the objects in `scope`. Returns whether an object's sync state or rollout status changed.
    pub fn handle_watch_event(
        &mut self,
        scope: &ListScope,
        event: &WatchEvent,
        context: &mut ControllerContext,
    ) -> bool {
        let objects_in_scope = self.managed_objects.iter_mut().filter(|(_, managed)| *managed.scope == *scope);
        let (raw_object, observation) = match event {
            WatchEvent::Present(raw_object) => (raw_object, Observation::Present(raw_object.clone())),
            WatchEvent::Removed(raw_object) => (raw_object, Observation::Deleted(raw_object.clone())),
            WatchEvent::Listed(listed_ids) => {
                for (id, managed) in objects_in_scope {
                    if !listed_ids.contains(id) {
                        managed.handle_observation(Observation::Unlisted, context);
                    }
                }
                return false;
            }
            WatchEvent::Failed(_) => {
                for (_, managed) in objects_in_scope {
                    managed.handle_observation(Observation::WatchInterrupted, context);
                }
                return false;
            }
            WatchEvent::Recovered => return false,
        };
        let Some(managed) =
            self.managed_objects.get_mut(&scope.get_object_id(raw_object)).filter(|managed| *managed.scope == *scope)
        else {
            return false;
        };
        let get_progress = |managed: &ManagedObject| {
            (managed.sync_state.clone(), managed.apply_state.live_state.as_present().map(|live| live.rollout.clone()))
        };
        let previous_progress = get_progress(managed);
        managed.handle_observation(observation, context);
        previous_progress != get_progress(managed)
    }

    pub fn iter_manifest_objects(&self) -> impl Iterator<Item = &ManagedObject> {
        self.managed_objects.values().filter(|managed| !managed.is_record)
    }

    /// Builds the inventory: the entries for objects that a later release may prune, and for the workloads whose
    /// digests verify the record's config.
    pub fn build_inventory(&self, install_namespace: &str) -> BTreeSet<InventoryEntry> {
        let inventory_objects = self
            .iter_manifest_objects()
            .map(|managed| &managed.desired)
            .filter(|desired| desired.lifetime != Lifetime::Retained || desired.is_workload());
        inventory_objects.map(|desired| InventoryEntry::from_object_id(&desired.id, install_namespace)).collect()
    }

    /// Whether every object is resolved and is either in sync or paused.
    pub fn are_all_applied(&self) -> bool {
        self.unresolved_ids.is_empty()
            && self
                .managed_objects
                .values()
                .all(|managed| matches!(managed.get_outcome(), Some(SyncOutcome::InSync | SyncOutcome::Paused)))
    }

    pub fn is_replacing(&self) -> bool {
        self.managed_objects.values().any(ManagedObject::is_replacing)
    }
}
