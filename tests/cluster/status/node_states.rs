use super::*;

#[test]
fn stranded_pods_outdated_pods_and_missing_objects_exit_1() {
    let namespace = TestNamespace::new();
    namespace.create_object(&merge_json(
        merge_json(
            build_daemon_set("agent"),
            build_pod_patch(json!({"tolerations": [build_no_schedule_toleration()]})),
        ),
        json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}),
    ));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.build_admin_command("status").run_to_completion().assert_exit_code(0);
    namespace
        .build_admin_command("status --node evicting")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("evicting (required)");
    namespace.build_admin_command("status --fail-on blocked").run_to_completion().assert_exit_code(1);
    namespace
        .build_admin_command("status --fail-on blocked --ignore-taint keep-out")
        .run_to_completion()
        .assert_exit_code(1);
    namespace
        .build_admin_command("status --fail-on blocked --ignore-taint storage")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_excludes("--toleration");
    namespace
        .build_admin_command("status --ignore-taint storage --node evicting")
        .run_to_completion()
        .assert_exit_code(1);
    namespace
        .build_admin_command("status -n absent")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("namespace absent does not exist");
    namespace
        .build_admin_command("status -n absent --wait --timeout 5s")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("no DaemonSet found in absent");
    namespace
        .build_admin_command("status ds/absent")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("absent does not exist");
    namespace
        .build_admin_command("status --node absent")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("node absent does not exist");
    namespace
        .build_admin_command("status --node-selector absent=yes")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("no node matches");

    namespace.merge_patch_object("DaemonSet", "agent", build_pod_patch(json!({"tolerations": null})));
    let output = namespace
        .build_admin_command("status")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("updates only on delete")
        .assert_output_contains("kubectl delete pod");
    let states =
        get_node_states(&namespace.build_admin_command("status -o json").run_to_completion().parse_json(), "agent");
    assert_eq!(
        (states[UNTAINTED_NODE].as_str(), states[NO_SCHEDULE_NODE].as_str()),
        ("pending", "stranded"),
        "{}",
        output.stdout
    );

    // Reverting the template makes the existing pods up to date again.
    namespace.merge_patch_object(
        "DaemonSet",
        "agent",
        build_pod_patch(json!({"tolerations": [build_no_schedule_toleration()]})),
    );
    namespace.build_admin_command("status --wait --timeout 90s").run_to_completion().assert_exit_code(0);
    // Without permission to list ControllerRevisions, `status` uses the DaemonSet's status. An OpenShift project member
    // has only `get` on the Namespace.
    let build_rules = |resource, verbs| vec![json!({"apiGroups": [""], "resources": [resource], "verbs": verbs})];
    namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", build_rules("nodes", ["list", "watch"]));
    namespace.grant_rules(SERVICE_ACCOUNT, "Role", build_rules("pods", ["list", "watch"]));
    namespace
        .build_command("status --wait --timeout 90s")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("node selector and whitelist are not known");
    namespace.grant_rules(SERVICE_ACCOUNT, "Role", build_rules("namespaces", ["get", "get"]));
    for command_line in ["status", "status --wait"] {
        namespace
            .build_command(command_line)
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("ready on 2 of 3")
            .assert_output_excludes("not known");
    }
}

