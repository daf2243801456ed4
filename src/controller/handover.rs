//! Tracks the progress of handovers, and reports a handover that is stalled or blocked.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{config::RunMode, context::ControllerContext, queue::Task, reporter::Topic};
use crate::{backoff::Backoff, object::ObjectId, reconcile::handover::HandoverStatus, serve::events::EventReason};

/// The time without progress after which a handover is stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The maximum time for which a single pass waits for a handover.
const SINGLE_PASS_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_STALLED_POLL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Progress {
    started_at: Instant,
    advanced_at: Instant,
    min_pending_count: usize,
    /// Whether the current stall was reported. The detail of a stall changes with each restart of a container.
    is_stall_reported: bool,
}

impl Progress {
    fn is_stalled(&self) -> bool {
        self.advanced_at.elapsed() >= STALL_TIMEOUT
    }
}

/// The handovers that are in progress, by the ID of the DaemonSet that gives up its nodes.
#[derive(Debug, Default)]
pub struct HandoverTracker(BTreeMap<ObjectId, Progress>);

impl HandoverTracker {
    pub fn list_stalled_ids(&self) -> BTreeSet<ObjectId> {
        self.0.iter().filter(|(_, progress)| progress.is_stalled()).map(|(id, _)| id.clone()).collect()
    }

    /// A sidecar does not count a handover that makes progress. A single pass counts every handover that it does not
    /// complete.
    pub fn is_out_of_sync(&self, id: &ObjectId, mode: RunMode) -> bool {
        mode.is_single_pass() || self.0.get(id).is_none_or(Progress::is_stalled)
    }

    /// Whether a single pass must continue to wait.
    pub fn is_waiting(&self) -> bool {
        self.0.values().any(|progress| progress.started_at.elapsed() < SINGLE_PASS_TIMEOUT)
    }

    pub fn is_in_progress(&self, id: &ObjectId) -> bool {
        self.0.contains_key(id)
    }

    pub fn retain_handovers(&mut self, predicate: impl Fn(&ObjectId) -> bool) {
        self.0.retain(|id, _| predicate(id));
    }

    /// Records and reports `status`, and schedules `task` to evaluate the handover again. `prefix` starts each message.
    pub fn update_status(
        &mut self,
        id: &ObjectId,
        status: &HandoverStatus,
        prefix: &str,
        task: Task,
        context: &mut ControllerContext,
    ) {
        let topic = Topic::Handover(id.clone());
        let (pending_count, detail) = match status {
            HandoverStatus::InProgress { pending_count, detail } => (*pending_count, detail),
            HandoverStatus::Blocked(reason) => {
                self.0.remove(id);
                let message = format!("{prefix}, but its handover is blocked: {reason}");
                context.reporter.report_warning(topic, EventReason::Deferred, message);
                return context.queue.schedule_retry(task, Backoff::MAX_DEFERRAL_DELAY);
            }
        };
        if context.reporter.is_diff() {
            return context.reporter.log_info(topic, &format!("{prefix}, and its handover is in progress: {detail}"));
        }
        let now = Instant::now();
        let initial =
            Progress { started_at: now, advanced_at: now, min_pending_count: usize::MAX, is_stall_reported: false };
        let progress = self.0.entry(id.clone()).or_insert(initial);
        // A count of 0 comes from a status that the DaemonSet controller has not updated yet.
        if (1..progress.min_pending_count).contains(&pending_count) {
            (progress.min_pending_count, progress.advanced_at, progress.is_stall_reported) =
                (pending_count, now, false);
            context.queue.reset_backoff(&task);
        }
        if !progress.is_stalled() {
            context.reporter.log_info(topic, &format!("{prefix}, and its handover is in progress"));
            return context.queue.schedule_retry(task, MAX_POLL_INTERVAL);
        }
        if !std::mem::replace(&mut progress.is_stall_reported, true) {
            let message = format!("{prefix}, but its handover is stalled: {detail}");
            context.reporter.report_warning(topic, EventReason::Deferred, message);
        }
        context.queue.schedule_retry(task, MAX_STALLED_POLL_INTERVAL);
    }
}
