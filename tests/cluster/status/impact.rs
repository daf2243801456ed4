//! `status` prints no fix that would leave a Pending pod.

use super::*;

/// Asserts that the fix for `agent` omits the taint of the node `special`, and that it covers the node `gpu`.
fn assert_partial_fix(pool: &NodePool, expected_cause: &str) {
    let run_status = |flags: &str| pool.build_admin_command(&format!("status ds/agent {flags}")).run_to_completion();
    join_stdout_lines(run_status(""))
        .assert_output_contains("tolerate special:NoSchedule. Impact: unschedulable on 1 node")
        .assert_output_contains(expected_cause)
        .assert_output_excludes("--toleration special");
    let dump = pool.build_kubectl_command("get nodes,namespaces,daemonsets,pods -A -o json").run_to_completion();
    std::fs::write(pool.directory.join("dump.json"), dump.assert_exit_code(0).stdout).unwrap();
    let get_fix = |flags: &str| run_status(&format!("-o json {flags}")).parse_json()["daemonSets"][0]["fix"].take();
    assert!(get_fix("").as_text().ends_with("ds/agent --toleration gpu:NoSchedule"));
    assert_eq!(get_fix(&format!("-n {} -f dump.json", pool.name)), get_fix(""));

    run_printed_fix(pool, &run_status(""));
    pool.wait_for_pods_on_pool_nodes("agent", &["plain", "gpu"]);
    join_stdout_lines(run_status(""))
        .assert_output_contains("There is no command for")
        .assert_output_contains(expected_cause)
        .assert_output_excludes("--toleration");
}

fn create_pool() -> NodePool {
    NodePool::new(&[("plain", ""), ("gpu", "gpu:NoSchedule"), ("special", "special:NoSchedule")])
}

#[test]
fn the_fix_omits_a_node_whose_only_pod_slot_is_used_by_a_system_pod() {
    let pool = create_pool();
    let node_name = pool.get_node_name("special");
    pool.get_admin_client().send_json_checked(
        "PATCH",
        &format!("/api/v1/nodes/{node_name}/status"),
        "application/merge-patch+json",
        &json!({"status": {"allocatable": {"pods": "1"}}}),
    );
    let priority = json!({"priorityClassName": "system-node-critical"});
    let pod = merge_json(build_workload("Pod", "tenant"), json!({"spec": priority}));
    pool.create_object(&merge_json(pod, json!({"spec": {"nodeName": node_name}})));
    pool.create_object(&merge_json(pool.build_daemon_set("agent", &Value::Null), build_pod_patch(priority)));
    pool.wait_for_pods_on_pool_nodes("agent", &["plain"]);
    assert_partial_fix(&pool, "maximum pod count");
}

#[test]
fn the_fix_omits_a_node_outside_the_node_selector_that_admission_adds() {
    let pool = create_pool();
    for name in ["plain", "gpu"] {
        pool.merge_patch_object("Node", &pool.get_node_name(name), json!({"metadata": {"labels": {"role": "worker"}}}));
    }
    // Like the cluster's default node selector, a RuntimeClass adds its selector in admission.
    let runtime_class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": pool.name},
        "handler": "runc", "scheduling": {"nodeSelector": {"role": "worker"}}});
    pool.get_admin_client().post_json("/apis/node.k8s.io/v1/runtimeclasses", &runtime_class);
    pool.create_object(&merge_json(
        pool.build_daemon_set("agent", &Value::Null),
        build_pod_patch(json!({"runtimeClassName": pool.name})),
    ));
    pool.wait_for_pods_on_pool_nodes("agent", &["plain"]);
    assert_partial_fix(&pool, "admission adds the node selector role=worker");
}