#[test]
fn a_large_cluster_is_paginated_fits_24_lines_and_gets_no_unsafe_fix() {
    let control_plane = ControlPlane::start_without_controllers(&[build_subscription_crd()]);
    let namespace = TestNamespace::from_control_plane(&control_plane);
    namespace.grant_rules(
        SERVICE_ACCOUNT,
        "ClusterRole",
        vec![json!({"apiGroups": [""], "resources": ["namespaces", "nodes", "pods"], "verbs": ["list"]})],
    );
    for node in 0..600 {
        let (key, value) = match node % 4 {
            0 => ("node-role.kubernetes.io/control-plane", String::new()),
            1 => ("ToBeDeletedByClusterAutoscaler", node.to_string()),
            _ => ("tenant", format!("team-{node}")),
        };
        control_plane.add_node(
            &format!("ip-10-0-{node}.eu-west-1.compute.internal"),
            json!({}),
            json!([{"key": key, "value": value, "effect": "NoSchedule"}]),
        );
    }
    for name in ["a", "b"] {
        namespace.create_object(&build_daemon_set(name));
    }
    let output = namespace
        .build_command("status")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("0 of 600 nodes")
        .assert_output_contains("--toleration tenant:NoSchedule");
    assert!(
        output.stdout.lines().count() <= 24 && output.stdout.lines().all(|line| line.len() <= 80),
        "{}",
        output.stdout
    );
    assert_eq!(output.stdout.matches("--toleration").count(), 1);
    assert_eq!(
        namespace.list_requests().iter().filter(|request| request["objectRef"]["resource"] == "nodes").count(),
        2
    );
    namespace
        .build_command("status --node ip-10-0-0.eu-west-1.compute.internal")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("--toleration node-role.kubernetes.io/control-plane:NoSchedule");
}

#[test]
fn a_namespace_node_selector_excludes_nodes_unless_a_pod_overrules_it() {
    const OPENSHIFT_SELECTOR_ANNOTATION: &str = "openshift.io/node-selector";
    const UPSTREAM_SELECTOR_ANNOTATION: &str = "scheduler.alpha.kubernetes.io/node-selector";
    let pool = NodePool::new(&[("a", ""), ("b", "gpu:NoSchedule")]);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
    for (annotations, expected) in [
        (json!({OPENSHIFT_SELECTOR_ANNOTATION: "name=a"}), ["ready", "excluded"]),
        (json!({OPENSHIFT_SELECTOR_ANNOTATION: ""}), ["ready", "blocked"]),
        (json!({OPENSHIFT_SELECTOR_ANNOTATION: "name: a"}), ["ready", "blocked"]),
        (json!({OPENSHIFT_SELECTOR_ANNOTATION: "name=a", UPSTREAM_SELECTOR_ANNOTATION: ""}), ["ready", "blocked"]),
        (json!({UPSTREAM_SELECTOR_ANNOTATION: "name=c"}), ["ready", "blocked"]),
        (json!({UPSTREAM_SELECTOR_ANNOTATION: "name!=b"}), ["ready", "excluded"]),
    ] {
        pool.merge_patch_object("Namespace", &pool.name, json!({"metadata": {"annotations": annotations}}));
        assert_eq!(
            ["a", "b"].map(|node| pool.get_node_status("agent", node)["state"].clone()),
            expected,
            "{annotations}"
        );
    }
    pool.build_admin_command("status --wait --timeout 90s")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("ready on 1 of 1")
        .assert_output_contains(UPSTREAM_SELECTOR_ANNOTATION);
    pool.build_admin_command(&format!("status --taint x:NoExecute --node {}", pool.get_node_name("a")))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("evicted");
}

