//! The diagnosis of a Pending pod, and the other pods that a taint would evict.

use super::*;

#[track_caller]
fn wait_for_reason(pool: &NodePool, node: &str, text: &str) {
    wait_until(&format!("the reason contains {text}"), || {
        pool.get_node_status("agent", node)["reason"].as_text().contains(text)
    });
}

fn create_pod(pool: &NodePool, name: &str, node: &str, spec: &Value) {
    let pod = merge_json(build_workload("Pod", name), json!({"spec": {"nodeName": pool.get_node_name(node)}}));
    pool.create_object(&merge_json(pod, json!({"spec": spec})));
}

#[test]
fn a_pending_pod_names_the_insufficient_resource_or_the_pod_with_its_port_and_the_remedy_works() {
    let pool = NodePool::without_policies(&[("full", ""), ("port", "")]);
    let build_containers = |cpu: &str, port: u16| {
        json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "resources": {"requests": {"cpu": cpu}},
            "ports": [{"containerPort": port, "hostPort": port}]}]})
    };
    create_pod(&pool, "tenant", "full", &build_containers("900", 81));
    create_pod(&pool, "exporter", "port", &build_containers("1", 80));
    let rollout = json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}}});
    pool.create_object(&merge_json(
        merge_json(pool.build_daemon_set("agent", &Value::Null), rollout),
        build_pod_patch(build_containers("200", 80)),
    ));
    wait_for_reason(
        &pool,
        "full",
        "insufficient cpu; with priorityClassName: system-node-critical, the pod would preempt",
    );
    wait_for_reason(&pool, "port", &format!("the host port 80/TCP is in use by the pod {}/exporter", pool.name));

    pool.merge_patch_object(
        "DaemonSet",
        "agent",
        build_pod_patch(json!({"priorityClassName": "system-node-critical"})),
    );
    pool.wait_for_pods_on_pool_nodes("agent", &["full", "port"]);
}

#[test]
fn a_pending_pod_names_the_node_selector_that_admission_adds() {
    let pool = NodePool::without_policies(&[("infra", "")]);
    let runtime_class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": pool.name},
        "handler": "runc", "scheduling": {"nodeSelector": {"role": "worker"}}});
    pool.get_admin_client().post_json("/apis/node.k8s.io/v1/runtimeclasses", &runtime_class);
    pool.create_object(&merge_json(
        pool.build_daemon_set("agent", &Value::Null),
        build_pod_patch(json!({"runtimeClassName": pool.name})),
    ));
    wait_for_reason(&pool, "infra", "admission adds the node selector role=worker");
    wait_for_reason(&pool, "infra", "openshift.io/node-selector=\"\"");
}

#[test]
fn a_simulated_taint_gets_a_fix_for_that_node_only_and_lists_the_other_evicted_pods() {
    let pool = NodePool::new(&[("worker", ""), ("other", ""), ("infra", "infra:NoSchedule")]);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("agent", &["worker", "other"]);
    let toleration = json!({"key": "maintenance", "operator": "Exists", "effect": "NoExecute"});
    create_pod(&pool, "job", "worker", &json!({}));
    create_pod(&pool, "elsewhere", "other", &json!({}));
    create_pod(&pool, "tolerant", "worker", &json!({"tolerations": [toleration]}));
    create_pod(
        &pool,
        "timed",
        "worker",
        &json!({"tolerations": [merge_json(toleration, json!({"tolerationSeconds": 60}))]}),
    );
    let flags = format!("--taint maintenance:NoExecute --node {}", pool.get_node_name("worker"));
    let output = join_stdout_lines(pool.build_admin_command(&format!("status {flags}")).run_to_completion())
        .assert_exit_code(1)
        .assert_output_contains(&format!("Also evicted, 2 other pods: {0}/job, {0}/timed (after 60 s)", pool.name));
    assert!(
        output.stdout.replace("\\ ", "").ends_with("ds/agent --toleration maintenance:NoExecute"),
        "{}",
        output.stdout
    );
}

#[test]
fn a_node_that_the_previous_revision_covered_gets_a_command() {
    let pool = NodePool::without_policies(&[("worker", ""), ("master", "node-role.kubernetes.io/master:NoSchedule")]);
    pool.create_object(
        &pool.build_daemon_set("agent", &json!([build_exists_toleration("node-role.kubernetes.io/master")])),
    );
    pool.wait_for_pods_on_pool_nodes("agent", &["worker", "master"]);
    pool.merge_patch_object("DaemonSet", "agent", build_pod_patch(json!({"tolerations": null})));
    pool.wait_for_pods_on_pool_nodes("agent", &["worker"]);
    assert!(
        get_fix_entry(&pool, "agent", "")["fix"]
            .as_text()
            .ends_with("--toleration node-role.kubernetes.io/master:NoSchedule")
    );
}
