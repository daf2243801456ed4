//! A policy excludes each object whose owner deletes and recreates the object.

use std::time::Duration;

use super::*;

/// Creates `editing-0` to `editing-{count - 1}`, whose owners revert by update.
fn start_editing_owners(test_namespace: &TestNamespace<'_>, count: usize) -> Vec<FakeOperator> {
    let start_owner = |index| {
        let daemon_set = prepare_owned_daemon_set(test_namespace, &format!("editing-{index}"));
        FakeOperator::start_reconciler(test_namespace, &daemon_set, RevertStrategy::Update, SLOW_RECONCILE_INTERVAL)
    };
    (0..count).map(start_owner).collect()
}

fn start_recreating_owner(test_namespace: &TestNamespace<'_>, name: &str, interval: Duration) -> FakeOperator {
    let daemon_set = prepare_owned_daemon_set(test_namespace, name);
    FakeOperator::start_reconciler(test_namespace, &daemon_set, RevertStrategy::DeleteAndCreate, interval)
}

/// The `except` list in the record of the namespace's only policy.
fn get_excluded_objects(test_namespace: &TestNamespace<'_>) -> Value {
    let policies = list_policies(test_namespace);
    assert_eq!(policies.len(), 2, "expected one policy and its binding");
    parse_yaml(policies[0].get_annotation("toleration-propagator/policy").unwrap())["except"].clone()
}

#[test]
fn tolerate_excludes_only_the_recreated_object_from_the_policy_and_later_runs_retain_the_exclusion() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let editing_owners = start_editing_owners(&test_namespace, 9);
    let recreating_owner = start_recreating_owner(&test_namespace, "engine", FAST_RECONCILE_INTERVAL);
    let excluded = json!([format!("{}/engine", test_namespace.name)]);
    let output = test_namespace
        .build_admin_command("tolerate ds --all --toleration a --toleration b --verify-for 5s")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("deletes and recreates the object");
    assert_eq!(get_excluded_objects(&test_namespace), excluded);
    output.assert_output_contains(&format!("except {}/engine", test_namespace.name));
    editing_owners[0].wait_for_reconciles(1);
    for index in 0..editing_owners.len() {
        let daemon_set = test_namespace.get_object("DaemonSet", &format!("editing-{index}"));
        assert_eq!(get_tolerations(&daemon_set), ["owners", "a", "b"].map(build_exists_toleration));
        assert_eq!(get_uid_and_generation(&daemon_set).1, 2);
    }
    let restored = test_namespace.wait_for_tolerations("DaemonSet", "engine", &[build_exists_toleration("owners")]);

    test_namespace.build_admin_command("tolerate ds --all --toleration a-").run_to_completion().assert_exit_code(0);
    assert_eq!(get_excluded_objects(&test_namespace), excluded);
    recreating_owner.wait_for_reconciles(2);
    assert_eq!(
        get_uid_and_generation(&test_namespace.get_object("DaemonSet", "engine")),
        get_uid_and_generation(&restored)
    );
}

#[test]
fn a_slow_recreating_owner_is_detected_after_a_fast_one() {
    for command in
        ["tolerate ds --all --toleration a --verify-for 6s", "run --once --deployment deployer --targets t.yaml"]
    {
        let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
        test_namespace
            .configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("a")]}));
        fs::write(test_namespace.directory.join("t.yaml"), "- {kind: DaemonSet, name: '*'}").unwrap();
        let _editing_owners = start_editing_owners(&test_namespace, 1);
        let _fast_owner = start_recreating_owner(&test_namespace, "fast", FAST_RECONCILE_INTERVAL);
        let _slow_owner = start_recreating_owner(&test_namespace, "slow", Duration::from_secs(1));
        test_namespace.build_admin_command(command).run_to_completion().assert_exit_code(1);
        assert_eq!(
            get_excluded_objects(&test_namespace),
            json!(["fast", "slow"].map(|name| format!("{}/{name}", test_namespace.name)))
        );
    }
}
