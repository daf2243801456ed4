//! Fetches the objects that match targets, and the workloads that the matched objects own.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{
    cluster::{api::Api, error::ApiError, raw_object::RawObject, watch::ListScope},
    object::{Json, ObjectId, kinds::Resource},
    targets::{ObjectSelection, Target},
};

/// An object that one or more targets match.
#[derive(Debug, Clone)]
pub struct MatchedObject {
    pub resource: Resource,
    pub object: Value,
    pub targets: Vec<Target>,
}

pub type MatchedObjects = BTreeMap<ObjectId, MatchedObject>;

pub fn build_target_scope(target: &Target, resource: Resource, default_namespace: &str) -> ListScope {
    let scope = ListScope::new(resource, target.resolve_namespace(default_namespace));
    match &target.selection {
        ObjectSelection::Name(name) => scope.with_name(name),
        ObjectSelection::Labels(selector) => scope.with_label_selector(selector),
        ObjectSelection::All => scope,
    }
}

pub async fn find_matched_objects(api: &Api, targets: &[(Target, Resource)]) -> Result<MatchedObjects, ApiError> {
    let mut matches = MatchedObjects::new();
    for (target, resource) in targets {
        add_matches(api, target, resource.clone(), &mut matches).await?;
    }
    Ok(matches)
}

async fn add_matches(
    api: &Api,
    target: &Target,
    resource: Resource,
    matches: &mut MatchedObjects,
) -> Result<(), ApiError> {
    let scope = build_target_scope(target, resource.clone(), &api.namespace);
    let objects = match &target.selection {
        // Unlike a list request, a get request requires only the `get` permission on `name`.
        ObjectSelection::Name(name) if scope.namespace.is_some() || !resource.is_namespaced => {
            let id = resource.build_id(scope.namespace.as_deref().unwrap_or_default(), name);
            api.to_object_api(&resource, &id).get_object().await?.into_iter().collect()
        }
        _ => api.list_objects(&scope).await?,
    };
    for object in objects {
        let matched = MatchedObject { resource: resource.clone(), object, targets: Vec::new() };
        matches.entry(ObjectId::from_object(&matched.object)).or_insert(matched).targets.push(target.clone());
    }
    Ok(())
}

/// Lists the objects of `resource` that have an ownerReference to `owner`. Searches all namespaces if `owner` is
/// cluster-scoped.
pub async fn list_owned_objects(api: &Api, owner: &Value, resource: Resource) -> Result<Vec<Value>, ApiError> {
    #[derive(Deserialize)]
    struct OwnedObjectHeader {
        metadata: Value,
    }
    let is_owned = |raw_object: &RawObject| {
        raw_object.parse::<OwnedObjectHeader>().is_some_and(|header| {
            header.metadata["ownerReferences"]
                .as_items()
                .iter()
                .any(|reference| reference["uid"] == *owner.get_metadata("uid"))
        })
    };
    api.list_matching_objects(&ListScope::new(resource, owner.get_namespace()), &is_owned).await
}
