//! `run --targets` with owners that rewrite the target objects.

use super::*;

const TARGET_BY_NAME: &str = "- {kind: DaemonSet, name: engine}";
const TARGET_BY_LABEL: &str = "- {kind: DaemonSet, selector: component=engine}";

pub fn grant_policy_permissions(test_namespace: &TestNamespace<'_>) {
    let resources = ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"];
    let verbs = ["get", "list", "create", "patch", "delete"];
    let policy_rule = json!({"apiGroups": ["admissionregistration.k8s.io"], "resources": resources, "verbs": verbs});
    test_namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![policy_rule]);
}

pub fn configure_tolerations(test_namespace: &TestNamespace<'_>, tolerations: &[Value]) {
    test_namespace.configure_release(&build_first_release(), &json!({"tolerations": tolerations}));
}

pub fn run_targets_pass(test_namespace: &TestNamespace<'_>) -> CommandOutput {
    test_namespace.build_sidecar_command(&build_first_release(), "--once --targets targets.yaml").run_to_completion()
}

pub fn run_targets_diff(test_namespace: &TestNamespace<'_>) -> CommandOutput {
    test_namespace.build_command("diff --deployment deployer --targets targets.yaml").run_to_completion()
}

fn count_patches(test_namespace: &TestNamespace<'_>) -> usize {
    test_namespace.list_write_requests().iter().filter(|write| *write == "patch daemonsets/engine 200").count()
}

fn wait_for_retries_exhausted(test_namespace: &TestNamespace<'_>, sidecar: &SidecarProcess, owner: &FakeOperator) {
    sidecar.wait_for_log("are exhausted until the settings change");
    test_namespace.wait_for_event("its owner, ConfigMap settings,");
    wait_until("the target is counted as out of sync", || sidecar.get_metric("objects_out_of_sync") == 1);
    wait_until("the sidecar no longer patches the DaemonSet", || {
        let Some(stable_object) = test_namespace
            .find_object("DaemonSet", "engine")
            .filter(|object| get_tolerations(object) == [build_exists_toleration("owners")])
        else {
            return false;
        };
        owner.wait_for_reconciles(1);
        test_namespace
            .find_object("DaemonSet", "engine")
            .is_some_and(|object| get_uid_and_generation(&object) == get_uid_and_generation(&stable_object))
    });
    assert_eq!(sidecar.get_metric("objects_out_of_sync"), 1);
}

