//! Targets in an owner's settings, and the syntax for selecting objects and fields.

use super::*;
use crate::harness::{client::MERGE_PATCH_TYPE, control_plane::build_crd};

fn get_placement(test_namespace: &TestNamespace<'_>) -> Value {
    test_namespace.get_object("CephCluster", "rook-ceph")["spec"]["placement"].clone()
}

fn create_ceph_cluster(test_namespace: &TestNamespace<'_>, placement: &Value) -> Value {
    test_namespace.create_object(&merge_json(
        merge_json(build_ceph_cluster(), json!({"spec": null})),
        json!({"spec": {"placement": placement}}),
    ))
}

#[test]
fn an_empty_setting_is_skipped_with_suggested_flags_until_initial_entries_are_given() {
    let test_namespace = TestNamespace::new();
    let cluster = create_ceph_cluster(&test_namespace, &json!({"all": {}}));
    let defaults = json!([build_exists_toleration("default"), {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 9}]);
    let agent = merge_json(build_daemon_set("agent"), build_pod_patch(json!({"tolerations": defaults})));
    test_namespace
        .create_object(&merge_json(agent, json!({"metadata": {"ownerReferences": [build_owner_reference(&cluster)]}})));
    test_namespace
        .create_object(&merge_json(build_config_map("settings"), json!({"data": {"EMPTY": "# nothing yet\n"}})));
    let field = "cephcluster/rook-ceph --field spec.placement.all.tolerations";
    let tolerate =
        |arguments: &str| test_namespace.build_admin_command(&format!("tolerate {arguments}")).run_to_completion();

    for setting in ["cm/settings --key ABSENT", "cm/settings --key EMPTY", "ds/agent --env ABSENT"] {
        tolerate(&format!("{setting} --toleration ours"))
            .assert_exit_code(1)
            .assert_output_contains("--start-with default")
            .assert_output_contains("--start-empty");
    }
    let rejected_output = tolerate(&format!("{field} --toleration ours")).assert_exit_code(1);
    assert_eq!(test_namespace.get_object("CephCluster", "rook-ceph"), cluster);

    let suggestion = rejected_output
        .stderr
        .split("its DaemonSet agent, add ")
        .nth(1)
        .unwrap()
        .split(';')
        .next()
        .unwrap()
        .replace('\'', "");
    tolerate(&format!("{field} --toleration ours --toleration default {suggestion}")).assert_exit_code(0);
    tolerate(&format!("{field} --toleration more --toleration default-"))
        .assert_exit_code(1)
        .assert_output_contains("this initial entry");
    assert_eq!(
        get_placement(&test_namespace)["all"]["tolerations"],
        json!([defaults[0], build_exists_toleration("ours"), build_exists_toleration("more"), defaults[1]])
    );
    tolerate(&format!("{field} --toleration ours- --toleration more-")).assert_exit_code(0);
    assert_eq!(get_placement(&test_namespace), json!({"all": {}}));

    // The `--start-with` entries are retained while the list contains an admin's entry, because the list still replaces
    // the defaults.
    tolerate(&format!("{field} --toleration ours --start-with default")).assert_exit_code(0);
    let append_patch =
        json!([{"op": "add", "path": "/spec/placement/all/tolerations/-", "value": build_exists_toleration("admins")}]);
    test_namespace.json_patch_object("CephCluster", "rook-ceph", append_patch);
    tolerate(&format!("{field} --toleration ours-")).assert_exit_code(0);
    assert_eq!(
        get_placement(&test_namespace)["all"]["tolerations"],
        json!([build_exists_toleration("default"), build_exists_toleration("admins")])
    );

    tolerate("cm/settings --key EMPTY --toleration ours --start-with default").assert_exit_code(0);
    tolerate("cm/settings --key EMPTY --toleration ours-").assert_exit_code(0);
    assert_eq!(test_namespace.get_object("ConfigMap", "settings")["data"]["EMPTY"], "# nothing yet\n");
}

