//! Times `package` with settings and `render --bundle` on a real chart, with 4 and with 40 combinations of values.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use toleration_propagator::settings::config_kind::{CONFIG_NAME, ConfigKind};

use crate::{
    benchmark_cluster::BenchmarkCluster,
    commands::measure_command,
    harness::{
        bundle::build_search_path,
        find_test_data_directory,
        program::{CommandRunner, build_isolated_command},
        tools::ensure_tool,
    },
    table::{CommandTiming, ResultTable},
};

pub const CHART_NAME: &str = "csi-driver-nfs";
const CONFIG_KIND: &str = "NfsConfig.example.com";
/// One substituted integer and two booleans: 4 combinations.
const BASE_SETTING_FLAGS: &str = "--setting node.logLevel --setting feature.enableFSGroupPolicy \
    --setting nodeDriverRegistrar.livenessProbe.enabled";
/// One boolean and five choices, which multiply the combination count by ten.
const EXTRA_SETTING_FLAGS: &str = "--setting controller.enableSnapshotter --setting controller.logLevel=1,2,3,4,5";

/// Returns the chart's directory. If there is no test data, reports that the section is skipped.
pub fn find_chart_directory() -> Option<PathBuf> {
    let directory = find_test_data_directory().map(|test_data| test_data.join("charts").join(CHART_NAME));
    if directory.is_none() {
        eprintln!("Skipped: the chart {CHART_NAME} requires PROPAGATOR_TEST_DATA");
    }
    directory
}

pub fn get_config_kind() -> ConfigKind {
    CONFIG_KIND.parse().unwrap()
}

pub fn build_chart_values(log_level: usize) -> Value {
    json!({"node": {"logLevel": log_level}})
}

pub fn build_config_resource(log_level: usize) -> Value {
    let resource = get_config_kind().to_resource();
    json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": CONFIG_NAME},
        "spec": {"values": build_chart_values(log_level)}})
}

impl BenchmarkCluster<'_> {
    /// Builds a command that runs in the directory of `self.namespace`, with `helm` on `PATH` and no cluster access.
    fn build_offline_command(&self, program: &Path, arguments: &str) -> Command {
        let mut command = build_isolated_command(program);
        command.args(arguments.split_whitespace()).env("PATH", build_search_path(&["helm"]));
        command.env("HOME", &self.namespace.directory).current_dir(&self.namespace.directory);
        command
    }

    /// Builds a `package` command that exposes the settings of `BASE_SETTING_FLAGS`.
    pub fn build_package_command(&self, chart_directory: &Path, output_directory: &str) -> Command {
        let arguments = format!(
            "package --image example.com/sidecar:1 --version 1.0.0 --out {output_directory} \
             --config-kind {CONFIG_KIND} {BASE_SETTING_FLAGS} --chart"
        );
        let mut command = self.build_offline_command(self.packager_binary.as_ref().unwrap(), &arguments);
        command.arg(chart_directory);
        command
    }

    pub fn build_helm_template_command(&self, chart_directory: &Path) -> Command {
        let mut command = self.build_offline_command(&ensure_tool("helm"), &format!("template {CHART_NAME}"));
        command.arg(chart_directory);
        command
    }
}

pub fn benchmark_settings(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let Some(chart_directory) = find_chart_directory() else { return };
    let packager = cluster.packager_binary.as_ref().unwrap();
    cluster.namespace.write_objects("config.json", &[build_config_resource(1)]);
    cluster.namespace.write_objects("values.json", &[build_chart_values(1)]);
    table.add_scaling_rows([(4, ""), (40, EXTRA_SETTING_FLAGS)].map(|(combination_count, extra_flags)| {
        let build_package_command = |output_directory: &str| {
            let mut command = cluster.build_package_command(&chart_directory, output_directory);
            command.args(extra_flags.split_whitespace());
            command
        };
        let bundle_directory = format!("bundle-{combination_count}");
        build_package_command(&bundle_directory)
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains(&format!("verified {combination_count} combinations"));
        let package_millis =
            measure_command(3, 0, |run_index| build_package_command(&format!("{bundle_directory}-{run_index}")));
        let render_arguments = format!("render --bundle {bundle_directory} --config config.json");
        let render_millis = measure_command(7, 0, |_| cluster.build_offline_command(packager, &render_arguments));
        let helm_millis = measure_command(7, 0, |_| {
            let mut command = cluster.build_helm_template_command(&chart_directory);
            command.arg("--values=values.json");
            command
        });
        let build_row = |command, duration_millis| CommandTiming {
            command,
            input_description: format!("{combination_count} combinations"),
            duration_millis,
            baseline: Some(("helm template", helm_millis)),
            max_ratio: None,
        };
        vec![build_row("package --setting", package_millis), build_row("render --bundle", render_millis)]
    }));
}
