//! The state shared by the object, target and orphan trackers. It contains no API client, so state transitions
//! perform no I/O.

use std::rc::Rc;

use super::{
    config::RunMode,
    queue::{Schedule, Task, TaskQueue},
    repair_limiter::RepairLimiter,
    reporter::Reporter,
};
use crate::{
    backoff::Backoff,
    cluster::error::Failure,
    object::{ObjectId, redact::Redactor},
    plan::{apply::LastApplied, ownership::Ownership, record::repair_backoff::REPAIR_WARNING_THRESHOLD},
    serve::events::EventReason,
};

pub struct ControllerContext {
    pub mode: RunMode,
    pub take_over_managers: Vec<String>,
    /// `None` until the inputs have been read.
    pub ownership: Option<Rc<Ownership>>,
    pub redactor: Redactor,
    pub queue: TaskQueue,
    pub repair_limiter: RepairLimiter,
    pub reporter: Reporter,
}

/// A change by another client to an object that this sidecar has applied.
#[derive(Debug, Clone, Copy)]
pub enum Drift<'a> {
    /// `field_manager` is the manager with the most recent `managedFields` entry.
    Edit {
        field_manager: Option<&'a str>,
        restarts_pods: bool,
    },
    Deletion,
}

impl ControllerContext {
    pub fn new(mode: RunMode, take_over_managers: Vec<String>, reporter: Reporter) -> Self {
        Self {
            mode,
            take_over_managers,
            ownership: None,
            redactor: Redactor::default(),
            queue: TaskQueue::new(mode.is_single_pass()),
            repair_limiter: RepairLimiter::new(),
            reporter,
        }
    }

    /// Schedules `task` for the earliest time that the repair backoff of `id` allows, and warns about repeated drift.
    pub fn schedule_repair(&mut self, task: Task, id: &ObjectId, drift: Drift<'_>) {
        let repair = self.repair_limiter.record_drift(id, matches!(drift, Drift::Edit { restarts_pods: true, .. }));
        if repair.is_new_drift && (repair.sequence_number == REPAIR_WARNING_THRESHOLD || repair.scheduled_at.is_some())
        {
            let cause = match drift {
                Drift::Edit { field_manager: Some(name), .. } => format!("changed by the field manager {name}"),
                Drift::Edit { field_manager: None, .. } => {
                    "changed by a client that records no field manager".to_owned()
                }
                Drift::Deletion => "deleted or unlabelled; check the audit log to identify the client".to_owned(),
            };
            let mut message = format!("{id} is repeatedly {cause}");
            if repair.scheduled_at.is_some() {
                message = format!("{message}; the next repair is in {}s", repair.delay.as_secs());
            }
            self.reporter.emit_event(EventReason::Contested, message);
        }
        if repair.is_new_drift && repair.scheduled_at.is_some() {
            self.schedule_backoff_save();
        }
        self.queue.schedule_task(task, repair.scheduled_at.map_or(Schedule::Immediate, Schedule::At));
    }

    /// Records that `id` is in sync. `is_repair` is true if a repair caused the transition.
    pub fn mark_synced(&mut self, id: &ObjectId, is_repair: bool, last_applied: Option<LastApplied>) {
        if self.repair_limiter.mark_synced(id, is_repair, last_applied) {
            self.schedule_backoff_save();
        }
    }

    /// Delays the save by [`RepairLimiter::SAVE_DELAY`], so that one write of the record covers a burst of repairs.
    fn schedule_backoff_save(&mut self) {
        if !self.queue.is_pending(&Task::SaveBackoffState) {
            self.queue.schedule_task(Task::SaveBackoffState, Schedule::from_delay(RepairLimiter::SAVE_DELAY));
        }
    }

    /// Resets the retry backoff of `task` if `failure` is `None`, and otherwise schedules a retry.
    pub fn handle_attempt_result(&mut self, task: Task, failure: Option<&Failure>) {
        match failure {
            None => self.queue.reset_backoff(&task),
            Some(failure) if failure.is_rejected => {
                self.queue.schedule_retry(task, Backoff::MAX_REJECTION_DELAY);
                self.reporter.count_rejection();
            }
            Some(_) => self.queue.schedule_retry(task, Backoff::MAX_TRANSIENT_DELAY),
        }
    }
}
