//! Objects that are in use are never pruned or replaced.

use crate::fixtures::*;

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

fn disable_retention(object: Value) -> Value {
    merge_json(object, build_annotation_patch("toleration-propagator/keep", "false"))
}

fn change_selector(daemon_set: Value) -> Value {
    let labels = json!({"tier": "node"});
    add_replace_annotation(merge_json(
        daemon_set,
        json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
    ))
}

fn enable_host_network(workload: Value) -> Value {
    merge_json(workload, build_pod_patch(json!({"hostNetwork": true})))
}

/// Applies `previous_manifests`, waits for the `agent` pod, and writes `next_manifests` to `manifests.yaml`.
fn prepare_upgrade(namespace: &TestNamespace<'_>, previous_manifests: &[Value], next_manifests: &[Value]) {
    namespace.prepare_installation(&json!({}), previous_manifests);
    namespace.run_single_pass("--prune").assert_exit_code(0);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    namespace.write_objects("manifests.yaml", next_manifests);
}

#[test]
fn the_old_workload_is_retained_while_the_new_pods_are_rejected() {
    let privileged = build_pod_patch(
        json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "securityContext": {"privileged": true}}]}),
    );
    let replacements = [
        enable_host_network(build_daemon_set("renamed")),
        enable_host_network(change_selector(build_daemon_set("agent"))),
        enable_host_network(build_daemon_set("agent")),
        merge_json(
            change_selector(build_daemon_set("agent")),
            build_pod_patch(json!({"volumes": [{"name": "root", "hostPath": {"path": "/"}}]})),
        ),
        merge_json(build_workload("Deployment", "agent"), privileged),
    ];
    run_cases_in_parallel(replacements, |replacement| {
        let namespace = TestNamespace::new();
        namespace.grant_kind_permissions("Deployment", &[]);
        namespace.enforce_baseline_pod_security();
        prepare_upgrade(&namespace, &[build_daemon_set("agent")], &[replacement]);
        let before = namespace.get_rollout_snapshot("agent");
        namespace
            .run_diff("--prune")
            .assert_exit_code(1)
            .assert_output_contains("violates PodSecurity")
            .assert_output_excludes("-kind: DaemonSet");
        namespace.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("violates PodSecurity");
        let sidecar = namespace.start_sidecar("--prune");
        namespace.wait_for_event("violates PodSecurity");
        sidecar.wait_for_out_of_sync_count(1);
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);

        namespace.merge_patch_object(
            "Namespace",
            &namespace.name,
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": null}}}),
        );
        wait_until("the old pod is deleted", || namespace.list_running_pods("agent") != before.1);
        namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    });
}

#[test]
fn no_setting_causes_a_rollout_whose_pods_would_be_rejected() {
    let env = json!({"env": [{"name": "LEVEL", "value": "debug"}]});
    run_cases_in_parallel([json!({"tolerations": [build_no_schedule_toleration()]}), env], |config| {
        let namespace = TestNamespace::new();
        let manifests = [enable_host_network(build_daemon_set("agent"))];
        prepare_upgrade(&namespace, &manifests, &manifests);
        namespace.enforce_baseline_pod_security();
        let before = namespace.get_rollout_snapshot("agent");
        namespace.run_single_pass("").assert_exit_code(0);
        namespace.configure_release(&build_first_release(), &config);
        namespace.run_diff("").assert_exit_code(1).assert_output_contains("its pods would be rejected");
        namespace
            .run_single_pass("")
            .assert_exit_code(1)
            .assert_output_contains("violates PodSecurity")
            .assert_output_excludes("HTTP 400");
        wait_for_quiet_period();
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);
    });
}

