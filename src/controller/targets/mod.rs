//! Tracks the objects that the targets match, and schedules patches for them.
//!
//! | [`TargetState`] | Trigger | Next state |
//! |---|---|---|
//! | any | The toleration request changes, or another target matches the object | `Pending` |
//! | any | The object needs no write | `InSync`, or `Skipped` if a list cannot be edited |
//! | any but `Queued` | Entries are missing from the object | `AwaitingPolicies` if a target supports a policy, otherwise `Queued` |
//! | any | A policy for the object has a newer claim | `Superseded` |
//! | any | A patch or a policy would reapply the entries for the fourth time in a day | `RetriesExhausted` |
//! | `AwaitingPolicies` | The policy sync finishes | `Queued`, or `Deferred` if the edit would lose a pod |
//! | `Deferred` | The timer fires | `AwaitingPolicies` if a target supports a policy, otherwise as for `Queued` |
//! | `Queued`, `Skipped` | The patch finishes | `InSync`, `Skipped` (retried by a timer), `Deferred` or `Superseded` |
//! | `Superseded` | The successor is deleted, or this sidecar's Deployment changes | `Queued`, unless a policy is superseded |
//!
//! Missing entries cause no transition from `Skipped` while a retry of the same edit is queued, from `Deferred`, from
//! `Superseded` while the newer claim is unchanged, or from `RetriesExhausted` until the settings change.

mod deferral;
mod policies;
pub mod reapply_counters;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub use self::tasks::TargetTaskResult;
use self::{policies::PolicyTracker, reapply_counters::ReapplyCounters};
use super::{
    context::ControllerContext,
    objects::ObjectTracker,
    queue::{Schedule, Task},
    reporter::Topic,
    stale_events::StaleEventFilter,
};
use crate::{
    cluster::{
        raw_object::RawObject,
        watch::{ListScope, WatchEvent},
    },
    object::{LiveMetadata, ObjectId},
    plan::catalog::KindCatalog,
    reconcile::targets::{
        evaluation::EditEvaluation,
        find::{MatchedObject, build_target_scope},
    },
    serve::events::EventReason,
    settings::{claim::Claim, toleration_source::TolerationSource},
    targets::{
        Target,
        admitted::AdmittedEntry,
        edit::{EditInput, TargetEdit, compute_edit, describe_overridden_entry},
        owner::{RECREATES_MESSAGE, format_revert_message},
        policy::Policy,
        reapply_counter::{ReapplyCounter, RevertMethod},
        request::TolerationRequest,
        settings_digest::compute_settings_digest,
    },
};

#[derive(Debug, Default)]
pub struct TargetTracker {
    install_namespace: String,
    /// The entries of the targets file.
    targets: Vec<Target>,
    /// Keyed by index in `targets`. A target whose kind is not served has no scope.
    scopes: BTreeMap<usize, ListScope>,
    /// The indices of the targets whose objects have been listed.
    listed_indices: BTreeSet<usize>,
    /// The source that the message of a deferral suggests changing.
    toleration_source: Option<TolerationSource>,
    /// `None` while the config is unknown.
    request: Option<TolerationRequest>,
    tracked_objects: BTreeMap<ObjectId, TrackedTarget>,
    policy_tracker: PolicyTracker,
    reapply_counters: ReapplyCounters,
    /// The UID of each object that a policy changed and that has not been verified yet. Used only in a single pass.
    unverified_objects: BTreeMap<ObjectId, Option<String>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
enum TargetState {
    #[default]
    Pending,
    AwaitingPolicies,
    Queued,
    InSync,
    /// A toleration list could not be edited, or the patch failed.
    Skipped,
    /// The edit would lose a pod, or its impact is unknown.
    Deferred,
    RetriesExhausted,
    Superseded(Box<Claim>),
}

#[derive(Debug)]
struct TrackedTarget {
    object: RawObject,
    /// The indices, in [`TargetTracker::targets`], of the targets that match the object.
    target_indices: BTreeSet<usize>,
    state: TargetState,
    /// The object changed while a patch was in progress.
    has_changed_during_write: bool,
    stale_event_filter: StaleEventFilter,
    /// A description of the last attempted edit. If the edit was skipped, only a timer retries the same edit.
    last_attempted_edit: String,
    edit_summary: Option<String>,
    /// The approved evaluation from the policy sync, which the patch reuses.
    evaluation: Option<EditEvaluation>,
    /// The digest of the settings with which the object was last in sync.
    synced_settings_digest: Option<String>,
}

/// A matched object, the policies that cover it, and the edit that it requires.
struct TargetPlan {
    matched_object: MatchedObject,
    policies: Vec<Policy>,
    edit: TargetEdit,
}

impl TargetPlan {
    fn uses_policy(&self) -> bool {
        self.policies.iter().any(|policy| !policy.record.tolerations.is_empty())
    }
}

impl TargetTracker {
    pub fn new(targets: &[Target], install_namespace: &str) -> Self {
        Self { install_namespace: install_namespace.to_owned(), targets: targets.to_vec(), ..Self::default() }
    }

