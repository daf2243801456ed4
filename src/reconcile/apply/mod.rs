//! Reconciles one object by executing [`ApplyContext::select_next_step`] until it returns [`ApplyStep::Done`].

mod daemon_set_replacement;
mod liveness;
mod object_writer;
mod pod_transfer;
mod rejection;
mod replacement_check;
mod update_guard;

use std::{rc::Rc, time::Duration};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub(super) use self::update_guard::owns_tolerations;
use self::{object_writer::ObjectWriter, update_guard::UpdateDecision};
pub use super::impact::admission::read_pod_creation_failure;
use super::{ChangeType, Transition, WriteContext};
use crate::{
    cluster::{
        api::WriteMode,
        error::{ApiError, Failure},
        retry::{Attempt, retry_on_conflict},
    },
    object::{Json, LiveMetadata, ObjectId, condition::is_crd_established, redact::Redactor},
    plan::{
        DesiredObject,
        apply::{
            ApplyContext, ApplyStep, LastApplied, SyncOutcome, content::DesiredContent, data_keys, replace,
            shared_fields,
        },
        diff::normalize_for_diff,
        live::{LiveObject, LiveState},
        ownership::Ownership,
    },
    scheduling::impact::{Impact, WritePermit},
    settings::{claim::Claim, subscription::SubscriptionConfig},
};

/// The timeout for a CRD to become established, and separately for its kind to be served.
const CRD_READY_TIMEOUT: Duration = Duration::from_secs(10);
const CRD_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The state of one object that persists between apply attempts.
#[derive(Debug, Clone, Default)]
pub struct ApplyState {
    pub live_state: LiveState,
    pub last_applied: Option<LastApplied>,
    pub superseding_claim: Option<Rc<Claim>>,
    /// The time at which this sidecar deleted the object for a replacement. Cleared when the replacement exists.
    pub deleted_at: Option<Instant>,
    /// Whether an apply has been sent. Only the first apply waits for [`CRD_READY_TIMEOUT`].
    has_attempted_apply: bool,
}

impl ApplyState {
    pub fn build_apply_context<'a>(&'a self, desired: &'a DesiredObject, ownership: &'a Ownership) -> ApplyContext<'a> {
        ApplyContext {
            desired,
            live: self.live_state.as_present(),
            last_applied: self.last_applied,
            ownership,
            superseding_claim: self.superseding_claim.as_ref(),
            expired_claim: None,
        }
    }
}

/// The state of the other managed objects that an apply depends on.
#[derive(Debug, Default)]
pub struct ApplyRelations {
    /// For a ConfigMap or Secret: the workloads that use it and may have a pending update.
    pub updated_workloads: Vec<Rc<DesiredObject>>,
    /// For a ConfigMap or Secret: whether the stages before [`crate::plan::ApplyStage::ConfigUpdates`] have run.
    pub are_dependencies_applied: bool,
    /// For a workload: the ConfigMaps and Secrets that it uses and whose update is deferred.
    pub deferred_configs: Vec<ObjectId>,
}

pub struct ApplyResult {
    pub outcome: Result<SyncOutcome, Failure>,
    pub change: Option<ChangeType>,
    pub apply_state: ApplyState,
    /// The API server's warnings, redacted.
    pub warnings: Vec<String>,
    /// Set if an update of a workload was evaluated.
    pub impact: Option<Impact>,
    /// Whether a DaemonSet has pods of the DaemonSet that it replaced.
    pub has_retained_pods: bool,
    /// Set only in a dry run.
    pub transition: Option<Transition>,
}

pub async fn apply_object(
    write_context: &WriteContext,
    desired: &DesiredObject,
    apply_state: ApplyState,
    relations: &ApplyRelations,
) -> ApplyResult {
    let mut attempt = ApplyAttempt {
        write_context,
        desired,
        object_writer: ObjectWriter::new(write_context, desired),
        apply_state,
        expired_claim: None,
        change: None,
        remediation: None,
        apply_count: 0,
        relations,
        impact: None,
        approved_update: None,
        is_config_update_approved: false,
        has_retained_pods: false,
    };
    let outcome = match attempt.run_steps().await {
        Ok(outcome) => Ok(outcome),
        Err(error) => Err(attempt.handle_failure(&error).await),
    };
    if let Ok(outcome) = &outcome {
        if !matches!(outcome, SyncOutcome::Deleting(_)) {
            attempt.apply_state.deleted_at = None;
        }
        attempt.apply_state.superseding_claim =
            if let SyncOutcome::Superseded(claim) = outcome { Some(claim.clone()) } else { None };
    }
    let warnings = attempt
        .object_writer
        .object_api
        .take_warnings()
        .iter()
        .map(|text| attempt.build_redactor().redact_text(text))
        .collect();
    let ApplyAttempt { change, apply_state, object_writer, impact, has_retained_pods, .. } = attempt;
    ApplyResult {
        outcome,
        change,
        apply_state,
        warnings,
        impact,
        has_retained_pods,
        transition: object_writer.into_transition(),
    }
}