#[test]
fn a_list_created_by_a_previous_release_is_removed_with_the_last_entry() {
    let test_namespace = TestNamespace::new();
    let field_path = "spec.placement.all.tolerations";
    let record = json!({"entries": [{"at": field_path, "toleration": build_exists_toleration("old"), "writers": ["tolerate"]}], "created": [field_path]});
    create_ceph_cluster(&test_namespace, &json!({}));
    test_namespace.merge_patch_object(
        "CephCluster",
        "rook-ceph",
        build_annotation_patch(ADDED_ANNOTATION, record.to_string()),
    );
    let tolerate = |entry| {
        test_namespace
            .build_admin_command(&format!("tolerate cephcluster/rook-ceph --field {field_path} --toleration {entry}"))
            .run_to_completion()
    };
    tolerate("old").assert_exit_code(0);
    assert_eq!(get_placement(&test_namespace)["all"]["tolerations"], json!([build_exists_toleration("old")]));
    tolerate("old-").assert_exit_code(0);
    assert_eq!(get_placement(&test_namespace), json!({"all": {}}));
}

#[test]
fn a_field_path_supports_list_wildcards_map_wildcards_and_optional_segments() {
    let test_namespace = TestNamespace::new();
    let placement = json!({"tolerations": [build_exists_toleration("owners")]});
    let build_zone = |name: &str| merge_json(placement.clone(), json!({"name": name}));
    let original = json!({"modeA": placement, "zones": [build_zone("a"), build_zone("b")], "pools": {"p": placement, "q": placement, "enabled": true}});
    create_ceph_cluster(&test_namespace, &original);
    let tolerate = |field: &str, arguments: &str| {
        test_namespace
            .build_admin_command(&format!(
                "tolerate cephcluster/rook-ceph --field spec.placement.{field}.tolerations {arguments}"
            ))
            .run_to_completion()
    };
    tolerate("modeB", "--toleration ours").assert_exit_code(1);
    tolerate("modeB?", "--toleration ours --start-empty")
        .assert_exit_code(0)
        .assert_output_contains("unchanged")
        .assert_output_contains("matches nothing");
    test_namespace
        .build_admin_command("tolerate ds/* --toleration ours")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("ds --all");
    tolerate("zonez[*]", "--toleration ours")
        .assert_exit_code(1)
        .assert_output_contains("the object has no spec.placement.zonez");
    assert_eq!(get_placement(&test_namespace), original);

    let fields = ["modeA?", "zones[*]", "pools.*"];
    for field in fields {
        tolerate(field, "--toleration ours").assert_exit_code(0);
    }
    assert_eq!(get_placement(&test_namespace).to_string().matches("ours").count(), 5);
    let swap_zones = |test_namespace: &TestNamespace<'_>| {
        let move_patch = json!([{"op": "move", "from": "/spec/placement/zones/0", "path": "/spec/placement/zones/-"}]);
        test_namespace.json_patch_object("CephCluster", "rook-ceph", move_patch);
    };
    swap_zones(&test_namespace);
    for field in fields {
        tolerate(field, "--toleration ours-").assert_exit_code(0);
    }
    swap_zones(&test_namespace);
    assert_eq!(get_placement(&test_namespace), original);
}

#[test]
fn an_entry_is_not_removed_from_an_unnamed_item_that_may_have_moved() {
    let test_namespace = TestNamespace::new();
    let original = json!({"z": [{"tolerations": [build_exists_toleration("a")]}, {"tolerations": [build_exists_toleration("a"), build_exists_toleration("gpu")]}]});
    create_ceph_cluster(&test_namespace, &original);
    let tolerate = |entry: &str| {
        let field = "--field spec.placement.z[*].tolerations";
        test_namespace
            .build_admin_command(&format!("tolerate cephcluster/rook-ceph {field} --toleration {entry}"))
            .run_to_completion()
    };
    for entry in ["b", "c", "b-", "c-"] {
        tolerate(entry).assert_exit_code(0);
    }
    assert_eq!(get_placement(&test_namespace), original);

    tolerate("gpu").assert_exit_code(0);
    test_namespace.json_patch_object(
        "CephCluster",
        "rook-ceph",
        json!([{"op": "remove", "path": "/spec/placement/z/0"}]),
    );
    let output = tolerate("gpu-");
    assert_eq!(get_placement(&test_namespace)["z"], json!([original["z"][1]]));
    output.assert_exit_code(1).assert_output_contains("retains gpu").assert_output_contains("changed or moved");

    let entry = json!({"at": "spec.placement.z[0].tolerations", "toleration": build_exists_toleration("gpu"), "writers": ["tolerate"]});
    test_namespace.merge_patch_object(
        "CephCluster",
        "rook-ceph",
        build_annotation_patch(ADDED_ANNOTATION, json!({"entries": [entry]}).to_string()),
    );
    tolerate("gpu-").assert_exit_code(0).assert_output_contains("removed gpu");
}

