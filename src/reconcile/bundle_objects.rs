//! Sets labels and ownerReferences so that an OLM v0 uninstall deletes the bundle objects that it would otherwise
//! retain.

use k8s_openapi::api::rbac::v1::{ClusterRole, Role, RoleBinding};
use serde_json::{Value, json};

use super::{
    Transition, WriteContext, cluster_owner_users::list_roles_containing_name,
    targets::uninstalled::delete_uninstalled_policies,
};
use crate::{
    cluster::{error::ApiError, inputs},
    object::{Json, ObjectId, keys, kinds::Resource, owner::OwnerReference},
    plan::ownership::{
        cluster_owner,
        cluster_owner::{CsvRef, LabelAction},
    },
    settings::identity::parse_csv_package,
};

#[derive(Debug, Default)]
pub struct BundleOwnershipResult {
    pub changes: Vec<(ObjectId, Transition)>,
    /// Whether the cluster owner is not yet labelled for deletion with this sidecar's CSV.
    pub is_pending: bool,
    /// The namespace of another installation that uses the cluster owner.
    pub shared_with_namespace: Option<String>,
    pub is_used_by_other_package: bool,
}

/// The names of the bundle's objects.
pub struct BundleOwnershipRequest {
    pub cluster_owner: Option<String>,
    /// The value of `--cluster-owner` or `--previous-cluster-owner` that is not in `cluster_owner`.
    pub unused_cluster_owner: Option<String>,
    /// No object of the manifests has `unused_cluster_owner` as its owner.
    pub are_objects_migrated: bool,
    pub bundle_role: Option<String>,
    pub has_targets: bool,
}

pub async fn set_bundle_ownership(
    context: &WriteContext,
    request: &BundleOwnershipRequest,
) -> Result<BundleOwnershipResult, ApiError> {
    let mut result = BundleOwnershipResult::default();
    if let Some(name) = &request.cluster_owner {
        let replaced_name = if request.are_objects_migrated { request.unused_cluster_owner.as_deref() } else { None };
        label_cluster_owner(context, name, replaced_name, &mut result).await?;
        if request.has_targets {
            result.changes.extend(delete_uninstalled_policies(context, name).await?);
        }
    }
    if let Some(name) = &request.unused_cluster_owner {
        let mut unused_result = BundleOwnershipResult::default();
        label_cluster_owner(context, name, None, &mut unused_result).await?;
        result.changes.append(&mut unused_result.changes);
        result.is_pending |= !request.are_objects_migrated;
    }
    let Some(name) = &request.bundle_role else { return Ok(result) };
    // The Deployment is not added as an owner: if it is deleted manually, its replacement requires these permissions.
    let Some(service_account) = &context.ownership.service_account else { return Ok(result) };
    for resource in [Resource::from_type::<Role>(), Resource::from_type::<RoleBinding>()] {
        let id = resource.build_id(&context.api.namespace, name);
        let Some(object) = context.api.to_object_api(&resource, &id).get_object().await? else { continue };
        let mut owners = OwnerReference::list_from_object(&object);
        if !owners.contains(service_account) {
            owners.push(service_account.clone());
            result.changes.push(patch_metadata(context, &resource, object, "ownerReferences", json!(owners)).await?);
        }
    }
    Ok(result)
}

/// Reads the ClusterRole `name` before listing its users, so that its resourceVersion detects a concurrent change.
/// `replaced_name` is the bundle's other cluster owner, if this installation is known not to use it.
async fn label_cluster_owner(
    context: &WriteContext,
    name: &str,
    replaced_name: Option<&str>,
    result: &mut BundleOwnershipResult,
) -> Result<(), ApiError> {
    let api = &context.api;
    let claim = &context.ownership.identity.claim;
    let resource = Resource::from_type::<ClusterRole>();
    let Some(owner) = api.to_object_api(&resource, &resource.build_id("", name)).get_object().await? else {
        return Ok(());
    };
    let roles = list_roles_containing_name(api, name).await?;
    let users = cluster_owner::find_dependent_csvs(&roles, name);
    let own_csv = CsvRef { namespace: &claim.namespace, name: &claim.csv };
    let is_named_csv_gone = match owner.get_label(keys::OLM_OWNER_LABEL) {
        Some(csv_name) if csv_name != own_csv.name && users.contains(&own_csv) => {
            cluster_owner::find_csvs_with_replaced_owner(&roles, name).iter().any(|csv| csv.name == csv_name)
                || !inputs::has_csv(api, own_csv.namespace, csv_name).await?
        }
        _ => false,
    };
    result.shared_with_namespace =
        users.iter().find(|user| user.namespace != own_csv.namespace).map(|user| user.namespace.to_owned());
    result.is_used_by_other_package =
        users.iter().any(|user| parse_csv_package(user.name) != parse_csv_package(own_csv.name));
    match cluster_owner::select_label_action(&owner, own_csv, &users, is_named_csv_gone) {
        LabelAction::Done
            if replaced_name.is_some() && owner.get_annotation(keys::REPLACES_ANNOTATION) != replaced_name =>
        {
            let annotations = json!({keys::REPLACES_ANNOTATION: replaced_name});
            result.changes.push(patch_metadata(context, &resource, owner, "annotations", annotations).await?);
        }
        LabelAction::Done => {}
        LabelAction::Wait => result.is_pending = true,
        LabelAction::MergeLabels(labels) => {
            result.is_pending = labels[keys::OLM_OWNER_KIND_LABEL].is_null();
            result.changes.push(patch_metadata(context, &resource, owner, "labels", labels).await?);
        }
    }
    Ok(())
}

async fn patch_metadata(
    context: &WriteContext,
    resource: &Resource,
    object: Value,
    field: &str,
    value: Value,
) -> Result<(ObjectId, Transition), ApiError> {
    let id = ObjectId::from_object(&object);
    let patch = json!({"metadata": {"resourceVersion": object.get_metadata("resourceVersion"), field: value}});
    let after = context.api.to_object_api(resource, &id).patch_metadata(patch, context.mode).await?;
    Ok((id, Transition { before: Some(object), after: Some(after) }))
}