#[test]
fn a_retained_orphan_webhook_retains_the_backing_service_and_pods() {
    let namespace = TestNamespace::new();
    let name = namespace.name.as_str();
    let selector = &build_daemon_set("agent")["spec"]["selector"]["matchLabels"];
    let service = build_object("Service", "hook", json!({"spec": {"selector": selector, "ports": [{"port": 443}]}}));
    let hook = json!({"name": "hook.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"service": {"name": "hook", "namespace": name}}});
    let webhook = build_object("ValidatingWebhookConfiguration", name, json!({"webhooks": [hook]}));
    namespace.grant_kind_permissions("Service", &[]);
    namespace.grant_kind_permissions("ValidatingWebhookConfiguration", &[name]);
    prepare_upgrade(
        &namespace,
        &[build_daemon_set("agent"), service, webhook, build_config_map("unused")],
        &[build_daemon_set("other")],
    );

    let before = namespace.get_rollout_snapshot("agent");
    for _ in 0..2 {
        namespace
            .run_single_pass("--prune")
            .assert_exit_code(0)
            .assert_output_contains("is neither pruned nor uninstalled")
            .assert_output_contains("calls it");
    }
    assert!(
        namespace.find_object("Service", "hook").is_some() && namespace.find_object("ConfigMap", "unused").is_none()
    );
    assert_eq!(namespace.get_rollout_snapshot("agent"), before);

    namespace
        .build_kubectl_command(&format!("delete validatingwebhookconfiguration {name}"))
        .run_to_completion()
        .assert_exit_code(0);
    namespace.run_single_pass("--prune").assert_exit_code(0);
    assert!(
        namespace.find_object("Service", "hook").is_none() && namespace.find_object("DaemonSet", "agent").is_none()
    );
}

#[test]
fn a_quota_blocks_an_upgrade_only_if_the_new_pods_alone_exceed_the_limit() {
    let set_memory_request = |workload: Value, memory: &str| {
        merge_json(
            workload,
            build_pod_patch(
                json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "resources": {"requests": {"memory": memory}}}]}),
            ),
        )
    };
    let cases = [
        (build_daemon_set("renamed"), "1Gi", true),
        (change_selector(build_daemon_set("agent")), "1Gi", true),
        (build_daemon_set("agent"), "512Mi", true),
        (build_daemon_set("renamed"), "2Gi", false),
        (change_selector(build_daemon_set("agent")), "2Gi", false),
        (build_daemon_set("agent"), "2Gi", false),
    ];
    run_cases_in_parallel(cases, |(replacement, memory, fits_quota)| {
        let namespace = TestNamespace::new();
        prepare_upgrade(
            &namespace,
            &[set_memory_request(build_daemon_set("agent"), "1Gi")],
            &[set_memory_request(replacement.clone(), memory)],
        );
        namespace.create_object(&build_object(
            "ResourceQuota",
            "full",
            json!({"spec": {"hard": {"pods": "1", "requests.memory": "1Gi"}}}),
        ));
        namespace.wait_for_object("ResourceQuota", "full", "has status.used", |object| {
            object["status"]["used"]["pods"] == "1"
        });
        let before = namespace.get_rollout_snapshot("agent");
        let output = namespace.run_single_pass("--prune");
        if fits_quota {
            output.assert_exit_code(0);
            wait_until("the old pod is deleted", || namespace.list_running_pods("agent") != before.1);
            namespace.wait_for_pods(replacement.get_name(), &[UNTAINTED_NODE]);
        } else {
            output.assert_exit_code(1).assert_output_contains("exceeded quota");
            assert_eq!(namespace.get_rollout_snapshot("agent"), before);
        }
    });
}

#[test]
fn a_full_quota_allows_the_update_of_a_pod_with_a_restartable_init_container() {
    let build_release = |version: &str| {
        let resources = json!({"requests": {"memory": "512Mi"}});
        let spec = json!({
            "initContainers": [{"name": "proxy", "image": AGENT_IMAGE, "restartPolicy": "Always", "resources": resources}],
            "containers": [{"name": "main", "image": AGENT_IMAGE, "args": [version], "resources": resources}],
        });
        merge_json(build_daemon_set("agent"), build_pod_patch(spec))
    };
    let namespace = TestNamespace::new();
    prepare_upgrade(&namespace, &[build_release("v1")], &[build_release("v2")]);
    namespace.create_object(&build_object(
        "ResourceQuota",
        "full",
        json!({"spec": {"hard": {"requests.memory": "1Gi"}}}),
    ));
    namespace.wait_for_object("ResourceQuota", "full", "has status.used", |quota| {
        quota["status"]["used"]["requests.memory"] == "1Gi"
    });
    let previous_pods = namespace.list_running_pods("agent");
    namespace.run_single_pass("--prune").assert_exit_code(0);
    wait_until("the previous pod is replaced", || namespace.list_running_pods("agent") != previous_pods);
}

