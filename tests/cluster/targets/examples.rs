//! The documented Longhorn and Rook examples.

use super::*;

const ROOK_TARGETS: &str = "
- {apiVersion: ceph.rook.io/v1, kind: CephCluster, name: rook-ceph, field: spec.placement.all.tolerations}
- {kind: Deployment, name: operator}
- {kind: Deployment, name: operator, env: CSI_PLUGIN_TOLERATIONS}
- {kind: Deployment, name: operator, env: DISCOVER_TOLERATIONS, startWith: []}
- {kind: ConfigMap, name: operator-config, key: CSI_PROVISIONER_TOLERATIONS}
";

#[test]
fn longhorn_needs_one_command_per_target() {
    run_longhorn_job(&ControlPlane::start_with_nodes(&[]));
}

#[test]
fn the_longhorn_job_covers_an_engine_image_created_after_job_completion() {
    let control_plane = ControlPlane::start_with_options(&ControlPlaneOptions {
        api_server_flags: &ADMISSION_POLICY_FLAGS,
        ..ControlPlaneOptions::default()
    })
    .with_default_nodes();
    let test_namespace = run_longhorn_job(&control_plane);
    test_namespace.delete_object("ClusterRoleBinding", "tolerate-policies");
    let late_daemon_set = test_namespace.create_object(&build_engine_image_daemon_set("engine-image-c"));
    test_namespace.wait_for_pods(late_daemon_set.get_name(), &[UNTAINTED_NODE, "storage"]);
    assert_eq!(
        get_uid_and_generation(&test_namespace.get_object("DaemonSet", late_daemon_set.get_name())),
        get_uid_and_generation(&late_daemon_set)
    );
}

fn build_engine_image_daemon_set(name: &str) -> Value {
    merge_json(
        build_foreign_daemon_set(name),
        json!({"metadata": {"labels": {"longhorn.io/component": "engine-image"}}}),
    )
}

fn run_longhorn_job(control_plane: &ControlPlane) -> TestNamespace<'_> {
    control_plane.add_node("storage", json!({}), json!([{"key": "key", "value": "true", "effect": "NoSchedule"}]));
    // Uses the permissions and the command lines of the Job in olm/.
    let test_namespace = TestNamespace::new_without_permissions(control_plane, "longhorn-system", "tolerate");
    let job = include_str!("../../../olm/tolerate-job.yaml").split("\n---\n").map(parse_yaml).collect::<Vec<_>>();
    for object in job.iter().filter(|object| object.get_kind().contains("Role")) {
        test_namespace.create_object(object);
    }
    test_namespace.create_object(&merge_json(
        build_foreign_daemon_set("longhorn-csi-plugin"),
        json!({"metadata": {"labels": null}}),
    ));
    for name in ["engine-image-a", "engine-image-b"] {
        test_namespace.create_object(&build_engine_image_daemon_set(name));
    }
    let spec = get_pod_spec(job.last().unwrap());
    let run_container = |container: &Value, extra_flags: &str| {
        let arguments: Vec<_> = container["args"]
            .as_items()
            .iter()
            .map(|argument| argument.as_text().replace("worker-1", "storage"))
            .collect();
        test_namespace
            .build_command(&format!("{} {extra_flags} --verify-for 1ms", arguments.join(" ")))
            .run_to_completion()
    };
    let label_container = &spec["initContainers"][0];
    let name_container = &spec["containers"][0];
    wait_until("the Job's permissions take effect", || {
        test_namespace
            .build_command("status --csi-driver x --node plain")
            .run_to_completion()
            .stdout
            .contains("x is not registered")
    });

    run_container(label_container, "")
        .assert_exit_code(0)
        .assert_output_contains("engine-image-a added key=true:NoSchedule")
        .assert_output_contains("engine-image-b added");
    run_container(name_container, "--timeout 5s")
        .assert_exit_code(1)
        .assert_output_contains("timed out after")
        .assert_output_contains("the CSI driver driver.longhorn.io is not registered on storage");
    let before = test_namespace.list_objects("DaemonSet").iter().map(get_uid_and_generation).collect::<Vec<_>>();
    thread::scope(|scope| {
        let wait_thread = scope.spawn(|| run_container(name_container, ""));
        wait_for_quiet_period();
        assert!(!wait_thread.is_finished());
        test_namespace.create_object(
            &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": "storage"},
            "spec": {"drivers": [{"name": "driver.longhorn.io", "nodeID": "storage"}]}}),
        );
        wait_thread.join().unwrap().assert_exit_code(0).assert_output_contains("longhorn-csi-plugin unchanged");
    });
    run_container(label_container, "").assert_exit_code(0).assert_output_excludes("added");
    assert_eq!(test_namespace.list_objects("DaemonSet").iter().map(get_uid_and_generation).collect::<Vec<_>>(), before);
    for object in test_namespace.list_objects("DaemonSet") {
        assert_eq!(
            get_tolerations(&object),
            [
                build_exists_toleration("owners"),
                json!({"key": "key", "operator": "Equal", "value": "true", "effect": "NoSchedule"})
            ]
        );
        assert!(test_namespace.list_running_pods(object.get_name()).contains_key("storage"));
    }
    test_namespace
}

