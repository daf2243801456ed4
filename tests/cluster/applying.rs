use crate::{fixtures::*, harness::control_plane::build_crd};

#[test]
fn an_invalid_manifest_file_exits_2_without_writes() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    for (text, cause) in [
        ("kind: [", "bad.yaml"),
        (
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: x}, data: {a: $UNDECLARED}}",
            "UNDECLARED is not declared",
        ),
        ("{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: x}}", "no pod spec"),
    ] {
        std::fs::write(namespace.directory.join("bad.yaml"), text).unwrap();
        namespace
            .build_sidecar_command(&build_first_release(), "--manifests manifests.yaml --manifests bad.yaml")
            .run_to_completion()
            .assert_exit_code(2)
            .assert_output_contains("bad.yaml")
            .assert_output_contains(cause);
    }
    namespace
        .run_single_pass(&format!("--manifests-sha256 {}", "0".repeat(64)))
        .assert_exit_code(2)
        .assert_output_contains("differ from the packaged manifests");
    assert_eq!(namespace.list_requests(), [""; 0]);
}

#[test]
fn a_rejected_object_blocks_no_other_object_and_is_retried() {
    let namespace = TestNamespace::new();
    let invalid_value = merge_json(build_daemon_set("typo"), build_pod_patch(json!({"restartPolicy": "Alway"})));
    let unknown_field = merge_json(build_daemon_set("unknown"), build_pod_patch(json!({"hostNetwrok": true})));
    namespace.prepare_installation(
        &json!({}),
        &[invalid_value, unknown_field, build_workload("StatefulSet", "forbidden"), build_daemon_set("agent")],
    );
    namespace
        .run_single_pass("")
        .assert_exit_code(1)
        .assert_output_contains("spec.template.spec.restartPolicy: Unsupported value")
        .assert_output_excludes("Alway\"")
        .assert_output_contains("hostNetwrok: field not declared")
        .assert_output_contains("resources: [statefulsets], verbs: [get]")
        .assert_output_contains("agent created");

    let sidecar = namespace.build_sidecar_command(&build_first_release(), "--manifests manifests.yaml").spawn_sidecar();
    sidecar.wait_for_log("forbidden is not applied yet");
    wait_until("a reconcile pass has completed", || sidecar.get_metric("passes_total") > 0);
    assert!(!sidecar.is_ready(), "the sidecar must not be Ready while the StatefulSet's owners are unreadable");
    namespace.grant_kind_permissions("StatefulSet", &[]);
    namespace.wait_for_object("StatefulSet", "forbidden", "exists", |_| true);
    let sidecar = sidecar.wait_until_ready();
    wait_until("only the two invalid DaemonSets are out of sync", || sidecar.get_metric("objects_out_of_sync") == 2);
    assert!(sidecar.get_metric("refusals_total") >= 2);
    namespace.wait_for_event("Refused: DaemonSet");
}

#[test]
fn namespaces_and_crds_are_applied_before_dependent_objects() {
    let namespace = TestNamespace::new();
    let other_namespace = format!("{}-made", namespace.name);
    let group = format!("{}.example.com", namespace.name);
    namespace.prepare_installation(&json!({}), &[
        json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": "w", "namespace": other_namespace}, "spec": {"empty": null}}),
        merge_json(build_daemon_set("agent"), json!({"metadata": {"namespace": other_namespace}})),
        build_crd("Widget", "widgets", &format!("{group}/v1"), "Namespaced", None),
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other_namespace}}),
    ]);
    namespace
        .build_admin_command("diff --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("+kind: Widget")
        .assert_output_contains("+kind: DaemonSet")
        .assert_output_excludes("ERROR");
    namespace
        .build_admin_command("run --once --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("/w created");
    let widget = namespace
        .get_admin_client()
        .get_object(&format!("/apis/{group}/v1/namespaces/{other_namespace}/widgets/w"))
        .unwrap();
    assert_eq!(widget["spec"], json!({"empty": null}));
    let agent = namespace
        .get_admin_client()
        .get_object(&crate::harness::client::build_api_path("DaemonSet", &other_namespace, "agent"))
        .unwrap();
    assert!(
        get_owner_names(&agent).is_empty(),
        "a cross-namespace owner reference would cause garbage collection of the DaemonSet"
    );
}

#[test]
fn an_object_of_an_unserved_kind_is_applied_once_the_kind_is_served() {
    let namespace = TestNamespace::new();
    let group = format!("{}.example.com", namespace.name);
    namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![json!({"apiGroups": [group], "resources": ["gadgets"], "verbs": ["get", "list", "watch", "create", "patch"]})]);
    let sidecar = namespace.install_sidecar(
        &json!({}),
        &[
            json!({"apiVersion": format!("{group}/v1"), "kind": "Gadget", "metadata": {"name": "g"}}),
            build_daemon_set("agent"),
        ],
    );
    sidecar.wait_for_log("does not serve Gadget");
    namespace.get_object("DaemonSet", "agent");

    namespace.control_plane.install_crds(&[build_crd("Gadget", "gadgets", &format!("{group}/v1"), "Cluster", None)]);
    wait_until("the Gadget exists", || {
        namespace.get_admin_client().get_object(&format!("/apis/{group}/v1/gadgets/g")).is_some()
    });
    wait_until("all objects are in sync", || sidecar.get_metric("objects_out_of_sync") == 0);
}

