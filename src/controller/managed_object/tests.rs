use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::*;
use crate::{
    controller::fixtures::{
        NAMESPACE, build_context, build_newer_claim, build_ownership, build_rejection, to_raw_object,
    },
    object::{Json, kinds::Resource, owner::OwnerReference},
    plan::apply::{LastApplied, content::DesiredContent},
};

const IN_SYNC: SyncState = SyncState::Completed(SyncOutcome::InSync);

fn build_manifest(value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"key": value}})
}

fn build_desired(value: &str) -> Rc<DesiredObject> {
    let resource = Resource::from_type::<ConfigMap>();
    let id = resource.build_id(NAMESPACE, "settings");
    Rc::new(DesiredObject::new(resource, id, Some(Rc::new(DesiredContent::new(build_manifest(value), false)))))
}

/// Builds the ConfigMap as the API server returns it after an apply.
fn build_live(value: &str, resource_version: u32) -> Value {
    let mut object = build_manifest(value);
    build_ownership().set_ownership_metadata(&mut object, &build_desired(value), None, &[]);
    let entry = json!({"manager": keys::PROGRAM_NAME, "operation": "Apply", "fieldsV1": {"f:data": {"f:key": {}}}});
    object.set_path(&["metadata", "managedFields"], json!([entry]));
    object.set_path(&["metadata", "resourceVersion"], resource_version.to_string());
    object
}

struct Fixture {
    object: ManagedObject,
    context: ControllerContext,
}

impl Fixture {
    fn new_pending() -> Self {
        let desired = build_desired("desired");
        let scope = Rc::new(ListScope::new(desired.resource.clone(), Some(NAMESPACE)));
        let mut fixture = Self { object: ManagedObject::new(desired.clone(), scope, false), context: build_context() };
        fixture.object.set_desired(desired, &mut fixture.context);
        fixture
    }

    /// Builds an in-sync object whose last write returned `resourceVersion` 10.
    fn new_in_sync() -> Self {
        let mut fixture = Self::new_pending();
        let attempted_hashes = fixture.start_apply();
        fixture.finish_apply(attempted_hashes, Ok(SyncOutcome::InSync), &build_live("desired", 10));
        fixture
    }

    fn start_apply(&mut self) -> DesiredHashes {
        assert_eq!(self.context.queue.start_next_task(true), Some(self.object.to_task()));
        self.object.desired_hashes
    }

    fn finish_apply(
        &mut self,
        attempted_hashes: DesiredHashes,
        outcome: Result<SyncOutcome, Failure>,
        response: &Value,
    ) {
        let live = LiveObject::from_object(response, &[]);
        let (content_hash, ownership_hash) = attempted_hashes.unwrap();
        let mut apply_state = self.object.apply_state.clone();
        if outcome == Ok(SyncOutcome::InSync) {
            let content_hash = content_hash.unwrap();
            apply_state.last_applied =
                Some(LastApplied { content_hash, ownership_hash, fingerprint: live.fingerprint });
        }
        apply_state.live_state = LiveState::Present(Box::new(live));
        self.context.queue.finish_task(&self.object.to_task(), outcome.is_ok());
        let result = ApplyResult {
            outcome,
            change: None,
            apply_state,
            warnings: Vec::new(),
            impact: None,
            has_retained_pods: false,
            transition: None,
        };
        self.object.handle_apply_result(result, attempted_hashes, &mut self.context);
    }

    fn observe_object(&mut self, object: &Value) {
        self.object.handle_observation(Observation::Present(to_raw_object(object)), &mut self.context);
    }

    #[track_caller]
    fn assert_state(&self, expected_state: &SyncState, expected_schedule: Option<Schedule>) {
        assert_eq!(self.object.sync_state, *expected_state);
        assert_eq!(self.context.queue.get_schedule(&self.object.to_task()), expected_schedule);
    }

    #[track_caller]
    fn assert_pending_in_stage(&self) {
        self.assert_state(&SyncState::Pending, Some(Schedule::InStage(self.object.desired.get_stage())));
    }
}

#[test]
fn only_new_content_or_owners_queue_the_object_in_its_stage() {
    Fixture::new_pending().assert_pending_in_stage();

    let mut fixture = Fixture::new_in_sync();
    fixture.object.set_desired(build_desired("desired"), &mut fixture.context);
    fixture.assert_state(&IN_SYNC, None);
    fixture.object.set_desired(build_desired("new"), &mut fixture.context);
    fixture.assert_pending_in_stage();

    let mut fixture = Fixture::new_in_sync();
    let mut ownership = build_ownership();
    ownership.service_account = Some(OwnerReference::new("v1", "ServiceAccount", "operator", "uid"));
    fixture.context.ownership = Some(Rc::new(ownership));
    fixture.object.set_desired(build_desired("desired"), &mut fixture.context);
    fixture.assert_pending_in_stage();
}

