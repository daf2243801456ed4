//! Decides when the status of the config resource is evaluated again.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use crate::{
    backoff::Backoff,
    object::{Json, availability::Availability},
    plan::health::HealthReport,
};

/// The minimum interval for a change of the generation, the findings or the readiness.
const MIN_URGENT_INTERVAL: Duration = Duration::from_millis(200);
/// The interval for a change of the pod counts grows with the number of pods, because the evaluation lists them.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
const INTERVAL_PER_POD: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
/// The delay before restoring a status that another client has overwritten doubles each time, up to this limit.
const MAX_RESTORE_DELAY: Duration = Duration::from_hours(1);

#[derive(Debug)]
struct Evaluation {
    report: HealthReport,
    uid: Value,
    /// The status that the API server stored. It lacks the fields that the CRD prunes.
    status: Value,
    finished_at: Instant,
}

#[derive(Debug, Default)]
pub struct StatusLimiter {
    last_evaluation: Option<Evaluation>,
    /// A resourceVersion that is known to be outdated, although the watch has not delivered the next one yet.
    outdated_version: Option<Value>,
    /// The delay after which an unchanged report is evaluated again, because pods are not watched.
    poll_delay: Duration,
    restore_count: u32,
    /// Set while writes fail.
    retry_at: Option<Instant>,
    retry_backoff: Backoff,
}

impl StatusLimiter {
    /// Returns `None` if the config resource `live` is known to have the status for `report`.
    pub fn get_due_time(&self, report: &HealthReport, live: &Value) -> Option<Instant> {
        if self.outdated_version.as_ref() == Some(live.get_metadata("resourceVersion")) {
            return None;
        }
        if self.retry_at.is_some() {
            return self.retry_at;
        }
        let Some(last) = &self.last_evaluation else { return Some(Instant::now()) };
        let pod_count = report.workloads.values().map(|workload| workload.desired_count).max().unwrap_or_default();
        let interval = INTERVAL_PER_POD.saturating_mul(pod_count.try_into().unwrap_or(u32::MAX));
        let interval = interval.clamp(MIN_INTERVAL, MAX_INTERVAL);
        let delay = if last.uid != *live.get_metadata("uid")
            || last.report.generation != report.generation
            || last.report.findings != report.findings
            || last.report.is_ready() != report.is_ready()
        {
            MIN_URGENT_INTERVAL
        } else if last.report != *report {
            interval
        } else if last.status != live["status"] {
            Duration::from_secs(2_u64.saturating_pow(self.restore_count)).min(MAX_RESTORE_DELAY)
        } else if report.workloads.values().any(Availability::has_unready_pods) {
            interval.max(self.poll_delay)
        } else {
            return None;
        };
        Some(last.finished_at + delay)
    }

    /// Records that the status of `live` was evaluated for `report`. `written` is the response, if a write was needed.
    pub fn record_success(&mut self, report: HealthReport, live: &Value, written: Option<&Value>) {
        let stored = written.unwrap_or(live);
        if stored.get_metadata("resourceVersion") != live.get_metadata("resourceVersion") {
            self.record_conflict(live);
        }
        match self.last_evaluation.as_ref().filter(|last| last.report == report) {
            Some(last) if last.finished_at.elapsed() > 2 * MAX_RESTORE_DELAY => self.restore_count = 0,
            Some(last) if written.is_some() && last.status != live["status"] => self.restore_count += 1,
            Some(_) => self.poll_delay = (2 * self.poll_delay).min(MAX_INTERVAL),
            None => self.poll_delay = MIN_INTERVAL,
        }
        self.retry_at = None;
        self.retry_backoff = Backoff::default();
        self.last_evaluation = Some(Evaluation {
            report,
            uid: stored.get_metadata("uid").clone(),
            status: stored["status"].clone(),
            finished_at: Instant::now(),
        });
    }

    pub fn record_conflict(&mut self, live: &Value) {
        self.outdated_version = Some(live.get_metadata("resourceVersion").clone());
    }

    pub fn record_failure(&mut self, max_delay: Duration) {
        self.retry_at = Some(Instant::now() + self.retry_backoff.compute_next_delay(max_delay));
    }

    /// After a restore of etcd, the next list can return the outdated resourceVersion again.
    pub fn mark_watch_interrupted(&mut self) {
        self.outdated_version = None;
    }

    pub fn has_failed(&self) -> bool {
        self.retry_at.is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::advance;

    use super::*;
    use crate::object::{availability::AvailabilityState, kinds::Resource};

    /// Counts the writes in one hour. `update` runs every 100 ms, and changes the report or the live status.
    async fn count_writes(update: impl Fn(u64, &mut HealthReport, &mut Value)) -> usize {
        let mut limiter = StatusLimiter::default();
        let mut report = HealthReport::default();
        let mut live = json!({"metadata": {"resourceVersion": 0}});
        let mut write_count = 0;
        for step in 0..36_000 {
            update(step, &mut report, &mut live);
            if limiter.get_due_time(&report, &live).is_some_and(|time| time <= Instant::now()) {
                write_count += 1;
                let written = json!({"metadata": {"resourceVersion": write_count}, "status": "own"});
                limiter.record_success(report.clone(), &live, Some(&written));
                assert_eq!(limiter.get_due_time(&report, &live), None);
                live = written;
            }
            advance(Duration::from_millis(100)).await;
        }
        write_count
    }

    #[tokio::test(start_paused = true)]
    async fn writes_are_bounded_in_sync_in_a_large_rollout_and_with_another_writer() {
        assert_eq!(count_writes(|_, _, _| {}).await, 1);
        assert_eq!(count_writes(|_, _, live| live["status"] = "foreign".into()).await, 12);
        let id = Resource::find_builtin_by_name("DaemonSet").unwrap().build_id("ns", "agent");
        let advance_rollout = |step: u64, report: &mut HealthReport, _: &mut Value| {
            let state = AvailabilityState::Unavailable;
            let counts = Availability { desired_count: 5000, ready_count: 4999, updated_count: step / 8, state };
            report.workloads.insert(id.clone(), counts);
        };
        assert_eq!(count_writes(advance_rollout).await, 120);
    }
}