#[test]
fn a_policy_causes_one_rollout_for_editing_owners_and_retries_stop_for_a_recreating_owner() {
    run_with_each_owner(get_control_plane_with_policies(), |test_namespace, owner, strategy| {
        grant_policy_permissions(test_namespace);
        configure_tolerations(test_namespace, &[build_no_schedule_toleration()]);
        let (uid, _) = get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine"));
        let sidecar = start_sidecar_with_targets(test_namespace, &build_first_release(), TARGET_BY_NAME, "");
        if strategy == RevertStrategy::DeleteAndCreate {
            wait_for_retries_exhausted(test_namespace, &sidecar, owner);
            drop(sidecar);
            run_targets_pass(test_namespace).assert_exit_code(1).assert_output_contains("deletes and recreates");
            assert_eq!(list_policies(test_namespace), NO_OBJECTS);
            return;
        }
        owner.wait_for_reconciles(2);
        test_namespace.wait_for_pods("engine", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
        assert_eq!(
            (get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")), owner.get_rejection_count()),
            ((uid, 2), 0)
        );
        assert_eq!((sidecar.get_metric("objects_out_of_sync"), count_patches(test_namespace)), (0, 1));
    });
}

#[test]
fn without_a_policy_an_owner_causes_at_most_four_rollouts_until_the_settings_change() {
    run_with_each_owner(ControlPlane::get_shared_instance(), |test_namespace, owner, strategy| {
        configure_tolerations(test_namespace, &[build_no_schedule_toleration()]);
        let sidecar = start_sidecar_with_targets(test_namespace, &build_first_release(), TARGET_BY_NAME, "");
        // An unforced apply fails with a conflict instead of reverting the patch.
        if strategy == RevertStrategy::UnforcedApply {
            owner.wait_for_reconciles(2);
            assert_eq!(count_patches(test_namespace), 1);
            return;
        }
        wait_for_retries_exhausted(test_namespace, &sidecar, owner);
        drop(sidecar);
        run_targets_pass(test_namespace)
            .assert_exit_code(1)
            .assert_output_contains("are exhausted until the settings change");
        run_targets_diff(test_namespace)
            .assert_exit_code(1)
            .assert_output_contains("are exhausted until the settings change")
            .assert_output_excludes("keep-out");
        assert_eq!(count_patches(test_namespace), 4);

        // Until the owner's last rollout ends, a stranded pod on the tainted node would defer the next patch.
        test_namespace.wait_for_pods("engine", &[UNTAINTED_NODE]);
        configure_tolerations(test_namespace, &[build_no_execute_toleration()]);
        let output = run_targets_pass(test_namespace);
        assert_eq!(count_patches(test_namespace), 5, "{}", output.stderr);
    });
}

#[test]
fn restarts_do_not_reset_the_reapply_count() {
    let test_namespace = TestNamespace::new();
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    fs::write(test_namespace.directory.join("targets.yaml"), TARGET_BY_NAME).unwrap();
    for code in [0, 0, 0, 0, 1] {
        run_targets_pass(&test_namespace).assert_exit_code(code);
        test_namespace.merge_patch_object("DaemonSet", "engine", build_pod_patch(json!({"tolerations": null})));
    }
    assert_eq!(count_patches(&test_namespace), 4);
}

#[test]
fn a_single_pass_retains_no_policy_for_a_recreating_owner() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    let _owner = FakeOperator::start_reconciler(
        &test_namespace,
        &prepare_owned_daemon_set(&test_namespace, "engine"),
        RevertStrategy::DeleteAndCreate,
        FAST_RECONCILE_INTERVAL,
    );
    fs::write(test_namespace.directory.join("targets.yaml"), TARGET_BY_NAME).unwrap();
    run_targets_pass(&test_namespace).assert_exit_code(1).assert_output_contains("deletes and recreates");
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
}

#[test]
fn a_recreating_owner_does_not_remove_the_policy_for_other_objects() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    let owner = FakeOperator::start_reconciler(
        &test_namespace,
        &prepare_owned_daemon_set(&test_namespace, "engine"),
        RevertStrategy::DeleteAndCreate,
        FAST_RECONCILE_INTERVAL,
    );
    let _other = FakeOperator::start_reconciler(
        &test_namespace,
        &build_foreign_daemon_set("other"),
        RevertStrategy::Update,
        FAST_RECONCILE_INTERVAL,
    );
    let sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_LABEL, "");
    wait_for_retries_exhausted(&test_namespace, &sidecar, &owner);
    let other = test_namespace.get_object("DaemonSet", "other");
    assert_eq!(
        (get_tolerations(&other), get_uid_and_generation(&other).1),
        (&[build_exists_toleration("owners"), build_no_schedule_toleration()][..], 2)
    );
}

