use crate::fixtures::*;

fn build_daemon_set_with_new_selector() -> Value {
    let labels = json!({"tier": "node"});
    merge_json(
        build_daemon_set("agent"),
        json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
    )
}

fn install_manifests(manifests: &[Value]) -> (TestNamespace<'static>, String) {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions(manifests[0].get_kind(), &[]);
    namespace.prepare_installation(&json!({}), manifests);
    namespace.run_single_pass("").assert_exit_code(0);
    let uid = get_uid_and_generation(&namespace.get_object(manifests[0].get_kind(), manifests[0].get_name())).0;
    (namespace, uid)
}

#[test]
fn an_immutable_field_change_replaces_the_object_only_with_the_annotation() {
    let (namespace, uid) = install_manifests(&[build_daemon_set("agent")]);
    namespace.write_objects("manifests.yaml", &[build_daemon_set_with_new_selector()]);
    namespace
        .run_single_pass("")
        .assert_exit_code(1)
        .assert_output_contains("spec.selector")
        .assert_output_contains("toleration-propagator/replace");
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).0, uid);

    namespace.write_objects("manifests.yaml", &[add_replace_annotation(build_daemon_set_with_new_selector())]);
    namespace
        .build_command("diff --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("would be deleted and created again");
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("agent replaced");
    assert_ne!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).0, uid);
    assert!(namespace.find_object("DaemonSet", "agent-probe").is_none());
}

#[test]
fn an_invalid_replacement_never_deletes_the_object() {
    let (namespace, uid) = install_manifests(&[build_daemon_set("agent")]);
    let mismatched =
        merge_json(build_daemon_set("agent"), json!({"spec": {"selector": {"matchLabels": {"app": "typo"}}}}));
    for replacement in [
        mismatched,
        merge_json(build_daemon_set_with_new_selector(), build_image_patch("")),
        merge_json(build_daemon_set_with_new_selector(), build_pod_patch(json!({"unknown": 1}))),
    ] {
        namespace.write_objects("manifests.yaml", &[add_replace_annotation(replacement)]);
        namespace.run_single_pass("").assert_exit_code(1);
        assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).0, uid);
    }
}

#[test]
fn drift_never_causes_a_replacement() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[add_replace_annotation(build_daemon_set("agent"))]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let sidecar = namespace.start_sidecar_via_proxy(&proxy, "").wait_until_ready();
    proxy.set_fault_rule(|_| Fault::DropRequest);
    namespace.delete_object("DaemonSet", "agent");
    let foreign_uid = get_uid_and_generation(&namespace.create_object(&build_daemon_set_with_new_selector())).0;
    proxy.clear_fault_rule();
    sidecar.wait_for_log("drift never causes a replacement");
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).0, foreign_uid);
}

#[test]
fn a_volume_claim_is_never_replaced() {
    let build_claim = |mode| {
        add_replace_annotation(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
            "spec": {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}}),
        )
    };
    let (namespace, _) = install_manifests(&[build_claim("ReadWriteOnce")]);
    namespace.write_objects("manifests.yaml", &[build_claim("ReadWriteMany")]);
    namespace.run_single_pass("").assert_exit_code(1).assert_output_contains("is never replaced");
    assert!(namespace.get_object("PersistentVolumeClaim", "data").get_metadata("deletionTimestamp").is_null());
}