#[test]
fn a_new_deployer_with_a_rejected_daemon_set_retains_objects_referenced_by_old_pods() {
    let build_manifests = |suffix: &str| {
        let name = format!("named-{suffix}");
        let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}});
        let spec = json!({"serviceAccountName": name, "imagePullSecrets": [{"name": name}]});
        // A pod with an unbound PersistentVolumeClaim is never scheduled, so a separate StatefulSet references the
        // claim.
        let volumes = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]});
        vec![
            merge_json(add_config_map_volume(build_daemon_set("agent"), &name), build_pod_patch(spec)),
            merge_json(build_workload("StatefulSet", "agent"), build_pod_patch(volumes)),
            build_config_map(&name),
            build_object("ServiceAccount", &name, json!({})),
            disable_retention(build_object("Secret", &name, json!({}))),
            disable_retention(build_object("PersistentVolumeClaim", &name, claim)),
        ]
    };
    let namespace = TestNamespace::new();
    for kind in ["StatefulSet", "ServiceAccount", "PersistentVolumeClaim"] {
        namespace.grant_kind_permissions(kind, &[]);
    }
    namespace.grant_kind_permissions("Secret", &["named-1", "named-2"]);
    prepare_upgrade(&namespace, &build_manifests("1"), &[]);
    let before = namespace.get_rollout_snapshot("agent");
    let new = Release::new("deployer-2", "2.0.0");
    let mut rejected = build_manifests("2");
    for workload in &mut rejected[..2] {
        *workload = merge_json(workload.take(), build_image_patch(""));
    }
    namespace.write_objects("manifests.yaml", &rejected);
    namespace.begin_upgrade(&build_first_release(), &new);
    let sidecar =
        namespace.build_sidecar_command(&new, "--prune --manifests manifests.yaml").spawn_sidecar().wait_until_ready();
    namespace.finish_upgrade(&build_first_release(), &new, &json!({}));
    for referenced in &build_manifests("1")[2..] {
        namespace.wait_for_object(referenced.get_kind(), referenced.get_name(), "has one owner", |object| {
            get_owner_names(object) == ["deployer-2"]
        });
    }
    assert_eq!(namespace.get_rollout_snapshot("agent"), before);

    drop(sidecar);
    namespace.write_objects("manifests.yaml", &build_manifests("2"));
    let _sidecar =
        namespace.build_sidecar_command(&new, "--prune --manifests manifests.yaml").spawn_sidecar().wait_until_ready();
    for referenced in &build_manifests("1")[2..5] {
        namespace.wait_for_deletion(referenced.get_kind(), referenced.get_name());
    }
    namespace.wait_for_object("PersistentVolumeClaim", "named-1", "is deleted", |object| {
        !object.get_metadata("deletionTimestamp").is_null()
    });
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn a_config_map_is_retained_while_referenced_by_a_paused_template_a_running_pod_or_a_foreign_workload() {
    run_cases_in_parallel(["paused", "on delete", "foreign workload"], |referrer| {
        let namespace = TestNamespace::new();
        let strategy = json!({"spec": {"updateStrategy": {"type": if referrer == "on delete" { "OnDelete" } else { "RollingUpdate" }}}});
        let build_manifests = |name: &str| {
            [
                merge_json(add_config_map_volume(build_daemon_set("agent"), name), strategy.clone()),
                build_config_map(name),
            ]
        };
        prepare_upgrade(&namespace, &build_manifests("old"), &build_manifests("new"));
        match referrer {
            "paused" => {
                namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, "true"));
            }
            "foreign workload" => {
                namespace.create_object(&merge_json(
                    add_config_map_volume(build_daemon_set("theirs"), "old"),
                    build_pod_patch(json!({"nodeSelector": {"no": "node"}})),
                ));
            }
            _ => {}
        }
        let sidecar = namespace.start_sidecar("--prune");
        sidecar.wait_for_log("old was removed from the manifests, and is retained while");
        wait_for_quiet_period();
        namespace.get_object("ConfigMap", "old");
        match referrer {
            "paused" => {
                namespace.merge_patch_object(
                    "DaemonSet",
                    "agent",
                    build_annotation_patch(PAUSED_ANNOTATION, Value::Null),
                );
            }
            "foreign workload" => namespace.delete_object("DaemonSet", "theirs"),
            _ => namespace.delete_object("Pod", namespace.list_objects("Pod")[0].get_name()),
        }
        namespace.wait_for_deletion("ConfigMap", "old");
    });
}

#[test]
fn an_orphan_binding_and_role_are_retained_until_the_outdated_pods_are_deleted() {
    let namespace = TestNamespace::new();
    for kind in ["Role", "RoleBinding"] {
        namespace.grant_kind_permissions(kind, &[]);
    }
    let build_agent = |image| {
        let spec = merge_json(
            build_pod_patch(json!({"serviceAccountName": "agent"})),
            json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}),
        );
        merge_json(merge_json(build_daemon_set("agent"), spec), build_image_patch(image))
    };
    let binding = json!({"roleRef": {"apiGroup": RBAC_API_GROUP, "kind": "Role", "name": "old"}, "subjects": [{"kind": "ServiceAccount", "name": "agent"}]});
    prepare_upgrade(
        &namespace,
        &[
            build_agent(AGENT_IMAGE),
            build_object("Role", "old", json!({})),
            build_object("RoleBinding", "old", binding),
        ],
        &[build_agent("example.com/agent:2")],
    );
    namespace.run_single_pass("--prune").assert_exit_code(0).assert_output_excludes("pruned");
    let _sidecar = namespace.start_sidecar("--prune");
    namespace.delete_object("Pod", namespace.list_objects("Pod")[0].get_name());
    namespace.wait_for_deletion("RoleBinding", "old");
    namespace.wait_for_deletion("Role", "old");
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
}

