//! `tolerate` on clusters that serve MutatingAdmissionPolicy.

use std::fs;

use super::*;
use crate::harness::{program::build_isolated_command, tools::ensure_tool};

#[test]
fn a_policy_causes_one_rollout_for_editing_owners_and_is_deleted_for_a_recreating_owner() {
    run_with_each_owner(get_control_plane_with_policies(), |test_namespace, owner, strategy| {
        let (uid, _) = get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine"));
        let output = test_namespace
            .build_admin_command(&format!("tolerate ds/engine --toleration {NO_SCHEDULE_TOLERATION} --verify-for 5s"))
            .run_to_completion();
        if strategy == RevertStrategy::DeleteAndCreate {
            output
                .assert_exit_code(1)
                .assert_output_contains("deletes and recreates the object")
                .assert_output_contains("ConfigMap settings")
                .assert_output_contains("deleted, with its binding");
            assert_eq!(list_policies(test_namespace), NO_OBJECTS);
            let stable_object =
                test_namespace.wait_for_tolerations("DaemonSet", "engine", &[build_exists_toleration("owners")]);
            owner.wait_for_reconciles(1);
            assert_eq!(
                get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")),
                get_uid_and_generation(&stable_object)
            );
            return;
        }
        output
            .assert_exit_code(0)
            .assert_output_contains("created, with its binding: adds keep-out=yes:NoSchedule")
            .assert_output_contains("engine added");
        owner.wait_for_reconciles(1);
        test_namespace.wait_for_pods("engine", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
        assert_eq!(
            (get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")), owner.get_rejection_count()),
            ((uid.clone(), 2), 0)
        );

        test_namespace
            .build_admin_command("tolerate ds/engine --toleration keep-out- --force")
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("deleted, with its binding");
        assert_eq!(list_policies(test_namespace), NO_OBJECTS);
        owner.set_desired_tolerations(json!([build_exists_toleration("changed")]));
        let engine = test_namespace.wait_for_tolerations("DaemonSet", "engine", &[build_exists_toleration("changed")]);
        assert_eq!((get_uid_and_generation(&engine), owner.get_rejection_count()), ((uid, 4), 0));
    });
}

#[test]
fn without_a_policy_a_reverting_owner_is_reported_with_exit_code_1() {
    run_with_each_owner(ControlPlane::get_shared_instance(), |test_namespace, _owner, strategy| {
        let output = test_namespace
            .build_command(&format!("tolerate ds/engine --toleration {NO_SCHEDULE_TOLERATION} --verify-for 5s"))
            .run_to_completion();
        let output = output.assert_output_contains("no policy enforces the patch (the cluster does not serve");
        // An unforced apply fails with a conflict instead of reverting the patch, and the warning reports the conflict.
        if strategy == RevertStrategy::UnforcedApply {
            output.assert_exit_code(0).assert_output_contains("fail on a conflict");
        } else {
            output.assert_exit_code(1).assert_output_contains("its owner, ConfigMap settings, has reverted the change");
        }
    });
}

#[test]
fn a_revert_is_detected_by_default_and_throughout_a_wait() {
    let test_namespace = TestNamespace::new();
    let owner = FakeOperator::start_reconciler(
        &test_namespace,
        &prepare_owned_daemon_set(&test_namespace, "engine"),
        RevertStrategy::Update,
        FAST_RECONCILE_INTERVAL,
    );
    test_namespace
        .build_command("tolerate ds/engine --toleration a")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("has reverted");
    test_namespace
        .build_admin_command(&format!("tolerate ds/engine --toleration {NO_SCHEDULE_TOLERATION} --wait"))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("has reverted");
    drop(owner);

    let command_line = format!(
        "tolerate ds/engine --toleration {NO_SCHEDULE_TOLERATION} --verify-for 1ms --wait --node {NO_EXECUTE_NODE}"
    );
    thread::scope(|scope| {
        let wait_thread = scope.spawn(|| test_namespace.build_admin_command(&command_line).run_to_completion());
        test_namespace.wait_for_pods("engine", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
        wait_for_quiet_period();
        test_namespace.merge_patch_object("DaemonSet", "engine", build_pod_patch(json!({"tolerations": null})));
        wait_thread
            .join()
            .unwrap()
            .assert_exit_code(1)
            .assert_output_contains("has reverted")
            .assert_output_excludes("timed out after");
    });
}

/// Runs `helm upgrade --install` on a chart whose DaemonSet tolerates the space-separated `keys`.
pub fn run_helm_upgrade(test_namespace: &TestNamespace<'_>, keys: &str) -> CommandOutput {
    fs::create_dir_all(test_namespace.directory.join("chart/templates")).unwrap();
    fs::write(test_namespace.directory.join("chart/Chart.yaml"), "{apiVersion: v2, name: chart, version: 1.0.0}")
        .unwrap();
    let tolerations: Vec<_> = keys.split_whitespace().map(build_exists_toleration).collect();
    let list = if tolerations.is_empty() { None } else { Some(tolerations) };
    let engine = merge_json(build_daemon_set("engine"), build_pod_patch(json!({"tolerations": list})));
    fs::write(test_namespace.directory.join("chart/templates/engine.yaml"), format!("{engine:#}")).unwrap();
    test_namespace
        .with_admin_kubeconfig(build_isolated_command(ensure_tool("helm")))
        .args(["upgrade", "--install", "release", "chart"])
        .run_to_completion()
}

#[test]
fn helm_upgrades_retain_the_toleration_and_succeed_after_removal() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let tolerate = |arguments: &str| {
        test_namespace
            .build_admin_command(&format!("tolerate ds/engine --verify-for 1ms {arguments}"))
            .run_to_completion()
            .assert_exit_code(0)
    };
    let get_engine_tolerations = || get_tolerations(&test_namespace.get_object("DaemonSet", "engine")).to_vec();
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    tolerate("--toleration ours").assert_output_excludes("helm upgrade");
    for key in ["first", "second"] {
        run_helm_upgrade(&test_namespace, key).assert_exit_code(0);
        assert_eq!(get_engine_tolerations(), [build_exists_toleration(key), build_exists_toleration("ours")]);
    }
    tolerate("--toleration ours-").assert_output_contains("removed ours");
    assert_eq!(get_toleration_managers(&test_namespace.get_object("DaemonSet", "engine")), ["helm"]);
    run_helm_upgrade(&test_namespace, "third").assert_exit_code(0);
    assert_eq!(get_engine_tolerations(), [build_exists_toleration("third")]);

    // A patch, such as a previous release wrote, no longer conflicts with Helm once a policy adds the same toleration.
    tolerate("--toleration ours --no-policy").assert_output_contains("helm upgrade");
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
    run_helm_upgrade(&test_namespace, "third").assert_exit_code(1).assert_output_contains("conflict");
    // With no patch to write, only the default `--verify-for` period covers the second that the API server takes to
    // load a policy.
    test_namespace.build_admin_command("tolerate ds/engine --toleration ours").run_to_completion().assert_exit_code(0);
    run_helm_upgrade(&test_namespace, "fourth").assert_exit_code(0);
    assert_eq!(get_engine_tolerations(), [build_exists_toleration("fourth"), build_exists_toleration("ours")]);
    // Helm is the field manager of the list, but the policy added the toleration, so `tolerate` can remove the
    // toleration.
    tolerate("--toleration ours-").assert_output_contains("removed ours");
}

#[test]
fn without_a_policy_a_helm_release_causes_a_warning_and_upgrades_succeed_after_removal() {
    let test_namespace = TestNamespace::new();
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    let tolerate = |arguments: &str| {
        test_namespace
            .build_command(&format!("tolerate ds/engine --verify-for 1ms {arguments}"))
            .run_to_completion()
            .assert_exit_code(0)
    };
    tolerate("--toleration ours")
        .assert_output_contains("Helm release release")
        .assert_output_contains("the next helm upgrade can fail");
    tolerate("--toleration ours-");
    run_helm_upgrade(&test_namespace, "second").assert_exit_code(0);
    assert_eq!(get_tolerations(&test_namespace.get_object("DaemonSet", "engine")), [build_exists_toleration("second")]);
}

#[test]
fn only_entries_added_by_a_policy_are_removed_and_only_for_the_full_selection() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let tolerate = |arguments: &str| {
        test_namespace.build_admin_command(&format!("tolerate {arguments} --verify-for 1ms")).run_to_completion()
    };
    test_namespace.create_object(&build_foreign_daemon_set("early"));
    tolerate("ds -l component=none --toleration a").assert_exit_code(1);
    tolerate("ds/absent --toleration a").assert_exit_code(1);
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);

    tolerate("ds -l component=engine --toleration a --toleration owners").assert_exit_code(0);
    tolerate("ds/early --toleration b").assert_exit_code(0);
    assert_eq!(
        get_tolerations(&test_namespace.create_object(&build_foreign_daemon_set("late"))),
        [build_exists_toleration("owners"), build_exists_toleration("a")]
    );
    tolerate("ds/late --toleration a-")
        .assert_exit_code(1)
        .assert_output_contains("adds a again")
        .assert_output_contains("--selector=component=engine");

    tolerate("ds -l component==engine --toleration a- --toleration b- --toleration owners-")
        .assert_exit_code(1)
        .assert_output_contains("retains owners");
    for object in test_namespace.list_objects("DaemonSet") {
        assert_eq!(get_tolerations(&object), [build_exists_toleration("owners")]);
        assert!(!object.get_metadata("annotations").to_string().contains("toleration-propagator"));
    }
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);

    tolerate("ds/late --toleration a").assert_exit_code(0);
    test_namespace.delete_object("DaemonSet", "late");
    tolerate("ds/late --toleration a-").assert_exit_code(0).assert_output_contains("deleted");
}

