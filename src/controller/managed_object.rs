//! The state machine of one managed object: tracks the live state and schedules writes.

use std::{rc::Rc, time::Duration};

use serde_json::Value;

use super::{
    context::{ControllerContext, Drift},
    queue::{Schedule, Task},
    reporter::Topic,
    stale_events::StaleEventFilter,
};
use crate::{
    backoff::Backoff,
    cluster::{
        error::{ApiError, Failure},
        raw_object::RawObject,
        watch::ListScope,
    },
    object::keys,
    plan::{
        ApplyStage, DesiredObject,
        apply::{ApplyStep, SyncOutcome},
        live::{LiveObject, LiveState, shared_grants::Grant},
        record::repair_backoff::RepairBackoff,
    },
    reconcile::{
        ChangeType,
        apply::{ApplyResult, ApplyState, build_object_redactor},
    },
    serve::events::EventReason,
    settings::claim::SidecarIdentity,
};

/// The timeout, in a single pass, for a deleted object to be removed so that its replacement can be created.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Debug, Clone, PartialEq)]
pub enum SyncState {
    Pending,
    Completed(SyncOutcome),
    Drifted,
    Failed(Failure),
}

#[derive(Debug)]
pub enum Observation {
    Present(RawObject),
    Deleted(RawObject),
    /// The object is missing from a new list response.
    Unlisted,
    /// The watch failed. The next list response is accepted even if its `resourceVersion` is lower, as after a restore
    /// of etcd.
    WatchInterrupted,
}

/// Identifies the desired state of a write: the content hash and the ownership hash.
pub type DesiredHashes = Option<(Option<u64>, u64)>;

#[derive(Debug)]
pub struct ManagedObject {
    pub desired: Rc<DesiredObject>,
    pub scope: Rc<ListScope>,
    pub apply_state: ApplyState,
    pub sync_state: SyncState,
    pub desired_hashes: DesiredHashes,
    /// The record is applied outside of the stages, and its updates emit no Event.
    pub is_record: bool,
    last_change: Option<ChangeType>,
    has_rejected_pods: bool,
    /// Observations received during a write. The write's response determines which observations are stale.
    deferred_observations: Vec<Observation>,
    stale_event_filter: StaleEventFilter,
}

impl ManagedObject {
    pub fn new(desired: Rc<DesiredObject>, scope: Rc<ListScope>, is_record: bool) -> Self {
        Self {
            desired,
            scope,
            apply_state: ApplyState::default(),
            sync_state: SyncState::Pending,
            desired_hashes: None,
            is_record,
            last_change: None,
            has_rejected_pods: false,
            deferred_observations: Vec::new(),
            stale_event_filter: StaleEventFilter::default(),
        }
    }

    pub fn to_task(&self) -> Task {
        Task::ApplyObject(self.desired.id.clone())
    }

    pub fn get_outcome(&self) -> Option<&SyncOutcome> {
        if let SyncState::Completed(outcome) = &self.sync_state { Some(outcome) } else { None }
    }

    /// Sets the desired state. A change to `desired_hashes` bypasses any backoff; otherwise the backoff continues.
    pub fn set_desired(&mut self, desired: Rc<DesiredObject>, context: &mut ControllerContext) {
        self.desired = desired;
        let Some(ownership) = context.ownership.clone() else { return };
        let content_hash = self.desired.content.as_ref().map(|content| content.hash);
        let previous_hashes = self.desired_hashes.replace((content_hash, ownership.compute_hash(&self.desired)));
        let is_running = context.queue.is_running(&self.to_task());
        if previous_hashes == self.desired_hashes {
            // A change to the Deployment can change which claim takes precedence.
            if !is_running && self.get_outcome().is_some() && self.apply_state.live_state.as_present().is_some() {
                self.reconcile_state(context);
            }
            return;
        }
        self.sync_state = SyncState::Pending;
        // Restore `last_applied` from the record, so that a restart does not bypass the repair backoff.
        let is_claimed = |live: &LiveObject| ownership.is_claimed(&self.desired, live);
        if previous_hashes.is_none()
            && !context.mode.is_single_pass()
            && self.apply_state.live_state.as_present().is_some_and(is_claimed)
        {
            self.apply_state.last_applied =
                context.repair_limiter.get_backoff(&self.desired.id).and_then(|backoff| backoff.last_applied);
            if self.apply_state.build_apply_context(&self.desired, &ownership).is_drift() {
                self.sync_state = SyncState::Drifted;
                return self.reconcile_state(context);
            }
        }
        if is_running || !self.try_complete_sync(context) {
            context.queue.schedule_task(
                self.to_task(),
                if self.is_record { Schedule::Immediate } else { Schedule::InStage(self.desired.get_stage()) },
            );
        }
    }

