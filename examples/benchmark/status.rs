//! Times `status` on a live cluster and on dump files, with 200 and with 2,000 nodes, and with 300 and 3,000 namespaces.

use std::{
    fs::File,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    benchmark_cluster::{BenchmarkCluster, measure_millis, read_memory_mib, run_in_parallel},
    commands::{build_mixed_objects, measure_command},
    harness::{Json, client::build_api_path, program::CommandRunner, test_namespace::TestNamespace, wait_until},
    table::{CommandTiming, Measurement, ResultTable},
};

const DUMP_ARGUMENTS: &str = "get nodes,namespaces,daemonsets,pods";
const MEMORY_LIMIT_MIB: f64 = 100.0;

pub fn format_node_name(index: usize) -> String {
    format!("ip-10-0-{}-{}.eu-west-1.compute.internal", index / 250, index % 250)
}

/// Creates ten DaemonSets in `namespace`, and twenty across four other namespaces.
fn create_daemon_sets(namespace: &TestNamespace<'_>) -> Vec<Value> {
    let client = namespace.get_admin_client();
    let mut daemon_sets = Vec::new();
    for manifest in build_mixed_objects(60).iter().filter(|object| object.get_kind() == "DaemonSet") {
        let index = daemon_sets.len();
        let name = if index < 10 { namespace.name.clone() } else { format!("team-{}", index % 4) };
        client.apply_object("", &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}), "admin");
        daemon_sets.push(client.create_object(&name, manifest));
    }
    daemon_sets
}

/// Creates node `index`. Every twentieth node is tainted; each other node gets a Ready pod of each DaemonSet.
pub fn add_node(namespace: &TestNamespace<'_>, daemon_sets: &[Value], index: usize) {
    let node_name = format_node_name(index);
    let labels = json!({"kubernetes.io/hostname": node_name});
    if index.is_multiple_of(20) {
        let taints = json!([{"key": "dedicated", "value": "gpu", "effect": "NoSchedule"}]);
        namespace.control_plane.add_node(&node_name, labels, taints);
        return;
    }
    namespace.control_plane.add_node(&node_name, labels, json!([]));
    for daemon_set in daemon_sets {
        add_ready_pod(namespace, daemon_set, index);
    }
}

pub fn add_ready_pod(namespace: &TestNamespace<'_>, daemon_set: &Value, node_index: usize) {
    let client = namespace.get_admin_client();
    let pod_namespace = daemon_set.get_namespace().unwrap();
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": daemon_set.get_name(),
        "uid": daemon_set.get_metadata("uid"), "controller": true});
    let generation = daemon_set.get_metadata("generation").to_string();
    let metadata = json!({"name": format!("{}-{node_index}", daemon_set.get_name()),
        "labels": {"pod-template-generation": generation, "controller-revision-hash": generation},
        "ownerReferences": [owner]});
    let mut pod = daemon_set["spec"]["template"].clone();
    let spec = json!({"nodeName": format_node_name(node_index)});
    json_patch::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    client.create_object(pod_namespace, &pod);
    let patch = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    client.merge_patch_object(&format!("{}/status", build_api_path("Pod", pod_namespace, pod.get_name())), &patch);
}

/// Creates the pods that node `index` runs beside those of DaemonSets, in the same five namespaces.
fn add_other_pods(namespace: &TestNamespace<'_>, daemon_sets: &[Value], index: usize) {
    for (pod_index, daemon_set) in daemon_sets.iter().enumerate() {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": daemon_set["spec"]["template"]["spec"],
            "metadata": {"name": format!("web-{index}-{pod_index}"), "labels": {"app": "web"}}});
        pod.set_path(&["spec", "nodeName"], format_node_name(index));
        namespace.get_admin_client().create_object(daemon_set.get_namespace().unwrap(), &pod);
    }
}

/// Times a single `kubectl get` into `file_name`, because the large dump takes up to a minute.
fn measure_dump(namespace: &TestNamespace<'_>, flags: &str, file_name: &str) -> f64 {
    let mut kubectl = namespace.build_kubectl_command(&format!("{DUMP_ARGUMENTS} {flags}"));
    kubectl.stdout(File::create(namespace.directory.join(file_name)).unwrap());
    measure_millis(|| assert!(kubectl.status().unwrap().success()))
}

/// Polls `VmHWM` while `command` runs, and returns the last value in MiB.
fn measure_peak_memory(mut command: Command) -> f64 {
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut peak_mib = 0.0;
    while child.try_wait().unwrap().is_none() {
        peak_mib = read_memory_mib(child.id(), "VmHWM").unwrap_or(peak_mib);
        thread::sleep(Duration::from_millis(1));
    }
    peak_mib
}