#[test]
fn the_policy_tracks_settings_and_targets_and_appears_in_diff() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    let owner = FakeOperator::start_reconciler(
        &test_namespace,
        &build_foreign_daemon_set("engine"),
        RevertStrategy::UnforcedApply,
        FAST_RECONCILE_INTERVAL,
    );
    fs::write(test_namespace.directory.join("targets.yaml"), TARGET_BY_LABEL).unwrap();
    run_targets_diff(&test_namespace)
        .assert_exit_code(1)
        .assert_output_contains("rendered/MutatingAdmissionPolicyBinding")
        .assert_output_contains("+        key: keep-out");
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);

    let sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_LABEL, "");
    run_targets_diff(&test_namespace).assert_exit_code(0);
    test_namespace
        .build_admin_command("status --deployment deployer")
        .run_to_completion()
        .assert_output_contains("/engine");
    assert_eq!(
        get_tolerations(&test_namespace.create_object(&build_foreign_daemon_set("late"))),
        [build_exists_toleration("owners"), build_no_schedule_toleration()]
    );

    configure_tolerations(&test_namespace, &[build_no_execute_toleration()]);
    let engine = test_namespace.wait_for_tolerations(
        "DaemonSet",
        "engine",
        &[build_exists_toleration("owners"), build_no_execute_toleration()],
    );
    assert_eq!(get_uid_and_generation(&engine).1, 3);
    test_namespace.wait_for_object(
        "DaemonSet",
        "engine",
        "has the operator as the only field manager of the tolerations",
        |object| get_toleration_managers(object) == [OPERATOR_FIELD_MANAGER],
    );
    assert_eq!(sidecar.get_metric("repairs_total"), 0);

    // A toleration that the API server rejects must not fail the owner's writes, or remove the previously added
    // toleration.
    owner.wait_for_reconciles(1);
    let rejection_count = owner.get_rejection_count();
    let invalid_tolerations = json!([{"key": "a", "effect": "Noschedule"}]);
    test_namespace.merge_patch_object(
        "Subscription",
        PACKAGE_NAME,
        json!({"spec": {"config": {"tolerations": invalid_tolerations}}}),
    );
    test_namespace.deploy_release(&build_first_release(), &json!({}));
    sidecar.wait_for_log("its pods would be rejected: spec.tolerations");
    wait_for_quiet_period();
    assert_eq!(
        (get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")), owner.get_rejection_count()),
        (get_uid_and_generation(&engine), rejection_count)
    );
    configure_tolerations(&test_namespace, &[build_no_execute_toleration()]);
    drop((sidecar, owner));

    let sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_NAME, "");
    let records: Vec<String> = list_policies(&test_namespace).iter().map(Value::to_string).collect();
    assert!(records.len() == 2 && records[0].contains("daemonset/engine"), "{records:?}");
    configure_tolerations(&test_namespace, &[]);
    test_namespace.wait_for_tolerations("DaemonSet", "engine", &[build_exists_toleration("owners")]);
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
    wait_until("all objects are in sync", || sidecar.get_metric("objects_out_of_sync") == 0);
}

#[test]
fn a_deleted_policy_is_recreated_before_any_patch() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    let _owner = FakeOperator::start_reconciler(
        &test_namespace,
        &build_foreign_daemon_set("engine"),
        RevertStrategy::Update,
        FAST_RECONCILE_INTERVAL,
    );
    let _sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_NAME, "");
    let name = list_policies(&test_namespace)[0].get_name().to_owned();
    test_namespace
        .get_admin_client()
        .delete_object(&format!("/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicies/{name}"));
    test_namespace.wait_for_object("DaemonSet", "engine", "has had the toleration removed and added again", |object| {
        get_uid_and_generation(object).1 == 4
    });
    assert_eq!(list_policies(&test_namespace).len(), 2);
}

#[test]
fn the_sidecar_falls_back_to_a_patch_without_policy_permissions() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    let sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_NAME, "");
    assert_eq!(
        get_tolerations(&test_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_no_schedule_toleration()]
    );
    assert!(list_policies(&test_namespace).is_empty() && sidecar.get_metric("objects_out_of_sync") == 0);
}

