//! Applies the printed values with `helm upgrade`.

use std::fs;

use super::*;
use crate::harness::{find_test_data_directory, parse_yaml};

fn run_helm(namespace: &TestNamespace<'_>, command_line: &str) {
    let mut helm = namespace.with_admin_kubeconfig(build_isolated_command(ensure_tool("helm")));
    helm.env("HOME", &namespace.directory)
        .args(command_line.split_whitespace())
        .run_to_completion()
        .assert_exit_code(0);
}

/// Upgrades the release `logs` with the values that `status` prints for `daemon_set`, and returns those values.
#[track_caller]
fn apply_printed_values(namespace: &TestNamespace<'_>, chart: &str, daemon_set: &str) -> Value {
    let change = get_fix_entry(namespace, daemon_set, "")["sourceChange"].take();
    assert_eq!(
        (&change["owner"], change["format"].as_text()),
        (&json!({"kind": "Helm release", "name": "logs"}), "helm-values"),
        "{change}"
    );
    fs::write(namespace.directory.join("fix.yaml"), change["content"].as_text()).unwrap();
    let force_flag = if change["content"].as_text().contains("--force-conflicts") { "--force-conflicts" } else { "" };
    run_helm(namespace, &format!("upgrade logs {chart} --no-hooks --reuse-values --values fix.yaml {force_flag}"));
    parse_yaml(change["content"].as_text())
}

/// Installs the release `logs`. The DaemonSet `agent` has a setting, `fixed` has a constant list, and `bare` has no list.
fn install_chart(pool: &NodePool) {
    let chart = pool.directory.join("chart");
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: chart, version: 1.0.0}").unwrap();
    fs::write(
        chart.join("values.yaml"),
        "{password: hunter2, revision: '1', tolerations: [], node: {tolerations: [{key: own}]}}",
    )
    .unwrap();
    for (name, tolerations) in
        [("agent", "{{ toJson .Values.node.tolerations }}"), ("fixed", "[{key: own}]"), ("bare", "")]
    {
        let line = if tolerations.is_empty() { String::new() } else { format!("      tolerations: {tolerations}\n") };
        let mut daemon_set = pool.build_daemon_set(name, &Value::Null);
        let template = daemon_set["spec"]["template"].take();
        let text = format!(
            "apiVersion: apps/v1\nkind: DaemonSet\nmetadata: {{name: {name}, labels: {{revision: 'r{{{{ .Values.revision }}}}'}}}}\n\
             spec:\n  selector: {}\n  template:\n    metadata: {}\n    spec:\n{line}      nodeSelector: {}\n      containers: {}\n",
            daemon_set["spec"]["selector"],
            template["metadata"],
            template["spec"]["nodeSelector"],
            template["spec"]["containers"]
        );
        fs::write(chart.join(format!("templates/{name}.yaml")), text).unwrap();
    }
    run_helm(pool, "install logs ./chart");
}

#[test]
fn the_printed_values_cover_the_node_and_a_patch_is_printed_only_if_it_persists_after_an_upgrade() {
    let pool = NodePool::without_policies(&[("plain", ""), ("gpu", "gpu:NoSchedule")]);
    install_chart(&pool);
    for name in ["agent", "fixed", "bare"] {
        pool.wait_for_pods_on_pool_nodes(name, &["plain"]);
    }
    join_stdout_lines(pool.build_admin_command("status ds/fixed").run_to_completion())
        .assert_output_contains("has no setting for these tolerations")
        .assert_output_contains("from 4.23 and 5.0")
        .assert_output_excludes("tolerate ");
    assert_eq!(get_fix_entry(&pool, "agent", "")["fix"], Value::Null);
    assert!(!fs::read_to_string(pool.directory.join("agent.json")).unwrap().contains("hunter2"));
    run_shell_script(&pool, get_fix_entry(&pool, "bare", "")["fix"].as_text());

    let values = apply_printed_values(&pool, "./chart --set revision=2", "agent");
    assert_eq!(
        values,
        json!({"node": {"tolerations": [{"key": "own"}, {"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}]}})
    );
    for name in ["agent", "bare"] {
        pool.wait_for_pods_on_pool_nodes(name, &["plain", "gpu"]);
        assert_eq!(count_revisions(&pool, name), 2);
    }
}

#[test]
fn the_printed_values_retain_the_entries_of_an_earlier_patch() {
    let pool = NodePool::without_policies(&[("gpu", "gpu:NoSchedule"), ("pci", "pci:NoExecute")]);
    install_chart(&pool);
    pool.build_admin_command("tolerate ds/agent --toleration pci:NoExecute").run_to_completion().assert_exit_code(0);
    pool.wait_for_pods_on_pool_nodes("agent", &["pci"]);
    apply_printed_values(&pool, "./chart", "agent");
    pool.wait_for_pods_on_pool_nodes("agent", &["gpu", "pci"]);
}

#[test]
fn values_that_would_delete_the_stranded_pod_of_another_daemon_set_are_withheld_with_the_reason() {
    let pool = NodePool::without_policies(&[("plain", ""), ("gpu", "gpu:NoSchedule")]);
    install_chart(&pool);
    let add_daemon_set = |name: &str| {
        let directory = pool.directory.join("chart/templates");
        let template = fs::read_to_string(directory.join("bare.yaml")).unwrap().replace("bare", name);
        let list = "      {{- with .Values.tolerations }}\n      tolerations: {{ toJson . }}\n      {{- end }}\n";
        fs::write(directory.join(format!("{name}.yaml")), template + list).unwrap();
        run_helm(&pool, "upgrade logs ./chart");
    };
    add_daemon_set("stranded");
    pool.wait_for_pods_on_pool_nodes("stranded", &["plain"]);
    pool.set_taints("plain", "late:NoSchedule");
    add_daemon_set("new");
    let command_line = format!("status ds/new --node {}", pool.get_node_name("gpu"));
    join_stdout_lines(pool.build_admin_command(&command_line).run_to_completion())
        .assert_output_contains("--toleration gpu:NoSchedule")
        .assert_output_contains(&format!("is not safe. Impact on {}/stranded", pool.name))
        .assert_output_excludes("set the key");
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_printed_values_of_real_charts_cover_the_node() {
    let control_plane = ControlPlane::start_with_crds(&[]);
    control_plane.add_node("gpu", json!({"kubernetes.io/os": "linux"}), parse_taints("gpu:NoSchedule"));
    for (chart_name, flags, daemon_set, expected_key) in [
        ("csi-driver-nfs", "--set node.tolerations[0].key=own", "csi-nfs-node", "node"),
        ("longhorn", "", "longhorn-manager", "longhornManager"),
        ("node-feature-discovery", "--skip-crds", "logs-node-feature-discovery-worker", "worker"),
    ] {
        let namespace = TestNamespace::from_control_plane(&control_plane);
        let chart = find_test_data_directory().unwrap().join("charts").join(chart_name).display().to_string();
        run_helm(&namespace, &format!("install logs {chart} --no-hooks {flags}"));
        let values = apply_printed_values(&namespace, &chart, daemon_set);
        assert_eq!(Vec::from_iter(values.iter_fields().map(|(key, _)| key)), [expected_key]);
        namespace.wait_for_object("DaemonSet", daemon_set, "the node is selected", |object| {
            object["status"]["desiredNumberScheduled"] == 1
        });
    }
}
