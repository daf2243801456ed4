//! Deletes the admission policies of an uninstalled installation that shared the cluster owner.
//!
//! The garbage collector deletes the policies only with the cluster owner, which exists until the last installation is
//! uninstalled.

use crate::{
    cluster::{discovery, error::ApiError, watch::ListScope},
    object::{Json, ObjectId, RBAC_GROUP, keys, owner::OwnerReference},
    reconcile::{Transition, WriteContext, cluster_owner_users},
    targets::policy,
};

pub async fn delete_uninstalled_policies(
    context: &WriteContext,
    cluster_owner: &str,
) -> Result<Vec<(ObjectId, Transition)>, ApiError> {
    let api = &context.api;
    let mut deleted = Vec::new();
    let Some(api_version) = discovery::find_policy_version(api).await? else { return Ok(deleted) };
    let [policies, bindings] = policy::build_policy_resources(api_version);
    let scope = ListScope::new(policies.clone(), None).with_label_selector(keys::WRITER_LABEL);
    let listed_policies =
        match api.list_matching_objects(&scope, &|raw_object| raw_object.contains_text(cluster_owner)).await {
            // Without this permission, the bundle's sidecars write no policies.
            Err(error) if error.is_permission_denied() => return Ok(deleted),
            result => result?,
        };
    for object in listed_policies {
        let owners = OwnerReference::list_from_object(&object);
        let is_owned =
            owners.iter().any(|owner| owner.is_kind(RBAC_GROUP, "ClusterRole") && owner.name == cluster_owner);
        let Some(claim) = policy::read_claim(&object).filter(|claim| is_owned && !claim.csv.is_empty()) else {
            continue;
        };
        if claim.namespace == api.namespace
            || !cluster_owner_users::is_uninstalled(api, cluster_owner, &claim.namespace).await?
        {
            continue;
        }
        // Delete the binding first, because a retry finds both objects through the claim, which only the policy has.
        for resource in [&bindings, &policies] {
            let id = resource.build_id("", object.get_name());
            let object_api = api.to_object_api(resource, &id);
            if let Some(live) = object_api.get_object().await? {
                let [uid, resource_version] = ["uid", "resourceVersion"].map(|key| live.get_metadata(key).as_text());
                object_api.delete_object(uid, resource_version, context.mode, None).await?;
                deleted.push((id, Transition { before: Some(live), after: None }));
            }
        }
    }
    Ok(deleted)
}
