//! Fields that appear in the manifest but belong to another field manager.

use crate::{
    fixtures::*,
    harness::client::{JSON_PATCH_TYPE, MERGE_PATCH_TYPE},
};

const CA_BUNDLE: &str = "Y2VydGlmaWNhdGU=";

#[track_caller]
fn assert_no_field_conflict(namespace: &TestNamespace<'_>, sidecar: &SidecarProcess, is_retained: impl Fn() -> bool) {
    wait_for_quiet_period();
    assert!(is_retained());
    assert_eq!((sidecar.get_metric("repairs_total"), sidecar.get_metric("objects_out_of_sync")), (0, 0));
    namespace.run_diff("").assert_exit_code(0);
    namespace.run_single_pass("").assert_exit_code(0).assert_output_excludes("--take-over");
    assert!(is_retained());
}

#[test]
fn the_rules_of_an_aggregated_role_are_not_overwritten() {
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    run_cases_in_parallel(
        [json!([]), Value::Null, json!([{"apiGroups": [""], "resources": ["stale"], "verbs": ["get"]}])],
        |rules| {
            let namespace = TestNamespace::new();
            let name = namespace.name.as_str();
            namespace.grant_kind_permissions("ClusterRole", &[name]);
            namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![json!({"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "resourceNames": [name], "verbs": ["escalate"]})]);
            namespace.create_object(&build_object(
                "ClusterRole",
                &format!("{name}-part"),
                json!({"metadata": {"labels": {name: "yes"}}, "rules": [rule]}),
            ));
            let mut role = build_object(
                "ClusterRole",
                name,
                json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {name: "yes"}}]}}),
            );
            role["rules"] = rules;
            let sidecar = namespace.install_sidecar(&json!({}), &[role]);
            let is_aggregated = |role: &Value| role["rules"] == json!([rule]);
            namespace.wait_for_object("ClusterRole", name, "is aggregated", is_aggregated);
            assert_no_field_conflict(&namespace, &sidecar, || {
                is_aggregated(&namespace.get_object("ClusterRole", name))
            });
        },
    );
}

#[test]
fn a_placeholder_value_set_by_another_manager_is_retained() {
    let build_webhook_case = |field: &'static [&'static str], placeholder: Value| {
        let mut hook = json!({"name": "hook.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1"}});
        hook.set_path(field, placeholder);
        ("ValidatingWebhookConfiguration", json!({"webhooks": [hook]}), format!("/webhooks/0/{}", field.join("/")))
    };
    let rules = json!([{"operations": ["CREATE"], "apiGroups": ["example.com"], "apiVersions": ["v1"], "resources": ["nothings"], "scope": "*"}]);
    let cases = [
        (build_webhook_case(&["clientConfig", "caBundle"], json!("")), json!(CA_BUNDLE)),
        (build_webhook_case(&["clientConfig", "caBundle"], json!("Cg==")), json!(CA_BUNDLE)),
        (build_webhook_case(&["rules"], json!([])), rules),
        (("Secret", json!({"stringData": {"tls.crt": ""}}), "/data/tls.crt".to_owned()), json!(CA_BUNDLE)),
        (("ConfigMap", json!({"data": {"ca.crt": "", "ours": "1"}}), "/data/ca.crt".to_owned()), json!(CA_BUNDLE)),
    ];
    run_cases_in_parallel(cases, |((kind, content, pointer), value)| {
        let namespace = TestNamespace::new();
        let name = namespace.name.as_str();
        namespace.grant_kind_permissions(kind, &[name]);
        let sidecar = namespace.install_sidecar(&json!({}), &[build_object(kind, name, content)]);
        let path = format!("{}?fieldManager=injector", namespace.build_object_path(kind, name));
        namespace.get_admin_client().send_json_checked(
            "PATCH",
            &path,
            JSON_PATCH_TYPE,
            &json!([{"op": "add", "path": pointer, "value": value}]),
        );
        assert_no_field_conflict(&namespace, &sidecar, || {
            namespace.get_object(kind, name).pointer(&pointer) == Some(&value)
        });
    });
}

#[test]
fn foreign_service_account_entries_are_retained_and_manifest_entries_are_removable() {
    let cases = [
        ("imagePullSecrets", json!([{"name": "ours"}])),
        ("imagePullSecrets", json!([])),
        ("secrets", json!([{"name": "ours"}])),
    ];
    run_cases_in_parallel(cases, |(field, manifest_entries)| {
        let namespace = TestNamespace::new();
        namespace.grant_kind_permissions("ServiceAccount", &[]);
        let build_service_account = |entries: &Value| build_object("ServiceAccount", "agent", json!({field: entries}));
        let sidecar = namespace.install_sidecar(&json!({}), &[build_service_account(&manifest_entries)]);
        let foreign_entries = json!([{"name": "agent-dockercfg-x"}]);
        let merged_entries = json!([manifest_entries.as_items(), foreign_entries.as_items()].concat());
        let applied_entries = if field == "secrets" { &foreign_entries } else { &merged_entries };
        namespace.get_admin_client().apply_object(
            &namespace.name,
            &build_service_account(applied_entries),
            "openshift.io/image-registry-pull-secrets_service-account-controller",
        );
        assert_no_field_conflict(&namespace, &sidecar, || {
            namespace.get_object("ServiceAccount", "agent")[field] == merged_entries
        });

        drop(sidecar);
        namespace.write_objects("manifests.yaml", &[build_object("ServiceAccount", "agent", json!({}))]);
        namespace.run_single_pass("").assert_exit_code(0);
        assert_eq!(namespace.get_object("ServiceAccount", "agent")[field], foreign_entries);
    });
}

