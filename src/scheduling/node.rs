//! The fields of a Node that affect scheduling.

use prost::Message;
use serde::{Deserialize, Deserializer};

use super::pod_message::Time;
use crate::{
    object::{resources::ResourceList, selector::Labels},
    toleration::taint::{CONTROL_PLANE_KEYS, Taint},
};

pub const OS_LABEL: &str = "kubernetes.io/os";
pub const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";
const VIRTUAL_NODE_LABELS: [(&str, &str); 2] =
    [("eks.amazonaws.com/compute-type", "fargate"), ("type", "virtual-kubelet")];
const VIRTUAL_NODE_TAINT_KEYS: [&str; 1] = ["virtual-kubelet.io/provider"];
/// The taints of kwok's simulated nodes and of OpenShift's arbiter, which has capacity only for etcd.
const RESERVED_NODE_TAINT_KEYS: [&str; 2] = ["kwok.x-k8s.io/node", "node-role.kubernetes.io/arbiter"];

/// Deserializes from a `v1` Node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "NodeMessage")]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// False if the node is NotReady or being deleted.
    pub is_available: bool,
    pub allocatable: ResourceList,
    /// Since when the node has had a startup taint, in seconds since the Unix epoch. `None` if that is unknown.
    pub startup_taint_time: Option<i64>,
    /// Whether the node does not exist yet. It then represents an empty node pool, or a simulated node.
    pub is_template: bool,
}

/// Decodes from both protobuf and JSON. The tags are those of `k8s.io/api/core/v1/generated.proto`.
#[derive(Message, Deserialize)]
pub struct NodeMessage {
    #[prost(message, required, tag = "1")]
    metadata: NodeMetadata,
    #[prost(message, optional, tag = "2")]
    spec: Option<NodeSpec>,
    #[prost(message, optional, tag = "3")]
    status: Option<NodeStatus>,
}

#[derive(Message, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "8")]
    creation_timestamp: Option<Time>,
    #[prost(message, optional, tag = "9")]
    deletion_timestamp: Option<Time>,
    #[prost(btree_map = "string, string", tag = "11")]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    labels: Labels,
}

#[derive(Message, Deserialize)]
struct NodeSpec {
    #[prost(message, repeated, tag = "5")]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    taints: Vec<TaintMessage>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TaintMessage {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
    #[prost(string, tag = "3")]
    effect: String,
    #[prost(message, optional, tag = "4")]
    time_added: Option<Time>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct NodeStatus {
    #[prost(btree_map = "string, message", tag = "2")]
    #[serde(deserialize_with = "deserialize_nullable")]
    allocatable: ResourceList,
    #[prost(message, repeated, tag = "4")]
    #[serde(deserialize_with = "deserialize_nullable")]
    conditions: Vec<NodeCondition>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct NodeCondition {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(string, tag = "2")]
    status: String,
}

fn deserialize_nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl From<NodeMessage> for Node {
    fn from(NodeMessage { metadata, spec, status }: NodeMessage) -> Self {
        let NodeStatus { allocatable, conditions } = status.unwrap_or_default();
        let is_not_ready = conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status != "True");
        let mut taints = Vec::new();
        let mut startup_taint_time = None;
        for TaintMessage { key, value, effect, time_added } in spec.unwrap_or_default().taints {
            let taint = Taint { key, value, effect };
            if taint.is_startup() {
                let time = time_added.as_ref().or(metadata.creation_timestamp.as_ref());
                startup_taint_time = startup_taint_time.max(time.map(|time| time.seconds));
            }
            taints.push(taint);
        }
        Self {
            name: metadata.name,
            labels: metadata.labels,
            taints,
            startup_taint_time,
            is_template: false,
            is_available: !is_not_ready && metadata.deletion_timestamp.is_none(),
            allocatable,
        }
    }
}

impl Node {
    /// Builds a node that does not exist yet. It runs Linux on amd64, unless `labels` say otherwise.
    pub fn from_template(name: String, mut labels: Labels, taints: Vec<Taint>) -> Self {
        for (key, value) in [(OS_LABEL, "linux"), (ARCHITECTURE_LABEL, "amd64")] {
            labels.entry(key.to_owned()).or_insert_with(|| value.to_owned());
        }
        Self { name, labels, taints, is_available: true, is_template: true, ..Self::default() }
    }

    /// Returns a copy of the node with `added_taints` applied, as by `kubectl taint --overwrite`.
    pub fn with_taints(&self, added_taints: &[Taint]) -> Self {
        let mut node = self.clone();
        for taint in added_taints {
            node.taints.retain(|existing| (&existing.key, &existing.effect) != (&taint.key, &taint.effect));
            node.taints.push(taint.clone());
        }
        node
    }

    pub fn is_control_plane(&self) -> bool {
        self.taints.iter().any(Taint::is_control_plane)
            || CONTROL_PLANE_KEYS.iter().any(|key| self.labels.contains_key(*key))
    }

    /// Whether the node is an EKS Fargate or virtual-kubelet node, which runs no DaemonSet pods.
    pub fn is_virtual(&self) -> bool {
        VIRTUAL_NODE_LABELS.iter().any(|(key, value)| self.labels.get(*key).is_some_and(|label| label == value))
            || self.has_taint_key(&VIRTUAL_NODE_TAINT_KEYS)
    }

    /// Whether the node is not meant to run the DaemonSets of a cluster's users.
    pub fn excludes_daemon_sets(&self) -> bool {
        self.is_virtual()
            || self.has_taint_key(&RESERVED_NODE_TAINT_KEYS)
            || self.labels.get("type").is_some_and(|node_type| node_type == "kwok")
    }

    fn has_taint_key(&self, keys: &[&str]) -> bool {
        self.taints.iter().any(|taint| keys.contains(&taint.key.as_str()))
    }

    pub fn is_windows(&self) -> bool {
        self.labels.get(OS_LABEL).is_some_and(|os| os == "windows") || self.taints.iter().any(Taint::is_windows_taint)
    }
}
