//! Rate-limits drift repairs. Immediately reverting another controller's writes would restart pods indefinitely.

use serde::{Deserialize, Serialize};

use crate::plan::apply::LastApplied;

const MAX_IMMEDIATE_REPAIRS: u32 = 10;
/// The repair count at which a warning names the conflicting field manager.
pub const REPAIR_WARNING_THRESHOLD: u32 = 3;

const SECOND_MILLIS: i64 = 1000;
const MAX_DELAY_MILLIS: i64 = 300 * SECOND_MILLIS;
const HOUR_MILLIS: i64 = 3600 * SECOND_MILLIS;
/// The retention period of a repair count.
const DAY_MILLIS: i64 = 24 * HOUR_MILLIS;

/// The repair history of one object. It is stored in the record, so timestamps are milliseconds since the Unix epoch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepairBackoff {
    #[serde(rename = "repairs")]
    pub repair_count: u32,
    #[serde(rename = "repairedAt")]
    pub repaired_at: i64,
    /// The time at which unrepaired drift was detected.
    #[serde(rename = "driftedAt", skip_serializing_if = "Option::is_none")]
    pub drifted_at: Option<i64>,
    /// Set during backoff, so that a restarted sidecar can distinguish drift from changed settings.
    #[serde(rename = "synced", skip_serializing_if = "Option::is_none")]
    pub last_applied: Option<LastApplied>,
}

impl RepairBackoff {
    /// Returns the earliest time at which drift that is observed at `now` may be repaired.
    pub fn schedule_repair(&mut self, now: i64, restarts_pods: bool) -> i64 {
        if self.drifted_at.is_none() && now.saturating_sub(self.repaired_at) >= HOUR_MILLIS {
            self.repair_count = 0;
        }
        // A future `drifted_at` can only result from an edited record or an incorrect clock.
        let drifted_at = self.drifted_at.map_or(now, |drifted_at| drifted_at.min(now));
        self.drifted_at = Some(drifted_at);
        let Some(delayed_count) = self.repair_count.checked_sub(MAX_IMMEDIATE_REPAIRS) else { return now };
        let delay = SECOND_MILLIS.saturating_mul(2_i64.saturating_pow(delayed_count));
        let max_delay = if restarts_pods { HOUR_MILLIS } else { MAX_DELAY_MILLIS };
        drifted_at.saturating_add(delay.min(max_delay)).max(now)
    }

    /// Records that the object is in sync again: through a repair if `is_repair`, otherwise through changed settings or
    /// a write by the conflicting manager.
    pub fn record_sync(&mut self, now: i64, is_repair: bool, last_applied: Option<LastApplied>) {
        if is_repair || (self.drifted_at.is_some() && self.is_backing_off()) {
            self.repaired_at = now;
        }
        self.repair_count = self.repair_count.saturating_add(is_repair.into());
        self.drifted_at = None;
        self.last_applied = if self.is_backing_off() { last_applied } else { None };
    }

    pub fn is_backing_off(&self) -> bool {
        self.repair_count >= MAX_IMMEDIATE_REPAIRS
    }

    pub fn should_retain(&self, now: i64) -> bool {
        now.saturating_sub(self.drifted_at.unwrap_or(self.repaired_at)) < DAY_MILLIS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the delay of each repair in seconds, if drift occurs after each of the durations in `in_sync_seconds`.
    fn simulate_repair_delays(in_sync_seconds: impl IntoIterator<Item = i64>, restarts_pods: bool) -> Vec<i64> {
        let mut backoff = RepairBackoff::default();
        let mut now = DAY_MILLIS;
        let simulate_repair = |seconds: i64| {
            let drifted_at = now + seconds * SECOND_MILLIS;
            now = backoff.schedule_repair(drifted_at, restarts_pods);
            // A restarted sidecar must compute the same time from the serialized state.
            backoff = serde_json::from_value(serde_json::json!(backoff)).unwrap();
            assert_eq!(backoff.schedule_repair(now, restarts_pods), now);
            backoff.record_sync(now, true, None);
            (now - drifted_at) / SECOND_MILLIS
        };
        in_sync_seconds.into_iter().map(simulate_repair).collect()
    }

    #[test]
    fn repairs_back_off_exponentially_after_ten_immediate_repairs() {
        for in_sync_seconds in [0, 7, 3599] {
            let delays = simulate_repair_delays([in_sync_seconds; 24], false);
            let restart_delays = simulate_repair_delays([in_sync_seconds; 24], true);
            assert_eq!(delays[..10], [0; 10]);
            assert_eq!(restart_delays[..10], [0; 10]);
            assert_eq!(delays[10..21], [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
            assert_eq!(restart_delays[18..], [256, 512, 1024, 2048, 3600, 3600]);
        }
    }

    #[test]
    fn repair_count_resets_only_after_one_hour_in_sync() {
        assert_eq!(simulate_repair_delays([0; 12].into_iter().chain([3599, 3600, 0]), true)[12..], [4, 0, 0]);
    }

    #[test]
    fn invalid_record_cannot_exceed_maximum_repair_delay() {
        let mut backoff = RepairBackoff {
            repair_count: u32::MAX,
            repaired_at: i64::MAX,
            drifted_at: Some(i64::MAX),
            last_applied: None,
        };
        assert_eq!(backoff.schedule_repair(DAY_MILLIS, true), DAY_MILLIS + HOUR_MILLIS);
    }
}
