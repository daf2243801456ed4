//! Measures a running sidecar: reaction latency, memory growth and idle requests.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};

use crate::{
    benchmark_cluster::{BenchmarkCluster, clone_with_name, measure_millis, read_memory_mib, run_in_parallel},
    harness::{Json, client::MERGE_PATCH_TYPE, program::CommandRunner, proxy::FaultProxy, wait_until},
    table::{Measurement, ResultTable, compute_median},
};

fn build_toleration_patch(key: &str) -> Value {
    json!({"spec": {"template": {"spec": {"tolerations": [{"key": key, "operator": "Exists"}]}}}})
}

fn get_first_toleration_key(event: &Value) -> &str {
    event["object"]["spec"]["template"]["spec"]["tolerations"][0]["key"].as_text()
}

/// Times each patch from its request until a watch delivers the sidecar's update, including the patch's round trip.
pub fn benchmark_latency(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    let client = namespace.get_admin_client();
    let set_toleration = |kind, name: &str, key: &str| {
        let path = namespace.build_object_path(kind, name);
        let body = build_toleration_patch(key).to_string();
        let mut response = client.send_request("PATCH", &path, MERGE_PATCH_TYPE, body.as_bytes()).unwrap();
        response.body_mut().read_to_vec().unwrap();
    };
    let start_watch = |name: &str| {
        let path = namespace.build_object_path("DaemonSet", "");
        let mut events = client.watch_objects(&format!("{path}?watch=true&fieldSelector=metadata.name={name}"));
        events.next();
        move |key: &str| assert!(events.any(|event| get_first_toleration_key(&event) == key))
    };
    // Spread the drift over many objects, because repeated drift of one object triggers the repair backoff.
    let input = cluster.write_daemon_set_input(100);
    namespace.create_object(&clone_with_name(&input.objects[0], "unmanaged"));
    let mut baseline_millis = Vec::new();
    let mut measure_baseline = || {
        let key = format!("k{}", fastrand::u32(..));
        baseline_millis.push(measure_millis(|| set_toleration("DaemonSet", "unmanaged", &key)));
    };
    let start_sidecar = |directory| {
        let mut command = namespace.build_sidecar_command(&cluster.release, "--prune --manifests");
        command.arg(directory).spawn_sidecar().wait_until_ready()
    };

    let sidecar = start_sidecar(&input.directory);
    let mut repair_millis = Vec::new();
    for object in &input.objects {
        let mut wait_for_key = start_watch(object.get_name());
        for _ in 0..3 {
            sleep(Duration::from_millis(10));
            measure_baseline();
            repair_millis.push(measure_millis(|| {
                set_toleration("DaemonSet", object.get_name(), "drift");
                wait_for_key("keep-out");
            }));
        }
    }
    drop(sidecar);
    cluster.delete_objects(&input.objects);

    let _sidecar = start_sidecar(&cluster.bundle.directory);
    let daemon_set = cluster.bundle.objects.iter().find(|object| object.get_kind() == "DaemonSet").unwrap();
    let mut wait_for_key = start_watch(daemon_set.get_name());
    let mut update_millis = Vec::new();
    for round_index in 0..200 {
        let key = format!("edit-{round_index}");
        namespace.apply_subscription(
            &json!({"tolerations": [{"key": key, "operator": "Exists"}], "env": cluster.subscription_config["env"]}),
        );
        sleep(Duration::from_millis(10));
        measure_baseline();
        update_millis.push(measure_millis(|| {
            set_toleration("Deployment", &cluster.release.deployment_name, &key);
            wait_for_key(&key);
        }));
    }
    for (title, samples, max_ratio) in
        [("Drift to repair", repair_millis, 2.2), ("Deployer edit to DaemonSet updated", update_millis, 2.5)]
    {
        table.add_comparison(
            &format!("{title}, median"),
            Measurement::from_millis(compute_median(&samples)),
            Some(("a direct patch", Measurement::from_millis(compute_median(&baseline_millis)))),
            Some(max_ratio),
        );
    }
}

pub fn benchmark_endurance(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    let build_config_map = |index| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{index}")},
            "data": {"key": "desired"}})
    };
    let input = cluster.write_input("config maps", (0..1000).map(build_config_map).collect());
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let sidecar = namespace
        .build_command_for_server(&proxy.url, "run --deployment deployer --watch-timeout 2s --manifests")
        .arg(&input.directory)
        .spawn_sidecar()
        .wait_until_ready();
    let mut resident_mib = Vec::new();
    for round_number in 1..=10 {
        run_in_parallel(&input.objects, |object| {
            namespace.merge_patch_object("ConfigMap", object.get_name(), json!({"data": {"key": "drifted"}}));
        });
        wait_until("all ConfigMaps are repaired", || sidecar.get_metric("repairs_total") == round_number * 1000);
        for _ in 0..3 {
            proxy.close_connections();
            sleep(Duration::from_millis(1200));
        }
        resident_mib.push(read_memory_mib(sidecar.get_pid(), "VmRSS").unwrap());
    }
    table.add_comparison(
        "Memory after 10000 drifts and 30 reconnects",
        Measurement::from_mebibytes(resident_mib[9]),
        Some(("after 2000 and 6", Measurement::from_mebibytes(resident_mib[1]))),
        Some(1.05),
    );

    // After a burst, the sidecar sends queued Events at a rate of one per second.
    wait_until("the Event queue is empty", || {
        cluster.take_requests();
        sleep(Duration::from_secs(2));
        cluster.take_requests().iter().all(|request| request["verb"] != "create")
    });
    sleep(Duration::from_secs(10));
    let requests = cluster.take_requests();
    let renewal_count = requests.iter().filter(|request| request["verb"] == "watch").count();
    table.add_comparison(
        "Requests other than watch renewals, idle for 10 s",
        Measurement::from_count(requests.len() - renewal_count),
        Some(("renewals", Measurement::from_count(renewal_count))),
        Some(0.0),
    );
}
