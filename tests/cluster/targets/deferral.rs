//! The sidecar defers the update of a target that would lose a pod.

use super::{
    impact::wait_for_rollout,
    sidecar::{configure_tolerations, grant_policy_permissions, run_targets_diff, run_targets_pass},
    *,
};
use crate::{
    harness::{
        bundle::{Bundle, EXAMPLE_SOURCE_PATH},
        installation::build_csv_crd,
        olm::build_subscription_crd,
        program::build_propagator_command,
    },
    node_pool::NodePool,
};

const ALL_DAEMON_SETS: &str = "- {kind: DaemonSet, name: '*'}";

fn build_tolerations(keys: &[&str]) -> Vec<Value> {
    keys.iter().copied().map(build_exists_toleration).collect()
}

/// Writes the DaemonSet `name` as an owner without tolerations does, and returns the stored object.
fn revert_tolerations(pool: &NodePool, name: &str) -> Value {
    pool.merge_patch_object("DaemonSet", name, build_pod_patch(json!({"tolerations": null})))
}

#[test]
fn a_deferred_target_retains_its_template_until_the_cause_is_gone() {
    run_cases_in_parallel([true, false], |uses_policy| {
        let pool = NodePool::new(&[("a", ""), ("b", "")]);
        if uses_policy {
            grant_policy_permissions(&pool);
        }
        pool.create_object(&pool.build_daemon_set("engine", &json!([])));
        let selector = build_pod_patch(json!({"nodeSelector": {"name": "a"}}));
        pool.create_object(&merge_json(pool.build_daemon_set("another", &json!([])), selector));
        configure_tolerations(&pool, &build_tolerations(&["first"]));
        let sidecar = start_sidecar_with_targets(&pool, &build_first_release(), ALL_DAEMON_SETS, "");
        wait_for_rollout(&pool, "engine", &["a", "b"]);
        pool.set_taints("b", "late:NoSchedule");
        let before = pool.get_rollout_snapshot("engine");

        for keys in [&["second"][..], &[]] {
            configure_tolerations(&pool, &build_tolerations(keys));
            pool.wait_for_tolerations("DaemonSet", "another", &build_tolerations(keys));
            pool.wait_for_event(&format!("is deferred: lost on 1 node ({})", pool.get_node_name("b")));
            sidecar.wait_for_out_of_sync_count(1);
            if uses_policy {
                assert_eq!(get_tolerations(&revert_tolerations(&pool, "engine")), build_tolerations(&["first"]));
            }
            assert_eq!(pool.get_rollout_snapshot("engine"), before);
        }
        sidecar.wait_for_log("To add the tolerations, run: kubectl patch");
        run_targets_diff(&pool).assert_exit_code(1).assert_output_contains("would be deferred");

        pool.set_taints("b", "");
        pool.wait_for_tolerations("DaemonSet", "engine", &[]);
        sidecar.wait_for_out_of_sync_count(0);
        assert_eq!(list_policies(&pool), NO_OBJECTS);
    });
}

#[test]
fn a_requested_loss_is_shown_by_diff_and_written_with_a_warning() {
    let pool = NodePool::new(&[("a", ""), ("b", "key:NoExecute")]);
    grant_policy_permissions(&pool);
    pool.create_object(&pool.build_daemon_set("engine", &json!([])));
    fs::write(pool.directory.join("targets.yaml"), ALL_DAEMON_SETS).unwrap();
    configure_tolerations(&pool, &build_tolerations(&["key"]));
    run_targets_pass(&pool).assert_exit_code(0);
    wait_for_rollout(&pool, "engine", &["a", "b"]);
    configure_tolerations(&pool, &[]);
    let loss = format!("/engine: lost on 1 node ({})", pool.get_node_name("b"));
    run_targets_diff(&pool).assert_output_contains(&loss).assert_output_contains("/engine: restarted on 1 node");
    run_targets_pass(&pool).assert_exit_code(0).assert_output_contains(&loss);
    pool.wait_for_pods_on_pool_nodes("engine", &["a"]);
}