#[test]
fn several_policies_on_one_object_restart_no_pod_in_any_order() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let owner = FakeOperator::start_reconciler(
        &test_namespace,
        &build_foreign_daemon_set("engine"),
        RevertStrategy::Update,
        FAST_RECONCILE_INTERVAL,
    );
    for (objects, key) in [("ds/engine", "a"), ("ds --all", "b"), ("ds -l component", "c"), ("ds/engine", "d")] {
        test_namespace
            .build_admin_command(&format!("tolerate {objects} --toleration {key} --verify-for 1ms"))
            .run_to_completion()
            .assert_exit_code(0);
    }
    owner.wait_for_reconciles(3);
    let engine = test_namespace.get_object("DaemonSet", "engine");
    assert_eq!((get_tolerations(&engine).len(), get_uid_and_generation(&engine).1), (5, 5));

    drop(owner);
    let reversed: Vec<_> = get_tolerations(&engine).iter().rev().collect();
    let reordered =
        test_namespace.merge_patch_object("DaemonSet", "engine", build_pod_patch(json!({"tolerations": reversed})));
    let reverted = test_namespace.merge_patch_object(
        "DaemonSet",
        "engine",
        build_pod_patch(json!({"tolerations": [build_exists_toleration("owners")]})),
    );
    assert_eq!(get_uid_and_generation(&reverted), get_uid_and_generation(&reordered));
}