#[test]
fn the_replicas_of_an_autoscaled_workload_are_not_overwritten() {
    run_cases_in_parallel(
        [("Deployment", 1, true), ("StatefulSet", 2, true), ("ReplicaSet", 1, true), ("Deployment", 1, false)],
        |(kind, replicas, is_scaled)| {
            let namespace = TestNamespace::new();
            namespace.grant_kind_permissions(kind, &[]);
            namespace.grant_kind_permissions("HorizontalPodAutoscaler", &[]);
            let target = json!({"apiVersion": "apps/v1", "kind": kind, "name": if is_scaled { "controller" } else { "another" }});
            let autoscaler = build_object(
                "HorizontalPodAutoscaler",
                "scaler",
                json!({"spec": {"scaleTargetRef": target, "maxReplicas": 9}}),
            );
            let sidecar = namespace.install_sidecar(
                &json!({}),
                &[merge_json(build_workload(kind, "controller"), json!({"spec": {"replicas": replicas}})), autoscaler],
            );
            assert_eq!(namespace.get_object(kind, "controller")["spec"]["replicas"], replicas);
            let scale = format!(
                "{}/scale?fieldManager=kube-controller-manager",
                namespace.build_object_path(kind, "controller")
            );
            namespace.get_admin_client().send_json_checked(
                "PATCH",
                &scale,
                MERGE_PATCH_TYPE,
                &json!({"spec": {"replicas": 3}}),
            );
            if !is_scaled {
                namespace.wait_for_object(kind, "controller", "is repaired", |object| {
                    object["spec"]["replicas"] == replicas
                });
                return;
            }
            namespace
                .configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
            namespace.wait_for_tolerations(kind, "controller", &[build_no_schedule_toleration()]);
            assert_no_field_conflict(&namespace, &sidecar, || {
                namespace.get_object(kind, "controller")["spec"]["replicas"] == 3
            });
        },
    );
}

#[test]
fn server_generated_fields_of_an_exported_object_are_not_applied() {
    let source = TestNamespace::new();
    let namespace = TestNamespace::new();
    let originals = [
        build_workload("Deployment", "x"),
        build_daemon_set("x"),
        build_workload("Job", "x"),
        build_object("Service", "x", json!({"spec": {"ports": [{"port": 1}]}})),
    ];
    let export_object = |original: &Value| {
        namespace.grant_kind_permissions(original.get_kind(), &[]);
        source.create_object(original);
        let has_status =
            |object: &Value| original.get_kind() == "Service" || object["status"].iter_fields().count() > 1;
        merge_json(
            source.wait_for_object(original.get_kind(), "x", "has a status", has_status),
            json!({"metadata": {"namespace": null}}),
        )
    };
    let sidecar = namespace.install_sidecar(&json!({}), &originals.each_ref().map(export_object));
    for round in ["a", "b"] {
        namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration(round)]}));
        namespace.wait_for_tolerations("Deployment", "x", &[build_exists_toleration(round)]);
    }
    assert_no_field_conflict(&namespace, &sidecar, || {
        namespace.get_object("Deployment", "x").get_annotation("deployment.kubernetes.io/revision") == Some("3")
    });
}

#[test]
fn fields_no_longer_desired_are_removed_from_a_restored_object() {
    let proxy = json!({"env": [{"name": "HTTPS_PROXY", "value": "http://proxy"}]});
    let volume = json!({"volumes": [{"name": "extra", "emptyDir": {}}], "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]});
    run_cases_in_parallel(
        [(proxy.clone(), "POST"), (proxy, "PATCH"), (volume, "POST"), (json!({"annotations": {"extra": "1"}}), "POST")],
        |(config, method)| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
            namespace.run_single_pass("").assert_exit_code(0);
            namespace.build_kubectl_command("rollout restart daemonset/agent").run_to_completion().assert_exit_code(0);
            let original_spec = namespace.get_object("DaemonSet", "agent")["spec"].clone();
            namespace.configure_release(&build_first_release(), &config);
            namespace.run_single_pass("").assert_exit_code(0);
            let backup = merge_json(
                namespace.get_object("DaemonSet", "agent"),
                json!({"status": null, "metadata": {"managedFields": null, "uid": null, "resourceVersion": null}}),
            );
            namespace.delete_object("DaemonSet", "agent");
            if method == "POST" {
                namespace.create_object(&backup)
            } else {
                namespace.get_admin_client().apply_object(&namespace.name, &backup, "restore")
            };
            namespace.run_single_pass("").assert_exit_code(0);
            assert_eq!(
                get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).1,
                1,
                "a restore must not cause a rollout"
            );
            namespace.delete_object("DaemonSet", "agent");
            namespace.create_object(&backup);

            namespace.configure_release(&build_first_release(), &json!({}));
            namespace.run_diff("").assert_exit_code(1).assert_output_contains(if config["env"].is_null() {
                "extra"
            } else {
                "HTTPS_PROXY"
            });
            namespace.run_single_pass("").assert_exit_code(0);
            assert_eq!(namespace.get_object("DaemonSet", "agent")["spec"], original_spec);
        },
    );
}
