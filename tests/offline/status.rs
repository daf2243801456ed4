//! The causes and fixes that `status` derives from the objects alone, on dumps of clusters that a test cannot start.

use crate::{dumps::*, test_directory::*};

fn run_on_objects(objects: &[Value], flags: &str) -> CommandOutput {
    normalize_whitespace(run_status(build_list(objects).to_string(), flags))
}

fn get_fix(objects: &[Value], flags: &str) -> Value {
    run_status(build_list(objects).to_string(), &format!("-o json {flags}")).parse_json()["daemonSets"][0]["fix"].take()
}

#[test]
fn a_node_that_runs_no_daemon_sets_and_a_network_condition_get_no_suggestion() {
    for (taint_key, labels) in [
        ("node-role.kubernetes.io/arbiter", json!({})),
        ("virtual-kubelet.io/provider", json!({})),
        ("kwok.x-k8s.io/node", json!({})),
        ("k8s.ovn.org/network-unavailable", json!({})),
        ("eks.amazonaws.com/compute-type", json!({"eks.amazonaws.com/compute-type": "fargate"})),
        ("team", json!({"type": "virtual-kubelet"})),
    ] {
        let mut objects = build_small_cluster();
        objects.push(build_node("c", Some(taint_key)));
        objects[5]["metadata"]["labels"] = labels;
        assert!(get_fix(&objects, "").as_text().ends_with("ds/agent --toleration gpu:NoSchedule"), "{taint_key}");
        assert_eq!(get_fix(&objects, "--node c"), Value::Null, "{taint_key}");
        run_on_objects(&objects, "").assert_output_contains(&format!("Not suggested: {taint_key}:NoSchedule"));
    }
    // The toleration for node b would also create a pod on the virtual node.
    let mut objects = build_small_cluster();
    objects.push(build_node("c", Some("gpu")));
    objects[5]["metadata"]["labels"] = json!({"type": "virtual-kubelet"});
    run_on_objects(&objects, "")
        .assert_output_contains("runs no DaemonSet pods")
        .assert_output_excludes("--toleration");
}

#[test]
fn a_startup_taint_is_a_problem_after_an_hour_and_gets_a_command_for_a_required_node() {
    for (creation_time, expected_exit_code) in [("2020-01-02T11:10:00Z", 0), ("2020-01-01T12:00:00Z", 1)] {
        let mut objects = build_small_cluster();
        objects[1] = build_node("b", Some("agent.example.com/not-ready"));
        objects[1]["metadata"]["creationTimestamp"] = json!(creation_time);
        objects[1]["status"] =
            json!({"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": "2020-01-02T12:00:00Z"}]});
        let output =
            run_on_objects(&objects, "-A").assert_exit_code(expected_exit_code).assert_output_excludes("--toleration");
        assert_eq!(output.stdout.contains("(transient)"), expected_exit_code == 0, "{}", output.stdout);
        assert!(
            get_fix(&objects, "--node b").as_text().ends_with("--toleration agent.example.com/not-ready:NoSchedule")
        );
        run_on_objects(&objects, "--ignore-taint agent.example.com/not-ready").assert_exit_code(0);
    }
}

#[test]
fn a_daemon_set_that_selects_no_node_is_listed_with_the_missing_label() {
    let mut objects = vec![build_node("a", None), build_node("b", None), build_namespace("logs")];
    objects[0]["metadata"]["labels"] = json!({"zone": "1"});
    objects.extend(build_daemon_set_with_pods("logs", "agent", &Value::Null, &[]));
    let term = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["1", "2"]}]});
    objects[3]["spec"]["template"]["spec"] = json!({"nodeSelector": {"gpu": "true"},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}});
    run_on_objects(&objects, "-A")
        .assert_exit_code(0)
        .assert_output_contains("selects no node")
        .assert_output_contains("does not match gpu=true; label the node")
        .assert_output_excludes("misses no node");
    run_on_objects(&objects, "--node b")
        .assert_exit_code(1)
        .assert_output_contains("does not match gpu=true,zone in (1,2)");
}

#[test]
fn the_architecture_is_named_only_if_the_crashing_nodes_share_it() {
    for (architectures, is_named) in [
        (["amd64", "arm64", "arm64"], true),
        (["arm64", "arm64", "arm64"], false),
        (["amd64", "arm64", "s390x"], false),
    ] {
        let node_names = ["a", "b", "c"].map(str::to_owned);
        let mut objects = build_daemon_set_with_pods("logs", "agent", &Value::Null, &node_names);
        for pod in &mut objects[2..] {
            pod["status"] = json!({"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}},
                "lastState": {"terminated": {"exitCode": 255, "reason": "Error"}}}]});
        }
        for (name, architecture) in node_names.iter().zip(architectures) {
            let mut node = build_node(name, None);
            node["metadata"]["labels"] = json!({"kubernetes.io/arch": architecture});
            objects.push(node);
        }
        let output = run_on_objects(&objects, "").assert_exit_code(1).assert_output_contains("exit code 255");
        assert_eq!(output.stdout.contains("fails only on arm64 nodes"), is_named, "{}", output.stdout);
    }
}

