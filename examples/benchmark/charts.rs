//! Times `package --chart` against `helm template`, on a small and a ten times larger chart.

use std::{fs, path::Path};

use crate::{
    benchmark_cluster::BenchmarkCluster,
    commands::measure_command,
    harness::{
        bundle::{EXAMPLE_CHART_PATH, build_search_path},
        program::build_isolated_command,
        tools::ensure_tool,
    },
    table::{CommandTiming, ResultTable},
};

/// Writes a chart with `copy_count` copies of the example chart's objects, each with distinct names and images.
fn write_chart(directory: &Path, copy_count: usize) {
    let read_file = |name: &str| fs::read_to_string(format!("{EXAMPLE_CHART_PATH}/{name}")).unwrap();
    fs::create_dir_all(directory.join("templates")).unwrap();
    for name in ["Chart.yaml", "values.yaml"] {
        fs::write(directory.join(name), read_file(name)).unwrap();
    }
    let names = ["crds/logfilters", "templates/agent", "templates/collector", "templates/uninstall"];
    let templates = names.map(|name| read_file(&format!("{name}.yaml"))).join("---\n");
    for index in 0..copy_count {
        let renamed = templates
            .replace("{{ .Release.Name }}", &format!("agent-{index}"))
            .replace("/log-", &format!("/{index}/log-"))
            .replace("logfilters", &format!("filters{index}"))
            .replace("LogFilter", &format!("Filter{index}"));
        fs::write(directory.join(format!("templates/{index}.yaml")), renamed).unwrap();
    }
}

pub fn benchmark_charts(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let build_command = |program: &Path, arguments: &str| {
        let mut command = cluster.namespace.with_admin_kubeconfig(build_isolated_command(program));
        command.args(arguments.split(' ')).env("PATH", build_search_path(&["helm"]));
        command
    };
    let packager = cluster.packager_binary.as_ref().unwrap();
    table.add_scaling_rows([5, 50].map(|copy_count| {
        let chart = format!("chart-{copy_count}");
        write_chart(&cluster.namespace.directory.join(&chart), copy_count);
        let package_millis = measure_command(7, 0, |run_index| {
            let arguments = format!("package --chart {chart} --image example.com/sidecar:1 --out {chart}-{run_index}");
            build_command(packager, &arguments)
        });
        let check_millis = measure_command(7, 1, |_| build_command(packager, &format!("check {chart}-0 --certified")));
        let helm_millis = measure_command(3, 0, |_| build_command(&ensure_tool("helm"), &format!("template {chart}")));
        let build_row = |command, duration_millis, baseline| CommandTiming {
            command,
            input_description: format!("{} objects", copy_count * 8),
            duration_millis,
            baseline,
            max_ratio: None,
        };
        vec![
            build_row("package --chart", package_millis, Some(("helm template", helm_millis))),
            build_row("check --certified", check_millis, None),
        ]
    }));
}
