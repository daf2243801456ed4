//! Handles the events of the config resource and the settings Secret, and creates the resource if it is absent.

use futures::future::LocalBoxFuture;
use serde_json::Value;

use super::{
    Controller, PlanningStep,
    config_inputs::{ConfigInputs, SecretUsage},
    context::Drift,
    inputs::ReadState,
    queue::{Schedule, Task},
    reporter::Topic,
    tasks::TaskResult,
};
use crate::{
    backoff::Backoff,
    cluster::{
        error::{ApiError, Failure},
        watch::WatchEvent,
    },
    plan::{record::spec::RecordedSpec, rendered::CustomerConfig},
    reconcile::{ChangeType, Transition, config_resource::create_config_resource, record},
    serve::events::EventReason,
};

impl Controller {
    pub(super) fn handle_config_resource_event(&mut self, event: &WatchEvent, object: Option<Value>) {
        let Some(inputs) = &mut self.config_inputs else { return };
        if matches!(event, WatchEvent::Failed(_)) {
            self.status_limiter.mark_watch_interrupted();
        }
        if let Some(resource) = object.as_ref().filter(|object| object.is_object()) {
            inputs.last_spec = Some(RecordedSpec::new(&resource["spec"], &self.config.renderer.chart_settings));
            inputs.has_creation_failed = false;
            self.context.queue.cancel_task(&Task::CreateConfigResource);
            self.context.reporter.clear_topic(&Topic::Object(inputs.id.clone()));
        }
        if !inputs.resource.handle_event(event, object) {
            return;
        }
        self.pending_steps.insert(PlanningStep::Rendering);
        if inputs.resource.is_absent() && inputs.last_spec.is_some() {
            self.context.schedule_repair(Task::CreateConfigResource, &inputs.id, Drift::Deletion);
        }
        self.schedule_spec_recovery();
    }

    pub(super) fn handle_settings_secret_event(&mut self, event: &WatchEvent, object: Option<Value>) {
        if self.config_inputs.as_mut().is_some_and(|inputs| inputs.secret.handle_event(event, object)) {
            self.pending_steps.insert(PlanningStep::Rendering);
        }
    }

    /// Reads the usage of the settings Secret from the record and the workloads, so that it survives the loss of either.
    pub(super) fn update_secret_usage(&mut self) {
        let Some(inputs) = self.config_inputs.as_mut().filter(|inputs| inputs.secret_usage != SecretUsage::Used) else {
            return;
        };
        let mut is_used = matches!(&self.inputs.record, ReadState::Loaded(Some(record)) if record.uses_settings_secret);
        let mut is_readable = !matches!(self.inputs.record, ReadState::Pending | ReadState::TransientFailure);
        for managed in self.object_tracker.iter_manifest_objects().filter(|managed| managed.desired.is_workload()) {
            is_used |= managed.apply_state.live_state.as_present().is_some_and(|live| live.uses_settings_secret);
            is_readable &= !self.watch_registry.failing_scopes.contains(&*managed.scope);
        }
        let usage = match (is_used, is_readable) {
            (true, _) => SecretUsage::Used,
            (false, true) => SecretUsage::Unused,
            (false, false) => return,
        };
        if std::mem::replace(&mut inputs.secret_usage, usage) != usage {
            self.pending_steps.insert(PlanningStep::Rendering);
        }
    }

    pub(super) fn uses_settings_secret(&self) -> bool {
        self.config_inputs.as_ref().is_some_and(|inputs| inputs.secret_usage == SecretUsage::Used)
    }

    /// Returns the input for rendering, and reports why it is unknown.
    pub(super) fn resolve_customer_config(&mut self) -> CustomerConfig {
        let Some(inputs) = &self.config_inputs else { return CustomerConfig::Disabled };
        let reporter = &mut self.context.reporter;
        match inputs.resolve_config(&self.config.renderer.chart_settings) {
            Ok(config) => {
                reporter.clear_topic(&Topic::ConfigInputs);
                config
            }
            Err(reason) => {
                let message = format!("nothing is applied: {reason}");
                reporter.report_warning(Topic::ConfigInputs, EventReason::Unreadable, message);
                CustomerConfig::Unknown
            }
        }
    }

