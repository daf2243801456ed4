//! Checks with real `NoExecute` taints whether the tolerations that an update adds protect the pods.

use std::collections::BTreeMap;

use super::{
    Impact, NodeImpacts,
    generator::{Case, MAINTENANCE_KEY, Strategy},
    test_cluster::{PodState, TestCluster},
};
use crate::fixtures::*;

/// Builds one taint for each added toleration that can match a `NoExecute` taint. `Exists` gets a value, and an empty
/// key gets keys, that a narrower toleration of an old pod does not match.
fn build_probe_taints(case: &Case) -> Vec<Value> {
    let mut values_by_key = BTreeMap::new();
    for entry in case.list_added_tolerations().filter(|entry| entry["effect"] != "NoSchedule") {
        if let Some(key) = entry["key"].as_str() {
            values_by_key.insert(key, entry["value"].as_str().unwrap_or("other"));
        } else {
            for key in [MAINTENANCE_KEY, "other"] {
                values_by_key.entry(key).or_insert("other");
            }
        }
    }
    values_by_key.iter().map(|(key, value)| json!({"key": key, "value": value, "effect": "NoExecute"})).collect()
}

/// Lists the nodes whose running pod is evicted by a taint that the update tolerates. `predicted` only extends the wait
/// for an eviction, so that a slow eviction cannot fail the test.
pub fn find_unprotected_nodes(cluster: &TestCluster<'_>, predicted: &NodeImpacts) -> Vec<String> {
    let case = cluster.case;
    let taints = build_probe_taints(case);
    // If no surge pod can be created, the old pods remain because of that rejection, not because of the strategy.
    if taints.is_empty() || (case.after.is_rejected() && case.after.strategy != Strategy::OnDelete) {
        return Vec::new();
    }
    let mut pods = cluster.list_agent_pods();
    pods.retain(super::test_cluster::AgentPod::is_running);
    let Some(last_pod) = pods.last() else { return Vec::new() };
    for pod in &pods {
        let patch = json!({"spec": {"taints": taints}});
        cluster.client.merge_patch_object(&cluster.build_path("Node", &pod.node_name), &patch);
    }

    // An unprotected pod is evicted without delay. This pod is evicted a second after the last node is tainted.
    let toleration = json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1});
    let spec = json!({"nodeName": last_pod.node_name, "tolerations": [toleration]});
    cluster.client.create_object(&case.name, &merge_json(build_workload("Pod", "sentinel"), json!({"spec": spec})));
    wait_until("the sentinel pod is evicted", || {
        cluster.client.get_object(&cluster.build_path("Pod", "sentinel")).is_none()
    });

    cluster.wait_for_daemon_set("the pods that are predicted to be unprotected are evicted", |_, current_pods| {
        let mut unprotected_nodes = Vec::new();
        for pod in &pods {
            if !current_pods.iter().any(|current| current.uid == pod.uid && current.state != PodState::InProgress) {
                unprotected_nodes.push(pod.node_name.clone());
            } else if predicted[&pod.node_name] == Impact::Unprotected {
                return None;
            }
        }
        Some(unprotected_nodes)
    })
}