    pub fn handle_observation(&mut self, observation: Observation, context: &mut ControllerContext) {
        if context.queue.is_running(&self.to_task()) {
            if let (Some(Observation::Present(_)), Observation::Present(_)) =
                (self.deferred_observations.last(), &observation)
            {
                self.deferred_observations.pop();
            }
            return self.deferred_observations.push(observation);
        }
        let known_version = self.apply_state.live_state.as_present().map(|live| live.resource_version.as_str());
        self.stale_event_filter.record_event();
        let is_stale = |raw_object: &RawObject| {
            known_version == Some(raw_object.get_resource_version())
                || self.stale_event_filter.is_stale(raw_object.get_resource_version())
        };
        self.apply_state.live_state = match observation {
            Observation::WatchInterrupted => return self.stale_event_filter.mark_watch_interrupted(),
            Observation::Present(raw_object) | Observation::Deleted(raw_object) if is_stale(&raw_object) => return,
            Observation::Present(raw_object) => raw_object
                .to_value(&self.scope.resource)
                .map_or(LiveState::Unknown, |object| build_live_state(&object, context)),
            Observation::Unlisted if self.sync_state == SyncState::Pending && known_version.is_none() => {
                LiveState::Unlisted
            }
            Observation::Unlisted if matches!(self.apply_state.live_state, LiveState::Absent) => return,
            // The object may only have lost the managed label, so it is read by name before any write.
            Observation::Deleted(_) | Observation::Unlisted => LiveState::Unknown,
        };
        self.update_known_version();
        self.reconcile_state(context);
    }

    fn update_known_version(&mut self) {
        let live = self.apply_state.live_state.as_present();
        self.stale_event_filter.set_known_version(live.map(|live| live.resource_version.as_str()));
    }

    /// Handles the result of [`Task::ReadObject`].
    pub fn handle_read_result(&mut self, result: Result<Option<Value>, ApiError>, context: &mut ControllerContext) {
        if self.sync_state == SyncState::Drifted && !context.queue.is_running(&self.to_task()) {
            self.apply_state.live_state =
                result.ok().flatten().map_or(LiveState::Absent, |object| build_live_state(&object, context));
            self.update_known_version();
            self.reconcile_state(context);
        }
    }

