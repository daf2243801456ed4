//! `tolerate` evaluates the impact of a change before it writes an object or a policy.

use std::sync::Mutex;

use super::{sidecar::grant_policy_permissions, *};
use crate::node_pool::NodePool;

fn run_tolerate(test_namespace: &TestNamespace<'_>, arguments: &str) -> CommandOutput {
    let verify_flag = if arguments.contains("--dry-run") { "" } else { "--verify-for 1ms" };
    test_namespace.build_admin_command(&format!("tolerate {arguments} {verify_flag}")).run_to_completion()
}

/// Waits until the DaemonSet `name` has a pod of its current template on each of `nodes`, and its status shows them.
pub fn wait_for_rollout(pool: &NodePool, name: &str, nodes: &[&str]) {
    pool.wait_for_object("DaemonSet", name, "has completed its rollout", |object| {
        let status = &object["status"];
        status["observedGeneration"] == *object.get_metadata("generation")
            && ["updatedNumberScheduled", "numberAvailable"].iter().all(|field| status[field] == nodes.len())
    });
    pool.wait_for_pods_on_pool_nodes(name, nodes);
}

/// Creates a pool with the DaemonSet `engine`, whose pod on the node `b` is stranded by `late:NoSchedule`.
fn create_pool_with_stranded_pod(patch: impl FnOnce(&NodePool) -> Value) -> NodePool {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), patch(&pool)));
    wait_for_rollout(&pool, "engine", &["a", "b"]);
    pool.set_taints("b", "late:NoSchedule");
    pool
}

#[test]
fn a_stranded_pod_blocks_an_addition_until_it_is_forced() {
    let pool = create_pool_with_stranded_pod(|_| json!({}));
    let before = pool.get_rollout_snapshot("engine");
    let loss = format!("lost on 1 node ({})", pool.get_node_name("b"));
    for flags in ["", "--no-policy", "--dry-run"] {
        run_tolerate(&pool, &format!("ds/engine --toleration other {flags}"))
            .assert_exit_code(1)
            .assert_output_contains(&loss)
            .assert_output_contains("--force");
    }
    let preview = run_tolerate(&pool, "ds/engine --toleration other --dry-run --force").assert_exit_code(0);
    for line in [loss.clone(), format!("restarted on 1 node ({})", pool.get_node_name("a"))] {
        assert!(preview.stdout.contains(&format!("/engine: {line}")), "{}", preview.stdout);
    }
    assert_eq!((pool.get_rollout_snapshot("engine"), list_policies(&pool)), (before, Vec::new()));

    run_tolerate(&pool, "ds/engine --toleration other --force").assert_exit_code(0).assert_output_contains(&loss);
    pool.wait_for_pods_on_pool_nodes("engine", &["a"]);
}

#[test]
fn a_blocked_object_blocks_every_object_under_a_policy_and_only_itself_under_a_patch() {
    let pool = create_pool_with_stranded_pod(|_| json!({}));
    pool.create_object(&pool.build_daemon_set("another", &json!([])));
    let get_toleration_counts =
        || ["another", "engine"].map(|name| get_tolerations(&pool.get_object("DaemonSet", name)).len());
    run_tolerate(&pool, "ds --all --toleration other").assert_exit_code(1).assert_output_contains("nothing is written");
    assert_eq!((get_toleration_counts(), list_policies(&pool)), ([0, 0], Vec::new()));
    // The ServiceAccount may not write policies.
    pool.build_command("tolerate ds --all --toleration other").run_to_completion().assert_exit_code(1);
    assert_eq!(get_toleration_counts(), [1, 0]);
}

#[test]
fn a_removal_that_evicts_a_pod_names_the_node_and_retains_the_policy() {
    let pool = NodePool::new(&[("a", ""), ("b", "key=x:NoExecute")]);
    pool.create_object(&pool.build_daemon_set("engine", &json!([])));
    run_tolerate(&pool, "ds/engine --toleration key").assert_exit_code(0);
    wait_for_rollout(&pool, "engine", &["a", "b"]);
    let before = (pool.get_rollout_snapshot("engine"), list_policies(&pool).len());
    for flags in ["", "--dry-run"] {
        run_tolerate(&pool, &format!("ds/engine --toleration key- {flags}"))
            .assert_exit_code(1)
            .assert_output_contains(&format!("lost on 1 node ({})", pool.get_node_name("b")));
    }
    assert_eq!((pool.get_rollout_snapshot("engine"), list_policies(&pool).len()), before);
    run_tolerate(&pool, "ds/engine --toleration key- --force").assert_exit_code(0);
    pool.wait_for_pods_on_pool_nodes("engine", &["a"]);
}

