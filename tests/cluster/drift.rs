use crate::fixtures::*;

#[test]
fn an_edited_unlabelled_or_deleted_daemon_set_is_repaired() {
    let namespace = TestNamespace::new();
    let sidecar = namespace
        .install_sidecar(&json!({"tolerations": [build_no_schedule_toleration()]}), &[build_daemon_set("agent")]);
    let is_repaired = |object: &Value| {
        get_tolerations(object) == [build_no_schedule_toleration()]
            && get_main_container(object)["image"] == AGENT_IMAGE
            && object.get_label(MANAGED_LABEL).is_some()
            && get_owner_names(object) == ["deployer"]
    };
    let edits = [
        build_pod_patch(json!({"tolerations": null})),
        build_pod_patch(json!({"tolerations": [build_no_schedule_toleration(), build_exists_toleration("extra")]})),
        build_image_patch("example.com/other:1"),
        json!({"metadata": {"labels": {MANAGED_LABEL: null}}}),
        json!({"metadata": {"ownerReferences": null}}),
    ];
    for edit in edits {
        assert!(!is_repaired(&namespace.merge_patch_object("DaemonSet", "agent", edit)));
        namespace.wait_for_object("DaemonSet", "agent", "is repaired", is_repaired);
    }
    // If a DaemonSet is recreated during a rollout, its controller can wait five minutes for the predecessor's pods.
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.delete_object("DaemonSet", "agent");
    namespace.wait_for_object("DaemonSet", "agent", "is recreated", is_repaired);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.wait_for_event("Repaired: repaired DaemonSet");
    assert_eq!(sidecar.get_metric("repairs_total"), 6);
    assert!(sidecar.get_metric("last_success_timestamp_seconds") > 0);
}

#[test]
fn empty_tolerations_and_secret_string_data_are_repaired() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Secret", &["token"]);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}, "stringData": {"a": "ours"}});
    let _sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent"), secret]);
    namespace.merge_patch_object(
        "DaemonSet",
        "agent",
        build_pod_patch(json!({"tolerations": [build_exists_toleration("extra")]})),
    );
    namespace.merge_patch_object("Secret", "token", json!({"stringData": {"a": "theirs"}}));
    namespace.wait_for_tolerations("DaemonSet", "agent", &[]);
    namespace.wait_for_object("Secret", "token", "is repaired", |object| object["data"]["a"] == "b3Vycw==");
}

#[test]
fn objects_in_sync_cause_no_writes_and_a_restart_causes_no_rollout() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Deployment", &[]);
    // The API server normalizes the CPU limit 0.5 to 500m, and sets default values for many other fields.
    let container =
        json!({"name": "main", "image": AGENT_IMAGE, "resources": {"limits": {"cpu": 0.5}}, "securityContext": {}});
    let manifests = [
        merge_json(build_daemon_set("agent"), build_pod_patch(json!({"containers": [container]}))),
        build_workload("Deployment", "controller"),
    ];
    let sidecar = namespace.install_sidecar(&json!({"tolerations": [build_no_schedule_toleration()]}), &manifests);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    wait_for_quiet_period();
    assert_eq!(
        namespace
            .list_write_requests()
            .iter()
            .filter(|write| write.starts_with("patch") && !write.contains(RECORD_NAME))
            .count(),
        2,
        "status updates must not be treated as drift"
    );

    let request_count = namespace.list_requests().len();
    for pod in &namespace.list_objects("Pod") {
        namespace.delete_object("Pod", pod.get_name());
    }
    let pods = namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    wait_for_quiet_period();
    assert_eq!(
        namespace.list_requests()[request_count..].iter().filter(|request| request["verb"] != "watch").count(),
        0
    );

    let resource_version = namespace.get_object("DaemonSet", "agent").get_metadata("resourceVersion").clone();
    drop(sidecar);
    let event_count = namespace.list_events().len();
    let mut restarted = None;
    assert_eq!(
        namespace.collect_writes_during(|| restarted = Some(namespace.start_sidecar(""))).len(),
        2,
        "expected one no-op apply per object"
    );
    assert_eq!(namespace.get_object("DaemonSet", "agent").get_metadata("resourceVersion"), &resource_version);
    assert_eq!((namespace.list_running_pods("agent"), namespace.list_events().len()), (pods, event_count));
}

