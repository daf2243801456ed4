//! Reads the pods that the evaluation of a fix needs in addition to a report.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as core;
use prost::Message;
use serde::de::DeserializeOwned;

use super::{ObjectSource, SourceError};
use crate::{
    cluster::{node_pods, pages::PagedList, watch::ListScope},
    object::kinds::Resource,
    scheduling::impact::AdmittedPod,
    status::report::{Coverage, StatusReport},
};

impl ObjectSource<'_> {
    /// Returns what admission makes of the template of `coverage`, from one of its current pods. Without such a pod,
    /// admission is assumed to add nothing.
    pub async fn read_admitted_pod(self, coverage: &Coverage) -> Result<AdmittedPod, SourceError> {
        let daemon_set = &coverage.daemon_set;
        let scope = ListScope::new(Resource::from_type::<core::Pod>(), Some(daemon_set.get_namespace()));
        let pods = match (self, coverage.current_pod_name.as_deref()) {
            (_, None) => Vec::new(),
            (Self::Cluster(api), Some(name)) => api.list_objects(&scope.with_name(name)).await?,
            (Self::Files(dump), Some(name)) => dump.list_values(&scope, &|pod_name| pod_name == name)?,
        };
        Ok(pods.first().map_or_else(|| daemon_set.template_pod.clone(), |pod| AdmittedPod::from_spec(&pod["spec"])))
    }

    /// Calls `visit` for every pod on `node_names` that matches `label_selector`, and possibly for other pods.
    pub async fn visit_node_pods<T: Message + Default + DeserializeOwned>(
        self,
        report: &StatusReport,
        node_names: &BTreeSet<String>,
        label_selector: Option<&str>,
        visit: &mut dyn FnMut(T),
    ) -> Result<(), SourceError> {
        let all_pods = ListScope {
            label_selector: label_selector.map(str::to_owned),
            ..ListScope::new(Resource::from_type::<core::Pod>(), None)
        };
        let api = match self {
            _ if node_names.is_empty() => return Ok(()),
            Self::Files(dump) => return Ok(dump.visit_node_pods(&all_pods, node_names, visit)?),
            Self::Cluster(api) => api,
        };
        let list = PagedList { consistency: report.query.get_consistency(), ..PagedList::new(api, &all_pods) };
        Ok(node_pods::visit_node_pods(list, node_names, report.nodes.len(), visit).await?)
    }
}
