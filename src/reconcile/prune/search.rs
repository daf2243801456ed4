//! Finds the objects that are no longer in the manifests.

use std::collections::BTreeSet;

use crate::{
    cluster::{api::Api, discovery, error::ApiError, run_requests_concurrently, watch::ListScope},
    object::{ObjectId, keys},
    plan::{prune::Orphan, record::inventory::InventoryEntry},
};

/// For each of `entries`, returns the matching objects that are not in `desired_ids`, regardless of their installation.
pub async fn find_orphans<'a>(
    api: &Api,
    entries: &'a BTreeSet<InventoryEntry>,
    desired_ids: &BTreeSet<ObjectId>,
) -> Vec<(&'a InventoryEntry, Result<Vec<Orphan>, ApiError>)> {
    let results =
        run_requests_concurrently(entries.iter().map(|entry| find_entry_orphans(api, entry, desired_ids))).await;
    entries.iter().zip(results).collect()
}

async fn find_entry_orphans(
    api: &Api,
    entry: &InventoryEntry,
    desired_ids: &BTreeSet<ObjectId>,
) -> Result<Vec<Orphan>, ApiError> {
    let install_namespace = &api.namespace;
    let namespace = entry.namespace.as_ref().unwrap_or(install_namespace);
    let Some(resource) = discovery::find_kind(api, &entry.kind).await? else { return Ok(Vec::new()) };
    let result = match &entry.name {
        _ if namespace == InventoryEntry::WILDCARD_NAMESPACE => Ok(Vec::new()),
        Some(name) if desired_ids.contains(&resource.build_id(namespace, name)) => Ok(Vec::new()),
        Some(name) => {
            api.to_object_api(&resource, &resource.build_id(namespace, name)).get_object().await.map(Vec::from_iter)
        }
        None => {
            let scope =
                ListScope::new(resource.clone(), Some(install_namespace)).with_label_selector(keys::MANAGED_SELECTOR);
            api.list_matching_objects(&scope, &|raw| !desired_ids.contains(&scope.get_object_id(raw))).await
        }
    };
    let objects = match result {
        Err(error) if error.is_unserved() => Vec::new(),
        result => result?,
    };
    Ok(objects.into_iter().map(|object| Orphan::new(resource.clone(), object, install_namespace)).collect())
}
