//! Managed objects have the lifetime of the installation, which can span several Deployments.

mod cluster_owner;
mod other_namespace;

use crate::fixtures::*;

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

fn build_config() -> Value {
    json!({"tolerations": [build_no_execute_toleration()]})
}

fn build_release(major: usize) -> Release {
    build_versioned_release(major).with_service_account(SERVICE_ACCOUNT)
}

fn start_pruning_sidecar(namespace: &TestNamespace<'_>, release: &Release, flags: &str) -> SidecarProcess {
    namespace
        .build_sidecar_command(release, &format!("--prune --manifests manifests.yaml {flags}"))
        .spawn_sidecar()
        .wait_until_ready()
}

fn install_first_release() -> (TestNamespace<'static>, SidecarProcess) {
    let namespace = TestNamespace::new();
    namespace.create_csv(&build_release(1), None);
    namespace.configure_release(&build_release(1), &build_config());
    namespace.write_objects(
        "manifests.yaml",
        &[add_config_map_volume(build_daemon_set("agent"), "settings"), build_config_map("settings")],
    );
    let sidecar = start_pruning_sidecar(&namespace, &build_release(1), "");
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
    (namespace, sidecar)
}

#[track_caller]
fn wait_for_owners(namespace: &TestNamespace<'_>, expected: &[&str]) {
    for (kind, name) in [("DaemonSet", "agent"), ("ConfigMap", "settings"), ("ConfigMap", RECORD_NAME)] {
        namespace.wait_for_object(kind, name, &format!("is owned by {expected:?}"), |object| {
            get_owner_names(object) == expected
        });
    }
}

#[test]
fn deleting_the_deployer_deletes_no_object_and_an_uninstall_deletes_all_objects() {
    run_cases_in_parallel(
        [("Background", true), ("Foreground", true), ("Background", false)],
        |(policy, is_sidecar_running)| {
            let (namespace, sidecar) = install_first_release();
            let before = namespace.get_rollout_snapshot("agent");
            let deployment = build_release(1).deployment_name;
            let _old_sidecar = is_sidecar_running.then_some(sidecar);
            let options = json!({"propagationPolicy": policy});
            namespace.get_admin_client().send_json_checked(
                "DELETE",
                &namespace.build_object_path("Deployment", &deployment),
                "application/json",
                &options,
            );
            namespace.wait_for_deletion("Deployment", &deployment);
            wait_for_owners(&namespace, &[SERVICE_ACCOUNT]);

            namespace.deploy_release(&build_release(1), &build_config());
            let _new_sidecar = start_pruning_sidecar(&namespace, &build_release(1), "");
            wait_for_owners(&namespace, &[SERVICE_ACCOUNT, &deployment]);
            assert_eq!(namespace.get_rollout_snapshot("agent"), before);
            namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);

            namespace.delete_csv(&build_release(1));
            for (kind, name) in [("DaemonSet", "agent"), ("ConfigMap", "settings"), ("ConfigMap", RECORD_NAME)] {
                namespace.wait_for_deletion(kind, name);
            }
        },
    );
}

#[test]
fn a_deployer_reported_available_before_starting_causes_no_pod_restart() {
    // The first sidecar of a new release starts after one or two completed upgrades, with or without a Subscription.
    run_cases_in_parallel([(2, true), (3, true), (2, false)], |(last_major, has_subscription)| {
        let (namespace, sidecar) = install_first_release();
        let before = namespace.get_rollout_snapshot("agent");
        drop(sidecar);
        for major in 2..=last_major {
            namespace.create_csv(&build_release(major), None);
            namespace.begin_upgrade(&build_release(major - 1), &build_release(major));
            namespace.delete_csv(&build_release(major - 1));
        }
        wait_for_owners(&namespace, &[SERVICE_ACCOUNT]);
        if !has_subscription {
            namespace.delete_subscription(&build_release(last_major));
        }
        let _sidecar = start_pruning_sidecar(&namespace, &build_release(last_major), "");
        wait_for_owners(&namespace, &[SERVICE_ACCOUNT, &build_release(last_major).deployment_name]);
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);
    });
}

