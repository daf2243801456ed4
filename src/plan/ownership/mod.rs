//! The managed label, claim and ownerReferences, which determine the objects that an upgrade or an uninstall deletes.

pub mod cluster_owner;

use serde_json::{Value, json};

use super::{
    DesiredObject,
    live::{LiveObject, data_keys::DataKeys, shared_grants, shared_grants::Grant},
};
use crate::{
    manifest::directives::Lifetime,
    object::{Json, RBAC_GROUP, compute_hash, keys, owner::OwnerReference},
    settings::claim::{Claim, ClaimPrecedence, SidecarIdentity},
};

/// The bundle's empty ClusterRole.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum ClusterOwner {
    /// `--cluster-owner` is not set.
    #[default]
    None,
    /// The ClusterRole is absent or cannot be read. Existing ownerReferences with its name are not modified.
    Missing(String),
    Found(OwnerReference),
}

impl ClusterOwner {
    pub fn get_name(&self) -> Option<&str> {
        match self {
            Self::None => None,
            Self::Missing(name) | Self::Found(OwnerReference { name, .. }) => Some(name),
        }
    }
}

/// The metadata that this sidecar sets on the objects that it manages.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ownership {
    pub identity: SidecarIdentity,
    /// The deployer's ServiceAccount, if it has the same lifetime as the installation.
    pub service_account: Option<OwnerReference>,
    pub cluster_owner: ClusterOwner,
    /// The digest of the recorded config, or `None` if no config is recorded.
    pub config_digest: Option<String>,
    /// True until the record is written, because the config annotation of format 1 may be the only copy of the config.
    pub retains_config_annotation: bool,
    /// The digest of the config resource's last `spec`, or `None` if none is known.
    pub spec_digest: Option<String>,
    pub uses_settings_secret: bool,
}

/// Whether `owner` is of a kind that a sidecar adds as an owner to objects in the install namespace.
pub fn is_deployer_reference(owner: &OwnerReference) -> bool {
    owner.is_kind("apps", "Deployment") || owner.is_kind("", "ServiceAccount")
}

fn is_foreign_cluster_owner(owner: &OwnerReference, foreign_grants: &[Grant]) -> bool {
    owner.is_kind(RBAC_GROUP, "ClusterRole")
        && foreign_grants.iter().any(|grant| grant.cluster_owner.as_ref() == Some(&owner.name))
}

impl Ownership {
    /// Returns the ownerReferences for the lifetime of `desired`.
    pub fn get_desired_owners(&self, desired: &DesiredObject) -> Vec<OwnerReference> {
        match (desired.lifetime, &self.cluster_owner) {
            (Lifetime::Deployer, _) => {
                std::iter::once(self.identity.claim.to_owner_reference()).chain(self.service_account.clone()).collect()
            }
            (Lifetime::ClusterOwner, ClusterOwner::Found(owner)) => vec![owner.clone()],
            _ => Vec::new(),
        }
    }

    /// Returns the grants of other installations in `live`. Empty unless `live` is a role, binding or SCC.
    pub fn get_foreign_grants(&self, live: &LiveObject) -> Vec<Grant> {
        shared_grants::find_foreign_grants(&live.grants, &self.identity)
    }

    /// Returns [`Self::get_desired_owners`], or no owner if an installation without a cluster owner also requires the
    /// object, so that uninstalling this installation does not delete it.
    fn get_required_owners(&self, desired: &DesiredObject, foreign_grants: &[Grant]) -> Vec<OwnerReference> {
        if desired.lifetime == Lifetime::ClusterOwner
            && foreign_grants.iter().any(|grant| grant.cluster_owner.is_none())
        {
            Vec::new()
        } else {
            self.get_desired_owners(desired)
        }
    }