#[test]
fn the_pending_reason_includes_the_scheduler_container_or_admission_message() {
    let pool = NodePool::new(&[("a", "")]);
    let wait_for_reason = |name: &str, text: &str| {
        wait_until(&format!("{name} is pending for {text}"), || {
            let node_status = pool.get_node_status(name, "a");
            node_status["state"] == "pending" && node_status["reason"].as_text().contains(text)
        });
        join_stdout_lines(
            pool.build_admin_command(&format!("status ds/{name}")).run_to_completion().assert_exit_code(1),
        )
        .assert_output_contains(text);
    };
    let oversized_spec =
        json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "resources": {"requests": {"cpu": "9999"}}}]});
    pool.create_object(&merge_json(pool.build_daemon_set("greedy", &Value::Null), build_pod_patch(oversized_spec)));
    wait_for_reason("greedy", "insufficient cpu; no priority class would free enough");

    pool.create_object(&pool.build_daemon_set("broken", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("broken", &["a"]);
    let pod = pool.list_objects("Pod").into_iter().find(|pod| get_owner_names(pod) == ["broken"]).unwrap();
    let terminated_state = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    for (waiting, text) in [
        (
            json!({"reason": "ImagePullBackOff", "message": "no such image"}),
            "container main: ImagePullBackOff: no such image",
        ),
        (json!({"reason": "CrashLoopBackOff"}), "CrashLoopBackOff: exit code 137 (OOMKilled)"),
    ] {
        let container = json!({"name": "main", "image": AGENT_IMAGE, "imageID": "", "ready": false, "restartCount": 1,
            "state": {"waiting": waiting}, "lastState": terminated_state});
        let status = json!({"conditions": [{"type": "Ready", "status": "False"}], "containerStatuses": [container]});
        pool.merge_patch_object("Pod", &format!("{}/status", pod.get_name()), json!({"status": status}));
        wait_for_reason("broken", text);
    }

    pool.forbid_host_namespaces();
    pool.create_object(&merge_json(
        pool.build_daemon_set("refused", &Value::Null),
        build_pod_patch(json!({"hostPID": true})),
    ));
    wait_for_reason("refused", "rejected: violates PodSecurity");
}

#[test]
fn a_simulated_taint_is_not_written_and_has_a_fix_that_retains_the_pod() {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    let rules = json!({"apiGroups": ["", "apps"], "resources": ["pods", "nodes", "namespaces", "controllerrevisions"], "verbs": ["list"]});
    pool.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![rules]);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    let run_simulation = |flags: &str| {
        pool.build_command(&format!("status --node {} {flags}", pool.get_node_name("b"))).run_to_completion()
    };
    run_simulation("--taint x:PreferNoSchedule").assert_exit_code(0).assert_output_contains("ready on 2 of 2");
    run_simulation("--taint x:NoSchedule").assert_exit_code(1).assert_output_contains("stranded");
    run_simulation("--taint x:NoSchedule --ignore-taint x").assert_exit_code(0);
    run_simulation("--taint medik8s.io/remediation:NoExecute")
        .assert_exit_code(1)
        .assert_output_contains("evicted")
        .assert_output_excludes("--toleration");
    run_simulation("--taint x=y").assert_exit_code(2).assert_output_contains("key=value:Effect");
    run_simulation("--taint x:NoExecute --wait").assert_exit_code(2);
    pool.build_command("status --taint x:NoExecute").run_to_completion().assert_exit_code(2);
    pool.build_command("status --taint x:NoExecute --node absent")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("node absent does not exist");
    let output = run_simulation("--taint x=y:NoExecute")
        .assert_exit_code(1)
        .assert_output_contains("had x=y:NoExecute")
        .assert_output_contains("evicted");
    assert_eq!(pool.list_write_requests(), [""; 0]);
    // Each `status` run listed the DaemonSet's pods once. The result is the same if the pod list is encoded as JSON.
    let count_requests = |resource: &str| {
        let is_list = |target: &Value| {
            target["resource"] == resource
                && target["name"].is_null()
                && (resource == "nodes" || target["namespace"].is_string())
        };
        pool.list_requests().iter().filter(|request| is_list(&request["objectRef"])).count()
    };
    assert_eq!(count_requests("pods"), count_requests("nodes"));
    let command_line = format!("status --node {} --taint x=y:NoExecute", pool.get_node_name("b"));
    pool.build_command_for_server(&FaultProxy::start_server(pool.get_admin_client()).url, &command_line)
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("ready on 1 of 2")
        .assert_output_contains("evicted");
    pool.build_admin_command(&format!("{command_line} -A -l absent"))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("no DaemonSet in any namespace matches absent");
    pool.build_admin_command(&format!("{command_line} -A"))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains(&format!("tolerate -n {} ds/agent", pool.name));

    run_printed_fix(&pool, &output);
    let pods = pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    run_simulation("--taint x=y:NoExecute").assert_exit_code(0);
    pool.set_taints("b", "x=y:NoExecute");
    wait_for_quiet_period();
    assert_eq!(pool.list_running_pods("agent"), pods);
}
