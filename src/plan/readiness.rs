//! Decides when the sidecar may report Ready, which causes OLM to delete the previous deployer.

use super::{DesiredObject, apply::SyncOutcome, live::LiveState, ownership::Ownership};

/// The conditions for readiness, evaluated at the end of a reconcile pass.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReadinessConditions {
    /// Every object of the manifests passes [`survives_predecessor_deletion`].
    pub are_objects_claimed: bool,
    /// Discovery succeeded for every kind. Objects of an unknown kind may exist with the previous deployer as their
    /// only owner.
    pub are_kinds_discovered: bool,
    /// The record and the deployer's ServiceAccount have been read, or permission to read them is denied.
    pub are_inputs_read: bool,
    /// The orphans have been read, or permission to read them is denied, and this installation owns them.
    pub are_orphans_adopted: bool,
}

/// Ignores the health of the workloads, because OLM neither upgrades nor reconfigures an unready deployer.
pub fn is_ready(conditions: ReadinessConditions) -> bool {
    conditions.are_objects_claimed
        && conditions.are_kinds_discovered
        && conditions.are_inputs_read
        && conditions.are_orphans_adopted
}

/// Whether the deletion of the previous deployer cannot cause `desired` to be garbage-collected.
pub fn survives_predecessor_deletion(
    desired: &DesiredObject,
    live_state: &LiveState,
    outcome: Option<&SyncOutcome>,
    ownership: &Ownership,
) -> bool {
    match live_state {
        _ if matches!(outcome, Some(SyncOutcome::Superseded(_))) => true,
        LiveState::Present(live) => live.pending_finalizers.is_some() || ownership.is_claimed(desired, live),
        LiveState::Absent => true,
        LiveState::Unknown | LiveState::Unlisted => false,
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::{
        object::{kinds::Resource, owner::OwnerReference},
        plan::live::LiveObject,
    };

    #[test]
    fn object_outlives_predecessor_only_if_absent_or_fully_owned() {
        let service_account = OwnerReference::new("v1", "ServiceAccount", "deployer", "account");
        let ownership = Ownership { service_account: Some(service_account.clone()), ..Ownership::default() };
        let resource = Resource::find_builtin_by_name("DaemonSet").unwrap();
        let desired = DesiredObject::new(resource.clone(), resource.build_id("", "agent"), None);
        let claim = Rc::new(ownership.identity.claim.clone());
        let deployment = ownership.identity.claim.to_owner_reference();
        let claimed = LiveObject {
            has_managed_label: true,
            claim: Some(claim.clone()),
            owners: vec![deployment, service_account],
            ..LiveObject::default()
        };
        let build_present_state = |live: LiveObject| LiveState::Present(Box::new(live));
        for (live_state, outcome, expected) in [
            (LiveState::Unknown, None, false),
            (LiveState::Unlisted, Some(SyncOutcome::Waiting), false),
            (LiveState::Absent, None, true),
            (build_present_state(claimed.clone()), Some(SyncOutcome::Paused), true),
            (build_present_state(LiveObject { has_managed_label: false, ..claimed.clone() }), None, false),
            (build_present_state(LiveObject { claim: None, ..claimed.clone() }), None, false),
            (build_present_state(LiveObject { owners: claimed.owners[..1].to_vec(), ..claimed.clone() }), None, false),
            (build_present_state(LiveObject { owners: claimed.owners[1..].to_vec(), ..claimed }), None, false),
            (
                build_present_state(LiveObject { pending_finalizers: Some(Vec::new()), ..LiveObject::default() }),
                None,
                true,
            ),
            (build_present_state(LiveObject::default()), Some(SyncOutcome::Superseded(claim)), true),
        ] {
            assert_eq!(
                survives_predecessor_deletion(&desired, &live_state, outcome.as_ref(), &ownership),
                expected,
                "{live_state:?}"
            );
        }
    }

    #[test]
    fn readiness_requires_every_condition() {
        let all_met = ReadinessConditions {
            are_objects_claimed: true,
            are_kinds_discovered: true,
            are_inputs_read: true,
            are_orphans_adopted: true,
        };
        assert!(is_ready(all_met));
        for conditions in [
            ReadinessConditions { are_objects_claimed: false, ..all_met },
            ReadinessConditions { are_kinds_discovered: false, ..all_met },
            ReadinessConditions { are_inputs_read: false, ..all_met },
            ReadinessConditions { are_orphans_adopted: false, ..all_met },
        ] {
            assert!(!is_ready(conditions), "{conditions:?}");
        }
    }
}
