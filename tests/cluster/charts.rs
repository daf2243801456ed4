//! Helm charts and kustomize directories, from `package` to uninstall, with only the generated permissions.

use std::{collections::BTreeSet, path::Path, sync::LazyLock};

use crate::{
    fixtures::*,
    harness::{
        bundle::{Bundle, EXAMPLE_CHART_PATH, build_search_path},
        find_test_data_directory,
        installation::build_csv_crd,
        olm::build_subscription_crd,
        program::build_propagator_command,
    },
};

/// The nodes have the label `kubernetes.io/os=linux`, which the charts' node selectors require.
static CONTROL_PLANE: LazyLock<ControlPlane> = LazyLock::new(|| {
    let control_plane = ControlPlane::start_with_nodes(&[build_subscription_crd(), build_csv_crd()]);
    for node in [UNTAINTED_NODE, NO_SCHEDULE_NODE, NO_EXECUTE_NODE] {
        control_plane.admin_client.merge_patch_object(
            &format!("/api/v1/nodes/{node}"),
            &json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}}),
        );
    }
    control_plane
});

fn build_config() -> Value {
    json!({"tolerations": [build_no_schedule_toleration()], "env": [{"name": "LEVEL", "value": "debug"}]})
}

/// Runs `package` and `check`. `input` is the input flag, such as `--chart`, and the flag's path.
fn package_bundle(namespace: &TestNamespace<'_>, input: (&str, &Path), output_directory: &str, flags: &str) -> Bundle {
    let mut command = build_propagator_command(&format!(
        "package --image example.com/sidecar:{output_directory} --out {output_directory} {flags} {}",
        input.0
    ));
    command
        .arg(input.1)
        .env("PATH", build_search_path(&["helm", "kubectl"]))
        .current_dir(&namespace.directory)
        .run_to_completion()
        .assert_exit_code(0);
    let previous = flags.split_once("--previous").map(|(_, rest)| format!("--previous {rest}"));
    build_propagator_command(&format!("check {output_directory} {}", previous.unwrap_or_default()))
        .current_dir(&namespace.directory)
        .run_to_completion()
        .assert_exit_code(0);
    Bundle::from_directory(&namespace.directory.join(output_directory))
}

/// Installs `bundle`, or begins an upgrade to `bundle` if the previous release `old` is given.
fn install_release(namespace: &TestNamespace<'_>, bundle: &Bundle, old: Option<&Release>) -> (Release, SidecarProcess) {
    let (release, mut sidecar_command) =
        namespace.install_bundle(bundle, bundle.get_csv()["spec"]["version"].as_text(), None);
    namespace.create_csv(&release, bundle.get_flag_value("--cluster-owner"));
    match old {
        Some(old) => namespace.begin_upgrade(old, &release),
        None => namespace.configure_release(&release, &build_config()),
    }
    let sidecar = sidecar_command.spawn_sidecar().wait_until_ready();
    wait_until("all objects are in sync", || sidecar.get_metric("objects_out_of_sync") == 0);
    (release, sidecar)
}

/// Lists the RBAC objects and webhook configurations of `bundle` and its manifests that exist on the cluster.
fn list_rbac_and_webhook_objects(namespace: &TestNamespace<'_>, bundle: &Bundle) -> BTreeSet<String> {
    let is_rbac_or_webhook = |object: &Value| {
        ["Role", "Binding", "WebhookConfiguration"].iter().any(|kind| object.get_kind().ends_with(kind))
    };
    let objects = bundle.parse_manifests().into_iter().chain(bundle.0.clone()).filter(is_rbac_or_webhook);
    let live = objects.filter(|object| namespace.find_object(object.get_kind(), object.get_name()).is_some());
    live.map(|object| format!("{} {}", object.get_kind(), object.get_name())).collect()
}

fn uninstall_release(namespace: &TestNamespace<'_>, bundle: &Bundle, release: &Release) {
    assert!(list_rbac_and_webhook_objects(namespace, bundle).len() > 4);
    namespace.assert_no_forbidden_requests(&release.deployment_name);
    namespace.delete_object("Deployment", &release.deployment_name);
    namespace.delete_csv(release);
    wait_until("all roles, bindings, webhooks and pods are deleted", || {
        list_rbac_and_webhook_objects(namespace, bundle).is_empty() && namespace.list_objects("Pod").is_empty()
    });
}

fn create_package_namespace(package: &str) -> TestNamespace<'static> {
    TestNamespace::new_without_permissions(
        &CONTROL_PLANE,
        &format!("chosen-for-{package}"),
        &format!("{package}-deployer"),
    )
}