#[test]
fn the_previous_deployer_does_not_recreate_an_object_during_replacement() {
    let namespace = TestNamespace::new();
    let _old_sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
    let new = Release::new("deployer-2", "2.0.0");
    namespace.begin_upgrade(&build_first_release(), &new);
    namespace.write_objects("next.yaml", &[add_replace_annotation(build_daemon_set_with_new_selector())]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let was_delete_request = std::sync::atomic::AtomicBool::new(false);
    proxy.set_fault_rule(move |request| {
        if was_delete_request.swap(request.method == "DELETE", std::sync::atomic::Ordering::SeqCst) {
            wait_for_quiet_period();
        }
        Fault::None
    });
    namespace
        .build_command_for_server(&proxy.url, "run --once --deployment deployer-2 --manifests next.yaml")
        .run_to_completion()
        .assert_exit_code(0);
    // A status update can make a delete request conflict, so only the successful requests count.
    let writes = namespace.list_write_requests();
    assert_eq!(writes.iter().filter(|write| write.starts_with("delete") && !write.ends_with(" 409")).count(), 1);
    assert_eq!(get_owner_names(&namespace.get_object("DaemonSet", "agent")), ["deployer", "deployer-2"]);
}

#[test]
fn a_job_runs_once_and_is_retained_after_completion() {
    let job = merge_json(build_workload("Job", "migrate"), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let (namespace, uid) = install_manifests(std::slice::from_ref(&job));
    assert!(namespace.get_object("Job", "migrate")["spec"]["ttlSecondsAfterFinished"].is_null());
    namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("migrate unchanged");
    assert_eq!(get_uid_and_generation(&namespace.get_object("Job", "migrate")).0, uid);

    namespace.write_objects("manifests.yaml", &[add_replace_annotation(job)]);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_contains("migrate replaced");
    assert_eq!(get_tolerations(&namespace.get_object("Job", "migrate")), [build_no_schedule_toleration()]);
}

#[test]
fn a_replaceable_pod_is_replaced_on_change_and_not_on_sidecar_restart() {
    let (namespace, uid) = install_manifests(&[add_replace_annotation(build_workload("Pod", "task"))]);
    namespace.wait_for_object("Pod", "task", "is running", |pod| pod["status"]["phase"] == "Running");
    let mut sidecar = None;
    namespace.assert_no_writes(|| sidecar = Some(namespace.start_sidecar("")));
    namespace.configure_release(&build_first_release(), &json!({"env": [{"name": "LEVEL", "value": "2"}]}));
    namespace.wait_for_object("Pod", "task", "is replaced", |pod| {
        get_uid_and_generation(pod).0 != uid && get_main_container(pod)["env"].is_array()
    });
}

#[test]
fn prune_deletes_only_managed_objects_and_only_after_a_successful_pass() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("ConfigMap", &[]);
    let retained = merge_json(build_daemon_set("kept"), build_annotation_patch("toleration-propagator/keep", "true"));
    namespace.prepare_installation(
        &json!({}),
        &[build_daemon_set("old"), build_daemon_set("paused"), retained, build_config_map("dropped")],
    );
    namespace.run_single_pass("").assert_exit_code(0);
    namespace.merge_patch_object("DaemonSet", "paused", build_annotation_patch(PAUSED_ANNOTATION, "true"));
    let copied = namespace.get_object("DaemonSet", "old");
    let copied_metadata = json!({"labels": copied.get_metadata("labels"), "annotations": copied.get_metadata("annotations"), "ownerReferences": copied.get_metadata("ownerReferences")});
    namespace.create_object(&merge_json(build_daemon_set("copy"), json!({"metadata": copied_metadata})));
    let list_names =
        || namespace.list_objects("DaemonSet").iter().map(|object| object.get_name().to_owned()).collect::<Vec<_>>();

    namespace.write_objects("manifests.yaml", &[merge_json(build_daemon_set("new"), build_image_patch(""))]);
    namespace.run_single_pass("--prune").assert_exit_code(1);
    namespace.write_objects("manifests.yaml", &[build_daemon_set("new")]);
    namespace
        .run_single_pass("")
        .assert_exit_code(0)
        .assert_output_contains("old was removed from the manifests, and is retained; use --prune");
    namespace
        .build_command("diff --prune --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("-  name: old");
    assert_eq!(list_names(), ["copy", "kept", "new", "old", "paused"]);

    namespace
        .run_single_pass("--prune")
        .assert_exit_code(0)
        .assert_output_contains("old pruned")
        .assert_output_contains("dropped pruned");
    assert_eq!(list_names(), ["copy", "kept", "new", "paused"]);
}

#[test]
fn a_single_pass_completes_a_replacement() {
    let build_pod = |extra_spec: Value| merge_json(build_workload("Pod", "x"), json!({"spec": extra_spec}));
    let build_service = |extra_spec: Value| {
        merge_json(build_object("Service", "x", json!({"spec": {"ports": [{"port": 1}]}})), json!({"spec": extra_spec}))
    };
    let containers = json!([{"name": "main", "image": AGENT_IMAGE}, {"name": "second", "image": AGENT_IMAGE}]);
    let build_load_balancer = |class: &str| {
        build_service(
            json!({"type": "LoadBalancer", "loadBalancerClass": class, "ports": [{"port": 1, "nodePort": 30_001}]}),
        )
    };
    let cases = [
        (build_pod(json!({})), build_pod(json!({"containers": containers}))),
        (build_pod(json!({})), build_pod(json!({"hostname": "other"}))),
        (build_pod(json!({"tolerations": [build_exists_toleration("a")]})), build_pod(json!({}))),
        (build_service(json!({"clusterIP": "None"})), build_service(json!({}))),
        (build_service(json!({})), build_service(json!({"clusterIP": "None"}))),
        (build_load_balancer("example.com/a"), build_load_balancer("example.com/b")),
    ];
    run_cases_in_parallel(cases, |(previous, desired)| {
        let kind = previous.get_kind().to_owned();
        let (namespace, uid) = install_manifests(&[add_replace_annotation(previous)]);
        namespace.wait_for_object(&kind, "x", "is running", |object| {
            kind == "Service" || object["status"]["phase"] == "Running"
        });
        namespace.write_objects("manifests.yaml", &[add_replace_annotation(desired.clone())]);
        namespace.run_diff("").assert_exit_code(1).assert_output_contains("would be deleted and created again");
        // A finalizer delays the deletion, to simulate the termination period of a real pod.
        namespace.merge_patch_object(&kind, "x", json!({"metadata": {"finalizers": ["example.com/slow"]}}));
        std::thread::scope(|scope| {
            let single_pass = scope.spawn(|| namespace.run_single_pass(""));
            namespace.wait_for_object(&kind, "x", "is being deleted", |object| {
                !object.get_metadata("deletionTimestamp").is_null()
            });
            wait_for_quiet_period();
            namespace.merge_patch_object(&kind, "x", json!({"metadata": {"finalizers": null}}));
            single_pass.join().unwrap().assert_exit_code(0).assert_output_contains("x replaced");
        });
        let object = namespace.get_object(&kind, "x");
        assert_ne!(get_uid_and_generation(&object).0, uid);
        assert_eq!(object["spec"]["clusterIP"] == "None", desired["spec"]["clusterIP"] == "None");
        assert_eq!(object["spec"]["ports"][0]["nodePort"], desired["spec"]["ports"][0]["nodePort"]);
    });
}