    /// Hashes the owners and config metadata for `desired`. If the hash changes, the next write is an update, not a
    /// repair.
    pub fn compute_hash(&self, desired: &DesiredObject) -> u64 {
        let owners: Vec<_> = self
            .get_desired_owners(desired)
            .iter()
            .map(|owner| {
                json!([
                    owner.api_version,
                    owner.kind,
                    owner.name,
                    owner.uid,
                    owner.controller,
                    owner.block_owner_deletion
                ])
            })
            .collect();
        let config = desired.is_workload().then_some((&self.config_digest, self.retains_config_annotation));
        let mut inputs = json!([owners, config]);
        // The record stores the hash, so it must not change for an installation without a config resource.
        if desired.is_workload() && (self.spec_digest.is_some() || self.uses_settings_secret) {
            inputs.push_item(&[], json!([self.spec_digest, self.uses_settings_secret]));
        }
        compute_hash(inputs.to_string())
    }

    fn is_cluster_owner(&self, owner: &OwnerReference) -> bool {
        owner.is_kind(RBAC_GROUP, "ClusterRole") && self.cluster_owner.get_name() == Some(&owner.name)
    }

    /// Whether the current or a previous release of this installation would have added `owner`. Such a reference is
    /// retained: after a rollback, or while the ServiceAccount cannot be read, it may be the object's only valid owner.
    fn is_installation_owner(&self, owner: &OwnerReference, desired: &DesiredObject) -> bool {
        match desired.lifetime {
            Lifetime::Deployer => is_deployer_reference(owner),
            Lifetime::ClusterOwner => self.is_cluster_owner(owner),
            Lifetime::Unowned | Lifetime::Retained => false,
        }
    }

    /// Whether `owner` would cause the object to be garbage-collected prematurely. Older deployers set OLM's
    /// ClusterRoles and CSVs as the owners of cluster-scoped objects, and OLM deletes those owners during an upgrade.
    fn is_stale_owner(&self, owner: &OwnerReference, desired: &DesiredObject, live: &LiveObject) -> bool {
        // A manifest UID that contains an unsubstituted variable may resolve to `owner.uid`.
        let matches_owner = |manifest_owner: &OwnerReference| {
            manifest_owner.uid == owner.uid || (manifest_owner.uid.contains('$') && manifest_owner.kind == owner.kind)
        };
        desired.lifetime != Lifetime::Deployer
            && (owner.is_kind(RBAC_GROUP, "ClusterRole") || owner.is_csv() || is_deployer_reference(owner))
            && !self.is_installation_owner(owner, desired)
            && !desired.manifest_owners.iter().any(matches_owner)
            && !is_foreign_cluster_owner(owner, &self.get_foreign_grants(live))
    }

    /// Whether `live` has a stale ownerReference or an obsolete config annotation. Another field manager may own these
    /// fields, so an apply does not reliably remove them.
    pub fn needs_patch(&self, desired: &DesiredObject, live: &LiveObject) -> bool {
        live.owners.iter().any(|owner| self.is_stale_owner(owner, desired, live))
            || (live.config_annotation.is_some() && !self.retains_config_annotation)
    }

    pub fn has_required_owners(&self, desired: &DesiredObject, live: &LiveObject) -> bool {
        let required_owners = self.get_required_owners(desired, &self.get_foreign_grants(live));
        required_owners.iter().all(|owner| live.is_owned_by(&owner.uid))
    }

    /// Whether `live` survives the deletion of a previous deployer, and has this sidecar's label and claim.
    pub fn is_claimed(&self, desired: &DesiredObject, live: &LiveObject) -> bool {
        live.has_managed_label
            && live.claim.as_ref().is_some_and(|claim| self.identity.compare_claim(claim) == ClaimPrecedence::Own)
            && self.has_required_owners(desired, live)
            && !live.owners.iter().any(|owner| self.is_stale_owner(owner, desired, live))
    }