    /// Resolves the list scope of each target. Returns the API versions of the targets whose kind is unresolved.
    pub fn resolve_scopes(&mut self, catalog: &KindCatalog) -> Vec<String> {
        let mut unresolved_api_versions = Vec::new();
        for (index, target) in self.targets.iter().enumerate() {
            match catalog.resolve_kind(&target.api_version, &target.kind) {
                Some(resource) => {
                    self.scopes.insert(index, build_target_scope(target, resource, &self.install_namespace));
                }
                None => unresolved_api_versions.push(target.api_version.clone()),
            }
        }
        unresolved_api_versions
    }

    pub fn iter_scopes(&self) -> impl Iterator<Item = &ListScope> {
        self.scopes.values()
    }

    pub fn set_request(&mut self, request: Option<TolerationRequest>, context: &mut ControllerContext) {
        if self.request == request || self.targets.is_empty() {
            return;
        }
        if let Some(request) = &request {
            self.reapply_counters.reset_on_settings_change(compute_settings_digest(&request.requested, &self.targets));
            context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
        }
        self.request = request;
        for tracked in self.tracked_objects.values_mut() {
            tracked.state = TargetState::Pending;
            tracked.evaluation = None;
            tracked.stale_event_filter.set_known_version(None);
        }
        self.reconcile_all_objects(context);
    }

    pub fn handle_watch_event(
        &mut self,
        scope: &ListScope,
        event: &WatchEvent,
        objects: &ObjectTracker,
        context: &mut ControllerContext,
    ) {
        let target_indices: BTreeSet<usize> =
            self.scopes.iter().filter(|(_, target_scope)| *target_scope == scope).map(|(index, _)| *index).collect();
        let mut remove_matches = |is_removed: &dyn Fn(&ObjectId) -> bool| {
            self.tracked_objects.retain(|id, tracked| {
                tracked.target_indices.retain(|index| !(target_indices.contains(index) && is_removed(id)));
                if tracked.target_indices.is_empty() {
                    context.queue.cancel_task(&Task::PatchTarget(id.clone()));
                    context.reporter.clear_topic(&Topic::Target(id.clone()));
                }
                !tracked.target_indices.is_empty()
            });
        };
        match event {
            _ if target_indices.is_empty() => {}
            WatchEvent::Recovered => {}
            WatchEvent::Failed(_) => {
                for tracked in self
                    .tracked_objects
                    .values_mut()
                    .filter(|tracked| !tracked.target_indices.is_disjoint(&target_indices))
                {
                    tracked.stale_event_filter.mark_watch_interrupted();
                }
            }
            WatchEvent::Listed(listed_ids) => {
                remove_matches(&|id| !listed_ids.contains(id));
                self.listed_indices.extend(target_indices);
                if listed_ids.is_empty() {
                    let message = format!("a target currently matches no objects: {scope}");
                    context.reporter.log_info(Topic::NoMatch(Box::new(scope.clone())), &message);
                }
            }
            WatchEvent::Removed(raw_object) => remove_matches(&|id| *id == scope.get_object_id(raw_object)),
            // Ignore managed objects that a selector matches, because they already inherit the tolerations.
            WatchEvent::Present(raw_object)
                if objects.managed_objects.contains_key(&scope.get_object_id(raw_object)) => {}
            WatchEvent::Present(raw_object) => {
                let id = scope.get_object_id(raw_object);
                let tracked =
                    self.tracked_objects.entry(id.clone()).or_insert_with(|| TrackedTarget::new(raw_object.clone()));
                tracked.object = raw_object.clone();
                tracked.stale_event_filter.record_event();
                if !tracked.target_indices.is_superset(&target_indices) {
                    tracked.state = TargetState::Pending;
                    tracked.synced_settings_digest = None;
                }
                tracked.target_indices.extend(target_indices);
                self.reconcile_object(&id, context);
            }
        }
    }

    fn build_matched_object(&self, tracked: &TrackedTarget) -> Option<MatchedObject> {
        let resource = self.scopes.get(tracked.target_indices.first()?)?.resource.clone();
        let targets = tracked.target_indices.iter().filter_map(|index| self.targets.get(*index)).cloned().collect();
        Some(MatchedObject { object: tracked.object.to_value(&resource)?, resource, targets })
    }

    fn build_plan(&self, id: &ObjectId) -> Option<TargetPlan> {
        let request = self.request.as_ref()?;
        let tracked = self.tracked_objects.get(id)?;
        let matched_object = self.build_matched_object(tracked)?;
        let policies = self.policy_tracker.find_covering_policies(id, &tracked.target_indices);
        let input = EditInput { object: &matched_object.object, targets: &matched_object.targets, policies: &policies };
        let edit = compute_edit(input, request, &[]);
        Some(TargetPlan { matched_object, policies, edit })
    }