    fn reconcile_state(&mut self, context: &mut ControllerContext) {
        let Some(ownership) = context.ownership.clone() else { return };
        if self.try_complete_sync(context) {
            return;
        }
        let task = self.to_task();
        let live = self.apply_state.live_state.as_present();
        let apply_context = self.apply_state.build_apply_context(&self.desired, &ownership);
        match &self.sync_state {
            // A status update does not justify an early retry. A deletion does, and is handled by the last arm.
            SyncState::Failed(_) if live.is_some_and(|live| ownership.is_claimed(&self.desired, live)) => {}
            SyncState::Completed(SyncOutcome::InSync | SyncOutcome::Deleting(_)) | SyncState::Drifted
                if apply_context.is_drift() && self.apply_state.superseding_claim.is_none() =>
            {
                let drift = live.map_or(Drift::Deletion, |live| Drift::Edit {
                    field_manager: live.last_editor.as_deref(),
                    restarts_pods: apply_context.is_restart_required(),
                });
                self.sync_state = SyncState::Drifted;
                self.schedule_repair(drift, context);
            }
            SyncState::Completed(SyncOutcome::Deferred(_) | SyncOutcome::AwaitingDependencies) => {
                if !live.is_some_and(|live| ownership.is_claimed(&self.desired, live)) {
                    context.queue.schedule_task(Task::RetryDeferredUpdates, Schedule::Immediate);
                }
            }
            SyncState::Pending if context.queue.is_pending(&task) => {}
            _ => {
                self.sync_state = SyncState::Pending;
                context.queue.schedule_task(task, Schedule::Immediate);
            }
        }
    }

    fn schedule_repair(&self, drift: Drift<'_>, context: &mut ControllerContext) {
        let id = &self.desired.id;
        // The repair delay depends on the live object, and the watch omits objects without the managed label.
        if context.repair_limiter.get_backoff(id).is_some_and(RepairBackoff::is_backing_off) {
            match &self.apply_state.live_state {
                LiveState::Unknown => {
                    return context.queue.schedule_task(Task::ReadObject(id.clone()), Schedule::Immediate);
                }
                LiveState::Present(live) if !live.has_managed_label => {
                    context.queue.schedule_retry(Task::ReadObject(id.clone()), Backoff::MAX_REJECTION_DELAY);
                }
                _ => {}
            }
        }
        context.schedule_repair(self.to_task(), id, drift);
    }

    /// Sets the state to `Completed` and returns true if the object needs no API request.
    fn try_complete_sync(&mut self, context: &mut ControllerContext) -> bool {
        let Some(ownership) = context.ownership.clone() else { return false };
        if self.apply_state.live_state.as_present().is_none() {
            return false;
        }
        match self.apply_state.build_apply_context(&self.desired, &ownership).select_next_step() {
            // An API request is required to verify that the holder of a new claim still exists.
            ApplyStep::Done(SyncOutcome::Superseded(claim))
                if self.get_outcome() != Some(&SyncOutcome::Superseded(claim.clone())) =>
            {
                self.apply_state.superseding_claim = Some(claim);
                false
            }
            ApplyStep::Done(outcome) => {
                if !matches!(outcome, SyncOutcome::Superseded(_) | SyncOutcome::Deleting(_)) {
                    context.queue.cancel_task(&self.to_task());
                    self.apply_state.superseding_claim = None;
                }
                self.set_sync_state(SyncState::Completed(outcome), false, context);
                true
            }
            _ => false,
        }
    }

