use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::json;

use super::{policies::PolicySyncResult, tasks::TargetTaskOutput, *};
use crate::{
    cluster::error::{ApiError, Failure},
    controller::fixtures::{
        NAMESPACE, build_context, build_identity, build_newer_claim, build_rejection, to_raw_object,
    },
    object::{Json, kinds::Resource},
    reconcile::targets::patch::{PatchOutcome, PatchResult},
    targets::{ObjectSelection, location::ListSelector, request::Removal},
    toleration::Toleration,
};

fn build_request(key: &str) -> TolerationRequest {
    let requested = Toleration::parse_list(&json!([{"key": key, "operator": "Exists"}])).unwrap();
    TolerationRequest { deployer: Some(build_identity()), requested, removal: Removal::Unrequested }
}

fn build_daemon_set(resource_version: u32, toleration_key: &str) -> Value {
    let spec = json!({"tolerations": [{"key": toleration_key, "operator": "Exists"}]});
    json!({
        "metadata": {"name": "agent", "namespace": NAMESPACE, "uid": "uid", "resourceVersion": resource_version.to_string()},
        "spec": {"template": {"spec": spec}},
    })
}

/// Tracks the DaemonSet `agent` as a target that needs the toleration `gpu`.
struct Fixture {
    tracker: TargetTracker,
    context: ControllerContext,
    scope: ListScope,
    id: ObjectId,
}

impl Fixture {
    fn new(location: ListSelector) -> Self {
        let resource = Resource::from_type::<DaemonSet>();
        let target = Target {
            api_version: resource.api_version.clone(),
            kind: resource.kind.clone(),
            namespace: None,
            selection: ObjectSelection::All,
            location,
            start_with: None,
        };
        let id = resource.build_id(NAMESPACE, "agent");
        let scope = ListScope::new(resource, Some(NAMESPACE));
        let mut tracker = TargetTracker::new(&[target], NAMESPACE);
        tracker.scopes.insert(0, scope.clone());
        let mut context = build_context();
        tracker.set_request(Some(build_request("gpu")), &mut context);
        Self { tracker, context, scope, id }
    }

    fn new_queued() -> Self {
        let mut fixture = Self::new(ListSelector::PodSpec);
        fixture.observe_object(1, "other");
        fixture.finish_policy_sync();
        fixture
    }

    fn send_event(&mut self, event: &WatchEvent) {
        self.tracker.handle_watch_event(&self.scope, event, &ObjectTracker::default(), &mut self.context);
    }

    fn observe_object(&mut self, resource_version: u32, toleration_key: &str) {
        self.send_event(&WatchEvent::Present(to_raw_object(&build_daemon_set(resource_version, toleration_key))));
    }

    fn send_result(&mut self, output: TargetTaskOutput) {
        self.tracker.handle_task_result(TargetTaskResult(build_request("gpu"), output), &mut self.context);
    }

    /// Completes the policy sync as if the API server did not serve admission policies.
    fn finish_policy_sync(&mut self) {
        self.context.queue.cancel_task(&Task::SyncPolicies);
        self.send_result(TargetTaskOutput::Policies(PolicySyncResult::default(), vec![self.id.clone()]));
    }

    fn start_patch(&mut self) -> Option<TargetPlan> {
        self.context.queue.cancel_task(&Task::SaveBackoffState);
        assert_eq!(self.context.queue.start_next_task(true), Some(Task::PatchTarget(self.id.clone())));
        self.tracker.plan_write(&self.id, &mut self.context)
    }

    fn finish_patch(&mut self, result: Result<PatchOutcome, Failure>) {
        self.context.queue.finish_task(&Task::PatchTarget(self.id.clone()), true);
        self.send_result(TargetTaskOutput::Object { id: self.id.clone(), uses_policy: false, result });
    }

    fn complete_patch(&mut self, plan: TargetPlan, resource_version: u32) {
        let after = Some(build_daemon_set(resource_version, "gpu"));
        let result = PatchResult {
            edit: plan.edit,
            before: plan.matched_object.object,
            after,
            is_enforced_by_policy: false,
            impacts: Vec::new(),
        };
        self.finish_patch(Ok(PatchOutcome::Completed(Box::new(result))));
    }

    fn get_state(&self) -> TargetState {
        self.tracker.tracked_objects[&self.id].state.clone()
    }

    fn get_patch_schedule(&self) -> Option<Schedule> {
        self.context.queue.get_schedule(&Task::PatchTarget(self.id.clone()))
    }
}

