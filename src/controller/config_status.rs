//! Reports the health of the installation in the status of the config resource, between passes.

use futures::future::LocalBoxFuture;
use serde_json::Value;

use super::{
    Controller,
    config::RunMode,
    inputs::Phase,
    managed_object::SyncState,
    queue::{Schedule, Task},
    reporter::Topic,
    tasks::TaskResult,
};
use crate::{
    backoff::Backoff,
    cluster::error::ApiError,
    object::Json,
    plan::{
        apply::SyncOutcome,
        health::{Finding, HealthReason, HealthReport},
    },
    reconcile::config_resource::sync_status,
    serve::events::EventReason,
};

pub struct StatusResult {
    report: HealthReport,
    /// The config resource that `report` describes.
    live: Value,
    result: Result<Option<Value>, ApiError>,
}

impl Controller {
    /// Returns the live config resource and its report. Returns `None` if the resource is absent or unknown, or if a
    /// newer sidecar of this installation writes the status.
    fn build_health_report(&self) -> Option<(&Value, HealthReport)> {
        let live = self.config_inputs.as_ref()?.resource.get_present_object()?;
        let identity = self.inputs.identity()?;
        let mut report = HealthReport {
            generation: live.get_metadata("generation").as_i64().unwrap_or_default(),
            ..HealthReport::default()
        };
        for (id, managed) in &self.object_tracker.managed_objects {
            if managed.apply_state.superseding_claim.as_ref().is_some_and(|claim| identity.is_same_installation(claim))
            {
                return None;
            }
            if managed.get_outcome() == Some(&SyncOutcome::Paused) {
                let message = self.describe_topic(&Topic::Object(id.clone()));
                report.findings.insert(Finding { reason: HealthReason::Paused, message });
            }
            if managed.desired.is_workload()
                && let Some(workload) = managed.apply_state.live_state.as_present()
            {
                report.workloads.insert(id.clone(), workload.availability);
            }
        }
        // A status that is written shows that writing it no longer fails.
        for topic in self.list_out_of_sync().iter().filter(|topic| **topic != Topic::ConfigStatus) {
            report.findings.insert(self.build_finding(topic));
        }
        report.findings.extend(self.find_input_problem().map(|topic| self.build_finding(&topic)));
        // The API server's rejection names a field of an object, and not the value that the field came from.
        let changed_paths = self.config.renderer.chart_settings.list_changed_paths(&live["spec"]["values"]);
        if !changed_paths.is_empty() && report.findings.iter().any(|finding| finding.reason == HealthReason::OutOfSync)
        {
            let message =
                format!("these values differ from their defaults, and may be the cause: {}", changed_paths.join(", "));
            report.findings.insert(Finding { reason: HealthReason::OutOfSync, message });
        }
        for message in &self.rendered_manifests.unknown_names {
            report.findings.insert(Finding { reason: HealthReason::UnknownName, message: message.clone() });
        }
        report.add_empty_selections(&live["spec"]);
        Some((live, report))
    }

    fn build_finding(&self, topic: &Topic) -> Finding {
        if let Topic::Object(id) = topic
            && self
                .object_tracker
                .managed_objects
                .get(id)
                .is_some_and(|managed| managed.sync_state == SyncState::Drifted)
        {
            let message = format!(
                "{id} is repeatedly changed by another client, so its repair is delayed; stop that client, which the Events of the operator's Deployment name"
            );
            return Finding { reason: HealthReason::OutOfSync, message };
        }
        let reason = match topic {
            Topic::Rendering => HealthReason::InvalidConfig,
            Topic::Subscription | Topic::ConfigInputs => HealthReason::InputUnknown,
            _ if self.context.reporter.get_active_message(topic).is_some() => HealthReason::OutOfSync,
            _ => HealthReason::Applying,
        };
        Finding { reason, message: self.describe_topic(topic) }
    }

    fn describe_topic(&self, topic: &Topic) -> String {
        match (self.context.reporter.get_active_message(topic), topic) {
            (Some(message), _) => message.to_owned(),
            (None, Topic::Object(id) | Topic::Target(id) | Topic::Pods(id) | Topic::Handover(id)) => {
                format!("{id} is not in sync yet; if this persists, check the Events of the operator's Deployment")
            }
            (None, _) => "a request is being retried; if this persists, check the log of the operator's pod".to_owned(),
        }
    }

    /// Schedules the write as a background task at the end of a pass, so that it delays no other write.
    pub(super) fn schedule_status_sync(&mut self) {
        let queue = &self.context.queue;
        // A timer that has fired is not set again, because it would fire repeatedly while the task waits for capacity.
        if self.config.mode.is_single_pass()
            || queue.is_running(&Task::SyncConfigStatus)
            || queue.get_schedule(&Task::SyncConfigStatus) == Some(Schedule::Background)
        {
            return;
        }
        match self.build_health_report().and_then(|(live, report)| self.status_limiter.get_due_time(&report, live)) {
            Some(due_time) => self.context.queue.schedule_task(Task::SyncConfigStatus, Schedule::At(due_time)),
            None => self.context.queue.cancel_task(&Task::SyncConfigStatus),
        }
    }

    /// Returns `None` during a pass, whose end schedules the task again.
    pub(super) fn build_status_sync(&self) -> Option<LocalBoxFuture<'static, TaskResult>> {
        if !self.context.queue.is_idle() || !self.pending_steps.is_empty() {
            return None;
        }
        let (live, report) = self.build_health_report()?;
        let live = live.clone();
        let resource_type = self.config_inputs.as_ref()?.resource_type.clone();
        let write_context = self.write_context.clone()?;
        Some(Box::pin(async move {
            let result = sync_status(&write_context, &resource_type, &live, &report).await;
            TaskResult::ConfigStatus(Box::new(StatusResult { report, live, result }))
        }))
    }

    /// Writes the status at the end of `run --once`.
    pub(super) async fn sync_final_status(&mut self) {
        if self.config.mode == RunMode::Once
            && self.inputs.get_phase() == Phase::Active
            && let Some(future) = self.build_status_sync()
        {
            let result = future.await;
            self.handle_task_result(&Task::SyncConfigStatus, result);
        }
    }

    pub(super) fn handle_status_result(&mut self, StatusResult { report, live, result }: StatusResult) {
        let Some(inputs) = &self.config_inputs else { return };
        match result {
            Ok(written) => {
                self.status_limiter.record_success(report, &live, written.as_ref());
                self.context.reporter.clear_topic(&Topic::ConfigStatus);
            }
            Err(error) if error.is_conflict() => self.status_limiter.record_conflict(&live),
            Err(error) => {
                let max_delay =
                    if error.is_transient() { Backoff::MAX_TRANSIENT_DELAY } else { Backoff::MAX_REJECTION_DELAY };
                let cause = error.format_message(&self.context.redactor);
                let message = format!("the status of {} cannot be written: {cause}", inputs.id);
                self.context.reporter.report_warning(Topic::ConfigStatus, EventReason::Failed, message);
                self.status_limiter.record_failure(max_delay);
            }
        }
    }
}