    /// Handles the result of [`Task::ApplyObject`]. `attempted_hashes` are the `desired_hashes` from the start of the
    /// task, and may be outdated.
    pub fn handle_apply_result(
        &mut self,
        result: ApplyResult,
        attempted_hashes: DesiredHashes,
        context: &mut ControllerContext,
    ) {
        self.apply_state = result.apply_state;
        self.update_known_version();
        let id = &self.desired.id;
        if let Some(change) = result.change {
            // The summary covers the whole pass, so a later update does not overwrite `Created` or `Replaced`.
            if !matches!(self.last_change, Some(ChangeType::Created | ChangeType::Replaced)) {
                self.last_change = Some(change);
            }
            if !(self.is_record && change == ChangeType::Configured) {
                context.reporter.report_change(id, change);
            }
        }
        for warning in result.warnings {
            let message = format!("the API server returned a warning for {id}: {warning}");
            context.reporter.report_warning_once(EventReason::ServerWarning, message.clone(), message);
        }
        for manager in self.apply_state.live_state.as_present().iter().flat_map(|live| &live.foreign_appliers) {
            let message = format!(
                "{manager} also applies fields of {id}; if that field manager is a previous deployer, add --take-over {manager}"
            );
            context.reporter.report_warning_once(EventReason::SharedObject, manager.clone(), message);
        }
        if let (Some(ownership), Some(live), Ok(SyncOutcome::InSync)) =
            (&context.ownership, self.apply_state.live_state.as_present(), &result.outcome)
        {
            for Grant { claim, .. } in ownership.get_foreign_grants(live) {
                let message = format!(
                    "{id} also retains the permissions of the deployer {}/{}; if that deployer is uninstalled, remove the object's annotation {}",
                    claim.namespace,
                    claim.name,
                    keys::SHARED_GRANTS_ANNOTATION
                );
                context.reporter.report_warning_once(EventReason::SharedObject, message.clone(), message);
            }
        }
        if let Some(impact) = &result.impact {
            context.reporter.report_impact(impact, result.outcome == Ok(SyncOutcome::InSync));
        }
        context.handle_attempt_result(self.to_task(), result.outcome.as_ref().err());
        match result.outcome {
            _ if attempted_hashes != self.desired_hashes => {}
            Ok(SyncOutcome::Deferred(_)) => {
                context.queue.schedule_retry(Task::RetryDeferredUpdates, Backoff::MAX_DEFERRAL_DELAY);
            }
            Ok(SyncOutcome::AwaitingDependencies) => {
                context.queue.schedule_task(self.to_task(), Schedule::InStage(ApplyStage::ConfigUpdates));
            }
            _ => {}
        }
        if self.is_replacing() && attempted_hashes == self.desired_hashes {
            context.queue.schedule_task(self.to_task(), Schedule::from_delay(Duration::from_millis(500)));
        }
        if attempted_hashes == self.desired_hashes {
            self.set_sync_state(
                result.outcome.map_or_else(SyncState::Failed, SyncState::Completed),
                result.change == Some(ChangeType::Repaired),
                context,
            );
        }
        for observation in std::mem::take(&mut self.deferred_observations) {
            self.handle_observation(observation, context);
        }
    }

    fn set_sync_state(&mut self, state: SyncState, is_repair: bool, context: &mut ControllerContext) {
        let previous_state = std::mem::replace(&mut self.sync_state, state);
        self.check_pod_creation(context);
        if previous_state == self.sync_state {
            return;
        }
        let id = &self.desired.id;
        let reporter = &mut context.reporter;
        let topic = Topic::Object(id.clone());
        match &self.sync_state {
            SyncState::Failed(failure) => reporter.report_failure(topic, id, failure),
            SyncState::Completed(SyncOutcome::Paused) => {
                reporter.report_warning(
                    topic,
                    EventReason::Paused,
                    format!(
                        "{id} is paused, and is not updated until its annotation {} is removed",
                        keys::PAUSED_ANNOTATION
                    ),
                );
            }
            SyncState::Completed(SyncOutcome::Deferred(reason)) => reporter.report_deferral(topic, id, reason),
            // The garbage collector removes the finalizer `orphan` without delay.
            SyncState::Completed(SyncOutcome::Deleting(finalizers))
                if finalizers.iter().any(|name| name != "orphan") =>
            {
                reporter.report_blocked_deletion(id, finalizers);
            }
            SyncState::Completed(SyncOutcome::Superseded(claim)) => {
                reporter.report_superseded_object(
                    topic,
                    id,
                    claim,
                    context.ownership.as_ref().map(|ownership| &ownership.identity),
                );
            }
            _ => reporter.clear_topic(&topic),
        }
        if self.sync_state == SyncState::Completed(SyncOutcome::InSync) {
            context.mark_synced(id, is_repair, self.apply_state.last_applied);
        }
    }

