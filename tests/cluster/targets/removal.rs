//! Removal of a toleration that a policy, the owner or a deployer also requests.

use super::{admission::run_helm_upgrade, *};

fn run_tolerate(test_namespace: &TestNamespace<'_>, arguments: &str) -> CommandOutput {
    test_namespace.build_admin_command(&format!("tolerate {arguments} --verify-for 1ms")).run_to_completion()
}

/// Runs the `tolerate` command that the stderr of `output` suggests.
fn run_suggested_command(test_namespace: &TestNamespace<'_>, output: &CommandOutput) -> CommandOutput {
    run_tolerate(
        test_namespace,
        output.stderr.split(": toleration-propagator tolerate ").nth(1).unwrap().lines().next().unwrap(),
    )
}

fn get_engine_daemon_set(test_namespace: &TestNamespace<'_>) -> Value {
    test_namespace.get_object("DaemonSet", "engine")
}

fn has_record(object: &Value) -> bool {
    object.get_metadata("annotations").to_string().contains("toleration-propagator")
}

#[test]
fn a_removal_that_a_policy_would_revert_writes_nothing_and_the_suggested_command_succeeds() {
    assert_removal_rejection_and_fix("--all");
    assert_removal_rejection_and_fix("-A -l group=taking-back");
}

fn assert_removal_rejection_and_fix(selection: &str) {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    test_namespace.merge_patch_object("DaemonSet", "engine", json!({"metadata": {"labels": {"group": "taking-back"}}}));
    run_tolerate(&test_namespace, "ds/engine --toleration ded").assert_exit_code(0);
    run_tolerate(&test_namespace, &format!("ds {selection} --toleration ded")).assert_exit_code(0);
    let get_spec_and_annotations = |object: Value| (object["spec"].clone(), object.get_metadata("annotations").clone());
    let before = get_spec_and_annotations(get_engine_daemon_set(&test_namespace));
    let rejected_output = ["--no-policy", ""].map(|flag| {
        let output = run_tolerate(&test_namespace, &format!("ds/engine --toleration ded- {flag}"))
            .assert_exit_code(1)
            .assert_output_contains("adds ded again");
        assert_eq!(
            (
                get_toleration_managers(&get_engine_daemon_set(&test_namespace)),
                get_spec_and_annotations(get_engine_daemon_set(&test_namespace))
            ),
            (vec!["helm"], before.clone())
        );
        output
    });
    assert!(rejected_output[0].stderr.contains("omit --no-policy"));

    run_suggested_command(&test_namespace, &rejected_output[1])
        .assert_exit_code(0)
        .assert_output_contains("removed ded");
    assert_eq!(get_toleration_managers(&get_engine_daemon_set(&test_namespace)), ["helm"]);
    run_helm_upgrade(&test_namespace, "").assert_exit_code(0);
    assert_eq!(get_tolerations(&get_engine_daemon_set(&test_namespace)), NO_OBJECTS);
    test_namespace.delete_object("DaemonSet", "engine");
}

#[test]
fn removing_the_last_entry_restores_the_field_manager_of_a_patched_list() {
    let test_namespace = TestNamespace::new();
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    for entry in ["a", "b", "a-", "b-"] {
        run_tolerate(&test_namespace, &format!("ds/engine --toleration {entry}")).assert_exit_code(0);
    }
    assert_eq!(get_toleration_managers(&get_engine_daemon_set(&test_namespace)), ["helm"]);
    run_helm_upgrade(&test_namespace, "").assert_exit_code(0);
    assert_eq!(get_tolerations(&get_engine_daemon_set(&test_namespace)), NO_OBJECTS);
}

#[test]
fn a_patched_entry_later_applied_by_the_owner_is_retained() {
    let test_namespace = TestNamespace::new();
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    let add_output = run_tolerate(&test_namespace, "ds/engine --toleration ded").assert_exit_code(0);
    run_helm_upgrade(&test_namespace, "first ded").assert_exit_code(0);
    let output = run_tolerate(&test_namespace, "ds/engine --toleration ded-");
    let after = get_engine_daemon_set(&test_namespace);
    assert_eq!(get_tolerations(&after), ["first", "ded"].map(build_exists_toleration));
    assert_eq!((get_toleration_managers(&after), has_record(&after)), (vec!["helm"], false));
    output.assert_exit_code(1).assert_output_contains("retains ded: the owner set this entry");
    add_output.assert_output_contains("--forget");
}