#[test]
fn wildcards_match_every_name_and_namespace_and_skip_the_deployer_and_managed_objects() {
    let test_namespace = TestNamespace::new();
    let other_namespace = TestNamespace::new();
    let build_rule = |group, resource| json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list", "watch", "patch"]});
    test_namespace.grant_rules(
        SERVICE_ACCOUNT,
        "ClusterRole",
        vec![build_rule("apps", "daemonsets"), build_rule("apps", "deployments")],
    );
    let build_labelled_daemon_set = |name| {
        merge_json(build_foreign_daemon_set(name), json!({"metadata": {"labels": {"group": test_namespace.name}}}))
    };
    test_namespace.prepare_installation(
        &json!({"tolerations": [build_no_schedule_toleration()]}),
        &[build_labelled_daemon_set("managed")],
    );
    other_namespace.create_object(&build_labelled_daemon_set("engine"));
    test_namespace.create_object(&build_workload("Deployment", "operator"));
    let targets = format!(
        "- {{kind: DaemonSet, namespace: '*', selector: group={}}}\n- {{kind: Deployment, name: '*'}}",
        test_namespace.name
    );
    fs::write(test_namespace.directory.join("targets.yaml"), targets).unwrap();
    for _ in 0..2 {
        test_namespace.run_single_pass("--targets targets.yaml").assert_exit_code(0);
    }
    assert_eq!(
        get_tolerations(&other_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_no_schedule_toleration()]
    );
    assert_eq!(get_tolerations(&test_namespace.get_object("Deployment", "operator")), [build_no_schedule_toleration()]);
}

#[test]
fn an_empty_setting_is_skipped_and_counts_as_out_of_sync() {
    let test_namespace = TestNamespace::new();
    test_namespace.grant_kind_permissions("ConfigMap", &[]);
    configure_tolerations(&test_namespace, &[build_no_schedule_toleration()]);
    test_namespace.create_object(&prepare_owned_daemon_set(&test_namespace, "engine"));
    let before = test_namespace.get_object("ConfigMap", "settings");
    let sidecar = start_sidecar_with_targets(
        &test_namespace,
        &build_first_release(),
        "- {kind: ConfigMap, name: settings, key: LIST}",
        "",
    );
    sidecar.wait_for_log(r#"its DaemonSet engine, add startWith: [{"key":"owners","operator":"Exists"}]"#);
    assert_eq!(
        (sidecar.get_metric("objects_out_of_sync"), test_namespace.get_object("ConfigMap", "settings")),
        (1, before)
    );
}

#[test]
fn a_new_deployer_takes_over_the_policy_and_a_missing_subscription_removes_no_entry() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    let owner = FakeOperator::start_reconciler(
        &test_namespace,
        &build_foreign_daemon_set("engine"),
        RevertStrategy::Update,
        FAST_RECONCILE_INTERVAL,
    );
    let mut old = Release::new("deployer-1.0.0", "1.0.0");
    let new = Release::new("deployer-2.0.0", "2.0.0");
    old.deployment_spec["template"]["spec"]["tolerations"] = json!([build_exists_toleration("old-csv")]);
    let config = json!({"tolerations": [build_no_execute_toleration()]});
    test_namespace.configure_release(&old, &config);
    let _old_sidecar = start_sidecar_with_targets(&test_namespace, &old, TARGET_BY_NAME, "");
    test_namespace.begin_upgrade(&old, &new);
    let sidecar = start_sidecar_with_targets(&test_namespace, &new, TARGET_BY_NAME, "");
    test_namespace.assert_no_writes(|| {});
    let engine = test_namespace.get_object("DaemonSet", "engine");
    assert_eq!(
        (get_tolerations(&engine), get_uid_and_generation(&engine).1),
        (&[build_exists_toleration("owners"), build_no_execute_toleration()][..], 3)
    );

    test_namespace.finish_upgrade(&old, &new, &config);
    drop(sidecar);
    test_namespace.delete_object("Subscription", PACKAGE_NAME);
    test_namespace.deploy_release(&new, &Value::Null);
    let _restarted = start_sidecar_with_targets(&test_namespace, &new, TARGET_BY_NAME, "");
    wait_for_quiet_period();
    owner.wait_for_reconciles(1);
    assert_eq!(
        get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")),
        get_uid_and_generation(&engine)
    );
}