    fn reconcile_all_objects(&mut self, context: &mut ControllerContext) {
        for id in self.tracked_objects.keys().cloned().collect::<Vec<_>>() {
            self.reconcile_object(&id, context);
        }
    }

    fn reconcile_object(&mut self, id: &ObjectId, context: &mut ControllerContext) {
        let task = Task::PatchTarget(id.clone());
        let Some(tracked) = self.tracked_objects.get_mut(id) else { return };
        tracked.has_changed_during_write = context.queue.is_running(&task);
        if tracked.has_changed_during_write
            || tracked.stale_event_filter.is_stale(tracked.object.get_resource_version())
        {
            return;
        }
        if let Some(claim) = self.policy_tracker.find_superseding_claim(&tracked.target_indices) {
            return tracked.mark_superseded(id, claim, self.request.as_ref(), context);
        }
        let Some(plan) = self.build_plan(id) else { return };
        let exhausted_by = self.count_admission(id, &plan, context);
        let (Some(request), Some(tracked)) = (&self.request, self.tracked_objects.get_mut(id)) else { return };
        let TargetPlan { matched_object: MatchedObject { object, targets, .. }, edit, .. } = &plan;
        if let Some(revert_method) = exhausted_by {
            return tracked.mark_retries_exhausted(id, object, revert_method, context);
        }
        if edit.updated_object.is_none() && edit.uninitialized_lists.is_empty() {
            context.queue.cancel_task(&task);
            for entry in &edit.overridden {
                let message = format!("{id}: {}", describe_overridden_entry(entry));
                context.reporter.report_warning_once(EventReason::PodImpact, message.clone(), message);
            }
            // The owner's write, through a policy, has preceded the patch.
            for impact in tracked.evaluation.take().iter().flat_map(|evaluation| &evaluation.impacts) {
                context.reporter.report_impact(impact, true);
            }
            if plan.policies.iter().any(|policy| policy.defers_object(id)) {
                context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
            }
            if edit.skip_reasons.is_empty() {
                tracked.synced_settings_digest = Some(self.reapply_counters.get_settings_digest().to_owned());
            }
            return tracked.set_outcome(id, &edit.skip_reasons, context);
        }
        let attempted_edit =
            format!("{:?} {:?} {:?}", edit.format_summary(), edit.uninitialized_lists, edit.skip_reasons);
        match &tracked.state {
            TargetState::AwaitingPolicies | TargetState::Queued => {}
            TargetState::Deferred if context.queue.is_pending(&task) => {}
            TargetState::Skipped
                if tracked.last_attempted_edit == attempted_edit && context.queue.is_pending(&task) => {}
            // The successor's request takes precedence over this sidecar's request.
            TargetState::Superseded(claim) if request.find_superseding_claim(object).as_ref() == Some(claim) => {}
            _ if targets
                .iter()
                .any(|target| Policy::from_target(target, &self.install_namespace, request).is_some()) =>
            {
                tracked.state = TargetState::AwaitingPolicies;
                context.queue.cancel_task(&task);
                context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
            }
            _ => tracked.schedule_patch(id, context),
        }
        tracked.last_attempted_edit = attempted_edit;
    }

    /// Counts an object that this sidecar's policy mutated on creation. Returns the owner's revert method if the retries
    /// for `id` are exhausted.
    fn count_admission(
        &mut self,
        id: &ObjectId,
        plan: &TargetPlan,
        context: &mut ControllerContext,
    ) -> Option<RevertMethod> {
        let object = &plan.matched_object.object;
        let now = context.repair_limiter.get_current_time_millis();
        let uses_policy = plan.uses_policy();
        let request = self.request.as_ref()?;
        let uid = LiveMetadata::from_object(object).uid;
        let is_admitted =
            AdmittedEntry::list_from_object(object).iter().any(|(_, admitted)| admitted.is_written_for(request));
        let counter = self.reapply_counters.get_counter_mut(id, uses_policy);
        if is_admitted
            && plan.edit.added.is_empty()
            && uses_policy
            && counter.as_ref().is_none_or(|counter| counter.uid != uid && counter.exhausted_by.is_none())
        {
            if counter.is_none_or(|counter| counter.check_reapply_limit(now, RevertMethod::Recreates)) {
                self.reapply_counters.record_apply(id, &uid, true, now);
            } else {
                context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
            }
            schedule_counter_save(context);
        }
        // Ignore `exhausted_by` if the owner now sets the tolerations itself: nothing is added by a patch or the policy.
        let exhausted_by = self.reapply_counters.get_counter_mut(id, uses_policy)?.exhausted_by?;
        (plan.edit.applies_entries() || (is_admitted && exhausted_by == RevertMethod::Recreates))
            .then_some(exhausted_by)
    }