#[test]
fn object_remains_pending_after_a_result_for_outdated_content() {
    let mut fixture = Fixture::new_pending();
    let attempted_hashes = fixture.start_apply();
    fixture.object.set_desired(build_desired("new"), &mut fixture.context);
    fixture.finish_apply(attempted_hashes, Ok(SyncOutcome::InSync), &build_live("desired", 10));
    fixture.assert_pending_in_stage();
}

#[test]
fn failed_apply_is_retried_by_a_timer_and_not_by_watch_events() {
    let mut fixture = Fixture::new_pending();
    let attempted_hashes = fixture.start_apply();
    fixture.finish_apply(attempted_hashes, Err(build_rejection()), &build_live("previous", 10));
    let retry = fixture.context.queue.get_schedule(&fixture.object.to_task());
    assert!(matches!(retry, Some(Schedule::At(_))), "{retry:?}");
    fixture.observe_object(&build_live("previous", 11));
    fixture.assert_state(&SyncState::Failed(build_rejection()), retry);
}

#[test]
fn edit_is_drift_until_it_is_reverted() {
    let mut fixture = Fixture::new_in_sync();
    fixture.observe_object(&build_live("edited", 11));
    fixture.assert_state(&SyncState::Drifted, Some(Schedule::Immediate));
    fixture.observe_object(&build_live("desired", 12));
    fixture.assert_state(&IN_SYNC, None);
}

#[test]
fn deletion_is_drift() {
    for observation in [Observation::Deleted(to_raw_object(&build_live("desired", 11))), Observation::Unlisted] {
        let mut fixture = Fixture::new_in_sync();
        fixture.object.handle_observation(observation, &mut fixture.context);
        fixture.assert_state(&SyncState::Drifted, Some(Schedule::Immediate));
    }
}

#[test]
fn event_older_than_the_last_write_is_accepted_only_after_a_watch_interruption() {
    let mut fixture = Fixture::new_in_sync();
    fixture.observe_object(&build_live("previous", 9));
    fixture.assert_state(&IN_SYNC, None);
    fixture.object.handle_observation(Observation::WatchInterrupted, &mut fixture.context);
    fixture.observe_object(&build_live("previous", 9));
    fixture.assert_state(&SyncState::Drifted, Some(Schedule::Immediate));
}

#[test]
fn event_during_a_write_is_compared_with_the_response() {
    for (resource_version, expected_state, expected_schedule) in
        [(9, IN_SYNC, None), (11, SyncState::Drifted, Some(Schedule::Immediate))]
    {
        let mut fixture = Fixture::new_pending();
        let attempted_hashes = fixture.start_apply();
        fixture.observe_object(&build_live("edited", resource_version));
        fixture.finish_apply(attempted_hashes, Ok(SyncOutcome::InSync), &build_live("desired", 10));
        fixture.assert_state(&expected_state, expected_schedule);
    }
}

#[test]
fn end_of_a_pause_queues_the_object_immediately() {
    let mut fixture = Fixture::new_in_sync();
    let mut paused = build_live("edited", 11);
    paused.set_annotation(keys::PAUSED_ANNOTATION, "true");
    fixture.observe_object(&paused);
    fixture.assert_state(&SyncState::Completed(SyncOutcome::Paused), None);
    fixture.observe_object(&build_live("edited", 12));
    fixture.assert_state(&SyncState::Pending, Some(Schedule::Immediate));
}

#[test]
fn newer_claim_is_verified_by_a_request_and_its_removal_queues_the_object_immediately() {
    let mut fixture = Fixture::new_in_sync();
    let mut claimed = build_live("successor", 11);
    claimed.set_annotation(keys::CLAIM_ANNOTATION, &build_newer_claim().to_annotation());
    fixture.observe_object(&claimed);
    fixture.assert_state(&SyncState::Pending, Some(Schedule::Immediate));

    let superseded = SyncOutcome::Superseded(Rc::new(build_newer_claim()));
    let attempted_hashes = fixture.start_apply();
    fixture.finish_apply(attempted_hashes, Ok(superseded.clone()), &claimed);
    fixture.assert_state(&SyncState::Completed(superseded), None);

    fixture.observe_object(&build_live("successor", 12));
    fixture.assert_state(&SyncState::Pending, Some(Schedule::Immediate));
}
