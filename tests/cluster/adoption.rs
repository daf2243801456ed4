use crate::fixtures::*;

fn build_daemon_set_with_env(names: &[&str]) -> Value {
    let env: Vec<Value> = names.iter().map(|name| json!({"name": name, "value": "1"})).collect();
    merge_json(
        build_daemon_set("agent"),
        build_pod_patch(json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "env": env}]})),
    )
}

fn get_env_names(namespace: &TestNamespace<'_>) -> Vec<String> {
    get_main_container(&namespace.get_object("DaemonSet", "agent"))["env"]
        .as_items()
        .iter()
        .map(|entry| entry["name"].as_text().to_owned())
        .collect()
}

#[test]
fn stale_client_side_apply_fields_are_removed_but_the_restart_annotation_is_retained() {
    let namespace = TestNamespace::new();
    namespace.write_objects("old.yaml", &[build_daemon_set_with_env(&["STAYS", "GOES"])]);
    namespace.build_kubectl_command("apply -f old.yaml").run_to_completion().assert_exit_code(0);
    namespace.build_kubectl_command("rollout restart daemonset/agent").run_to_completion().assert_exit_code(0);
    let (uid, generation) = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));
    namespace.prepare_installation(&json!({}), &[build_daemon_set_with_env(&["STAYS"])]);
    namespace
        .build_command("diff --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("-        - name: GOES")
        .assert_output_excludes("-      dnsPolicy");

    namespace.run_single_pass("").assert_exit_code(0);
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_env_names(&namespace), get_uid_and_generation(&agent)),
        (vec!["STAYS".to_owned()], (uid, generation + 1))
    );
    assert!(agent["spec"]["template"].get_annotation("kubectl.kubernetes.io/restartedAt").is_some());
}

#[test]
fn adopting_an_unchanged_daemon_set_causes_no_rollout() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set_with_env(&["STAYS"])]);
    namespace.build_kubectl_command("apply -f manifests.yaml").run_to_completion().assert_exit_code(0);
    let before = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")), before);
}

#[test]
fn an_object_without_managed_fields_is_taken_over() {
    let namespace = TestNamespace::new();
    namespace.create_object(&build_daemon_set_with_env(&["STAYS", "GOES"]));
    namespace.merge_patch_object("DaemonSet", "agent", json!({"metadata": {"managedFields": [{}]}}));
    namespace.prepare_installation(&json!({}), &[build_daemon_set_with_env(&["STAYS"])]);
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_env_names(&namespace), ["STAYS"]);
}

#[test]
fn a_foreign_field_manager_causes_a_warning_until_take_over() {
    let namespace = TestNamespace::new();
    namespace.get_admin_client().apply_object(
        &namespace.name,
        &build_daemon_set_with_env(&["STAYS", "GOES"]),
        "old-deployer",
    );
    namespace.prepare_installation(&json!({}), &[build_daemon_set_with_env(&["STAYS"])]);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("add --take-over old-deployer");
    assert_eq!(get_env_names(&namespace), ["STAYS", "GOES"]);
    namespace.run_single_pass("--take-over old-deployer").assert_exit_code(0).assert_output_excludes("WARN");
    assert_eq!(get_env_names(&namespace), ["STAYS"]);
}

#[test]
fn a_retained_object_loses_owner_references_that_the_next_upgrade_would_delete() {
    let namespace = TestNamespace::new();
    let [unchanged, rejected, explicitly_owned] =
        ["plain", "refused", "listing"].map(|name| format!("{}-{name}", namespace.name));
    namespace.grant_kind_permissions("CSIDriver", &[&unchanged, &rejected, &explicitly_owned]);
    let role = namespace.create_object(
        &json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": unchanged}}),
    );
    let build_owned_driver = |name| {
        merge_json(build_csi_driver(name), json!({"metadata": {"ownerReferences": [build_owner_reference(&role)]}}))
    };
    for name in [&unchanged, &rejected, &explicitly_owned] {
        namespace.get_admin_client().apply_object("", &build_owned_driver(name), "old-deployer");
    }
    let _sidecar = namespace.install_sidecar(
        &json!({}),
        &[
            build_csi_driver(&unchanged),
            merge_json(build_csi_driver(&rejected), json!({"spec": {"attachRequired": true}})),
            build_owned_driver(&explicitly_owned),
        ],
    );
    let get_uids =
        || [&unchanged, &rejected].map(|name| get_uid_and_generation(&namespace.get_object("CSIDriver", name)).0);
    let before = get_uids();
    assert_eq!(get_owner_names(&namespace.get_object("CSIDriver", &explicitly_owned)), [&unchanged]);

    namespace.delete_object("ClusterRole", &unchanged);
    namespace.wait_for_event(&format!("repaired CSIDriver {explicitly_owned}"));
    assert_eq!(get_uids(), before);
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn paused_rejected_and_finished_objects_are_adopted_before_readiness() {
    let namespace = TestNamespace::new();
    for kind in ["Job", "ConfigMap"] {
        namespace.grant_kind_permissions(kind, &[]);
    }
    let old =
        namespace.create_object(&merge_json(build_workload("Deployment", "old"), json!({"spec": {"replicas": 0}})));
    let existing = [
        merge_json(build_config_map("paused"), build_annotation_patch(PAUSED_ANNOTATION, "true")),
        build_daemon_set("refused"),
        build_workload("Job", "finished"),
    ];
    for object in &existing {
        namespace.create_object(&merge_json(
            object.clone(),
            json!({"metadata": {"ownerReferences": [build_owner_reference(&old)]}}),
        ));
    }
    let manifests = [
        merge_json(build_config_map("paused"), json!({"data": {"key": "new"}})),
        merge_json(build_daemon_set("refused"), build_pod_patch(json!({"restartPolicy": "Never"}))),
        merge_json(build_workload("Job", "finished"), build_image_patch("example.com/agent:2")),
    ];
    let _sidecar = namespace.install_sidecar(&json!({}), &manifests);

    namespace.delete_object("Deployment", "old");
    for object in &existing {
        let live_object =
            namespace.wait_for_object(object.get_kind(), object.get_name(), "has one owner", |live_object| {
                get_owner_names(live_object) == ["deployer"]
            });
        assert!(
            live_object.get_label(MANAGED_LABEL).is_some() && live_object.get_annotation(CLAIM_ANNOTATION).is_some()
        );
    }
    assert_eq!(namespace.get_object("ConfigMap", "paused")["data"]["key"], "ours");
    assert_eq!(get_main_container(&namespace.get_object("Job", "finished"))["image"], AGENT_IMAGE);
}

#[test]
fn an_owner_reference_added_while_paused_leaves_no_extra_managed_fields_entry() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("ConfigMap", &[]);
    namespace
        .create_object(&merge_json(build_config_map("settings"), build_annotation_patch(PAUSED_ANNOTATION, "true")));
    namespace.prepare_installation(&json!({}), &[build_config_map("settings")]);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("paused");
    namespace.merge_patch_object("ConfigMap", "settings", build_annotation_patch(PAUSED_ANNOTATION, Value::Null));
    namespace.run_single_pass("").assert_exit_code(0);
    let managers = namespace.get_object("ConfigMap", "settings").get_metadata("managedFields").clone();
    assert_eq!(managers.as_items().iter().filter(|entry| entry["manager"] == "toleration-propagator").count(), 1);
}
