//! Counts how often a sidecar reapplies its tolerations to one object name. Each cycle restarts the pods twice.

use serde::{Deserialize, Serialize};

const MAX_REAPPLIES_PER_DAY: usize = 3;
const DAY_MILLIS: i64 = 24 * 3600 * 1000;

/// Stored in the record. Times are in milliseconds since the Unix epoch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReapplyCounter {
    /// A digest of the tolerations and the targets. The counter is reset when the digest changes.
    #[serde(rename = "settings")]
    pub settings_digest: String,
    /// Whether a policy adds the tolerations. The object's owner can then revert them only by recreating the object.
    #[serde(rename = "byPolicy")]
    pub uses_policy: bool,
    /// The UID of the object to which the entries were last applied.
    #[serde(rename = "uid")]
    pub uid: String,
    #[serde(rename = "addedAt")]
    pub added_at: i64,
    #[serde(rename = "againAt", skip_serializing_if = "Vec::is_empty")]
    pub reapplied_at: Vec<i64>,
    #[serde(rename = "givenUp", skip_serializing_if = "Option::is_none")]
    pub exhausted_by: Option<RevertMethod>,
}

/// How an owner reverts the change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RevertMethod {
    #[serde(rename = "reverts")]
    Reverts,
    /// The owner deletes and creates the object, which the policy must then exclude.
    #[serde(rename = "recreates")]
    Recreates,
}

impl ReapplyCounter {
    pub fn new(settings_digest: String, uses_policy: bool, now: i64) -> Self {
        Self { settings_digest, uses_policy, added_at: now, ..Self::default() }
    }

    /// A policy can succeed where patches were reverted, so a switch to a policy resets the counter.
    pub fn matches_settings(&self, settings_digest: &str, uses_policy: bool) -> bool {
        self.settings_digest == settings_digest && (self.uses_policy || !uses_policy)
    }

    /// Returns whether the tolerations may be reapplied. At the limit, sets `exhausted_by` to `method` permanently.
    pub fn check_reapply_limit(&mut self, now: i64, method: RevertMethod) -> bool {
        self.reapplied_at.retain(|timestamp| now.saturating_sub(*timestamp) < DAY_MILLIS);
        if self.exhausted_by.is_none() && self.reapplied_at.len() >= MAX_REAPPLIES_PER_DAY {
            self.exhausted_by = Some(method);
        }
        self.exhausted_by.is_none()
    }

    pub fn is_recent(&self, now: i64) -> bool {
        now.saturating_sub(*self.reapplied_at.last().unwrap_or(&self.added_at)) < DAY_MILLIS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a revert after each interval in `interval_hours`, and returns whether each reapply is allowed.
    fn simulate_reverts(interval_hours: &[i64]) -> Vec<bool> {
        let mut counter = ReapplyCounter::new("settings".into(), false, 0);
        let mut now = 0;
        let mut results = Vec::new();
        for hours in interval_hours {
            now += hours * DAY_MILLIS / 24;
            counter = serde_json::from_value(serde_json::json!(counter)).unwrap();
            let is_allowed = counter.check_reapply_limit(now, RevertMethod::Reverts);
            if is_allowed {
                counter.reapplied_at.push(now);
            }
            results.push(is_allowed);
        }
        results
    }

    #[test]
    fn fourth_reapply_within_a_day_exhausts_retries_permanently() {
        assert_eq!(simulate_reverts(&[0, 0, 0, 0, 1000]), [true, true, true, false, false]);
        assert_eq!(simulate_reverts(&[7, 7, 7, 7]), [true, true, true, false]);
        assert_eq!(simulate_reverts(&[8; 10]), [true; 10]);
    }
}