#[test]
fn a_pod_that_would_stay_pending_blocks_an_addition() {
    let pool = NodePool::new(&[("a", ""), ("b", "key:NoSchedule")]);
    let port = json!({"containerPort": 9100, "hostPort": 9100});
    let container = build_pod_patch(json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "ports": [port]}]}));
    let exporter = pool.build_daemon_set("exporter", &json!([build_exists_toleration("key")]));
    let exporter = merge_json(exporter, build_pod_patch(json!({"nodeSelector": {"name": "b"}})));
    pool.create_object(&merge_json(exporter, container.clone()));
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), container));
    wait_for_rollout(&pool, "exporter", &["b"]);
    wait_for_rollout(&pool, "engine", &["a"]);
    run_tolerate(&pool, "ds/engine --toleration key")
        .assert_exit_code(1)
        .assert_output_contains(&format!("unschedulable on 1 node ({})", pool.get_node_name("b")));
    assert_eq!(get_tolerations(&pool.get_object("DaemonSet", "engine")), NO_OBJECTS);
}

#[test]
fn an_edit_of_an_owners_setting_is_evaluated_for_its_daemon_sets() {
    let pool = create_pool_with_stranded_pod(|pool| {
        let settings = pool.create_object(&build_config_map("settings"));
        json!({"metadata": {"ownerReferences": [build_owner_reference(&settings)]}})
    });
    let before = pool.get_object("ConfigMap", "settings");
    run_tolerate(&pool, "cm/settings --key list --start-empty --toleration other")
        .assert_exit_code(1)
        .assert_output_contains(&format!("/engine: lost on 1 node ({})", pool.get_node_name("b")));
    assert_eq!(pool.get_object("ConfigMap", "settings"), before);

    run_tolerate(&pool, "cm/settings --key list --start-empty --toleration late").assert_exit_code(0);
    let propagated = build_pod_patch(json!({"tolerations": [build_exists_toleration("late")]}));
    pool.merge_patch_object("DaemonSet", "engine", propagated);
    wait_for_rollout(&pool, "engine", &["a", "b"]);
    run_tolerate(&pool, "cm/settings --key list --toleration late-")
        .assert_exit_code(1)
        .assert_output_contains("the new template does not tolerate late:NoSchedule");
}

#[test]
fn rejected_pods_block_every_write_to_any_workload_of_the_namespace() {
    let pool = NodePool::new(&[("a", "")]);
    pool.create_object(&pool.build_daemon_set("admitted", &json!([])));
    let host_network = build_pod_patch(json!({"hostNetwork": true}));
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), host_network));
    run_tolerate(&pool, "ds --all --toleration first").assert_exit_code(0);
    wait_for_rollout(&pool, "engine", &["a"]);
    pool.enforce_baseline_pod_security();
    let get_policy_specs = || list_policies(&pool).iter().map(|policy| policy["spec"].clone()).collect::<Vec<_>>();
    let before = (pool.get_rollout_snapshot("engine"), get_policy_specs());
    for toleration in ["second", "first-"] {
        run_tolerate(&pool, &format!("ds --all --toleration {toleration}"))
            .assert_exit_code(1)
            .assert_output_contains("violates PodSecurity");
    }
    assert_eq!((pool.get_rollout_snapshot("engine"), get_policy_specs()), before);

    pool.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("second")]}));
    fs::write(pool.directory.join("targets.yaml"), "- {kind: DaemonSet, name: '*'}").unwrap();
    pool.build_admin_command("run --once --deployment deployer --targets targets.yaml")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("violates PodSecurity");
    pool.merge_patch_object("DaemonSet", "engine", build_annotation_patch("written-by", "owner"));
    assert_eq!(pool.get_rollout_snapshot("engine"), before.0);
}

