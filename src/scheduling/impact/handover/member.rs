//! A DaemonSet that takes part in a handover, and the edit that releases its nodes.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    object::{Json, ObjectId, pod, rollout::RolloutStatus},
    scheduling::{DaemonSetTemplate, Node, Placement, UpdateStrategy, impact::PodData},
};

const NODE_NAME_FIELD: &str = "metadata.name";
/// Relative to the pod spec.
const TERMS_PATH: [&str; 4] =
    ["affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"];

#[derive(Debug, Clone)]
pub struct HandoverMember {
    pub id: ObjectId,
    pub(super) uid: String,
    pub(super) template: DaemonSetTemplate,
    pub rollout: RolloutStatus,
    pub(super) status: PodCounts,
    /// Used if the pods cannot be read.
    pub(super) fallback_pod_data: PodData,
    /// The nodes that [`release_nodes`] has excluded.
    pub(super) released_nodes: BTreeSet<String>,
    pub(super) has_min_ready_seconds: bool,
    max_unavailable: MaxUnavailable,
    /// Whether the member consists of pods whose DaemonSet was deleted.
    is_detached: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct PodCounts {
    #[serde(rename = "desiredNumberScheduled")]
    pub desired: usize,
    #[serde(rename = "updatedNumberScheduled")]
    pub updated: usize,
    #[serde(rename = "numberAvailable")]
    pub available: usize,
}

#[derive(Debug, Clone, Copy)]
enum MaxUnavailable {
    Count(usize),
    Percentage(usize),
}

impl HandoverMember {
    /// `daemon_set` must have its `apiVersion` and `kind`.
    pub fn from_daemon_set(daemon_set: &Value) -> serde_json::Result<Self> {
        let limit = &daemon_set["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"];
        let max_unavailable = match limit.as_text().strip_suffix('%') {
            Some(percentage) => MaxUnavailable::Percentage(percentage.parse().unwrap_or_default()),
            None => MaxUnavailable::Count(usize::deserialize(limit).unwrap_or_default()),
        };
        Ok(Self {
            id: ObjectId::from_object(daemon_set),
            uid: daemon_set.get_metadata("uid").as_text().to_owned(),
            template: DaemonSetTemplate::from_daemon_set(daemon_set)?,
            rollout: RolloutStatus::from_workload(daemon_set),
            status: Option::deserialize(&daemon_set["status"])?.unwrap_or_default(),
            fallback_pod_data: PodData::from_status(daemon_set),
            released_nodes: list_released_nodes(daemon_set),
            has_min_ready_seconds: daemon_set["spec"]["minReadySeconds"].as_u64().is_some_and(|seconds| seconds > 0),
            max_unavailable,
            is_detached: false,
        })
    }

    /// Makes the member represent the detached pods `id`. Nothing records the nodes that such pods have released, so
    /// the member is eligible for every node.
    pub fn into_detached(mut self, id: ObjectId) -> Self {
        self.template.placement = Placement::default();
        self.rollout.is_generation_observed = true;
        Self { id, is_detached: true, ..self }
    }

    /// Whether the DaemonSet controller creates a pod on `node`.
    pub(super) fn is_eligible_for(&self, node: &Node) -> bool {
        self.is_detached || (self.selects_node(node) && self.template.list_untolerated_taints(node).is_empty())
    }

    pub(super) fn selects_node(&self, node: &Node) -> bool {
        !self.released_nodes.contains(&node.name) && self.template.placement.selects_node(node)
    }

    pub(super) fn is_fully_available(&self) -> bool {
        self.rollout.is_generation_observed && self.status.available >= self.status.desired
    }

    /// For a replacement that has taken over the previous pods: returns a count that decreases during its rollout, and a
    /// description. Returns `None` once a pod is available and no pod is left to update.
    pub fn find_pending_rollout(&self) -> Option<(usize, String)> {
        let PodCounts { desired, updated, available } = self.status;
        let is_updated = self.rollout.are_scheduled_pods_updated && !self.rollout.has_missing_pods;
        let is_complete =
            desired == 0 || self.template.update_strategy == UpdateStrategy::OnDelete || (is_updated && available > 0);
        let detail = format!("{updated} of {desired} pods are updated, and {available} are available");
        let pending_count = desired.saturating_sub(updated) + desired.saturating_sub(available);
        (!(self.rollout.is_generation_observed && is_complete)).then_some((pending_count, detail))
    }

    /// Resolves `maxUnavailable` for `node_count` nodes. Like the DaemonSet controller, rounds a percentage up.
    pub(super) fn compute_budget(&self, node_count: usize) -> usize {
        match self.max_unavailable {
            MaxUnavailable::Count(count) => count.max(1),
            MaxUnavailable::Percentage(percentage) => node_count.saturating_mul(percentage).div_ceil(100).max(1),
        }
    }
}

/// Lists the nodes that every term of the required node affinity of `daemon_set` excludes by name.
pub fn list_released_nodes(daemon_set: &Value) -> BTreeSet<String> {
    let list_excluded_nodes = |term: &Value| {
        let exclusions = term["matchFields"].as_items().iter().filter(|requirement| requirement["operator"] == "NotIn");
        exclusions.map(|requirement| requirement["values"][0].as_text().to_owned()).collect::<BTreeSet<_>>()
    };
    let terms = pod::get_spec(daemon_set).get_path(&TERMS_PATH).as_items();
    terms.iter().map(list_excluded_nodes).reduce(|left, right| &left & &right).unwrap_or_default()
}

/// Returns `daemon_set` with `node_names` excluded by its node affinity. The controller then deletes the pods on those
/// nodes, and `OnDelete` prevents the changed template from restarting the other pods.
pub fn release_nodes(daemon_set: &Value, node_names: &BTreeSet<String>) -> Value {
    let added_names = node_names - &list_released_nodes(daemon_set);
    let mut released = daemon_set.clone();
    if added_names.is_empty() {
        return released;
    }
    released.set_path(&["spec", "updateStrategy", "type"], "OnDelete");
    if let Some(terms) = pod::get_spec_mut(&mut released).and_then(|spec| spec.ensure_list(&TERMS_PATH)) {
        // An empty term matches no node, and would match every other node once it has an exclusion.
        terms.retain(|term| ["matchExpressions", "matchFields"].iter().any(|key| !term[key].as_items().is_empty()));
        if terms.is_empty() {
            terms.push(json!({}));
        }
        for term in terms {
            // The API server accepts only one value in each requirement of `matchFields`.
            for name in &added_names {
                let exclusion = json!({"key": NODE_NAME_FIELD, "operator": "NotIn", "values": [name]});
                term.push_item(&["matchFields"], exclusion);
            }
        }
    }
    released
}