#[test]
fn an_entry_also_requested_by_tolerate_is_retained_after_removal_from_the_sidecar_policy() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    configure_tolerations(&test_namespace, &["by-patch", "by-policy", "alone"].map(build_exists_toleration));
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    let _sidecar = start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_NAME, "");
    for arguments in ["by-patch --no-policy", "by-policy --verify-for 2s"] {
        test_namespace
            .build_admin_command(&format!("tolerate ds/engine --toleration {arguments}"))
            .run_to_completion()
            .assert_exit_code(0);
    }
    configure_tolerations(&test_namespace, &[]);
    let engine = test_namespace.wait_for_tolerations(
        "DaemonSet",
        "engine",
        &["owners", "by-patch", "by-policy"].map(build_exists_toleration),
    );
    assert_eq!(get_uid_and_generation(&engine).1, 3);
}

#[test]
fn an_uninstall_deletes_the_sidecar_policies() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    grant_policy_permissions(&test_namespace);
    let owner = test_namespace.name.as_str();
    test_namespace.grant_kind_permissions("ClusterRole", &[owner]);
    test_namespace.create_object(&build_object("ClusterRole", owner, json!({})));
    test_namespace.create_object(&merge_json(
        build_workload("Deployment", "deployer"),
        build_pod_patch(json!({"tolerations": [build_no_schedule_toleration()]})),
    ));
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    // A policy created without `--cluster-owner` gets the owner reference once the flag is set.
    drop(start_sidecar_with_targets(&test_namespace, &build_first_release(), TARGET_BY_NAME, ""));
    let uids: Vec<_> = list_policies(&test_namespace).iter().map(get_uid_and_generation).collect();
    let sidecar = start_sidecar_with_targets(
        &test_namespace,
        &build_first_release(),
        TARGET_BY_NAME,
        &format!("--cluster-owner {owner}"),
    );
    assert_eq!(
        (list_policies(&test_namespace).iter().map(get_uid_and_generation).collect::<Vec<_>>(), uids.len()),
        (uids, 2)
    );

    test_namespace.delete_object("ClusterRole", owner);
    wait_until("the policy and its binding are deleted", || list_policies(&test_namespace).is_empty());
    // The API server applies a deleted policy for up to a second longer.
    wait_until("the sidecar reports the missing cluster owner instead of recreating the policy", || {
        test_namespace.merge_patch_object("DaemonSet", "engine", build_pod_patch(json!({"tolerations": null})));
        sidecar.get_log().contains("does not exist")
    });
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
}

#[test]
fn the_remaining_installation_deletes_the_policies_of_an_uninstalled_one() {
    let test_namespaces = [(); 2].map(|()| TestNamespace::from_control_plane(get_control_plane_with_policies()));
    let owner = test_namespaces[0].name.as_str();
    let release = build_first_release().with_service_account(SERVICE_ACCOUNT);
    let [_remaining, uninstalled] = test_namespaces.each_ref().map(|test_namespace| {
        grant_policy_permissions(test_namespace);
        test_namespace.grant_kind_permissions("ClusterRole", &[owner]);
        test_namespace.create_csv(&release, Some(owner));
        test_namespace.configure_release(&release, &json!({"tolerations": [build_no_schedule_toleration()]}));
        test_namespace.create_object(&build_foreign_daemon_set("engine"));
        start_sidecar_with_targets(test_namespace, &release, TARGET_BY_NAME, &format!("--cluster-owner {owner}"))
    });
    assert_eq!(test_namespaces.each_ref().map(|test_namespace| list_policies(test_namespace).len()), [2, 2]);

    drop(uninstalled);
    test_namespaces[1].delete_csv(&release);
    wait_until("the uninstalled installation's policy is deleted", || list_policies(&test_namespaces[1]).is_empty());
    assert_eq!(list_policies(&test_namespaces[0]).len(), 2);
}