    pub(super) fn schedule_spec_recovery(&mut self) {
        if self.config_inputs.as_ref().is_some_and(ConfigInputs::needs_recovery) {
            self.context.queue.schedule_task(Task::RecoverSpec, Schedule::Immediate);
        }
    }

    pub(super) fn build_spec_recovery(&self) -> Option<LocalBoxFuture<'static, TaskResult>> {
        if !self.config_inputs.as_ref()?.needs_recovery() {
            return None;
        }
        let request = self.build_recovery_request()?;
        let has_targets = !self.config.targets.is_empty();
        Some(Box::pin(async move { TaskResult::SpecRecovery(record::recover_spec(&request, has_targets).await) }))
    }

    pub(super) fn handle_spec_recovery_result(&mut self, result: Result<Result<RecordedSpec, &str>, ApiError>) {
        let Some(inputs) = self.config_inputs.as_mut().filter(|inputs| inputs.needs_recovery()) else { return };
        let queue = &mut self.context.queue;
        match result {
            Ok(Ok(spec)) => {
                inputs.last_spec = Some(spec);
                queue.schedule_task(Task::CreateConfigResource, Schedule::Immediate);
            }
            Ok(Err(reason)) => {
                inputs.recovery_error = Some(reason.to_owned());
                queue.schedule_retry(Task::RecoverSpec, Backoff::MAX_REJECTION_DELAY);
            }
            Err(error) => {
                inputs.recovery_error = Some(format!("its last spec cannot be verified: {error}"));
                queue.schedule_retry(Task::RecoverSpec, Backoff::MAX_TRANSIENT_DELAY);
            }
        }
        self.pending_steps.insert(PlanningStep::Rendering);
    }

    pub(super) fn build_config_creation(&self) -> Option<LocalBoxFuture<'static, TaskResult>> {
        let inputs = self.config_inputs.as_ref().filter(|inputs| inputs.resource.is_absent())?;
        let spec = inputs.last_spec.clone()?;
        let resource_type = inputs.resource_type.clone();
        let write_context = self.write_context.clone()?;
        Some(Box::pin(async move {
            TaskResult::ConfigCreation(create_config_resource(&write_context, &resource_type, &spec).await)
        }))
    }

    pub(super) fn handle_config_creation_result(&mut self, result: Result<Option<Value>, ApiError>) {
        let Some(inputs) = &mut self.config_inputs else { return };
        let context = &mut self.context;
        match result {
            Ok(Some(resource)) => {
                inputs.has_creation_failed = false;
                context.handle_attempt_result(Task::CreateConfigResource, None);
                context.mark_synced(&inputs.id, true, None);
                context.reporter.report_change(&inputs.id, ChangeType::Created);
                // A sidecar reads the resource only from the watch, which orders the creation with other writes.
                if context.mode.is_single_pass() {
                    inputs.resource.set_object(resource.clone());
                    self.progress.unmanaged_changes.insert(inputs.id.clone(), ChangeType::Created);
                    self.progress.record_attempt(&inputs.id, Some(Transition { before: None, after: Some(resource) }));
                }
            }
            _ if !inputs.resource.is_absent() => {}
            Ok(None) => context.queue.schedule_retry(Task::CreateConfigResource, Backoff::MAX_REJECTION_DELAY),
            Err(error) => {
                let failure = Failure::from_api_error(&error, &context.redactor);
                inputs.has_creation_failed = true;
                context.reporter.report_failure(Topic::Object(inputs.id.clone()), &inputs.id, &failure);
                context.handle_attempt_result(Task::CreateConfigResource, Some(&failure));
            }
        }
    }
}