/// Extends `base` with the sensitive values of `desired`, which the API server may repeat in an error or warning.
pub fn build_object_redactor(base: &Redactor, desired: &DesiredObject) -> Redactor {
    let mut redactor = base.clone();
    if let Some(content) = &desired.content {
        redactor.add_sensitive_fields(&content.to_value());
    }
    redactor
}

struct ApplyAttempt<'a> {
    write_context: &'a WriteContext,
    desired: &'a DesiredObject,
    object_writer: ObjectWriter<'a>,
    apply_state: ApplyState,
    expired_claim: Option<Rc<Claim>>,
    change: Option<ChangeType>,
    remediation: Option<String>,
    apply_count: usize,
    relations: &'a ApplyRelations,
    impact: Option<Impact>,
    /// The permit for the update of a workload, and the `metadata.generation` for which it is valid.
    approved_update: Option<(i64, WritePermit)>,
    is_config_update_approved: bool,
    has_retained_pods: bool,
}

impl ApplyAttempt<'_> {
    async fn run_steps(&mut self) -> Result<SyncOutcome, ApiError> {
        // An unlisted object with content is created without a prior read, which saves a round trip. If the object does
        // exist, the create fails with a conflict.
        let must_read = match self.apply_state.live_state {
            _ if self.write_context.mode == WriteMode::DryRun || self.apply_state.deleted_at.is_some() => true,
            LiveState::Unknown => true,
            LiveState::Unlisted => self.desired.content.is_none(),
            LiveState::Absent | LiveState::Present(_) => false,
        };
        if must_read {
            self.read_object().await?;
        }
        if self.write_context.mode == WriteMode::DryRun {
            self.apply_state.last_applied = None;
        }
        retry_on_conflict(async || match self.run_next_step().await {
            Err(error) if error.is_conflict() => self.read_object().await.map(|_| Attempt::Retry),
            result => result,
        })
        .await
    }

    fn build_apply_context(&self) -> ApplyContext<'_> {
        ApplyContext {
            expired_claim: self.expired_claim.as_deref(),
            ..self.apply_state.build_apply_context(self.desired, &self.write_context.ownership)
        }
    }

    async fn run_next_step(&mut self) -> Result<Attempt<SyncOutcome>, ApiError> {
        if self.apply_state.live_state.as_present().is_none() && self.apply_state.superseding_claim.is_none() {
            self.apply_state.superseding_claim.clone_from(&self.write_context.newer_pod_claim.borrow());
        }
        match self.build_apply_context().select_next_step() {
            ApplyStep::Done(SyncOutcome::Superseded(claim)) if self.is_claim_expired(&claim).await? => {
                self.expired_claim = Some(claim);
            }
            ApplyStep::Done(outcome) => return Ok(Attempt::Done(outcome)),
            ApplyStep::PatchOwnership => self.patch_ownership().await?,
            ApplyStep::Apply(content) => return self.write_content(&content.clone()).await,
        }
        Ok(Attempt::Retry)
    }

    /// Takes over the fields of previous managers if there are any, and otherwise applies `content`.
    async fn write_content(&mut self, content: &DesiredContent) -> Result<Attempt<SyncOutcome>, ApiError> {
        match self.decide_update(content).await? {
            UpdateDecision::Proceed(permit) => self.object_writer.permit = permit,
            UpdateDecision::Stop(outcome) => {
                self.ensure_claimed().await?;
                return Ok(Attempt::Done(outcome));
            }
            UpdateDecision::Replace(error) => {
                let (body, _) = self.build_apply_body(content).await?;
                return self.replace_object(&body, error).await;
            }
        }
        if let Some(live) = self.apply_state.live_state.as_present()
            && let Some(entries) = &live.take_over_entries
        {
            let patch = json!({"metadata": {"resourceVersion": live.resource_version, "managedFields": entries}});
            let response = self.object_writer.patch_metadata(patch).await?;
            self.update_live_state(&response);
        } else if matches!(self.apply_state.live_state, LiveState::Absent) && self.is_uninstalling().await? {
            return Ok(Attempt::Done(SyncOutcome::Waiting));
        } else {
            return self.apply_content(content).await;
        }
        Ok(Attempt::Retry)
    }

    async fn read_object(&mut self) -> Result<Option<Value>, ApiError> {
        self.apply_state.live_state = LiveState::Unknown;
        let object = self.object_writer.get_object().await?;
        match &object {
            Some(object) => self.update_live_state(object),
            None => self.apply_state.live_state = LiveState::Absent,
        }
        Ok(object)
    }

    /// Reads the full object. Fails with a conflict if its resourceVersion differs from the cached live state.
    async fn read_unchanged_object(&mut self) -> Result<Value, ApiError> {
        let expected_version = self.apply_state.live_state.as_present().map(|live| live.resource_version.clone());
        match self.read_object().await? {
            Some(object) if Some(LiveMetadata::from_object(&object).resource_version) == expected_version => Ok(object),
            _ => Err(ApiError::ObjectChanged),
        }
    }

    fn update_live_state(&mut self, object: &Value) {
        self.apply_state.live_state =
            LiveState::Present(Box::new(LiveObject::from_object(object, &self.write_context.take_over_managers)));
    }

    async fn patch_ownership(&mut self) -> Result<(), ApiError> {
        let Some(live) = self.apply_state.live_state.as_present() else { return Ok(()) };
        // Report no change if only the `config-digest` annotation differs.
        let change = (!self.write_context.ownership.is_claimed(self.desired, live)).then_some(ChangeType::Claimed);
        let response =
            self.object_writer.patch_metadata(self.write_context.ownership.build_patch(self.desired, live)).await?;
        self.update_live_state(&response);
        self.change = self.change.or(change);
        self.check_ownership_retained()
    }

    fn check_ownership_retained(&self) -> Result<(), ApiError> {
        match self.apply_state.live_state.as_present() {
            Some(live) if !self.write_context.ownership.is_claimed(self.desired, live) => {
                Err(ApiError::from_rejection(
                    "the API server did not store the managed label, claim or ownerReferences; check whether a mutating webhook removes them",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Returns the body of the apply, and the full live object if building the body required reading it.
    async fn build_apply_body(&mut self, content: &DesiredContent) -> Result<(Value, Option<Value>), ApiError> {
        let is_service_account = self.desired.id.is_kind("", "ServiceAccount");
        let has_data_keys = self.desired.id.has_data_keys();
        let live_keys = self
            .apply_state
            .live_state
            .as_present()
            .map_or_default(|live| self.write_context.ownership.get_data_keys(live));
        let is_shared = |live: &LiveObject| {
            is_service_account
                || !live_keys.foreign.is_empty()
                || (content.has_placeholder && (has_data_keys || live.last_editor.is_some()))
        };
        let before = if self.apply_state.live_state.as_present().is_some_and(is_shared) {
            Some(self.read_unchanged_object().await?)
        } else {
            None
        };
        let mut body = content.to_value();
        let live = self.apply_state.live_state.as_present();
        if is_service_account {
            shared_fields::merge_pull_secrets(
                &mut body,
                before.as_ref().unwrap_or(&Value::Null),
                &self.write_context.take_over_managers,
            );
        }
        if has_data_keys {
            let before = before.as_ref().unwrap_or(&Value::Null);
            data_keys::retain_live_values(&mut body, before, &live_keys, &self.desired.placeholder_keys);
        }
        if let Some(before) = &before {
            shared_fields::remove_filled_placeholders(&mut body, before, &self.write_context.take_over_managers);
        }
        // Omitting `spec.replicas` would reset it to 1 if the autoscaler has not written the field yet.
        if self.desired.is_autoscaled
            && let Some(replicas) = live.and_then(|live| live.fingerprint.replicas)
        {
            body.set_path(&["spec", "replicas"], replicas);
        }
        self.write_context.ownership.set_ownership_metadata(
            &mut body,
            self.desired,
            live,
            &self.find_active_grants().await?,
        );
        Ok((body, before))
    }

    async fn apply_content(&mut self, content: &DesiredContent) -> Result<Attempt<SyncOutcome>, ApiError> {
        let (mut body, before) = self.build_apply_body(content).await?;
        let resource_version = self.apply_state.live_state.as_present().map(|live| live.resource_version.clone());
        let change = match resource_version {
            _ if self.apply_state.deleted_at.is_some() => ChangeType::Replaced,
            _ if self.build_apply_context().is_drift() && self.expired_claim.is_none() => ChangeType::Repaired,
            Some(_) => ChangeType::Configured,
            None => ChangeType::Created,
        };
        if resource_version.is_none() {
            self.relabel_retained_pods(&body).await?;
        }
        let crd_timeout = if self.apply_state.has_attempted_apply { Duration::ZERO } else { CRD_READY_TIMEOUT };
        self.apply_state.has_attempted_apply = true;
        let deadline = Instant::now() + crd_timeout;
        // `body` is rebuilt after an error instead of cloned: eight concurrent parsed bodies would use a tenth of the
        // sidecar's memory.
        let response = loop {
            let error = match self.object_writer.apply_object(body, resource_version.as_deref()).await {
                Ok(response) => break response,
                Err(error) if error.is_conflict() => return Err(error),
                Err(error) => error,
            };
            body = self.build_apply_body(content).await?.0;
            if error.is_unserved() && self.desired.has_manifest_crd && Instant::now() < deadline {
                sleep(CRD_POLL_INTERVAL).await;
            // Almost every field of a Job or Pod is immutable, and the API server reports that with many different
            // messages.
            } else if error.is_immutable()
                || (self.desired.id.is_job_or_pod() && error.iter_invalid_fields().next().is_some())
            {
                return self.replace_object(&body, error).await;
            } else {
                return self.remove_conflicting_fields(&body, error).await.map(|()| Attempt::Retry);
            }
        };
        self.update_live_state(&response);
        if let Some(field) = replace::find_ignored_change(&self.desired.id, content, &response) {
            let (body, _) = self.build_apply_body(content).await?;
            return self.replace_object(&body, ApiError::ImmutableField(field.to_owned())).await;
        }
        // Becoming a co-owner of a field changes the resourceVersion, but is not reported as a change.
        let is_changed = match before {
            Some(before) => normalize_for_diff(before) != normalize_for_diff(response.clone()),
            None => {
                Some(LiveMetadata::from_object(&response).resource_version) != resource_version
                    || self.write_context.mode == WriteMode::DryRun
            }
        };
        if is_changed && matches!(self.change, None | Some(ChangeType::Claimed)) {
            self.change = Some(change);
        }
        if change != ChangeType::Repaired || resource_version.is_none() {
            self.assign_retained_pods().await?;
        }
        self.record_successful_apply(content)?;
        if self.desired.id.is_crd() && self.write_context.mode == WriteMode::Write {
            self.wait_until_established(response, deadline).await?;
        }
        Ok(Attempt::Retry)
    }

    fn record_successful_apply(&mut self, content: &DesiredContent) -> Result<(), ApiError> {
        self.apply_count += 1;
        self.apply_state.deleted_at = None;
        // The `before-first-apply` manager appears only in the response to the first apply, and requires another apply.
        self.apply_state.last_applied = match self.apply_state.live_state.as_present() {
            Some(live) if self.apply_count > 1 || live.take_over_entries.is_none() => Some(LastApplied {
                content_hash: content.hash,
                ownership_hash: self.write_context.ownership.compute_hash(self.desired),
                fingerprint: live.fingerprint,
            }),
            _ => None,
        };
        self.check_ownership_retained()
    }

    async fn wait_until_established(&mut self, mut crd: Value, deadline: Instant) -> Result<(), ApiError> {
        while !is_crd_established(&crd) && Instant::now() < deadline {
            sleep(CRD_POLL_INTERVAL).await;
            crd = self.read_object().await?.unwrap_or_default();
        }
        Ok(())
    }

    fn build_redactor(&self) -> Redactor {
        let mut redactor = build_object_redactor(&self.write_context.redactor, self.desired);
        let annotation_config = self
            .apply_state
            .live_state
            .as_present()
            .and_then(|live| SubscriptionConfig::from_json(live.config_annotation.as_ref()?));
        if let Some(config) = annotation_config {
            config.redact_env(&mut redactor);
        }
        redactor
    }
}
