//! Reports changes and warnings to the log, the metrics and Events, and suppresses duplicates.
//! The reporter's state never affects reconciliation.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;

use super::config::RunMode;
use crate::{
    cluster::{error::Failure, watch::ListScope},
    object::{ObjectId, keys},
    plan::record::inventory::InventoryEntry,
    reconcile::ChangeType,
    scheduling::impact::{Impact, NodeImpact},
    serve::{
        events::{EventPublisher, EventReason},
        health::Health,
    },
    settings::claim::{Claim, SidecarIdentity},
};

/// Events are best-effort. This limit bounds the buffer while Events cannot be sent.
const MAX_PENDING_EVENTS: usize = 200;

/// The deduplication key of an active warning.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Superseded,
    Subscription,
    /// The config resource or the settings Secret is unknown.
    ConfigInputs,
    ConfigStatus,
    Rendering,
    ClusterOwner,
    BundleObjects,
    Discovery(String),
    Watch(Box<ListScope>),
    NoMatch(Box<ListScope>),
    Inventory(InventoryEntry),
    Object(ObjectId),
    Duplicate(ObjectId),
    Pods(ObjectId),
    Handover(ObjectId),
    Policies,
    Target(ObjectId),
}

#[derive(Debug, Clone, Copy)]
pub struct Gauges {
    pub is_ready: bool,
    pub is_superseded: bool,
    pub out_of_sync_count: usize,
    pub paused_count: usize,
}

pub struct Reporter {
    mode: RunMode,
    health: Arc<Health>,
    /// `None` for `diff`, which must not write to the cluster.
    event_publisher: Option<EventPublisher>,
    active_messages: BTreeMap<Topic, String>,
    reported_warnings: BTreeSet<(EventReason, String)>,
    pending_events: Vec<(EventReason, String)>,
}

impl Reporter {
    pub fn new(mode: RunMode, health: Arc<Health>, event_publisher: Option<EventPublisher>) -> Self {
        Self {
            mode,
            health,
            event_publisher,
            active_messages: BTreeMap::new(),
            reported_warnings: BTreeSet::new(),
            pending_events: Vec::new(),
        }
    }

    pub fn is_diff(&self) -> bool {
        self.mode == RunMode::Diff
    }

    pub fn emit_event(&mut self, reason: EventReason, message: String) {
        match (reason.is_warning(), self.is_diff()) {
            (true, true) => return tracing::warn!("{message}"),
            (false, true) => return,
            (true, false) => tracing::warn!("reason" = %reason.as_str(), "{message}"),
            (false, false) => tracing::info!("reason" = %reason.as_str(), "{message}"),
        }
        if reason == EventReason::Repaired {
            self.health.repair_count.inc();
        }
        let capacity = if reason.is_warning() { 2 * MAX_PENDING_EVENTS } else { MAX_PENDING_EVENTS };
        // A superseded sidecar must not write to the cluster, which includes creating Events.
        if self.pending_events.len() < capacity && reason != EventReason::Superseded {
            self.pending_events.push((reason, message));
        }
    }

    pub fn report_change(&mut self, id: &ObjectId, change: ChangeType) {
        match change {
            ChangeType::Replaced if self.is_diff() => {
                tracing::warn!("{id} would be deleted and created again: an immutable field changes");
            }
            ChangeType::Replaced => {
                self.emit_event(EventReason::Replaced, format!("replaced {id}: an immutable field changed"));
            }
            ChangeType::Pruned => {
                self.emit_event(EventReason::Pruned, format!("pruned {id}: the object was removed from the manifests"));
            }
            ChangeType::Repaired => self.emit_event(EventReason::Repaired, format!("repaired {id}")),
            ChangeType::Created | ChangeType::Configured | ChangeType::Claimed | ChangeType::Released => {
                self.emit_event(EventReason::Applied, format!("{change} {id}"));
            }
        }
    }

    /// Emits `message`, unless `message` is already the active message for `topic`.
    pub fn report_warning(&mut self, topic: Topic, reason: EventReason, message: String) {
        if self.active_messages.insert(topic, message.clone()).as_ref() != Some(&message) {
            self.emit_event(reason, message);
        }
    }

    /// Emits `message` at most once per process for each pair of `reason` and `subject`.
    pub fn report_warning_once(&mut self, reason: EventReason, subject: String, message: String) {
        if self.reported_warnings.insert((reason, subject)) {
            self.emit_event(reason, message);
        }
    }

    /// Deduplicates like [`Self::report_warning`], but only logs `message` at info level and emits no Event.
    pub fn log_info(&mut self, topic: Topic, message: &str) {
        if self.active_messages.insert(topic, message.to_owned()).as_deref() != Some(message) {
            tracing::info!("{message}");
        }
    }