fn add_memory_row(table: &mut ResultTable, command: &str, peak_mib: f64) {
    table.add_comparison(
        &format!("`{command}`, 2000 nodes: peak memory"),
        Measurement::from_mebibytes(peak_mib),
        Some(("the limit", Measurement::from_mebibytes(MEMORY_LIMIT_MIB))),
        Some(1.0),
    );
}

pub fn benchmark_status(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    let daemon_sets = create_daemon_sets(namespace);
    let measure_status = |run_count, expected_exit_code, flags: &str| {
        measure_command(run_count, expected_exit_code, |_| namespace.build_admin_command(&format!("status {flags}")))
    };
    table.add_scaling_rows([0..200, 200..2000].map(|node_indexes| {
        let node_count = node_indexes.end;
        run_in_parallel(&node_indexes.collect::<Vec<_>>(), |index| {
            add_node(namespace, &daemon_sets, *index);
            add_other_pods(namespace, &daemon_sets, *index);
        });
        let live_millis = measure_status(5, 0, "-A");
        let taint_millis =
            measure_status(5, 1, "-A --taint maintenance:NoExecute --node-selector kubernetes.io/hostname");
        let json_dump = ("kubectl get -o json", measure_dump(namespace, "-A -o json", "all.json"));
        let yaml_dump = ("kubectl get -o yaml", measure_dump(namespace, "-o yaml", "one.yaml"));
        let build_row = |command, daemon_set_count: usize, duration_millis, baseline, max_ratio| CommandTiming {
            command,
            input_description: format!("{node_count} nodes, {daemon_set_count} DaemonSets"),
            duration_millis,
            baseline: Some(baseline),
            max_ratio: Some(max_ratio),
        };
        vec![
            build_row("status -A", 30, live_millis, json_dump, 0.1),
            build_row("status -A --taint", 30, taint_millis, json_dump, 0.1),
            build_row("status -A -f JSON", 30, measure_status(3, 0, "-A -f all.json"), json_dump, 0.5),
            build_row("status -f YAML", 10, measure_status(3, 0, "-f one.yaml"), yaml_dump, 0.5),
        ]
    }));
    add_memory_row(table, "status -A", measure_peak_memory(namespace.build_admin_command("status -A")));
    benchmark_status_listen(cluster, table);
}

/// Each namespace has one DaemonSet with a gap, on a cluster of one tainted and one untainted node.
pub fn benchmark_namespaces(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    let client = namespace.get_admin_client();
    let manifest = build_mixed_objects(2).into_iter().find(|object| object.get_kind() == "DaemonSet").unwrap();
    add_node(namespace, &[], 0);
    add_node(namespace, &[], 1);
    table.add_scaling_rows([0..300, 300..3000].map(|namespace_indexes| {
        let input_description = format!("{} namespaces", namespace_indexes.end);
        run_in_parallel(&namespace_indexes.collect::<Vec<_>>(), |index| {
            let name = format!("team-{index}");
            client.create_object("", &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
            add_ready_pod(namespace, &client.create_object(&name, &manifest), 1);
        });
        let build_row = |(command, flags): (&'static str, &str)| CommandTiming {
            command,
            input_description: input_description.clone(),
            duration_millis: measure_command(3, 0, |_| namespace.build_admin_command(&format!("status -A {flags}"))),
            baseline: None,
            max_ratio: None,
        };
        let commands =
            [("status -A", ""), ("status -A --save", "--save saved.json"), ("status -A -f JSON", "-f saved.json")];
        let mut rows = Vec::from(commands.map(build_row));
        let duration_millis = measure_command(3, 0, |_| namespace.build_admin_command("tolerate --list"));
        rows.push(CommandTiming {
            command: "tolerate --list",
            input_description,
            duration_millis,
            baseline: None,
            max_ratio: None,
        });
        rows
    }));
}

fn benchmark_status_listen(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let monitor = cluster.namespace.build_command("status -A").spawn_sidecar().wait_until_ready();
    cluster.take_requests();
    cluster.namespace.merge_patch_object(
        "Node",
        &format_node_name(1),
        json!({"spec": {"taints": [{"key": "late", "effect": "NoSchedule"}]}}),
    );
    wait_until("the metrics report stranded pods", || {
        monitor.fetch_endpoint("/metrics").1.contains("state=\"stranded\"} 1")
    });
    let list_count = cluster.take_requests().iter().filter(|request| request["verb"] == "list").count();
    table.add_comparison(
        "`status -A --listen`, 2000 nodes: list requests after one node changes",
        Measurement::from_count(list_count),
        None,
        None,
    );
    add_memory_row(table, "status -A --listen", read_memory_mib(monitor.get_pid(), "VmHWM").unwrap());
}
