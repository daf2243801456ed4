use std::{fs, path::Path, process::Command};

use crate::{
    fixtures::*,
    harness::{
        bundle::{Bundle, EXAMPLE_SOURCE_PATH},
        installation::build_csv_crd,
        olm::build_subscription_crd,
        program::build_propagator_command,
    },
};

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

/// Builds one manifest for each case that requires a separate permission.
fn build_manifests(version: usize) -> Vec<Value> {
    let build_rbac_object = |kind: &str, name: &str, fields: Value| {
        merge_json(
            json!({"apiVersion": format!("{RBAC_API_GROUP}/v1"), "kind": kind, "metadata": {"name": name}}),
            fields,
        )
    };
    let rules =
        json!({"rules": [{"apiGroups": [""], "resources": ["persistentvolumes", "endpoints"], "verbs": ["get"]}]});
    let build_binding = |kind: &str, name: &str| json!({"roleRef": {"apiGroup": RBAC_API_GROUP, "kind": kind, "name": name}, "subjects": [{"kind": "ServiceAccount", "name": "agent", "namespace": "${DEPLOYER_NAMESPACE}"}]});
    let labels = json!({"version": version.to_string()});
    let mut objects = vec![
        add_replace_annotation(merge_json(
            build_daemon_set("agent"),
            json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
        )),
        add_replace_annotation(merge_json(
            build_csi_driver("agent.example.com"),
            json!({"spec": {"attachRequired": version == 1}}),
        )),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}, "stringData": {"a": "b"}}),
        merge_json(build_config_map("elsewhere"), json!({"metadata": {"namespace": "default"}})),
        build_rbac_object("ClusterRole", "agent", rules.clone()),
        build_rbac_object("Role", "agent", rules),
        build_rbac_object("ClusterRoleBinding", "agent", build_binding("ClusterRole", "agent")),
        add_replace_annotation(build_rbac_object(
            "RoleBinding",
            "agent",
            if version == 1 { build_binding("Role", "agent") } else { build_binding("ClusterRole", "agent") },
        )),
    ];
    if version == 1 {
        objects.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "dropped"}}));
    }
    objects
}

fn package_bundle(namespace: &TestNamespace<'_>, version: usize) -> Bundle {
    namespace.write_objects("manifests.yaml", &build_manifests(version));
    fs::write(namespace.directory.join("targets.yaml"), "- {kind: StatefulSet, name: foreign}").unwrap();
    let previous = if version == 1 { "" } else { "--previous v1" };
    let command_line = format!(
        "--manifests manifests.yaml --image example.com/sidecar:{version} --version {version}.0.0 --out v{version} {previous} -- --targets targets.yaml"
    );
    build_propagator_command("package --bundle")
        .arg(EXAMPLE_SOURCE_PATH)
        .args(command_line.split_whitespace())
        .current_dir(&namespace.directory)
        .run_to_completion()
        .assert_exit_code(0);
    build_propagator_command(&format!("check v{version} {previous}"))
        .current_dir(&namespace.directory)
        .run_to_completion()
        .assert_exit_code(0);
    Bundle::from_directory(&namespace.directory.join(format!("v{version}")))
}

#[test]
fn the_generated_permissions_allow_install_repair_ownership_transfer_replace_and_prune() {
    let control_plane = ControlPlane::start_with_nodes(&[build_subscription_crd(), build_csv_crd()]);
    let namespace = TestNamespace::new_without_permissions(&control_plane, "operators", "node-agent-deployer");
    let config = json!({"tolerations": [build_no_schedule_toleration()]});
    namespace.create_object(&build_workload("StatefulSet", "foreign"));
    let [v1, v2] = [1, 2].map(|version| package_bundle(&namespace, version));
    let start_sidecar = |mut command: Command| command.spawn_sidecar().wait_until_ready();

    let (old, command) = namespace.install_bundle(&v1, "1.0.0", None);
    namespace.create_csv(&old, v1.get_flag_value("--cluster-owner"));
    namespace.configure_release(&old, &config);
    let old_sidecar = start_sidecar(command);
    assert_eq!(old_sidecar.get_metric("objects_out_of_sync"), 0);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.wait_for_tolerations("StatefulSet", "foreign", &[build_no_schedule_toleration()]);
    for object in build_manifests(1).iter().filter(|object| object.get_namespace().is_none()) {
        namespace.delete_object(object.get_kind(), object.get_name());
        namespace.wait_for_object(object.get_kind(), object.get_name(), "is recreated", |_| true);
    }
    let role = namespace.create_object(
        &json!({"apiVersion": format!("{RBAC_API_GROUP}/v1"), "kind": "ClusterRole", "metadata": {"name": "olm-made"}}),
    );
    namespace.merge_patch_object(
        "CSIDriver",
        "agent.example.com",
        json!({"metadata": {"ownerReferences": [build_owner_reference(&role)]}}),
    );
    namespace
        .wait_for_object("CSIDriver", "agent.example.com", "has no owner", |object| get_owner_names(object).is_empty());

    let (new, command) = namespace.install_bundle(&v2, "2.0.0", None);
    namespace.create_csv(&new, v2.get_flag_value("--cluster-owner"));
    namespace.begin_upgrade(&old, &new);
    let new_sidecar = start_sidecar(command);
    assert_eq!(new_sidecar.get_metric("objects_out_of_sync"), 0);
    assert_eq!(new_sidecar.get_log().matches("an immutable field changed").count(), 3);
    namespace.wait_for_deletion("ServiceAccount", "dropped");
    drop(old_sidecar);
    namespace.delete_csv(&old);
    namespace.finish_upgrade(&old, &new, &config);

    let (renamed, command) = namespace.install_bundle(&v2, "3.0.0", Some("node-agent-deployer-3"));
    namespace.create_csv(&renamed, v2.get_flag_value("--cluster-owner"));
    namespace.begin_upgrade(&new, &renamed);
    let _renamed_sidecar = start_sidecar(command);
    new_sidecar.wait_for_log("is claimed by the newer deployer");
    namespace.finish_upgrade(&new, &renamed, &config);
    namespace.delete_csv(&new);
    let is_ownership_transferred = |object: &Value| {
        let deployers =
            object.get_metadata("ownerReferences").as_items().iter().filter(|owner| owner.get_kind() == "Deployment");
        deployers.map(|owner| owner["name"].as_text()).eq([&renamed.deployment_name])
    };
    namespace.wait_for_object("DaemonSet", "agent", "has only the new deployer", is_ownership_transferred);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.assert_no_forbidden_requests("node-agent-deployer");
}

#[test]
fn the_example_bundle_pods_pass_pod_security_restricted() {
    let namespace = TestNamespace::new();
    namespace.merge_patch_object(
        "Namespace",
        &namespace.name,
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    );
    let bundle = Bundle::from_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("bundle"));
    let agent = crate::harness::parse_yaml(include_str!("../../examples/node-agent/manifests/daemonset.yaml"));
    let dry_run_pod = |spec: &Value| {
        let pod = json!({"metadata": {"name": "pod"}, "spec": spec});
        namespace.get_admin_client().send_json(
            "POST",
            &format!("{}?dryRun=All&fieldValidation=Strict", namespace.build_object_path("Pod", "")),
            "application/json",
            &pod,
        )
    };
    wait_until("Pod Security is enforced", || dry_run_pod(get_pod_spec(&build_daemon_set("lax"))).0 == 403);
    for spec in [&bundle.get_deployment()["spec"]["template"]["spec"], get_pod_spec(&agent)] {
        let (code, response) = dry_run_pod(spec);
        assert_eq!(code, 201, "{response}");
    }
}
