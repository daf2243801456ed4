//! Publishes Events on the deployer's Deployment from a background task, so that sending an Event never delays a repair.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use crate::{
    cluster::api::Api,
    object::{keys, kinds::Resource},
    settings::claim::Claim,
};

/// The API server's size limit for an Event's `note` field.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_WARNINGS_PER_PASS: usize = 10;
/// The burst size of the rate limit. After a burst, one Event is sent per [`EVENT_INTERVAL`].
const MAX_EVENT_BURST: u32 = 25;
const EVENT_INTERVAL: Duration = Duration::from_secs(1);

/// An Event's `reason`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventReason {
    Applied,
    Repaired,
    Replaced,
    Pruned,
    Refused,
    Failed,
    FailedCreate,
    ServerWarning,
    StuckDeleting,
    Unserved,
    Unreadable,
    SubscriptionMissing,
    Contested,
    SharedObject,
    Paused,
    ClaimedElsewhere,
    NotInherited,
    NotPruned,
    TargetLeft,
    Superseded,
    Deferred,
    PodImpact,
}

impl EventReason {
    /// The public spelling, in Events and in the log field `reason`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "Applied",
            Self::Repaired => "Repaired",
            Self::Replaced => "Replaced",
            Self::Pruned => "Pruned",
            Self::Refused => "Refused",
            Self::Failed => "Failed",
            Self::FailedCreate => "FailedCreate",
            Self::ServerWarning => "ServerWarning",
            Self::StuckDeleting => "StuckDeleting",
            Self::Unserved => "Unserved",
            Self::Unreadable => "Unreadable",
            Self::SubscriptionMissing => "SubscriptionMissing",
            Self::Contested => "Contested",
            Self::SharedObject => "SharedObject",
            Self::Paused => "Paused",
            Self::ClaimedElsewhere => "ClaimedElsewhere",
            Self::NotInherited => "NotInherited",
            Self::NotPruned => "NotPruned",
            Self::TargetLeft => "TargetLeft",
            Self::Superseded => "Superseded",
            Self::Deferred => "Deferred",
            Self::PodImpact => "PodImpact",
        }
    }

    pub fn is_warning(self) -> bool {
        !matches!(self, Self::Applied | Self::Repaired | Self::Replaced | Self::Pruned)
    }
}

pub struct EventPublisher {
    sender: mpsc::Sender<Value>,
    task: JoinHandle<()>,
}

impl EventPublisher {
    pub fn spawn_worker(api: Api) -> Self {
        let (sender, mut receiver) = mpsc::channel::<Value>(2 * MAX_EVENT_BURST as usize);
        let task = tokio::spawn(async move {
            let mut rate_limit_time = Instant::now();
            let mut has_logged_failure = false;
            while let Some(event) = receiver.recv().await {
                rate_limit_time = rate_limit_time.max(Instant::now()) + EVENT_INTERVAL;
                if let Some(send_at) = rate_limit_time.checked_sub(EVENT_INTERVAL * MAX_EVENT_BURST) {
                    sleep_until(send_at).await;
                }
                let result = api.create_object(&Resource::from_type::<Event>(), &event).await;
                if let Err(error) = &result
                    && !has_logged_failure
                {
                    tracing::warn!("cannot create Events: {error}");
                }
                has_logged_failure = result.is_err();
            }
        });
        Self { sender, task }
    }

    /// Publishes one Event for each warning in `events`, and one combined Event for each other reason.
    pub fn publish_events(&self, deployer: &Claim, events: Vec<(EventReason, String)>) {
        let (warnings, changes): (Vec<_>, Vec<_>) = events.into_iter().partition(|(reason, _)| reason.is_warning());
        let mut messages_by_reason: BTreeMap<EventReason, Vec<String>> = BTreeMap::new();
        for (reason, message) in changes {
            messages_by_reason.entry(reason).or_default().push(message);
        }
        let changes = messages_by_reason.into_iter().map(|(reason, messages)| (reason, messages.join(", ")));
        for (reason, message) in warnings.into_iter().take(MAX_WARNINGS_PER_PASS).chain(changes) {
            // Reserve the remaining channel capacity for warnings. Dropped Events still appear in the log.
            if reason.is_warning() || self.sender.capacity() > MAX_EVENT_BURST as usize {
                let _ = self.sender.try_send(build_event(deployer, reason, &message));
            }
        }
    }

    pub async fn flush_events(self) {
        drop(self.sender);
        let _ = self.task.await;
    }
}

fn build_event(deployer: &Claim, reason: EventReason, message: &str) -> Value {
    let now = Time(Timestamp::now());
    let message = match message.len() {
        0..=MAX_MESSAGE_BYTES => message.to_owned(),
        _ => format!("{}...", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES - 3)]),
    };
    json!({
        "metadata": {"generateName": format!("{}-", deployer.name), "namespace": deployer.namespace},
        "involvedObject": {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "namespace": deployer.namespace,
            "name": deployer.name,
            "uid": deployer.uid,
        },
        "type": if reason.is_warning() { "Warning" } else { "Normal" },
        "reason": reason.as_str(),
        "message": message,
        "source": {"component": keys::PROGRAM_NAME},
        "reportingComponent": keys::PROGRAM_NAME,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_reasons_match_the_golden_file() {
        let variants = [
            EventReason::Applied,
            EventReason::Repaired,
            EventReason::Replaced,
            EventReason::Pruned,
            EventReason::Refused,
            EventReason::Failed,
            EventReason::FailedCreate,
            EventReason::ServerWarning,
            EventReason::StuckDeleting,
            EventReason::Unserved,
            EventReason::Unreadable,
            EventReason::SubscriptionMissing,
            EventReason::Contested,
            EventReason::SharedObject,
            EventReason::Paused,
            EventReason::ClaimedElsewhere,
            EventReason::NotInherited,
            EventReason::NotPruned,
            EventReason::TargetLeft,
            EventReason::Superseded,
            EventReason::Deferred,
            EventReason::PodImpact,
        ];
        let expected: Vec<_> =
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/event-reasons.txt")).lines().collect();
        assert_eq!(variants.map(EventReason::as_str).as_slice(), expected);
    }
}
