//! Applies the update of a case, and observes what happens to the pods of each node.
//!
//! An impact describes a node after the rollout has reached it, but a node without an available new pod can stall the
//! rollout. Such a node's impact is recorded, and the node is then deselected, so that the rollout continues with the
//! same update strategy.

use std::collections::BTreeSet;

use super::{
    Impact, NodeImpacts,
    generator::Strategy,
    test_cluster::{AgentPod, PodState, TestCluster, get_status_count},
};
use crate::fixtures::*;

struct RolloutObserver<'a> {
    cluster: &'a TestCluster<'a>,
    pods_before: &'a [AgentPod],
    predicted: &'a NodeImpacts,
    eligible_nodes_before: BTreeSet<&'a str>,
    eligible_nodes_after: BTreeSet<&'a str>,
    /// The impacts of the deselected nodes.
    impacts: NodeImpacts,
    /// The nodes whose unschedulable surge pod was deleted once.
    retried_nodes: BTreeSet<&'a str>,
}

/// Never returns [`Impact::Unprotected`], which only an eviction shows. `predicted` only extends the wait for
/// the scheduler's retry, so that a slow retry cannot fail the test.
pub fn observe_update(cluster: &TestCluster<'_>, pods_before: &[AgentPod], predicted: &NodeImpacts) -> NodeImpacts {
    let case = cluster.case;
    let mut observer = RolloutObserver {
        cluster,
        pods_before,
        predicted,
        eligible_nodes_before: cluster.list_eligible_nodes(&case.before, true),
        eligible_nodes_after: cluster.list_eligible_nodes(&case.after, true),
        impacts: NodeImpacts::new(),
        retried_nodes: BTreeSet::new(),
    };
    cluster.apply_revision(&case.after);
    let pods = cluster.wait_for_daemon_set("the rollout is complete", |daemon_set, pods| {
        raise_zero_limit(cluster, daemon_set);
        let has_stalled_node = observer.release_stalled_nodes(daemon_set, &pods);
        (!has_stalled_node && observer.is_rollout_complete(daemon_set, &pods)).then_some(pods)
    });
    for node in &case.nodes {
        let impact = observer.classify_node(&node.name, &filter_pods(&pods, &node.name));
        observer.impacts.entry(node.name.clone()).or_insert(impact);
    }
    observer.impacts
}

/// A percentage of zero eligible nodes is zero, so the rollout stalls until a node is eligible. The limit is then 1.
fn raise_zero_limit(cluster: &TestCluster<'_>, daemon_set: &Value) {
    let has_only_stranded_pods = get_status_count(daemon_set, "desiredNumberScheduled") == 0
        && get_status_count(daemon_set, "numberMisscheduled") > 0;
    for (field, limit) in daemon_set["spec"]["updateStrategy"]["rollingUpdate"].iter_fields() {
        if has_only_stranded_pods && limit.is_string() {
            let patch = json!({"spec": {"updateStrategy": {"rollingUpdate": {field: 1}}}});
            cluster.client.merge_patch_object(&cluster.build_path("DaemonSet", "agent"), &patch);
        }
    }
}

fn filter_pods<'a>(pods: &'a [AgentPod], node_name: &str) -> Vec<&'a AgentPod> {
    pods.iter().filter(|pod| pod.node_name == node_name).collect()
}