#[test]
fn an_uninstall_deletes_owned_objects_and_skips_retained_objects() {
    let namespace = TestNamespace::new();
    let driver = namespace.name.as_str();
    for kind in ["ConfigMap", "PersistentVolumeClaim", "CephCluster"] {
        namespace.grant_kind_permissions(kind, &[]);
    }
    namespace.grant_kind_permissions("Secret", &["kept", "owned"]);
    namespace.grant_kind_permissions("CSIDriver", &[driver]);
    let build_secret =
        |name| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"a": "b"}});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "kept"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    let set_keep_annotation =
        |object, value| merge_json(object, build_annotation_patch("toleration-propagator/keep", value));
    let custom_resource = json!({"apiVersion": "ceph.rook.io/v1", "kind": "CephCluster", "metadata": {"name": "kept"}});
    let retained = [
        build_secret("kept"),
        claim,
        custom_resource,
        set_keep_annotation(build_config_map("kept"), "true"),
        set_keep_annotation(build_csi_driver(driver), "false"),
    ];
    let owned =
        [build_daemon_set("agent"), build_config_map("owned"), set_keep_annotation(build_secret("owned"), "false")];
    let sidecar = namespace.install_sidecar(&json!({}), &[&retained[..], &owned[..]].concat());
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        agent.get_metadata("ownerReferences"),
        &json!([build_owner_reference(&namespace.get_object("Deployment", "deployer"))])
    );
    assert_eq!(agent.get_metadata("labels"), &json!({MANAGED_LABEL: "true"}));

    namespace.delete_object("Deployment", "deployer");
    for object in owned {
        namespace.wait_for_deletion(object.get_kind(), object.get_name());
    }
    sidecar.wait_for_log("superseded");
    namespace.assert_no_writes(|| {});
    for object in retained {
        assert!(get_owner_names(&namespace.get_object(object.get_kind(), object.get_name())).is_empty(), "{object}");
    }
    assert!(sidecar.is_ready());
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn a_service_account_removed_from_the_manifest_is_removed_from_the_pod_spec() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(
        &json!({}),
        &[merge_json(build_daemon_set("agent"), build_pod_patch(json!({"serviceAccountName": "privileged"})))],
    );
    namespace.run_single_pass("").assert_exit_code(0);
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("agent configured");
    assert!(get_pod_spec(&namespace.get_object("DaemonSet", "agent"))["serviceAccountName"].is_null());
}

#[test]
fn a_manifest_exported_from_another_cluster_applies() {
    let namespace = TestNamespace::new();
    let server_fields = json!({"metadata": {"uid": "0a0a", "resourceVersion": "7", "managedFields": [{"manager": "x"}]}, "status": {"numberReady": 9}});
    namespace.prepare_installation(&json!({}), &[merge_json(build_daemon_set("agent"), server_fields)]);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("agent created");
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("agent unchanged");
}

#[test]
fn sigterm_during_a_request_exits_0() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    proxy.set_fault_rule(|request| if request.method == "PATCH" { Fault::StallConnection } else { Fault::None });
    let sidecar = namespace.start_sidecar_via_proxy(&proxy, "--request-timeout 1h --log-format json");
    assert_eq!((sidecar.fetch_endpoint("/healthz").0, sidecar.fetch_endpoint("/readyz").0), (200, 503));
    assert!(sidecar.get_log().lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["message"].is_string()));
    assert_eq!(sidecar.terminate_process().code(), Some(0));
}

#[test]
fn an_unreachable_cluster_exits_1() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    proxy.set_fault_rule(|_| Fault::DropRequest);
    let apply_flags = "--deployment deployer --manifests manifests.yaml";
    for command_line in [
        &format!("run --once {apply_flags}"),
        &format!("diff {apply_flags}"),
        "status",
        "tolerate ds/agent --toleration a",
    ] {
        namespace
            .build_command_for_server(&proxy.url, command_line)
            .run_to_completion()
            .assert_exit_code(1)
            .assert_output_contains("the API server is unreachable");
    }
}