    /// Whether [`Self::build_patch`] would change nothing.
    pub fn is_current(&self, desired: &DesiredObject, live: &LiveObject) -> bool {
        self.is_claimed(desired, live)
            && !self.needs_patch(desired, live)
            && (!desired.is_workload() || self.has_config_references(live))
    }

    fn has_config_references(&self, workload: &LiveObject) -> bool {
        (self.config_digest.is_none() || self.config_digest == workload.config_digest)
            && (self.spec_digest.is_none() || self.spec_digest == workload.spec_digest)
            && (!self.uses_settings_secret || workload.uses_settings_secret)
    }

    fn set_config_references(&self, workload: &mut Value) {
        if let Some(digest) = &self.config_digest {
            workload.set_annotation(keys::CONFIG_DIGEST_ANNOTATION, digest);
        }
        if let Some(digest) = &self.spec_digest {
            workload.set_annotation(keys::SPEC_DIGEST_ANNOTATION, digest);
        }
        if self.uses_settings_secret {
            workload.set_annotation(keys::SETTINGS_SECRET_ANNOTATION, "true");
        }
    }

    /// Returns the claim to write. An own claim in the current format is reused, so that a restart changes nothing.
    fn select_claim<'a>(&'a self, live: Option<&'a LiveObject>) -> &'a Claim {
        match live.and_then(|live| live.claim.as_deref()) {
            Some(claim) if self.identity.compare_claim(claim) == ClaimPrecedence::Own && !claim.is_older_format() => {
                claim
            }
            _ => &self.identity.claim,
        }
    }

    /// Returns the keys of `live`, grouped by writer. Keys that another installation wrote are foreign.
    pub fn get_data_keys(&self, live: &LiveObject) -> DataKeys {
        if live.claim.as_ref().is_some_and(|claim| self.identity.is_same_installation(claim)) {
            live.data_keys.clone()
        } else {
            live.data_keys.to_all_foreign()
        }
    }

    fn set_label_and_annotations(&self, object: &mut Value, desired: &DesiredObject, live: Option<&LiveObject>) {
        object.set_path(&["metadata", "labels", keys::MANAGED_LABEL], "true");
        object.set_annotation(keys::CLAIM_ANNOTATION, &self.select_claim(live).to_annotation());
        if desired.is_workload() {
            self.set_config_references(object);
        }
    }

    /// Sets the managed label, claim and ownerReferences on `body`, which will be applied over `live`. `foreign_grants`
    /// are the grants of `live` that must be retained.
    pub fn set_ownership_metadata(
        &self,
        body: &mut Value,
        desired: &DesiredObject,
        live: Option<&LiveObject>,
        foreign_grants: &[Grant],
    ) {
        self.set_label_and_annotations(body, desired, live);
        if !foreign_grants.is_empty() {
            let cluster_owner =
                if desired.lifetime == Lifetime::ClusterOwner { self.cluster_owner.get_name() } else { None };
            let mut grants = foreign_grants.to_vec();
            grants.push(Grant::new(body, &self.identity.claim, cluster_owner.map(str::to_owned)));
            shared_grants::store_grants(body, &grants);
            shared_grants::merge_grants(body, foreign_grants);
        }
        if self.retains_config_annotation
            && let Some(config) = live.and_then(|live| live.config_annotation.as_ref())
        {
            body.set_annotation(keys::CONFIG_ANNOTATION, config);
        }
        let retained_owners = live.iter().flat_map(|live| &live.owners).filter(|owner| {
            self.is_installation_owner(owner, desired) || is_foreign_cluster_owner(owner, foreign_grants)
        });
        for owner in retained_owners.cloned().chain(self.get_required_owners(desired, foreign_grants)) {
            if !body.get_metadata("ownerReferences").as_items().iter().any(|existing| existing["uid"] == owner.uid) {
                body.push_item(&["metadata", "ownerReferences"], json!(owner));
            }
        }
    }