    pub fn get_active_message(&self, topic: &Topic) -> Option<&str> {
        self.active_messages.get(topic).map(String::as_str)
    }

    pub fn clear_topic(&mut self, topic: &Topic) {
        self.active_messages.remove(topic);
    }

    pub fn report_failure(&mut self, topic: Topic, subject: impl Display, failure: &Failure) {
        let (reason, description) = match (failure.is_rejected, self.is_diff()) {
            (true, false) => (EventReason::Refused, "was rejected"),
            (true, true) => (EventReason::Refused, "would be rejected"),
            (false, _) => (EventReason::Failed, "is not applied yet"),
        };
        self.report_warning(topic, reason, format!("{subject} {description}: {}", failure.message));
    }

    pub fn report_deferral(&mut self, topic: Topic, id: &ObjectId, reason: &str) {
        let verb = if self.is_diff() { "would be" } else { "is" };
        self.report_warning(topic, EventReason::Deferred, format!("the update of {id} {verb} deferred: {reason}"));
    }

    /// Reports the skipped checks of `impact` and, if `is_written`, its problems. `diff` logs every impact.
    pub fn report_impact(&mut self, impact: &Impact, is_written: bool) {
        for message in &impact.skipped_checks {
            self.report_warning_once(EventReason::Unreadable, message.clone(), message.clone());
        }
        let id = &impact.id;
        if is_written {
            for line in impact.describe_groups(NodeImpact::is_problem) {
                self.emit_event(EventReason::PodImpact, format!("{id}: {line}"));
            }
        }
        if self.is_diff() {
            for line in impact.describe_groups(|impact| !(is_written && impact.is_problem())) {
                tracing::info!("{id}: {line}");
            }
        }
    }

    pub fn report_blocked_deletion(&mut self, id: &ObjectId, finalizers: &[String]) {
        let message = format!("{id} is being deleted, but is blocked by the finalizer {}", finalizers.join(", "));
        self.report_warning(Topic::Object(id.clone()), EventReason::StuckDeleting, message);
    }

    pub fn report_rejected_pods(&mut self, id: &ObjectId, rejection: &str) {
        self.report_warning(
            Topic::Pods(id.clone()),
            EventReason::FailedCreate,
            format!("the pods of {id} are rejected: {rejection}"),
        );
    }

    pub fn report_superseded_object(
        &mut self,
        topic: Topic,
        id: &ObjectId,
        claim: &Claim,
        identity: Option<&SidecarIdentity>,
    ) {
        let message = format!("{id} is claimed by the newer deployer {}/{}", claim.namespace, claim.name);
        match identity.map(|identity| &identity.claim) {
            Some(local_claim) if local_claim.uid == claim.uid => {
                self.log_info(topic, &format!("{id} is claimed by a newer pod of this deployer"));
            }
            Some(local_claim) if local_claim.namespace == claim.namespace => self.log_info(topic, &message),
            _ => {
                let remediation = format!(
                    "if that deployer is uninstalled, remove the object's annotation {}",
                    keys::CLAIM_ANNOTATION
                );
                self.report_warning(topic, EventReason::ClaimedElsewhere, format!("{message}; {remediation}"));
            }
        }
    }

    pub fn log_ready(&self, object_count: usize, target_count: usize, out_of_sync_count: usize) {
        if !self.is_diff() {
            tracing::info!(
                "objects" = object_count,
                "targets" = target_count,
                "out_of_sync" = out_of_sync_count,
                "ready"
            );
        }
    }

    pub fn count_rejection(&self) {
        self.health.rejection_count.inc();
    }

    pub fn count_pass(&self, is_all_in_sync: bool) {
        self.health.pass_count.inc();
        if is_all_in_sync {
            self.health.last_success_timestamp.set(Timestamp::now().as_second());
        }
    }

    pub fn publish_gauges(&self, gauges: Gauges) {
        self.health.out_of_sync_count.set(gauges.out_of_sync_count.try_into().unwrap_or(i64::MAX));
        self.health.paused_count.set(gauges.paused_count.try_into().unwrap_or(i64::MAX));
        self.health.superseded_gauge.set(gauges.is_superseded.into());
        self.health.set_ready(gauges.is_ready);
    }

    pub fn send_events(&mut self, deployer: &Claim) {
        if let Some(publisher) = &self.event_publisher {
            publisher.publish_events(deployer, std::mem::take(&mut self.pending_events));
        }
    }

    pub async fn flush_events(self) {
        if let Some(publisher) = self.event_publisher {
            publisher.flush_events().await;
        }
    }
}
