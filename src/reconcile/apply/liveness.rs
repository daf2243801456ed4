//! Checks whether this installation, and the other installations that claim an object, still exist.

use k8s_openapi::api::rbac::v1::ClusterRole;

use super::ApplyAttempt;
use crate::{
    cluster::{api::WriteMode, error::ApiError, inputs},
    manifest::directives::Lifetime,
    object::kinds::Resource,
    plan::live::shared_grants::Grant,
    reconcile::{WriteContext, cluster_owner_users},
    settings::claim::Claim,
};

impl ApplyAttempt<'_> {
    /// Whether the installation is being uninstalled or superseded. An uninstall may delete an object before the
    /// deployer, and an object that is recreated in that interval would never be deleted.
    pub(super) async fn is_uninstalling(&self) -> Result<bool, ApiError> {
        let WriteContext { api, ownership, mode, .. } = self.write_context;
        if *mode == WriteMode::DryRun {
            return Ok(false);
        }
        let claim = &ownership.identity.claim;
        let cluster_owner =
            if self.desired.lifetime == Lifetime::ClusterOwner { ownership.cluster_owner.get_name() } else { None };
        let result = match cluster_owner {
            Some(_) if !claim.csv.is_empty() => inputs::has_csv(api, &claim.namespace, &claim.csv).await,
            // OLM v1 recreates a deleted cluster owner, except during an uninstall.
            Some(name) if ownership.service_account.is_some() => {
                let resource = Resource::from_type::<ClusterRole>();
                api.to_object_api(&resource, &resource.build_id("", name)).get_object().await.map(|role| role.is_some())
            }
            _ => Ok(true),
        };
        let is_installed = match result {
            Err(error) if error.is_permission_denied() => true,
            result => result?,
        };
        Ok(!is_installed || inputs::is_superseded(api, &ownership.identity).await?)
    }

    /// Returns the grants of other installations on the live object, excluding those whose claim has expired.
    pub(super) async fn find_active_grants(&self) -> Result<Vec<Grant>, ApiError> {
        let Some(live) = self.apply_state.live_state.as_present() else { return Ok(Vec::new()) };
        let mut active_grants = Vec::new();
        for grant in self.write_context.ownership.get_foreign_grants(live) {
            if !self.is_claim_expired(&grant.claim).await? {
                active_grants.push(grant);
            }
        }
        Ok(active_grants)
    }

    /// Whether the deployer or pod that wrote `claim` is known to no longer exist.
    pub(super) async fn is_claim_expired(&self, claim: &Claim) -> Result<bool, ApiError> {
        let WriteContext { api, ownership, .. } = self.write_context;
        if claim.namespace == ownership.identity.claim.namespace {
            return inputs::is_claim_expired(api, &ownership.identity, claim).await;
        }
        // For another namespace, only the ClusterRoles of OLM v0 indicate whether a CSV still uses a cluster owner.
        let grant = self
            .apply_state
            .live_state
            .as_present()
            .and_then(|live| live.grants.iter().find(|grant| grant.claim.uid == claim.uid));
        match grant.and_then(|grant| grant.cluster_owner.as_deref()) {
            Some(name) if !claim.csv.is_empty() && ownership.cluster_owner.get_name() == Some(name) => {
                cluster_owner_users::is_uninstalled(api, name, &claim.namespace).await
            }
            _ => Ok(false),
        }
    }
}
