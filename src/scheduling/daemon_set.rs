//! The fields of a DaemonSet that determine which nodes run its pods.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Node, Placement, demand::PodDemand, node::OS_LABEL};
use crate::{
    object::{Json, pod, rollout},
    toleration::{Toleration, taint::Taint},
};

const TEMPLATE_GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";
const TOLERATION_FIELD_ORDER: [&str; 5] = ["key", "operator", "value", "effect", "tolerationSeconds"];

/// The keys, under `node.kubernetes.io/`, and effects that the DaemonSet controller tolerates in every pod.
const DEFAULT_TOLERATIONS: [(&str, &str); 6] = [
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
];
const HOST_NETWORK_TOLERATION: (&str, &str) = ("network-unavailable", "NoSchedule");

/// A DaemonSet's current pod template.
#[derive(Debug, Clone)]
pub struct DaemonSetTemplate {
    pub placement: Placement,
    pub targets_windows: bool,
    /// The tolerations as written in the pod template.
    pub tolerations: Vec<Toleration>,
    /// The tolerations of a new pod: `tolerations` plus the DaemonSet controller's defaults.
    pub pod_tolerations: Vec<Toleration>,
    /// The value of the label `pod-template-generation` on a new pod.
    pub generation: Option<String>,
    pub demand: PodDemand,
    pub update_strategy: UpdateStrategy,
    uses_host_network: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpdateStrategy {
    /// A rolling update that deletes a node's pod before it creates the new pod.
    Rolling,
    /// A rolling update with `maxSurge`, which deletes a node's pod after the new pod is Ready.
    Surge,
    OnDelete,
}

impl UpdateStrategy {
    fn from_daemon_set(daemon_set: &Value) -> Self {
        let max_surge = &daemon_set["spec"]["updateStrategy"]["rollingUpdate"]["maxSurge"];
        if rollout::updates_on_delete(daemon_set) {
            Self::OnDelete
        } else if max_surge.is_null() || *max_surge == 0 || *max_surge == "0%" {
            Self::Rolling
        } else {
            Self::Surge
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    #[serde(flatten)]
    placement: Placement,
    tolerations: Option<Vec<Map<String, Value>>>,
    host_network: Option<bool>,
    os: Option<PodOs>,
}

#[derive(Deserialize)]
struct PodOs {
    name: String,
}

impl DaemonSetTemplate {
    /// `daemon_set` must have its `apiVersion` and `kind`.
    pub fn from_daemon_set(daemon_set: &Value) -> serde_json::Result<Self> {
        let spec = Option::<PodSpec>::deserialize(pod::get_spec(daemon_set))?.unwrap_or_default();
        let tolerations: Vec<Toleration> =
            serde_json::from_value(spec.tolerations.into_iter().flatten().map(sort_toleration_fields).collect())?;
        let uses_host_network = spec.host_network == Some(true);
        Ok(Self {
            targets_windows: spec.os.is_some_and(|os| os.name == "windows")
                || spec.placement.selects_label_value(OS_LABEL, "windows"),
            placement: spec.placement,
            pod_tolerations: add_default_tolerations(&tolerations, uses_host_network),
            tolerations,
            generation: daemon_set.get_annotation(TEMPLATE_GENERATION_ANNOTATION).map(str::to_owned),
            demand: PodDemand::from_spec(pod::get_spec(daemon_set)),
            update_strategy: UpdateStrategy::from_daemon_set(daemon_set),
            uses_host_network,
        })
    }

    pub fn with_tolerations(&self, tolerations: Vec<Toleration>) -> Self {
        let pod_tolerations = add_default_tolerations(&tolerations, self.uses_host_network);
        Self { tolerations, pod_tolerations, ..self.clone() }
    }

    /// Lists the taints of `node` that prevent the scheduling of a new pod.
    pub fn list_untolerated_taints(&self, node: &Node) -> Vec<Taint> {
        let is_blocking =
            |taint: &&Taint| taint.blocks_scheduling() && taint.find_toleration(&self.pod_tolerations).is_none();
        node.taints.iter().filter(is_blocking).cloned().collect()
    }
}

/// Restores the API server's field order. kubectl sorts the fields alphabetically in a dump.
fn sort_toleration_fields(toleration: Map<String, Value>) -> Value {
    let mut fields: Vec<_> = toleration.into_iter().collect();
    fields.sort_by_key(|(name, _)| TOLERATION_FIELD_ORDER.iter().position(|field_name| field_name == name));
    fields.into_iter().collect()
}

/// Appends the DaemonSet controller's defaults to `tolerations`. A default also replaces any toleration that differs
/// only in `tolerationSeconds`, which removes that time limit.
fn add_default_tolerations(tolerations: &[Toleration], uses_host_network: bool) -> Vec<Toleration> {
    let mut conditions = DEFAULT_TOLERATIONS.to_vec();
    if uses_host_network {
        conditions.push(HOST_NETWORK_TOLERATION);
    }
    let defaults = conditions.iter().map(
        |(name, effect)| json!({"key": format!("node.kubernetes.io/{name}"), "operator": "Exists", "effect": effect}),
    );
    let defaults = Toleration::parse_list(&defaults.collect()).unwrap_or_default();
    let replaced = tolerations.iter().map(|toleration| {
        defaults.iter().find(|default| default.matches_ignoring_seconds(toleration)).unwrap_or(toleration)
    });
    replaced.chain(&defaults).cloned().collect()
}
