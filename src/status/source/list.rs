//! Lists one scope from the cluster, decoding each page before it requests the next.

use std::cell::RefCell;

use super::scopes;
use crate::{
    cluster::{
        api::Api,
        error::ApiError,
        pages::{PagedList, ReadConsistency},
        watch::ListScope,
    },
    scheduling::{Interner, PodMessage},
    status::model::ListItem,
};

pub async fn list_items(
    api: &Api,
    scope: &ListScope,
    consistency: ReadConsistency,
    interner: &RefCell<Interner>,
) -> Result<Vec<ListItem>, ApiError> {
    let list = PagedList::new(api, scope);
    if scope.resource.kind == "Pod" {
        return match list_pods(&PagedList { consistency, ..list }, interner).await {
            // The resourceVersion of an idle watch cache may be too old to continue from.
            Err(error) if error.is_expired() => list_pods(&list, interner).await,
            result => result,
        };
    }
    let mut items = Vec::new();
    let add_item = |json: &str| {
        items.extend(ListItem::parse(&scope.resource, json, &mut interner.borrow_mut())?);
        Ok(())
    };
    match list.visit_json_items(add_item).await {
        Err(error) if error.is_forbidden() => fetch_namespace_by_name(api, scope).await.ok_or(error),
        result => result.map(|()| items),
    }
}

async fn list_pods(list: &PagedList<'_>, interner: &RefCell<Interner>) -> Result<Vec<ListItem>, ApiError> {
    let mut items = Vec::new();
    list.visit_messages(|pod: PodMessage| items.extend(pod.into_pod(&mut interner.borrow_mut()).map(ListItem::Pod)))
        .await?;
    Ok(items)
}

/// Fetches a single Namespace with `get`, which the members of an OpenShift project may use although `list` is
/// forbidden. Returns `None` if `scope` does not select one Namespace by name, or if the request fails.
pub async fn fetch_namespace_by_name(api: &Api, scope: &ListScope) -> Option<Vec<ListItem>> {
    let resource = &scope.resource;
    if resource.kind != "Namespace" {
        return None;
    }
    let name = scopes::get_selected_name(scope)?;
    let object = api.to_object_api(resource, &resource.build_id("", name)).get_object().await.ok()?;
    let item =
        object.and_then(|object| ListItem::parse(resource, &object.to_string(), &mut Interner::default()).ok()?);
    Some(item.into_iter().collect())
}