#[test]
fn a_chart_upgrade_restarts_only_changed_workloads_and_prunes_removed_objects() {
    let namespace = create_package_namespace("log-agent");
    let chart = namespace.directory.join("chart");
    crate::harness::program::build_isolated_command("/bin/cp")
        .args(["-r", EXAMPLE_CHART_PATH])
        .arg(&chart)
        .run_to_completion()
        .assert_exit_code(0);
    let cleaner_role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "log-agent-cleaner"},
        "rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["delete"]}]});
    let binding = json!({"apiVersion": cleaner_role["apiVersion"], "kind": "ClusterRoleBinding", "metadata": cleaner_role["metadata"],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": cleaner_role.get_name()},
        "subjects": [{"kind": "ServiceAccount", "name": "log-agent", "namespace": "{{ .Release.Namespace }}"}]});
    std::fs::write(chart.join("templates/cleaner.yaml"), format!("{cleaner_role}\n---\n{binding}\n")).unwrap();
    let values = "--set level=$LEVEL --env LEVEL=info";
    let first_bundle = package_bundle(&namespace, ("--chart", &chart), "v1", values);
    let (old, old_sidecar) = install_release(&namespace, &first_bundle, None);
    let pods = namespace.wait_for_pods("log-agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    let address = format!("--send-to=log-agent-collector.{}.svc:24224", namespace.name);
    assert_eq!(
        get_pod_spec(&namespace.get_object("DaemonSet", "log-agent"))["containers"][0]["args"],
        json!(["--level=debug", address])
    );
    assert!(
        namespace.list_objects("Job").is_empty()
            && namespace.find_object("ClusterRoleBinding", cleaner_role.get_name()).is_some()
    );

    std::fs::remove_file(chart.join("templates/cleaner.yaml")).unwrap();
    let flags = format!("{values} --version 1.1.0 --set collector.tag=1.1.0 --previous v1");
    let second_bundle = package_bundle(&namespace, ("--chart", &chart), "v2", &flags);
    let (new, _sidecar) = install_release(&namespace, &second_bundle, Some(&old));
    drop(old_sidecar);
    namespace.delete_csv(&old);
    namespace.finish_upgrade(&old, &new, &build_config());
    assert_eq!(
        get_pod_spec(&namespace.get_object("Deployment", "log-agent-collector"))["containers"][0]["image"],
        "example.com/log-collector:1.1.0"
    );
    namespace.wait_for_deletion("ClusterRoleBinding", cleaner_role.get_name());
    namespace.wait_for_deletion("ClusterRole", cleaner_role.get_name());
    wait_for_quiet_period();
    assert_eq!(namespace.list_running_pods("log-agent"), pods);
    uninstall_release(&namespace, &second_bundle, &new);
}

fn assert_install_and_clean_uninstall(package_name: &str, input: (&str, &str), flags: &str, daemon_set: &str) {
    let test_namespace = create_package_namespace(package_name);
    let bundle = package_bundle(
        &test_namespace,
        (input.0, &find_test_data_directory().unwrap().join("charts").join(input.1)),
        "out",
        flags,
    );
    let (release, _sidecar) = install_release(&test_namespace, &bundle, None);
    wait_until("a pod runs on the tainted node", || {
        test_namespace.list_running_pods(daemon_set).contains_key(NO_SCHEDULE_NODE)
    });
    assert_eq!(test_namespace.list_objects("Job"), NO_OBJECTS);
    for object in bundle.parse_manifests().iter().filter(|object| object.get_kind() != "Secret") {
        let live = test_namespace.get_object(object.get_kind(), object.get_name());
        let spec = &live["spec"];
        let hooks = live["webhooks"].as_items().iter().chain([&spec["conversion"]["webhook"]]);
        let references = hooks.map(|hook| &hook["clientConfig"]["service"]).chain(live["subjects"].as_items());
        for namespace in references.filter_map(|reference| reference["namespace"].as_str()) {
            assert_eq!(namespace, test_namespace.name, "{} {}", object.get_kind(), object.get_name());
        }
    }
    uninstall_release(&test_namespace, &bundle, &release);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_nfs_driver_chart_installs() {
    assert_install_and_clean_uninstall("csi-driver-nfs", ("--chart", "csi-driver-nfs"), "", "csi-nfs-node");
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_longhorn_chart_installs() {
    assert_install_and_clean_uninstall("longhorn", ("--chart", "longhorn"), "", "longhorn-manager");
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_node_feature_discovery_chart_installs() {
    let name = "node-feature-discovery";
    assert_install_and_clean_uninstall(name, ("--chart", name), "", "node-feature-discovery-worker");
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_metallb_kustomize_directory_installs() {
    assert_install_and_clean_uninstall(
        "metallb",
        ("--kustomize", "metallb/native"),
        "--name metallb --version 1.0.0",
        "speaker",
    );
}