#[test]
fn concurrent_runs_lose_no_entry_of_the_policy() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    thread::scope(|scope| {
        for index in 0..6 {
            let mut command = test_namespace
                .build_admin_command(&format!("tolerate ds/engine --toleration key-{index} --verify-for 1ms"));
            scope.spawn(move || command.run_to_completion().assert_exit_code(0));
        }
    });
    test_namespace.delete_object("DaemonSet", "engine");
    assert_eq!(get_tolerations(&test_namespace.create_object(&build_foreign_daemon_set("engine"))).len(), 7);
}

#[test]
fn a_dry_run_prints_a_valid_policy_or_patches_without_writes() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let env = json!([{"name": "TOKEN", "value": "hush-hush"}]);
    let container = json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "env": env}]});
    test_namespace.create_object(&merge_json(build_foreign_daemon_set("engine"), build_pod_patch(container)));
    let run_dry_run = |arguments: &str| {
        let output = test_namespace
            .build_admin_command(&format!("tolerate ds/engine {arguments} --dry-run -o yaml"))
            .run_to_completion()
            .assert_exit_code(0);
        fs::write(test_namespace.directory.join("printed.yaml"), &output.stdout).unwrap();
        output.assert_output_excludes("hush-hush")
    };
    run_dry_run("--toleration a").assert_output_contains("kind: MutatingAdmissionPolicyBinding");
    assert!(
        list_policies(&test_namespace).is_empty()
            && get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")).1 == 1
    );
    test_namespace.build_kubectl_command("apply -f printed.yaml").run_to_completion().assert_exit_code(0);
    wait_until("the policy takes effect", || {
        get_tolerations(&test_namespace.merge_patch_object("DaemonSet", "engine", json!({})))
            .contains(&build_exists_toleration("a"))
    });

    for arguments in ["--toleration b --no-policy", "--toleration c --env LIST --start-empty"] {
        run_dry_run(arguments).assert_output_excludes("MutatingAdmissionPolicy");
        test_namespace
            .build_kubectl_command("patch ds/engine --patch-file printed.yaml")
            .run_to_completion()
            .assert_exit_code(0);
    }
    let engine = test_namespace.get_object("DaemonSet", "engine");
    assert_eq!(get_tolerations(&engine), ["owners", "a", "b"].map(build_exists_toleration));
    assert_eq!(
        parse_yaml(get_main_container(&engine)["env"].find_named_item("LIST").unwrap()["value"].as_text()),
        json!([build_exists_toleration("c")])
    );
    test_namespace
        .build_admin_command("tolerate ds/engine --toleration a- --toleration b-")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("removed a, b");
}