#[test]
fn a_rejection_by_a_quota_names_the_quota_to_create_or_change() {
    for (message, expected) in [
        (
            "insufficient quota to match these scopes: [{PriorityClass In [system-node-critical system-cluster-critical]}]",
            "operator: In, values: [system-node-critical, system-cluster-critical]",
        ),
        (
            "pods \"a\" is forbidden: exceeded quota: team, requested: pods=1",
            "raise the limits of the ResourceQuota team",
        ),
        ("pods \"a\" is forbidden: failed quota: team: must specify cpu", "that the ResourceQuota team requires"),
    ] {
        let mut objects = build_small_cluster();
        objects[1] = build_node("b", None);
        objects.push(json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "event", "namespace": "logs"},
            "involvedObject": {"uid": "logs-agent"}, "reason": "FailedCreate", "message": format!("Error creating: {message}")}));
        run_on_objects(&objects, "").assert_exit_code(1).assert_output_contains(expected);
    }
}

#[test]
fn an_empty_machine_set_or_node_pool_is_evaluated_by_its_template() {
    let build_taints = |key: &str| json!([{"key": key, "effect": "NoSchedule"}]);
    let build_machine_set = |name: &str, replica_count: u8| {
        json!({"apiVersion": "machine.openshift.io/v1beta1", "kind": "MachineSet", "metadata": {"name": name, "namespace": "machines"},
            "spec": {"template": {"spec": {"metadata": {"labels": {"pool": name}}, "taints": build_taints(name)}}},
            "status": {"replicas": replica_count}})
    };
    let build_node_pool = |name: &str| {
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name},
            "spec": {"template": {"spec": {"taints": build_taints(name)}}}})
    };
    let mut objects = build_small_cluster();
    objects[1] = build_node("b", None);
    objects[1]["metadata"]["labels"] = json!({"karpenter.sh/nodepool": "used"});
    objects.push(build_daemon_set_with_pods("logs", "agent", &Value::Null, &["b".to_owned()]).remove(1));
    objects.extend([
        build_machine_set("gpu", 0),
        build_machine_set("running", 1),
        build_node_pool("spot"),
        build_node_pool("used"),
    ]);
    run_on_objects(&objects, "-A").assert_exit_code(0).assert_output_contains("2/2").assert_output_contains(
        "blocked on future nodes (MachineSet/gpu, NodePool/spot): gpu:NoSchedule, spot:NoSchedule",
    );
    assert!(
        get_fix(&objects, "").as_text().ends_with("ds/agent --toleration gpu:NoSchedule --toleration spot:NoSchedule")
    );
    assert!(get_fix(&objects, "--node-selector pool=gpu").as_text().ends_with("ds/agent --toleration gpu:NoSchedule"));
    let entry = run_status(build_list(&objects).to_string(), "-o json").parse_json()["daemonSets"][0].take();
    assert_eq!([entry["nodes"].as_items().len(), entry["nodeTemplates"].as_items().len()], [2, 2]);
}

#[test]
fn a_taint_for_a_selector_without_nodes_is_evaluated_on_a_simulated_node() {
    let flags = "--taint new:NoSchedule --node-selector pool=new";
    run_on_objects(&build_small_cluster(), flags)
        .assert_exit_code(1)
        .assert_output_contains("No node matches pool=new. If a new node");
    assert!(get_fix(&build_small_cluster(), flags).as_text().ends_with("ds/agent --toleration new:NoSchedule"));
    run_on_objects(&build_small_cluster(), "--taint new:PreferNoSchedule --node-selector pool=new").assert_exit_code(0);
}