impl RolloutObserver<'_> {
    /// Returns whether any node was stalled.
    fn release_stalled_nodes(&mut self, daemon_set: &Value, pods: &[AgentPod]) -> bool {
        let mut has_stalled_node = false;
        for node in &self.cluster.case.nodes {
            let pods = filter_pods(pods, &node.name);
            if self.impacts.contains_key(&node.name) || !self.is_node_stalled(&node.name, daemon_set, &pods) {
                continue;
            }
            has_stalled_node = true;
            // The scheduler may have rejected a surge pod while the old pod still existed. A new pod gets a new result.
            if let [pod] = pods[..]
                && pod.state == PodState::Unschedulable
                && self.cluster.case.after.is_surge()
                && self.find_running_pod_before(&node.name).is_some()
            {
                if self.predicted[&node.name] == Impact::Restarted {
                    continue;
                }
                if self.retried_nodes.insert(&node.name) {
                    self.cluster.client.delete_object(&self.cluster.build_path("Pod", &pod.name));
                    continue;
                }
            }
            self.impacts.insert(node.name.clone(), self.classify_node(&node.name, &pods));
            self.cluster.deselect_node(&node.name);
        }
        has_stalled_node
    }

    /// Whether `pods` are the final state of `node_name`, and include no available new pod.
    fn is_node_stalled(&self, node_name: &str, daemon_set: &Value, pods: &[&AgentPod]) -> bool {
        let after = &self.cluster.case.after;
        let is_failed_update = |pod: &AgentPod| {
            pod.is_updated(daemon_set) && matches!(pod.state, PodState::Unschedulable | PodState::CannotStart)
        };
        match pods {
            [] => after.is_rejected(),
            _ if after.strategy == Strategy::OnDelete => false,
            // A surge deletes an old pod only after it has created the new pod.
            [pod] if after.is_rejected() => {
                after.is_surge() && pod.state != PodState::Ready && self.eligible_nodes_after.contains(node_name)
            }
            [pod] => is_failed_update(pod) || (pod.is_updated(daemon_set) && pod.state == PodState::Unready),
            [_, _] => {
                pods.iter().any(|pod| is_failed_update(pod)) && pods.iter().any(|pod| pod.state == PodState::Ready)
            }
            _ => false,
        }
    }

    fn is_rollout_complete(&self, daemon_set: &Value, pods: &[AgentPod]) -> bool {
        let after = &self.cluster.case.after;
        let desired_count = get_status_count(daemon_set, "desiredNumberScheduled");
        let stranded_count = get_status_count(daemon_set, "numberMisscheduled");
        let are_old_pods_deleted = match after.strategy {
            Strategy::OnDelete => true,
            Strategy::MaxSurge(_) if after.is_rejected() => stranded_count == 0,
            _ => pods.iter().all(|pod| pod.is_updated(daemon_set)),
        };
        are_old_pods_deleted
            && pods.iter().all(|pod| pod.state != PodState::InProgress && !self.impacts.contains_key(&pod.node_name))
            && get_status_count(daemon_set, "currentNumberScheduled") == desired_count
            && pods.len() == desired_count + stranded_count
    }

    fn find_running_pod_before(&self, node_name: &str) -> Option<&AgentPod> {
        self.pods_before.iter().find(|pod| pod.node_name == node_name && pod.is_running())
    }

    fn classify_node(&self, node_name: &str, pods: &[&AgentPod]) -> Impact {
        let has_new_pod = |state: PodState| {
            pods.iter().any(|pod| pod.state == state && self.pods_before.iter().all(|old_pod| old_pod.uid != pod.uid))
        };
        let old_pod = self.find_running_pod_before(node_name);
        // The update is not the cause of a Pending pod on a node that requires one under the previous template too.
        let was_pending = old_pod.is_none() && self.eligible_nodes_before.contains(node_name);
        match old_pod {
            Some(_) if has_new_pod(PodState::Ready) => Impact::Restarted,
            None if has_new_pod(PodState::Ready) => Impact::Gained,
            Some(old_pod) if pods.iter().all(|pod| pod.uid != old_pod.uid) => Impact::Lost,
            // With `OnDelete`, the pod is retained, but can no longer be replaced.
            Some(_)
                if self.cluster.case.after.strategy == Strategy::OnDelete
                    && self.eligible_nodes_before.contains(node_name)
                    && !self.eligible_nodes_after.contains(node_name) =>
            {
                Impact::Lost
            }
            _ if has_new_pod(PodState::Unschedulable) && !was_pending => Impact::Unschedulable,
            _ => Impact::Unaffected,
        }
    }
}