#[test]
fn kind_names_resolve_as_in_kubectl_and_a_wait_on_an_owner_covers_owned_daemon_sets() {
    let test_namespace = TestNamespace::from_control_plane(get_control_plane_with_policies());
    let groups = ["operator.example.com/v1", "config.example.com/v1"];
    test_namespace.control_plane.install_crds(&groups.map(|group| build_crd("DNS", "dnses", group, "Cluster", None)));
    let dns = json!({"apiVersion": groups[0], "kind": "DNS", "metadata": {"name": "default"}, "spec": {"tolerations": [build_exists_toleration("owners")]}});
    let path = "/apis/operator.example.com/v1/dnses";
    let dns = test_namespace.get_admin_client().post_json(path, &dns);
    let tolerate = |kind: &str, extra_flags: &str| {
        test_namespace
            .build_admin_command(&format!(
                "tolerate {kind}/default --field spec.tolerations --toleration {NO_SCHEDULE_TOLERATION} {extra_flags}"
            ))
            .run_to_completion()
    };
    tolerate("dns", "")
        .assert_exit_code(2)
        .assert_output_contains("dnses.config.example.com")
        .assert_output_contains("dnses.operator.example.com");
    for kind in ["dns.operator", "DNS.operator.example.com", "dnses.v1.operator.example.com"] {
        tolerate(kind, "--dry-run").assert_exit_code(0).assert_output_contains("DNS default added");
    }
    tolerate("dns.operator", "--wait").assert_exit_code(2).assert_output_contains("--wait requires a DaemonSet");

    let agent = merge_json(
        build_foreign_daemon_set("agent"),
        json!({"metadata": {"ownerReferences": [build_owner_reference(&dns)]}}),
    );
    let owner =
        FakeOperator::start_reconciler(&test_namespace, &agent, RevertStrategy::Update, FAST_RECONCILE_INTERVAL);
    tolerate("dns.operator", "--wait --timeout 1s --verify-for 1ms")
        .assert_exit_code(1)
        .assert_output_contains("to propagate the tolerations");
    thread::scope(|scope| {
        let wait_thread = scope.spawn(|| tolerate("dns.operator", "--wait"));
        let setting = test_namespace.get_admin_client().send_json_checked(
            "PATCH",
            &format!("{path}/default"),
            MERGE_PATCH_TYPE,
            &json!({}),
        );
        owner.set_desired_tolerations(setting["spec"]["tolerations"].clone());
        wait_thread.join().unwrap().assert_exit_code(0).assert_output_contains("agent");
    });
    assert!(test_namespace.list_running_pods("agent").contains_key(NO_SCHEDULE_NODE));
}

#[test]
fn a_toleration_can_be_added_to_but_not_removed_from_a_live_pod() {
    let test_namespace = TestNamespace::new();
    let uid = test_namespace.create_object(&build_workload("Pod", "single")).get_metadata("uid").clone();
    test_namespace
        .build_admin_command("tolerate po/single --toleration storage:NoExecute")
        .run_to_completion()
        .assert_exit_code(0);
    test_namespace
        .build_admin_command("tolerate po/single --toleration storage-")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("forbids removing a toleration from a Pod");
    let pod = test_namespace.get_object("Pod", "single");
    assert!(get_tolerations(&pod).contains(&build_no_execute_toleration()) && *pod.get_metadata("uid") == uid);
}