#[test]
fn a_workload_of_a_cluster_operator_gets_no_policy() {
    let mut objects = build_daemon_set_with_pods("openshift-dns", "agent", &Value::Null, &["a".to_owned()]);
    objects[0]["metadata"]["managedFields"] = json!([{"manager": "operator", "operation": "Apply", "fieldsV1": {}}]);
    objects.extend([build_node("a", None), build_node("b", Some("gpu"))]);
    objects.push(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingAdmissionPolicy", "metadata": {"name": "any"}}));
    assert!(get_fix(&objects, "").is_string());
    objects
        .push(json!({"apiVersion": "config.openshift.io/v1", "kind": "ClusterOperator", "metadata": {"name": "dns"},
        "status": {"relatedObjects": [{"resource": "namespaces", "name": "openshift-dns"}]}}));
    run_on_objects(&objects, "")
        .assert_output_contains("cluster operator Progressing")
        .assert_output_excludes("tolerate ");
}

#[test]
fn the_pods_of_an_operator_with_on_delete_get_no_delete_command() {
    let mut objects = build_small_cluster();
    objects[3].set_annotation("deprecated.daemonset.template.generation", "2");
    objects[3]["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    run_on_objects(&objects, "").assert_output_contains("kubectl delete pod");
    objects[3]["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "gpu", "uid": "1"}]);
    run_on_objects(&objects, "")
        .assert_output_contains("Let its owner, ClusterPolicy gpu, replace")
        .assert_output_excludes("kubectl delete");
}

#[test]
fn the_overview_names_the_owner_and_a_few_nodes_within_120_columns() {
    let node_names: Vec<String> =
        (0..3).map(|index| format!("ip-10-0-100-{index}.eu-west-1.compute.internal")).collect();
    let mut objects =
        build_daemon_set_with_pods(&"n".repeat(40), &"d".repeat(50), &json!([{"key": "own"}]), &["a".to_owned()]);
    objects[0].set_annotation("argocd.argoproj.io/tracking-id", "cluster-logging-and-monitoring:apps/DaemonSet:a/b");
    objects.push(build_node("a", None));
    objects.extend(node_names.iter().map(|name| build_node(name, Some("nvidia.com/gpu"))));
    let stdout = run_status(build_list(&objects).to_string(), "-A").stdout;
    assert!(stdout.lines().all(|line| line.len() <= 120), "{stdout}");
    run_on_objects(&objects, "-A")
        .assert_output_contains("1/4 Argo CD application cluster-logging-and-monitoring")
        .assert_output_contains(&format!("3 blocked ({})", node_names.join(", ")));
}

#[test]
fn the_overview_shows_why_a_rollout_is_stalled() {
    let mut objects = build_daemon_set_with_pods("logs", "agent", &Value::Null, &["a", "b"].map(str::to_owned));
    objects[1]["metadata"]["labels"] = json!({"pod-template-generation": "0"});
    objects[2]["status"] = json!({"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]});
    objects.extend([build_node("a", None), build_node("b", None)]);
    run_on_objects(&objects, "-A")
        .assert_output_contains("2 pending (a, b)")
        .assert_output_contains("ImagePullBackOff");
}

#[test]
fn a_subscription_takes_precedence_over_the_config_resource_except_for_its_time_limits() {
    let timed_toleration = json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60});
    let mut objects = build_small_cluster();
    objects[3]["metadata"]["labels"] = json!({"toleration-propagator/managed": "true"});
    objects[3].set_annotation("toleration-propagator/claim", r#"{"namespace": "logs", "name": "deployer"}"#);
    let sidecar = json!({"name": "toleration-propagator", "args": ["run", "--config-kind=Agent.example.com"]});
    objects.push(
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"template": {"spec": {"containers": [sidecar]}}},
        "metadata": {"name": "deployer", "namespace": "logs", "labels": {"olm.owner": "agent.v1"}}}),
    );
    let build_subscription = |csv_name: &str| {
        json!({"apiVersion": "operators.coreos.com/v1alpha1", "kind": "Subscription",
            "metadata": {"name": "agent", "namespace": "logs"}, "status": {"installedCSV": csv_name}})
    };
    let config = json!({"apiVersion": "example.com/v1alpha1", "kind": "Agent",
        "metadata": {"name": "default", "namespace": "logs"}, "spec": {"tolerations": [timed_toleration]}});
    for (extra_objects, expected_text) in [
        (vec![build_subscription("agent.v1"), config.clone()], "kubectl patch subscriptions"),
        (vec![build_subscription("agent.v1")], "kubectl patch subscriptions"),
        (vec![build_subscription("other.v1"), config.clone()], "kubectl patch agents.example.com"),
        (vec![build_subscription("other.v1")], "config resource of logs/deployer, which cannot be read"),
    ] {
        run_on_objects(&[objects.clone(), extra_objects].concat(), "").assert_output_contains(expected_text);
    }

    objects[1]["spec"]["taints"][0]["effect"] = json!("NoExecute");
    objects[3]["spec"]["template"]["spec"]["tolerations"] = json!([timed_toleration]);
    objects.extend([build_subscription("agent.v1"), config]);
    run_on_objects(&objects, "--node b")
        .assert_output_contains("in spec.tolerations of Agent logs/default")
        .assert_output_excludes("kubectl patch");
}