#[test]
fn fields_added_by_other_managers_are_retained() {
    let namespace = TestNamespace::new();
    let container =
        json!({"name": "main", "image": AGENT_IMAGE, "securityContext": {}, "env": [{"name": "OURS", "value": "1"}]});
    let sidecar = namespace.install_sidecar(
        &json!({}),
        &[merge_json(build_daemon_set("agent"), build_pod_patch(json!({"containers": [container]})))],
    );
    namespace.assert_no_writes(|| {
        namespace.build_kubectl_command("rollout restart daemonset/agent").run_to_completion().assert_exit_code(0);
        namespace.build_kubectl_command("set env daemonset/agent THEIRS=2").run_to_completion().assert_exit_code(0);
        namespace.json_patch_object(
            "DaemonSet",
            "agent",
            json!([{"op": "add", "path": "/spec/template/spec/containers/0/securityContext/runAsUser", "value": 7}]),
        );
    });
    let before = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));
    drop(sidecar);
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")), before);
}

#[test]
fn a_foreign_field_that_invalidates_a_desired_field_is_removed() {
    let namespace = TestNamespace::new();
    let container = json!({"name": "main", "image": AGENT_IMAGE, "env": [{"name": "OURS", "value": "1"}], "readinessProbe": {"exec": {"command": ["true"]}}});
    let spec = json!({"containers": [container], "volumes": [{"name": "data", "hostPath": {"path": "/data"}}]});
    let _sidecar =
        namespace.install_sidecar(&json!({}), &[merge_json(build_daemon_set("agent"), build_pod_patch(spec))]);
    namespace.build_kubectl_command("set env daemonset/agent THEIRS=2").run_to_completion().assert_exit_code(0);
    let desired_spec = get_pod_spec(&namespace.get_object("DaemonSet", "agent")).clone();

    for (path, value) in [
        ("containers/0/env/0", json!({"name": "OURS", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})),
        ("volumes/0", json!({"name": "data", "emptyDir": {}})),
        ("volumes/0", json!({"name": "data", "secret": {"secretName": "x"}})),
        ("containers/0/readinessProbe", json!({"tcpSocket": {"port": 1}})),
    ] {
        namespace.json_patch_object(
            "DaemonSet",
            "agent",
            json!([{"op": "replace", "path": format!("/spec/template/spec/{path}"), "value": value}]),
        );
        namespace.wait_for_object("DaemonSet", "agent", &format!("has the desired {path} again"), |object| {
            *get_pod_spec(object) == desired_spec
        });
    }
}

#[test]
fn a_paused_object_is_skipped_until_unpaused() {
    let namespace = TestNamespace::new();
    let sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
    let paused = namespace.merge_patch_object(
        "DaemonSet",
        "agent",
        merge_json(build_annotation_patch(PAUSED_ANNOTATION, "true"), build_image_patch("example.com/debug:1")),
    );
    namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    namespace.wait_for_object("DaemonSet", "agent", "has the digest of the new config", |object| {
        object.get_annotation(CONFIG_DIGEST_ANNOTATION) != paused.get_annotation(CONFIG_DIGEST_ANNOTATION)
    });
    wait_for_quiet_period();
    assert_eq!(namespace.get_object("DaemonSet", "agent")["spec"], paused["spec"]);
    wait_until("objects_paused is 1", || sidecar.get_metric("objects_paused") == 1);
    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, Value::Null));
    assert_eq!(
        get_main_container(&namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_schedule_toleration()]))["image"],
        AGENT_IMAGE
    );
}

#[test]
fn a_write_that_races_with_a_pause_is_not_applied() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let sidecar = namespace.start_sidecar_via_proxy(&proxy, "").wait_until_ready();
    let admin = namespace.get_admin_client().clone();
    let path = namespace.build_object_path("DaemonSet", "agent");
    proxy.set_fault_rule(move |request| {
        if request.method == "PATCH" {
            admin.merge_patch_object(&path, &build_annotation_patch(PAUSED_ANNOTATION, "true"));
        }
        Fault::None
    });
    namespace.merge_patch_object("DaemonSet", "agent", build_image_patch("example.com/debug:1"));
    sidecar.wait_for_log("is paused, and is not updated");
    assert_eq!(get_main_container(&namespace.get_object("DaemonSet", "agent"))["image"], "example.com/debug:1");
}

#[test]
fn pausing_and_unlabelling_in_one_edit_retains_the_object_content() {
    let namespace = TestNamespace::new();
    let _sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
    let mut edit =
        merge_json(build_annotation_patch(PAUSED_ANNOTATION, "true"), build_image_patch("example.com/debug:1"));
    edit.set_path(&["metadata", "labels", MANAGED_LABEL], Value::Null);
    namespace.merge_patch_object("DaemonSet", "agent", edit);
    let agent = namespace
        .wait_for_object("DaemonSet", "agent", "is labelled again", |object| object.get_label(MANAGED_LABEL).is_some());
    assert_eq!(get_main_container(&agent)["image"], "example.com/debug:1");
}