#[test]
fn a_toleration_is_inserted_before_a_time_limit_or_else_the_exit_code_is_1() {
    let limited = json!({"key": "m", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 4});
    for flags in ["", "--no-policy"] {
        let pool = NodePool::new(&[("a", "")]);
        pool.create_object(&pool.build_daemon_set("engine", &json!([limited])));
        wait_for_rollout(&pool, "engine", &["a"]);
        for _ in 0..2 {
            run_tolerate(&pool, &format!("ds/engine --toleration m:NoExecute {flags}"))
                .assert_exit_code(1)
                .assert_output_contains("remove tolerationSeconds from the earlier entry");
        }
        run_tolerate(&pool, &format!("ds/engine --toleration m=x:NoExecute {flags}")).assert_exit_code(0);
        let engine = pool.get_object("DaemonSet", "engine");
        let unlimited = json!({"key": "m", "operator": "Equal", "value": "x", "effect": "NoExecute"});
        assert_eq!(get_tolerations(&engine), [unlimited, limited.clone()]);
    }
}

#[test]
fn under_on_delete_the_exit_code_is_1_until_the_pod_is_replaced() {
    let pool = NodePool::new(&[("a", "")]);
    let on_delete = json!({"spec": {"updateStrategy": {"type": "OnDelete"}}});
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), on_delete));
    wait_for_rollout(&pool, "engine", &["a"]);
    let pod_name = pool.list_objects("Pod")[0].get_name().to_owned();
    for flags in ["--dry-run", "", ""] {
        run_tolerate(&pool, &format!("ds/engine --toleration m {flags}"))
            .assert_exit_code(1)
            .assert_output_contains(&format!("delete the pod {pod_name}"));
    }
    pool.delete_object("Pod", &pod_name);
    wait_for_rollout(&pool, "engine", &["a"]);
    run_tolerate(&pool, "ds/engine --toleration m").assert_exit_code(0).assert_output_contains("unchanged");
}

#[test]
fn under_on_delete_a_removal_that_strands_a_pod_needs_force_and_names_the_pod() {
    let pool = NodePool::new(&[("a", "gpu:NoSchedule")]);
    let on_delete = json!({"spec": {"updateStrategy": {"type": "OnDelete"}}});
    pool.create_object(&merge_json(pool.build_daemon_set("engine", &json!([])), on_delete));
    run_tolerate(&pool, "ds/engine --toleration gpu:NoSchedule").assert_exit_code(0);
    wait_for_rollout(&pool, "engine", &["a"]);
    let instruction = format!("delete the pod {}", pool.list_objects("Pod")[0].get_name());
    for (flags, expected_exit_code, expected_count) in [("", 1, 1), ("--force", 0, 0)] {
        run_tolerate(&pool, &format!("ds/engine --toleration gpu- {flags}"))
            .assert_exit_code(expected_exit_code)
            .assert_output_contains(&instruction);
        let daemon_set = pool.get_object("DaemonSet", "engine");
        assert_eq!(daemon_set["spec"]["template"]["spec"]["tolerations"].as_items().len(), expected_count);
    }
}

#[test]
fn a_workload_that_tolerates_every_taint_is_changed_by_neither_an_addition_nor_a_removal() {
    // A policy for all namespaces would affect the other tests of a shared control plane.
    let options = ControlPlaneOptions { api_server_flags: &ADMISSION_POLICY_FLAGS, ..ControlPlaneOptions::default() };
    let control_plane = ControlPlane::start_with_options(&options).with_default_nodes();
    let test_namespace = TestNamespace::from_control_plane(&control_plane);
    let owner_list = build_pod_patch(json!({"tolerations": [{"operator": "Exists"}]}));
    test_namespace.create_object(&merge_json(build_daemon_set("universal"), owner_list.clone()));
    test_namespace.create_object(&build_daemon_set("engine"));
    for flags in ["", "--no-policy"] {
        for (toleration, expected_count) in [("m", 1), ("m-", 0)] {
            run_tolerate(&test_namespace, &format!("ds --all -A --toleration {toleration} {flags}"))
                .assert_exit_code(0)
                .assert_output_contains("/universal unchanged");
            assert_eq!(get_tolerations(&test_namespace.get_object("DaemonSet", "engine")).len(), expected_count);
            let universal = test_namespace.merge_patch_object("DaemonSet", "universal", owner_list.clone());
            assert_eq!(get_uid_and_generation(&universal).1, 1);
        }
    }
}

