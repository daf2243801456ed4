//! Finds the installations that use a cluster owner, from the ClusterRoles that OLM v0 generates for each CSV.

use k8s_openapi::api::rbac::v1::ClusterRole;
use serde_json::Value;

use crate::{
    cluster::{api::Api, error::ApiError, watch::ListScope},
    object::{keys, kinds::Resource},
    plan::ownership::cluster_owner::{CSV_KIND, CsvRef},
};

/// Whether no CSV in `namespace` has permissions on the cluster owner `owner_name`.
pub async fn is_uninstalled(api: &Api, owner_name: &str, namespace: &str) -> Result<bool, ApiError> {
    match list_roles_containing_name(api, owner_name).await {
        Ok(roles) => {
            let mut users = roles.iter().filter_map(|role| CsvRef::from_granting_role(role, owner_name));
            Ok(!users.any(|csv| csv.namespace == namespace))
        }
        Err(error) if error.is_permission_denied() => Ok(false),
        Err(error) => Err(error),
    }
}

/// Lists the ClusterRoles that belong to a CSV and contain the text `name`.
pub async fn list_roles_containing_name(api: &Api, name: &str) -> Result<Vec<Value>, ApiError> {
    let selector = format!("{}={CSV_KIND}", keys::OLM_OWNER_KIND_LABEL);
    let scope = ListScope::new(Resource::from_type::<ClusterRole>(), None).with_label_selector(&selector);
    api.list_matching_objects(&scope, &|raw| raw.contains_text(name)).await
}