#[test]
fn the_forget_flag_deletes_the_policy_and_the_record_and_retains_the_list() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    run_helm_upgrade(&test_namespace, "first").assert_exit_code(0);
    run_tolerate(&test_namespace, "ds/engine --toleration ded").assert_exit_code(0);
    run_helm_upgrade(&test_namespace, "first ded").assert_exit_code(0);
    let before = get_engine_daemon_set(&test_namespace);
    run_tolerate(&test_namespace, "ds/engine --toleration ded- --forget")
        .assert_exit_code(0)
        .assert_output_contains("forgot ded");
    let after = get_engine_daemon_set(&test_namespace);
    assert_eq!(
        (&after["spec"], get_toleration_managers(&after), has_record(&after)),
        (&before["spec"], vec!["helm"], false)
    );
    assert_eq!(list_policies(&test_namespace), NO_OBJECTS);
    run_tolerate(&test_namespace, "ds/engine --toleration ded --forget")
        .assert_exit_code(2)
        .assert_output_contains("trailing -");
}

#[test]
fn an_entry_added_by_a_deployer_is_reported_and_the_suggested_command_removes_the_entry() {
    for control_plane in [ControlPlane::get_shared_instance(), get_control_plane_with_policies()] {
        let test_namespace = TestNamespace::from_control_plane(control_plane);
        test_namespace.create_object(&build_foreign_daemon_set("engine"));
        test_namespace
            .configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("ded")]}));
        fs::write(test_namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: engine}").unwrap();
        test_namespace
            .build_admin_command("run --once --deployment deployer --targets targets.yaml")
            .run_to_completion()
            .assert_exit_code(0);
        let deployer = format!("the deployer {}/deployer", test_namespace.name);
        let retained_output = run_tolerate(&test_namespace, "ds/engine --toleration ded-")
            .assert_exit_code(1)
            .assert_output_contains(&deployer);
        if std::ptr::eq(control_plane, get_control_plane_with_policies()) {
            let rejected_output = run_suggested_command(&test_namespace, &retained_output)
                .assert_exit_code(1)
                .assert_output_contains("adds ded again");
            let suggestion = rejected_output.stderr.split(": kubectl ").nth(1).unwrap().lines().next().unwrap();
            test_namespace.build_kubectl_command(&suggestion.replace('\'', "")).run_to_completion().assert_exit_code(0);
            wait_until("the deleted policy is no longer applied", || {
                run_suggested_command(&test_namespace, &retained_output).exit_code == Some(0)
            });
        } else {
            run_suggested_command(&test_namespace, &retained_output)
                .assert_exit_code(0)
                .assert_output_contains("removed ded");
        }
        assert_eq!(
            (
                get_tolerations(&get_engine_daemon_set(&test_namespace)),
                has_record(&get_engine_daemon_set(&test_namespace))
            ),
            (&[build_exists_toleration("owners")][..], false)
        );
    }
}

#[test]
fn the_suggested_removal_runs_for_an_entry_with_toleration_seconds() {
    let entry = json!({"key": "ded", "value": "x", "effect": "NoExecute", "tolerationSeconds": 30});
    let test_namespace = TestNamespace::new();
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    test_namespace.configure_release(&build_first_release(), &json!({"tolerations": [entry]}));
    fs::write(test_namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: engine}").unwrap();
    test_namespace
        .build_admin_command("run --once --deployment deployer --targets targets.yaml")
        .run_to_completion()
        .assert_exit_code(0);
    let rejected = run_tolerate(&test_namespace, "ds/engine --toleration ded-").assert_exit_code(1);
    run_suggested_command(&test_namespace, &rejected)
        .assert_exit_code(0)
        .assert_output_contains("removed ded=x:NoExecute");
    assert_eq!(get_tolerations(&get_engine_daemon_set(&test_namespace)), [build_exists_toleration("owners")]);
    rejected.assert_output_contains("--toleration=ded=x:NoExecute-");
}

#[test]
fn the_suggested_removal_runs_for_an_entry_that_has_no_command_line_syntax() {
    let test_namespace = TestNamespace::new();
    test_namespace
        .create_object(&merge_json(build_config_map("settings"), json!({"data": {"list": "[{key: owners}]"}})));
    test_namespace.configure_release(&build_first_release(), &json!({}));
    // Set the toleration only on the Subscription, because the API server accepts `Gt` in a pod only with a feature
    // gate.
    test_namespace.apply_subscription(
        &json!({"tolerations": [{"key": "sla", "operator": "Gt", "value": "5", "effect": "NoSchedule"}]}),
    );
    fs::write(test_namespace.directory.join("targets.yaml"), "- {kind: ConfigMap, name: settings, key: list}").unwrap();
    test_namespace
        .build_admin_command("run --once --deployment deployer --targets targets.yaml")
        .run_to_completion()
        .assert_exit_code(0);
    let rejected = run_tolerate(&test_namespace, "cm/settings --key list --toleration sla-").assert_exit_code(1);
    run_suggested_command(&test_namespace, &rejected).assert_exit_code(0).assert_output_contains("removed sla Gt 5");
    assert_eq!(
        parse_yaml(test_namespace.get_object("ConfigMap", "settings")["data"]["list"].as_text()),
        json!([{"key": "owners"}])
    );
}