#[test]
fn tolerate_falls_back_to_a_patch_without_policy_permissions() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    test_namespace
        .build_command("tolerate ds/engine --toleration a")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("is missing the RBAC rule")
        .assert_output_contains("added a");
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
}

#[test]
fn no_policy_is_written_for_a_toleration_that_would_block_owner_writes() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    let group = "admissionregistration.k8s.io/v1";
    let name = test_namespace.name.as_str();
    test_namespace.create_object(&json!({"apiVersion": group, "kind": "ValidatingAdmissionPolicy", "metadata": {"name": name}, "spec": {
        "matchConstraints": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
            "resourceRules": [{"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["daemonsets"], "operations": ["UPDATE"]}]},
        "validations": [{"expression": "object.spec.template.spec.tolerations.all(t, t.key != 'banned')"}]}}));
    test_namespace.create_object(
        &json!({"apiVersion": group, "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": name},
        "spec": {"policyName": name, "validationActions": ["Deny"]}}),
    );
    let command_line = "tolerate ds/engine --toleration banned";
    wait_until("the validating policy takes effect", || {
        test_namespace
            .build_admin_command(&format!("{command_line} --no-policy --dry-run"))
            .run_to_completion()
            .exit_code
            == Some(1)
    });
    test_namespace
        .build_admin_command(command_line)
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("denied request");
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
}

#[test]
fn tolerate_causes_no_rollout_whose_pods_would_be_rejected() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    test_namespace
        .create_object(&merge_json(build_daemon_set("engine"), build_pod_patch(json!({"hostNetwork": true}))));
    test_namespace.wait_for_pods("engine", &[UNTAINTED_NODE]);
    test_namespace.wait_for_object("DaemonSet", "engine", "has currentNumberScheduled 1", |object| {
        object["status"]["currentNumberScheduled"] == 1
    });
    test_namespace.enforce_baseline_pod_security();
    let before = test_namespace.get_rollout_snapshot("engine");
    for policy_flag in ["", "--no-policy"] {
        test_namespace
            .build_admin_command(&format!("tolerate ds/engine --toleration a {policy_flag}"))
            .run_to_completion()
            .assert_exit_code(1)
            .assert_output_contains("violates PodSecurity");
    }
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
    assert_eq!(test_namespace.get_rollout_snapshot("engine"), before);
}

#[test]
fn a_toleration_forbidden_by_a_namespace_whitelist_is_added_to_no_object_in_the_namespace() {
    let [unrestricted, restricted] =
        [(); 2].map(|()| TestNamespace::from_control_plane(get_control_plane_with_policies()));
    let whitelist = json!([build_exists_toleration("owners"), build_exists_toleration("allowed")]).to_string();
    restricted.merge_patch_object(
        "Namespace",
        &restricted.name,
        build_annotation_patch("scheduler.alpha.kubernetes.io/tolerationsWhitelist", whitelist),
    );
    let build_labelled_daemon_set = |name| {
        merge_json(build_foreign_daemon_set(name), json!({"metadata": {"labels": {"group": unrestricted.name}}}))
    };
    for test_namespace in [&unrestricted, &restricted] {
        test_namespace.create_object(&build_labelled_daemon_set("engine"));
    }
    let tolerate = |arguments: &str| {
        restricted.build_admin_command(&format!("tolerate {arguments} --verify-for 1ms")).run_to_completion()
    };
    for policy_flag in ["", "--no-policy"] {
        tolerate(&format!("ds/engine --toleration other {policy_flag}"))
            .assert_exit_code(1)
            .assert_output_contains("tolerationsWhitelist does not allow other");
    }
    assert_eq!(list_policies(&restricted), NO_OBJECTS);

    let all_namespaces = format!("ds -A -l group={}", unrestricted.name);
    tolerate(&format!("{all_namespaces} --toleration allowed")).assert_exit_code(0);
    tolerate(&format!("{all_namespaces} --toleration other")).assert_exit_code(1);
    assert_eq!(
        get_tolerations(&restricted.get_object("DaemonSet", "engine")),
        ["owners", "allowed"].map(build_exists_toleration)
    );
    assert_eq!(
        get_tolerations(&unrestricted.create_object(&build_labelled_daemon_set("late"))),
        ["owners", "allowed", "other"].map(build_exists_toleration)
    );
    assert_eq!(
        get_tolerations(&restricted.create_object(&build_labelled_daemon_set("late"))),
        [build_exists_toleration("owners")]
    );
}
