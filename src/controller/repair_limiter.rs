//! Rate-limits drift repairs: stores the [`RepairBackoff`] of each object name, and provides the backoff clock.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    object::ObjectId,
    plan::{
        apply::LastApplied,
        record::{format_record_key, repair_backoff::RepairBackoff},
    },
};

/// The maximum number of backoffs in the record, sized to fit well within the ConfigMap size limit.
const MAX_RECORDED_BACKOFFS: usize = 1000;

#[derive(Debug)]
pub struct RepairLimiter {
    /// The monotonic time and the Unix time in milliseconds at startup. The wall clock is read only once, so a clock
    /// adjustment neither delays nor advances a repair.
    start_time: (Instant, i64),
    backoffs: BTreeMap<String, RepairBackoff>,
}

#[derive(Debug, Clone, Copy)]
pub struct ScheduledRepair {
    /// The 1-based number of this repair for the object name.
    pub sequence_number: u32,
    /// `None` if the repair may start immediately.
    pub scheduled_at: Option<Instant>,
    pub delay: Duration,
    /// True if this is the first observation of the drift.
    pub is_new_drift: bool,
}

impl Default for RepairLimiter {
    fn default() -> Self {
        Self::new()
    }
}

impl RepairLimiter {
    pub const SAVE_DELAY: Duration = Duration::from_millis(500);

    pub fn new() -> Self {
        Self { start_time: (Instant::now(), Timestamp::now().as_millisecond()), backoffs: BTreeMap::new() }
    }

    /// Returns the current time in milliseconds since the Unix epoch.
    pub fn get_current_time_millis(&self) -> i64 {
        self.start_time.1.saturating_add(self.start_time.0.elapsed().as_millis().try_into().unwrap_or(i64::MAX))
    }

    /// Loads the backoffs in `recorded`. An existing in-memory backoff takes precedence.
    pub fn load_backoffs(&mut self, recorded: &BTreeMap<String, RepairBackoff>) {
        for (key, backoff) in recorded {
            self.backoffs.entry(key.clone()).or_insert_with(|| backoff.clone());
        }
    }

    /// Returns at most [`MAX_RECORDED_BACKOFFS`] backoffs to store in the record, preferring the highest repair counts.
    /// The backoff of `record_id` itself is excluded.
    pub fn export_backoffs(&mut self, record_id: &ObjectId) -> BTreeMap<String, RepairBackoff> {
        let now = self.get_current_time_millis();
        let record_key = format_record_key(record_id);
        self.backoffs.retain(|_, backoff| backoff.should_retain(now));
        let mut active_backoffs: Vec<_> =
            self.backoffs.iter().filter(|(key, backoff)| backoff.repair_count > 0 && **key != record_key).collect();
        active_backoffs.sort_by_key(|(_, backoff)| std::cmp::Reverse(backoff.repair_count));
        active_backoffs
            .into_iter()
            .take(MAX_RECORDED_BACKOFFS)
            .map(|(key, backoff)| (key.clone(), backoff.clone()))
            .collect()
    }

    pub fn get_backoff(&self, id: &ObjectId) -> Option<&RepairBackoff> {
        self.backoffs.get(&format_record_key(id))
    }

    pub fn record_drift(&mut self, id: &ObjectId, restarts_pods: bool) -> ScheduledRepair {
        let now = self.get_current_time_millis();
        let backoff = self.backoffs.entry(format_record_key(id)).or_default();
        let is_new_drift = backoff.drifted_at.is_none();
        let delay = Duration::from_millis(backoff.schedule_repair(now, restarts_pods).abs_diff(now));
        ScheduledRepair {
            sequence_number: backoff.repair_count.saturating_add(1),
            scheduled_at: (!delay.is_zero()).then(|| Instant::now() + delay),
            delay,
            is_new_drift,
        }
    }

    /// Records that `id` is in sync. Returns whether the backoff changed, so that the record must be updated.
    pub fn mark_synced(&mut self, id: &ObjectId, is_repair: bool, last_applied: Option<LastApplied>) -> bool {
        let now = self.get_current_time_millis();
        let Some(backoff) = self.backoffs.get_mut(&format_record_key(id)) else { return false };
        let previous_backoff = backoff.clone();
        backoff.record_sync(now, is_repair && backoff.drifted_at.is_some(), last_applied);
        backoff.repair_count > 0 && *backoff != previous_backoff
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep_until};

    use super::*;
    use crate::object::kinds::Resource;

    #[tokio::test(start_paused = true)]
    async fn repair_backoff_limits_daily_restarts_and_resets_after_one_hour_in_sync() {
        let resource = Resource::find_builtin_by_name("DaemonSet").unwrap();
        let mut limiter = RepairLimiter::new();
        let id = resource.build_id("operators", "agent");
        let start = Instant::now();
        let mut restart_count = 0;
        while start.elapsed() < Duration::from_hours(24) {
            advance(Duration::from_secs(7)).await;
            sleep_until(limiter.record_drift(&id, true).scheduled_at.unwrap_or_else(Instant::now)).await;
            assert!(limiter.mark_synced(&id, true, None));
            restart_count += 1;
        }
        assert_eq!(restart_count, 10 + 12 + 23);
        assert!(limiter.record_drift(&resource.build_id("operators", "other"), true).scheduled_at.is_none());
        advance(Duration::from_hours(1)).await;
        assert!(limiter.record_drift(&id, true).scheduled_at.is_none());
    }
}
