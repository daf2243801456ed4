//! Decides how to handle an orphan: an object that has the managed label but is no longer in the manifests.

pub mod in_use;
pub mod scc_access;
pub mod successors;

use serde_json::Value;

use super::{
    DesiredObject,
    live::{LiveObject, field_ownership},
    ownership::{Ownership, is_deployer_reference},
};
use crate::{
    manifest::directives::{Directives, Lifetime},
    object::{Json, ObjectId, keys, kinds::Resource},
    settings::claim::ClaimPrecedence,
};

#[derive(Debug, Clone)]
pub struct Orphan {
    /// Has no content. The lifetime is read from the annotations of the live object.
    pub desired: DesiredObject,
    pub object: Value,
    pub live: LiveObject,
}

impl Orphan {
    pub fn new(resource: Resource, object: Value, install_namespace: &str) -> Self {
        let id = ObjectId::from_object(&object);
        let lifetime = Directives::from_live_object(&object).get_lifetime(&id, install_namespace);
        Self {
            desired: DesiredObject { lifetime, ..DesiredObject::new(resource, id, None) },
            live: LiveObject::from_object(&object, &[]),
            object,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PruneDecision {
    /// This installation must neither own nor delete the orphan.
    Foreign,
    /// The orphan belongs to another installation, and format 2 incorrectly added this installation as an owner.
    RemoveOwnerReference,
    /// The orphan belongs to this installation, but must outlive it.
    Retained,
    /// The manifests of a newer sidecar contain the object.
    ClaimedBySuccessor,
    /// Deleting a previous deployer could garbage-collect the orphan, so this sidecar first adds its ownerReferences.
    Adopt,
    /// A previous sidecar is still running, and would recreate the object.
    ClaimedByPredecessor,
    Paused,
    Deleting,
    /// The ServiceAccount of another deployer also owns the orphan, such as a record that two packages shared.
    HasOtherOwner,
    /// The orphan is a Secret or ConfigMap with a key that this installation did not write.
    HasForeignKeys,
    /// The orphan is a role, binding or SCC that is also in the manifests of another installation.
    HasForeignGrants,
    /// The orphan may be deleted when it is no longer in use.
    Prunable,
}

/// `is_claim_expired` is true if another Deployment or pod wrote the orphan's claim and no longer exists.
pub fn decide_prune(
    Orphan { desired, object, live }: &Orphan,
    ownership: &Ownership,
    is_claim_expired: bool,
) -> PruneDecision {
    let identity = &ownership.identity;
    if ownership.build_owner_removal_patch(live).is_some() {
        return PruneDecision::RemoveOwnerReference;
    }
    let Some(claim) =
        live.claim.as_ref().filter(|claim| live.has_managed_label && identity.is_same_installation(claim))
    else {
        return PruneDecision::Foreign;
    };
    let is_prunable = match desired.lifetime {
        // An object whose owners an administrator removed is retained. The deployer's ServiceAccount cannot own itself.
        Lifetime::Deployer => {
            live.owners.iter().any(is_deployer_reference)
                && ownership.service_account.as_ref().is_none_or(|service_account| service_account.uid != live.uid)
        }
        // Format 1 set no owner on objects with this lifetime, so `live.owners` is not checked.
        Lifetime::ClusterOwner => !ownership.get_desired_owners(desired).is_empty(),
        Lifetime::Unowned => true,
        Lifetime::Retained => false,
    };
    // The object may have moved from the manifests into the bundle, where OLM manages it.
    let is_managed_by_olm = object.get_label("olm.managed").or(object.get_label(keys::OLM_V1_OWNER_LABEL)).is_some();
    // While the previous sidecar is running, only the owners that prevent garbage collection are written, because that
    // sidecar could revert any other change.
    let is_predecessor_running = claim.uid != identity.claim.uid && !is_claim_expired;
    let must_adopt = if is_predecessor_running {
        desired.lifetime == Lifetime::Deployer && !ownership.has_required_owners(desired, live)
    } else {
        !ownership.has_required_owners(desired, live) || ownership.needs_patch(desired, live)
    };
    let is_claimed_by_successor = identity.compare_claim(claim) == ClaimPrecedence::Newer && !is_claim_expired;
    // A renamed copy of a managed object has the label and claim, but not the sidecar's field manager.
    if !field_ownership::is_written_by_sidecar(object) || is_managed_by_olm || (is_claimed_by_successor && !is_prunable)
    {
        PruneDecision::Foreign
    } else if is_claimed_by_successor {
        PruneDecision::ClaimedBySuccessor
    } else if !is_prunable {
        PruneDecision::Retained
    } else if live.pending_finalizers.is_some() {
        PruneDecision::Deleting
    } else if must_adopt {
        PruneDecision::Adopt
    } else if live.is_paused {
        PruneDecision::Paused
    } else if is_predecessor_running {
        PruneDecision::ClaimedByPredecessor
    } else if ownership.service_account.as_ref().is_some_and(|service_account| {
        live.owners.iter().any(|owner| owner.is_kind("", "ServiceAccount") && owner.uid != service_account.uid)
    }) {
        PruneDecision::HasOtherOwner
    } else if !ownership.get_data_keys(live).foreign.is_empty() {
        PruneDecision::HasForeignKeys
    } else if !ownership.get_foreign_grants(live).is_empty() {
        PruneDecision::HasForeignGrants
    } else {
        PruneDecision::Prunable
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        object::owner::OwnerReference,
        plan::ownership::ClusterOwner,
        settings::{
            claim::{Claim, ProcessOrigin, SidecarIdentity},
            deployer::Deployer,
        },
    };

    #[test]
    fn pruning_requires_matching_claim_owner_and_field_manager() {
        let build_identity = |name: &str, csv: &str| {
            let deployer = Deployer {
                namespace: "install".to_owned(),
                name: name.to_owned(),
                uid: name.to_owned(),
                created_at: name.to_owned(),
                csv: Some(csv.into()),
                ..Deployer::default()
            };
            SidecarIdentity::new(&deployer, &ProcessOrigin::default())
        };
        let role = OwnerReference::new("rbac.authorization.k8s.io/v1", "ClusterRole", "owner", "role");
        let ownership = Ownership {
            identity: build_identity("2", "x.v2"),
            cluster_owner: ClusterOwner::Found(role.clone()),
            ..Ownership::default()
        };
        let [current, previous, newer, sibling, foreign] =
            [("2", "x.v2"), ("1", "x.v1"), ("3", "x.v3"), ("0", "x.v2"), ("0", "y.v1")]
                .map(|(name, csv)| build_identity(name, csv).claim);
        let empty_patch = json!({});
        let keep_patch = json!({"annotations": {"toleration-propagator/keep": "true"}});
        let cases: [(&str, &Claim, Value, bool, PruneDecision); 18] = [
            ("ConfigMap", &current, empty_patch.clone(), false, PruneDecision::Prunable),
            ("ConfigMap", &current, json!({"managedFields": [{"manager": "kubectl"}]}), false, PruneDecision::Foreign),
            ("ConfigMap", &current, json!({"ownerReferences": null}), false, PruneDecision::Retained),
            ("ConfigMap", &current, json!({"labels": {"olm.managed": "true"}}), false, PruneDecision::Foreign),
            (
                "ConfigMap",
                &current,
                json!({"annotations": {keys::PAUSED_ANNOTATION: "true"}}),
                false,
                PruneDecision::Paused,
            ),
            ("ConfigMap", &current, keep_patch.clone(), false, PruneDecision::Retained),
            ("Secret", &current, empty_patch.clone(), false, PruneDecision::Retained),
            (
                "ConfigMap",
                &previous,
                json!({"ownerReferences": [previous.to_owner_reference()]}),
                false,
                PruneDecision::Adopt,
            ),
            ("ConfigMap", &previous, empty_patch.clone(), false, PruneDecision::ClaimedByPredecessor),
            ("ConfigMap", &previous, empty_patch.clone(), true, PruneDecision::Prunable),
            ("ConfigMap", &newer, empty_patch.clone(), false, PruneDecision::ClaimedBySuccessor),
            ("ConfigMap", &newer, empty_patch.clone(), true, PruneDecision::Prunable),
            ("ConfigMap", &sibling, empty_patch.clone(), true, PruneDecision::Foreign),
            ("ConfigMap", &foreign, empty_patch.clone(), true, PruneDecision::Foreign),
            ("ClusterRole", &current, json!({"ownerReferences": null}), false, PruneDecision::Adopt),
            ("ClusterRole", &current, json!({"ownerReferences": [role]}), false, PruneDecision::Prunable),
            ("ClusterRole", &current, keep_patch, false, PruneDecision::Retained),
            ("CSIDriver", &current, empty_patch, false, PruneDecision::Retained),
        ];
        for (kind, claim, metadata, is_claim_expired, expected) in cases {
            let resource = Resource::find_builtin_by_name(kind).unwrap();
            let mut object = json!({"apiVersion": resource.api_version, "kind": kind, "metadata": {
                "namespace": resource.is_namespaced.then_some("install"), "labels": {keys::MANAGED_LABEL: "true"},
                "annotations": {keys::CLAIM_ANNOTATION: claim.to_annotation()}, "ownerReferences": [current.to_owner_reference()],
                "managedFields": [{"manager": keys::PROGRAM_NAME}]}});
            json_patch::merge(&mut object["metadata"], &metadata);
            let orphan = Orphan::new(resource, object, "install");
            assert_eq!(
                decide_prune(&orphan, &ownership, is_claim_expired),
                expected,
                "{kind} {} {metadata}",
                claim.name
            );
        }
    }
}