    /// Builds a merge patch that sets only the ownership metadata of `live`. A partial apply would remove the content.
    pub fn build_patch(&self, desired: &DesiredObject, live: &LiveObject) -> Value {
        let mut patch = self.build_owners_patch(desired, live);
        self.set_label_and_annotations(&mut patch, desired, Some(live));
        // The claim that this patch replaces may be the only reference to another installation.
        if !self.get_foreign_grants(live).is_empty() {
            shared_grants::store_grants(&mut patch, &live.grants);
        }
        // The digests are only valid together with the claim, which this patch replaces.
        if desired.id.has_data_keys() {
            patch.set_annotation(keys::KEY_DIGESTS_ANNOTATION, &self.get_data_keys(live).to_annotation());
        }
        if live.config_annotation.is_some() && !self.retains_config_annotation {
            patch.set_path(&["metadata", "annotations", keys::CONFIG_ANNOTATION], Value::Null);
        }
        patch
    }

    /// Builds a patch that removes this installation from the owners of a similarly named installation's object, which
    /// would otherwise outlive that installation. Returns `None` if there is nothing to remove, or no owner would
    /// remain.
    pub fn build_owner_removal_patch(&self, live: &LiveObject) -> Option<Value> {
        let claim = live.claim.as_ref().filter(|claim| self.identity.is_similarly_named_installation(claim))?;
        // If only one ServiceAccount is an owner, both installations may share it, so its reference is retained.
        let service_account_count = live.owners.iter().filter(|owner| owner.is_kind("", "ServiceAccount")).count();
        let mut owners = live.owners.clone();
        owners.retain(|owner| {
            owner.uid != self.identity.claim.uid
                && (service_account_count < 2 || self.service_account.as_ref() != Some(owner))
        });
        if owners == live.owners || !live.is_owned_by(&claim.uid) {
            return None;
        }
        Some(json!({"metadata": {"resourceVersion": live.resource_version, "ownerReferences": owners}}))
    }

    /// Whether `claim` belongs to a newer sidecar, in which case this sidecar must not overwrite it.
    pub fn is_superseded_by(&self, claim: &Claim, desired: &DesiredObject) -> bool {
        // Another package may use this installation's record as its previous record. That package migrates to its own
        // record when it observes this sidecar's claim.
        let is_previous_record = desired.id.is_kind("", "ConfigMap")
            && desired.id.name == self.identity.claim.record_name
            && claim.record_name != self.identity.claim.record_name
            && !claim.is_older_format()
            && !self.identity.is_same_installation(claim);
        self.identity.compare_claim(claim) == ClaimPrecedence::Newer && !is_previous_record
    }

    /// Builds a merge patch of only the ownerReferences, for an object that a previous sidecar may still manage.
    pub fn build_owners_patch(&self, desired: &DesiredObject, live: &LiveObject) -> Value {
        let mut patch = json!({"metadata": {"resourceVersion": live.resource_version}});
        let mut owners: Vec<_> =
            live.owners.iter().filter(|owner| !self.is_stale_owner(owner, desired, live)).cloned().collect();
        let required_owners = self.get_required_owners(desired, &self.get_foreign_grants(live));
        owners.extend(required_owners.into_iter().filter(|owner| !live.is_owned_by(&owner.uid)));
        if owners != live.owners {
            patch.set_path(
                &["metadata", "ownerReferences"],
                if owners.is_empty() { Value::Null } else { json!(owners) },
            );
        }
        patch
    }
}

/// Whether OLM created `service_account` and is not deleting it. Such a ServiceAccount retains its UID across upgrades,
/// and is deleted by an uninstall.
pub fn is_created_by_olm(service_account: &Value) -> bool {
    let is_owned_by_olm = OwnerReference::list_from_object(service_account).iter().any(OwnerReference::is_csv)
        || service_account.get_label(keys::OLM_V1_OWNER_LABEL).is_some();
    is_owned_by_olm && service_account.get_metadata("deletionTimestamp").is_null()
}
