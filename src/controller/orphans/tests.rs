use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::*;
use crate::{
    controller::fixtures::{NAMESPACE, build_context, build_identity, build_rejection},
    object::{keys, kinds::Resource},
};

fn build_orphan_id() -> ObjectId {
    Resource::from_type::<ConfigMap>().build_id(NAMESPACE, "obsolete")
}

fn build_inventory() -> BTreeSet<InventoryEntry> {
    [InventoryEntry::from_object_id(&build_orphan_id(), NAMESPACE)].into()
}

fn build_retained_result(reason: RetentionReason) -> PruneResult {
    let retained_orphans = vec![(build_orphan_id(), reason)];
    PruneResult { retained_orphans, remaining_entries: build_inventory(), ..PruneResult::default() }
}

struct Fixture {
    tracker: OrphanTracker,
    context: ControllerContext,
}

impl Fixture {
    fn new() -> Self {
        Self { tracker: OrphanTracker::new(BTreeSet::new()), context: build_context() }
    }

    fn new_searched(mode: PruneMode, result: &PruneResult) -> Self {
        let mut fixture = Self::new();
        let request = fixture.start_search(mode);
        fixture.tracker.handle_prune_result(&request, result, &mut fixture.context);
        fixture
    }

    fn start_search(&mut self, mode: PruneMode) -> PruneRequest {
        self.tracker.build_prune_request(mode, &ObjectTracker::default(), BTreeMap::new(), NAMESPACE)
    }

    fn is_search_due(&mut self) -> bool {
        self.tracker.is_search_due(&PruneMode::Enabled, &ObjectTracker::default(), &build_identity())
    }

    fn observe_candidate(&mut self, claim: &Claim) {
        let metadata = json!({"name": "obsolete", "annotations": {keys::CLAIM_ANNOTATION: claim.to_annotation()}});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        self.tracker.update_candidate(build_orphan_id(), Some(&object), NAMESPACE);
    }
}

#[test]
fn search_is_due_once_at_the_start() {
    let mut fixture = Fixture::new();
    assert!(fixture.is_search_due());
    let request = fixture.start_search(PruneMode::Enabled);
    assert!(!fixture.is_search_due());
    fixture.tracker.handle_prune_result(&request, &PruneResult::default(), &mut fixture.context);
    assert!(!fixture.is_search_due());
    assert!(fixture.tracker.is_adoption_complete);
}

#[test]
fn entry_loaded_during_a_search_is_searched_next() {
    let mut fixture = Fixture::new();
    let request = fixture.start_search(PruneMode::Enabled);
    fixture.tracker.load_inventory(&build_inventory());
    fixture.tracker.handle_prune_result(&request, &PruneResult::default(), &mut fixture.context);
    assert!(fixture.is_search_due());
    assert_eq!(fixture.start_search(PruneMode::Enabled).inventory_entries, build_inventory());
}

#[test]
fn only_a_changed_candidate_of_this_installation_makes_a_search_due() {
    let mut fixture = Fixture::new_searched(PruneMode::Enabled, &PruneResult::default());
    fixture.observe_candidate(&Claim { namespace: "other".to_owned(), ..Claim::default() });
    assert!(!fixture.is_search_due());
    fixture.observe_candidate(&build_identity().claim);
    assert!(fixture.is_search_due());
    fixture.start_search(PruneMode::Enabled);
    fixture.observe_candidate(&build_identity().claim);
    assert!(!fixture.is_search_due());
}

#[test]
fn end_of_a_postponement_makes_a_search_due_only_if_an_orphan_was_retained() {
    let deferred = build_retained_result(RetentionReason::Deferred("a rollout runs".to_owned()));
    assert!(Fixture::new_searched(PruneMode::Postponed, &deferred).is_search_due());
    assert!(!Fixture::new_searched(PruneMode::Postponed, &PruneResult::default()).is_search_due());

    let mut fixture = Fixture::new_searched(PruneMode::Enabled, &deferred);
    assert!(!fixture.is_search_due());
    fixture.tracker.schedule_retention_recheck();
    assert!(fixture.is_search_due());
}

#[test]
fn retention_reason_determines_the_retry_and_the_out_of_sync_count() {
    for (reason, is_retried, is_out_of_sync) in [
        (RetentionReason::PruneDisabled, false, false),
        (RetentionReason::Deferred("a pod uses it".to_owned()), true, false),
        (RetentionReason::BlockedByFinalizers(vec!["example.com/cleanup".to_owned()]), true, true),
        (RetentionReason::Failed(build_rejection()), true, true),
    ] {
        let fixture = Fixture::new_searched(PruneMode::Enabled, &build_retained_result(reason.clone()));
        assert_eq!(fixture.context.queue.is_pending(&Task::PruneOrphans), is_retried, "{reason:?}");
        assert_eq!(fixture.tracker.out_of_sync_topics.contains_key(&build_orphan_id()), is_out_of_sync, "{reason:?}");
        assert_eq!(fixture.tracker.recorded_entries, build_inventory());
    }
}