    pub fn requeue_superseded_objects(&mut self, context: &mut ControllerContext) {
        if self.policy_tracker.has_superseded_policy() {
            context.queue.schedule_task(Task::SyncPolicies, Schedule::Immediate);
        }
        for (id, tracked) in &mut self.tracked_objects {
            if matches!(tracked.state, TargetState::Superseded(_))
                && self.policy_tracker.find_superseding_claim(&tracked.target_indices).is_none()
            {
                tracked.schedule_patch(id, context);
            }
        }
    }

    pub fn load_counters(&mut self, recorded: &BTreeMap<String, ReapplyCounter>) {
        self.reapply_counters.load_counters(recorded);
    }

    pub fn export_counters(&mut self, now: i64) -> BTreeMap<String, ReapplyCounter> {
        if self.targets.is_empty() {
            BTreeMap::new()
        } else {
            self.reapply_counters.export_counters(now, |id| self.tracked_objects.contains_key(id))
        }
    }

    pub fn len(&self) -> usize {
        self.tracked_objects.len()
    }

    pub fn list_out_of_sync(&self) -> Vec<Topic> {
        let mut topics = Vec::new();
        for (id, tracked) in &self.tracked_objects {
            if !matches!(tracked.state, TargetState::InSync | TargetState::Superseded(_)) {
                topics.push(Topic::Target(id.clone()));
            }
        }
        if self.policy_tracker.has_failed {
            topics.push(Topic::Policies);
        }
        topics
    }

    /// Iterates over the summary lines of a single pass: one for each written policy and each matched object.
    pub fn iter_summary_lines(&self) -> impl Iterator<Item = String> {
        let object_lines =
            self.tracked_objects.iter().map(|(id, tracked)| match (&tracked.state, &tracked.edit_summary) {
                (TargetState::RetriesExhausted, _) => format!("{id} given up on"),
                (TargetState::Deferred, _) => format!("{id} deferred"),
                (_, Some(summary)) => format!("{id} {summary}"),
                (TargetState::InSync, None) => format!("{id} unchanged"),
                _ => format!("{id} left"),
            });
        self.policy_tracker.summary_lines.iter().cloned().chain(object_lines)
    }
}

/// Saves the counters immediately: if the process exited before the save, the next process would allow an extra reapply.
fn schedule_counter_save(context: &mut ControllerContext) {
    context.queue.schedule_task(Task::SaveBackoffState, Schedule::Immediate);
}

impl TrackedTarget {
    fn new(object: RawObject) -> Self {
        Self {
            object,
            target_indices: BTreeSet::new(),
            state: TargetState::Pending,
            has_changed_during_write: false,
            stale_event_filter: StaleEventFilter::default(),
            last_attempted_edit: String::new(),
            edit_summary: None,
            evaluation: None,
            synced_settings_digest: None,
        }
    }

    fn schedule_patch(&mut self, id: &ObjectId, context: &mut ControllerContext) {
        self.state = TargetState::Queued;
        context.queue.schedule_task(Task::PatchTarget(id.clone()), Schedule::Immediate);
    }

    fn set_outcome(&mut self, id: &ObjectId, skip_reasons: &[String], context: &mut ControllerContext) {
        let topic = Topic::Target(id.clone());
        if skip_reasons.is_empty() {
            self.state = TargetState::InSync;
            context.reporter.clear_topic(&topic);
        } else {
            self.state = TargetState::Skipped;
            context.reporter.report_warning(
                topic,
                EventReason::TargetLeft,
                format!("{id} is skipped: {}", skip_reasons.join("; ")),
            );
        }
    }

    fn mark_retries_exhausted(
        &mut self,
        id: &ObjectId,
        object: &Value,
        revert_method: RevertMethod,
        context: &mut ControllerContext,
    ) {
        self.state = TargetState::RetriesExhausted;
        let action = if revert_method == RevertMethod::Recreates {
            RECREATES_MESSAGE
        } else {
            "repeatedly removes the tolerations"
        };
        let message = format!(
            "retries for {id} are exhausted until the settings change: {}",
            format_revert_message(object, action)
        );
        context.reporter.report_warning(Topic::Target(id.clone()), EventReason::Contested, message);
    }

    fn mark_superseded(
        &mut self,
        id: &ObjectId,
        claim: &Claim,
        request: Option<&TolerationRequest>,
        context: &mut ControllerContext,
    ) {
        let identity = request.and_then(|request| request.deployer.as_ref());
        context.reporter.report_superseded_object(Topic::Target(id.clone()), id, claim, identity);
        self.state = TargetState::Superseded(Box::new(claim.clone()));
    }
}
