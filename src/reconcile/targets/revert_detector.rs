//! Polls for an owner that reverts a change, for a command that exits soon after its writes.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::{Instant, sleep};

use super::find::{MatchedObject, find_matched_objects};
use crate::{
    cluster::{api::Api, error::ApiError},
    object::{Json, ObjectId, kinds::Resource},
    targets::{
        Target,
        edit::{EditInput, compute_edit},
        request::TolerationRequest,
    },
};

/// An operator that watches its objects reverts a change within this timeout.
pub const REVERT_DETECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The objects are polled, because a watch would require the additional `watch` permission.
pub const REVERT_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct RevertDetector {
    pub api: Api,
    pub request: TolerationRequest,
    pub targets: Vec<(Target, Resource)>,
    /// The objects that have the tolerations, each with its UID if a policy covers it.
    pub patched_objects: BTreeMap<ObjectId, Option<String>>,
}

#[derive(Default)]
pub struct DetectedReverts {
    pub reverted_objects: Vec<MatchedObject>,
    /// The objects that were recreated while a policy selects them. Their owner would recreate them in an infinite
    /// loop.
    pub recreated_objects: Vec<MatchedObject>,
    pub absent_ids: Vec<ObjectId>,
}

impl DetectedReverts {
    pub fn has_reverts(&self) -> bool {
        !self.reverted_objects.is_empty() || !self.recreated_objects.is_empty()
    }
}

impl RevertDetector {
    /// Polls for `period`, or until the first revert. While an object is absent, polling continues for up to
    /// [`REVERT_DETECTION_TIMEOUT`] longer, because the owner may be recreating the object.
    pub async fn poll_for_reverts(&self, period: Duration, interval: Duration) -> Result<DetectedReverts, ApiError> {
        let deadline = Instant::now() + period;
        loop {
            sleep(interval.min(period)).await;
            let reverts = self.detect_reverts().await;
            let now = Instant::now();
            let is_final =
                |reverts: &DetectedReverts| reverts.has_reverts() || (now >= deadline && reverts.absent_ids.is_empty());
            if reverts.as_ref().is_ok_and(is_final) || now >= deadline + REVERT_DETECTION_TIMEOUT {
                return reverts;
            }
        }
    }

    /// If `reverts` ended polling early, retains the other objects that a policy selects, which require more polling.
    /// Removes all other `patched_objects`.
    pub fn retain_unverified_objects(&mut self, reverts: &DetectedReverts) {
        self.patched_objects.retain(|_, uid| uid.is_some() && reverts.has_reverts());
        for matched in reverts.reverted_objects.iter().chain(&reverts.recreated_objects) {
            self.patched_objects.remove(&ObjectId::from_object(&matched.object));
        }
    }

    pub async fn detect_reverts(&self) -> Result<DetectedReverts, ApiError> {
        let mut current = find_matched_objects(&self.api, &self.targets).await?;
        let mut reverts = DetectedReverts::default();
        let request = self.request.to_add_only();
        if request.requested.is_empty() {
            return Ok(reverts);
        }
        for (id, uid) in &self.patched_objects {
            let Some(matched) = current.remove(id) else {
                reverts.absent_ids.push(id.clone());
                continue;
            };
            let edit = compute_edit(
                EditInput { object: &matched.object, targets: &matched.targets, policies: &[] },
                &request,
                &[],
            );
            if uid.as_ref().is_some_and(|uid| matched.object.get_metadata("uid") != uid) {
                reverts.recreated_objects.push(matched);
            } else if !edit.added.is_empty() || !edit.uninitialized_lists.is_empty() {
                reverts.reverted_objects.push(matched);
            }
        }
        Ok(reverts)
    }
}
