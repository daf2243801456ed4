//! Measures an update of a running DaemonSet, whose impact the sidecar evaluates, on 2 and on 5,000 nodes.

use serde_json::{Value, json};

use crate::{
    benchmark_cluster::{BenchmarkCluster, BenchmarkInput, measure_millis, read_memory_mib, run_in_parallel},
    harness::{Json, program::CommandRunner},
    status::{add_node, format_node_name},
    table::{Measurement, ResultTable, compute_median},
};

const UPDATE_COUNT: usize = 5;

/// Builds the `status.images` of a node, which make up most of a real Node's size.
fn build_image_list() -> Value {
    let build_image = |index: usize| {
        let repository = format!("example.com/platform/component-{index}");
        json!({"names": [format!("{repository}@sha256:{index:064x}"), format!("{repository}:1.0.0")], "sizeBytes": 400_000_000})
    };
    (0..50).map(build_image).collect()
}

/// Returns the median milliseconds from a Subscription edit to the DaemonSet's update, and the peak memory in MiB.
fn measure_updates(cluster: &BenchmarkCluster<'_>, input: &BenchmarkInput, node_count: usize) -> (f64, f64) {
    let namespace = &cluster.namespace;
    let mut command = namespace.build_sidecar_command(&cluster.release, "--prune --manifests");
    let sidecar = command.arg(&input.directory).spawn_sidecar().wait_until_ready();
    let path = namespace.build_object_path("DaemonSet", "");
    let mut events = namespace.get_admin_client().watch_objects(&format!("{path}?watch=true"));
    let mut samples = Vec::new();
    for update_index in 0..UPDATE_COUNT {
        // The first toleration adds the tainted nodes, so the sidecar also checks their capacity.
        let tolerations = json!([{"key": "dedicated", "operator": "Exists"},
            {"key": format!("update-{node_count}-{update_index}"), "operator": "Exists"}]);
        let config = json!({"tolerations": tolerations, "env": cluster.subscription_config["env"]});
        namespace.apply_subscription(&config);
        samples.push(measure_millis(|| {
            namespace.deploy_release(&cluster.release, &config);
            assert!(events.any(|event| {
                event["object"]["spec"]["template"]["spec"]["tolerations"].as_items().contains(&tolerations[1])
            }));
        }));
    }
    assert!(cluster.take_requests().iter().any(|request| request["objectRef"]["resource"] == "nodes"));
    (compute_median(&samples), read_memory_mib(sidecar.get_pid(), "VmHWM").unwrap())
}

pub fn benchmark_impact(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    let client = namespace.get_admin_client();
    let input = cluster.write_daemon_set_input(1);
    let mut command = namespace.build_sidecar_command(&cluster.release, "--once --manifests");
    command.arg(&input.directory).run_to_completion().assert_exit_code(0);
    let name = input.objects[0].get_name();
    namespace.create_object(&json!({"apiVersion": "v1", "kind": "ServiceAccount",
        "metadata": {"name": input.objects[0]["spec"]["template"]["spec"]["serviceAccountName"].as_str().unwrap_or("default")}}));
    let daemon_sets = [namespace.get_object("DaemonSet", name)];
    let images = json!({"status": {"images": build_image_list()}});
    let [small, large] = [0..2, 2..5000].map(|node_indexes| {
        let node_count = node_indexes.end;
        run_in_parallel(&node_indexes.collect::<Vec<_>>(), |index| {
            add_node(namespace, &daemon_sets, *index);
            let node_path = namespace.build_object_path("Node", &format_node_name(*index));
            client.merge_patch_object(&format!("{node_path}/status"), &images);
        });
        // No controller runs, so the benchmark writes the status of a running DaemonSet.
        let status = json!({"status": {"observedGeneration": 1, "desiredNumberScheduled": node_count,
            "currentNumberScheduled": node_count}});
        client.merge_patch_object(&format!("{}/status", namespace.build_object_path("DaemonSet", name)), &status);
        measure_updates(cluster, &input, node_count)
    });
    table.add_comparison(
        "Guarded update, 5000 nodes",
        Measurement::from_millis(large.0),
        Some(("2 nodes plus 2 s", Measurement::from_millis(small.0 + 2000.0))),
        Some(1.0),
    );
    table.add_comparison(
        "Guarded update, 5000 nodes: peak memory",
        Measurement::from_mebibytes(large.1),
        Some(("2 nodes plus 10 MiB", Measurement::from_mebibytes(small.1 + 10.0))),
        Some(1.0),
    );
}