#[test]
fn an_orphan_scc_binding_and_role_are_retained_while_current_pods_may_need_the_scc() {
    let build_grant = |name: &str| {
        let rule = json!({"apiGroups": ["security.openshift.io"], "resources": ["securitycontextconstraints"],
            "resourceNames": ["privileged"], "verbs": ["use"]});
        let binding = json!({"roleRef": {"apiGroup": RBAC_API_GROUP, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": "default"}]});
        (build_object("Role", name, json!({"rules": [rule]})), build_object("RoleBinding", name, binding))
    };
    run_cases_in_parallel([(None, true), (Some("privileged"), true), (Some("restricted-v2"), false)], |case| {
        let (pod_scc, is_needed) = case;
        let namespace = TestNamespace::new();
        for kind in ["Role", "RoleBinding"] {
            namespace.grant_kind_permissions(kind, &[]);
        }
        let (role, binding) = build_grant("old");
        namespace.grant_rules(SERVICE_ACCOUNT, "Role", role["rules"].as_items().to_vec());
        let mut agent = build_daemon_set("agent");
        if let Some(scc_name) = pod_scc {
            // OpenShift's SCC admission plugin sets this annotation on each pod.
            agent["spec"]["template"].set_annotation("openshift.io/scc", scc_name);
        }
        prepare_upgrade(&namespace, &[agent.clone(), role, binding], std::slice::from_ref(&agent));
        namespace.wait_for_object("DaemonSet", "agent", "has an updated pod", |object| {
            object["status"]["updatedNumberScheduled"] == 1
        });
        let list_existence = || ["Role", "RoleBinding"].map(|kind| namespace.find_object(kind, "old").is_some());
        let output = namespace.run_single_pass("--prune").assert_exit_code(0);
        assert_eq!(list_existence(), [is_needed; 2]);
        if is_needed {
            output.assert_output_contains("may need the SCC that it grants");
            let (role, binding) = build_grant("new");
            namespace.write_objects("manifests.yaml", &[agent, role, binding]);
            namespace.run_single_pass("--prune").assert_exit_code(0);
            assert_eq!(list_existence(), [false; 2]);
        }
    });
}

#[test]
fn an_empty_manifest_file_suspends_pruning() {
    run_cases_in_parallel(["", "\n", "\u{feff}\r\n"], |content| {
        let namespace = TestNamespace::new();
        namespace.prepare_installation(&json!({}), &[build_config_map("settings")]);
        namespace.write_objects("daemonset.yaml", &[build_daemon_set("agent")]);
        namespace.run_single_pass("--prune --manifests daemonset.yaml").assert_exit_code(0);
        let before = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));

        std::fs::write(namespace.directory.join("daemonset.yaml"), content).unwrap();
        namespace
            .run_diff("--prune --manifests daemonset.yaml")
            .assert_exit_code(1)
            .assert_output_excludes("--- live/DaemonSet");
        namespace
            .run_single_pass("--prune --manifests daemonset.yaml")
            .assert_exit_code(1)
            .assert_output_contains("daemonset.yaml is empty");
        let sidecar = namespace.start_sidecar("--prune --manifests daemonset.yaml");
        sidecar.wait_for_out_of_sync_count(1);
        namespace.wait_for_event("pruning is suspended");
        assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")), before);

        drop(sidecar);
        namespace.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("agent pruned");
    });
}

#[test]
fn a_run_with_targets_and_no_manifests_prunes_nothing() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    namespace.run_single_pass("--prune").assert_exit_code(0);
    std::fs::write(namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: other}").unwrap();
    namespace
        .build_sidecar_command(&build_first_release(), "--once --prune --targets targets.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("there are no manifests");
    assert!(namespace.find_object("DaemonSet", "agent").is_some());
}

#[test]
fn an_empty_manifests_directory_suspends_pruning() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_config_map("settings")]);
    std::fs::create_dir(namespace.directory.join("more")).unwrap();
    namespace.write_objects("more/daemonset.yaml", &[build_daemon_set("agent")]);
    namespace.run_single_pass("--prune --manifests more").assert_exit_code(0).assert_output_excludes("is empty");

    std::fs::remove_file(namespace.directory.join("more/daemonset.yaml")).unwrap();
    namespace.run_single_pass("--prune --manifests more").assert_exit_code(1).assert_output_contains("more is empty");
    assert!(namespace.find_object("DaemonSet", "agent").is_some());
}
