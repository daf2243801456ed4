//! A workload outside the install namespace has no owner, but is pruned.

use crate::fixtures::*;

/// Installs `agent` in `other_namespace`, and then renames it in the manifests.
fn prepare_rename(namespace: &TestNamespace<'_>, other_namespace: &TestNamespace<'_>, agent: Value) {
    namespace.grant_cross_namespace_permissions("DaemonSet", &["renamed"]);
    namespace.prepare_installation(&json!({}), &[set_namespace(agent, &other_namespace.name)]);
    namespace.run_single_pass("--prune").assert_exit_code(0);
    other_namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    assert_eq!(get_owner_names(&other_namespace.get_object("DaemonSet", "agent")), [""; 0]);
    namespace.write_objects("manifests.yaml", &[set_namespace(build_daemon_set("renamed"), &other_namespace.name)]);
}

#[test]
fn a_renamed_workload_in_another_namespace_is_pruned_unless_it_has_the_keep_annotation() {
    run_cases_in_parallel([false, true], |is_retained| {
        let namespace = TestNamespace::new();
        let other_namespace = TestNamespace::new();
        namespace.grant_cross_namespace_permissions("DaemonSet", &["agent"]);
        let mut agent = build_daemon_set("agent");
        if is_retained {
            agent.set_annotation("toleration-propagator/keep", "true");
        }
        prepare_rename(&namespace, &other_namespace, agent);
        let output = namespace.run_single_pass("--prune").assert_exit_code(0);
        output.assert_output_contains(if is_retained { "is neither pruned nor uninstalled" } else { "agent pruned" });
        assert_eq!(other_namespace.find_object("DaemonSet", "agent").is_some(), is_retained);
        other_namespace.wait_for_pods("renamed", &[UNTAINTED_NODE]);
        namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    });
}

#[test]
fn a_renamed_workload_in_another_namespace_is_out_of_sync_without_permission_to_read_it() {
    let namespace = TestNamespace::new();
    let other_namespace = TestNamespace::new();
    let rule = json!({"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get", "create", "patch"]});
    let subject = json!({"kind": "ServiceAccount", "name": SERVICE_ACCOUNT, "namespace": namespace.name});
    let binding = json!({"roleRef": {"kind": "Role", "name": "previous"}, "subjects": [subject]});
    other_namespace.create_object(&build_object("Role", "previous", json!({"rules": [rule]})));
    other_namespace.create_object(&build_object("RoleBinding", "previous", binding));
    prepare_rename(&namespace, &other_namespace, build_daemon_set("agent"));
    other_namespace.delete_object("RoleBinding", "previous");

    let sidecar = namespace.start_sidecar("--prune");
    sidecar.wait_for_out_of_sync_count(1);
    namespace.wait_for_event(&format!("DaemonSet.apps/{}/agent", other_namespace.name));
    assert!(other_namespace.find_object("DaemonSet", "agent").is_some());
}
