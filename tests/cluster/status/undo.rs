//! `tolerate --list`, and removals that need less than the arguments of the addition.

use super::{
    owners::{build_collection_path, run_with_replacing_operator},
    *,
};

fn run_tolerate(namespace: &TestNamespace<'_>, arguments: &str) -> CommandOutput {
    namespace.build_admin_command(&format!("tolerate {arguments} --verify-for 1ms")).run_to_completion()
}

fn count_policies(namespace: &TestNamespace<'_>) -> usize {
    let policies = namespace
        .get_admin_client()
        .list_objects("/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicies");
    policies.iter().filter(|policy| policy.get_name().contains(&format!("-{}-", namespace.name))).count()
}

#[test]
fn the_listed_commands_undo_policies_patches_and_settings() {
    let pool = NodePool::new(&[("plain", ""), ("storage", "storage=a:NoSchedule")]);
    let own = json!([build_exists_toleration("own")]);
    pool.create_object(&pool.build_daemon_set("admitted", &own));
    pool.create_object(&pool.build_daemon_set("patched", &Value::Null));
    pool.create_object(&build_config_map("settings"));
    pool.create_object(&merge_json(build_workload("Deployment", "operator"), json!({"spec": {"replicas": 0}})));
    run_with_replacing_operator(&pool, &json!({}), &[("owned", own.clone())], || {
        let list_contents = || {
            let mut objects = ["DaemonSet", "Deployment", "ConfigMap"].map(|kind| pool.list_objects(kind)).concat();
            objects.retain(|object| object.get_name() != "kube-root-ca.crt");
            let owner = pool.get_admin_client().list_objects(&build_collection_path(&pool, "Single")).remove(0);
            let contents = objects
                .iter()
                .map(|object| json!([get_tolerations(object), get_pod_spec(object)["containers"], object["data"]]));
            (contents.collect::<Vec<_>>(), owner["spec"]["placement"]["tolerations"].clone())
        };
        let original_contents = list_contents();
        for arguments in [
            "ds/admitted",
            "ds/patched --no-policy",
            "singles/main --field spec.placement.tolerations --start-with own",
            "deploy/operator --env TOLERATIONS --start-empty",
            "cm/settings --key tolerations --start-empty",
        ] {
            run_tolerate(&pool, &format!("{arguments} --toleration storage=a:NoSchedule")).assert_exit_code(0);
        }
        for name in ["admitted", "patched", "owned"] {
            pool.wait_for_pods_on_pool_nodes(name, &["plain", "storage"]);
        }
        let list_entries = |flags: &str| {
            pool.build_admin_command(&format!("tolerate --list -n {} {flags}", pool.name))
                .run_to_completion()
                .assert_exit_code(0)
        };
        list_entries("")
            .assert_output_contains("spec.placement.tolerations of Single")
            .assert_output_excludes("- --force");
        let script = list_entries("--force").stdout;
        assert_eq!(script.lines().filter(|line| !line.starts_with('#')).count(), 5, "{script}");
        run_shell_script(&pool, &script);
        wait_until("every list is restored", || list_contents() == original_contents);
        assert_eq!(count_policies(&pool), 0);
        list_entries("").assert_output_contains("No toleration");
    });
    pool.build_command("tolerate --list")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("may be incomplete");
}

#[test]
fn a_removal_from_an_owned_daemon_set_prints_the_command_for_the_owner() {
    let pool = NodePool::without_policies(&[("plain", "")]);
    let own = build_exists_toleration("own");
    run_with_replacing_operator(&pool, &json!({}), &[("owned", json!([own]))], || {
        run_tolerate(&pool, "singles/main --field spec.placement.tolerations --start-with own --toleration added")
            .assert_exit_code(0);
        pool.wait_for_tolerations("DaemonSet", "owned", &[own.clone(), build_exists_toleration("added")]);
        let output = run_tolerate(&pool, "ds --all --toleration added-").assert_exit_code(1);
        run_shell_script(&pool, output.stderr.split_once(" run: ").unwrap().1);
        pool.wait_for_tolerations("DaemonSet", "owned", std::slice::from_ref(&own));
    });
}

#[test]
fn a_wider_selection_removes_the_entry_of_a_narrower_policy() {
    let pool = NodePool::new(&[("plain", "")]);
    let toleration = format!("--toleration {}", pool.name);
    for name in ["first", "second"] {
        let labels = json!({"metadata": {"labels": {"pool": pool.name, "name": name}}});
        pool.create_object(&merge_json(pool.build_daemon_set(name, &Value::Null), labels));
    }
    let all_in_pool = format!("ds -l pool={}", pool.name);
    for (narrow_selection, wide_selection) in [
        ("ds -l name=first", "ds --all".to_owned()),
        (&all_in_pool, format!("{all_in_pool} -A")),
        ("ds --all", "ds --all -A".to_owned()),
    ] {
        run_tolerate(&pool, &format!("{narrow_selection} {toleration}")).assert_exit_code(0);
        assert_eq!(count_policies(&pool), 1);
        run_tolerate(&pool, &format!("{wide_selection} {toleration}-")).assert_output_excludes("retains");
        assert_eq!(count_policies(&pool), 0, "{wide_selection}");
        assert!(pool.list_objects("DaemonSet").iter().all(|daemon_set| get_tolerations(daemon_set).is_empty()));
    }
}
