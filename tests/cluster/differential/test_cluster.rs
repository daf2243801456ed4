//! The objects of one case on the shared control plane.

use std::{
    collections::BTreeSet,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use toleration_propagator::scheduling::{DaemonSetTemplate, Node};

use super::generator::{ADMISSION_LABEL, AdmissionSelector, CASE_LABEL, Case, CaseNode, Revision};
use crate::{
    fixtures::*,
    harness::{
        client::{ApiClient, build_api_path},
        program::build_propagator_command,
        wait_for_value,
    },
};

/// Limits the load that the concurrent cases put on the API server.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(400);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(3);
const POLLS_PER_SYNC: u32 = 6;
/// The scheduler's messages for a pod that does not fit. Any other message means that its node cache is outdated.
const SCHEDULER_MESSAGES: [&str; 5] =
    ["Insufficient", "Too many pods", "free ports", "didn't match Pod's node", "untolerated taint"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodState {
    Ready,
    /// Running, but not Ready.
    Unready,
    /// Bound to its node, but a required ConfigMap is missing.
    CannotStart,
    /// The scheduler has rejected the pod, and does not preempt any pod for it.
    Unschedulable,
    /// The scheduler or the kubelet has yet to process the pod.
    InProgress,
}

/// A pod of the DaemonSet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AgentPod {
    pub name: String,
    pub uid: String,
    pub node_name: String,
    pub template_generation: String,
    pub state: PodState,
}

impl AgentPod {
    fn from_object(pod: &Value) -> Self {
        let affinity = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        Self {
            name: pod.get_name().to_owned(),
            uid: pod.get_metadata("uid").as_text().to_owned(),
            node_name: affinity["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_text().to_owned(),
            template_generation: pod.get_metadata("labels")["pod-template-generation"].as_text().to_owned(),
            state: compute_pod_state(pod),
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, PodState::Ready | PodState::Unready)
    }

    pub fn is_updated(&self, daemon_set: &Value) -> bool {
        daemon_set.get_annotation("deprecated.daemonset.template.generation") == Some(&self.template_generation)
    }
}

fn compute_pod_state(pod: &Value) -> PodState {
    let status = &pod["status"];
    let find_condition = |name: &str| status["conditions"].as_items().iter().find(|entry| entry["type"] == name);
    let is_rejected_by_scheduler = find_condition("PodScheduled").is_some_and(|condition| {
        SCHEDULER_MESSAGES.iter().any(|message| condition["message"].as_text().contains(message))
    });
    if !pod.get_metadata("deletionTimestamp").is_null() {
        PodState::InProgress
    } else if find_condition("Ready").is_some_and(|condition| condition["status"] == "True") {
        PodState::Ready
    } else if status["phase"] == "Running" {
        PodState::Unready
    } else if pod["spec"]["nodeName"].is_string() && pod["spec"]["containers"][0]["envFrom"].is_array() {
        PodState::CannotStart
    } else if pod["spec"]["nodeName"].is_null() && is_rejected_by_scheduler && status["nominatedNodeName"].is_null() {
        PodState::Unschedulable
    } else {
        PodState::InProgress
    }
}

pub fn get_status_count(daemon_set: &Value, field: &str) -> usize {
    daemon_set["status"][field].as_u64().unwrap_or_default().try_into().unwrap()
}

pub struct TestCluster<'a> {
    control_plane: &'a ControlPlane,
    pub client: &'a ApiClient,
    pub case: &'a Case,
}

impl<'a> TestCluster<'a> {
    /// Creates the state that precedes the update, and waits until the controllers have observed it.
    pub fn create_objects(control_plane: &'a ControlPlane, case: &'a Case) -> Self {
        let cluster = Self { control_plane, client: &control_plane.admin_client, case };
        cluster.client.create_object("", &build_object("Namespace", &case.name, json!({})));
        let deployer = json!({"spec": {"replicas": 0, "paused": true}});
        cluster.client.create_object(&case.name, &merge_json(build_workload("Deployment", "deployer"), deployer));
        for node in &case.nodes {
            cluster.client.create_object("", &node.object);
            for (index, spec) in node.other_pods.iter().enumerate() {
                let pod = build_object("Pod", &format!("{}-{index}", node.name), json!({"spec": spec}));
                cluster.client.create_object(&case.name, &pod);
            }
        }
        if case.admission_selector == AdmissionSelector::BeforePods {
            cluster.add_admission_selector();
        }
        let mut pods = Vec::new();
        for revision in case.outdated.iter().chain([&case.before]) {
            cluster.apply_revision(revision);
            pods = cluster.wait_for_eligible_nodes(revision, false);
        }
        if case.admission_selector == AdmissionSelector::AfterPods {
            cluster.add_admission_selector();
        }
        for node in &case.nodes {
            cluster.apply_late_changes(node, pods.iter().find(|pod| pod.node_name == node.name));
        }
        if case.nodes.iter().any(|node| !node.late_taints.is_empty()) {
            cluster.trigger_sync();
            cluster.wait_for_eligible_nodes(&case.before, true);
        }
        cluster
    }

    pub fn delete_objects(&self) {
        for (kind, name) in [("DaemonSet", "agent"), ("Deployment", "deployer")] {
            self.client.delete_object(&self.build_path(kind, name));
        }
        let pods_path = self.build_path("Pod", "");
        self.client.send_json_checked("DELETE", &pods_path, "application/json", &json!({"gracePeriodSeconds": 0}));
        for node in &self.case.nodes {
            self.client.delete_object(&self.build_path("Node", &node.name));
        }
    }

    pub fn build_path(&self, kind: &str, name: &str) -> String {
        build_api_path(kind, &self.case.name, name)
    }

    pub fn apply_revision(&self, revision: &Revision) -> Value {
        self.client.apply_object(&self.case.name, &revision.build_daemon_set(&self.case.name), "admin")
    }

    pub fn get_daemon_set(&self) -> Value {
        self.client.get_object(&self.build_path("DaemonSet", "agent")).unwrap()
    }

    pub fn list_agent_pods(&self) -> Vec<AgentPod> {
        let path = format!("{}?labelSelector=app%3Dagent", self.build_path("Pod", ""));
        self.client.list_objects(&path).iter().map(AgentPod::from_object).collect()
    }

    /// Returns the log of `diff` for the update to `self.case.after`.
    pub fn run_diff(&self) -> String {
        let name = &self.case.name;
        let manifest_path = self.control_plane.get_file_path(&format!("{name}.json"));
        fs::write(&manifest_path, self.case.after.build_daemon_set(name).to_string()).unwrap();
        let kubeconfig = self.control_plane.write_kubeconfig(name, &self.client.server_url, &self.client.token, name);
        let mut command = build_propagator_command("diff --deployment deployer --take-over admin --manifests");
        command.arg(manifest_path).env("KUBECONFIG", kubeconfig).run_to_completion().assert_exit_code(1).stderr
    }

    /// Calls `poll` with the DaemonSet and its pods whenever the DaemonSet's status describes its current spec.
    /// The timeout restarts when the pods change, because a rollout has many steps.
    #[track_caller]
    pub fn wait_for_daemon_set<T>(
        &self,
        description: &str,
        mut poll: impl FnMut(&Value, Vec<AgentPod>) -> Option<T>,
    ) -> T {
        let mut poll_count = 0;
        let mut poll_interval = MIN_POLL_INTERVAL;
        let mut previous_pods = Vec::new();
        loop {
            let result = wait_for_value(&format!("{description} in {}", self.case.name), || {
                poll_count += 1;
                if poll_count % POLLS_PER_SYNC == 0 {
                    self.trigger_sync();
                }
                sleep(poll_interval);
                let start_time = Instant::now();
                let daemon_set = self.get_daemon_set();
                // Frequent requests to a slow API server would starve the fake kubelet, which has one connection.
                poll_interval = (start_time.elapsed() * 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
                if daemon_set["status"]["observedGeneration"] != *daemon_set.get_metadata("generation") {
                    return None;
                }
                let pods = self.list_agent_pods();
                let has_progressed = pods != previous_pods;
                previous_pods.clone_from(&pods);
                let result = poll(&daemon_set, pods);
                (result.is_some() || has_progressed).then_some(result)
            });
            if let Some(value) = result {
                return value;
            }
        }
    }

    /// Lists the nodes on which the controller creates a pod of `revision`. For the state before the update,
    /// [`Self::wait_for_eligible_nodes`] verifies the result against the DaemonSet's status.
    pub fn list_eligible_nodes(&self, revision: &Revision, has_late_taints: bool) -> BTreeSet<&'a str> {
        let template = DaemonSetTemplate::from_daemon_set(&revision.build_daemon_set(&self.case.name)).unwrap();
        let is_eligible = |node: &&CaseNode| {
            let patch = if has_late_taints { build_late_taint_patch(node) } else { json!({}) };
            let node: Node = serde_json::from_value(merge_json(node.object.clone(), patch)).unwrap();
            template.placement.selects_node(&node) && template.list_untolerated_taints(&node).is_empty()
        };
        self.case.nodes.iter().filter(is_eligible).map(|node| node.name.as_str()).collect()
    }

    /// Makes the DaemonSet controller delete the pods of `node_name`, and exclude that node from the rollout's limits.
    pub fn deselect_node(&self, node_name: &str) {
        self.client.merge_patch_object(
            &self.build_path("Node", node_name),
            &json!({"metadata": {"labels": {CASE_LABEL: null}}}),
        );
    }

    /// The DaemonSet controller ignores a node change that requires no pod creation or deletion, and retries a rejected
    /// pod with an exponential backoff.
    fn trigger_sync(&self) {
        let patch = build_annotation_patch("sync", fastrand::u64(..).to_string());
        self.client.merge_patch_object(&self.build_path("DaemonSet", "agent"), &patch);
    }

    fn wait_for_eligible_nodes(&self, revision: &Revision, has_late_taints: bool) -> Vec<AgentPod> {
        let eligible_nodes = self.list_eligible_nodes(revision, has_late_taints);
        self.wait_for_daemon_set(&format!("{eligible_nodes:?} have a pod"), |daemon_set, pods| {
            let is_settled = pods.iter().all(|pod| pod.state != PodState::InProgress)
                && eligible_nodes.iter().all(|name| pods.iter().any(|pod| pod.node_name == *name))
                && get_status_count(daemon_set, "desiredNumberScheduled") == eligible_nodes.len()
                && get_status_count(daemon_set, "numberMisscheduled") + eligible_nodes.len() == pods.len();
            is_settled.then_some(pods)
        })
    }

    fn add_admission_selector(&self) {
        let selector = format!("{ADMISSION_LABEL}=true");
        let patch = build_annotation_patch("scheduler.alpha.kubernetes.io/node-selector", selector);
        self.client.merge_patch_object(&self.build_path("Namespace", &self.case.name), &patch);
        let path = format!("{}?dryRun=All", self.build_path("Pod", ""));
        wait_until("admission adds the node selector", || {
            self.client.post_json(&path, &build_workload("Pod", "probe"))["spec"]["nodeSelector"].is_object()
        });
    }

    fn apply_late_changes(&self, node: &CaseNode, pod: Option<&AgentPod>) {
        let not_ready_patch = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        let node_path = self.build_path("Node", &node.name);
        if let Some(pod) = pod.filter(|pod| pod.is_running() && !node.is_pod_ready) {
            self.client.merge_patch_object(&format!("{}/status", self.build_path("Pod", &pod.name)), &not_ready_patch);
        }
        if !node.is_ready {
            self.client.merge_patch_object(&format!("{node_path}/status"), &not_ready_patch);
        }
        if !node.late_taints.is_empty() {
            self.client.merge_patch_object(&node_path, &build_late_taint_patch(node));
        }
    }
}

fn build_late_taint_patch(node: &CaseNode) -> Value {
    let taints = [node.object["spec"]["taints"].as_items(), &node.late_taints].concat();
    json!({"spec": {"taints": taints}})
}