#[test]
fn rook_needs_one_targets_file() {
    let test_namespace = TestNamespace::new();
    for kind in ["CephCluster", "Deployment", "ConfigMap"] {
        test_namespace.grant_kind_permissions(kind, &[]);
    }
    let original_text = "# ours\n  - key: owners   # keep\n    operator: Exists\n";
    let container = json!({"name": "main", "image": AGENT_IMAGE, "env": [{"name": "CSI_PLUGIN_TOLERATIONS", "value": original_text}]});
    let original = test_namespace.create_object(&merge_json(
        build_workload("Deployment", "operator"),
        build_pod_patch(json!({"containers": [container], "tolerations": [build_exists_toleration("owners")]})),
    ));
    test_namespace.create_object(&build_ceph_cluster());
    test_namespace.create_object(&merge_json(
        build_config_map("operator-config"),
        json!({"data": {"CSI_PROVISIONER_TOLERATIONS": "[{\"key\":\"owners\",\"operator\":\"Exists\"}]"}}),
    ));
    let [master, control_plane] =
        ["master", "control-plane"].map(|role| build_exists_toleration(&format!("node-role.kubernetes.io/{role}")));
    test_namespace.configure_release(&build_first_release(), &json!({"tolerations": [master]}));
    fs::write(test_namespace.directory.join("targets.yaml"), ROOK_TARGETS).unwrap();
    test_namespace
        .build_command("diff --deployment deployer --targets targets.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("rendered/CephCluster");

    let _sidecar =
        start_sidecar_with_targets(&test_namespace, &build_first_release(), ROOK_TARGETS, "--alias control-plane");
    let expected_tolerations = json!([build_exists_toleration("owners"), master, control_plane]);
    let operator = test_namespace.get_object("Deployment", "operator");
    let env = &get_main_container(&operator)["env"];
    assert_eq!(
        test_namespace.get_object("CephCluster", "rook-ceph")["spec"]["placement"]["all"]["tolerations"],
        expected_tolerations
    );
    assert_eq!(
        (&get_pod_spec(&operator)["tolerations"], parse_yaml(env[0]["value"].as_text())),
        (&expected_tolerations, expected_tolerations.clone())
    );
    assert!(env[0]["value"].as_text().starts_with(original_text));
    assert_eq!(
        (env[1]["name"].as_text(), parse_yaml(env[1]["value"].as_text())),
        ("DISCOVER_TOLERATIONS", json!([master, control_plane]))
    );
    assert_eq!(
        parse_yaml(
            test_namespace.get_object("ConfigMap", "operator-config")["data"]["CSI_PROVISIONER_TOLERATIONS"].as_text()
        ),
        expected_tolerations
    );
    assert_eq!(
        test_namespace.list_write_requests().iter().filter(|write| *write == "patch deployments/operator 200").count(),
        1
    );
    assert!(get_owner_names(&operator).is_empty() && operator.get_label(MANAGED_LABEL).is_none());
    test_namespace.assert_no_writes(|| {});

    test_namespace.configure_release(&build_first_release(), &json!({}));
    let restored = test_namespace.wait_for_object("Deployment", "operator", "has the original pod spec", |object| {
        get_pod_spec(object) == get_pod_spec(&original)
    });
    assert_eq!(restored.get_annotation(ADDED_ANNOTATION), None);
}