#[test]
fn a_reverted_entry_is_added_again_without_reading_nodes_and_on_delete_is_reported() {
    let pool = NodePool::new(&[("a", "")]);
    let on_delete = json!({"spec": {"updateStrategy": {"type": "OnDelete"}}});
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), on_delete));
    wait_for_rollout(&pool, "engine", &["a"]);
    configure_tolerations(&pool, &build_tolerations(&["key"]));
    let sidecar = start_sidecar_with_targets(&pool, &build_first_release(), ALL_DAEMON_SETS, "");
    sidecar.wait_for_log("the update strategy is OnDelete");
    let count_node_lists =
        || pool.list_requests().iter().filter(|request| request["objectRef"]["resource"] == "nodes").count();
    assert_eq!(count_node_lists(), 1);
    revert_tolerations(&pool, "engine");
    pool.wait_for_tolerations("DaemonSet", "engine", &build_tolerations(&["key"]));
    assert_eq!(count_node_lists(), 1);
}

#[test]
fn the_longest_of_the_sidecars_tolerations_comes_first() {
    let limited = json!({"key": "m", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 4});
    let unlimited = json!({"key": "m", "value": "x", "effect": "NoExecute"});
    run_cases_in_parallel([ControlPlane::get_shared_instance(), get_control_plane_with_policies()], |control_plane| {
        let test_namespace = TestNamespace::from_control_plane(control_plane);
        grant_policy_permissions(&test_namespace);
        test_namespace.create_object(&build_daemon_set("engine"));
        configure_tolerations(&test_namespace, &[limited.clone(), unlimited.clone()]);
        let _sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), ALL_DAEMON_SETS, "");
        let expected = [unlimited.clone(), limited.clone()];
        test_namespace.wait_for_tolerations("DaemonSet", "engine", &expected);
        // An earlier release wrote this order.
        let appended = build_pod_patch(json!({"tolerations": [limited, unlimited]}));
        test_namespace.merge_patch_object("DaemonSet", "engine", appended);
        test_namespace.wait_for_tolerations("DaemonSet", "engine", &expected);
    });
}

#[test]
fn a_packaged_sidecar_evaluates_its_targets_without_a_forbidden_request() {
    let control_plane = ControlPlane::start_with_nodes(&[build_subscription_crd(), build_csv_crd()]);
    let namespace = TestNamespace::new_without_permissions(&control_plane, "operators", "node-agent-deployer");
    let storage = TestNamespace::new_without_permissions(&control_plane, "storage", SERVICE_ACCOUNT);
    namespace.create_object(&build_daemon_set("named"));
    storage
        .create_object(&merge_json(build_foreign_daemon_set("engine"), build_pod_patch(json!({"hostNetwork": true}))));
    for (test_namespace, name) in [(&namespace, "named"), (&storage, "engine")] {
        test_namespace.wait_for_object("DaemonSet", name, "has a pod", |object| object["status"]["numberReady"] == 1);
    }
    storage.enforce_baseline_pod_security();
    namespace.write_objects("manifests.yaml", &[build_config_map("settings")]);
    let targets =
        "- {kind: DaemonSet, name: named}\n- {kind: DaemonSet, namespace: storage, selector: component=engine}";
    fs::write(namespace.directory.join("targets.yaml"), targets).unwrap();
    build_propagator_command("package --bundle")
        .arg(EXAMPLE_SOURCE_PATH)
        .args("--manifests manifests.yaml --image example.com/sidecar:1 --out v1 -- --targets targets.yaml".split(' '))
        .current_dir(&namespace.directory)
        .run_to_completion()
        .assert_exit_code(0);
    let bundle = Bundle::from_directory(&namespace.directory.join("v1"));
    let (release, mut command) = namespace.install_bundle(&bundle, "1.0.0", None);
    namespace.create_csv(&release, bundle.get_flag_value("--cluster-owner"));
    namespace.configure_release(&release, &json!({"tolerations": [build_no_schedule_toleration()]}));
    let sidecar = command.spawn_sidecar().wait_until_ready();
    namespace.wait_for_pods("named", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    sidecar.wait_for_log("violates PodSecurity");
    assert_eq!(get_uid_and_generation(&storage.get_object("DaemonSet", "engine")).1, 1);
    namespace.assert_no_forbidden_requests("node-agent-deployer");
}
