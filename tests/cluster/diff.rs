use crate::fixtures::*;

#[test]
fn diff_shows_pending_changes_without_writes() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let run_diff =
        || namespace.build_command("diff --deployment deployer --manifests manifests.yaml").run_to_completion();
    run_diff()
        .assert_exit_code(1)
        .assert_output_contains(&format!("+++ rendered/DaemonSet/{}/agent", namespace.name))
        .assert_output_contains("+kind: DaemonSet");
    assert_eq!(namespace.list_write_requests(), [""; 0]);

    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(run_diff().assert_exit_code(0).stdout, "");
    namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    run_diff()
        .assert_exit_code(1)
        .assert_output_contains("+        key: keep-out")
        .assert_output_excludes("\n-      dnsPolicy");

    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, "true"));
    run_diff().assert_output_contains("is paused").assert_output_excludes("keep-out");
}

#[test]
fn diff_supports_kinds_that_require_a_resource_version() {
    let namespace = TestNamespace::new();
    let build_custom_resource = |value| json!({"apiVersion": "ceph.rook.io/v1", "kind": "CephCluster", "metadata": {"name": "c"}, "spec": {"placement": {"a": value}}});
    namespace.prepare_installation(&json!({}), &[build_custom_resource(1), build_csi_driver(&namespace.name)]);
    let run_as_admin = |command_line: &str| {
        namespace
            .build_admin_command(&format!("{command_line} --deployment deployer --manifests manifests.yaml"))
            .run_to_completion()
    };
    run_as_admin("run --once").assert_exit_code(0);
    run_as_admin("diff").assert_exit_code(0);
    namespace.write_objects("manifests.yaml", &[build_custom_resource(2), build_csi_driver(&namespace.name)]);
    run_as_admin("diff").assert_exit_code(1).assert_output_contains("+    a: 2").assert_output_excludes("ERROR");
}

#[test]
fn diff_shows_a_deletion_when_a_target_is_skipped() {
    run_cases_in_parallel(
        ["{kind: Job, name: job}", "{kind: Deployment, name: deployer}", "{kind: ConfigMap, name: prose, key: key}"],
        |target| {
            let namespace = TestNamespace::new();
            for kind in ["Job", "Deployment"] {
                namespace.grant_kind_permissions(kind, &[]);
            }
            namespace.create_object(&build_workload("Job", "job"));
            namespace.create_object(&build_config_map("prose"));
            namespace.prepare_installation(
                &json!({"tolerations": [build_no_execute_toleration()]}),
                &[build_daemon_set("agent"), build_config_map("dropped")],
            );
            namespace.run_single_pass("").assert_exit_code(0);
            namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
            std::fs::write(namespace.directory.join("targets.yaml"), format!("- {target}")).unwrap();
            namespace
                .assert_diff_matches_single_pass(
                    &build_first_release(),
                    "--prune --targets targets.yaml",
                    &[&namespace],
                )
                .assert_output_contains("-  name: dropped")
                .assert_output_contains("is skipped");
        },
    );
}

#[test]
fn diff_shows_the_full_change_when_a_foreign_field_must_be_removed_first() {
    let conflicting_fields = [
        ("containers/0/env/0", json!({"name": "OURS", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})),
        ("volumes/0", json!({"name": "data", "emptyDir": {}})),
        ("containers/0/readinessProbe", json!({"tcpSocket": {"port": 1}})),
    ];
    run_cases_in_parallel(conflicting_fields, |(path, value)| {
        let namespace = TestNamespace::new();
        let build_manifest = |image: &str| {
            let container = json!({"name": "main", "image": image, "env": [{"name": "OURS", "value": "1"}], "readinessProbe": {"exec": {"command": ["true"]}}});
            merge_json(
                build_daemon_set("agent"),
                build_pod_patch(
                    json!({"containers": [container], "volumes": [{"name": "data", "hostPath": {"path": "/data"}}]}),
                ),
            )
        };
        namespace.prepare_installation(&json!({}), &[build_manifest(AGENT_IMAGE)]);
        namespace.run_single_pass("").assert_exit_code(0);
        let edited = namespace.json_patch_object(
            "DaemonSet",
            "agent",
            json!([{"op": "replace", "path": format!("/spec/template/spec/{path}"), "value": value}]),
        );
        namespace.write_objects("manifests.yaml", &[build_manifest("example.com/agent:2")]);
        namespace
            .assert_diff_matches_single_pass(&build_first_release(), "", &[&namespace])
            .assert_output_contains("image: example.com/agent:2");
        assert_eq!(
            get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).1,
            get_uid_and_generation(&edited).1 + 1,
            "expected exactly one rollout"
        );
    });
}

#[test]
fn diff_shows_the_recorded_config_on_a_new_workload() {
    run_cases_in_parallel(
        [
            vec![build_daemon_set("renamed")],
            vec![build_daemon_set("agent"), build_daemon_set("second")],
            vec![add_config_map_volume(build_daemon_set("renamed"), "new"), build_config_map("new")],
        ],
        |next_manifests| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(
                &json!({"tolerations": [build_no_execute_toleration()]}),
                &[build_daemon_set("agent")],
            );
            namespace.run_single_pass("").assert_exit_code(0);
            namespace.delete_subscription(&build_first_release());
            namespace.write_objects("manifests.yaml", &next_manifests);
            namespace
                .assert_diff_matches_single_pass(&build_first_release(), "--prune", &[&namespace])
                .assert_output_contains("+        key: storage");
        },
    );
}