    /// Detects rejected pods. Events are read only while a workload has missing pods. A sidecar delays the read,
    /// because pods are briefly missing during every rollout.
    fn check_pod_creation(&mut self, context: &mut ControllerContext) {
        if !self.desired.is_workload() {
            return;
        }
        let Some(live) = self.apply_state.live_state.as_present() else { return };
        let rollout = &live.rollout;
        let task = Task::ReadEvents(self.desired.id.clone());
        if rollout.failure_message.is_some() || !rollout.has_missing_pods {
            context.queue.cancel_task(&task);
            self.update_pod_rejection(rollout.failure_message.clone().as_deref(), context);
        } else if context.mode.is_single_pass() {
            context.queue.schedule_task(task, Schedule::Immediate);
        } else if !context.queue.is_running(&task) {
            context.queue.schedule_retry(task, Backoff::MAX_REJECTION_DELAY);
        }
    }

    /// Handles the result of [`Task::ReadEvents`].
    pub fn handle_events_result(&mut self, result: Result<Option<String>, ApiError>, context: &mut ControllerContext) {
        let id = &self.desired.id;
        if !self
            .apply_state
            .live_state
            .as_present()
            .is_some_and(|live| live.rollout.has_missing_pods && live.rollout.failure_message.is_none())
        {
            return;
        }
        context.queue.schedule_retry(Task::ReadEvents(id.clone()), Backoff::MAX_REJECTION_DELAY);
        match result {
            Ok(rejection) => self.update_pod_rejection(rejection.as_deref(), context),
            Err(error) => {
                let message = format!("{id} has missing pods, and its Events cannot be read: {error}");
                context.reporter.report_warning(Topic::Pods(id.clone()), EventReason::Unreadable, message);
            }
        }
    }

    fn update_pod_rejection(&mut self, rejection: Option<&str>, context: &mut ControllerContext) {
        let id = &self.desired.id;
        match rejection {
            // Each rejection message contains a different pod name, so only the first rejection is reported.
            Some(_) if self.has_rejected_pods => {}
            Some(message) => context.reporter.report_rejected_pods(
                id,
                &build_object_redactor(&context.redactor, &self.desired).redact_text(message),
            ),
            None if self.has_rejected_pods => context.reporter.clear_topic(&Topic::Pods(id.clone())),
            None => {}
        }
        self.has_rejected_pods = rejection.is_some();
    }

    pub fn is_newly_created(&self) -> bool {
        self.last_change == Some(ChangeType::Created)
    }

    pub fn is_replacing(&self) -> bool {
        self.apply_state.deleted_at.is_some_and(|deleted_at| deleted_at.elapsed() < REPLACEMENT_TIMEOUT)
    }

    pub fn is_in_sync(&self, identity: &SidecarIdentity) -> bool {
        match self.get_outcome() {
            Some(SyncOutcome::InSync | SyncOutcome::Paused) => !self.has_rejected_pods,
            Some(SyncOutcome::Superseded(claim)) => claim.namespace == identity.claim.namespace,
            _ => false,
        }
    }

    /// Formats the object's result for the summary of a single pass.
    pub fn format_status(&self) -> String {
        match (&self.sync_state, self.last_change) {
            (SyncState::Completed(SyncOutcome::InSync), Some(change)) => change.to_string(),
            (SyncState::Completed(SyncOutcome::InSync), None) => "unchanged".to_owned(),
            (SyncState::Completed(SyncOutcome::Deferred(_)), _) => "deferred".to_owned(),
            (SyncState::Completed(SyncOutcome::Paused), _) => "paused".to_owned(),
            (SyncState::Completed(SyncOutcome::Superseded(claim)), _) => {
                format!("left to {}/{}", claim.namespace, claim.name)
            }
            (SyncState::Failed(Failure { is_rejected: true, .. }), _) => "refused".to_owned(),
            _ => "not applied".to_owned(),
        }
    }
}

fn build_live_state(object: &Value, context: &ControllerContext) -> LiveState {
    LiveState::Present(Box::new(LiveObject::from_object(object, &context.take_over_managers)))
}

#[cfg(test)]
mod tests;
