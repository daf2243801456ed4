//! Times `render`, `diff` and `tolerate` against kubectl, on a small and a ten times larger input.

use std::{
    fs,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{
    benchmark_cluster::{BenchmarkCluster, clone_with_name, measure_millis, run_in_parallel},
    harness::{Json, parse_yaml, program::CommandRunner},
    table::{CommandTiming, Measurement, ResultTable, compute_median},
};

const DAEMON_SET_MANIFEST: &str = include_str!("../node-agent/manifests/daemonset.yaml");

/// Returns the median duration in milliseconds of `run_count` runs. `build_command` receives the run's index.
pub fn measure_command(run_count: usize, expected_exit_code: i32, build_command: impl Fn(usize) -> Command) -> f64 {
    let mut samples = Vec::new();
    for run_index in 0..run_count {
        let mut command = build_command(run_index);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        samples.push(measure_millis(|| {
            assert_eq!(command.status().unwrap().code(), Some(expected_exit_code), "{command:?}");
        }));
    }
    compute_median(&samples)
}

/// Builds `count` objects that the sidecar was not tuned on: DaemonSets, and ConfigMaps with a long shell script.
pub fn build_mixed_objects(count: usize) -> Vec<Value> {
    let template = parse_yaml(DAEMON_SET_MANIFEST);
    let script = "if [ -d \"$DIR/${1:-x}\" ]; then echo \"found $(date)\"; fi\n".repeat(40);
    let mut objects = Vec::new();
    for index in 0..count / 2 {
        let mut daemon_set = clone_with_name(&template, &format!("agent-{index}"));
        daemon_set.set_path(&["metadata", "labels", "size"], count.to_string());
        objects.push(daemon_set);
        objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("script-{index}")},
            "data": {"run.sh": script}}));
    }
    objects
}

/// Applies `objects` with the field manager `owner`, and writes the DaemonSets among them to `foreign.json`.
fn apply_as_owner(cluster: &BenchmarkCluster<'_>, objects: &[Value]) {
    let namespace = &cluster.namespace;
    let daemon_sets: Vec<_> = objects.iter().filter(|object| object.get_kind() == "DaemonSet").cloned().collect();
    namespace.write_objects("foreign.json", &daemon_sets);
    run_in_parallel(objects, |object| {
        namespace.get_admin_client().apply_object(&namespace.name, object, "owner");
    });
}

fn measure_kubectl_patch(cluster: &BenchmarkCluster<'_>) -> (&'static str, f64) {
    let duration_millis = measure_command(3, 0, |run_index| {
        let tolerations = json!([{"key": format!("p{run_index}"), "operator": "Exists"}]);
        let patch = json!({"spec": {"template": {"spec": {"tolerations": tolerations}}}});
        cluster.namespace.build_kubectl_command(&format!("patch -f foreign.json -p {patch}"))
    });
    ("kubectl patch", duration_millis)
}

/// Times `tolerate` with `--verify-for 1ms`, which excludes the default 3 seconds of revert detection.
fn measure_tolerate(cluster: &BenchmarkCluster<'_>, flags: &str) -> f64 {
    measure_command(5, 0, |run_index| {
        cluster
            .namespace
            .build_admin_command(&format!("tolerate ds {flags} --verify-for 1ms --toleration t{run_index}"))
    })
}

pub fn benchmark_commands(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let namespace = &cluster.namespace;
    table.add_scaling_rows([20, 200].map(|count| {
        let input = cluster.write_input(&format!("mixed {count}"), build_mixed_objects(count));
        let directory = format!("mixed-{count}");
        let render_millis = measure_command(7, 0, |_| {
            namespace.build_admin_command(&format!("render --toleration a --manifests {directory}"))
        });
        let kubectl_label_millis = measure_command(3, 0, |_| {
            namespace.build_kubectl_command(&format!("label --local -o yaml a=b -f {directory}"))
        });

        apply_as_owner(cluster, &input.objects);
        let tolerate_millis = measure_tolerate(cluster, &format!("-l size={count}"));
        let kubectl_patch = measure_kubectl_patch(cluster);
        cluster.delete_objects(&input.objects);

        let flags = format!("--deployment deployer --manifests {directory}");
        namespace.build_admin_command(&format!("run --once {flags}")).run_to_completion().assert_exit_code(0);
        let diff_millis = measure_command(7, 0, |_| namespace.build_admin_command(&format!("diff {flags}")));
        let kubectl_diff_millis = measure_command(3, 0, |_| {
            let mut command =
                namespace.build_kubectl_command(&format!("diff --server-side --force-conflicts -f {directory}"));
            command.env("PATH", std::env::var_os("PATH").unwrap());
            command
        });
        cluster.delete_objects(&input.objects);

        let build_row = |command, duration_millis, baseline| CommandTiming {
            command,
            input_description: format!("{count} objects"),
            duration_millis,
            baseline: Some(baseline),
            max_ratio: Some(0.5),
        };
        vec![
            build_row("render", render_millis, ("kubectl label --local", kubectl_label_millis)),
            build_row("diff", diff_millis, ("kubectl diff", kubectl_diff_millis)),
            build_row("tolerate", tolerate_millis, kubectl_patch),
        ]
    }));
    benchmark_input_rejection(cluster, table);
}

pub fn benchmark_policies(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    table.add_scaling_rows([20, 200].map(|count| {
        let objects = build_mixed_objects(count);
        let measure_row = |command, flags: &str| {
            apply_as_owner(cluster, &objects);
            let baseline = Some(measure_kubectl_patch(cluster));
            let duration_millis = measure_tolerate(cluster, flags);
            cluster
                .namespace
                .build_kubectl_command("delete mutatingadmissionpolicies,mutatingadmissionpolicybindings --all")
                .run_to_completion()
                .assert_exit_code(0);
            cluster.delete_objects(&objects);
            // The API server enforces a deleted policy for about one more second.
            std::thread::sleep(std::time::Duration::from_secs(2));
            let input_description = format!("{} DaemonSets, by policy", count / 2);
            CommandTiming { command, input_description, duration_millis, baseline, max_ratio: None }
        };
        vec![measure_row("tolerate", &format!("-l size={count}")), measure_row("tolerate -A", "--all -A")]
    }));
}

fn benchmark_input_rejection(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let nested_aliases: Vec<_> =
        (1..30).map(|depth| format!("a{depth}: &a{depth} [{}]\n", format!("*a{}, ", depth - 1).repeat(9))).collect();
    let oversized_inputs = [
        "#".repeat(65 << 20),
        format!("---\n{DAEMON_SET_MANIFEST}").repeat(10_001),
        format!("a0: &a0 [x]\n{}", nested_aliases.concat()),
        "[".repeat(100_000),
        format!("{{\"a\": [{}1]}}", "1,".repeat(20 << 20)),
    ];
    let mut max_millis: f64 = 0.0;
    for input in oversized_inputs {
        fs::write(cluster.namespace.directory.join("huge.yaml"), input).unwrap();
        let millis = measure_command(3, 2, |_| cluster.namespace.build_admin_command("render --manifests huge.yaml"));
        max_millis = max_millis.max(millis);
    }
    table.add_comparison(
        "Rejection of oversized input, slowest of five inputs",
        Measurement::from_millis(max_millis),
        Some(("the limit", Measurement::from_millis(1000.0))),
        Some(1.0),
    );
}
