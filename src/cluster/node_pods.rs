//! Lists the pods on a set of nodes, in all namespaces.

use std::{cell::RefCell, collections::BTreeSet};

use prost::Message;
use serde::de::DeserializeOwned;

use super::{
    error::ApiError,
    pages::{PagedList, ReadConsistency},
    run_requests_concurrently,
    watch::ListScope,
};

/// Up to this number of nodes, pods are always listed per node.
const SMALL_NODE_COUNT: usize = 20;

/// Calls `visit` for every pod on `node_names`, and possibly for pods on the cluster's other nodes. The scope of
/// `all_pods` must be the pods of all namespaces.
pub async fn visit_node_pods<T: Message + Default + DeserializeOwned>(
    all_pods: PagedList<'_>,
    node_names: &BTreeSet<String>,
    cluster_node_count: usize,
    visit: &mut dyn FnMut(T),
) -> Result<(), ApiError> {
    if node_names.len() > SMALL_NODE_COUNT.max(cluster_node_count / 2) {
        return all_pods.visit_messages(visit).await;
    }
    // The watch cache has an index by node, whereas etcd scans every pod for each request.
    let consistency = if node_names.len() > SMALL_NODE_COUNT { ReadConsistency::Cached } else { all_pods.consistency };
    let visit = RefCell::new(visit);
    let list_node_pods = async |name: &String| {
        let scope = ListScope { field_selector: Some(format!("spec.nodeName={name}")), ..all_pods.scope.clone() };
        let list = PagedList { scope: &scope, consistency, ..all_pods };
        list.visit_messages(|pod| (visit.borrow_mut())(pod)).await
    };
    // The first request is sent alone, so that a missing permission costs one request.
    let mut names = node_names.iter();
    if let Some(name) = names.next() {
        list_node_pods(name).await?;
    }
    run_requests_concurrently(names.map(list_node_pods)).await.into_iter().collect()
}