#[test]
fn a_renamed_olm_v1_deployer_restarts_no_pod_and_prunes_orphans() {
    let names =
        [("agent-v1", "agent-v2", ""), ("agent-1.0.0", "agent", ""), ("installer", "manager", "--record shared")];
    run_cases_in_parallel(names, |(old, new, flags)| {
        let namespace = TestNamespace::new();
        let labels = json!({"metadata": {"labels": {"olm.operatorframework.io/owner-name": "agent"}}});
        namespace.merge_patch_object("ServiceAccount", SERVICE_ACCOUNT, labels.clone());
        let start_deployer = |name: &str, manifests: &[Value]| {
            let spec = build_pod_patch(
                json!({"serviceAccountName": SERVICE_ACCOUNT, "tolerations": [build_no_execute_toleration()]}),
            );
            namespace.create_object(&merge_json(
                merge_json(merge_json(build_workload("Deployment", name), labels.clone()), spec),
                json!({"spec": {"replicas": 0}}),
            ));
            namespace.write_objects("manifests.yaml", manifests);
            namespace
                .build_command(&format!("run --deployment {name} --prune --manifests manifests.yaml {flags}"))
                .spawn_sidecar()
                .wait_until_ready()
        };
        let _old_sidecar = start_deployer(old, &[build_daemon_set("agent"), build_config_map("dropped")]);
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
        let before = namespace.get_rollout_snapshot("agent");
        namespace.delete_object("Deployment", old);
        namespace.wait_for_object("DaemonSet", "agent", "has one owner", |object| {
            get_owner_names(object) == [SERVICE_ACCOUNT]
        });
        let _new_sidecar = start_deployer(new, &[build_daemon_set("agent")]);
        namespace.wait_for_deletion("ConfigMap", "dropped");
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);
    });
}

#[test]
fn a_non_olm_or_manifest_service_account_owns_no_object() {
    run_cases_in_parallel([false, true], |is_in_manifests| {
        let namespace = TestNamespace::new();
        namespace.grant_kind_permissions("ServiceAccount", &[]);
        let mut manifests = vec![build_daemon_set("agent")];
        if is_in_manifests {
            namespace.create_csv(&build_release(1), None);
            manifests.push(build_object("ServiceAccount", SERVICE_ACCOUNT, json!({})));
        }
        namespace.configure_release(&build_release(1), &build_config());
        namespace.write_objects("manifests.yaml", &manifests);
        let _sidecar = start_pruning_sidecar(&namespace, &build_release(1), "");
        assert_eq!(get_owner_names(&namespace.get_object("DaemonSet", "agent")), [build_release(1).deployment_name]);
    });
}

#[test]
fn an_orphan_is_adopted_before_readiness_despite_a_forbidden_kind() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("StatefulSet", &[]);
    namespace.grant_kind_permissions("Service", &[]);
    namespace.configure_release(&build_versioned_release(1), &build_config());
    let service = build_object("Service", "dropped", json!({"spec": {"ports": [{"port": 1}]}}));
    namespace.write_objects(
        "manifests.yaml",
        &[build_daemon_set("agent"), build_workload("StatefulSet", "dropped"), service],
    );
    drop(start_pruning_sidecar(&namespace, &build_versioned_release(1), ""));
    let role =
        namespace.list_objects("Role").into_iter().find(|role| role["rules"][0]["resources"][0] == "services").unwrap();
    namespace.delete_object("Role", role.get_name());
    namespace.wait_for_forbidden_list("Service");

    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    namespace.begin_upgrade(&build_versioned_release(1), &build_versioned_release(2));
    let sidecar = namespace
        .build_sidecar_command(&build_versioned_release(2), "--manifests manifests.yaml")
        .spawn_sidecar()
        .wait_until_ready();
    assert_eq!(
        get_owner_names(&namespace.get_object("StatefulSet", "dropped")),
        [build_versioned_release(1).deployment_name, build_versioned_release(2).deployment_name]
    );
    sidecar.wait_for_log("dropped was removed from the manifests, and is retained; use --prune");
    sidecar.wait_for_log("cannot search for a previous release's orphans of Service");
}

#[test]
fn an_orphan_role_is_adopted_and_pruned_without_the_permissions_in_the_role() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Role", &[]);
    namespace.grant_kind_permissions("RoleBinding", &[]);
    let role = build_object(
        "Role",
        "old",
        json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]}),
    );
    let binding = json!({"roleRef": {"apiGroup": RBAC_API_GROUP, "kind": "Role", "name": "old"}, "subjects": [{"kind": "User", "name": "x"}]});
    namespace.configure_release(&build_versioned_release(1), &build_config());
    namespace.write_objects(
        "manifests.yaml",
        &[build_daemon_set("agent"), role, build_object("RoleBinding", "old", binding)],
    );
    namespace
        .build_admin_command(&format!(
            "run --once --deployment {} --manifests manifests.yaml",
            build_versioned_release(1).deployment_name
        ))
        .run_to_completion()
        .assert_exit_code(0);

    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    namespace.begin_upgrade(&build_versioned_release(1), &build_versioned_release(2));
    namespace.merge_patch_object(
        "Deployment",
        &build_versioned_release(1).deployment_name,
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    namespace.delete_object("Deployment", &build_versioned_release(1).deployment_name);
    let _sidecar = start_pruning_sidecar(&namespace, &build_versioned_release(2), "");
    namespace.wait_for_deletion("RoleBinding", "old");
    namespace.wait_for_deletion("Role", "old");
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}
