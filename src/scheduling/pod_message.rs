//! The Pod and ControllerRevision fields that determine the state of a node.
//!
//! Each struct decodes from both protobuf and JSON. The tags are those of `k8s.io/api/core/v1/generated.proto`.

use std::rc::Rc;

use prost::Message;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{Interner, Pod, PodPhase, StartupState};
use crate::{
    object::{
        parse_timestamp,
        pod::{REVISION_HASH_LABEL, TEMPLATE_GENERATION_LABEL},
        resources::PodResourceSpec,
        selector::Labels,
    },
    toleration::Toleration,
};

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMessage {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMeta,
    #[prost(message, required, tag = "2")]
    spec: PodSpec,
    #[prost(message, required, tag = "3")]
    status: PodStatus,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMeta {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(message, optional, tag = "9")]
    deletion_timestamp: Option<Time>,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: Labels,
    #[prost(message, repeated, tag = "13")]
    owner_references: Vec<OwnerReference>,
}

/// A timestamp, which is a message in protobuf and a string in JSON.
#[derive(Message)]
pub(super) struct Time {
    /// Since the Unix epoch.
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { seconds: parse_timestamp(&String::deserialize(deserializer)?).unwrap_or_default() })
    }
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "4")]
    uid: String,
    #[prost(bool, tag = "6")]
    controller: bool,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    #[prost(string, tag = "10")]
    node_name: String,
    #[prost(message, optional, tag = "18")]
    affinity: Option<Affinity>,
    #[prost(message, repeated, tag = "22")]
    tolerations: Vec<TolerationMessage>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    #[prost(message, optional, tag = "1")]
    node_affinity: Option<NodeAffinity>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeAffinity {
    #[prost(message, optional, tag = "1")]
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    #[prost(message, repeated, tag = "1")]
    node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    #[prost(message, repeated, tag = "2")]
    match_fields: Vec<NodeSelectorRequirement>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorRequirement {
    #[prost(string, repeated, tag = "3")]
    values: Vec<String>,
}

#[derive(Message, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct TolerationMessage {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    operator: String,
    #[prost(string, tag = "3")]
    value: String,
    #[prost(string, tag = "4")]
    effect: String,
    #[prost(int64, optional, tag = "5")]
    toleration_seconds: Option<i64>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    #[prost(string, tag = "1")]
    phase: String,
    #[prost(message, repeated, tag = "2")]
    conditions: Vec<PodCondition>,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, repeated, tag = "8")]
    container_statuses: Vec<ContainerStatus>,
    #[prost(message, repeated, tag = "10")]
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodCondition {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "5")]
    reason: String,
    #[prost(string, tag = "6")]
    message: String,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    state: ContainerState,
    #[prost(message, required, tag = "3")]
    last_state: ContainerState,
    #[prost(bool, tag = "4")]
    ready: bool,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerState {
    #[prost(message, optional, tag = "1")]
    waiting: Option<ContainerStateWaiting>,
    #[prost(message, optional, tag = "3")]
    terminated: Option<ContainerStateTerminated>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStateWaiting {
    #[prost(string, tag = "1")]
    reason: String,
    #[prost(string, tag = "2")]
    message: String,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStateTerminated {
    #[prost(int32, tag = "1")]
    exit_code: i32,
    #[prost(string, tag = "3")]
    reason: String,
}

impl PodMessage {
    /// Returns `None` unless a DaemonSet controls the pod.
    pub fn into_pod(self, interner: &mut Interner) -> Option<Pod> {
        let owner_uid = interner.intern_string(self.metadata.find_daemon_set_uid()?);
        Some(self.into_pod_with_owner(owner_uid, interner))
    }

    pub fn into_pod_with_owner(self, owner_uid: Rc<str>, interner: &mut Interner) -> Pod {
        let phase = self.compute_phase(interner);
        let Self { metadata, spec, .. } = self;
        Pod {
            owner_uid,
            node_name: interner.intern_string(spec.get_target_node_name().unwrap_or_default()),
            revision_hash: metadata.labels.get(REVISION_HASH_LABEL).map(|hash| interner.intern_string(hash)),
            template_generation: metadata
                .labels
                .get(TEMPLATE_GENERATION_LABEL)
                .map(|generation| interner.intern_string(generation)),
            tolerations: interner.intern_tolerations(spec.tolerations),
            name: metadata.name.into(),
            phase,
        }
    }

    pub fn format_qualified_name(&self) -> String {
        self.metadata.format_qualified_name()
    }

    pub fn get_daemon_set_uid(&self) -> Option<&str> {
        self.metadata.find_daemon_set_uid()
    }

    /// Whether the pod represents a static pod, which keeps running after an eviction.
    pub fn is_mirror_pod(&self) -> bool {
        self.metadata.owner_references.iter().any(|owner| owner.kind == "Node")
    }

    pub fn get_startup_state(&self) -> StartupState {
        let status = &self.status;
        let iter_containers = || status.init_container_statuses.iter().chain(&status.container_statuses);
        let has_failed = |state: &ContainerState| state.terminated.as_ref().is_some_and(|state| state.exit_code != 0);
        let has_crashed = |container: &ContainerStatus| {
            !container.ready && (has_failed(&container.state) || has_failed(&container.last_state))
        };
        let is_running =
            |container: &ContainerStatus| container.state.waiting.is_none() && container.state.terminated.is_none();
        if status.find_condition("PodScheduled").is_some_and(|condition| condition.reason == "Unschedulable") {
            StartupState::Unschedulable
        } else if iter_containers().any(has_crashed) {
            StartupState::Crashed
        } else if status.phase == "Running" || iter_containers().any(is_running) {
            StartupState::Running
        } else {
            StartupState::Waiting
        }
    }

    /// Whether the pod is unschedulable or has crashed, or a container cannot be started.
    pub fn is_failing(&self) -> bool {
        let containers = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        let mut waiting_states = containers.filter_map(|container| container.state.waiting.as_ref());
        self.metadata.deletion_timestamp.is_none()
            && (matches!(self.get_startup_state(), StartupState::Unschedulable | StartupState::Crashed)
                || waiting_states.any(|state| !["", "ContainerCreating", "PodInitializing"].contains(&&*state.reason)))
    }

    fn compute_phase(&self, interner: &mut Interner) -> PodPhase {
        let status = &self.status;
        if self.metadata.deletion_timestamp.is_some() {
            PodPhase::Terminated(interner.intern_string("the pod is still terminating"))
        } else if status.has_terminated() {
            let reason = join_message_parts(&["the pod terminated", &status.reason, &status.message]);
            PodPhase::Terminated(interner.intern_string(&reason))
        } else if self.spec.node_name.is_empty() {
            let message = status.find_condition("PodScheduled").map_or("", |condition| &condition.message);
            PodPhase::Unscheduled(interner.intern_string(&join_message_parts(&["the pod is not scheduled", message])))
        } else if status.find_condition("Ready").is_some_and(|condition| condition.status == "True") {
            PodPhase::Ready
        } else {
            PodPhase::NotReady(interner.intern_string(&status.format_not_ready_reason()))
        }
    }
}

impl ObjectMeta {
    fn format_qualified_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    fn find_daemon_set_uid(&self) -> Option<&str> {
        let owner = self.owner_references.iter().find(|owner| owner.controller && owner.kind == "DaemonSet")?;
        Some(&owner.uid)
    }
}

impl PodSpec {
    /// Returns `spec.nodeName` or, for an unscheduled pod, the node in the affinity that the DaemonSet controller sets.
    fn get_target_node_name(&self) -> Option<&str> {
        if !self.node_name.is_empty() {
            return Some(&self.node_name);
        }
        let selector = self.affinity.as_ref()?.node_affinity.as_ref()?.required.as_ref()?;
        Some(selector.node_selector_terms.first()?.match_fields.first()?.values.first()?)
    }
}

impl TolerationMessage {
    pub(super) fn to_tolerations(messages: &[Self]) -> Vec<Toleration> {
        let to_value = |message: &Self| {
            json!({
                "key": message.key,
                "operator": message.operator,
                "value": message.value,
                "effect": message.effect,
                "tolerationSeconds": message.toleration_seconds,
            })
        };
        Toleration::parse_list(&messages.iter().map(to_value).collect::<Value>()).unwrap_or_default()
    }
}

impl PodStatus {
    fn has_terminated(&self) -> bool {
        self.phase == "Failed" || self.phase == "Succeeded"
    }

    fn find_condition(&self, condition_type: &str) -> Option<&PodCondition> {
        self.conditions.iter().find(|condition| condition.r#type == condition_type)
    }

    fn format_not_ready_reason(&self) -> String {
        let mut containers = self.init_container_statuses.iter().chain(&self.container_statuses);
        if let Some(container) = containers.find(|container| !container.ready) {
            return container.format_not_ready_reason();
        }
        match self.find_condition("Ready") {
            Some(condition) => join_message_parts(&["the pod is not ready", &condition.reason, &condition.message]),
            None => "the kubelet has not started the pod".to_owned(),
        }
    }
}

impl ContainerStatus {
    fn format_not_ready_reason(&self) -> String {
        let container_label = format!("container {}", self.name);
        let format_exit =
            |state: &ContainerStateTerminated| format!("exit code {} ({})", state.exit_code, state.reason);
        if let Some(waiting) = self.state.waiting.as_ref().filter(|waiting| !waiting.reason.is_empty()) {
            let detail = match &self.last_state.terminated {
                // The kubelet's message contains the pod's name, which would give each node its own table row.
                Some(terminated) if waiting.reason == "CrashLoopBackOff" => &format_exit(terminated),
                _ => &waiting.message,
            };
            return join_message_parts(&[&container_label, &waiting.reason, detail]);
        }
        match &self.state.terminated {
            Some(terminated) => join_message_parts(&[&container_label, &format_exit(terminated)]),
            None => format!("{container_label} is running, not ready"),
        }
    }
}

fn join_message_parts(parts: &[&str]) -> String {
    parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

/// Any pod, with the fields that determine what it uses on its node.
#[derive(Message, Deserialize)]
#[serde(default)]
pub struct RunningPod {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMeta,
    #[prost(message, required, tag = "2")]
    pub spec: PodResourceSpec,
    #[prost(message, required, tag = "3")]
    status: PodStatus,
}

impl RunningPod {
    pub fn format_qualified_name(&self) -> String {
        self.metadata.format_qualified_name()
    }

    pub fn get_daemon_set_uid(&self) -> Option<&str> {
        self.metadata.find_daemon_set_uid()
    }

    /// False for a pod that has terminated, or that is about to.
    pub fn uses_node_capacity(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !self.status.has_terminated()
    }
}

/// A ControllerRevision of a DaemonSet.
#[derive(Debug)]
pub struct Revision {
    /// The UID of the owning DaemonSet.
    pub owner_uid: String,
    pub hash: String,
    pub revision_number: i64,
    pub tolerations: Vec<Toleration>,
}

impl Revision {
    /// Returns `None` unless a DaemonSet controls the revision.
    pub fn parse(json: &str) -> serde_json::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct ControllerRevision {
            metadata: ObjectMeta,
            #[serde(default)]
            revision: i64,
            #[serde(default)]
            data: Value,
        }
        let ControllerRevision { metadata, revision, data } = serde_json::from_str(json)?;
        let (Some(uid), Some(hash)) = (metadata.find_daemon_set_uid(), metadata.labels.get(REVISION_HASH_LABEL)) else {
            return Ok(None);
        };
        let tolerations = Toleration::parse_list(&data["spec"]["template"]["spec"]["tolerations"]).unwrap_or_default();
        Ok(Some(Self { owner_uid: uid.to_owned(), hash: hash.clone(), revision_number: revision, tolerations }))
    }
}