#[test]
fn object_that_has_the_tolerations_is_in_sync_without_a_write() {
    let mut fixture = Fixture::new_queued();
    fixture.observe_object(2, "gpu");
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::InSync, None));
}

#[test]
fn object_without_the_list_is_skipped() {
    let mut fixture = Fixture::new(ListSelector::PodSpec);
    let mut object = build_daemon_set(1, "other");
    object.set_path(&["spec", "template", "spec", "tolerations"], "not a list");
    fixture.send_event(&WatchEvent::Present(to_raw_object(&object)));
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::Skipped, None));
}

#[test]
fn patch_waits_for_the_policies() {
    let mut fixture = Fixture::new(ListSelector::PodSpec);
    fixture.observe_object(1, "other");
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::AwaitingPolicies, None));
    fixture.finish_policy_sync();
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::Queued, Some(Schedule::Immediate)));
}

#[test]
fn target_that_cannot_have_a_policy_is_queued_directly() {
    let field = Some("spec.template.spec.tolerations".to_owned());
    let mut fixture = Fixture::new(ListSelector::new(field, None, None, None).unwrap());
    fixture.observe_object(1, "other");
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::Queued, Some(Schedule::Immediate)));
}

#[test]
fn failed_patch_is_retried_by_a_timer_and_not_by_watch_events() {
    let mut fixture = Fixture::new_queued();
    fixture.start_patch();
    fixture.finish_patch(Err(build_rejection()));
    fixture.observe_object(2, "other");
    assert_eq!(fixture.get_state(), TargetState::Skipped);
    assert!(matches!(fixture.get_patch_schedule(), Some(Schedule::At(_))));
}

#[test]
fn patch_that_finds_a_newer_claim_supersedes_the_target() {
    let mut fixture = Fixture::new_queued();
    fixture.start_patch();
    fixture.finish_patch(Ok(PatchOutcome::Superseded(Box::new(build_newer_claim()))));
    assert_eq!(fixture.get_state(), TargetState::Superseded(Box::new(build_newer_claim())));
    fixture.tracker.requeue_superseded_objects(&mut fixture.context);
    assert_eq!(fixture.get_state(), TargetState::Queued);
}

#[test]
fn event_older_than_the_last_write_is_accepted_only_after_a_watch_interruption() {
    let mut fixture = Fixture::new_queued();
    let plan = fixture.start_patch().unwrap();
    fixture.complete_patch(plan, 10);
    fixture.observe_object(9, "other");
    assert_eq!(fixture.get_state(), TargetState::InSync);
    fixture.send_event(&WatchEvent::Failed(ApiError::Unreachable("connection reset".to_owned())));
    fixture.observe_object(9, "other");
    assert_eq!(fixture.get_state(), TargetState::AwaitingPolicies);
}

#[test]
fn event_during_a_write_is_compared_with_the_response() {
    for (resource_version, expected) in [(9, TargetState::InSync), (11, TargetState::AwaitingPolicies)] {
        let mut fixture = Fixture::new_queued();
        let plan = fixture.start_patch().unwrap();
        fixture.observe_object(resource_version, "other");
        fixture.complete_patch(plan, 10);
        assert_eq!(fixture.get_state(), expected);
    }
}

#[test]
fn fourth_reapply_exhausts_the_retries_until_the_settings_change() {
    let mut fixture = Fixture::new_queued();
    for resource_version in [10, 20, 30, 40] {
        let plan = fixture.start_patch().unwrap();
        fixture.complete_patch(plan, resource_version);
        fixture.observe_object(resource_version + 1, "other");
        fixture.finish_policy_sync();
    }
    assert!(fixture.start_patch().is_none());
    fixture.context.queue.finish_task(&Task::PatchTarget(fixture.id.clone()), true);
    fixture.observe_object(50, "other");
    assert_eq!((fixture.get_state(), fixture.get_patch_schedule()), (TargetState::RetriesExhausted, None));
    fixture.tracker.set_request(Some(build_request("infra")), &mut fixture.context);
    assert_eq!(fixture.get_state(), TargetState::AwaitingPolicies);
}

#[test]
fn object_missing_from_a_list_is_no_longer_tracked() {
    let mut fixture = Fixture::new_queued();
    fixture.send_event(&WatchEvent::Listed(BTreeSet::new()));
    assert_eq!((fixture.tracker.len(), fixture.get_patch_schedule()), (0, None));
}