#[test]
fn an_updated_policy_retains_a_redundant_entry_that_the_object_already_has() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let owner_list = build_pod_patch(json!({"tolerations": [{"operator": "Exists"}]}));
    test_namespace.create_object(&build_daemon_set("universal"));
    test_namespace.create_object(&build_daemon_set("engine"));
    run_tolerate(&test_namespace, "ds --all --toleration a").assert_exit_code(0);
    // The policy of an earlier release added its entry also to such a list.
    let stored_list = build_pod_patch(json!({"tolerations": [{"operator": "Exists"}, build_exists_toleration("a")]}));
    test_namespace.merge_patch_object("DaemonSet", "universal", stored_list);
    let before = test_namespace.get_object("DaemonSet", "universal");
    assert_eq!(get_tolerations(&before).len(), 2);
    run_tolerate(&test_namespace, "ds --all --toleration b").assert_exit_code(0).assert_output_contains("adds a, b");
    assert_eq!(test_namespace.merge_patch_object("DaemonSet", "universal", owner_list)["spec"], before["spec"]);
}

#[test]
fn a_removal_between_the_read_and_the_write_of_the_policy_is_not_lost() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    run_tolerate(&test_namespace, "ds/engine --toleration a").assert_exit_code(0);
    let removal = Mutex::new(Some(test_namespace.build_admin_command("tolerate ds/engine --toleration a-")));
    let proxy = FaultProxy::start_server(test_namespace.get_admin_client());
    proxy.set_fault_rule(move |request| {
        if request.method == "PATCH"
            && request.path.contains("/mutatingadmissionpolicies/")
            && !request.path.contains("dryRun")
            && let Some(mut command) = removal.lock().unwrap().take()
        {
            command.run_to_completion().assert_exit_code(0);
        }
        Fault::None
    });
    test_namespace
        .build_command_for_server(&proxy.url, "tolerate ds/engine --toleration b --verify-for 1ms")
        .run_to_completion()
        .assert_exit_code(0);
    let engine = test_namespace.get_object("DaemonSet", "engine");
    assert_eq!(get_tolerations(&engine), ["owners", "b"].map(build_exists_toleration));
}

#[test]
fn a_concurrent_removal_and_addition_both_apply() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    run_tolerate(&test_namespace, "ds/engine --toleration key-0").assert_exit_code(0);
    for round in 1..=5 {
        run_cases_in_parallel([format!("key-{}-", round - 1), format!("key-{round}")], |toleration| {
            run_tolerate(&test_namespace, &format!("ds/engine --toleration {toleration}"))
                .assert_exit_code(0)
                .assert_output_excludes("was not active");
        });
        let engine = test_namespace.get_object("DaemonSet", "engine");
        assert_eq!(get_tolerations(&engine), ["owners", &format!("key-{round}")].map(build_exists_toleration));
    }
}

#[test]
fn a_missing_permission_skips_its_check_with_one_warning() {
    let pool = NodePool::new(&[("a", "")]);
    for name in ["first", "second"] {
        pool.create_object(&pool.build_daemon_set(name, &json!([])));
        wait_for_rollout(&pool, name, &["a"]);
    }
    let proxy = FaultProxy::start_server(pool.get_admin_client());
    proxy.set_fault_rule(
        |request| {
            if request.path.starts_with("/api/v1/nodes") { Fault::ErrorStatus(403) } else { Fault::None }
        },
    );
    let output = pool
        .build_command_for_server(&proxy.url, "tolerate ds --all --toleration m")
        .run_to_completion()
        .assert_exit_code(0);
    assert_eq!(output.stderr.matches("not checked for nodes").count(), 1, "{}", output.stderr);
}
